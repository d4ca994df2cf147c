"""The training loop."""

import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from iclaudit.config.training import TrainingSettings
from iclaudit.errors import InputError
from iclaudit.graphs import as_graph
from iclaudit.learners import storage
from iclaudit.learners.base import Autoregressive, Learner, check_fits
from iclaudit.randomness import Stream, stream_seed
from iclaudit.tasks.prompts import Prompts, TaskFamily, sample_prompts, to_sequence
from iclaudit.training import checkpoints
from iclaudit.training.drift import WorstDrift
from iclaudit.training.schedules import WarmupDecay, batches

_MUON_EXCLUDES = ["read_in", "read_out", "positions"]


def _optimizer(settings: TrainingSettings) -> keras.optimizers.Optimizer:
    shared = {
        "learning_rate": WarmupDecay(settings),
        "global_clipnorm": settings.clip_norm,
        "weight_decay": settings.weight_decay or None,
    }
    if settings.optimizer == "adam":
        return keras.optimizers.Adam(**shared)
    return keras.optimizers.Muon(adam_weight_decay=None, exclude_layers=_MUON_EXCLUDES, **shared)


def loss_on(learner: Learner, clean: Prompts, seen: Prompts, late_emphasis: float) -> tf.Tensor:
    """The squared error against the clean labels, at each position whose row was not edited.

    Position i of n counts (i / n) ** late_emphasis. A learner that predicts only the query has
    only that position.
    """
    if not isinstance(learner, Autoregressive):
        return tf.reduce_mean((learner(seen.x, seen.y, seen.query) - clean.label) ** 2)
    (clean_x, labels), (seen_x, seen_y) = to_sequence(clean), to_sequence(seen)
    untouched = tf.reduce_all(seen_x == clean_x, axis=2) & (seen_y == labels)
    emphasis = np.linspace(0, 1, labels.shape[1], dtype=np.float32) ** late_emphasis
    weights = tf.where(untouched, emphasis, 0.0)
    errors = (learner.predict_sequence(seen.x, seen.y, seen.query) - labels) ** 2
    return tf.reduce_sum(weights * errors) / tf.reduce_sum(weights)


class Trainer:
    """Trains a Keras learner in place. Its draws depend on the seed and the step alone."""

    def __init__(
        self,
        learner: keras.Model,
        tasks: TaskFamily,
        settings: TrainingSettings,
        seed: int,
        *,
        xla: bool = True,
    ) -> None:
        if not getattr(learner, "trainable_weights", None):
            raise InputError("This learner has no weights to train. Leave out its training.")
        _, rows, features = sample_prompts(tasks, 1).x.shape
        check_fits(learner, rows, features)
        self.learner, self.tasks, self.settings, self.seed = learner, tasks, settings, seed
        # Fine-tuning must not see again the batches that the learner was first trained on.
        self._stream = seed + (len(storage.training_phases(learner)) << 31)
        self.losses: list[float] = []
        self.optimizer = _optimizer(settings)
        self.optimizer.build(learner.trainable_weights)
        self.variables = [*learner.weights, *self.optimizer.variables]
        self._adversary = settings.adversary.build() if settings.adversary else None
        self._drift = None
        if settings.shift_radius:
            self._drift = WorstDrift(features, settings.shift_radius)
            self.variables += self._drift.variables
        self.step = as_graph(self._step, xla=xla)

    def _step(self, prompts: Prompts) -> tf.Tensor:
        seed = stream_seed(self._stream, Stream.ADVERSARY, self.optimizer.iterations)
        if self._drift:
            prompts = self._drift(self.learner, prompts)
        seen = self._adversary(self.learner, prompts, seed) if self._adversary else prompts
        with tf.GradientTape() as tape:
            loss = loss_on(self.learner, prompts, seen, self.settings.late_emphasis)
        weights = self.learner.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    def run(
        self, folder: Path | None = None, on_step: Callable[[list[float]], None] = lambda _: None
    ) -> None:
        """Trains to the end, resuming from and saving to `folder`.

        `on_step` gets the losses so far. If it raises KeyboardInterrupt, a checkpoint is saved.
        """
        if folder:
            self.losses = checkpoints.restore(folder, self.variables)
        for prompts in batches(self.tasks, self.settings, self._stream, len(self.losses)):
            self.losses.append(float(self.step(prompts)))
            if not math.isfinite(self.losses[-1]):
                raise self._diverged(folder)
            done = len(self.losses)
            if done % self.settings.checkpoint_every == 0 or done == self.settings.steps:
                self._save(folder)
            try:
                on_step(self.losses)
            except KeyboardInterrupt:
                self._save(folder)
                raise
        storage.record_training(self.learner, self.settings.plain() | {"seed": self.seed})

    def _save(self, folder: Path | None) -> None:
        if not all(np.isfinite(variable).all() for variable in self.variables):
            raise self._diverged(folder)
        if folder:
            checkpoints.save(folder, self.variables, self.losses)

    def _diverged(self, folder: Path | None) -> InputError:
        kept = (
            f" The last good checkpoint is kept in {folder}." if folder and folder.exists() else ""
        )
        return InputError(
            f"The loss or the weights turned non-finite at step {len(self.losses)}. Lower "
            f"learning_rate, or set clip_norm.{kept}"
        )
