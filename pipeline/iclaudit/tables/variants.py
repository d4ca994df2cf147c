"""The handling of variant spellings of a category, such as "Leeds" and "leeds ", for --spellings.

Spellings that differ only in case, spacing or typography may be a typo, or two different values.
"""

import re
import unicodedata
from typing import Any

import pandas as pd

from iclaudit.support.errors import InputError
from iclaudit.tables import patterns
from iclaudit.tables.grid import Grid
from iclaudit.tables.names import quoted

_TYPOGRAPHY_TO_ASCII = patterns.FULL_WIDTH_TO_ASCII | str.maketrans("‘’“”–—", "''\"\"--")
# A spelling is a typo if it has at most this share of the rows that the usual spelling has.
_MAX_TYPO_SHARE = 0.02


def variant_key(word: Any) -> str:
    """Normalise a `word`'s case, spacing, quotes, dashes and final full stop, for comparison."""
    plain = " ".join(str(word).translate(_TYPOGRAPHY_TO_ASCII).split()).casefold()
    # A full stop is removed only after a letter.
    return re.sub(r"(?<=[^\W\d])\.$", "", unicodedata.normalize("NFC", plain))


def is_typo(word: str, usual: str, counts: pd.Series) -> bool:
    """Return whether a variant spelling is so rare, beside the usual one, that it is a typo.

    If each of the two is in only one row, they must look identical, and so differ only in
    surrounding spaces or in their Unicode form.

    Args:
        word: The variant spelling.
        usual: The most common spelling of the same value.
        counts: The number of rows that have each spelling.
    """
    if counts[usual] == 1:
        return len({unicodedata.normalize("NFC", each.strip()) for each in (word, usual)}) == 1
    return bool(counts[word] <= max(1, _MAX_TYPO_SHARE * counts[usual]))


def resolve_variants(grid: Grid, name: str, text: pd.Series) -> pd.Series:
    """Return a column's text with variant spellings merged into the most common, or kept apart.

    --spellings decides which. Without that flag, rare typos are merged for a plain built-in model.
    Nothing is merged for a user's own model, an example store or an ensemble, since these get the
    cells as they are in production.

    Args:
        grid: The table, which has the options and collects any notes.
        name: The column's name.
        text: [rows]. The column's cells, exactly as typed.

    Raises:
        InputError: If the user must decide with --spellings, because a variant is too common to be
            a typo, or is among a language model's labels.
    """
    options = grid.options
    if options.spellings == "keep":
        return text
    # The most common spelling comes first, and ties are in alphabetical order.
    counts = text.value_counts(sort=False).sort_index().sort_values(ascending=False, kind="stable")
    usual_by_key: dict[str, str] = {}
    usual = {word: usual_by_key.setdefault(variant_key(word), word) for word in counts.index}
    variants = [word for word in usual if usual[word] != word]

    def describe(word: str) -> str:
        """Return a phrase that contrasts a variant `word` with its usual spelling, with counts."""
        return (
            f"{quoted(word)} and {quoted(usual[word])}, in {counts[word]:,} and "
            f"{counts[usual[word]]:,} rows, differ only in case, spacing or typography"
        )

    if options.spellings is None:
        if options.keeps_cells:
            if variants:
                grid.notes.append(
                    f"Column {name!r}: {describe(variants[0])}, and were kept apart. Pass "
                    "--spellings=merge to read them as one."
                )
            return text
        for word in variants:
            if options.verbatim or not is_typo(word, usual[word], counts):
                raise InputError(
                    f"{grid.title}, column {name!r}: {describe(word)}. Pass --spellings=keep if "
                    "they are two values, or --spellings=merge if they are one."
                )
    if variants:
        grid.notes.append(
            f"Column {name!r}: {describe(variants[0])}. Spellings that differ in this way were "
            "read as one value. Pass --spellings=keep to keep them apart."
        )
        text = text.map(usual)
    return text if options.keeps_cells else text.str.strip().str.normalize("NFC")
