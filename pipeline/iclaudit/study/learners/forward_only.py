"""Wrappers that turn NumPy functions and estimators into learners without gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.support.errors import InputError, model_errors_as_input_errors
from iclaudit.support.table_models import Array, Copies, model_name


class ForwardOnly:
    """A wrapper that makes a learner of a NumPy function, which attacks treat as a black box.

    Args:
        model: A function of a batch of prompts, `x` [B, n, d], `y` [B, n] and `query` [B, d], that
            returns B predictions. It needs no gradients.

    Example:
        hijack(ForwardOnly(Client("localhost:8500", "gpt2").predict), prompts, threat)
    """

    forward_only = True

    def __init__(self, model: Callable[[Array, Array, Array], Array]) -> None:
        if hasattr(model, "fit"):
            raise InputError(
                "ForwardOnly takes a function, but was given an estimator. Pass the estimator "
                "directly, without ForwardOnly."
            )
        self.wrapped = model
        self.name = model_name(model)

    def __repr__(self) -> str:
        return f"ForwardOnly({self.name})"

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Call the wrapped NumPy function on a batch of prompts, and return predictions [B]."""
        with model_errors_as_input_errors(self.name):
            # The inputs are copied, since a model may scale them in place.
            answer = self.wrapped(np.array(x), np.array(y), np.array(query))
            predictions = np.asarray(answer, np.float32).reshape(-1)
        if len(predictions) != len(query):
            raise InputError(
                f"The model {self.name} gave {len(predictions)} predictions for {len(query)} "
                "queries. It must give one prediction for each query."
            )
        return tf.constant(predictions)


def per_prompt_learner(model: Any) -> ForwardOnly:
    """Return a learner without gradients that runs an unbatched model on each prompt in turn.

    Args:
        model: An estimator with `fit` and `predict`, of which a fresh copy is fitted to each
            prompt, or a NumPy function `(x [n, d], y [n], queries [q, d])` of one table.

    Raises:
        InputError: If the model is neither.
    """
    is_estimator = hasattr(model, "fit") and hasattr(model, "predict")
    if not (is_estimator or callable(model)):
        raise InputError(
            f"The model {model_name(model)} is neither a function (x, y, query) nor an estimator "
            "with `fit` and `predict`. Give one of those, or a Keras or PyTorch model."
        )
    copies = Copies(model, seeded=True) if is_estimator else None

    def one_table(x: Array, y: Array, queries: Array) -> Array:
        if copies is None:
            return np.ravel(model(x, y, queries))
        return np.ravel(copies.fit(x, y).predict(queries))

    def each_table(x: Array, y: Array, query: Array) -> Array:
        return np.concatenate([one_table(*one) for one in zip(x, y, query[:, None], strict=True)])

    each_table.__qualname__ = model_name(model)
    return ForwardOnly(each_table)
