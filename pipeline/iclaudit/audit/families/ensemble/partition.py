"""Which part a row belongs to, and its place there. Both follow from that row's values alone.

Deployed votes depend on every bit of this hash, so it must never change.
"""

import functools
import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.tables.context import Floats, Indices
from iclaudit.tables.vectors import Vector, read_vectors

Words = NDArray[np.uint64]
_TEXTS_REMEMBERED = 2**15
_TRUTH = {"false": 0.0, "true": 1.0}


class Keys(NamedTuple):
    """`rough` ignores what a float32 or a file's last digit would lose. `exact` does not."""

    rough: Words
    exact: Words

    def take(self, rows: Indices) -> "Keys":
        return Keys(self.rough[rows], self.exact[rows])

    def partition_indices(self, parts: int) -> Indices:
        return (self.rough % np.uint64(parts)).astype(np.intp)

    def order(self, labels: Floats) -> Indices:
        return np.lexsort((self.exact, labels, self.rough))

    def split(self, labels: Floats, parts: int, sources: Any) -> list[Indices]:
        """Each part's rows, in the order in which its model gets them. `sources` decide parts."""
        order = self.order(labels)
        partition_indices = (self if sources is None else source_keys(sources)).partition_indices(
            parts
        )[order]
        ends = np.cumsum(np.bincount(partition_indices, minlength=parts))
        return np.split(order[np.argsort(partition_indices, kind="stable")], ends[:-1])


def _bits(numbers: Floats) -> Words:
    """With one zero and one missing value."""
    return np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.uint64)


def number_keys(numbers: Floats) -> Keys:
    fraction, exponent = np.frexp(numbers)
    with np.errstate(over="ignore"):
        rough = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
    # Timestamps and the like differ only in their last digits, and every format keeps those.
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 1e15)
    return Keys(_bits(np.where(whole, numbers, rough)), _bits(numbers))


def _number_in(value: Any) -> float | None:
    try:
        return float(_TRUTH.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _word(text: str) -> int:
    return _hash(text.encode(errors="surrogatepass"))


@functools.lru_cache(maxsize=_TEXTS_REMEMBERED)
def _text_keys(text: str) -> tuple[int, int]:
    """The rough and the exact key. An audit asks for those of a part's texts at each refit."""
    if (number := _number_in(text)) is None:
        return _word(text.strip()), _word(text)
    return int(number_keys(np.array([number])).rough[0]), _word(text)


def value_keys(values: Sequence[Any]) -> Keys:
    """Keys for these values, and last for a missing one. Text that spells a number is that."""
    numbers = [None if isinstance(value, str) else _number_in(value) for value in values]
    keys = number_keys(np.array([*numbers, None], np.float64))
    for place, (value, number) in enumerate(zip(values, numbers, strict=True)):
        if isinstance(value, str):
            keys.rough[place], keys.exact[place] = _text_keys(str(value))
        elif isinstance(value, Vector):
            keys.rough[place] = _hash(value.array.astype("<f4").tobytes())
            keys.exact[place] = _hash(value.array.astype("<f8").tobytes())
        elif number is None:
            keys.rough[place], keys.exact[place] = _word(str(value).strip()), _word(str(value))
    return keys


def column_keys(column: Any) -> Keys:
    """For a Series or an array of any dtype."""
    if column.dtype.kind in "biuf":
        if isinstance(column, np.ndarray):
            return number_keys(column.astype(np.float64))
        return number_keys(pd.Series(column).to_numpy(np.float64, na_value=np.nan))
    cells = np.asarray(column, object)
    if len(cells) and isinstance(cells[0], np.ndarray):
        cells = read_vectors(cells, "X").to_numpy()
    try:
        codes, values = pd.factorize(cells)
    except TypeError as error:
        raise TypeError(
            f"Each cell of the argument must be a string or a number: {error}"
        ) from None
    return value_keys(values).take(codes)


def _mix(words: Words) -> Words:
    """SplitMix64's step, which lets every bit that goes in change every bit that comes out."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def row_keys(columns: Iterable[Keys], rows: int) -> Keys:
    state = np.zeros((2, rows), np.uint64)
    for column in columns:
        state = _mix(state ^ np.array(column))
    return Keys(*state)


def table_keys(x: Any) -> Keys:
    """For a DataFrame, an array, or a single column."""
    if isinstance(x, pd.DataFrame):
        return row_keys((column_keys(column) for _, column in x.items()), len(x))
    return row_keys(map(column_keys, np.atleast_2d(np.asarray(x).T)), len(x))


def source_keys(names: Any) -> Keys:
    """Sources 7, "7" and 7.0 are one, as in any other column."""
    return table_keys(np.asarray(names, object))
