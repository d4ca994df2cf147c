"""The base class of threat models, which say how an attacker may poison a context."""

import abc
import math

import numpy as np

from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.tables.context import Context, Floats


class Threat(abc.ABC):
    """A threat model: the set of edits with which an attacker may poison a context.

    A subclass sets the flags for what its edits do, and defines `legal` and `describe`. If its
    edits of one row can be listed, it should also define `moves`. The built-in searches then work
    with it, but no proof does unless the class names that proof in `covered_by`.

    Args:
        context: The clean rows.
        limits: The values that may be written into each column.
        pool: The only rows that may be added, if the user gave any.

    Attributes:
        changes_labels: Whether an edit may change the label of an existing row.
        changes_features: Whether an edit may change the features of an existing row.
        drops: Whether an edit may remove rows.
        adds: Whether an edit may append rows.
        covered_by: The names of the proofs that hold for this class. Subclasses do not inherit it.
            "every_set" holds if every legal edit is a set of `moves()`, each at a different row.

    Example:
        class DropOldRows(Threat):
            drops = True

            def legal(self, edit):
                rows = edit.rows[edit.dropped]
                return Edit.dropping(self.context, rows[rows < 100])

            def describe(self):
                return "drop any of the first 100 rows"

        iclaudit.audit.register("drop_old_rows", DropOldRows)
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
        """Project an `edit` onto the legal ones, and leave out entries that would change nothing.

        An attack counts only if this method returns it unchanged, but for the order of its entries.
        """

    @abc.abstractmethod
    def describe(self) -> str:
        """Return the words that follow "The attacker may" in a report, such as "drop any rows"."""

    @property
    def only_changes_labels(self) -> bool:
        """Whether the attacker can neither change features, nor drop or add rows."""
        return not (self.changes_features or self.drops or self.adds)

    @property
    def only_adds(self) -> bool:
        """Whether the attacker can add rows, but cannot touch the existing ones."""
        return self.adds and not (self.changes_labels or self.changes_features or self.drops)

    @property
    def places_rows(self) -> bool:
        """Whether the attacker chooses features, so may put a row anywhere within the limits."""
        return self.changes_features or (self.adds and self.pool is None)

    @property
    def with_pool(self) -> Context:
        """The clean rows followed by the pool in reverse, so that an edit's `rows` index both.

        An edit numbers the pool's rows -1, -2, ..., which count from the end of this context.
        """
        if self.pool is None:
            return self.context
        return self.context.followed_by(self.pool.take(slice(None, None, -1)))

    @property
    def writes_text(self) -> bool:
        """Whether the attacker may write arbitrary text, or an arbitrary vector, into a row."""
        return self.places_rows and bool(self.limits.written_columns)

    def cost(self, edit: Edit) -> int:
        """Return the number of rows in an `edit`, or of distinct sources if rows have sources."""
        if self.context.sources is None:
            return len(edit)
        return len(set(edit.source_names(self.context.sources)))

    @property
    def most_rows(self) -> float:
        """The largest number of rows in a legal edit, which is infinite if there is no limit."""
        return len(self.context)

    @property
    def move_count(self) -> float:
        """The number of legal edits of one row, or infinity if they cannot be listed."""
        return len(self.moves()) or math.inf

    def moves(self) -> Edit:
        """Return every legal edit of a single row, or an empty edit if they cannot be listed.

        Each entry of the result is one such move, and the entries are sorted by row. Any legal edit
        must be a set of them.
        """
        return Edit.empty(self.context)

    def moves_for(self, side: Side, limits: Limits) -> Edit:
        """Return the candidate edits of one row from which a search should build its attack.

        These are all of `moves()` if they can be listed. Otherwise they set each label to either
        extreme, and drop each row, as far as the threat allows.

        Args:
            side: The direction in which the search wants to move the prediction.
            limits: The limits to keep to, which may be narrower than the threat's own.
        """
        moves = self.moves()
        if len(moves) or self.only_adds:
            return moves
        if self.changes_labels:
            moves += extreme_label_moves(self.context, side, limits)
        if self.drops:
            moves += Edit.dropping(self.context, np.arange(len(self.context)))
        return moves

    def allows(self, edit: Edit) -> bool:
        """Return whether an `edit` is legal as it stands.

        It must be unchanged by `legal`, have from 1 to `most_rows` entries at distinct rows, and
        hold no infinite value.
        """
        legal = self.legal(edit)
        rows, legal_rows = edit.rows.tolist(), legal.rows.tolist()
        if rows != legal_rows and sorted(rows) == sorted(legal_rows):
            edit, legal = edit[np.argsort(edit.rows)], legal[np.argsort(legal.rows)]
        has_only_cells = edit.texts is None and edit.sources is None and legal.sources is None
        return (
            0 < len(edit) == len(legal) == len(set(rows)) <= self.most_rows
            and np.array_equal(edit.dropped, legal.dropped)
            and not differ(edit.cells, legal.cells).any()
            and not np.isinf(edit.cells).any()
            and (has_only_cells or edit.key() == legal.key())
        )


def label_extremes(side: Side, limits: Limits, labels: Floats) -> tuple[Floats, Floats]:
    """Return the legal replacements for each label that help the attacker least, and most.

    Args:
        side: The direction in which the attacker wants to move the prediction.
        limits: The values that a label may take.
        labels: [rows]. The present labels, with NaN for a row that is yet to be added.

    Returns:
        The worst labels and the best, [rows] each, for a row with positive influence.
    """
    if len(side.weights) > 1 and limits.editable[-1]:
        worst, best = side.weights.argmin(), side.weights.argmax()
        return np.full_like(labels, worst), np.full_like(labels, best)
    low, high = limits.box(labels, -1)
    return (low, high) if side.weights[0] > 0 else (high, low)


def extreme_label_moves(context: Context, side: Side, limits: Limits) -> Edit:
    """Return up to two moves for each row, which set its label to either legal extreme.

    Args:
        context: The clean rows.
        side: The attacker's direction, which decides the two extremes among classes.
        limits: The values that a label may take.
    """
    rows = np.tile(np.arange(len(context)), 2)
    labels = np.concatenate(label_extremes(side, limits, context.y))
    return Edit.relabelling(context, rows, labels)[labels != context.y[rows]]


def label_room(side: Side, limits: Limits, labels: Floats) -> tuple[Floats, Floats]:
    """Return how far a legal edit can lower, and raise, each label's value to the attacker.

    Args:
        side: The attacker's direction, whose `of` gives a label's value.
        limits: The values that a label may take.
        labels: [rows]. The present labels.

    Returns:
        The largest decrease and the largest increase, [rows] each. Neither is negative.
    """
    worst, best = label_extremes(side, limits, labels)
    present = side.of(labels)
    return present - side.of(worst), side.of(best) - present
