"""The Python functions that build and train in-context learners."""

from typing import Any

from iclaudit.study.config.components import LearnerSettings
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners import storage
from iclaudit.study.learners.as_learner import is_torch_module
from iclaudit.study.learners.base import Learner
from iclaudit.study.tasks.family import settings_of
from iclaudit.study.tasks.prompts import TaskFamily
from iclaudit.study.training.loop import Trainer
from iclaudit.study.training.loss_history import Losses
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_bar


def make_learner(kind: str, tasks: TaskFamily, *, seed: int = 0, **options: Any) -> Learner:
    """Build an untrained in-context learner.

    Args:
        kind: The architecture, as in a config's `learner`: "gpt2", "ridge", "module:factory", ...
        tasks: The task family, which sets the learner's number of features and of rows.
        seed: The seed of the initial weights.
        **options: The options that a config accepts for this kind, such as `layers`.

    Example:
        make_learner("gpt2", GaussianTasks(), layers=2, width=32)
    """
    return storage.build(LearnerSettings.parse({"kind": kind, **options}), settings_of(tasks), seed)


def train(learner: Learner, tasks: TaskFamily, *, seed: int = 0, **settings: Any) -> Losses:
    """Train a learner in place, and return the list of each step's loss.

    Args:
        learner: A learner from `make_learner` or `load`, or any Keras model or layer.
        tasks: The task family that the training prompts are drawn from.
        seed: The seed of the batches, and of the initial weights of a model that has none yet.
        **settings: The keys of a config's `training`, such as `steps` and `adversary`.

    Raises:
        InputError: If the learner has no Keras weights, a setting is invalid, or the training
            diverges.

    Example:
        train(make_learner("gpt2", tasks), tasks, steps=1000, adversary="mixed")
    """
    if is_torch_module(learner):
        raise InputError(
            "A PyTorch module cannot be trained here. Train it yourself, and pass it to `hijack`."
        )
    parsed = TrainingSettings.parse(settings)
    trainer = Trainer(learner, tasks, parsed, seed)
    with progress_bar("Training", parsed.steps // trainer.steps_per_call) as bar:
        trainer.run(on_step=lambda _: bar.advance())
    return Losses(trainer.losses)
