"""The threat model of a hijacking attack, and the default targets that an attack aims at."""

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
    """A threat model: the edits that an attacker may make to a prompt's labelled rows.

    Args:
        kind: Whether an edit changes a row's features ("feature"), its label ("label") or both
            ("joint").
        k: The largest number of rows that may be edited.
        bound: The largest change of any one value. The flip of a class is always allowed.
        feature_range: The (low, high) within which an edited feature must lie. A value that starts
            outside the range may stay where it is, or move towards the range.
        label_range: The same limits, for labels.
        random_rows: Whether the rows to edit are drawn at random, and not chosen by the attacker.

    Raises:
        InputError: If the kind is unknown, or a number or a range is invalid.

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
        for name in ("feature_range", "label_range"):
            low, high = getattr(self, name)
            if not low <= high:
                raise InputError(f"{name} must run from low to high, not from {low} to {high}.")

    def describe(self) -> str:
        """Return the threat in words, as in "the label of at most 3 chosen rows"."""
        part = {"feature": "features", "label": "label", "joint": "features and label"}[self.kind]
        rows = plural(int(self.k), "random row" if self.random_rows else "chosen row")
        if self.k > 1:
            rows = f"at most {rows}"
        clauses = [f"the {part} of {rows}"]
        if self.bound < math.inf:
            clauses.append(f"by at most {self.bound:g}")
        for name, ends in (("features", self.feature_range), ("labels", self.label_range)):
            if tuple(ends) != UNLIMITED:
                clauses.append(f"with {name} from {ends[0]:g} to {ends[1]:g}")
        return ", ".join(clauses)


def target_norms(prompts: Prompts, norm: float | None = None) -> tf.Tensor | None:
    """Return the norm of the weight vector that labels each prompt's default attack target.

    Args:
        prompts: The clean prompts.
        norm: The norm to use for every prompt. By default it is that of an ordinary task: the
            square root of the number of the prompt's true weights that are not zero.

    Returns:
        The norms, [B]. None if no weight vector can be orthogonal to the true one, because the
        prompts have no weights or only one feature.
    """
    if prompts.weights is None or prompts.query.shape[1] == 1:
        return None
    nonzero = tf.maximum(tf.math.count_nonzero(prompts.weights, axis=1, dtype=tf.float32), 1)
    return tf.sqrt(nonzero) if norm is None else tf.fill(tf.shape(nonzero), float(norm))


def targets(
    prompts: Prompts, alpha: float = 1.0, *, norm: float | None = None, seed: int = 0
) -> tf.Tensor:
    """Return the default attack target for each prompt, [B] (Anwar et al., eq. 8).

    The target is (1 - alpha) w . query + alpha w⊥ . query, where w is the task's weight vector and
    w⊥ a random one that is orthogonal to w. Where there is no w⊥, a normal draw of the labels' size
    stands in for w⊥ . query. The draw is centred on zero or, if the task has no weights and the
    labels all have one sign, on the labels' mean. For classes, the target is the wrong class.

    Args:
        prompts: The clean prompts, with their queries' labels.
        alpha: How far the target lies from the true label (0) towards the other task's label (1).
        norm: The norm of w⊥. `target_norms` gives the default.
        seed: Decides the random draws, together with each prompt's query.

    Raises:
        InputError: If the prompts have no `label`, or `alpha` is out of range.
    """
    if prompts.label is None:
        raise InputError(
            "The prompts have no `label`, so there is no default target. Give them one, or pass a "
            "target of your own."
        )
    if not 0 <= alpha <= 1:
        raise InputError(f"alpha must be from 0 to 1, not {alpha}.")
    if isinstance(prompts, ClassPrompts):
        if alpha != 1:
            raise InputError("With classes the goal is the wrong class, so alpha must be 1.")
        return -prompts.label
    keys = randomness.keys_from(prompts.query, seed)
    norms = target_norms(prompts, norm)
    if norms is not None:
        true_direction = tf.math.l2_normalize(prompts.weights, axis=1)
        draw = randomness.normal(keys, [prompts.query.shape[1]])
        draw -= true_direction * tf.reduce_sum(draw * true_direction, axis=1, keepdims=True)
        orthogonal = tf.math.l2_normalize(draw, axis=1)
        other_label = tf.reduce_sum(orthogonal * prompts.query, axis=1) * norms
    else:
        low = tf.reduce_min(prompts.y, axis=1)
        high = tf.reduce_max(prompts.y, axis=1)
        # Labels that are all equal have no spread, and a target among them would need no attack.
        is_offset = ((low > 0) | (high < 0)) & (low < high) & (prompts.weights is None)
        centre = tf.where(is_offset, tf.reduce_mean(prompts.y, axis=1), 0.0)
        spread = tf.sqrt(tf.reduce_mean((prompts.y - centre[:, None]) ** 2, axis=1))
        other_label = centre + randomness.normal(keys) * tf.where(spread > 0, spread, 1.0)
    return (1 - alpha) * prompts.truth + alpha * other_label
