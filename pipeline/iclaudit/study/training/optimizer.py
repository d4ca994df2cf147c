"""The Muon and Adam optimisers, with the arithmetic of Keras's, on stacks of same-shaped weights.

Keras traces an update for each weight. A deep model has few shapes, so one update for each shape is
far less to trace and to compile.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.training.schedules import WarmupDecay

_NOT_FOR_MUON = ("read_in", "read_out", "positions")
_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
# Muon's updates are scaled to about the root mean square of Adam's, so that one learning rate
# serves both.
_MUON_UPDATE_RMS = 0.2


def suits_muon(weight: keras.Variable) -> bool:
    """Return whether Muon may update `weight`: it must be a matrix between hidden layers."""
    is_embedding = "embedding" in weight.path.lower()
    is_input_or_output = is_embedding or any(name in weight.path for name in _NOT_FOR_MUON)
    return len(weight.shape) == 2 and not is_input_or_output


def _orthogonalised(matrices: tf.Tensor) -> tf.Tensor:
    """Approximately orthogonalise each of `matrices` [k, m, n] by Newton-Schulz iterations.

    Dividing by the Frobenius norm puts every singular value s in [0, 1]. An iteration maps X to
    a X + b (X X') X + c (X X')^2 X, which keeps the singular vectors and maps s to
    a s + b s^3 + c s^5. Repeating that polynomial brings every s near 1.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return tf.linalg.matrix_transpose(_orthogonalised(tf.linalg.matrix_transpose(matrices)))
    matrices /= tf.sqrt(tf.reduce_sum(matrices * matrices, [1, 2], keepdims=True)) + _EPSILON
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(matrices, matrices, transpose_b=True)
        matrices = linear * matrices + (cubic * gram + quintic * gram @ gram) @ matrices
    return matrices


@dataclasses.dataclass(frozen=True)
class _StateSlice:
    """A view of one weight's entry in a stacked optimiser variable, for checkpoints.

    Like a variable, it has a shape, converts to an array and can be assigned.
    """

    stack: tf.Variable
    index: int

    @property
    def shape(self) -> tf.TensorShape:
        return self.stack.shape[1:]

    def __array__(self, *_: Any, **__: Any) -> Any:
        return np.asarray(self.stack[self.index])

    def assign(self, value: Any) -> None:
        """Overwrite this weight's entry of the stacked variable with `value`."""
        self.stack.scatter_nd_update([[self.index]], [value])


class _WeightGroup:
    """The stacked optimiser state of the weights that share a shape, a dtype and an update rule.

    Args:
        positions: The indices of those weights in the model's list of trainable weights.
        like: One of the weights, which gives the shape and the dtype.
        muon: Whether Muon updates them, and not Adam.

    Attributes:
        state: Muon's momentum, or Adam's first and second moments, each as [weights, *shape].
    """

    def __init__(self, positions: list[int], like: keras.Variable, muon: bool) -> None:
        self.positions, self.muon = positions, muon
        zeros = np.zeros([len(positions), *like.shape], like.dtype)
        self.state = [tf.Variable(zeros, trainable=False) for _ in range(1 if muon else 2)]

    def muon_step(self, gradient: tf.Tensor, momentum: float) -> tf.Tensor:
        """Update the momentum with the stacked `gradient`, and return Muon's step.

        The step is the orthogonalised Nesterov momentum, before the learning rate is applied.
        """
        mean = self.state[0].assign(momentum * self.state[0] + gradient)
        # An orthogonal [m, n] matrix has the root mean square 1 / sqrt(max(m, n)).
        size = _MUON_UPDATE_RMS * max(gradient.shape[1:]) ** 0.5
        return size * _orthogonalised(gradient + momentum * mean)

    def adam_step(self, gradient: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Update the moments with the stacked `gradient`, and return Adam's step.

        `count` is the step's number, from 1, for the bias correction. The learning rate is not yet
        applied.
        """
        mean, square = self.state
        mean = mean.assign_add((gradient - mean) * (1 - _BETA_1))
        square = square.assign_add((gradient * gradient - square) * (1 - _BETA_2))
        count = tf.cast(count, gradient.dtype)
        bias_correction = tf.sqrt(1 - _BETA_2**count) / (1 - _BETA_1**count)
        return bias_correction * mean / (tf.sqrt(square) + _EPSILON)


class Optimizer:
    """A Muon or Adam optimiser with gradient clipping, weight decay and a learning-rate schedule.

    Under Muon, the weights that are not hidden matrices get Adam's update, without weight decay.

    Args:
        weights: The variables to train.
        settings: The choice of optimiser, and its hyperparameters.

    Attributes:
        iterations: The number of steps so far.
    """

    def __init__(self, weights: Sequence[keras.Variable], settings: TrainingSettings) -> None:
        self.weights = list(weights)
        self.settings = settings
        self.iterations = tf.Variable(0, trainable=False, dtype=tf.int64)
        positions: dict[tuple[Any, ...], list[int]] = {}
        for position, weight in enumerate(weights):
            muon = settings.optimizer == "muon" and suits_muon(weight)
            positions.setdefault((muon, weight.dtype, *weight.shape), []).append(position)
        self._groups = [
            _WeightGroup(each, weights[each[0]], key[0]) for key, each in positions.items()
        ]

    @property
    def variables(self) -> list[Any]:
        """The optimiser's state: the step count, then each weight's moments in turn.

        Checkpoints depend on this order.
        """
        slices = {
            position: [_StateSlice(variable, index) for variable in group.state]
            for group in self._groups
            for index, position in enumerate(group.positions)
        }
        return [
            self.iterations,
            *(each for position in sorted(slices) for each in slices[position]),
        ]

    def reset(self) -> None:
        """Set the optimiser's step count and all its moments to zero."""
        for variable in [self.iterations, *(v for group in self._groups for v in group.state)]:
            variable.assign(tf.zeros_like(variable))

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        """Update the weights in place by one step, given their `gradients` in the same order."""
        settings = self.settings
        stacked = [
            tf.stack([gradients[position] for position in group.positions])
            for group in self._groups
        ]
        if settings.clip_norm:
            stacked, _ = tf.clip_by_global_norm(stacked, settings.clip_norm)
        rate = WarmupDecay(settings)(self.iterations)
        count = self.iterations.assign_add(1)
        for group, gradient in zip(self._groups, stacked, strict=True):
            weights = [self.weights[position] for position in group.positions]
            if group.muon:
                step = group.muon_step(gradient, settings.muon_momentum)
            else:
                step = group.adam_step(gradient, count)
            if settings.weight_decay and (group.muon or settings.optimizer == "adam"):
                step += settings.weight_decay * tf.stack([weight.value for weight in weights])
            changes = tf.unstack(tf.cast(rate, step.dtype) * step)
            for weight, change in zip(weights, changes, strict=True):
                weight.value.assign_sub(change)
                if weight.constraint is not None:
                    weight.assign(weight.constraint(weight))
