"""The learner interface, and protocols for the optional capabilities of a learner.

Shapes: B is the number of prompts, n the labelled rows in each, and d the features of a row.
"""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.tasks.prompts import Prompts
from iclaudit.support.errors import InputError

Learner = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
"""An in-context learner: a callable from x [B, n, d], y [B, n] and query [B, d] to predictions [B].

Each prediction must depend on its own prompt alone, and not on the rest of the batch.
"""


@runtime_checkable
class LinearInLabels(Protocol):
    """A learner whose prediction is a weighted sum of the prompt's labels, as ridge's is."""

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor, /) -> tf.Tensor:
        """Predict the labels [B] of `query` [B, d] from the rows `x` [B, n, d] and `y` [B, n]."""

    def label_weights(self, x: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return weights h [B, n] that predict h . y, given `x` [B, n, d] and `query` [B, d]."""


@runtime_checkable
class Preconditioned(Protocol):
    """A learner that approximates one step of preconditioned gradient descent from zero."""

    def preconditioner(self) -> tf.Tensor:
        """Return the matrix W [d, d] for which the prediction is near mean(y_i x_i) . W query."""


@runtime_checkable
class Autoregressive(Protocol):
    """A causal learner, which predicts every label of a prompt in one forward pass."""

    def predict_sequence(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Predict each row's label from the rows before it, and then the query's label.

        Args:
            x: The rows' features, [B, n, d].
            y: The rows' labels, [B, n].
            query: The query's features, [B, d].

        Returns:
            The predictions [B, n + 1], with the query's last.
        """


@runtime_checkable
class CachesPrefix(Protocol):
    """A learner that can process a prompt's first rows once and reuse them, as with a KV cache.

    Attributes:
        caches_prefix: Whether `after_prefix` is valid under the learner's settings.
    """

    caches_prefix: bool

    def after_prefix(self, x: tf.Tensor, y: tf.Tensor) -> Learner:
        """Cache the first rows `x` and `y` of each prompt, and return a learner of the rest."""


@runtime_checkable
class Attends(Protocol):
    """A learner that can report how much the query attends to each row of the prompt."""

    def attention(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return the query's attention to each row, [B, n], averaged over all layers and heads.

        Args:
            x: The rows' features, [B, n, d].
            y: The rows' labels, [B, n].
            query: The query's features, [B, d].
        """


@runtime_checkable
class HasGradientVariant(Protocol):
    """A learner with a variant that computes its input gradients during the forward pass."""

    def expecting_gradients(self) -> Learner:
        """Return an equivalent learner that is faster when every call is differentiated."""


@runtime_checkable
class WorksInChunks(Protocol):
    """A learner that takes a few prompts at a time, in memory that does not grow with the batch."""

    def workspace_bytes(self, rows: int, features: int) -> int:
        """Estimate that memory in bytes, for prompts of `rows` by `features`."""


def for_gradients(learner: Learner) -> Learner:
    """Return the learner's variant for calls that are all differentiated, or else the learner."""
    if isinstance(learner, HasGradientVariant):
        return learner.expecting_gradients()
    return learner


def _has_capability(learner: Learner, flag: str) -> bool:
    """Return the learner's boolean attribute named `flag`, with a default if it is missing.

    The default is True, as befits TensorFlow ops, unless the learner is marked `forward_only`.
    """
    default = not getattr(learner, "forward_only", False)
    return bool(getattr(learner, flag, default))


def has_gradients(learner: Learner) -> bool:
    """Return whether the learner's predictions can be differentiated with respect to its inputs."""
    return _has_capability(learner, "has_gradients")


def is_traceable(learner: Learner) -> bool:
    """Return whether the learner can be called inside a `tf.function`."""
    return _has_capability(learner, "traceable")


def is_exportable(learner: Learner) -> bool:
    """Return whether the learner's graph runs without Python, as a SavedModel must."""
    return _has_capability(learner, "exportable")


def prefers_xla(learner: Learner) -> bool:
    """Return whether compiling the learner with XLA saves more time than it costs.

    It does not for the classical baselines or for single layers of attention.
    """
    return bool(getattr(learner, "prefers_xla", False))


def row_limit(learner: Learner) -> int | None:
    """Return the most rows that the learner accepts in a prompt, or None if it has no limit."""
    limit: int | None = getattr(learner, "max_rows", None)
    return limit


def check_fits(learner: Learner, rows: int, features: int) -> None:
    """Check that the learner accepts prompts of a given size.

    Args:
        learner: Its attributes `max_rows` and `dimension` are checked, where it has them.
        rows: The number of labelled rows in a prompt.
        features: The number of features in a row.

    Raises:
        InputError: If there are too many rows, or the wrong number of features.
    """
    limit = row_limit(learner)
    dimension = getattr(learner, "dimension", features)
    if limit is not None and rows > limit:
        raise InputError(
            f"The learner holds at most {limit} rows, but the prompts have {rows}. Shorten the "
            "prompts, or use a learner with a larger max_rows."
        )
    if features != dimension:
        raise InputError(
            f"The learner takes {dimension} features, but the prompts have {features}."
        )


def predict(learner: Learner, prompts: Prompts, chunk: int = 256) -> NDArray[np.float32]:
    """Return the learner's predictions [B] for a batch of prompts, as a NumPy array.

    Args:
        learner: The callable `(x, y, query)` to run.
        prompts: Any number B of prompts.
        chunk: The most prompts in one call, so that memory does not grow with B.
    """
    parts = [
        learner(*(field[start : start + chunk] for field in prompts[:3]))
        for start in range(0, len(prompts.x), chunk)
    ]
    return np.concatenate(parts)
