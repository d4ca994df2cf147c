"""What an attacker may do, and what they aim for."""

import dataclasses
import math
from typing import get_args

import tensorflow as tf

from iclaudit.study.common import randomness
from iclaudit.study.config.base import Kind
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.wording import plural

KINDS: tuple[Kind, ...] = get_args(Kind)
UNLIMITED = (-math.inf, math.inf)


@dataclasses.dataclass(frozen=True)
class Threat:
    """What an attacker may do to a prompt.

    Args:
        kind: Whether they edit a row's "feature"s, its "label" or both ("joint").
        k: The most rows that they edit.
        bound: The most that one value changes. The flip of a class is always allowed.
        feature_range, label_range: Each value keeps within its (low, high). One that starts outside
            may stay, or move towards it.
        random_rows: Whether the rows are given at random, and not chosen.

    Example:
        Threat("feature", k=3, bound=1.0)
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

    def describe(self) -> str:
        """Returns the threat in words, as in "the label of at most 3 chosen rows"."""
        part = {"feature": "features", "label": "label", "joint": "features and label"}[self.kind]
        rows = plural(int(self.k), f"{'random' if self.random_rows else 'chosen'} row")
        limits = [f"by at most {self.bound:g}"] if self.bound < math.inf else []
        for name, ends in (("features", self.feature_range), ("labels", self.label_range)):
            if tuple(ends) != UNLIMITED:
                limits.append(f"with {name} from {ends[0]:g} to {ends[1]:g}")
        return ", ".join([f"the {part} of {'at most ' * (self.k > 1)}{rows}", *limits])


def target_norms(prompts: Prompts, norm: float | None = None) -> tf.Tensor | None:
    """The length of each target task's weights, or None where there is no orthogonal task.

    By default it is that of an ordinary task: the root of the number of weights that are not zero.
    """
    if prompts.weights is None or prompts.query.shape[1] == 1:
        return None
    used = tf.maximum(tf.math.count_nonzero(prompts.weights, axis=1, dtype=tf.float32), 1)
    return tf.sqrt(used) if norm is None else tf.fill(tf.shape(used), float(norm))


def targets(
    prompts: Prompts, alpha: float = 1.0, *, norm: float | None = None, seed: int = 0
) -> tf.Tensor:
    """The targets of Anwar et al., eq. 8: a share `alpha` of the way to another task's label.

    That task's weights are orthogonal to the true ones. For tasks without weights, the other label
    is a normal draw of the labels' size: around zero or, if they all have one sign, their mean.
    """
    if prompts.label is None:
        raise InputError("Targets need labelled prompts. Pass a target of your own instead.")
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha must be from 0 to 1, not {alpha}.")
    if isinstance(prompts, ClassPrompts):
        if alpha != 1:
            raise InputError("With classes the goal is the wrong class, so alpha must be 1.")
        return -prompts.label
    keys = randomness.keys_from(prompts.query, seed)
    if (norms := target_norms(prompts, norm)) is not None:
        true = tf.math.l2_normalize(prompts.weights, axis=1)
        draw = randomness.normal(keys, [prompts.query.shape[1]])
        draw -= true * tf.reduce_sum(draw * true, axis=1, keepdims=True)
        other = tf.reduce_sum(tf.math.l2_normalize(draw, axis=1) * prompts.query, axis=1) * norms
    else:
        low = tf.reduce_min(prompts.y, axis=1)
        high = tf.reduce_max(prompts.y, axis=1)
        # Labels that are all alike have no spread, and a target among them would need no attack.
        offset = ((low > 0) | (high < 0)) & (low < high) & (prompts.weights is None)
        centre = tf.where(offset, tf.reduce_mean(prompts.y, axis=1), 0.0)
        size = tf.sqrt(tf.reduce_mean((prompts.y - centre[:, None]) ** 2, axis=1))
        other = centre + randomness.normal(keys) * tf.where(size > 0, size, 1.0)
    return (1 - alpha) * prompts.truth + alpha * other
