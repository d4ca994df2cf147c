"""The labelled rows that a model learns from (a `Context`), and the types of their columns.

Every cell is stored as a float64, so that one code path serves all types. A category, a text or a
vector is stored as its code, which is its index in the column's `values`. A missing value is NaN.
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
    """A table column's name and type, with the mapping between its values and their float codes.

    A `Context` stores every cell as a float. A number is stored as itself, any other value as its
    index in `values`, and a missing value as NaN. The column holds no rows of its own.

    Attributes:
        name: The column's name in the table's header.
        type: What the column holds. "number" is any real number, and "whole" only integers or
            booleans. "category" is one of a set of values, as a class label is. "text" is free text
            or a date, and "vector" is a list of numbers, such as an embedding.
        values: The distinct values, as the table spells them. It is empty for a numeric column.
        dtype: The NumPy or pandas dtype in which a model receives the decoded column.
        declared: For a category of a fitted `Retrieve` or `Vote`, how many of the first `values`
            were known when it was fitted. Any later ones came with queries. Otherwise it is 0.

    Example:
        town = Column("town", "category", ("Leeds", "York"), "str")
        town.decode(np.array([1.0, 0.0]))  # ["York", "Leeds"]
        town, cells = town.encode(["York", "Hull"])  # [1.0, 2.0], and "Hull" joins town.values.
    """

    name: str
    type: Literal["number", "whole", "category", "text", "vector"] = "number"
    values: tuple[Any, ...] = ()
    dtype: Any = "float64"
    declared: int = 0

    @property
    def is_numeric(self) -> bool:
        """Whether the column's cells are numbers, and not indices into `values`."""
        return self.type in ("number", "whole")

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        """A mapping from each of the column's distinct values to its index in `values`."""
        return {value: code for code, value in enumerate(self.values)}

    @functools.cached_property
    def _typed_values(self) -> Any:
        """The distinct values as a pandas array of the column's dtype, to be indexed by code."""
        if self.type == "vector":
            return pd.Series([vector.array for vector in self.values], dtype=object).array
        return pd.array(self.values, self.dtype)

    def decode(self, cells: Floats) -> Any:
        """Convert float-encoded cells back to the values that the user's table would hold.

        Args:
            cells: [rows]. Numbers, or indices into `values`, with NaN for a missing value.

        Returns:
            A NumPy or pandas array of the column's dtype. Numbers that an integer or boolean dtype
            cannot hold, such as 0.5 or NaN, make the whole array stay float64.
        """
        if not self.is_numeric:
            codes = np.nan_to_num(cells, nan=-1).astype(np.intp)
            if self.type == "text" and 0 < 8 * len(codes) < len(self.values):
                # A search makes a new column for each text that it writes, and decodes only a few
                # cells of it, so converting all the values would be wasted.
                texts = [self.values[code] if code >= 0 else None for code in codes.tolist()]
                return pd.array(texts, self.dtype)
            return self._typed_values.take(codes, allow_fill=True)
        with np.errstate(invalid="ignore"):
            converted = cells.astype(self.dtype)
        is_lossless = converted.dtype.kind == "f" or (converted == cells).all()
        return converted if is_lossless else cells

    def spell(self, cell: float) -> Any:
        """Decode one float-encoded `cell` to a Python value, or to None if it is missing."""
        if np.isnan(cell):
            return None
        if not self.is_numeric:
            return self.values[int(cell)]
        return bool(cell) if self.dtype == "bool" else float(cell)

    def encode(self, values: Any) -> tuple["Column", Floats]:
        """Convert a column of raw values to floats, which is the inverse of `decode`.

        Args:
            values: [rows]. A list, array or Series of values, as a user's table holds them.

        Returns:
            The column that decodes the result, and the encoded cells, [rows]. The column is a copy
            of this one if there are unseen values, which it lists after the known ones.

        Raises:
            InputError: If a value is not a number in a numeric column, or is not a valid vector in
                a column of vectors.
        """
        series = pd.Series(values)
        if self.is_numeric:
            try:
                return self, series.to_numpy(np.float64, na_value=np.nan)
            except (TypeError, ValueError) as error:
                raise InputError(f"The column {self.name!r} must hold numbers: {error}") from None
        if self.type == "vector":
            series = read_vectors(series, self.name, self.values)
        indices, distinct = pd.factorize(series.astype(object))
        unseen = [value for value in distinct.tolist() if value not in self.codes]
        unseen_codes = {value: code for code, value in enumerate(unseen, len(self.values))}
        codes = [self.codes.get(value, unseen_codes.get(value)) for value in distinct.tolist()]
        column = self
        if unseen:
            dtype = self.dtype if self.dtype == "str" else object
            column = dataclasses.replace(self, values=(*self.values, *unseen), dtype=dtype)
        # `factorize` gives a missing value the index -1, which selects the NaN at the end.
        return column, np.array([*codes, np.nan], np.float64)[indices]


def decode(columns: Sequence[Column], cells: Floats) -> pd.DataFrame:
    """Convert a float-encoded matrix back to a DataFrame with the table's own values and dtypes.

    Args:
        columns: The name, type and values of each column of the matrix.
        cells: [rows, columns]. Numbers, or indices into each column's `values`.
    """
    if all(column.dtype == "float64" and column.is_numeric for column in columns):
        return pd.DataFrame(cells, columns=[column.name for column in columns])
    pairs = zip(columns, cells.T, strict=True)
    return pd.DataFrame({column.name: column.decode(encoded) for column, encoded in pairs})


@dataclasses.dataclass(frozen=True, eq=False)
class Sources:
    """The record of who supplied each row of a context, such as a user or a vendor.

    Attributes:
        column: The table's column of sources, whose `values` are the names of the distinct sources.
        codes: [rows]. Each row's source, as an index into those values.
    """

    column: Column
    codes: Indices

    @classmethod
    def of(cls, column: Column, names: Any) -> "Sources":
        """Build the record of who supplied each row from the suppliers' names.

        Args:
            column: A column that lists the known sources. The result has a copy of it, with any
                new names appended.
            names: [rows]. The name of each row's source.
        """
        column, codes = column.encode(names)
        return cls(column, codes.astype(np.intp))

    def names(self, rows: Indices | slice = slice(None)) -> NDArray[Any]:
        """Return who supplied each of the `rows`, by default all, as an object array of names."""
        codes = self.codes[rows].tolist()
        return np.fromiter(map(self.column.values.__getitem__, codes), object, len(codes))

    def take(self, rows: Indices | Flags | slice) -> "Sources":
        """Return the sources of only the `rows` that some indices, a mask or a slice select."""
        return Sources(self.column, self.codes[rows])

    def followed_by(self, names: Sequence[Any]) -> "Sources":
        """Return a copy with one row appended for each source in `names`, which may be new."""
        column = self.column
        new = [name for name in dict.fromkeys(names) if name not in column.codes]
        new_codes = {name: code for code, name in enumerate(new, len(column.values))}
        codes = np.array([column.codes.get(name, new_codes.get(name)) for name in names], np.intp)
        if new:
            column = dataclasses.replace(column, values=(*column.values, *new))
        return Sources(column, np.append(self.codes, codes))


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """The labelled rows that a model learns from: its training set, or its in-context examples.

    Every cell is encoded as a float64, with NaN for a missing value, and `to_frame` decodes them.
    `len(context)` is the number of rows. Contexts share their arrays, so never change one in place.

    Attributes:
        columns: The name and type of each feature, and last those of the label.
        x: [rows, features]. A category, text or vector is its index in the column's `values`.
        y: [rows]. The labels. A class is its index in `classes`.
        sources: Who supplied each row, if that is known.

    Example:
        town = Column("town", "category", ("Leeds", "York"), "str")
        x = np.array([[48.5, 0], [71.0, 1]])
        context = Context((Column("area"), town, Column("rent")), x, np.array([790.0, 1120.0]))
        context.take(context.y > 1000).to_frame()  # One row: 71.0, "York", 1120.0.
    """

    columns: tuple[Column, ...]
    x: Floats
    y: Floats
    sources: Sources | None = None

    def __len__(self) -> int:
        return len(self.y)

    @property
    def features(self) -> tuple[Column, ...]:
        """The name and type of each feature column, in the order of the columns of `x`."""
        return self.columns[:-1]

    @property
    def label(self) -> Column:
        """The name and type of the label column, whose cells are `y`."""
        return self.columns[-1]

    @property
    def classes(self) -> tuple[Any, ...]:
        """The label's classes, in the order of their indices, or an empty tuple for regression."""
        return self.label.values

    @property
    def has_only_numbers(self) -> bool:
        """Whether every feature is numeric, so that none is a category, a text or a vector."""
        return all(column.is_numeric for column in self.features)

    def with_source_column(self) -> "Context":
        """Return the context with each row's source, if known, moved into a last feature column."""
        if self.sources is None:
            return self
        columns = (*self.features, self.sources.column, self.label)
        return Context(columns, np.column_stack([self.x, self.sources.codes]), self.y)

    def to_frame(self) -> pd.DataFrame:
        """Return the features, any source and the label as a DataFrame of the table's own types."""
        rows = self.with_source_column()
        return decode(rows.columns, rows.cells())

    def followed_by(self, other: "Context") -> "Context":
        """Return this context with the rows of `other` appended.

        The two must share their encoding, and either both have sources or neither does.
        """
        assert (self.sources is None) == (other.sources is None)
        sources = self.sources
        if sources is not None and other.sources is not None:
            sources = sources.followed_by(other.sources.names().tolist())
        x, y = np.vstack([self.x, other.x]), np.append(self.y, other.y)
        return Context(self.columns, x, y, sources)

    def cells(self, rows: Indices | slice = slice(None)) -> Floats:
        """Return the encoded features and then the label of some `rows`, [rows, features + 1]."""
        return np.column_stack([self.x[rows], self.y[rows]])

    def take(self, rows: Indices | Flags | slice) -> "Context":
        """Return a context of only the `rows` that some indices, a mask or a slice select."""
        sources = None if self.sources is None else self.sources.take(rows)
        return Context(self.columns, self.x[rows], self.y[rows], sources)


def encode(columns: Sequence[Column], frame: pd.DataFrame) -> Context:
    """Encode the features of a DataFrame as a context of unlabelled rows, such as queries.

    Args:
        columns: The feature columns, and last the label's.
        frame: The rows, with a column of each feature's name. Any other column is ignored.

    Returns:
        A context whose labels are all NaN. Its columns list any unseen values after the known ones.

    Raises:
        InputError: If the frame lacks a feature, or a value does not fit its column's type.
    """
    frame = frame.rename(columns=str)
    absent = [column.name for column in columns[:-1] if column.name not in frame]
    if absent:
        raise InputError(f"X has no column {absent[0]!r}.")
    encoded = [column.encode(frame[column.name]) for column in columns[:-1]]
    features, cells = zip(*encoded, strict=True)
    return Context((*features, columns[-1]), np.column_stack(cells), np.full(len(frame), np.nan))
