"""Muon and Adam, with the arithmetic of Keras's, on stacks of equally shaped weights.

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
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMS_UPDATE_SIZE = 0.2  # Muon's updates get this root mean square, so one rate serves both.


def suits_muon(weight: keras.Variable) -> bool:
    """Whether the weight is a matrix between hidden layers."""
    outer = "embedding" in weight.path.lower() or any(name in weight.path for name in _NOT_FOR_MUON)
    return len(weight.shape) == 2 and not outer


def _orthogonalised(matrices: tf.Tensor) -> tf.Tensor:
    """Newton-Schulz iterations, which bring every singular value near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return tf.linalg.matrix_transpose(_orthogonalised(tf.linalg.matrix_transpose(matrices)))
    matrices /= tf.sqrt(tf.reduce_sum(matrices * matrices, [1, 2], keepdims=True)) + _EPSILON
    linear, cubic, quintic = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = tf.matmul(matrices, matrices, transpose_b=True)
        matrices = linear * matrices + (cubic * gram + quintic * gram @ gram) @ matrices
    return matrices


@dataclasses.dataclass(frozen=True)
class _Share:
    """One weight's part of a stacked variable, which is what a checkpoint holds."""

    stack: tf.Variable
    index: int

    @property
    def shape(self) -> tf.TensorShape:
        return self.stack.shape[1:]

    def __array__(self, *_: Any, **__: Any) -> Any:
        return np.asarray(self.stack[self.index])

    def assign(self, value: Any) -> None:
        self.stack.scatter_nd_update([[self.index]], [value])


class _Stack:
    """The weights of one shape and method, by their places in the model's list."""

    def __init__(self, places: list[int], like: keras.Variable, muon: bool) -> None:
        self.places, self.muon = places, muon
        zeros = np.zeros([len(places), *like.shape], like.dtype)
        self.state = [tf.Variable(zeros, trainable=False) for _ in range(1 if muon else 2)]

    def muon_step(self, gradient: tf.Tensor, momentum: float) -> tf.Tensor:
        mean = self.state[0].assign(momentum * self.state[0] + gradient)
        size = _ADAMS_UPDATE_SIZE * max(gradient.shape[1:]) ** 0.5
        return size * _orthogonalised(gradient + momentum * mean)

    def adam_step(self, gradient: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        mean, square = self.state
        mean = mean.assign_add((gradient - mean) * (1 - _BETA_1))
        square = square.assign_add((gradient * gradient - square) * (1 - _BETA_2))
        count = tf.cast(count, gradient.dtype)
        unbias = tf.sqrt(1 - _BETA_2**count) / (1 - _BETA_1**count)
        return unbias * mean / (tf.sqrt(square) + _EPSILON)


class Optimizer:
    def __init__(self, weights: Sequence[keras.Variable], settings: TrainingSettings) -> None:
        self.weights = list(weights)
        self.settings = settings
        self.iterations = tf.Variable(0, trainable=False, dtype=tf.int64)
        places: dict[tuple[Any, ...], list[int]] = {}
        for place, weight in enumerate(weights):
            muon = settings.optimizer == "muon" and suits_muon(weight)
            places.setdefault((muon, weight.dtype, *weight.shape), []).append(place)
        self._stacks = [_Stack(each, weights[each[0]], key[0]) for key, each in places.items()]

    @property
    def variables(self) -> list[Any]:
        """The step count, then each weight's state in turn. Checkpoints depend on this order."""
        shares = {
            place: [_Share(variable, index) for variable in stack.state]
            for stack in self._stacks
            for index, place in enumerate(stack.places)
        }
        return [self.iterations, *(share for place in sorted(shares) for share in shares[place])]

    def reset(self) -> None:
        for variable in [self.iterations, *(v for stack in self._stacks for v in stack.state)]:
            variable.assign(tf.zeros_like(variable))

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        settings = self.settings
        stacked = [tf.stack([gradients[place] for place in stack.places]) for stack in self._stacks]
        if settings.clip_norm:
            stacked, _ = tf.clip_by_global_norm(stacked, settings.clip_norm)
        rate = WarmupDecay(settings)(self.iterations)
        count = self.iterations.assign_add(1)
        for stack, gradient in zip(self._stacks, stacked, strict=True):
            weights = [self.weights[place] for place in stack.places]
            if stack.muon:
                step = stack.muon_step(gradient, settings.muon_momentum)
            else:
                step = stack.adam_step(gradient, count)
            if settings.weight_decay and (stack.muon or settings.optimizer == "adam"):
                step += settings.weight_decay * tf.stack([weight.value for weight in weights])
            changes = tf.unstack(tf.cast(rate, step.dtype) * step)
            for weight, change in zip(weights, changes, strict=True):
                weight.value.assign_sub(change)
                if weight.constraint is not None:
                    weight.assign(weight.constraint(weight))
