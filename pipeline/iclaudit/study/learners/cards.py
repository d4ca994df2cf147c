"""Access to a learner's model card, the record of its architecture, task and training."""

import hashlib
import json
from typing import Any

import numpy as np

from iclaudit.study.common.versions import versions
from iclaudit.study.config.card import CARD_ATTRIBUTES, Card, attached_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.keras_adapter import unwrapped
from iclaudit.support.errors import InputError


def set_card(learner: Learner, card: Card) -> None:
    """Attach a model card to a learner, replacing any earlier card of ours.

    If a user's model uses the attribute `card` for something else, another attribute is used.
    """
    model = unwrapped(learner)
    # This is the first attribute that is either unset or holds one of our cards.
    name = next(name for name in CARD_ATTRIBUTES if isinstance(getattr(model, name, card), Card))
    vars(model)[name] = card


def card_of(learner: Learner) -> Card:
    """Return the learner's model card, updated with the hash of its current weights.

    Raises:
        InputError: If the learner has no card.
    """
    card = attached_card(learner)
    if card is None:
        raise InputError(
            "iclaudit has not trained this learner, so it does not know the size of its prompts. "
            "Pass tasks=, as in tasks=iclaudit.GaussianTasks(dimension=5, length=15)."
        )
    return card.model_copy(update={"model_hash": model_hash(learner, card.architecture)})


def training_phases(learner: Learner) -> list[dict[str, Any]]:
    """Return the settings of each training run on the learner's model card, oldest first."""
    card = attached_card(learner)
    return list(card.provenance.get("training", [])) if card else []


def record_training(
    learner: Learner, settings: dict[str, Any], task: TaskSettings | None = None
) -> None:
    """Append a training run to the learner's model card, if the learner has a card.

    Args:
        learner: The learner that was trained.
        settings: The run's training settings, as JSON values.
        task: The task that it was trained on. For a table, the card records how the rows were
            split, so that a later evaluation can refuse rows that training has seen.
    """
    card = attached_card(learner)
    if card is None:
        return
    if task and task.kind == "table":
        settings = settings | {"table": task.without_folder().plain()}
    phases = [*training_phases(learner), settings]
    provenance = card.provenance | {"training": phases, "versions": versions()}
    set_card(learner, card.of_changed_model(provenance=provenance))


def model_hash(learner: Learner, architecture: LearnerSettings) -> str:
    """Return the SHA-256 of the `learner`'s weights, or of its `architecture` if it has none.

    The hash does not depend on the order in which the code lists the weights.
    """
    parts = [np.asarray(weight).tobytes() for weight in getattr(learner, "weights", [])]
    if not parts:
        parts = [json.dumps(architecture.plain(), sort_keys=True).encode()]
    digests = sorted(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(b"".join(digests)).hexdigest()
