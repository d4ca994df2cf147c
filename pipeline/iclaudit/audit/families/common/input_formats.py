"""The formats in which a user's model may be given a table's features: DataFrame, array and more.

A format is called with the feature columns and the encoded rows, [rows, features]. It returns a
copy, since a model may scale its input in place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from typing_extensions import override

from iclaudit.audit.core.design_matrix import MAX_WIDTH
from iclaudit.audit.core.model import RefitError
from iclaudit.tables.context import Column, Context, Floats, decode


def _categories(column: Column, cells: Floats) -> Floats:
    """Return the codes of a `column`'s categories: those declared, or else those in its `cells`.

    A category that only a query has is left out, so that no query changes how others are encoded.
    """
    if column.declared:
        return np.arange(float(column.declared))
    return np.unique(cells[~np.isnan(cells)])


class InputFormat:
    """A converter of encoded rows to a DataFrame with the table's own column names and types.

    It is also the base class of the other formats.

    Args:
        clean: The unedited context, which fixes the known categories of each column.

    Attributes:
        change: A phrase that tells the user what the model was given in place of the plain table,
            or None if the table is not recoded.
    """

    change: str | None = None

    def __init__(self, clean: Context) -> None:
        # This maps the index of each non-numeric column to the codes of its known categories.
        self._known = {
            index: _categories(column, cells)
            for index, (column, cells) in enumerate(zip(clean.features, clean.x.T, strict=True))
            if not column.is_numeric
        }

    def categories(self, columns: Sequence[Column]) -> dict[str, list[Any]]:
        """Return the known categories of each non-numeric one of the `columns`, by column name."""
        known = ((columns[index], codes) for index, codes in self._known.items())
        return {column.name: list(map(column.spell, codes)) for column, codes in known}

    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        """Return a copy of the encoded rows `x`, [rows, features], in this format.

        Args:
            columns: The feature columns, by which `x` is encoded.
            x: The rows of a context, or queries.
        """
        return decode(columns, x.copy())


class ArrayFormat(InputFormat):
    """A converter of encoded rows to a NumPy array, for a table whose features are all numbers."""

    @override
    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        return x.copy()


class SeriesFormat(InputFormat):
    """A converter of a one-column table to a pandas Series, as a text vectoriser expects it."""

    change = "its one column as a Series"

    @override
    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        return decode(columns, x).iloc[:, 0]


class CategoricalFormat(InputFormat):
    """A converter of encoded rows to a DataFrame whose non-numeric columns are categoricals.

    A value that is not among the known categories becomes a missing value.
    """

    change = "the columns of text in pandas' `category` dtype"

    @override
    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        frame = decode(columns, x.copy())
        for index, codes in self._known.items():
            categories = pd.Index(columns[index].decode(codes))
            pandas_codes = categories.get_indexer(frame.iloc[:, index])
            frame.isetitem(index, pd.Categorical.from_codes(pandas_codes, categories))
        return frame


class OneHotFormat(InputFormat):
    """A converter of encoded rows to an array: the numeric columns, and then one-hot categories."""

    change = (
        "a column of 0 and 1 for each category of the unedited table, after the columns of "
        "numbers, as from pandas' `get_dummies`"
    )

    @override
    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        width = sum(map(len, self._known.values()))
        if width > MAX_WIDTH:
            raise RefitError(
                f"The categories make {width:,} one-hot columns, and the limit is {MAX_WIDTH:,}. "
                "Leave out the columns with most categories with --exclude."
            )
        blocks = [x[:, [index]] == codes for index, codes in self._known.items()]
        return np.hstack([np.delete(x, list(self._known), axis=1), *blocks])
