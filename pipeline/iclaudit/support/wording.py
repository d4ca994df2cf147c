"""Formatting of counts, values, lists and percentages for the terminal, pages and reports."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from iclaudit.support.errors import shorten

NOT_DETERMINISTIC = (
    "The learner gave two answers for one prompt, so its randomness may be mistaken for a "
    "hijack. Fix its seed and turn off dropout."
)


def count(at_least: int | None, at_most: int | None, of: int | None = None) -> str:
    """Format bounds on the number of rows that an attack needs, as in "3 to 5 of 100".

    Args:
        at_least: The proved lower bound, or None if no edit can succeed.
        at_most: The size of the smallest edit that was found, or None if none was.
        of: The total number of rows, if it should be shown.
    """
    if at_least is None:
        return "cannot be done"
    whole = "" if of is None else f" of {of:,}"
    if at_most is None:
        return "none found" if at_least <= 1 else f"at least {at_least:,}{whole}"
    if at_least == at_most:
        return f"{at_most:,}{whole}"
    if at_least <= 1:
        return f"at most {at_most:,}{whole}"
    return f"{at_least:,} to {at_most:,}{whole}"


def plural(number: int, one: str, many: str = "") -> str:
    """Format a number with its noun, as in "1 row" or "1,200 rows".

    Args:
        number: The count.
        one: The noun's singular.
        many: Its plural, if that is not the singular with an "s".
    """
    if number == 1:
        return f"{number:,} {one}"
    return f"{number:,} {many or one + 's'}"


def value(cell: Any, digits: int = 5) -> str:
    """Format a table's `cell` for display, with a float rounded to `digits` significant digits.

    None is shown as "-", and a vector by its first three numbers.
    """
    if cell is None:
        return "-"
    if isinstance(cell, tuple) or getattr(cell, "ndim", None) == 1:  # A vector.
        return f"[{listing([f'{number:.4g}' for number in cell[:4]], 3, in_cell=True)}]"
    if isinstance(cell, float):
        # A large number is written in full, since rounding it could hide the change of interest.
        return f"{cell:.0f}" if 10**digits <= abs(cell) < 1e16 else f"{cell:.{digits}g}"
    return str(cell)


def listing(items: Sequence[Any], most: int = 8, *, in_cell: bool = False) -> str:
    """Join `items` with commas, each shortened, as in "a, b and 5 more".

    Args:
        items: The things to list.
        most: How many of them to show.
        in_cell: Whether the text is for a table's cell, where "..." stands for the other items.
    """
    shown = ", ".join(shorten(str(item)) for item in items[:most])
    if len(items) <= most:
        return shown
    return f"{shown}, ..." if in_cell else f"{shown} and {len(items) - most:,} more"


def percent(share: float) -> str:
    """Format the fraction `share` as a percentage that is 0% or 100% only if exactly so.

    It has no decimals, except one below 1% and above 99%.
    """
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}"


def percent_at_most(share: float) -> str:
    """Format the fraction `share` as a whole percentage, rounded up so it stays an upper bound."""
    return f"{math.ceil(100 * share - 1e-4)}%"


def as_call(name: str, settings: Mapping[str, Any]) -> str:
    """Return "name(key=value, ...)" for the `settings` that are not None, with long values cut."""
    given = (f"{key}={shorten(repr(each))}" for key, each in settings.items() if each is not None)
    return f"{name}({', '.join(given)})"
