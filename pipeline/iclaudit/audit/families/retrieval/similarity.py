"""Measures of similarity between a store's rows and a query, by embeddings or Euclidean distance.

A row's score depends only on that row and the query, so editing one row moves no other.
"""

import copy
import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.families.retrieval.embedder import Embedder, row_norms
from iclaudit.audit.families.retrieval.embedder_loading import embedder_of, stored_vectors
from iclaudit.audit.families.retrieval.vectors import Vectors, check_widths
from iclaudit.audit.settings import AuditSettings
from iclaudit.tables.context import Column, Context, Floats, Indices

# Scores are rounded, so that the order of a sum does not decide between equally similar rows.
_DECIMALS = 10
# In float32, or on another machine, rows whose scores are this close may change places.
NEAR_TIE = 1e-6
_MAX_CACHED_PRODUCTS = 20_000_000
_NUMBERS_CAST_AT_ONCE = 2**23  # Vectors in float32 are cast to float64 in chunks of this size.
_SPARSE_WIDTH = 256  # Dense vectors of this width cost about as much as sparse ones.


def embedded_columns(columns: Sequence[Column]) -> list[int]:
    """Return the indices of the `columns` that are embedded: the vectors, or else all the text.

    The last column is the label, which is never embedded.
    """
    types = [column.type for column in columns[:-1]]
    wanted = "vector" if "vector" in types else "text"
    return [index for index, each in enumerate(types) if each == wanted]


def embedded_cells(columns: Sequence[Column], x: Floats) -> list[Any]:
    """Return each row's input to the embedding: its vector, or its text cells joined by spaces.

    Args:
        columns: The store's columns, which end with the label.
        x: [rows, features], encoded by those columns.
    """
    indices = embedded_columns(columns)
    decoded = ([columns[index].spell(row[index]) for index in indices] for row in x)
    if columns[indices[0]].type == "vector":
        return [row[0] for row in decoded]
    return [" ".join("" if cell is None else str(cell) for cell in row) for row in decoded]


@dataclasses.dataclass
class EmbeddingNoise:
    """The noise of an embedding model, as measured by embedding some texts a second time.

    Attributes:
        tie_width: The largest gap between two similarities that the noise could close.
        texts_checked: How many texts have been embedded again so far.
        depends_on_batch: Whether a text's vector changes with its batch by more than rounding.
    """

    tie_width: float = NEAR_TIE
    texts_checked: int = 0
    depends_on_batch: bool = False


def _dry_run_embedder(embedder: Embedder) -> Embedder:
    """Return a fake embedder that gives random vectors, so that a dry run embeds no store.

    The real `embedder` is called on one text, to learn the vectors' width.
    """
    width: int | None = None

    def embed(texts: list[str]) -> Any:
        nonlocal width
        if width is None:
            sample = embedder.embed(["A made-up text."] if embedder.is_remote else texts[:1])
            width = sample.shape[1] if isinstance(sample, np.ndarray) else _SPARSE_WIDTH
        seeds = (zlib.crc32(text.encode(errors="replace")) for text in texts)
        return [np.random.default_rng(seed).random(width, np.float32) - 0.5 for seed in seeds]

    return Embedder(embedder.name, embed, is_exact=True)


class EmbeddingSimilarity:
    """The similarity of rows and queries by their embeddings, which it computes once and caches.

    It is the cosine, unless the embedding model asks for the dot product or Euclidean distance.

    Args:
        settings: The settings that name the embedding and its cache.
        columns: The store's columns.

    Attributes:
        embedder: The embedding model that the user named.
        active_embedder: The model that is really called, which in a dry run is a cheap fake.
        noise: The embedding's noise, as measured so far.
        rows: The vectors of the rows' texts.
        queries: The vectors of the queries' texts. It is `rows` if both are embedded alike.
    """

    def __init__(self, settings: AuditSettings, columns: Sequence[Column]) -> None:
        first = columns[embedded_columns(columns)[0]]
        is_stored = first.type == "vector"
        self.embedder = stored_vectors(first.name) if is_stored else embedder_of(settings)
        self.noise = EmbeddingNoise()
        is_faked = settings.dry_run and not self.embedder.is_exact
        self.active_embedder = _dry_run_embedder(self.embedder) if is_faked else self.embedder
        self.rows = self.queries = Vectors(self.active_embedder, settings, of_queries=False)
        if self.active_embedder.embed_queries:
            self.queries = Vectors(self.active_embedder, settings, of_queries=True)
        # Recent queries' dot products with the largest block of rows are nearly all of the work,
        # and an edit does not change them, so they are cached by the query's text.
        self._cached_block: Any = None
        self._cached_products: dict[Any, Floats] = {}

    def for_one_call(self) -> "EmbeddingSimilarity":
        """Return a copy that shares the rows' vectors, and keeps the queries' vectors to itself."""
        clone = copy.copy(self)
        clone.queries = Vectors(self.active_embedder, None, of_queries=True)
        clone._cached_block, clone._cached_products = None, {}
        return clone

    @property
    def highest(self) -> float:
        """The highest similarity that any row can have."""
        return {"cosine": 1.0, "euclidean": 0.0, "dot": np.inf}[self.embedder.measure]

    @property
    def tie_width(self) -> float:
        """The gap in similarity within which the embedding's noise may swap two rows."""
        return self.noise.tie_width

    def _vector_indices(self, rows: Context) -> Indices:
        """Return the index of each row's vector in the table of vectors, and embed any new row."""
        first, *others = embedded_columns(rows.columns)
        column = rows.columns[first]
        needs_no_conversion = column.type == "vector" or column.dtype == "str"
        if others or not needs_no_conversion or np.isnan(rows.x[:, first]).any():
            return self.rows.indices(embedded_cells(rows.columns, rows.x))
        return self.rows.indices_of_codes(column.values, rows.x[:, first].astype(np.intp))

    def _products_with_block(self, block: Any, texts: list[Any], vectors: Any) -> list[Floats]:
        """Return each query's dot products with a whole block of row vectors, and cache them.

        Args:
            block: [rows, width].
            texts: The queries' texts, which are the cache keys.
            vectors: [queries, width]. The queries' vectors.
        """
        is_full = len(self._cached_products) * block.shape[0] > _MAX_CACHED_PRODUCTS
        if block is not self._cached_block or is_full:
            self._cached_block, self._cached_products = block, {}
        if any(text not in self._cached_products for text in texts):
            self._cached_products |= zip(texts, _dot_products(vectors, block), strict=True)
        return [self._cached_products[text] for text in texts]

    def scores(self, rows: Context, queries: Floats) -> Floats:
        """Return the similarity of each query to each row, as [queries, rows].

        Args:
            rows: The rows to score. Any that are new are embedded.
            queries: [queries, features], encoded as the rows are.
        """
        texts = embedded_cells(rows.columns, queries)
        with self.rows.lock:
            indices = self._vector_indices(rows)
        vectors = self.queries.of(texts)
        with self.rows.lock:
            blocks = list(self.rows.by_block(indices))
            largest = max(self.rows.blocks, key=lambda block: block.shape[0])
            norms = self.rows.norms[indices]
        check_widths([largest, vectors])
        products = np.empty((len(queries), len(rows)))
        for block, in_result, in_block in blocks:
            is_cached = block is self._cached_block and all(
                text in self._cached_products for text in texts
            )
            is_worth_caching = block is largest and 2 * len(in_result) > block.shape[0]
            if is_cached or is_worth_caching:
                # They are copied query by query, since stacking them would copy each once more.
                target, source = _as_slice(in_result), _as_slice(in_block)
                for query, cached in enumerate(self._products_with_block(block, texts, vectors)):
                    products[query, target] = cached[source]
            else:
                products[:, _as_slice(in_result)] = _dot_products(vectors, block, in_block)
        return self._similarities(products, row_norms(vectors), norms)

    def between(self, queries: Any, rows: Any) -> Floats:
        """Return the similarities of the vectors `queries` and `rows`, as [queries, rows]."""
        return self._similarities(_dot_products(queries, rows), row_norms(queries), row_norms(rows))

    def _similarities(self, products: Floats, query_norms: Floats, norms: Floats) -> Floats:
        """Convert dot products to similarities of the embedding's measure, with a size of about 1.

        For the dot product and the negative squared distance, the first embedded row's norm sets
        the unit. That keeps each query's ranking, and lets one tie width serve every measure.

        Args:
            products: [queries, rows], which may be overwritten.
            query_norms: [queries].
            norms: [rows]. The norms of the rows' vectors.
        """
        query_norms = query_norms[:, None]
        if self.embedder.measure == "cosine":
            products /= norms
            products /= query_norms
        elif self.embedder.measure == "dot":
            products /= query_norms * self.rows.norms[0]
        else:
            products = (2 * products - norms**2 - query_norms**2) / self.rows.norms[0] ** 2
        return products.round(_DECIMALS, out=products)

    def as_fixed_embedding(self) -> Embedder:
        """Return an embedder that looks up this object's vectors, so no text is paid for twice."""
        return Embedder(
            self.embedder.name,
            self.rows.of,
            self.queries.of,
            measure=self.embedder.measure,
            is_exact=True,
        )

    def finish(self) -> None:
        """Delete the vectors that were kept on disk only to resume this audit."""
        for disk in (self.rows.disk, self.queries.disk):
            if disk and disk.is_temporary:
                disk.clear()


def _as_slice(indices: Indices) -> slice | Indices:
    """Return consecutive `indices` as a slice, which is far quicker, and others as they are."""
    first, last = indices[0], indices[-1]
    is_consecutive = last - first + 1 == len(indices) and (indices[1:] > indices[:-1]).all()
    return slice(first, last + 1) if is_consecutive else indices


def _sparse_columns(matrix: Any, columns: Indices) -> Any:
    """Return `matrix[:, columns]` for a CSR matrix and sorted indices, quickly if it is very wide.

    SciPy's indexing visits every column, and hashed words have 2^20 of them. So a matrix with few
    entries has them renumbered directly, and those of other columns are set to 0.
    """
    if 64 * matrix.nnz > matrix.shape[1]:
        return matrix[:, columns]
    renumbered = np.minimum(np.searchsorted(columns, matrix.indices), len(columns) - 1)
    values = np.where(columns[renumbered] == matrix.indices, matrix.data, 0.0)
    return type(matrix)((values, renumbered, matrix.indptr), (matrix.shape[0], len(columns)))


def _dot_products(queries: Any, rows: Any, chosen: Indices | None = None) -> Floats:
    """Return the dot products of query vectors with row vectors, as [queries, rows] in float64.

    Args:
        queries: [queries, width], dense or sparse.
        rows: [rows, width], of the same sort. Dense ones may be in float32.
        chosen: The indices of the rows to use, or None for all.
    """
    if not isinstance(rows, np.ndarray):
        # Only the dimensions that the queries use matter, and they are few.
        used = np.unique(queries.indices)
        rows = rows if chosen is None else rows[chosen]
        products = _sparse_columns(rows, used) @ _sparse_columns(queries, used).toarray().T
        return np.asarray(products.T)
    if chosen is None and rows.dtype == np.float64:
        return np.asarray(queries @ rows.T)
    chunk_size = max(_NUMBERS_CAST_AT_ONCE // rows.shape[1], 1)
    count = len(rows) if chosen is None else len(chosen)
    chunks = []
    for start in range(0, count, chunk_size):
        span = slice(start, start + chunk_size)
        selection = span if chosen is None else chosen[span]
        chunks.append(queries @ rows[selection].astype(np.float64, copy=False).T)
    return np.hstack(chunks)


class Distance:
    """The similarity of rows and queries in a table of numbers: their negative Euclidean distance.

    Each categorical column in which the two differ adds 1 to the squared distance.

    Args:
        scale: The unit by which each numeric column is divided, by the column's name.

    Attributes:
        highest: The highest similarity that any row can have.
        tie_width: The gap in similarity within which rounding may swap two rows.
    """

    highest = 0.0
    tie_width = NEAR_TIE

    def __init__(self, scale: Mapping[str, float]) -> None:
        self.scale = scale

    @classmethod
    def standardised_by(cls, rows: Context) -> "Distance":
        """Return the distance whose units are the columns' standard deviations in the `rows`.

        A constant column has the unit 1.
        """
        spreads = standard_deviation(rows.x) if len(rows) else np.ones(len(rows.features))
        named = zip(rows.features, spreads.tolist(), strict=True)
        return cls({column.name: spread or 1.0 for column, spread in named if column.is_numeric})

    def scores(self, rows: Context, queries: Floats) -> Floats:
        """Return the negative distances between the `queries` and `rows`, as [queries, rows]."""
        squares = np.zeros((len(queries), len(rows)))
        gaps = np.empty_like(squares)
        by_column = np.ascontiguousarray(rows.x.T)
        for column, cells, query_cells in zip(rows.features, by_column, queries.T, strict=True):
            if column.is_numeric:
                np.subtract(query_cells[:, None], cells, out=gaps)
                gaps /= self.scale[column.name]
                squares += np.square(gaps, out=gaps)
            elif column.type == "category":
                squares += query_cells[:, None] != cells
        return np.asarray(-np.sqrt(squares).round(_DECIMALS))
