"""The learner interface, and the extra abilities that a learner may have."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.tasks.prompts import Prompts
from iclaudit.support.errors import InputError

Learner = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
"""Maps x [B, n, d], y [B, n] and query [B, d] to a prediction [B], each prompt on its own."""


@runtime_checkable
class LinearInLabels(Protocol):
    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor, /) -> tf.Tensor: ...

    def label_weights(self, x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Returns h [B, n] such that the prediction is h . y."""


@runtime_checkable
class Preconditioned(Protocol):
    def preconditioner(self) -> tf.Tensor:
        """Returns W [d, d] such that the prediction is near mean(y_i x_i) . W query."""


@runtime_checkable
class Autoregressive(Protocol):
    def predict_sequence(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predicts each label from the rows before it, and last the query's: [B, n + 1]."""


@runtime_checkable
class CachesPrefix(Protocol):
    caches_prefix: bool

    def after_prefix(self, x: tf.Tensor, y: tf.Tensor) -> Learner:
        """Reads these first rows once, and returns a learner of the rows that follow."""


@runtime_checkable
class Attends(Protocol):
    def attention(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """The share of the query's attention on each row, over all layers and heads: [B, n]."""


@runtime_checkable
class DifferentiatesItself(Protocol):
    def expecting_gradients(self) -> Learner:
        """The same learner, in a form that is faster where every call is differentiated."""


def for_gradients(learner: Learner) -> Learner:
    """Returns the form of a learner to use where every call is differentiated."""
    return learner.expecting_gradients() if isinstance(learner, DifferentiatesItself) else learner


def _has(learner: Learner, ability: str) -> bool:
    """TensorFlow ops have each ability and `forward_only` models none, unless they say so."""
    return bool(getattr(learner, ability, not getattr(learner, "forward_only", False)))


def has_gradients(learner: Learner) -> bool:
    return _has(learner, "has_gradients")


def is_traceable(learner: Learner) -> bool:
    """Whether it can be called inside a `tf.function`."""
    return _has(learner, "traceable")


def is_exportable(learner: Learner) -> bool:
    """Whether its graph runs without Python, as a SavedModel must."""
    return _has(learner, "exportable")


def prefers_xla(learner: Learner) -> bool:
    """Whether compiling repays its cost. For solvers and single layers it does not."""
    return bool(getattr(learner, "prefers_xla", False))


def row_limit(learner: Learner) -> int | None:
    limit: int | None = getattr(learner, "max_rows", None)
    return limit


def check_fits(learner: Learner, rows: int, features: int) -> None:
    limit = row_limit(learner)
    dimension = getattr(learner, "dimension", features)
    if limit is not None and rows > limit:
        raise InputError(f"The learner holds at most {limit} rows, but the prompts have {rows}.")
    if features != dimension:
        raise InputError(
            f"The learner takes {dimension} features, but the prompts have {features}."
        )


def predict(learner: Learner, prompts: Prompts, chunk: int = 256) -> NDArray[np.float32]:
    """Predicts in chunks, so that memory does not grow with the number of prompts."""
    parts = [
        learner(*(field[start : start + chunk] for field in prompts[:3]))
        for start in range(0, len(prompts.x), chunk)
    ]
    return np.concatenate(parts)
