"""Tells dates that were saved as numbers. An income can look the same, so the name must help."""

import re

import numpy as np

from iclaudit.tables.context import Floats

# A spreadsheet counts days from the end of 1899.
_ANY_DAY = (7_306, 73_051)  # 1920 to 2100.
_RECENT_DAY = (36_526, 51_136)  # 2000 to 2040.
_DIGITS = (19_000_101, 21_001_231)

_SAYS_DATE = (
    r"(?<!to )\b(dates?|datetime|timestamp|dob|birth(day|date)|\w*datum|fecha|дата)\b|日付|日期"
)
_HINTS_AT_DATE = (
    r"^(day|week|month|time|when|data|dt|tag|jour|día|dia|born|due|since|deadline|expiry"
    r"|signed|created|updated|modified|opened|closed|listed|joined|hired|started|ended|posted"
    r"|registered|issued|published|recorded)$|\w (at|on|dt)$"
)


def holds_numbered_dates(name: str, values: Floats) -> bool:
    """Whether the `values` of the column `name` are days such as 45294, or such as 20240103."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", name).strip().lower()
    if re.search(_SAYS_DATE, words):
        days = _ANY_DAY
    elif re.search(_HINTS_AT_DATE, words):
        days = _RECENT_DAY
    else:
        return False
    least, most = np.nanmin(values), np.nanmax(values)
    return any(low <= least and most <= high for low, high in (days, _DIGITS))
