"""How near each row of a store is to a query. It depends on those two alone."""

import copy
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.families.retrieval.embedder import Embedder, lengths
from iclaudit.audit.families.retrieval.embedder_loading import embedder_of, stored_vectors
from iclaudit.audit.families.retrieval.vectors import Vectors, check_widths
from iclaudit.audit.settings import AuditSettings
from iclaudit.tables.context import Column, Context, Floats, Indices

# Sums in another order must not decide which of two equally similar rows is nearer.
_DECIMALS = 10
# In float32, or on another machine, rows that are this close may change places.
NEAR_TIE = 1e-6
_MOST_REMEMBERED = 20_000_000
_NUMBERS_WIDENED_AT_ONCE = 2**23
_SPARSE_WIDTH = 256  # Dense vectors of this width cost about as much as sparse ones.


def embedded_places(columns: Sequence[Column]) -> list[int]:
    """Returns the places of the columns that are compared: the vectors, or else all the text."""
    types = [column.type for column in columns[:-1]]
    wanted = "vector" if "vector" in types else "text"
    return [place for place, each in enumerate(types) if each == wanted]


def embedded_cells(columns: Sequence[Column], x: Floats) -> list[Any]:
    """Returns what is embedded of each row: its vector, or its cells of text joined by spaces."""
    places = embedded_places(columns)
    spelled = ([columns[at].spell(row[at]) for at in places] for row in x)
    if columns[places[0]].type == "vector":
        return [row[0] for row in spelled]
    return [" ".join("" if cell is None else str(cell) for cell in row) for row in spelled]


@dataclasses.dataclass
class Noise:
    """What embedding some texts again has shown. `tie` is the gap that noise could close."""

    tie: float = NEAR_TIE
    texts_checked: int = 0
    depends_on_batch: bool = False


def _stand_in(embedder: Embedder) -> Embedder:
    """Returns random vectors of the embedding's width, so that a dry run embeds no store."""
    widths: list[int] = []

    def embed(texts: list[str]) -> Any:
        if not widths:
            sample = embedder.embed(["A made-up text."] if embedder.is_remote else texts[:1])
            widths.append(sample.shape[1] if isinstance(sample, np.ndarray) else _SPARSE_WIDTH)
        seeds = (zlib.crc32(text.encode(errors="replace")) for text in texts)
        return [np.random.default_rng(seed).random(widths[0], np.float32) - 0.5 for seed in seeds]

    return Embedder(embedder.name, embed, is_exact=True)


class Cosine:
    """Compares rows by their embeddings: by the cosine, unless the model names another measure.

    Args:
        settings: They name the embedding and its cache.
        columns: The store's columns.
    """

    def __init__(self, settings: AuditSettings, columns: Sequence[Column]) -> None:
        first = columns[embedded_places(columns)[0]]
        is_stored = first.type == "vector"
        self.embedder = stored_vectors(first.name) if is_stored else embedder_of(settings)
        self.noise = Noise()
        is_spared = settings.dry_run and not self.embedder.is_exact
        self.in_use = _stand_in(self.embedder) if is_spared else self.embedder
        self.rows = self.queries = Vectors(self.in_use, settings, of_queries=False)
        if self.in_use.queries:
            self.queries = Vectors(self.in_use, settings, of_queries=True)
        # The latest queries' products with the largest block, which is nearly all of the work.
        self._largest: Any = None
        self._products: dict[Any, Floats] = {}

    def for_one_call(self) -> "Cosine":
        """Returns a copy that shares the rows' vectors, and has its own for queries."""
        own = copy.copy(self)
        own.queries = Vectors(self.in_use, None, of_queries=True)
        own._largest, own._products = None, {}
        return own

    @property
    def highest(self) -> float:
        """The highest similarity that any row can have."""
        return {"cosine": 1.0, "euclidean": 0.0, "dot": np.inf}[self.embedder.measure]

    @property
    def tie(self) -> float:
        """The gap in similarity below which two rows may change places."""
        return self.noise.tie

    def _places(self, rows: Context) -> Indices:
        first, *others = embedded_places(rows.columns)
        column = rows.columns[first]
        is_plain = column.type == "vector" or column.dtype == "str"
        if others or not is_plain or np.isnan(rows.x[:, first]).any():
            return self.rows.places(embedded_cells(rows.columns, rows.x))
        return self.rows.places_of_codes(column.values, rows.x[:, first].astype(np.intp))

    def _with_block(self, block: Any, texts: list[Any], vectors: Any) -> list[Floats]:
        """Returns each query's products with the whole `block`, and remembers them."""
        if block is not self._largest or len(self._products) * block.shape[0] > _MOST_REMEMBERED:
            self._largest, self._products = block, {}
        if any(text not in self._products for text in texts):
            self._products |= zip(texts, _products(vectors, block), strict=True)
        return [self._products[text] for text in texts]

    def scores(self, rows: Context, queries: Floats) -> Floats:
        """Returns the similarities, as [queries, rows]. The `queries` are coded as the rows are."""
        texts = embedded_cells(rows.columns, queries)
        with self.rows.lock:
            places = self._places(rows)
        vectors = self.queries.of(texts)
        with self.rows.lock:
            blocks = list(self.rows.by_block(places))
            largest = max(self.rows.blocks, key=lambda block: block.shape[0])
            sizes = self.rows.lengths[places]
        check_widths([largest, vectors])
        products = np.empty((len(queries), len(rows)))
        for block, own, inside in blocks:
            is_known = block is self._largest and all(text in self._products for text in texts)
            if is_known or (block is largest and 2 * len(own) > block.shape[0]):
                # Row by row, since stacking them first would copy every product once more.
                into, out_of = _as_slice(own), _as_slice(inside)
                for at, known in enumerate(self._with_block(block, texts, vectors)):
                    products[at, into] = known[out_of]
            else:
                products[:, _as_slice(own)] = _products(vectors, block, inside)
        return self._similarities(products, lengths(vectors), sizes)

    def between(self, queries: Any, rows: Any) -> Floats:
        """Returns the similarities of these two sets of vectors, as [queries, rows]."""
        return self._similarities(_products(queries, rows), lengths(queries), lengths(rows))

    def _similarities(self, products: Floats, of_queries: Floats, of_rows: Floats) -> Floats:
        """Turns dot products and the vectors' lengths into similarities whose size is about 1."""
        of_queries = of_queries[:, None]
        if self.embedder.measure == "cosine":
            products /= of_rows
            products /= of_queries
        elif self.embedder.measure == "dot":
            products /= of_queries * self.rows.lengths[0]
        else:
            products = (2 * products - of_rows**2 - of_queries**2) / self.rows.lengths[0] ** 2
        return products.round(_DECIMALS, out=products)

    def as_fixed_embedding(self) -> Embedder:
        """Returns an embedding that answers with these very vectors, so none is paid for twice."""
        return Embedder(
            self.embedder.name,
            self.rows.of,
            self.queries.of,
            measure=self.embedder.measure,
            is_exact=True,
        )

    def finish(self) -> None:
        """Deletes the vectors that were kept only to resume this audit."""
        for disk in filter(None, (self.rows.disk, self.queries.disk)):
            if disk.is_temporary:
                disk.clear()


def _as_slice(positions: Indices) -> slice | Indices:
    """Returns consecutive positions as a slice, which is far quicker, and others as they are."""
    first, last = positions[0], positions[-1]
    is_run = last - first + 1 == len(positions) and (positions[1:] > positions[:-1]).all()
    return slice(first, last + 1) if is_run else positions


def _columns(matrix: Any, used: Indices) -> Any:
    """Returns these sorted columns of a sparse matrix. SciPy's indexing visits all 2^20 of them."""
    if 64 * matrix.nnz > matrix.shape[1]:
        return matrix[:, used]
    places = np.minimum(np.searchsorted(used, matrix.indices), len(used) - 1)
    values = np.where(used[places] == matrix.indices, matrix.data, 0.0)
    return type(matrix)((values, places, matrix.indptr), (matrix.shape[0], len(used)))


def _products(queries: Any, rows: Any, chosen: Indices | None = None) -> Floats:
    """Returns the queries' dot products with the `chosen` rows, or with all, in float64."""
    if not isinstance(rows, np.ndarray):
        # Only the queries' own features matter, and they are few.
        used = np.unique(queries.indices)
        rows = rows if chosen is None else rows[chosen]
        return np.asarray((_columns(rows, used) @ _columns(queries, used).toarray().T).T)
    if chosen is None and rows.dtype == np.float64:
        return np.asarray(queries @ rows.T)
    size = max(_NUMBERS_WIDENED_AT_ONCE // rows.shape[1], 1)
    starts = range(0, len(rows if chosen is None else chosen), size)
    parts = (slice(at, at + size) if chosen is None else chosen[at : at + size] for at in starts)
    return np.hstack([queries @ rows[part].astype(np.float64, copy=False).T for part in parts])


class Distance:
    """Compares rows by Euclidean distance. Numbers are divided by `scale`; a category adds 1."""

    highest = 0.0
    tie = NEAR_TIE

    def __init__(self, scale: Mapping[str, float]) -> None:
        self.scale = scale

    @classmethod
    def standardised_by(cls, rows: Context) -> "Distance":
        """Takes each column's standard deviation in these `rows` as its unit."""
        spread = standard_deviation(rows.x) if len(rows) else np.ones(len(rows.features))
        named = zip(rows.features, spread.tolist(), strict=True)
        return cls({column.name: each or 1.0 for column, each in named if column.is_numeric})

    def scores(self, rows: Context, queries: Floats) -> Floats:
        """Returns the negative distances, as [queries, rows]."""
        squares = np.zeros((len(queries), len(rows)))
        gaps = np.empty_like(squares)
        by_column = np.ascontiguousarray(rows.x.T)
        for column, cells, asked in zip(rows.features, by_column, queries.T, strict=True):
            if column.is_numeric:
                np.subtract(asked[:, None], cells, out=gaps)
                gaps /= self.scale[column.name]
                squares += np.square(gaps, out=gaps)
            elif column.type == "category":
                squares += asked[:, None] != cells
        return np.asarray(-np.sqrt(squares).round(_DECIMALS))
