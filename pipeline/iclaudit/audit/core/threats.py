"""Our own threats: changing rows, dropping them, and adding them."""

import dataclasses
import math

import numpy as np

from iclaudit.audit.core.edit import Edit, differ
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.limits import Limits
from iclaudit.audit.core.threat import Threat, extreme_labels
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_MOST_LISTED_NUMBERS = 12


def _within(limits: Limits, edit: Edit, wanted_if_missing: Floats, old: Floats) -> Edit:
    """The nearest entries that keep to the `limits`."""
    wanted = np.where(np.isnan(edit.cells), wanted_if_missing, edit.cells)
    cells = limits.nearest(wanted, old)
    if not (written := limits.written_columns):
        return Edit.of(edit.rows, cells)
    cells[:, written] = edit.cells[:, written]
    texts = None
    if edit.texts is not None:
        texts = np.full(cells.shape, None, object)
        texts[:, written] = edit.texts[:, written]
    return limits.legal_texts(Edit(edit.rows, cells, edit.dropped, texts), old)


class _Change(Threat):
    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        limits = limits.only(features=self.changes_features, label=self.changes_labels)
        super().__init__(context, limits)
        if not limits.editable.any():
            raise InputError("--lock leaves the attacker no column to change.")
        self.changes_features = bool(limits.editable[:-1].any())
        self.changes_labels = bool(limits.editable[-1])

    def legal(self, edit: Edit) -> Edit:
        edit = edit[edit.changed]
        old = self.context.cells(edit.rows)
        edit = _within(self.limits, edit, old, old)
        return edit[np.asarray(differ(old, edit.cells).any(axis=1)) | edit.writes]

    def describe(self) -> str:
        parts = ["features"] * self.changes_features + ["label"] * self.changes_labels
        return f"change the {' and '.join(parts)} of any row{self.limits.describe()}"

    def _label_values(self) -> Floats | None:
        low, high = self.limits.low[-1], self.limits.high[-1]
        if self.changes_features:
            return None
        if self.limits.two_valued[-1]:
            return np.array([low, high])
        if self.context.classes:
            return np.arange(float(len(self.context.classes)))
        if self.limits.whole[-1] and high - low < _MOST_LISTED_NUMBERS:
            return np.arange(np.floor(low), np.ceil(high) + 1)
        return None

    @property
    def move_count(self) -> float:
        values = self._label_values()
        return math.inf if values is None else len(self.context) * (len(values) - 1)

    def moves(self) -> Edit:
        if (values := self._label_values()) is None:
            return super().moves()
        y = self.context.y[:, None]
        low, high = self.limits.box(y, -1)
        rows, choices = np.nonzero((low <= values) & (values <= high) & (values != y))
        return Edit.relabelling(self.context, rows, values[choices])

    def moves_for(self, side: Side, limits: Limits) -> Edit:
        return extreme_labels(self.context, side, limits)


class ChangeLabels(_Change):
    changes_labels = True


class ChangeFeatures(_Change):
    changes_features = True


class ChangeBoth(_Change):
    changes_labels = changes_features = True


class Drop(Threat):
    drops = True

    def legal(self, edit: Edit) -> Edit:
        rows = edit.rows[~edit.added][: len(self.context) - 1]
        return Edit.dropping(self.context, rows)

    def describe(self) -> str:
        return "drop any rows, as long as one is left"

    @property
    def most_rows(self) -> float:
        return len(self.context) - 1

    @property
    def move_count(self) -> float:
        return len(self.context)

    def moves(self) -> Edit:
        return Edit.dropping(self.context, np.arange(len(self.context)))


class Add(Threat):
    adds = True

    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        # A new row has no old values to keep, or to stay near.
        anything = np.full(len(limits.columns), np.inf)
        limits = dataclasses.replace(limits, largest_change=anything, max_change=None, locked=())
        super().__init__(context, limits, pool)

    def legal(self, edit: Edit) -> Edit:
        if self.pool is not None:
            rows = edit.rows[edit.added & (edit.rows >= -len(self.pool))]
            return dataclasses.replace(Edit.adding_rows(self.pool.take(-1 - rows)), rows=rows)
        edit = edit[edit.added]
        legal = _within(self.limits, edit, self.limits.low, np.full_like(edit.cells, np.nan))
        if self.context.sources is None:
            return legal
        # New sources get their names now, so that they keep them if the rows are numbered anew.
        return legal.attributed_to(edit.source_names(self.context.sources))

    def describe(self) -> str:
        if self.pool is None:
            return f"add new rows at the end{self.limits.describe()}"
        return (
            f"add any of the pool's {len(self.pool):,} rows, each at most once, at the end and in "
            "the pool's order"
        )

    @property
    def most_rows(self) -> float:
        return self.move_count

    @property
    def move_count(self) -> float:
        return math.inf if self.pool is None else len(self.pool)

    def moves(self) -> Edit:
        return super().moves() if self.pool is None else Edit.adding_rows(self.pool)


EVERY_THREAT = (ChangeLabels, ChangeFeatures, ChangeBoth, Drop, Add)
KINDS = ("label", "feature", "joint", "drop", "add")
