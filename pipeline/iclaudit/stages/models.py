"""How a job names a model, and how it gets that model back."""

import functools
import json
from typing import TYPE_CHECKING, Any

from iclaudit.config.card import read_card
from iclaudit.config.components import LearnerSettings, TaskSettings
from iclaudit.config.run import Model
from iclaudit.runs.job import Context

if TYPE_CHECKING:
    from iclaudit.learners.base import Learner


def describe(model: Model) -> dict[str, Any]:
    return {
        "model": model.name,
        "group": model.group,
        "seed": model.seed,
        "architecture": model.architecture.plain(),
        "task": model.task.plain(),
    }


def identity(context: Context) -> dict[str, Any]:
    """The columns with which each row of results begins."""
    return {key: context.settings[key] for key in ("model", "group", "seed")}


def task_of(context: Context) -> Any:
    return TaskSettings.parse(context.settings["task"]).build()


@functools.lru_cache(maxsize=8)
def _shell(shape: str) -> "Learner":
    from iclaudit.learners import storage

    architecture, task = json.loads(shape)
    return storage.build(LearnerSettings.parse(architecture), TaskSettings.parse(task))


def trained_learner(context: Context) -> "Learner":
    """Models of one shape take turns in one object, so that a worker compiles each shape once."""
    from iclaudit.learners import storage

    folder = context.inputs["model"] / "models" / context.settings["model"]
    # The card's task sized the weights. A model that starts from another may have a new task.
    card = read_card(folder)
    shell = _shell(json.dumps([card.architecture.plain(), card.task.plain()], sort_keys=True))
    return storage.restore(shell, folder)
