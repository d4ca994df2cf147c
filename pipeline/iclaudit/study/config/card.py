"""The model card: the file `card.json`, which describes a stored model and its training."""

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
# The attributes that may hold a learner's card. The second is for a model that uses `card` itself.
CARD_ATTRIBUTES = ("card", "iclaudit_card")


class Card(Settings):
    """A model card: the metadata needed to rebuild a stored model and to trace its training.

    Attributes:
        format_version: The version of the model folder's format.
        architecture: The kind of learner, with its options.
        task: The task family that the learner was built for.
        model_hash: A hash that identifies the model with its weights.
        provenance: Where the model came from, such as its seed and its phases of `training`.
    """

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
        """The settings of each task made from a real table that the model was trained on."""
        phases = self.provenance.get("training", [])
        tables = [TaskSettings.parse(phase["table"]) for phase in phases if "table" in phase]
        # Without a hash, the card is from a release whose phases did not name their table.
        is_older = self.task.kind == "table" and "sha256" not in self.task.options
        return [*tables, self.task] if phases and is_older else tables

    @property
    def training_steps(self) -> int:
        """The number of training steps, summed over all phases of the model's training."""
        return sum(phase.get("steps", 0) for phase in self.provenance.get("training", []))

    def of_changed_model(self, **changes: Any) -> "Card":
        """Return a copy of the card with the fields in `changes` replaced, for a modified model.

        The copy leaves out the benchmark scores that the zoo recorded, since they no longer hold.
        """
        card = self.model_copy(update=changes)
        provenance = {key: value for key, value in card.provenance.items() if key != "zoo"}
        return card.model_copy(update={"provenance": provenance})


def attached_card(learner: Any) -> Card | None:
    """Return the model card that is stored as an attribute of `learner`, or None if it has none."""
    cards = (getattr(learner, name, None) for name in CARD_ATTRIBUTES)
    return next((card for card in cards if isinstance(card, Card)), None)


def read_card(folder: str | os.PathLike[str]) -> Card:
    """Read the model card of the model in `folder`, which may also be `zoo:NAME`.

    Raises:
        InputError: If the card is missing, damaged or of another format version.
    """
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
