"""The JSON card that describes a stored model."""

import json
import os
from typing import Any

from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.zoo import model_folder
from iclaudit.support.errors import InputError
from iclaudit.support.settings import Settings

FORMAT_VERSION = 1
CARD_FILE = "card.json"


class Card(Settings):
    format_version: int = FORMAT_VERSION
    architecture: LearnerSettings
    task: TaskSettings
    model_hash: str = ""
    provenance: dict[str, Any] = {}

    def of_changed_model(self, **changes: Any) -> "Card":
        """With these fields changed, and without the zoo's scores, which no longer hold."""
        card = self.model_copy(update=changes)
        provenance = {key: value for key, value in card.provenance.items() if key != "zoo"}
        return card.model_copy(update={"provenance": provenance})


def read_card(folder: str | os.PathLike[str]) -> Card:
    path = model_folder(folder) / CARD_FILE
    if not path.is_file():
        raise InputError(f"{folder} is not a model folder: it has no {CARD_FILE}.")
    try:
        values = json.loads(path.read_bytes())
        version = values["format_version"]
        if version == FORMAT_VERSION:
            return Card.parse(values)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    raise InputError(
        f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}. "
        "Upgrade iclaudit."
    )
