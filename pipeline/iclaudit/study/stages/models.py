"""Loading of trained models inside jobs, and the graph settings under which jobs run them."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from iclaudit.study.common.graphs import has_gpu, without_grappler
from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import LearnerSettings, TaskSettings
from iclaudit.study.learners import cards, storage
from iclaudit.study.learners.as_learner import build_learner
from iclaudit.study.learners.base import Learner
from iclaudit.study.runs.job import Workspace
from iclaudit.support import quiet
from iclaudit.support.errors import InputError

T = TypeVar("T")


def _new_learner(settings_json: str) -> Learner:
    """Build an untrained learner from the JSON pair of its architecture and its task."""
    architecture, task = json.loads(settings_json)
    return storage.build(LearnerSettings.parse(architecture), TaskSettings.parse(task))


@functools.lru_cache(maxsize=8)
def _shared_learner(settings_json: str) -> Learner:
    """Return this process's one reusable learner for a JSON pair of architecture and task."""
    return _new_learner(settings_json)


def stored_learner(folder: Path, architecture: LearnerSettings, *, shared: bool) -> Learner:
    """Build a learner and load its weights from a model folder.

    Args:
        folder: The model's folder.
        architecture: The learner that the config asks for. Only the config may name a user's code,
            and never the folder's card.
        shared: Whether built-in models of one architecture and task reuse one learner object, which
            is then compiled only once. The next such call overwrites its weights.

    Raises:
        InputError: If the card names a user's code where the config has a built-in learner.
    """
    quiet.make_gpus_exact()
    # The card's task sized the weights. A model that starts from another may have a new task.
    card = read_card(folder)
    if architecture.is_plugin:
        # A plug-in may have state that is not stored, and that only its seed brings back.
        learner = build_learner(architecture, card.task, card.provenance.get("seed", 0))
        storage.restore(learner, folder)
        cards.set_card(learner, card.model_copy(update={"architecture": architecture}))
        return learner
    if card.architecture.is_plugin:
        raise InputError(
            f"The card in {folder} names a user's own code, but the config has the built-in "
            f"learner {architecture.kind}. Code that a card names is never run."
        )
    settings_json = json.dumps([card.architecture.plain(), card.task.plain()], sort_keys=True)
    learner = _shared_learner(settings_json) if shared else _new_learner(settings_json)
    return storage.restore(learner, folder)


def trained_learner(space: Workspace) -> Learner:
    """Load the model that a job scores, from the output of that model's training job.

    A built-in learner's object is reused, so it is valid only until the next model is loaded.
    """
    folder = space.inputs["model"] / "models" / space.settings["model"]
    architecture = LearnerSettings.parse(space.settings["architecture"])
    return stored_learner(folder, architecture, shared=True)


def skipping_grappler(run: Callable[[Workspace], T]) -> Callable[[Workspace], T]:
    """Decorate a job's function to turn off Grappler, the graph optimiser, for built-in learners.

    This applies only on a CPU. Built-in learners are either compiled by XLA or tiny, so optimising
    their graphs takes longer than it saves. An export must not use this decorator, since the
    SavedModel would store the setting.
    """

    @functools.wraps(run)
    def wrapped(space: Workspace) -> T:
        if has_gpu() or LearnerSettings.parse(space.settings["architecture"]).is_plugin:
            return run(space)
        with without_grappler():
            return run(space)

    return wrapped
