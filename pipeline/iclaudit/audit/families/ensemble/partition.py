"""The hash that assigns each row to one part of an ensemble, and orders the rows of a part.

A row's part, and its order relative to any other row, follow from those rows' values alone. So an
edit of one row cannot move or reorder the others, which the ensemble's certificate relies on
(Levine and Feizi, arXiv 2006.14768). The part does not depend on the file format or on the dtypes.

Deployed ensembles depend on every bit of this hash, so it must never change.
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

Hashes = NDArray[np.uint64]
_TEXT_CACHE_SIZE = 2**15
_BOOLEAN_WORDS = {"false": 0.0, "true": 1.0}


class Keys(NamedTuple):
    """Two 64-bit hash keys for each row, by which the rows are partitioned and ordered.

    Attributes:
        rough: [rows]. It ignores the digits that float32 or a file might lose, and the white space
            around a text. It decides a row's part.
        exact: [rows]. It ignores nothing, and breaks ties in the order within a part.
    """

    rough: Hashes
    exact: Hashes

    def take(self, rows: Indices) -> "Keys":
        """Return the keys of the selected `rows`."""
        return Keys(self.rough[rows], self.exact[rows])

    def partition_indices(self, parts: int) -> Indices:
        """Return the index of each row's part, if there are this many `parts`."""
        return (self.rough % np.uint64(parts)).astype(np.intp)

    def order(self, labels: Floats) -> Indices:
        """Return the permutation that sorts the rows by rough key, `labels` and then exact key."""
        return np.lexsort((self.exact, labels, self.rough))

    def split(self, labels: Floats, parts: int, sources: Any) -> list[Indices]:
        """Return the indices of each part's rows, in an order that ignores the table's own.

        Args:
            labels: [rows]. They order rows that have the same features.
            parts: The number of parts.
            sources: The name of each row's source, whose hash then decides the row's part, or None.
        """
        order = self.order(labels)
        deciding_keys = self if sources is None else source_keys(sources)
        partition_indices = deciding_keys.partition_indices(parts)[order]
        ends = np.cumsum(np.bincount(partition_indices, minlength=parts))
        return np.split(order[np.argsort(partition_indices, kind="stable")], ends[:-1])


def _bits(numbers: Floats) -> Hashes:
    """Return the bit patterns of float64 `numbers`, with -0.0 as 0.0 and every NaN alike."""
    return np.where(np.isnan(numbers), np.nan, numbers + 0.0).view(np.uint64)


def number_keys(numbers: Floats) -> Keys:
    """Return the hash keys of some `numbers`: their bits at float32's precision, and in full."""
    fraction, exponent = np.frexp(numbers)
    with np.errstate(over="ignore"):
        rough = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
    # Whole numbers are not rounded. Timestamps and the like differ only in their last digits,
    # and every file format keeps those.
    whole = (numbers == np.floor(numbers)) & (np.abs(numbers) < 1e15)
    return Keys(_bits(np.where(whole, numbers, rough)), _bits(numbers))


def _as_number(value: Any) -> float | None:
    """Return a `value` as a float, or None if it is no number. "true" is 1, and "false" 0."""
    if isinstance(value, str):
        value = _BOOLEAN_WORDS.get(value.strip().lower(), value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _hash_text(text: str) -> int:
    return _hash(text.encode(errors="surrogatepass"))


@functools.lru_cache(maxsize=_TEXT_CACHE_SIZE)
def _text_keys(text: str) -> tuple[int, int]:
    """Return the rough and the exact hash key of a `text`.

    They are cached, since an audit hashes a part's texts again at each refit.
    """
    number = _as_number(text)
    if number is None:
        return _hash_text(text.strip()), _hash_text(text)
    return int(number_keys(np.array([number])).rough[0]), _hash_text(text)


def value_keys(values: Sequence[Any]) -> Keys:
    """Return the hash keys of `values` of any type, followed by the key of a missing value.

    A text that spells a number gets that number's rough key, and so falls in the same part.
    """
    numbers = [None if isinstance(value, str) else _as_number(value) for value in values]
    keys = number_keys(np.array([*numbers, None], np.float64))
    for index, (value, number) in enumerate(zip(values, numbers, strict=True)):
        if isinstance(value, str):
            keys.rough[index], keys.exact[index] = _text_keys(str(value))
        elif isinstance(value, Vector):
            keys.rough[index] = _hash(value.array.astype("<f4").tobytes())
            keys.exact[index] = _hash(value.array.astype("<f8").tobytes())
        elif number is None:
            keys.rough[index] = _hash_text(str(value).strip())
            keys.exact[index] = _hash_text(str(value))
    return keys


def column_keys(column: Any) -> Keys:
    """Return the hash keys of the cells of one `column`, a Series or an array of any dtype."""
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
        # scikit-learn's estimator checks require the words "argument must be .* string.* number".
        raise TypeError(
            f"Each cell of the argument must be a string or a number: {error}"
        ) from None
    # A missing cell has the code -1, which selects the last key.
    return value_keys(values).take(codes)


def _mix(words: Hashes) -> Hashes:
    """Scramble 64-bit `words` by SplitMix64's step, so that each input bit affects all outputs."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def row_keys(columns: Iterable[Keys], rows: int) -> Keys:
    """Combine the hash keys of a table's `columns`, in order, into keys for that many `rows`."""
    state = np.zeros((2, rows), np.uint64)
    for column in columns:
        state = _mix(state ^ np.array(column))
    return Keys(*state)


def table_keys(x: Any) -> Keys:
    """Return the hash keys of the rows of `x`: a DataFrame, an array, or a single column."""
    if isinstance(x, pd.DataFrame):
        return row_keys((column_keys(column) for _, column in x.items()), len(x))
    return row_keys(map(column_keys, np.atleast_2d(np.asarray(x).T)), len(x))


def source_keys(names: Any) -> Keys:
    """Return the hash keys of sources' `names`. As in any column, 7, "7" and 7.0 share a part."""
    return table_keys(np.asarray(names, object))
