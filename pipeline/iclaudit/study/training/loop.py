"""The training loop for Keras in-context learners."""

import math
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from iclaudit.study.common.graphs import as_graph, loop
from iclaudit.study.common.randomness import Stream, stream_seed
from iclaudit.study.config.base import check_batch_size
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners import cards, storage
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import check_fits, prefers_xla
from iclaudit.study.learners.keras_adapter import KerasLearner, layers_of, unwrapped
from iclaudit.study.tasks.family import settings_of
from iclaudit.study.tasks.prompts import Prompts, TaskFamily, map_fields, prompt_size, shortened
from iclaudit.study.training import checkpoints, many_queries
from iclaudit.study.training.loss import loss_and_gradients
from iclaudit.study.training.loss_scale import LossScale
from iclaudit.study.training.optimizer import Optimizer
from iclaudit.study.training.schedules import batches
from iclaudit.study.training.shift_adversary import ShiftAdversary
from iclaudit.support.errors import InputError

_MAX_STEPS_PER_CALL = 50


def _steps_per_call(learner: keras.Model, settings: TrainingSettings) -> int:
    """Return how many training steps to run in one call of the step's graph.

    A small model's step costs less than the call itself, so a call takes several. The number
    divides the total steps and the intervals of checkpoints and of the length curriculum, so that
    no call straddles one of them.
    """
    if prefers_xla(learner):
        return 1
    curriculum_interval = settings.length_curriculum.every if settings.length_curriculum else 0
    return math.gcd(
        _MAX_STEPS_PER_CALL, settings.steps, settings.checkpoint_every, curriculum_interval
    )


class Trainer:
    """A resumable training loop that updates a Keras learner in place.

    Its random draws depend on the seed and the step alone, so a resumed training is exact.

    Args:
        learner: The model to train.
        tasks: The task family that the batches are drawn from.
        settings: The optimiser, the schedules, and any adversary or distribution shift.
        seed: The seed of all draws, and of the initial weights of a model that has none yet.
        xla: Whether to compile the step with XLA, provided that every layer supports it.

    Attributes:
        losses: The loss of each step so far.
        variables: The whole training state, in the order in which checkpoints store it.
        steps_per_call: The number of steps in one call of `take_steps`.
        take_steps: The graph that trains on `steps_per_call` stacked batches, and returns their
            losses.

    Raises:
        InputError: If the learner has no trainable Keras weights, or the prompts do not fit it.
    """

    def __init__(
        self,
        learner: keras.Model,
        tasks: TaskFamily,
        settings: TrainingSettings,
        seed: int,
        *,
        xla: bool = True,
    ) -> None:
        self.learner, self.settings = unwrapped(learner), settings
        rows, features = prompt_size(tasks)
        check_batch_size(settings.batch_size, rows, features)
        check_fits(learner, rows, features)
        is_keras = isinstance(self.learner, keras.Layer)
        if is_keras:
            storage.prepare_user_model(learner, tasks, seed)
        if not (is_keras and learner.trainable_weights):
            raise InputError("This learner has no Keras weights to train. Leave out its training.")
        # Only the loss is computed in training mode. An adversary attacks the model as deployed.
        self._in_training = KerasLearner(self.learner, training=True)
        self._in_inference = as_learner(self.learner)
        self._task = settings_of(tasks)
        self.tasks, self._spare_rows = many_queries.with_spare_rows(self.learner, tasks, rows)
        if hasattr(self.tasks, "for_training"):
            self.tasks = self.tasks.for_training()
        self._stream_seed = tf.Variable(0, trainable=False, dtype=tf.int64)
        self._start_phase(seed)
        self.optimizer = Optimizer(learner.trainable_weights, settings)
        self.variables = [*learner.weights, *self.optimizer.variables]
        # The seeds of dropout layers are state too, but are not among the weights.
        weights = set(map(id, learner.weights))
        self.variables += [each for each in learner.variables if id(each) not in weights]
        layers = layers_of(self.learner)
        self._loss_scale = None
        if any(layer.compute_dtype == "float16" for layer in layers):
            self._loss_scale = LossScale()
            self.variables += self._loss_scale.variables
        self._adversary = settings.adversary.build() if settings.adversary else None
        self._shift_adversary = None
        if settings.shift_radius:
            self._shift_adversary = ShiftAdversary(features, settings.shift_radius)
            self.variables += self._shift_adversary.variables
        self.steps_per_call = _steps_per_call(learner, settings)
        self.take_steps = as_graph(
            self._steps, xla=xla and all(each.supports_jit for each in layers)
        )

    def _start_phase(self, seed: int) -> None:
        """Clear the loss history, and seed the random draws of a new training with `seed`."""
        self.seed = seed
        self.losses: list[float] = []
        # Each earlier training offsets the seed, so that fine-tuning does not repeat its batches.
        self._stream_seed.assign(seed + (len(cards.training_phases(self.learner)) << 31))

    def restart(self, seed: int) -> None:
        """Prepare to train again from step 0 with `seed`, and with a fresh optimiser.

        The learner's current weights and the compiled step are kept.
        """
        self._start_phase(seed)
        self.optimizer.reset()
        if self._shift_adversary:
            self._shift_adversary.reset()

    def _steps(self, stack: Prompts) -> tf.Tensor:
        """Take a training step on each batch along the first axis of `stack`; return the losses."""

        def advance(index: tf.Tensor, losses: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            loss = self._step(map_fields(stack, lambda field: field[index]))
            return index + 1, tf.tensor_scatter_nd_update(losses, [[index]], [loss])

        count = stack.x.shape[0]
        start = tf.constant(0), tf.zeros(count)
        if count == 1:
            _, losses = advance(*start)
        else:
            _, losses = loop(lambda index, _: index < count, advance, start)
        return losses

    def _step(self, prompts: Prompts) -> tf.Tensor:
        """Take one optimiser step on a batch, after any shift and attack, and return its loss."""
        seed = stream_seed(self._stream_seed, Stream.ADVERSARY, self.optimizer.iterations)
        learner = self._in_inference
        rows = prompts.x.shape[1] - self._spare_rows
        if self._shift_adversary:
            prompts = self._shift_adversary(
                lambda x, y, q: learner(x[:, :rows], y[:, :rows], q), prompts
            )
        clean = shortened(prompts, rows)
        seen = self._adversary(learner, clean, seed) if self._adversary else clean
        model = self._in_training
        scale = self._loss_scale.value if self._loss_scale else 1.0
        if isinstance(model, many_queries.ManyQueries):
            seed = stream_seed(self._stream_seed, Stream.CONTEXT_LENGTH, self.optimizer.iterations)
            loss, gradients = many_queries.loss_and_gradients(model, prompts, seen, seed, scale)
        else:
            emphasis = self.settings.late_emphasis
            loss, gradients = loss_and_gradients(model, clean, seen, emphasis, scale=scale)
        if self._loss_scale:
            self._loss_scale.apply(self.optimizer, gradients)
        else:
            self.optimizer.apply(gradients)
        return loss

    def run(
        self, folder: Path | None = None, on_step: Callable[[list[float]], None] = lambda _: None
    ) -> None:
        """Train up to the last step, and record the training in the learner's model card.

        Args:
            folder: The folder of checkpoints to resume from and to save to, if any.
            on_step: Called with the losses so far after every `steps_per_call` steps. If it raises
                KeyboardInterrupt, a checkpoint is saved before the exception propagates.

        Raises:
            InputError: If the loss or a variable turns non-finite.
        """
        if folder:
            self.losses = checkpoints.restore(folder, self.variables)
        done = len(self.losses)
        stream = int(self._stream_seed)
        for stack in batches(
            self.tasks, self.settings, stream, done, self.steps_per_call, self._spare_rows
        ):
            for loss in self.take_steps(stack).numpy().tolist():
                self.losses.append(loss)
                if not math.isfinite(loss):
                    raise self._divergence_error(folder)
            done = len(self.losses)
            if done % self.settings.checkpoint_every == 0 or done == self.settings.steps:
                self._save(folder)
            try:
                on_step(self.losses)
            except KeyboardInterrupt:
                self._save(folder)
                raise
        cards.record_training(self.learner, self.settings.plain() | {"seed": self.seed}, self._task)

    def _save(self, folder: Path | None) -> None:
        """Check that every variable is finite, and write a checkpoint if a `folder` is given."""
        if not all(np.isfinite(variable).all() for variable in self.variables):
            raise self._divergence_error(folder)
        if folder:
            checkpoints.save(folder, self.variables, self.losses)

    def _divergence_error(self, folder: Path | None) -> InputError:
        """Return the error for a diverged training, which names the checkpoints' `folder`."""
        kept = ""
        if folder and folder.exists():
            kept = f" The last good checkpoint is kept in {folder}."
        return InputError(
            f"The loss or the weights turned non-finite at step {len(self.losses)}. Lower "
            f"learning_rate, or set clip_norm.{kept}"
        )
