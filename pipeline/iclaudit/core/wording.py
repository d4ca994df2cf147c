"""How results and limits are worded, for the terminal, the pages and the reports."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.core.limits import Limits
from iclaudit.support.errors import shorten


def count(at_least: int | None, at_most: int | None, of: int | None = None) -> str:
    """Bounds on the rows needed. `at_least` is None if no edit can do it."""
    if at_least is None:
        return "cannot be done"
    whole = "" if of is None else f" of {of:,}"
    if at_most is None:
        return "none found" if at_least <= 1 else f"at least {at_least:,}{whole}"
    if at_least == at_most:
        return f"{at_most:,}{whole}"
    return f"at most {at_most:,}{whole}" if at_least <= 1 else f"{at_least:,} to {at_most:,}{whole}"


def plural(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def value(cell: Any, digits: int = 5) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, float):
        # Large numbers in full, or an offset would hide every change.
        return f"{cell:.0f}" if 10**digits <= abs(cell) < 1e16 else f"{cell:.{digits}g}"
    return str(cell)


def listing(items: Sequence[Any], most: int = 8) -> str:
    return ", ".join(shorten(str(item)) for item in items[:most]) + (
        ", ..." if len(items) > most else ""
    )


def limits(legal: Limits) -> str:
    """Clauses that follow what the attacker may do, each after a comma or a semicolon."""
    numeric = np.array([column.is_numeric for column in legal.columns]) & legal.editable
    clauses = []
    if numeric.any() and math.isinf(legal.widen):
        clauses.append("to any number")
    elif numeric.any():
        widened = f", widened at both ends by {legal.widen:g} times its width" * bool(legal.widen)
        clauses.append(f"within each column's range in {legal.origin}{widened}")
    if numeric.any() and legal.max_change:
        clauses.append(f"no number changes by more than {100 * legal.max_change:g}% of its range")
    if (numeric & legal.whole & ~legal.two_valued).any():
        clauses.append("whole numbers stay whole")
    if (numeric & legal.two_valued).any():
        clauses.append("a column with two values keeps to them")
    if (legal.editable & ~numeric)[:-1].any():
        clauses.append("a category stays one that the table has")
    if legal.editable[-1] and not numeric[-1]:
        clauses.append("a label may become any other class")
    for group, complete in legal.one_hot:
        if legal.editable[group].any():
            names = listing([legal.columns[column].name for column in group], 3)
            clauses.append(f"{'exactly' if complete else 'at most'} one of {names} is 1")
    if legal.locked:
        clauses.append(f"{listing(legal.locked)} cannot change")
    return (", " if numeric.any() else "; ") + "; ".join(clauses)
