"""A threat: which edits are legal."""

import abc
import math

import numpy as np

from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.tables.context import Context, Floats


class Threat(abc.ABC):
    """Says which edits are legal. The class's attributes say what an edit may do.

    No proof is asked about a new threat, unless its own class names that proof in `covered_by`.
    "every_set" holds if every legal edit is a set of `moves()`, each at a row of its own.

    Args:
        context: The clean rows.
        limits: The values that may be written into each column.
        pool: The only rows that may be added, if any were given.
    """

    covered_by: tuple[str, ...] = ()
    changes_labels = False
    changes_features = False
    drops = False
    adds = False

    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        self.context, self.limits, self.pool = context, limits, pool

    @abc.abstractmethod
    def legal(self, edit: Edit) -> Edit:
        """The nearest legal edit, without the entries that would do nothing."""

    @abc.abstractmethod
    def describe(self) -> str:
        """Completes "The attacker may ..."."""

    @property
    def only_changes_labels(self) -> bool:
        return not (self.changes_features or self.drops or self.adds)

    @property
    def only_adds(self) -> bool:
        return self.adds and not (self.changes_labels or self.changes_features or self.drops)

    @property
    def places_rows(self) -> bool:
        """Whether the attacker chooses features, so may put a row anywhere within the limits."""
        return self.changes_features or (self.adds and self.pool is None)

    @property
    def with_pool(self) -> Context:
        """The context and then the pool, in such an order that an edit's `rows` index them."""
        if self.pool is None:
            return self.context
        return self.context.followed_by(self.pool.take(slice(None, None, -1)))

    @property
    def writes_text(self) -> bool:
        return self.places_rows and bool(self.limits.written_columns)

    def cost(self, edit: Edit) -> int:
        """The rows of the `edit` or, where their sources are known, those sources."""
        if self.context.sources is None:
            return len(edit)
        return len(set(edit.source_names(self.context.sources)))

    @property
    def most_rows(self) -> float:
        return len(self.context)

    @property
    def move_count(self) -> float:
        """How many legal edits of one row there are; infinite if they cannot be listed."""
        return len(self.moves()) or math.inf

    def moves(self) -> Edit:
        """Every legal edit of one row, sorted by row. Any legal edit is a set of these."""
        return Edit.empty(self.context)

    def moves_for(self, side: Side, limits: Limits) -> Edit:
        """Edits of one row, within narrower `limits`, among which a search should choose."""
        if len(moves := self.moves()) or self.only_adds:
            return moves
        if self.changes_labels:
            moves += extreme_labels(self.context, side, limits)
        if self.drops:
            moves += Edit.dropping(self.context, np.arange(len(self.context)))
        return moves

    def allows(self, edit: Edit) -> bool:
        legal = self.legal(edit)
        has_only_cells = edit.texts is None and edit.sources is None and legal.sources is None
        return (
            0 < len(edit) == len(legal) == len(set(edit.rows.tolist())) <= self.most_rows
            and np.array_equal(edit.dropped, legal.dropped)
            and not differ(edit.cells, legal.cells).any()
            and not np.isinf(edit.cells).any()
            and (has_only_cells or edit.key() == legal.key())
        )


def label_extremes(side: Side, limits: Limits, labels: Floats) -> tuple[Floats, Floats]:
    """For each label, the legal ones that the side values least and most."""
    if len(side.weights) > 1 and limits.editable[-1]:
        worst, best = side.weights.argmin(), side.weights.argmax()
        return np.full_like(labels, worst), np.full_like(labels, best)
    low, high = limits.box(labels, -1)
    return (low, high) if side.weights[0] > 0 else (high, low)


def extreme_labels(context: Context, side: Side, limits: Limits) -> Edit:
    """Each row's label, moved to either end."""
    rows = np.tile(np.arange(len(context)), 2)
    labels = np.concatenate(label_extremes(side, limits, context.y))
    return Edit.relabelling(context, rows, labels)[labels != context.y[rows]]


def label_room(side: Side, limits: Limits, labels: Floats) -> tuple[Floats, Floats]:
    """How far each label may fall and rise, as the side values it."""
    worst, best = label_extremes(side, limits, labels)
    now = side.of(labels)
    return now - side.of(worst), side.of(best) - now
