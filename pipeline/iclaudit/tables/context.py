"""A context: rows with named, typed columns, of which the last is the label.

Every cell is a float64, so that one code path serves all types. A category, a text or a vector is
held as its position in the column's `values`, and a missing value as NaN.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.support.errors import InputError
from iclaudit.tables.vectors import read_vectors

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Flags = NDArray[np.bool_]


@dataclasses.dataclass(frozen=True)
class Column:
    """A column's name and type.

    Attributes:
        values: Unless it holds numbers, its distinct cells, as the table spells them.
        dtype: The type that a model gets it in.
        declared: For a category of a deployed model, how many of the first `values` were declared
            when it was fitted. Any later ones came with queries.
    """

    name: str
    type: Literal["number", "whole", "category", "text", "vector"] = "number"
    values: tuple[Any, ...] = ()
    dtype: Any = "float64"
    declared: int = 0

    @property
    def is_numeric(self) -> bool:
        return self.type in ("number", "whole")

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        return {value: code for code, value in enumerate(self.values)}

    @functools.cached_property
    def _typed_values(self) -> Any:
        if self.type == "vector":
            return pd.Series([vector.array for vector in self.values], dtype=object).array
        return pd.array(self.values, self.dtype)

    def decode(self, cells: Floats) -> Any:
        """The cells as an array of the column's own dtype, or of one that can hold them."""
        if not self.is_numeric:
            positions = np.nan_to_num(cells, nan=-1).astype(np.intp)
            if self.type == "text" and 0 < 8 * len(positions) < len(self.values):
                # A search makes a column for each text that it writes, and decodes only a few.
                texts = [self.values[at] if at >= 0 else None for at in positions.tolist()]
                return pd.array(texts, self.dtype)
            return self._typed_values.take(positions, allow_fill=True)
        with np.errstate(invalid="ignore"):
            typed = cells.astype(self.dtype)
        return typed if typed.dtype.kind == "f" or (typed == cells).all() else cells

    def spell(self, cell: float) -> Any:
        """One cell as a plain value; None if it is missing."""
        if np.isnan(cell):
            return None
        if not self.is_numeric:
            return self.values[int(cell)]
        return bool(cell) if self.dtype == "bool" else float(cell)

    def encode(self, values: Any) -> tuple["Column", Floats]:
        """Undoes `decode`. Values that are new follow the known ones, in the column returned."""
        series = pd.Series(values)
        if self.is_numeric:
            try:
                return self, series.to_numpy(np.float64, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise InputError(f"The column {self.name!r} must hold numbers: {error}") from None
        if self.type == "vector":
            series = read_vectors(series, self.name, self.values)
        places, distinct = pd.factorize(series.astype(object))
        new = [value for value in distinct.tolist() if value not in self.codes]
        added = {value: code for code, value in enumerate(new, len(self.values))}
        codes = [self.codes.get(value, added.get(value)) for value in distinct.tolist()]
        column = self
        if new:
            dtype = self.dtype if self.dtype == "str" else object
            column = dataclasses.replace(self, values=(*self.values, *new), dtype=dtype)
        return column, np.array([*codes, np.nan], np.float64)[places]


def decode(columns: Sequence[Column], cells: Floats) -> pd.DataFrame:
    if all(column.dtype == "float64" and column.is_numeric for column in columns):
        return pd.DataFrame(cells, columns=[column.name for column in columns])
    return pd.DataFrame({c.name: c.decode(part) for c, part in zip(columns, cells.T, strict=True)})


@dataclasses.dataclass(frozen=True, eq=False)
class Sources:
    """Who supplied each row of a context, such as a user or a vendor.

    Attributes:
        column: The name of the table's column of sources, with the distinct sources as its values.
        codes: [rows]. Each row's source, as an index into those values.
    """

    column: Column
    codes: Indices

    @classmethod
    def of(cls, column: Column, names: Any) -> "Sources":
        """Encode the `names` of each row's source. Those that the `column` lacks are appended."""
        column, codes = column.encode(names)
        return cls(column, codes.astype(np.intp))

    def names(self, rows: Indices | slice = slice(None)) -> NDArray[Any]:
        """Return the sources of some `rows`, by default all, as an array of objects."""
        codes = self.codes[rows].tolist()
        return np.fromiter(map(self.column.values.__getitem__, codes), object, len(codes))

    def take(self, rows: Indices | Flags | slice) -> "Sources":
        """Return the sources of the selected `rows`."""
        return Sources(self.column, self.codes[rows])

    def followed_by(self, names: Sequence[Any]) -> "Sources":
        """Return these sources and then those of further rows, whose `names` may be new."""
        column = self.column
        new = [name for name in dict.fromkeys(names) if name not in column.codes]
        new_codes = {name: code for code, name in enumerate(new, len(column.values))}
        codes = np.array([column.codes.get(name, new_codes.get(name)) for name in names], np.intp)
        if new:
            column = dataclasses.replace(column, values=(*column.values, *new))
        return Sources(column, np.append(self.codes, codes))


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """The labelled rows that a model learns from. No array is ever changed in place.

    Attributes:
        columns: The features' columns, and last the label's.
        x: [rows, features]. A category, text or vector is its index in the column's `values`.
        y: [rows]. A class is its index in `classes`.
        sources: Who supplied each row, if that is known.
    """

    columns: tuple[Column, ...]
    x: Floats
    y: Floats
    sources: Sources | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def features(self) -> tuple[Column, ...]:
        return self.columns[:-1]

    @property
    def label(self) -> Column:
        return self.columns[-1]

    @property
    def classes(self) -> tuple[Any, ...]:
        """Empty if the label is a number."""
        return self.label.values

    @property
    def has_only_numbers(self) -> bool:
        """Whether every feature is a number."""
        return all(column.is_numeric for column in self.features)

    def with_source_column(self) -> "Context":
        """Return the rows as the user's table shows them, with any source as the last feature."""
        if self.sources is None:
            return self
        columns = (*self.features, self.sources.column, self.label)
        return Context(columns, np.column_stack([self.x, self.sources.codes]), self.y)

    def to_frame(self) -> pd.DataFrame:
        """Return the features, any source and the label as a DataFrame of the table's own types."""
        rows = self.with_source_column()
        return decode(rows.columns, rows.cells())

    def followed_by(self, other: "Context") -> "Context":
        """Return these rows and then the `other` context's, which are encoded in the same way."""
        sources = self.sources
        if sources and other.sources:
            sources = sources.followed_by(other.sources.names().tolist())
        x, y = np.vstack([self.x, other.x]), np.append(self.y, other.y)
        return Context(self.columns, x, y, sources)

    def cells(self, rows: Indices | slice = slice(None)) -> Floats:
        """The features of these rows, then their label."""
        return np.column_stack([self.x[rows], self.y[rows]])

    def take(self, rows: Indices | Flags | slice) -> "Context":
        sources = self.sources and self.sources.take(rows)
        return Context(self.columns, self.x[rows], self.y[rows], sources)


def encode(columns: Sequence[Column], frame: pd.DataFrame) -> Context:
    """The rows of `frame` as queries. `columns` end with the label, which it need not have."""
    frame = frame.rename(columns=str)
    if absent := [column.name for column in columns[:-1] if column.name not in frame]:
        raise InputError(f"X has no column {absent[0]!r}.")
    features, cells = zip(*(each.encode(frame[each.name]) for each in columns[:-1]), strict=True)
    return Context((*features, columns[-1]), np.column_stack(cells), np.full(len(frame), np.nan))
