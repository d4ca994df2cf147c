"""The caches of embedding vectors, in memory and on disk, by which each text is embedded once."""

import hashlib
import itertools
import json
import math
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.families.common.disk_cache import CacheFile
from iclaudit.audit.families.retrieval.embedder import Embedder, row_norms
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Floats, Indices

MAX_NUMBERS = 2**30  # It bounds rows times the embedding's width: a million rows of 1,024.
# A cached vector is still the model's if it differs from a fresh one by at most this share.
STALE_TOLERANCE = 1e-4
# A block of more numbers is held in float32 if that loses nothing, and is never copied to merge it.
_LARGE_BLOCK = 2**26
_TEXTS_AT_ONCE = 4096
_TEXTS_RECHECKED = 16
# The cache holds no text of the user's, so these texts show whether the model has changed.
_PROBES = ["The parcel came on Tuesday.", "what is 12 + 30?", "Grüße aus Köln, 你好"]


def _cache_key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class _VectorDiskCache:
    """An SQLite cache of one embedding model's vectors, keyed by the hash of each text.

    It is never trusted blindly: each vector has a checksum, and some texts are embedded afresh to
    check that the model has not changed.

    Args:
        embedder: The model, whose `identity` names the file.
        settings: The settings that name the cache's folder.
        of_queries: Whether the texts are embedded as queries, and not as rows.

    Attributes:
        is_temporary: Whether the vectors serve only to resume an audit, and go when it finishes.
        has_served: Whether any vector has come from the cache.
    """

    def __init__(self, embedder: Embedder, settings: AuditSettings, *, of_queries: bool) -> None:
        self._embedder = embedder
        self._of_queries = of_queries
        name = f"vectors-{_cache_key(f'{embedder.identity} {of_queries}')[:16]}.sqlite"
        self._file = CacheFile(settings, name, "vectors (text PRIMARY KEY, type, vector, checksum)")
        # Nothing shows that a server's weights stay the same, so only a named cache is kept.
        self.is_temporary = embedder.is_remote and settings.cache is None
        self.has_served = False
        self._is_probed = False

    def _read(self, texts: Sequence[str]) -> dict[str, Floats]:
        """Return the vectors on disk, by text, for those `texts` whose entries are undamaged."""
        by_key = {_cache_key(text): text for text in texts}
        select = "SELECT * FROM vectors WHERE text IN (SELECT value FROM json_each(?))"
        return {
            by_key[key]: np.frombuffer(vector, dtype)
            for key, dtype, vector, checksum in self._file.run(select, [json.dumps(list(by_key))])
            if isinstance(vector, bytes) and checksum == _checksum(key, dtype, vector)
        }

    def _matches(self, cached: dict[str, Floats], texts: Sequence[str], fresh: Any) -> bool:
        """Return whether each of the `texts` has a `cached` vector close to its `fresh` one."""
        return all(
            text in cached
            and new.shape == cached[text].shape
            and np.linalg.norm(new - cached[text]) <= STALE_TOLERANCE * np.linalg.norm(new)
            for text, new in zip(texts, fresh, strict=True)
        )

    def _probe(self) -> None:
        """Embed some fixed texts, and empty the cache if it holds another model's vectors."""
        fresh = self._embedder.embed(_PROBES, as_queries=self._of_queries)
        if isinstance(fresh, np.ndarray):
            if not self._matches(self._read(_PROBES), _PROBES, fresh):
                self.clear()
                self.put(_PROBES, fresh)
            self._is_probed = True

    def get(self, texts: Sequence[str]) -> dict[str, Floats]:
        """Return the cached vectors of some `texts`, by text, or none if the cache proves stale.

        For a server, a sample of the texts is embedded again on every call.
        """
        if not self._is_probed:
            self._probe()
        cached = self._read(texts)
        if cached and self._embedder.is_remote:
            sample = list(cached)[:: math.ceil(len(cached) / _TEXTS_RECHECKED)]
            fresh = self._embedder.embed(sample, as_queries=self._of_queries)
            if not self._matches(cached, sample, fresh):
                self.clear()
                self._probe()
                return {}
        self.has_served |= bool(cached)
        return cached

    def put(self, texts: Sequence[str], vectors: Floats) -> None:
        """Write the `vectors` of some `texts` to disk, in float32 if that loses nothing."""
        dtype = "<f4" if _fits_float32(vectors) else "<f8"
        rows = []
        for text, vector in zip(texts, vectors.astype(dtype), strict=True):
            key, data = _cache_key(text), vector.tobytes()
            rows.append((key, dtype, data, _checksum(key, dtype, data)))
        self._file.run("REPLACE INTO vectors VALUES (?, ?, ?, ?)", *rows)

    def clear(self) -> None:
        """Delete every vector from the cache's file."""
        self._file.run("DELETE FROM vectors", [])


def _checksum(key: str, dtype: Any, vector: bytes) -> int:
    return zlib.crc32(vector, zlib.crc32(f"{key} {dtype}".encode()))


def _fits_float32(vectors: Floats) -> bool:
    """Return whether float32 holds every number of the `vectors` exactly."""
    with np.errstate(over="ignore"):
        return bool((vectors.astype(np.float32) == vectors).all())


def stacked(blocks: Sequence[Any]) -> Any:
    """Stack `blocks` of vectors, dense or sparse and of one width, into one matrix of rows."""
    from scipy import sparse

    check_widths(blocks)
    if len(blocks) == 1 and blocks[0].ndim == 2:
        return blocks[0]
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)


def check_widths(blocks: Sequence[Any]) -> None:
    """Check that all `blocks` of embedding vectors have one width, or raise `RefitError`."""
    if len({block.shape[-1] for block in blocks}) > 1:
        raise RefitError(
            "The embedding gave vectors of different lengths. If it is fitted on the texts that it "
            "is given, fit it once beforehand."
        )


class Vectors:
    """A growing table of embedding vectors, with one row for each distinct text seen so far.

    A text is embedded when it is first asked for, and keeps its index from then on.

    Args:
        embedder: The model that embeds new texts.
        settings: The settings that name the cache on disk. With None, nothing is written to disk.
        of_queries: Whether the texts are embedded as queries, and not as rows.

    Attributes:
        disk: The cache on disk, if there is one.
        lock: The lock that a thread must hold to use the table. Only `of` takes it itself.
        blocks: The table as consecutive matrices [texts, width]. They get ever smaller, so that
            adding one text does not copy a million vectors.
        norms: [texts]. The Euclidean norm of each vector.
    """

    def __init__(
        self, embedder: Embedder, settings: AuditSettings | None, *, of_queries: bool
    ) -> None:
        self._embedder = embedder
        self._of_queries = of_queries
        self.disk = None
        if settings and settings.cache_folder and embedder.identity:
            self.disk = _VectorDiskCache(embedder, settings, of_queries=of_queries)
        self.lock = threading.RLock()
        self._index_of_text: dict[Any, int] = {}
        # These are the values of the column that was last seen, and their indices, or -1.
        self._column_values: tuple[Any, ...] = ()
        self._index_of_code: Indices = np.empty(0, np.intp)
        self.blocks: list[Any] = []
        self.norms: Floats = np.empty(0)

    def _load_or_embed(self, texts: Sequence[Any]) -> Any:
        """Return the vectors of some `texts`, and embed only those that are not cached on disk."""
        known = self.disk.get(texts) if self.disk else {}
        if new := [text for text in texts if text not in known]:
            vectors = self._embedder.embed(new, as_queries=self._of_queries)
            if self.disk:
                self.disk.put(new, vectors)
            if not known:
                return vectors
            known |= zip(new, vectors, strict=True)
        return stacked([known[text] for text in texts]).astype(np.float64)

    def _build_block(self, texts: Sequence[Any]) -> Any:
        """Embed some `texts` in batches, and return their vectors as one matrix [texts, width].

        To save memory, a large dense matrix is filled in place, in float32 if that loses nothing.
        """
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        batches = (self._load_or_embed(texts[start : start + _TEXTS_AT_ONCE]) for start in starts)
        first = next(batches)
        if len(starts) == 1 or not isinstance(first, np.ndarray):
            return stacked([first, *batches])
        size = len(texts) * first.shape[1]
        if size > MAX_NUMBERS:
            raise InputError(
                f"{len(texts):,} vectors of length {first.shape[1]:,} exceed the limit of "
                f"{MAX_NUMBERS:,} numbers. Use a part of the store, or a narrower embedding."
            )
        use_float32 = size > _LARGE_BLOCK and _fits_float32(first)
        block = np.empty((len(texts), first.shape[1]), np.float32 if use_float32 else np.float64)
        block[: len(first)] = first
        for start, batch in zip(starts[1:], batches, strict=True):
            check_widths([block, batch])
            if block.dtype == np.float32 and not _fits_float32(batch):
                block = block.astype(np.float64)
            block[start : start + len(batch)] = batch
        return block

    def _add(self, texts: Sequence[Any]) -> None:
        """Embed new `texts`, append their vectors to the table, and merge its small blocks."""
        block = self._build_block(texts)
        check_widths([*self.blocks[:1], block])
        self._index_of_text |= zip(texts, itertools.count(len(self._index_of_text)))
        self.norms = np.append(self.norms, row_norms(block))
        while self.blocks and self.blocks[-1].shape[0] <= 2 * block.shape[0]:
            if max(block.size, self.blocks[-1].size) > _LARGE_BLOCK:
                break  # Merging would copy a large block.
            block = stacked([self.blocks.pop(), block])
        self.blocks.append(block)

    def indices(self, texts: Sequence[Any]) -> Indices:
        """Return the index in the table of each of the `texts`, and embed those that are new."""
        if new := list(dict.fromkeys(text for text in texts if text not in self._index_of_text)):
            self._add(new)
        return np.fromiter(map(self._index_of_text.__getitem__, texts), np.intp, len(texts))

    def indices_of_codes(self, values: tuple[Any, ...], codes: Indices) -> Indices:
        """Return the index in the table of each text in an encoded column, and embed new ones.

        It equals `indices([values[code] for code in codes])`, but avoids a lookup for each row.

        Args:
            values: The column's distinct texts.
            codes: [rows]. Each row's text, as an index into those values.
        """
        if values is not self._column_values:
            # An edit appends its texts to a column's values, so the common prefix stays valid.
            prefix = min(len(values), len(self._column_values))
            if values[:prefix] != self._column_values[:prefix]:
                pairs = enumerate(zip(values, self._column_values, strict=False))
                prefix = next(code for code, (new, old) in pairs if new != old)
            unknown = np.full(len(values) - prefix, -1)
            self._index_of_code = np.append(self._index_of_code[:prefix], unknown)
            self._column_values = values
        new_codes = codes[self._index_of_code[codes] < 0]
        if len(new_codes):
            self._index_of_code[new_codes] = self.indices([values[code] for code in new_codes])
        return self._index_of_code[codes]

    def by_block(self, indices: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
        """Group some `indices` of the table by the block of vectors that holds them.

        Yields:
            A block, the positions in `indices` of those that it holds, and their rows in the block.
        """
        start = 0
        for block in self.blocks:
            end = start + block.shape[0]
            positions = np.flatnonzero((start <= indices) & (indices < end))
            if len(positions):
                yield block, positions, indices[positions] - start
            start = end

    def of(self, texts: Sequence[Any]) -> Any:
        """Return the vectors of some `texts`, as [texts, width] in float64, and embed new ones."""
        with self.lock:
            groups = list(self.by_block(self.indices(texts)))
        vectors = stacked([block[rows] for block, _, rows in groups])
        if len(groups) > 1:
            vectors = vectors[np.argsort(np.concatenate([positions for _, positions, _ in groups]))]
        return vectors.astype(np.float64, copy=False)
