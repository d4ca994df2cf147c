"""Refuses rows of totals, subtotals and means, which would stretch every limit of an audit.

Their numbers give them away. A caption only lowers how much the numbers must show.
"""

import math
from collections.abc import Sequence

import numpy as np

from iclaudit.core.context import Flags
from iclaudit.support.errors import InputError
from iclaudit.tables import limits, spellings
from iclaudit.tables.cells import matches
from iclaudit.tables.coincidence import Claim, Summed, agreement
from iclaudit.tables.grid import Grid
from iclaudit.tables.sums import propose

# The chance that an honest table holds such a row: below one it is refused, below the other noted.
_CERTAIN, _DOUBTFUL = 2e-5, 1e-3
_CAPTION = 1e-3  # That an honest row has a caption such as "Total".
_SORTED = 0.1  # That an honest table's largest row stands at one end.
_LEDGER = 1_000  # One column shows less: an honest payment is the sum of the bills above it.


def _captioned(grid: Grid, words: str) -> Flags:
    """The rows with such a word in a cell of its own kind: a repeated one is a category."""
    found = np.zeros(len(grid), bool)
    for cells in grid.columns.values():
        if len(text := cells.strays):
            text = text[matches(text, rf"(?:.*\s)?(?:{words})(?:[\s:].*)?")]
            found[text.drop_duplicates(keep=False).index] = True
    return found


def _chance(columns: Sequence[Summed], claim: Claim, tries: float, captioned: Flags) -> float:
    """That an honest table has a row that agrees as well as this one."""
    found, count = agreement(columns, claim), len(captioned)
    if claim.share is None and found.dissenting >= found.agreeing:
        return 1.0
    if captioned[claim.row] and found.chance < 1:
        return found.chance * _CAPTION * int(captioned.sum())
    if claim.share is None:  # Never certain, since gaps are often filled with their column's mean.
        return 1.0 if found.dissenting else max(_CERTAIN, found.chance * tries)
    if claim.stop - claim.start < count - 1 and found.agreeing < 2:
        tries *= _LEDGER
    if claim.stop - claim.start == count and claim.row in (0, count - 1) and not found.dissenting:
        tries *= max(2 / count, _SORTED)
    return min(1.0, found.chance * tries)


def _is_stale_total(columns: Sequence[Summed], captioned: Flags) -> bool:
    """A last row that says "Total" and dwarfs the rest, as it does after rows were deleted."""
    sizes = [np.abs(column.zeroed) for column in columns if column.zeroed[-1]]
    larger = sum(size[-1] >= 1.5 * size[:-1].max() for size in sizes)
    return bool(captioned[-1] and 2 * larger > len(sizes))


def _describe(claim: Claim, count: int) -> str:
    terms = f"rows {claim.start + 1} to {claim.stop}"
    if claim.stop - claim.start >= count - 1:
        terms = "the other rows" + (", which include subtotals" if claim.share == 0.5 else "")
    return f"the {'mean' if claim.share is None else 'sum'} of {terms}"


def check_totals(grid: Grid, *, allow_means: bool = False) -> None:
    """Looks at every column, used or not. A row that is in doubt, or allowed, gets a note."""
    numeric = (c.numbers for c in grid.columns.values() if c.kind in ("numbers", "truth", "mixed"))
    columns = [
        Summed(values)
        for values in numeric
        if 1e-290 < np.nanmax(np.abs(values), initial=0) <= limits.MAX_VALUE
    ]
    if not columns or len(grid) < 3:
        return
    totals, means = (_captioned(grid, words) for words in (spellings.TOTAL, spellings.MEAN))
    judged = []
    for claims, tries in propose(columns):
        chances = [_chance(columns, c, tries, totals if c.share else means) for c in claims]
        judged.append((math.prod(chances), claims[int(np.argmin(chances))]))
    chance, claim = min(judged, key=lambda pair: pair[0], default=(1.0, None))

    if claim and chance < _CERTAIN and (claim.share or not allow_means):
        raise InputError(
            f"{grid.title}, data row {claim.row + 1}: this is a row of "
            f"{'totals' if claim.share else 'means'}, {_describe(claim, len(grid))}. "
            "Remove it, and any others like it."
        )
    if _is_stale_total(columns, totals):
        raise InputError(f"{grid.title}, data row {len(grid)}: this is a row of totals. Remove it.")
    if claim and chance < _DOUBTFUL:
        grid.notes.append(
            f"{grid.title}: data row {claim.row + 1} is {_describe(claim, len(grid))}. It was "
            "kept; remove it if it is no data."
        )
