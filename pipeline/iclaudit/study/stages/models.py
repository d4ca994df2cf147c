"""How a job names a model, and how it gets that model back."""

import functools
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.config.run import Model, ScoredTask
from iclaudit.study.runs.job import Context
from iclaudit.support import plugins, quiet
from iclaudit.support.errors import InputError

if TYPE_CHECKING:
    from iclaudit.study.learners.base import Learner


def describe(model: Model, task: ScoredTask | None = None) -> dict[str, Any]:
    """With the task that a job scores it on; by default, the one that it was trained on."""
    return {
        "model": model.name,
        "group": model.group,
        "seed": model.seed,
        "architecture": model.architecture.plain(),
        "task": (task.settings if task else model.task).plain(),
    }


def columns(model: Model, task: ScoredTask) -> dict[str, Any]:
    """What a job's rows of results say beside `identity`, which has the seed."""
    grid = {key: value for key, value in model.grid.items() if key != "seed"}
    return {**grid, "task": task.name}


def task_sources(task: ScoredTask) -> list[str]:
    """A task that no model was trained on enters a key through no other job."""
    return [plugins.source_hash(task.settings.kind)] if task.settings.is_plugin else []


def identity(context: Context) -> dict[str, Any]:
    """The columns with which each row of results begins."""
    return {key: context.settings[key] for key in ("model", "group", "seed")}


def task_of(context: Context) -> Any:
    return TaskSettings.parse(context.settings["task"]).build()


@functools.lru_cache(maxsize=8)
def _shell(shape: str) -> "Learner":
    from iclaudit.study.learners.as_learner import built

    architecture, task, seed = json.loads(shape)
    return built(LearnerSettings.parse(architecture), TaskSettings.parse(task), seed)


def stored_learner(folder: Path, *, shared: bool) -> "Learner":
    """`shared` models of one shape take turns in one object, so that it is compiled only once."""
    from iclaudit.study.learners import storage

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


def trained_learner(context: Context) -> "Learner":
    folder = context.inputs["model"] / "models" / context.settings["model"]
    return stored_learner(folder, shared=True)
