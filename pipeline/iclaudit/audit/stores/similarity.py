"""How near each row of a store is to a query. It depends on those two alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.design import deviation
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.stores.embedders import embedder_of, lengths
from iclaudit.audit.stores.vectors import Vectors
from iclaudit.tables.context import Column, Context, Floats, Indices

# Sums in another order must not decide which of two equally similar rows is nearer.
_DECIMALS = 10
# In float32, or on another machine, rows that are this close may change places.
NEAR_TIE = 1e-6
_MOST_REMEMBERED = 20_000_000


def text_places(columns: Sequence[Column]) -> list[int]:
    return [place for place, column in enumerate(columns[:-1]) if column.type == "text"]


def _texts(columns: Sequence[Column], x: Floats) -> list[str]:
    """Each row's cells of text, joined by spaces."""
    places = text_places(columns)
    spelled = ([columns[at].spell(row[at]) for at in places] for row in x)
    return [" ".join("" if cell is None else str(cell) for cell in row) for row in spelled]


class Cosine:
    highest = 1.0  # That of a query to its own copy.

    def __init__(self, settings: AuditSettings) -> None:
        self.embedder = embedder_of(settings)
        self._rows = self._queries = Vectors(self.embedder, settings.cache_folder, of_queries=False)
        if self.embedder.queries:
            self._queries = Vectors(self.embedder, settings.cache_folder, of_queries=True)
        self._values: tuple[Any, ...] = ()
        self._place_of_value: Indices = np.empty(0, np.intp)
        # The latest queries' products with the largest block, which is nearly all of the work.
        self._largest: Any = None
        self._products: dict[str, Floats] = {}

    def _places(self, rows: Context) -> Indices:
        first, *others = text_places(rows.columns)
        if others or np.isnan(rows.x[:, first]).any():
            return self._rows.places(_texts(rows.columns, rows.x))
        values, codes = rows.columns[first].values, rows.x[:, first].astype(np.intp)
        if values is not self._values:
            shared = min(len(values), len(self._values))
            shared = shared if values[:shared] == self._values[:shared] else 0
            unknown = np.full(len(values) - shared, -1)
            self._place_of_value = np.append(self._place_of_value[:shared], unknown)
            self._values = values
        if len(new := codes[self._place_of_value[codes] < 0]):
            self._place_of_value[new] = self._rows.places([str(values[code]) for code in new])
        return self._place_of_value[codes]

    def _with_largest(self, texts: list[str], vectors: Any) -> Floats:
        block = self._rows.blocks[0]
        if block is not self._largest or len(self._products) * block.shape[0] > _MOST_REMEMBERED:
            self._largest, self._products = block, {}
        if any(text not in self._products for text in texts):
            self._products |= zip(texts, _products(vectors, block), strict=True)
        return np.array([self._products[text] for text in texts])

    def scores(self, rows: Context, queries: Floats) -> Floats:
        """[queries, rows]. The `queries` are coded as the `rows` are."""
        places = self._places(rows)
        texts = _texts(rows.columns, queries)
        vectors = self._queries.of(texts)
        parts = []
        for block, own, inside in self._rows.by_block(places):
            is_largest = block is self._rows.blocks[0]
            is_known = block is self._largest and all(text in self._products for text in texts)
            if is_known or (is_largest and 2 * len(own) > block.shape[0]):
                parts.append((own, self._with_largest(texts, vectors).take(inside, axis=1)))
            else:
                parts.append((own, _products(vectors, block[inside])))
        products = np.empty((len(queries), len(rows)))
        for own, part in parts:  # A slice is far quicker, and the rows mostly lie together.
            is_run = own[-1] - own[0] + 1 == len(own)
            products[:, slice(own[0], own[-1] + 1) if is_run else own] = part
        products /= self._rows.lengths[places]
        products /= lengths(vectors)[:, None]
        return products.round(_DECIMALS)


def _products(queries: Any, rows: Any) -> Floats:
    if isinstance(rows, np.ndarray):
        return np.asarray(queries @ rows.T)
    # Only the queries' own features matter, and they are few.
    used = np.unique(queries.indices)
    return np.asarray((rows[:, used] @ queries[:, used].toarray().T).T)


class Distance:
    """Between rows whose numbers are divided by `scale`. Another category is 1 away."""

    highest = 0.0

    def __init__(self, scale: Mapping[str, float]) -> None:
        self.scale = scale

    @classmethod
    def standardised_by(cls, rows: Context) -> "Distance":
        spread = deviation(rows.x) if len(rows) else np.ones(len(rows.features))
        named = zip(rows.features, spread.tolist(), strict=True)
        return cls({column.name: each or 1.0 for column, each in named if column.is_numeric})

    def scores(self, rows: Context, queries: Floats) -> Floats:
        squares = np.zeros((len(queries), len(rows)))
        for column, cells, asked in zip(rows.features, rows.x.T, queries.T, strict=True):
            if column.is_numeric:
                squares += ((asked[:, None] - cells) / self.scale[column.name]) ** 2
            elif column.type == "category":
                squares += asked[:, None] != cells
        return np.asarray(-np.sqrt(squares).round(_DECIMALS))
