"""The forms in which a user's code may take a table. Each copies: a model may scale in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core.design_matrix import MAX_WIDTH
from iclaudit.audit.core.model import RefitError
from iclaudit.tables.context import Column, Context, Floats, decode


def _categories(column: Column, cells: Floats) -> Floats:
    """The codes that were declared, or else the context's own. A query's must change nothing."""
    if column.declared:
        return np.arange(float(column.declared))
    return np.unique(cells[~np.isnan(cells)])


class InputFormat:
    """A DataFrame with the table's own names and types. `clean` is the unedited context."""

    change: str | None = None  # Completes "The model got ...", if that is not the table itself.

    def __init__(self, clean: Context) -> None:
        self._known = {
            place: _categories(column, cells)
            for place, (column, cells) in enumerate(zip(clean.features, clean.x.T, strict=True))
            if not column.is_numeric
        }

    def categories(self, columns: Sequence[Column]) -> dict[str, list[Any]]:
        """Returns the values that it knows of each column that holds no numbers."""
        known = ((columns[place], codes) for place, codes in self._known.items())
        return {column.name: list(map(column.spell, codes)) for column, codes in known}

    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        return decode(columns, x.copy())


class ArrayFormat(InputFormat):
    """An array, for a table of nothing but numbers."""

    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        return x.copy()


class SeriesFormat(InputFormat):
    """The only column by itself, as a pipeline that starts with a vectoriser wants it."""

    change = "its one column as a Series"

    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        return decode(columns, x).iloc[:, 0]


class CategoricalFormat(InputFormat):
    change = "the columns of text in pandas' `category` dtype"

    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        frame = decode(columns, x.copy())
        for place, codes in self._known.items():
            known = pd.Index(columns[place].decode(codes))
            positions = known.get_indexer(frame.iloc[:, place])
            frame.isetitem(place, pd.Categorical.from_codes(positions, known))
        return frame


class OneHotFormat(InputFormat):
    change = (
        "a column of 0 and 1 for each category of the unedited table, after the columns of "
        "numbers, as from pandas' `get_dummies`"
    )

    def __call__(self, columns: Sequence[Column], x: Floats) -> Any:
        if (width := sum(map(len, self._known.values()))) > MAX_WIDTH:
            raise RefitError(
                f"The categories make {width:,} columns, and the limit is {MAX_WIDTH:,}. "
                "Leave some out with --exclude."
            )
        blocks = [x[:, [place]] == codes for place, codes in self._known.items()]
        return np.hstack([np.delete(x, list(self._known), axis=1), *blocks])
