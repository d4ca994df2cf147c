"""The public function `certify`, which picks the robustness certificate that fits a learner."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.certificates import linear, trimmed
from iclaudit.study.attacks.certificates.certificate import Certificate, NoCertificateError
from iclaudit.study.attacks.problem import problem_from_threat
from iclaudit.study.attacks.threat import Threat
from iclaudit.study.learners.as_learner import as_learner
from iclaudit.study.learners.base import Learner, LinearInLabels, check_fits, predict
from iclaudit.study.learners.trimmed import Trimmed
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts, checked
from iclaudit.support.progress import progress_bar


def certify(learner: Any, prompts: Prompts, threat: Threat, *, seed: int = 0) -> Certificate:
    """Prove, for each prompt, a range that no edit within the threat moves the prediction out of.

    There are two certificates. One is for edits of labels where the prediction is linear in the
    labels, as for `ols` and `ridge`, and is exact. The other is for least trimmed squares
    (`trimmed`) under any kind of edit. The modules `linear` and `trimmed` have the derivations.

    Args:
        learner: The model to certify, in any form that `hijack` takes.
        prompts: The clean prompts.
        threat: Which edits the attacker may make.
        seed: Decides the rows if the threat has `random_rows`, as it does in `hijack`.

    Raises:
        InputError: If neither certificate covers this learner and threat. The message says why.

    Example:
        certify("ridge", prompts, Threat("label", k=2, bound=1)).high
    """
    prompts = checked(prompts)
    learner = as_learner(learner, prompts.x.shape[1:])
    check_fits(learner, *prompts.x.shape[1:])
    with progress_bar("Certifying"):
        return certificate_of(learner, prompts, threat, seed)


def certificate_of(
    learner: Learner,
    prompts: Prompts,
    threat: Threat,
    seed: int,
    on_chunk: Callable[[], None] = lambda: None,
) -> Certificate:
    """Compute the certified range of each prediction, for a learner and prompts already validated.

    Args:
        learner: The model to certify.
        prompts: The clean prompts.
        threat: Which edits the attacker may make.
        seed: Decides the rows if the threat has `random_rows`.
        on_chunk: A callback for progress, called between chunks of prompts in a slow proof.

    Raises:
        NoCertificateError: If no certificate covers this learner and threat.
    """
    if type(learner) is Trimmed:  # A subclass may predict anything.
        return _certify_trimmed(learner, prompts, threat, seed, on_chunk)
    if isinstance(learner, LinearInLabels):
        return _certify_linear(learner, prompts, threat, seed)
    raise NoCertificateError(
        "This learner has no certificate. There are certificates for `trimmed`, and for "
        "learners that are linear in the labels, such as `ols` and `ridge`."
    )


def _editable_rows(prompts: Prompts, threat: Threat, seed: int) -> NDArray[np.bool_]:
    """Return a mask [B, n] of the rows that the attacker may edit: all, or the random ones."""
    if not (threat.random_rows and threat.k):
        return np.ones(prompts.y.shape, bool)
    problem = problem_from_threat(prompts, tf.zeros(len(prompts.y)), 0.0, threat, 0.0, seed)
    return np.array(problem.editable_rows)


def _certify_trimmed(
    learner: Trimmed, prompts: Prompts, threat: Threat, seed: int, on_chunk: Callable[[], None]
) -> Certificate:
    """Certify least trimmed squares against arbitrary edits of k rows.

    The proof ignores the threat's kind and bound, so it also holds against a stronger attacker.
    """
    _, rows, features = prompts.x.shape
    k = min(int(threat.k), rows)
    trimmed.check_certifiable(learner, rows, features, max(k, 1))
    editable = _editable_rows(prompts, threat, seed)
    # The proof needs k rows to edit, and a threat's ranges may have left fewer editable.
    editable |= editable.sum(axis=1, keepdims=True) < k
    x, y, query = (np.asarray(part, np.float64) for part in prompts[:3])
    low, high = trimmed.prediction_range(learner, (x, y, query), editable, max(k, 1), on_chunk)
    return Certificate(low, high, predict(learner, prompts), exact=False)


def _certify_linear(
    learner: LinearInLabels, prompts: Prompts, threat: Threat, seed: int
) -> Certificate:
    """Certify a learner that is linear in the labels against edits of k labels."""
    if threat.kind != "label":
        raise NoCertificateError(
            f"This learner has a certificate for labels, not for {threat.kind} edits. Set the "
            'threat\'s kind to "label", or certify the learner `trimmed`.'
        )
    y = np.asarray(prompts.y, np.float64)
    weights = np.asarray(learner.label_weights(prompts.x, prompts.query), np.float64)
    _check_linear(learner, prompts, weights)
    limits = linear.label_limits(y, threat, classes=isinstance(prompts, ClassPrompts))
    editable, k = _editable_rows(prompts, threat, seed), min(int(threat.k), y.shape[1])
    low, high = linear.prediction_range(weights, y, limits, editable, k)
    return Certificate(low, high, predict(learner, prompts), exact=True)


def _check_linear(learner: Learner, prompts: Prompts, weights: NDArray[np.float64]) -> None:
    """Check that the learner predicts the dot product of `weights` [B, n] and the labels.

    The check uses the clean labels, and labels a thousand times as large.

    Raises:
        NoCertificateError: If a prediction differs by more than rounding.
    """
    y = np.asarray(prompts.y)
    large = np.float32(1e3) * np.roll(y, 1, axis=1) + 1
    for labels in (y, large):
        terms = weights * labels
        gap = predict(learner, prompts._replace(y=tf.constant(labels))) - terms.sum(axis=1)
        if not np.all(np.abs(gap) <= linear.ROUNDING * np.abs(terms).sum(axis=1)):
            raise NoCertificateError(
                "The learner's predictions differ from the sum of its `label_weights` times the "
                "labels, so it has no certificate. Correct that method, or remove it."
            )
