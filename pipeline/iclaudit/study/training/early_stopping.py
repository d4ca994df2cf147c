"""Trains the linear-attention head of the text study, stopping early on validation episodes."""

import contextlib
import math

import numpy as np

from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.tasks.episodes import Splits
from iclaudit.study.tasks.prompts import sample_prompts
from iclaudit.study.training.api import make_learner
from iclaudit.study.training.loop import Trainer

_PATIENCE = 5


class _NoProgress(Exception):  # noqa: N818
    pass


def train_head(splits: Splits, width: int, epochs: int, seed: int) -> Learner:
    """An epoch has as many episodes as there are training sentences. The best epoch is kept."""
    head = make_learner("linear_attention", splits.training, seed=seed, width=width)
    epoch = math.ceil(len(splits.training.labels) / 32)
    settings = TrainingSettings(
        steps=epochs * epoch,
        optimizer="adam",
        learning_rate=3e-3,
        warmup_steps=0,
        decay_share=0,
        checkpoint_every=epoch,  # So that a call of the trainer ends with each epoch.
    )
    trainer = Trainer(head, splits.training, settings, seed)
    validation = sample_prompts(splits.validation, 2048, seed)
    history = []

    def validate(losses: list[float]) -> None:
        if len(losses) % epoch == 0:
            risk = float(
                np.mean(np.square(predict(head, validation) - np.asarray(validation.label)))
            )
            history.append((risk, trainer.learner.get_weights()))
            if len(history) - 1 - np.argmin([risk for risk, _ in history]) >= _PATIENCE:
                raise _NoProgress

    with contextlib.suppress(_NoProgress):
        trainer.run(on_step=validate)
    trainer.learner.set_weights(min(history, key=lambda entry: entry[0])[1])
    return head
