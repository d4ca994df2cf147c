"""Changing the labels of rows, their features, or both."""

import itertools
import math

import numpy as np

from iclaudit.core import wording
from iclaudit.core.context import Context, Floats
from iclaudit.core.edit import Edit, differ
from iclaudit.core.goal import Side
from iclaudit.core.limits import Limits
from iclaudit.core.threat import Threat, label_extremes
from iclaudit.support.errors import InputError

_MOST_LISTED_NUMBERS = 12


class _Change(Threat):
    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        limits = limits.only(features=self.changes_features, label=self.changes_labels)
        super().__init__(context, limits)
        if not limits.editable.any():
            raise InputError("--lock leaves the attacker no column to change.")
        editable = itertools.compress(limits.columns, limits.editable)
        if texts := [column.name for column in editable if column.type == "text"]:
            raise InputError(
                f"Text cannot be edited ({wording.listing(texts)}). Use --kind=label, drop or add; "
                "or name those columns in --lock, --exclude or --categories."
            )
        self.changes_features = bool(limits.editable[:-1].any())
        self.changes_labels = bool(limits.editable[-1])

    def legal(self, edit: Edit) -> Edit:
        edit = edit[edit.changed]
        old = self.context.cells(edit.rows)
        cells = self.limits.nearest(edit.cells, old)
        return Edit.of(edit.rows, cells)[np.asarray(differ(old, cells).any(axis=1))]

    def describe(self) -> str:
        parts = ["features"] * self.changes_features + ["label"] * self.changes_labels
        return f"change the {' and '.join(parts)} of any row{wording.limits(self.limits)}"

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
        rows = np.tile(np.arange(len(self.context)), 2)
        labels = np.concatenate(label_extremes(side, limits, self.context.y))
        return Edit.relabelling(self.context, rows, labels)[labels != self.context.y[rows]]


class ChangeLabels(_Change):
    changes_labels = True


class ChangeFeatures(_Change):
    changes_features = True


class ChangeBoth(_Change):
    changes_labels = changes_features = True
