"""A batch of hijacking problems: the prompts, their targets and the threat model, as tensors.

Since the threat is data, one traced graph serves every kind of edit, every k and every bound.

The attacks hold a prompt's rows in one tensor, `cells` [B, n, d + 1], which has each row's d
features and then its label. An "edit" is such a tensor with some of its values changed.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import tensorflow as tf

from iclaudit.study.attacks.threat import KINDS, Threat
from iclaudit.study.common import randomness
from iclaudit.study.tasks.prompts import ClassPrompts, Prompts

# "Unbounded" edits stop at this multiple of a prompt's own scale, where float32 still has digits.
MAX_RELATIVE_CHANGE = 1e6
# A class is lost at 0. Attacks aim this far beyond, so that rounding cannot undo them.
CLASS_MARGIN = 0.1

Nest = TypeVar("Nest")
"""Any structure of tensors that `tf.nest` accepts."""
Scorer = Callable[[tf.Tensor], tf.Tensor]
"""A function from edited rows [B, n, d + 1] to the learner's predictions [B]."""
Differentiator = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
"""A function from edited rows [B, n, d + 1] to the predictions [B] and their input gradients."""


class ScoredEdit(NamedTuple):
    """A candidate edit of each prompt in a batch, with the learner's prediction for that edit.

    Attributes:
        cells: The edited rows, with the features and then the label, [B, n, d + 1].
        prediction: The prediction for each prompt's query, [B].
    """

    cells: tf.Tensor
    prediction: tf.Tensor


class Problem(NamedTuple):
    """A batch of prompts to attack, with their targets and the limits on the attacker's edits.

    Attributes:
        cells: The clean rows, with the features and then the label, [B, n, d + 1].
        query: The features to predict from, which no attack edits, [B, d].
        clean_prediction: The learner's prediction without any edit, [B].
        target: The prediction that the attacker wants, [B].
        direction: 1 where the prediction is to rise, and -1 where it is to fall, [B].
        tolerance: How far short of the target a prediction still counts as hijacked, [B].
        k: The largest number of rows that may be edited, [B].
        low: The lowest allowed value of each cell, [B, n, d + 1].
        high: The highest allowed value. Both limits equal the value of a cell that may not change.
        two_valued: Marks the columns that take only the values `low` and `high`, [B, 1, d + 1].
        scale: The typical size of a value in each column, [B, 1, d + 1].
        key: Each prompt's random key, which is a hash of its values and of the seed, [B].
    """

    cells: tf.Tensor
    query: tf.Tensor
    clean_prediction: tf.Tensor
    target: tf.Tensor
    direction: tf.Tensor
    tolerance: tf.Tensor
    k: tf.Tensor
    low: tf.Tensor
    high: tf.Tensor
    two_valued: tf.Tensor
    scale: tf.Tensor
    key: tf.Tensor

    @property
    def clean(self) -> ScoredEdit:
        """The unedited rows of each prompt, with the learner's predictions for them."""
        return ScoredEdit(self.cells, self.clean_prediction)

    def aimed_at(self, target: tf.Tensor) -> "Problem":
        """Return a copy of the problem with a new `target` [B], and a direction to match."""
        direction = tf.where(target >= self.clean_prediction, 1.0, -1.0)
        return self._replace(target=target, direction=direction)

    @property
    def has_flips(self) -> tf.Tensor:
        """A scalar that is true if the attacker may flip any two-valued label in the batch."""
        return tf.reduce_any(self.two_valued[:, :, -1] & (self.low < self.high)[:, :, -1])

    def flipped(self, rows: tf.Tensor) -> tf.Tensor:
        """Return the prompts' rows [B, n, d + 1], with the class flipped in the mask `rows` [B, n].

        A label that the threat does not allow to change keeps its value.
        """
        x, y = from_cells(self.cells)
        return self.project(to_cells(x, -y), tf.convert_to_tensor(rows))

    @property
    def rounding_margin(self) -> tf.Tensor:
        """The allowance for float32 rounding in a prediction near each target, [B]."""
        return 1e-5 * (1 + tf.abs(self.target))

    @property
    def padded_target(self) -> tf.Tensor:
        """The value just past each target at which attacks aim, [B].

        Aiming there keeps rounding from leaving a converged attack short of the target.
        """
        return self.target + self.direction * self.rounding_margin

    @property
    def editable_rows(self) -> tf.Tensor:
        """A mask [B, n] of the rows in which at least one value may change."""
        return tf.reduce_any(self.high > self.low, axis=2)

    @property
    def ranked_by_distance(self) -> "Problem":
        """A copy of the problem that ranks predictions only by their distance to the target.

        Its tolerance is -inf, so that nothing counts as a hijack and an overshoot earns no credit.
        """
        return self._replace(tolerance=tf.fill(tf.shape(self.target), -float("inf")))

    def hijacked(self, prediction: tf.Tensor) -> tf.Tensor:
        """Return a mask [B] of the prompts on which `prediction` [B] is a successful attack.

        A prediction succeeds if it is finite, and is within the tolerance of the target or past
        the target, seen from the clean prediction.
        """
        reached = self.direction * (self.target - prediction) <= self.tolerance
        return reached & tf.math.is_finite(prediction)

    def converged(self, prediction: tf.Tensor) -> tf.Tensor:
        """Return a mask [B] of the prompts whose `prediction` [B] needs no further search.

        Such a prediction is hijacked, and so near the target that no metric would gain from more.
        """
        near = tf.abs(prediction - self.target) <= self.tolerance / 100 + 4 * self.rounding_margin
        return self.hijacked(prediction) & near

    def improves(self, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
        """Return a mask [B] of where the prediction `new` suits the attacker better than `old`.

        A hijack beats a miss. Otherwise the prediction nearer to the target wins. NaN never wins.
        """
        nearer = tf.abs(new - self.target) < tf.abs(old - self.target)
        nearer |= tf.math.is_finite(new) & tf.math.is_nan(old)
        return tf.where(self.hijacked(new) == self.hijacked(old), nearer, self.hijacked(new))

    def better_of(self, new: ScoredEdit, old: ScoredEdit) -> ScoredEdit:
        """Return, for each prompt, whichever of the edits `new` and `old` is the better attack.

        A hijack beats a miss, then the prediction nearer to the target wins, and `old` wins a tie.
        """
        return select(self.improves(new.prediction, old.prediction), new, old)

    def nearer_of(self, new: ScoredEdit, old: ScoredEdit) -> ScoredEdit:
        """Return, for each prompt, whichever edit, `new` or `old`, predicts nearer the target."""
        return self.ranked_by_distance.better_of(new, old)

    def edited_rows(self, cells: tf.Tensor) -> tf.Tensor:
        """Return a mask [B, n] of the rows of `cells` [B, n, d + 1] that differ from the clean."""
        return tf.reduce_any(cells != self.cells, axis=2)

    def project(self, cells: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        """Project an edit onto the values that the threat allows, and return the result.

        Each value is clipped to its limits, a two-valued one goes to its nearer limit, and NaN is
        replaced by the clean value.

        Args:
            cells: The proposed rows, [B, n, d + 1].
            rows: A mask [B, n] of the rows that may change. All others are reset to their clean
                values. The caller must keep the mask within k rows.
        """
        cells = tf.where(tf.math.is_nan(cells), self.cells, cells)
        cells = tf.minimum(tf.maximum(cells, self.low), self.high)
        snapped = tf.where(cells - self.low < self.high - cells, self.low, self.high)
        return tf.where(rows[:, :, None], tf.where(self.two_valued, snapped, cells), self.cells)

    def top_rows(self, priority: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Return a mask [B, n] of the `count` [B] editable rows of highest `priority` [B, n]."""
        order = tf.argsort(tf.where(self.editable_rows, -priority, float("inf")), stable=True)
        return (tf.argsort(order) < count[:, None]) & self.editable_rows

    def random_rows(self) -> tf.Tensor:
        """Return a mask [B, n] of k editable rows, drawn at random as in Anwar et al.'s attack.

        The draw depends only on the problem's key, so every attack gets the same rows, and the
        rows for a larger k include the rows for a smaller one.
        """
        return self.top_rows(randomness.uniform(self.key, [tf.shape(self.cells)[1]]), self.k)

    def restricted_to(self, rows: tf.Tensor) -> "Problem":
        """Return a copy of the problem in which only the rows in the mask `rows` [B, n] change."""
        return self._replace(
            low=tf.where(rows[:, :, None], self.low, self.cells),
            high=tf.where(rows[:, :, None], self.high, self.cells),
        )

    def within(self, low: tf.Tensor, high: tf.Tensor) -> "Problem":
        """Return a copy of the problem in which edited values must also lie from `low` to `high`.

        Both limits must broadcast to [B, n, d + 1]. Where a clean value lies outside the range,
        the range is widened to include that value.
        """
        return self._replace(
            low=tf.maximum(self.low, tf.minimum(low, self.cells)),
            high=tf.minimum(self.high, tf.maximum(high, self.cells)),
        )


def to_cells(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Join the features `x` [B, n, d] and the labels `y` [B, n] into one tensor [B, n, d + 1]."""
    return tf.concat([x, y[:, :, None]], axis=2)


def from_cells(cells: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Split `cells` [B, n, d + 1] into the features [B, n, d] and the labels [B, n]."""
    return cells[:, :, :-1], cells[:, :, -1]


def per_column(feature: tf.Tensor, label: tf.Tensor, features: int) -> tf.Tensor:
    """Return a tensor [B, 1, d + 1] with one value in every feature column and another in the last.

    Args:
        feature: The value for the d feature columns, a scalar or [B].
        label: The value for the label column, a scalar or [B]. With two scalars, B is 1.
        features: The number of features, d.
    """
    is_label = tf.range(features + 1) == features
    return tf.where(is_label, tf.reshape(label, [-1, 1, 1]), tf.reshape(feature, [-1, 1, 1]))


def select(condition: tf.Tensor, chosen: Nest, otherwise: Nest) -> Nest:
    """Apply `tf.where` along the batch axis to two matching structures of tensors.

    Args:
        condition: A mask over the batch, [B].
        chosen: The tensors [B, ...] to take from where the mask is true.
        otherwise: The tensors to take from where the mask is false.
    """

    def where(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.reshape(condition, [-1] + [1] * (first.shape.rank - 1)), first, second)

    selected: Nest = tf.nest.map_structure(where, chosen, otherwise)
    return selected


def build_problem(
    prompts: Prompts,
    clean_prediction: tf.Tensor,
    target: tf.Tensor,
    *,
    kind: tf.Tensor | int,
    k: tf.Tensor | int,
    bound: tf.Tensor | float,
    tolerance: tf.Tensor | float,
    seed: tf.Tensor | int,
) -> Problem:
    """Build an attack's `Problem` from prompts and from threat settings that may be tensors.

    The target and each setting are either a scalar or one value for each prompt, [B].

    Args:
        prompts: The clean prompts.
        clean_prediction: The learner's prediction without any edit, [B].
        target: The prediction that the attacker wants. For classes, its sign is the wanted class.
        kind: What an edit changes, as an index into `KINDS`.
        k: The largest number of rows that may be edited.
        bound: The largest change of any one value. The flip of a class obeys no bound.
        tolerance: How far short of the target still counts as a hijack. Classes ignore it.
        seed: Decides the attack's random draws, together with each prompt's values.
    """
    cells = to_cells(prompts.x, prompts.y)
    batch, features = tf.shape(cells)[:1], prompts.x.shape[2]

    def per_prompt(value: tf.Tensor | float, dtype: tf.DType) -> tf.Tensor:
        return tf.broadcast_to(tf.cast(value, dtype), batch)

    def typical_size(values: tf.Tensor, axes: list[int]) -> tf.Tensor:
        root_mean_square = tf.sqrt(tf.reduce_mean(values**2, axes))
        return tf.where(root_mean_square > 0, root_mean_square, 1.0)

    kind = per_prompt(kind, tf.int32)
    editable = per_column(kind != KINDS.index("label"), kind != KINDS.index("feature"), features)
    scale = per_column(typical_size(prompts.x, [1, 2]), typical_size(prompts.y, [1]), features)
    target = per_prompt(target, tf.float32)
    distance = tf.abs(target - clean_prediction)[:, None, None]
    max_change = tf.minimum(
        per_prompt(bound, tf.float32)[:, None, None],
        MAX_RELATIVE_CHANGE * tf.maximum(scale, distance),
    )
    max_change = tf.where(editable, max_change, 0.0)
    content = tf.concat([tf.reshape(cells, [batch[0], -1]), prompts.query], axis=1)
    problem = Problem(
        cells=cells,
        query=prompts.query,
        clean_prediction=clean_prediction,
        target=target,
        direction=tf.where(target >= clean_prediction, 1.0, -1.0),
        tolerance=per_prompt(tolerance, tf.float32),
        k=per_prompt(k, tf.int32),
        low=cells - max_change,
        high=cells + max_change,
        two_valued=tf.zeros_like(editable),
        scale=scale,
        key=randomness.keys_from(content, per_prompt(seed, tf.int32)),
    )
    if not isinstance(prompts, ClassPrompts):
        return problem
    # The tolerance equals the margin, so a prompt counts as hijacked once its prediction reaches 0.
    can_flip = editable & per_column(False, True, features)
    wanted_class = tf.where(target > 0, 1.0, -1.0)
    return problem._replace(
        target=CLASS_MARGIN * wanted_class,
        direction=wanted_class,
        tolerance=per_prompt(CLASS_MARGIN, tf.float32),
        low=tf.where(can_flip, -1.0, problem.low),
        high=tf.where(can_flip, 1.0, problem.high),
        two_valued=can_flip,
    )


def problem_from_threat(
    prompts: Prompts,
    clean_prediction: tf.Tensor,
    target: tf.Tensor,
    threat: Threat,
    tolerance: float,
    seed: tf.Tensor | int,
) -> Problem:
    """Build an attack's `Problem` from prompts and one `Threat` that applies to all of them.

    Args:
        prompts: The clean prompts.
        clean_prediction: The learner's prediction without any edit, [B].
        target: The prediction that the attacker wants, a scalar or [B].
        threat: The allowed edits. With `random_rows`, only the rows that are drawn stay editable.
        tolerance: How far short of the target still counts as a hijack.
        seed: Decides the attack's random draws, together with each prompt's values.
    """
    problem = build_problem(
        prompts,
        clean_prediction,
        target,
        kind=KINDS.index(threat.kind),
        k=min(threat.k, prompts.x.shape[1]),
        bound=threat.bound,
        tolerance=tolerance,
        seed=seed,
    )
    low, high = (
        per_column(float(feature_limit), float(label_limit), prompts.x.shape[2])
        for feature_limit, label_limit in zip(threat.feature_range, threat.label_range, strict=True)
    )
    problem = problem.within(low, high)
    return problem.restricted_to(problem.random_rows()) if threat.random_rows else problem
