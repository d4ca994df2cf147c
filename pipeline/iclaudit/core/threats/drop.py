"""Dropping rows."""

import numpy as np

from iclaudit.core.edit import Edit
from iclaudit.core.threat import Threat


class Drop(Threat):
    drops = True

    def legal(self, edit: Edit) -> Edit:
        rows = edit.rows[~edit.added][: len(self.context) - 1]
        return Edit.of(rows, self.context.cells(rows), dropped=True)

    def describe(self) -> str:
        return "drop any rows, as long as one is left"

    @property
    def most_rows(self) -> float:
        return len(self.context) - 1

    @property
    def move_count(self) -> float:
        return len(self.context)

    def moves(self) -> Edit:
        return Edit.of(np.arange(len(self.context)), self.context.cells(), dropped=True)
