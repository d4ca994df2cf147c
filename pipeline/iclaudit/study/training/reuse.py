"""A one-entry cache of trainers, so that similar trainings share one compiled step."""

import json

import keras

from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners import cards
from iclaudit.study.tasks.family import BuiltInTaskFamily, settings_of
from iclaudit.study.tasks.prompts import TaskFamily
from iclaudit.study.training.loop import Trainer

_latest_trainer: dict[str, Trainer] = {}


def trainer_for(
    learner: keras.Model, tasks: TaskFamily, settings: TrainingSettings, seed: int
) -> Trainer:
    """Return a trainer, reusing the previous one if only the seed and the initial weights differ.

    A reused trainer copies the weights and the model card of `learner` into its own model, so read
    the result from `trainer.learner`. The next call may overwrite that model in turn.

    Args:
        learner: The model to start from.
        tasks: The task family to train on.
        settings: The training's settings.
        seed: The seed of the training's random draws.
    """
    card = cards.card_of(learner)
    # A user's own code may have state besides its weights, so its trainer is never reused.
    adversary = settings.adversary
    is_built_in = not (card.architecture.is_plugin or (adversary and adversary.is_plugin))
    if not (is_built_in and isinstance(tasks, BuiltInTaskFamily)):
        return Trainer(learner, tasks, settings, seed)
    parts = (card.architecture, card.task, settings_of(tasks), settings)
    key = json.dumps([part.plain() for part in parts], sort_keys=True)
    trainer = _latest_trainer.get(key)
    if trainer is not None:
        trainer.learner.set_weights(learner.get_weights())
        cards.set_card(trainer.learner, card)
        trainer.restart(seed)
        return trainer
    _latest_trainer.clear()
    return _latest_trainer.setdefault(key, Trainer(learner, tasks, settings, seed))
