"""Tells dates that were saved as numbers, by their values and their column's name."""

import re
from typing import Literal

import numpy as np
import pandas as pd

from iclaudit.core.context import Floats

# A spreadsheet counts days from the end of 1899.
_ANY_SERIAL = (7_306, 73_051)  # 1920 to 2100.
_RECENT_SERIAL = (36_526, 51_136)  # 2000 to 2040.
_FEW_YEARS = 4_000
_FEWEST_DAYS = 3

_SAYS_DATE = re.compile(
    r"(?<!to )\b(dates?|datetime|timestamp|dob|birth(day|date)|\w*datum|fecha|дата)\b|日付|日期"
)
_HINTS_AT_DATE = re.compile(
    r"^(day|week|month|time|when|data|dt|tag|jour|día|dia|born|due|since|deadline|expiry"
    r"|signed|created|updated|modified|opened|closed|listed|joined|hired|started|ended|posted"
    r"|registered|issued|published|recorded)$|\w (at|on|dt)$"
)


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()


def _within(values: Floats, limits: tuple[int, int]) -> bool:
    return bool(limits[0] <= values.min() and values.max() <= limits[1])


def numbers_as_dates(name: str, values: Floats) -> Literal["yes", "perhaps", "no"]:
    """Whether the values are serial numbers such as 45294, or digits such as 20240103."""
    values = values[~np.isnan(values)]
    if not len(values) or values.min() < _ANY_SERIAL[0]:
        return "no"
    whole = bool((values == np.round(values)).all())
    digits = whole and _within(values, (19_000_101, 21_001_231))
    if digits:
        days = np.unique(values).astype(np.int64).astype(str)
        digits = bool(pd.to_datetime(days, format="%Y%m%d", errors="coerce").notna().all())
    recent = digits or _within(values, _RECENT_SERIAL)
    if _SAYS_DATE.search(_words(name)) and (digits or _within(values, _ANY_SERIAL)):
        return "yes"
    if recent and _HINTS_AT_DATE.search(_words(name)):
        return "yes"
    # Incomes and meter readings can look the same, so without a name to go by they stay.
    close = digits or np.ptp(values) <= _FEW_YEARS
    return "perhaps" if recent and whole and close and len(set(values)) >= _FEWEST_DAYS else "no"
