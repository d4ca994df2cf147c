"""How a job gets its model back."""

import functools
import json
from pathlib import Path

from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.learners import storage
from iclaudit.study.learners.as_learner import built
from iclaudit.study.learners.base import Learner
from iclaudit.study.runs.job import Workspace
from iclaudit.support import quiet
from iclaudit.support.errors import InputError


@functools.lru_cache(maxsize=8)
def _shell(shape: str) -> Learner:
    architecture, task, seed = json.loads(shape)
    return built(LearnerSettings.parse(architecture), TaskSettings.parse(task), seed)


def stored_learner(folder: Path, *, shared: bool) -> Learner:
    """`shared` models of one shape take turns in one object, so that it is compiled only once."""
    quiet.make_gpus_exact()
    # The card's task sized the weights. A model that starts from another may have a new task.
    card = read_card(folder)
    # A plug-in may have state that is not stored, and that only its seed brings back.
    seed = card.provenance.get("seed", 0) if card.architecture.is_plugin else 0
    shape = json.dumps([card.architecture.plain(), card.task.plain(), seed], sort_keys=True)
    learner = storage.restore((_shell if shared else _shell.__wrapped__)(shape), folder)
    if card.architecture.is_plugin and storage.card_of(learner).model_hash != card.model_hash:
        raise InputError(
            f"{card.architecture.kind} gives other weights than it did earlier in this run. If its "
            "checkpoint has changed, run again with --force."
        )
    return learner


def trained_learner(space: Workspace) -> Learner:
    folder = space.inputs["model"] / "models" / space.settings["model"]
    return stored_learner(folder, shared=True)
