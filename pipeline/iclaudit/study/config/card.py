"""The JSON card that describes a stored model."""

import json
import os
from typing import Any

import pydantic

from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.zoo import model_folder
from iclaudit.support.errors import InputError
from iclaudit.support.settings import Settings

FORMAT_VERSION = 1
CARD_FILE = "card.json"
# Where a learner carries its card. The second serves a model that has a `card` of its own.
CARD_ATTRIBUTES = ("card", "iclaudit_card")


class Card(Settings):
    format_version: int = FORMAT_VERSION
    architecture: LearnerSettings
    task: TaskSettings
    model_hash: str = ""
    provenance: dict[str, Any] = {}

    @pydantic.field_validator("task")
    @classmethod
    def _drop_folder(cls, task: TaskSettings) -> TaskSettings:
        return task.without_folder()

    @property
    def tables_trained_on(self) -> list[TaskSettings]:
        """The `table` tasks whose training rows the model has seen."""
        phases = self.provenance.get("training", [])
        tables = [TaskSettings.parse(phase["table"]) for phase in phases if "table" in phase]
        # Without a hash, the card is from a release whose phases did not name their table.
        is_older = self.task.kind == "table" and "sha256" not in self.task.options
        return [*tables, self.task] if phases and is_older else tables

    @property
    def training_steps(self) -> int:
        """The steps of all the model's phases of training."""
        return sum(phase.get("steps", 0) for phase in self.provenance.get("training", []))

    def of_changed_model(self, **changes: Any) -> "Card":
        """With these fields changed, and without the zoo's scores, which no longer hold."""
        card = self.model_copy(update=changes)
        provenance = {key: value for key, value in card.provenance.items() if key != "zoo"}
        return card.model_copy(update={"provenance": provenance})


def attached_card(learner: Any) -> Card | None:
    """Returns the card that a learner carries, or None if it has none."""
    cards = (getattr(learner, name, None) for name in CARD_ATTRIBUTES)
    return next((card for card in cards if isinstance(card, Card)), None)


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
