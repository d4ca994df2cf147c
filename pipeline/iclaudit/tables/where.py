"""The selection of a table's rows by conditions of the form COLUMN=VALUE, for --where."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.categories import holds_digit_codes
from iclaudit.tables.cells import Cells
from iclaudit.tables.context import Flags
from iclaudit.tables.names import quoted
from iclaudit.tables.table import Table
from iclaudit.tables.variants import is_typo, variant_key

# Below this size, a float64 holds every integer exactly.
_EXACT_INTEGER_LIMIT = 2**53


def _spellings_of(wanted: str, counts: pd.Series, spellings: str | None, name: str) -> list[str]:
    """Return the distinct cells of a column that count as equal to the value that the user wants.

    Numbers are compared by value, so 1 matches 1.0, but a code such as 0117 does not match 117.

    Args:
        wanted: The value, as the user typed it.
        counts: The number of rows that have each distinct cell, the most common first.
        spellings: The value of --spellings, which says whether variants such as "leeds" match.
        name: The column's name, for the error message.

    Raises:
        InputError: If the value has two common spellings, and --spellings is not given.
    """
    # The wanted value is parsed as a last cell of the column.
    cells = Cells(pd.Series([*counts.index, wanted], dtype=str))
    number = cells.numbers[-1]  # This is NaN for text, which fails the comparison below.
    if (
        abs(number) < _EXACT_INTEGER_LIMIT
        and not holds_digit_codes(Cells(cells.raw.iloc[:-1]))
        and not cells.is_digit_code[-1]
    ):
        return list(counts.index[cells.numbers[:-1] == number])
    variants = [cell for cell in counts.index if variant_key(cell) == variant_key(wanted)]
    if spellings == "keep":
        return [wanted] if wanted in variants else []
    if spellings is None:
        for cell in variants[1:]:
            if not is_typo(cell, variants[0], counts):
                raise InputError(
                    f"--where: the column {name!r} has both {quoted(variants[0])} and "
                    f"{quoted(cell)}. Pass --spellings=keep if they are two values, or "
                    "--spellings=merge if they are one."
                )
    return variants


def rows_where(table: Table, conditions: Sequence[str], spellings: str | None) -> Flags:
    """Return a mask of the rows that have, in each named column, one of the values given for it.

    Args:
        table: The table. A condition may name any column of its file.
        conditions: Strings of the form COLUMN=VALUE.
        spellings: The value of --spellings. With None, a rare variant spelling is the same value.

    Raises:
        InputError: If a column or a value does not occur, or no row meets all the conditions.
    """
    masks: dict[str, Flags] = {}
    for condition in conditions:
        name, _, wanted = condition.partition("=")
        column, text = table.column(name.strip())
        cells = pd.Series(text, dtype=str).str.strip()
        counts = cells.value_counts()
        accepted = _spellings_of(wanted.strip(), counts, spellings, column)
        if not accepted:
            advice = suggest(wanted, counts.index)
            raise InputError(f"--where: no {column} in {table.title} is {wanted!r}. {advice}")
        masks[column] = masks.get(column, False) | cells.isin(accepted).to_numpy()
    rows = np.asarray(np.all(list(masks.values()), axis=0))
    if not rows.any():
        raise InputError(f"No row of {table.title} meets every --where. Remove a condition.")
    return rows
