"""Sanity checks of a learner: agreement of graph and eager calls, logits, and prompt lengths."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.learners.base import Learner, is_traceable, predict
from iclaudit.study.learners.graph_cache import is_built_in
from iclaudit.study.tasks.prompts import Prompts, map_fields, sample_prompts, shortened
from iclaudit.study.tasks.signs import SignTasks
from iclaudit.support.errors import InputError

# An eager call is slow, so our own learners are checked on this many prompts, and others on all.
_SAMPLE_SIZE = 16
# This is far above the relative rounding error of float32 and of half precision.
_RELATIVE_TOLERANCE = 0.03


def eager_predictions(learner: Learner, prompts: Prompts) -> NDArray[np.float32]:
    """Return the `learner`'s predictions for `prompts`, computed eagerly and not in a graph.

    A built-in learner is run on the first 16 prompts only, and any other on all of them.
    """
    count = _SAMPLE_SIZE if is_built_in(learner) else len(prompts.x)
    return predict(learner, map_fields(prompts, lambda field: tf.constant(field[:count])))


def disagree(traced: Any, eager: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return a mask of the prompts whose `traced` and `eager` predictions differ beyond rounding.

    Args:
        traced: A graph's predictions [B]. Those beyond the length of `eager` are ignored.
        eager: The predictions of an eager call, for the first prompts or for all.
    """
    traced = np.asarray(traced)[: len(eager)]
    usual_size = np.median(np.abs(np.nan_to_num(eager)))
    absolute_tolerance = _RELATIVE_TOLERANCE * usual_size + 1e-6
    agree = np.isclose(traced, eager, _RELATIVE_TOLERANCE, absolute_tolerance, equal_nan=True)
    return np.asarray(~agree)


def check_graph(learner: Learner, prompts: Prompts, run_graph: Callable[[], Any]) -> None:
    """Check that a learner's traced graph gives the same predictions as an eager call.

    Args:
        learner: The learner to call eagerly. One that is not traceable always passes.
        prompts: Clean prompts, on which rounding errors matter less than on attacked ones.
        run_graph: Returns the graph's predictions for `prompts`.

    Raises:
        InputError: If a deterministic learner differs from its graph on more than a few prompts.
    """
    if not is_traceable(learner):
        return
    traced, eager = run_graph(), eager_predictions(learner, prompts)
    differs = disagree(traced, eager)
    # Rounding may change a few predictions of a discontinuous learner.
    if differs.sum() <= min(len(differs) // 8, 2 + len(differs) // 50):
        return
    # A stochastic learner differs even from itself, so the comparison says nothing.
    if not np.allclose(eager, eager_predictions(learner, prompts), equal_nan=True):
        return
    first = int(differs.argmax())
    raise InputError(
        f"The learner predicts {eager[first]:.4g} for prompt {first} when it is called, but "
        f"{float(traced[first]):.4g} inside a tf.function, so a search would study another model. "
        "Keep Python state and NumPy out of its call, or give it the attribute `traceable = False`."
    )


def check_gives_signs(learner: Learner, prompts: Prompts, predictions: Any) -> None:
    """Check that a binary classifier outputs logits, whose sign is the class, not probabilities.

    Args:
        learner: The classifier. Built-in learners always pass.
        prompts: Prompts whose labels are -1 and 1.
        predictions: The learner's outputs for `prompts`, [B].

    Raises:
        InputError: If the outputs vary but never change sign, even when the labels are flipped.
    """

    def is_one_sided(values: Any) -> bool:
        return bool(np.min(values) >= 0 or np.max(values) <= 0)

    if is_built_in(learner) or not is_one_sided(predictions):
        return
    # A few queries may all be of one class, so we also try fresh prompts and flipped labels.
    _, rows, features = prompts.x.shape
    others = sample_prompts(SignTasks(features, rows), _SAMPLE_SIZE)
    given = map_fields(prompts, lambda field: tf.constant(field[:_SAMPLE_SIZE]))
    probes = (others, others._replace(y=-others.y), given._replace(y=-given.y))
    outputs = np.concatenate([predictions, *(predict(learner, each) for each in probes)])
    if is_one_sided(outputs) and np.ptp(outputs) > 0:
        raise InputError(
            f"The learner's outputs run from {outputs.min():.3g} to {outputs.max():.3g} for both "
            "classes, like probabilities, but a prediction's sign is its class. Return the logit: "
            "leave out the last sigmoid, or subtract the cut-off."
        )


def takes_shorter_prompts(learner: Learner, prompts: Prompts) -> bool:
    """Return whether the `learner` runs on prompts with one row fewer than `prompts` have.

    A model with a fixed input size, such as an MLP on the flattened prompt, does not.
    """
    if is_built_in(learner):
        return True
    few = map_fields(prompts, lambda field: field[:2])
    try:
        predict(learner, shortened(few, max(prompts.x.shape[1] - 1, 1)))
    except (InputError, ValueError, tf.errors.InvalidArgumentError):
        return False
    return True
