"""Regular expressions and word lists for how people write numbers, dates and missing values.

Unless a comment says otherwise, a pattern is for `cells.matches`: it is in Arrow's RE2 syntax, must
match a whole cell, and expects lower case.
"""

from typing import Literal

DecimalMark = Literal[".", ","]

# The markers that pandas reads as a missing value.
PANDAS_MARKERS = frozenset(
    {"NA", "N/A", "n/a", "#N/A", "#N/A N/A", "#NA", "<NA>", "NaN", "nan", "-NaN", "-nan"}
    | {"NULL", "null", "None", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)
# The same markers in lower case. In a column of text, a built-in model gets them as plain words.
STANDARD_MARKERS = frozenset(map(str.lower, PANDAS_MARKERS))
# What people also write for a missing value, such as "?", "--" or a spreadsheet's "#REF!". The user
# gets a note where one is read as a category.
INFORMAL_MARKER = r"[-–—?.*]+|#\pL.*[!?]"
BOOLEAN_DIGITS = {"true": "1", "false": "0"}

# What separates thousands under either decimal mark: spaces of each width, and Swiss apostrophes.
THOUSANDS_SPACE = "[ \u00a0\u2009\u202f'’]"


def _number_pattern(mark: str, separator: str) -> str:
    """Return a regular expression for numbers with a decimal `mark` and a thousands `separator`."""
    thousands = "|".join(
        rf"[1-9]\d{{0,2}}(?:{between}\d{{3}})+" for between in (separator, THOUSANDS_SPACE)
    )
    # Indian grouping, as in 12,34,567.
    lakhs = rf"[1-9]\d?(?:{separator}\d\d)+{separator}\d{{3}}"
    digits = rf"(?:\d+|{thousands}|{lakhs})(?:{mark}\d*)?|{mark}\d+"
    return rf"[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)"


NUMBER: dict[DecimalMark, str] = {
    ".": _number_pattern(r"\.", ","),
    ",": _number_pattern(",", r"\."),
}
ANY_NUMBER = "|".join(NUMBER.values())
# A negative number as accountants write it: (4.5) or 4.5-.
ACCOUNTING_NEGATIVE = rf"\((\d(?:[\d.,]|{THOUSANDS_SPACE})*)\)|(\d(?:[\d.,]|{THOUSANDS_SPACE})*)-"
# A table for `str.translate` from the full-width characters of East Asian scripts to ASCII.
FULL_WIDTH_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# Digits with a few symbols around them, such as $12, (4.5) or 7 %.
NEARLY_A_NUMBER = r"[^\pL\pN_]{0,3}\d[\d.,' ]*[^\pL\pN_]{0,3}"
# An identifier whose digits a number would lose: it has a leading zero, or overflows an integer.
# Python's `re` uses this pattern too.
DIGIT_CODE = r"0\d[\d.]*|\d{20,}"

_AMOUNT = rf"[-+~<>]?\d(?:[\d.,]|{THOUSANDS_SPACE}\d)*"
_UNIT = r"\s*[°\pL][\pL°/.·]{0,11}(?:\^?[23²³])?"
_CURRENCY = r"(?:\pL{1,2}\p{Sc}|usd|eur|gbp|chf|jpy|cny|inr|aud|cad|sek|rs\.?|kr\.?)\s?"
# A number with a unit or a currency, such as 48.5 m2 or EUR 12, but not an id such as A12 or 12B3.
QUANTITY = rf"{_AMOUNT}{_UNIT}(?: \pL+)?|{_CURRENCY}{_AMOUNT}"

_DAY, _YEAR = r"(?:[0-2]?\d|3[01])", r"(?:1[6-9]|2[01])\d\d"
_MONTH_NUMBER = r"(?:0?[1-9]|1[0-2])"
# The name of a month, whole or abbreviated, in several European languages.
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
# A date with an optional weekday before it and an optional time after it, or a time alone.
DATE = rf"(?:(?:\pL{{2,10}}\.?,?\s)?(?:{_DATES})(?:(?:t|,?\s){_TIME})?|{_TIME})"

# These two are for `re.search` in the words of a column's name. The first finds a name that clearly
# means a date, and the second one that may.
DATE_NAME = (
    r"(?<!to )\b(dates?|datetime|timestamp|dob|birth(day|date)|\w*datum|fecha|дата)\b|日付|日期"
)
POSSIBLE_DATE_NAME = (
    r"^(day|week|month|time|when|data|dt|tag|jour|día|dia|born|due|since|deadline|expiry"
    r"|signed|created|updated|modified|opened|closed|listed|joined|hired|started|ended|posted"
    r"|registered|issued|published|recorded)$|\w (at|on|dt)$"
)

# Scripts that put no spaces between words. Four such characters in a row count as several words.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
SEVERAL_WORDS = rf"(?s).*(?:[\s\pZ]|{_UNSPACED}{{4}}).*"

# Captions of summary rows. A total in any other language is found by its numbers alone.
TOTAL_CAPTION = (
    r"(?:grand |sub-? ?|sous-)?tota(?:l|ls|le|al|ux)|sum|summe|summa|suma|somme|soma|gesamt\pL*"
    r"|insgesamt|zwischensumme|razem|toplam|итого|всего|合計|合计|总计|總計|小計|小计|합계"
)
MEAN_CAPTION = (
    r"mean|average|avg\.?|mittelwert|durchschnitt|moyenne|promedio|m[eé]dia|среднее|平均|평균"
)
