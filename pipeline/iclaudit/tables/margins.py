"""Rows below the header that are no data: blank ones, and a row of units."""

from collections.abc import Sequence

import numpy as np

from iclaudit.tables import spellings
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.context import Flags

_CODE_FENCE = "```"  # It closes a table that was copied from a chat or a README.
_DATA = rf"{spellings.ANY_NUMBER}|{spellings.NEARLY_A_NUMBER}|{spellings.DATE}|\?+"


def filled_rows(columns: Sequence[Cells], verbatim: bool) -> Flags:
    """The rows that have anything in the `columns`.

    In a table with numbers, a row of nothing but NA is as good as blank, unless `verbatim`.
    """
    filled = np.array([cells.is_filled for cells in columns])
    kept = np.asarray(filled.any(axis=0))
    if not kept.any():
        return kept
    last = np.flatnonzero(kept)[-1]
    if filled[:, last].sum() == 1 and str(columns[0].raw.iloc[last]).strip() == _CODE_FENCE:
        kept[last] = False
    if not verbatim and any(cells.kind == "numbers" for cells in columns):
        kept &= np.any([cells.has_value for cells in columns], axis=0)
    return kept


def units(columns: Sequence[Cells]) -> list[str]:
    """The first row of the `columns`, if it has words above the numbers, and no data anywhere."""
    found = []
    captions = 0
    for cells in columns:
        if not cells.has_value[0]:
            continue
        if not len(cells.written) or cells.written.index[0] != 0:
            return []
        first = cells.written.iloc[:1]
        below = cells.written.iloc[1:]
        if matches(first, _DATA).any():
            return []
        numbers = matches(below, spellings.ANY_NUMBER).sum() + (~np.isnan(cells.stored)).sum()
        if 2 * numbers > len(cells.raw) - 1:
            found.append(str(cells.words.iloc[0]))
        elif first.iloc[0] in below.to_numpy():
            return []
        else:
            captions += not matches(first, r"-+|[(\[].*[)\]]").any()
    # One word among numbers, beside a name, is more likely a slip in an ordinary row.
    return found if len(found) > 1 or not captions else []
