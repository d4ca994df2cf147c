"""How people write numbers, dates and missing values, as patterns for a whole cell."""

from typing import Literal

Decimal = Literal[".", ","]

# What pandas takes for a missing value, in lower case. Among words these are words.
USUAL_MARKERS = frozenset(
    {"na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "null", "none"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)
# What people also write for one. These get a note where they are read as a category.
OTHER_MARKERS = r"[-–—?.*]+|#\pL.*[!?]"
TRUTH = {"true": "1", "false": "0"}

# Spaces of each width, and the Swiss apostrophe.
GAP = "[ \u00a0\u2009\u202f'’]"


def _number(mark: str, group: str) -> str:
    thousands = "|".join(rf"[1-9]\d{{0,2}}(?:{between}\d{{3}})+" for between in (group, GAP))
    lakhs = rf"[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    digits = rf"(?:\d+|{thousands}|{lakhs})(?:{mark}\d*)?|{mark}\d+"
    return rf"[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)"


NUMBER: dict[Decimal, str] = {".": _number(r"\.", ","), ",": _number(",", r"\.")}
ANY_NUMBER = "|".join(NUMBER.values())
# As accountants write a negative number: (4.5) or 4.5-.
ACCOUNTED = rf"\((\d(?:[\d.,]|{GAP})*)\)|(\d(?:[\d.,]|{GAP})*)-"
FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# A number with a sign or unit around it, such as $12, (4.5) or 7 %.
NEARLY_A_NUMBER = r"[^\pL\pN_]{0,3}\d[\d.,' ]*[^\pL\pN_]{0,3}"

_DAY, _YEAR = r"(?:[0-2]?\d|3[01])", r"(?:1[6-9]|2[01])\d\d"
_MONTH_NUMBER = r"(?:0?[1-9]|1[0-2])"
_MONTH = (
    r"(?:jan|ene|gen|f[eé][bv]|m[aä]r|mrz|a[pbv]r|ma[iyg]|mei|ju[nli]|giu|lug|aug|ago|ao[uû]"
    r"|se[pt]|o[ckut]t|nov|d[eéi][cz])\pL{0,7}\.?"
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)?\s?(?:[ap]\.?m\.?)?\s?(?:z|utc|gmt|[-+]\d\d:?\d\d)?"
_DATES = "|".join(
    [
        rf"{_YEAR}[-./]\s?{_MONTH_NUMBER}[-./]\s?{_DAY}\.?",
        rf"{_DAY}[-./]\s?{_DAY}[-./]\s?(?:{_YEAR}|\d\d)\.?",
        rf"{_YEAR}[-/]{_MONTH_NUMBER}|{_MONTH_NUMBER}[-/]{_YEAR}|{_YEAR}[- ]?(?:q[1-4]|w\d\d)",
        rf"(?:{_DAY}(?:st|nd|rd|th|\.)?[-/\s]?)?{_MONTH}[-/,\s]*(?:{_YEAR}|\d\d)",
        rf"{_MONTH}\s{_DAY}(?:st|nd|rd|th)?,?\s{_YEAR}",
        rf"{_YEAR}年\d\d?月(?:\d\d?日)?",
    ]
)
DATE = rf"(?:(?:\pL{{2,10}}\.?,?\s)?(?:{_DATES})(?:(?:t|,?\s){_TIME})?|{_TIME})"

# Captions of summary rows. A total in any other language is found by its numbers alone.
TOTAL = (
    r"(?:grand |sub-? ?|sous-)?tota(?:l|ls|le|al|ux)|sum|summe|summa|suma|somme|soma|gesamt\pL*"
    r"|insgesamt|zwischensumme|razem|toplam|итого|всего|合計|合计|总计|總計|小計|小计|합계"
)
MEAN = r"mean|average|avg\.?|mittelwert|durchschnitt|moyenne|promedio|m[eé]dia|среднее|平均|평균"
