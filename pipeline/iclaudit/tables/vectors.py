"""The parsing of table cells that each hold a whole vector, such as a stored embedding."""

import dataclasses
import numbers
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.support import wording
from iclaudit.support.errors import InputError, shorten

# A CSV file holds a list as [0.1, 0.2], and a NumPy array as [0.1 0.2].
_VECTOR_TEXT = re.compile(r"\s*\[\s*[-+]?\.?\d[-+\d.eE,\s]*\]\s*")
_MAX_SAMPLE_SIZE = 1001


@dataclasses.dataclass(frozen=True)
class Vector:
    """An immutable vector of numbers that can be hashed and compared, unlike a NumPy array.

    Attributes:
        packed: The bytes of the numbers, in float64.
    """

    packed: bytes

    @classmethod
    def of(cls, values: Any) -> "Vector":
        """Create a hashable vector from a list or an array of numeric `values`."""
        # Adding 0.0 turns -0.0 into 0.0, so that equal vectors have equal bytes.
        return cls((np.asarray(values, np.float64) + 0.0).tobytes())

    @property
    def array(self) -> NDArray[np.float64]:
        """The vector's numbers as a read-only NumPy array."""
        return np.frombuffer(self.packed)

    def __str__(self) -> str:
        return wording.value(self.array)


def _looks_like_a_vector(cell: Any) -> bool:
    """Return whether a `cell` seems to be a flat list of numbers, or text such as "[0.1, 0.2]"."""
    if isinstance(cell, str):
        return _VECTOR_TEXT.fullmatch(cell) is not None
    if isinstance(cell, np.ndarray) and cell.ndim != 1:
        return False
    if isinstance(cell, list | tuple | np.ndarray):
        return len(cell) > 0 and isinstance(cell[0], numbers.Real)
    return isinstance(cell, Vector)


def holds_vectors(cells: pd.Series) -> bool:
    """Return whether most of a column's `cells`, judged by a sample, are lists of numbers."""
    if cells.dtype.kind != "O" or isinstance(cells.dtype, pd.CategoricalDtype):
        return False
    stride = 1 + len(cells) // _MAX_SAMPLE_SIZE
    sample = cells.iloc[::stride].dropna()
    return 2 * sum(map(_looks_like_a_vector, sample)) > len(sample)


def _parse_vector(cell: Any) -> Vector | None:
    """Convert a `cell` to a `Vector`, or return None if it is not a list of numbers."""
    if isinstance(cell, Vector):
        return cell
    if not _looks_like_a_vector(cell):
        return None
    if isinstance(cell, str):
        cell = cell.strip().strip("[]").replace(",", " ").split()
    try:
        return Vector.of(cell)
    except (TypeError, ValueError, OverflowError):
        return None


def read_vectors(cells: Iterable[Any], name: str, like: Iterable[Vector] = ()) -> pd.Series:
    """Parse each cell of a column as a `Vector`, or as None if it is missing.

    Args:
        cells: Lists or arrays of numbers, or text that spells them.
        name: The column's name, for the error message.
        like: Vectors that were read before, whose length the new ones must have.

    Raises:
        InputError: If a cell is not a vector, has another length, is all zeros, or is not finite.
    """
    first = next(iter(like), None)
    vectors: list[Vector | None] = []
    for row, cell in enumerate(cells, 1):
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            vectors.append(None)
            continue
        location = f"Column {name!r}, row {row}"
        vector = _parse_vector(cell)
        if vector is None:
            raise InputError(
                f"{location}: the cell {shorten(str(cell))!r} holds no list of numbers. Write each "
                "vector as in [0.1, 0.2]."
            )
        if first is None:
            first = vector
        if len(vector.packed) != len(first.packed):
            raise InputError(
                f"{location}: the vector has {len(vector.array):,} numbers, and the first has "
                f"{len(first.array):,}. All vectors in the column must have the same length."
            )
        if not 0 < np.abs(vector.array).max() < 1e100:
            raise InputError(
                f"{location}: the vector is all zeros, or is not finite, or has an entry beyond "
                "1e100. Correct it, or remove the row."
            )
        vectors.append(vector)
    return pd.Series(vectors, dtype=object)
