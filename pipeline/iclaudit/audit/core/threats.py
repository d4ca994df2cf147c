"""The built-in threat models: changing rows, dropping rows, and adding rows."""

import dataclasses
import math

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.threat import Threat, extreme_label_moves
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

# A label of whole numbers has its moves listed only if its range is narrower than this.
_MAX_LISTED_RANGE = 12


def _project_onto_limits(limits: Limits, edit: Edit, fill_values: Floats, old: Floats) -> Edit:
    """Return an edit with each of its cells and texts moved to the nearest legal value.

    Args:
        limits: The values that each column may take.
        edit: Entries that change or add rows.
        fill_values: The values that stand in for the edit's NaN cells, broadcast against them.
        old: [entries, columns]. The rows before the edit, with NaN for an added row.
    """
    wanted = np.where(np.isnan(edit.cells), fill_values, edit.cells)
    cells = limits.nearest(wanted, old)
    written = limits.written_columns
    if not written:
        return Edit.of(edit.rows, cells)
    cells[:, written] = edit.cells[:, written]
    texts = None
    if edit.texts is not None:
        texts = np.full(cells.shape, None, object)
        texts[:, written] = edit.texts[:, written]
    return limits.legal_texts(Edit(edit.rows, cells, edit.dropped, texts), old)


class _ChangeRows(Threat):
    """The base of the threats that overwrite cells of existing rows, within the limits.

    A subclass's flags say whether labels, features or both may change. An instance clears a flag
    if every column that it covers is locked.
    """

    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        limits = limits.only(features=self.changes_features, label=self.changes_labels)
        super().__init__(context, limits)
        if not limits.editable.any():
            raise InputError(
                "--lock leaves the attacker no column to change. Lock fewer columns, or choose "
                "another --kind."
            )
        self.changes_features = bool(limits.editable[:-1].any())
        self.changes_labels = bool(limits.editable[-1])

    @override
    def legal(self, edit: Edit) -> Edit:
        edit = edit[edit.changed]
        old = self.context.cells(edit.rows)
        edit = _project_onto_limits(self.limits, edit, old, old)
        return edit[np.asarray(differ(old, edit.cells).any(axis=1)) | edit.writes]

    @override
    def describe(self) -> str:
        parts = []
        if self.changes_features:
            parts.append("features")
        if self.changes_labels:
            parts.append("label")
        return f"change the {' and '.join(parts)} of any row{self.limits.describe()}"

    def _label_values(self) -> Floats | None:
        """Return every value that a label may take, or None if the moves are too many to list."""
        low, high = self.limits.low[-1], self.limits.high[-1]
        if self.changes_features:
            return None
        if self.limits.two_valued[-1]:
            return np.array([low, high])
        if self.context.classes:
            return np.arange(float(len(self.context.classes)))
        if self.limits.whole[-1] and high - low < _MAX_LISTED_RANGE:
            return np.arange(np.floor(low), np.ceil(high) + 1)
        return None

    @property
    @override
    def move_count(self) -> float:
        values = self._label_values()
        return math.inf if values is None else len(self.context) * (len(values) - 1)

    @override
    def moves(self) -> Edit:
        values = self._label_values()
        if values is None:
            return super().moves()
        y = self.context.y[:, None]
        low, high = self.limits.box(y, -1)
        rows, choices = np.nonzero((low <= values) & (values <= high) & (values != y))
        return Edit.relabelling(self.context, rows, values[choices])

    def moves_for(self, side: Side, limits: Limits) -> Edit:
        """Return the moves that set a label to either extreme, for this `side` and `limits`."""
        return extreme_label_moves(self.context, side, limits)


class ChangeLabels(_ChangeRows):
    """The threat of an attacker who may change any row's label (--kind=label)."""

    changes_labels = True


class ChangeFeatures(_ChangeRows):
    """The threat of an attacker who may change any row's features (--kind=feature)."""

    changes_features = True


class ChangeBoth(_ChangeRows):
    """The threat of an attacker who may change any row's features and label (--kind=joint)."""

    changes_labels = changes_features = True


class Drop(Threat):
    """The threat of an attacker who may remove any rows, as long as one is left (--kind=drop)."""

    drops = True

    @override
    def legal(self, edit: Edit) -> Edit:
        rows = edit.rows[~edit.added][: len(self.context) - 1]
        return Edit.dropping(self.context, rows)

    @override
    def describe(self) -> str:
        return "drop any rows, as long as one is left"

    @property
    @override
    def most_rows(self) -> float:
        return len(self.context) - 1

    @property
    @override
    def move_count(self) -> float:
        return len(self.context)

    @override
    def moves(self) -> Edit:
        return Edit.dropping(self.context, np.arange(len(self.context)))


class Add(Threat):
    """The threat of an attacker who may append rows to the context (--kind=add).

    With a pool, only its rows may be added, each at most once. Without one, any number of rows may
    be made up within the limits.
    """

    adds = True

    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        # A new row has no old values to keep, or to stay near.
        unlimited = np.full(len(limits.columns), np.inf)
        limits = dataclasses.replace(limits, largest_change=unlimited, max_change=None, locked=())
        super().__init__(context, limits, pool)

    @override
    def legal(self, edit: Edit) -> Edit:
        if self.pool is not None:
            rows = edit.rows[edit.added & (edit.rows >= -len(self.pool))]
            return dataclasses.replace(Edit.adding_rows(self.pool.take(-1 - rows)), rows=rows)
        edit = edit[edit.added]
        no_old_cells = np.full_like(edit.cells, np.nan)
        legal = _project_onto_limits(self.limits, edit, self.limits.low, no_old_cells)
        if self.context.sources is None:
            return legal
        # New sources are named here, so that they keep their names if the rows are renumbered.
        return legal.attributed_to(edit.source_names(self.context.sources))

    @override
    def describe(self) -> str:
        if self.pool is None:
            return f"add new rows at the end{self.limits.describe()}"
        return (
            f"add any of the pool's {len(self.pool):,} rows, each at most once, at the end and in "
            "the pool's order"
        )

    @property
    @override
    def most_rows(self) -> float:
        return self.move_count

    @property
    @override
    def move_count(self) -> float:
        return math.inf if self.pool is None else len(self.pool)

    @override
    def moves(self) -> Edit:
        return super().moves() if self.pool is None else Edit.adding_rows(self.pool)


EVERY_THREAT = (ChangeLabels, ChangeFeatures, ChangeBoth, Drop, Add)
KINDS = ("label", "feature", "joint", "drop", "add")
