"""Early-stopped training of the linear-attention head that classifies sentence embeddings."""

import contextlib
import math

import numpy as np

from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners.base import Learner, predict
from iclaudit.study.tasks.episodes import Splits
from iclaudit.study.tasks.prompts import sample_prompts
from iclaudit.study.training.api import make_learner
from iclaudit.study.training.loop import Trainer

_PATIENCE_EPOCHS = 5


class _EarlyStop(Exception):  # noqa: N818
    """Raised to end a training whose validation error has stopped improving."""


def train_head(splits: Splits, width: int, epochs: int, seed: int) -> Learner:
    """Train a linear-attention classifier of sentence embeddings, with early stopping.

    Training stops once the squared error on validation prompts has not improved for five epochs.

    Args:
        splits: The task families that draw prompts from the training and validation sentences.
        width: The total width of the attention heads.
        epochs: The most epochs. An epoch has as many prompts as there are training sentences.
        seed: The seed of the initial weights and of all prompts.

    Returns:
        The learner, with the weights of its best epoch.
    """
    head = make_learner("linear_attention", splits.training, seed=seed, width=width)
    steps_per_epoch = math.ceil(len(splits.training.labels) / 32)  # The default batch size is 32.
    settings = TrainingSettings(
        steps=epochs * steps_per_epoch,
        optimizer="adam",
        learning_rate=3e-3,
        warmup_steps=0,
        decay_share=0,
        # The trainer calls back at least at each checkpoint, so each epoch gets validated.
        checkpoint_every=steps_per_epoch,
    )
    trainer = Trainer(head, splits.training, settings, seed)
    validation = sample_prompts(splits.validation, 2048, seed)
    history = []

    def validate(losses: list[float]) -> None:
        if len(losses) % steps_per_epoch == 0:
            risk = float(
                np.mean(np.square(predict(head, validation) - np.asarray(validation.label)))
            )
            history.append((risk, trainer.learner.get_weights()))
            epochs_since_best = len(history) - 1 - np.argmin([risk for risk, _ in history])
            if epochs_since_best >= _PATIENCE_EPOCHS:
                raise _EarlyStop

    with contextlib.suppress(_EarlyStop):
        trainer.run(on_step=validate)
    trainer.learner.set_weights(min(history, key=lambda entry: entry[0])[1])
    return head
