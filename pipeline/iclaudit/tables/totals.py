"""Finds rows of totals."""

from iclaudit.support.errors import InputError
from iclaudit.tables.grid import Grid


def refuse_totals(grid: Grid) -> None:
    for cells in grid.columns.values():
        if cells.kind == "text" and str(cells.words.iloc[-1]).lower() in ("total", "sum"):
            raise InputError(
                f"{grid.title}, data row {len(grid)}: this is a row of totals. Remove it."
            )
