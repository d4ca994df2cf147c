"""The parsing of one column's raw cells as numbers or text, and the inference of its type."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from iclaudit.support.errors import InputError
from iclaudit.tables import patterns
from iclaudit.tables.context import Flags, Floats
from iclaudit.tables.names import quoted
from iclaudit.tables.patterns import DecimalMark

ColumnKind = Literal["numbers", "booleans", "dates", "text", "mixed", "empty", "vectors"]

# A column of measurements has at most this many different units.
_MAX_UNITS = 3


def _has_numeric_dtype(column: pd.Series) -> bool:
    """Return whether the dtype of a `column` is boolean, integer or real, but not complex."""
    return bool(pd.api.types.is_numeric_dtype(column) and column.dtype.kind != "c")


def matches(text: pd.Series, pattern: str) -> Flags:
    """Return a mask of the strings in `text` that fully match the regular expression `pattern`.

    A missing cell never matches. Arrow does the matching, because its regular expressions know
    Unicode's character classes and take linear time.
    """
    if text.empty:  # This saves compiling the pattern, which is most of the work.
        return np.zeros(0, bool)
    found = pc.match_substring_regex(pa.array(text, pa.large_string()), f"^(?:{pattern})$")
    return np.asarray(found.fill_null(False))


@dataclasses.dataclass(frozen=True, eq=False)
class Cells:
    """One column of a user's table, with lazily computed readings of it as numbers or as text.

    Attributes:
        raw: [rows]. The cells, as the file's reader or the user's DataFrame gave them.
        markers: The user's own markers of a missing value, from --missing, in lower case.
        decimal: The decimal mark under which text is parsed as numbers.
        are_vectors: Whether `raw` holds `Vector` objects.
    """

    raw: pd.Series
    markers: Collection[str] = ()
    decimal: DecimalMark = "."
    are_vectors: bool = False

    @functools.cached_property
    def words(self) -> pd.Series:
        """Each cell as stripped, Unicode-normalised text, or NaN if blank or among `markers`."""
        text = self.raw.astype(str).str.strip()
        if not text.str.isascii().all():
            text = text.str.normalize("NFC")
        return text.mask(text.str.lower().isin(["", *self.markers]) | self.raw.isna())

    @functools.cached_property
    def exact_text(self) -> pd.Series:
        """Each cell as text with its spaces kept, or NaN if it is null or among `markers`."""
        is_marker = self.is_filled & self.words.isna()
        return self.raw.astype(str).mask(self.raw.isna() | is_marker)

    @functools.cached_property
    def native_numbers(self) -> Floats:
        """The value of each cell that is stored as a number and not as text, and NaN for the rest.

        The decimal mark has no bearing on such cells.
        """
        if _has_numeric_dtype(self.raw):
            return np.asarray(self.raw.to_numpy(np.float64, na_value=np.nan))
        values = np.full(len(self.raw), np.nan)
        if not isinstance(self.raw.dtype, pd.StringDtype):
            is_real = np.array([isinstance(cell, numbers.Number) for cell in self.raw], bool)
            is_real &= matches(self.words.str.lower(), patterns.NUMBER["."])
            values[is_real] = self.words[is_real].astype(np.float64)
        return values

    @functools.cached_property
    def written(self) -> pd.Series:
        """The cells that need parsing, being neither missing nor stored as numbers, in lower case.

        The Series is indexed by row position. Standard markers such as "NA" count as missing, and
        Unicode minus signs and full-width digits are converted to ASCII.
        """
        if _has_numeric_dtype(self.raw):
            return pd.Series([], dtype=str)
        text = self.words.reset_index(drop=True)[np.isnan(self.native_numbers)].dropna().str.lower()
        text = text[~text.isin(patterns.STANDARD_MARKERS)].str.replace("\N{MINUS SIGN}", "-")
        if matches(text, ".*[０-９].*").any():
            text = text.str.translate(patterns.FULL_WIDTH_TO_ASCII)
        return text

    @functools.cached_property
    def is_accounting_negative(self) -> Flags:
        """A mask of the text cells in `written` that are negative numbers such as (4.5) or 4.5-.

        It is all False if the column also has an ordinary negative number, such as -4.5.
        """
        text = self.written
        has_leading_minus = text.str.startswith("-").any() and matches(text, r"-\d.*").any()
        return matches(text, patterns.ACCOUNTING_NEGATIVE) & (not has_leading_minus)

    @functools.cached_property
    def signed_text(self) -> pd.Series:
        """The text cells in `written`, with accountants' (4.5) and 4.5- rewritten as -4.5."""
        if not self.is_accounting_negative.any():
            return self.written
        return self.written.mask(self.is_accounting_negative, "-" + self.written.str.strip("()-"))

    @functools.cached_property
    def is_date(self) -> Flags:
        """A mask of the text cells in `written` that look like dates or times."""
        return matches(self.written, patterns.DATE)

    @functools.cached_property
    def numbers(self) -> Floats:
        """Each cell parsed as a float, or NaN if it is missing or not a number. True is 1."""
        values = self.native_numbers
        text = self.signed_text
        if len(text):
            if text.isin(patterns.BOOLEAN_DIGITS).any():
                text = text.replace(patterns.BOOLEAN_DIGITS)
            text = text[matches(text, patterns.NUMBER[self.decimal])]
            separator = "[.]" if self.decimal == "," else ","
            digits = text.str.replace(f"{separator}|{patterns.THOUSANDS_SPACE}", "", regex=True)
            values = values.copy()
            values[text.index] = pa.array(digits.str.replace(",", ".")).cast(pa.float64())
        if self.markers:
            # A marker is also compared by value, so that -999 covers a cell such as -999.0.
            sentinels = Cells(pd.Series(list(self.markers), dtype=str), (), self.decimal).numbers
            values = np.where(np.isin(values, sentinels), np.nan, values)
        return values

    @functools.cached_property
    def non_numbers(self) -> pd.Series:
        """The cells that are neither missing nor numbers, in lower case and indexed by row."""
        text = self.written
        return text[np.isnan(self.numbers[text.index]) & ~text.isin(self.markers)]

    @functools.cached_property
    def kind(self) -> ColumnKind:
        """The column's inferred type, where "mixed" is numbers with some unparsable cells."""
        if self.are_vectors:
            return "vectors"
        if self.raw.dtype.kind in "mM":
            return "dates"
        number_count = int((~np.isnan(self.numbers)).sum())
        if len(self.non_numbers):
            return self._kind_with_non_numbers(number_count)
        if not number_count:
            # Several different markers, such as "NA" and "None", are more likely words.
            is_empty = _has_numeric_dtype(self.raw) or self.words.nunique() < 2
            return "empty" if is_empty else "text"
        if self.raw.dtype.kind == "b":
            return "booleans"
        boolean_count = self.written.isin(patterns.BOOLEAN_DIGITS).sum()
        return "booleans" if boolean_count == number_count else "numbers"

    def _kind_with_non_numbers(self, number_count: int) -> ColumnKind:
        """Classify a column with cells that are not numbers as dates, text, or faulty numbers.

        Args:
            number_count: How many of the column's cells are numbers.
        """
        non_numbers = self.non_numbers
        value_count = number_count + len(non_numbers)
        if 2 * self.is_date.sum() > value_count:
            return "dates"
        not_a_word = f"{patterns.NEARLY_A_NUMBER}|{patterns.INFORMAL_MARKER}"
        words = non_numbers[~matches(non_numbers, not_a_word)]
        # Categories such as 4, f and r are text, however many of the rows have the 4.
        if not self.is_nearly_unique and 2 * words.nunique() > self.words.nunique():
            return "text"
        number_like_count = np.isfinite(self.numbers).sum()
        number_like_count += matches(non_numbers, patterns.NEARLY_A_NUMBER).sum()
        return "text" if 4 * number_like_count < value_count else "mixed"

    @functools.cached_property
    def is_nearly_unique(self) -> bool:
        """Whether the column has distinct values in over 80% of its filled cells, as ids do.

        It also needs more than three values, since in a handful of rows categories differ too.
        """
        return bool(self.words.nunique() > max(0.8 * self.words.count(), 3))

    @functools.cached_property
    def has_units(self) -> bool:
        """Whether the column is text only because its numbers carry units, as in "48.5 m2"."""
        if self.kind != "text":
            return False
        quantities = self.non_numbers[matches(self.non_numbers, patterns.QUANTITY)]
        units = quantities.str.replace(r"[^\pL]", "", regex=True)
        return bool(2 * len(quantities) > len(self.non_numbers) and units.nunique() <= _MAX_UNITS)

    @property
    def has_markers_unknown_to_pandas(self) -> bool:
        """Whether a column of numbers marks a missing value with a word that pandas reads as text.

        An example is "none", since pandas knows only "None".
        """
        if _has_numeric_dtype(self.raw):
            return False
        markers = self.words[np.isnan(self.numbers)].dropna()
        return not markers.isin(patterns.PANDAS_MARKERS).all()

    @property
    def is_digit_code(self) -> Flags:
        """A mask of the cells whose digits would be lost in a number, as in the zip code 01067."""
        if not self.holds_strings:
            return np.zeros(len(self.raw), bool)
        return matches(self.words, patterns.DIGIT_CODE).copy()

    @property
    def is_prose(self) -> bool:
        """Whether the column is text in which some cell has several words, in any script."""
        return self.kind == "text" and bool(matches(self.words, patterns.SEVERAL_WORDS).any())

    @property
    def is_categorical(self) -> bool:
        """Whether the column has the pandas dtype `category`."""
        return isinstance(self.raw.dtype, pd.CategoricalDtype)

    @property
    def holds_strings(self) -> bool:
        """Whether any raw cell is a Python string, even one that spells a number."""
        if _has_numeric_dtype(self.raw):
            return False
        return any(isinstance(cell, str) for cell in self.raw.unique())

    @property
    def is_filled(self) -> Flags:
        """A mask of the cells that are not blank. A marker such as "NA" counts as filled."""
        if _has_numeric_dtype(self.raw):
            return np.asarray(self.raw.notna())
        return np.asarray(self.raw.notna() & (self.raw.astype(str).str.strip() != ""))

    @functools.cached_property
    def has_value(self) -> Flags:
        """A mask of the cells that are neither blank nor a standard missing marker such as "NA"."""
        if _has_numeric_dtype(self.raw):
            return self.is_filled
        return np.asarray(self.is_filled & ~self.words.str.lower().isin(patterns.STANDARD_MARKERS))

    @property
    def points_may_separate_thousands(self) -> bool:
        """Whether the column's points may be thousands separators, as in 980, 1.250 and 1.475.

        The sign of this is that every fraction is between 1 and 100, while the largest number is
        in the hundreds.
        """
        sizes = np.abs(self.numbers[np.isfinite(self.numbers)])
        fractions = sizes[sizes % 1 != 0]
        if not len(fractions):
            return False
        return bool(fractions.min() >= 1 and fractions.max() < 100 and 100 <= sizes.max() < 1000)

    def take(self, rows: Flags) -> "Cells":
        """Return the column with only the cells that the mask `rows` selects."""
        return self if rows.all() else dataclasses.replace(self, raw=self.raw[rows])

    def number_dtype(self) -> str:
        """Return the dtype that pandas would give the numbers, if plainly written and complete."""
        if self.kind == "booleans":
            return "bool"
        if _has_numeric_dtype(self.raw):
            return str(getattr(self.raw.dtype, "numpy_dtype", self.raw.dtype))
        values = self.numbers[~np.isnan(self.numbers)]
        fits_int64 = (values == np.round(values)).all() and (np.abs(values) < 2**63).all()
        has_decimal_mark = self.written.str.contains(self.decimal, regex=False).any()
        native_cells = self.raw[~np.isnan(self.native_numbers)]
        has_floats = any(isinstance(cell, float) for cell in native_cells)
        return "int64" if fits_int64 and not has_decimal_mark and not has_floats else "float64"

    def quoted(self, row: int) -> str:
        """Return the cell at the index `row`, quoted and shortened for use in a message."""
        return quoted(self.words.iloc[row])


def _text_is_mostly_numbers(cells: Cells) -> bool:
    """Return whether a column has text cells, of which half or more are numbers in any notation."""
    text = cells.signed_text
    return bool(len(text) > 0 and 2 * matches(text, patterns.ANY_NUMBER).sum() >= len(text))


def may_use_decimal_comma(columns: Mapping[str, Cells]) -> bool:
    """Return whether any of a table's `columns` hints that its decimal mark could be a comma."""
    for cells in columns.values():
        if _text_is_mostly_numbers(cells) and cells.signed_text.str.contains(",").any():
            return True
        if cells.points_may_separate_thousands:
            return True
    return False


def decimal_mark(columns: Mapping[str, Cells], title: str) -> DecimalMark:
    """Infer whether a table's decimal mark is a point or a comma.

    A cell that is a number under only one of the marks, such as 0,5, is evidence for that mark.
    The default is the point, if no cell needs a decision.

    Args:
        columns: The table's columns, by name.
        title: The table's name, for the error message.

    Raises:
        InputError: If a cell such as 1,500 needs a decision, and there is evidence for both marks
            or for neither.
    """
    evidence: set[DecimalMark] = set()
    doubtful_example = ""
    for name, cells in columns.items():
        if not _text_is_mostly_numbers(cells):
            continue
        text = cells.signed_text
        fits_point = matches(text, patterns.NUMBER["."])
        fits_comma = matches(text, patterns.NUMBER[","])
        if (fits_point & ~fits_comma).any():
            evidence.add(".")
        if (fits_comma & ~fits_point).any():
            evidence.add(",")
        has_mark = text.str.contains("[,.]" if cells.points_may_separate_thousands else ",")
        doubtful = text[has_mark & (fits_point | fits_comma)]
        if not doubtful_example and len(doubtful):
            mark_name = "comma" if "," in doubtful.iloc[0] else "point"
            doubtful_example = f"the {mark_name} of {quoted(doubtful.iloc[0])} in column {name!r}"
    if len(evidence) == 1 or not doubtful_example:
        return "," if evidence == {","} else "."
    raise InputError(
        f"{title}: it is unclear whether {doubtful_example} is a decimal mark or separates "
        "thousands. Pass --decimal=, if the table writes one half as 0,5, or --decimal=. if it "
        "writes 0.5."
    )
