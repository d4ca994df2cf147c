"""How results are worded, for the terminal, the pages and the reports."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from iclaudit.support.errors import shorten

NOT_DETERMINISTIC = (
    "The learner gave two answers for one prompt, so luck may pass for a hijack. Fix its seed and "
    "turn off dropout."
)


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
    if isinstance(cell, tuple) or getattr(cell, "ndim", None) == 1:  # A vector.
        return f"[{listing([f'{number:.4g}' for number in cell[:4]], 3)}]"
    if isinstance(cell, float):
        # Large numbers in full, or an offset would hide every change.
        return f"{cell:.0f}" if 10**digits <= abs(cell) < 1e16 else f"{cell:.{digits}g}"
    return str(cell)


def listing(items: Sequence[Any], most: int = 8) -> str:
    return ", ".join(shorten(str(item)) for item in items[:most]) + (
        ", ..." if len(items) > most else ""
    )


def percent(share: float) -> str:
    """Whole percents, except that only none reads as 0% and only all as 100%."""
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}"


def percent_at_most(share: float) -> str:
    """Whole percents, rounded up, so that an upper bound stays one."""
    return f"{math.ceil(100 * share - 1e-4)}%"


def as_call(name: str, settings: Mapping[str, Any]) -> str:
    """Returns "Name(key=value, ...)" for the settings that are not None, with long ones cut."""
    given = (f"{key}={shorten(repr(each))}" for key, each in settings.items() if each is not None)
    return f"{name}({', '.join(given)})"
