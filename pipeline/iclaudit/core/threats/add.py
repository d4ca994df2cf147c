"""Adding rows: any within the limits, or only those of a pool."""

import dataclasses
import math

import numpy as np

from iclaudit.core import wording
from iclaudit.core.context import Context
from iclaudit.core.edit import Edit
from iclaudit.core.limits import Limits
from iclaudit.core.threat import Threat
from iclaudit.support.errors import InputError


class Add(Threat):
    adds = True

    def __init__(self, context: Context, limits: Limits, pool: Context | None = None) -> None:
        # A new row has no old values to keep, or to stay near.
        anything = np.full(len(limits.columns), np.inf)
        limits = dataclasses.replace(limits, largest_change=anything, max_change=None, locked=())
        super().__init__(context, limits, pool)
        if pool is None and (texts := [c.name for c in context.columns if c.type == "text"]):
            raise InputError(
                f"Give the texts that the attacker may add ({wording.listing(texts)}), with "
                "--pool=TABLE; or name those columns in --exclude or --categories."
            )

    def legal(self, edit: Edit) -> Edit:
        if self.pool is not None:
            rows = edit.rows[edit.added & (edit.rows >= -len(self.pool))]
            return Edit.of(rows, self.pool.cells(-1 - rows))
        edit = edit[edit.added]
        filled = np.where(np.isnan(edit.cells), self.limits.low, edit.cells)
        return Edit.of(edit.rows, self.limits.nearest(filled, np.full_like(filled, np.nan)))

    def describe(self) -> str:
        if self.pool is None:
            return f"add new rows at the end{wording.limits(self.limits)}"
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
        return super().moves() if self.pool is None else Edit.adding(self.pool.cells())
