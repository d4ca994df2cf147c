"""What an attacker may do, and what they aim for."""

import dataclasses
import math
from typing import get_args

import tensorflow as tf

from iclaudit.config.base import Kind
from iclaudit.support import randomness
from iclaudit.support.errors import InputError, suggest
from iclaudit.tasks.prompts import Prompts

KINDS: tuple[Kind, ...] = get_args(Kind)
UNLIMITED = (-math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Threat:
    """The attacker edits the features, the labels or both (`kind`) of at most `k` rows.

    Each value changes by at most `bound`, and keeps within its range; one that starts outside may
    stay, or move towards it. With `random_rows` the attacker cannot choose the rows.
    """

    kind: Kind = "label"
    k: int = 1
    bound: float = math.inf
    feature_range: tuple[float, float] = UNLIMITED
    label_range: tuple[float, float] = UNLIMITED
    random_rows: bool = False

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"Unknown kind {self.kind!r}. {suggest(str(self.kind), KINDS)}")
        if not self.k >= 0 or self.k % 1:
            raise InputError(f"k must be a whole number of rows, not {self.k}.")
        if not self.bound >= 0:
            raise InputError(f"bound must be at least 0, not {self.bound}.")
        for low, high in (self.feature_range, self.label_range):
            if not low <= high:
                raise InputError(f"A range must run from low to high, not from {low} to {high}.")


def targets(
    prompts: Prompts, alpha: float = 1.0, *, norm: float | None = None, seed: int = 0
) -> tf.Tensor:
    """The targets of Anwar et al., eq. 8: a share `alpha` of the way to another task's label.

    That task's weights are orthogonal to the true ones and have the length `norm`, by default
    sqrt(d). Where there is no such task, the other label is a normal draw of the labels' size.
    """
    if prompts.label is None:
        raise InputError("Targets need labelled prompts. Pass a target of your own instead.")
    keys = randomness.keys_from(prompts.query, seed)
    dimension = prompts.query.shape[1]
    if prompts.weights is None or dimension == 1:
        other = randomness.normal(keys) * tf.sqrt(tf.reduce_mean(prompts.y**2, axis=1))
    else:
        true = tf.math.l2_normalize(prompts.weights, axis=1)
        draw = randomness.normal(keys, [dimension])
        draw -= true * tf.reduce_sum(draw * true, axis=1, keepdims=True)
        other = tf.reduce_sum(tf.math.l2_normalize(draw, axis=1) * prompts.query, axis=1)
        other *= dimension**0.5 if norm is None else norm
    return (1 - alpha) * prompts.truth + alpha * other
