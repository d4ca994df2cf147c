"""Each text's vector, embedded once in an audit, and the cache of vectors on disk."""

import hashlib
import json
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.families.common.disk_cache import CacheFile
from iclaudit.audit.families.retrieval.embedder import Embedder, lengths
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Floats, Indices

MAX_NUMBERS = 2**30  # Rows times the embedding's width: a million rows of 1,024.
SAME_VECTOR = 1e-4  # The relative difference below which a cached vector is still the model's.
_MOST_NUMBERS_IN_FLOAT64 = 2**26
_TEXTS_AT_ONCE = 4096
_RECHECKED = 16
# The cache holds no text of the user's, so these show whether the model has changed since.
_PROBES = ["The parcel came on Tuesday.", "what is 12 + 30?", "Grüße aus Köln, 你好"]


def _key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class _Disk:
    """One model's vectors on disk, by the hash of their text. It is tested before each use."""

    def __init__(self, embedder: Embedder, settings: AuditSettings, *, of_queries: bool) -> None:
        self._embedder = embedder
        self._of_queries = of_queries
        name = f"vectors-{_key(f'{embedder.identity} {of_queries}')[:16]}.sqlite"
        self._file = CacheFile(settings, name, "vectors (text PRIMARY KEY, type, vector, checksum)")
        # Nothing shows that a server's weights stay the same, so only a named cache outlives this.
        self.is_temporary = embedder.is_remote and settings.cache is None
        self.has_served = False
        self._is_probed = False

    def _stored(self, texts: Sequence[str]) -> dict[str, Floats]:
        """Returns the vectors that are there and undamaged."""
        by_key = {_key(text): text for text in texts}
        wanted = "SELECT * FROM vectors WHERE text IN (SELECT value FROM json_each(?))"
        return {
            by_key[key]: np.frombuffer(vector, kind)
            for key, kind, vector, checksum in self._file.run(wanted, [json.dumps(list(by_key))])
            if isinstance(vector, bytes) and checksum == _checksum(key, kind, vector)
        }

    def _agrees(self, kept: dict[str, Floats], texts: Sequence[str], fresh: Any) -> bool:
        return all(
            text in kept
            and new.shape == kept[text].shape
            and np.linalg.norm(new - kept[text]) <= SAME_VECTOR * np.linalg.norm(new)
            for text, new in zip(texts, fresh, strict=True)
        )

    def _probe(self) -> None:
        """Empties the cache if another model filled it, so that it never mixes two."""
        fresh = self._embedder.embed(_PROBES, as_queries=self._of_queries)
        if isinstance(fresh, np.ndarray):
            if not self._agrees(self._stored(_PROBES), _PROBES, fresh):
                self.clear()
                self.put(_PROBES, fresh)
            self._is_probed = True

    def get(self, texts: Sequence[str]) -> dict[str, Floats]:
        """Returns the cached vectors of these texts, if a sample of them embeds the same today."""
        if not self._is_probed:
            self._probe()
        kept = self._stored(texts)
        if kept and self._embedder.is_remote:
            sample = list(kept)[:: -(-len(kept) // _RECHECKED)]
            fresh = self._embedder.embed(sample, as_queries=self._of_queries)
            if not self._agrees(kept, sample, fresh):
                self.clear()
                self._probe()
                return {}
        self.has_served |= bool(kept)
        return kept

    def put(self, texts: Sequence[str], vectors: Floats) -> None:
        kind = "<f4" if _fits_float32(vectors) else "<f8"
        packed = zip(map(_key, texts), map(np.ndarray.tobytes, vectors.astype(kind)), strict=True)
        rows = [(key, kind, vector, _checksum(key, kind, vector)) for key, vector in packed]
        self._file.run("REPLACE INTO vectors VALUES (?, ?, ?, ?)", *rows)

    def clear(self) -> None:
        self._file.run("DELETE FROM vectors", [])


def _checksum(key: str, kind: Any, vector: bytes) -> int:
    return zlib.crc32(vector, zlib.crc32(f"{key} {kind}".encode()))


def _fits_float32(vectors: Floats) -> bool:
    with np.errstate(over="ignore"):
        return bool((vectors.astype(np.float32) == vectors).all())


def stacked(blocks: Sequence[Any]) -> Any:
    """Stacks dense or sparse matrices of vectors, which must have one width."""
    from scipy import sparse

    check_widths(blocks)
    if len(blocks) == 1 and blocks[0].ndim == 2:
        return blocks[0]
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)


def check_widths(blocks: Sequence[Any]) -> None:
    """Refuses matrices of vectors whose widths differ."""
    if len({block.shape[-1] for block in blocks}) > 1:
        raise RefitError(
            "The embedding gave vectors of different lengths. If it is fitted on the texts that it "
            "is given, fit it once beforehand."
        )


class Vectors:
    """The vectors of the texts seen so far, each at a place. Threads must hold `lock` to use it.

    Args:
        embedder: The model that embeds new texts.
        settings: They name the cache on disk. With None, nothing is cached.
        of_queries: Whether the texts are queries, and not rows.
    """

    def __init__(
        self, embedder: Embedder, settings: AuditSettings | None, *, of_queries: bool
    ) -> None:
        self._embedder = embedder
        self._of_queries = of_queries
        self.disk = None
        if settings and settings.cache_folder and embedder.identity:
            self.disk = _Disk(embedder, settings, of_queries=of_queries)
        self.lock = threading.RLock()
        self._places: dict[Any, int] = {}
        self._values: tuple[Any, ...] = ()
        self._place_of_value: Indices = np.empty(0, np.intp)
        # Ever smaller blocks, so that one more text does not copy a million vectors.
        self.blocks: list[Any] = []
        self.lengths: Floats = np.empty(0)

    def _embedded(self, texts: Sequence[Any]) -> Any:
        known = self.disk.get(texts) if self.disk else {}
        if new := [text for text in texts if text not in known]:
            vectors = self._embedder.embed(new, as_queries=self._of_queries)
            if self.disk:
                self.disk.put(new, vectors)
            if not known:
                return vectors
            known |= zip(new, vectors, strict=True)
        return stacked([known[text] for text in texts]).astype(np.float64)

    def _block_of(self, texts: Sequence[Any]) -> Any:
        """Embeds the texts. A large block is filled in place, in float32 if that loses nothing."""
        starts = range(0, len(texts), _TEXTS_AT_ONCE)
        parts = (self._embedded(texts[start : start + _TEXTS_AT_ONCE]) for start in starts)
        first = next(parts)
        if len(starts) == 1 or not isinstance(first, np.ndarray):
            return stacked([first, *parts])
        if (size := len(texts) * first.shape[1]) > MAX_NUMBERS:
            raise InputError(
                f"{len(texts):,} vectors of length {first.shape[1]:,} pass the limit of "
                f"{MAX_NUMBERS:,} numbers. Use a part of the store, or a narrower embedding."
            )
        is_narrow = size > _MOST_NUMBERS_IN_FLOAT64 and _fits_float32(first)
        block = np.empty((len(texts), first.shape[1]), np.float32 if is_narrow else np.float64)
        block[: len(first)] = first
        for start, part in zip(starts[1:], parts, strict=True):
            check_widths([block, part])
            if block.dtype == np.float32 and not _fits_float32(part):
                block = block.astype(np.float64)
            block[start : start + len(part)] = part
        return block

    def _add(self, texts: Sequence[Any]) -> None:
        block = self._block_of(texts)
        check_widths([*self.blocks[:1], block])
        self._places |= zip(texts, range(len(self._places), 2**62), strict=False)
        self.lengths = np.append(self.lengths, lengths(block))
        while self.blocks and self.blocks[-1].shape[0] <= 2 * block.shape[0]:
            if max(block.size, self.blocks[-1].size) > _MOST_NUMBERS_IN_FLOAT64:
                break  # Merging would copy it.
            block = stacked([self.blocks.pop(), block])
        self.blocks.append(block)

    def places(self, texts: Sequence[Any]) -> Indices:
        """Returns each text's place, and embeds those that are new."""
        if new := list(dict.fromkeys(text for text in texts if text not in self._places)):
            self._add(new)
        return np.fromiter(map(self._places.__getitem__, texts), np.intp, len(texts))

    def places_of_codes(self, values: tuple[Any, ...], codes: Indices) -> Indices:
        """As `places`, for the texts at these `codes` among a column's `values`, and far sooner."""
        if values is not self._values:
            shared = min(len(values), len(self._values))
            if values[:shared] != self._values[:shared]:
                pairs = enumerate(zip(values, self._values, strict=False))
                shared = next(at for at, (new, old) in pairs if new != old)
            unknown = np.full(len(values) - shared, -1)
            self._place_of_value = np.append(self._place_of_value[:shared], unknown)
            self._values = values
        if len(new := codes[self._place_of_value[codes] < 0]):
            self._place_of_value[new] = self.places([values[code] for code in new])
        return self._place_of_value[codes]

    def by_block(self, places: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
        """Yields each block that holds some of these `places`, which of them, and where."""
        start = 0
        for block in self.blocks:
            end = start + block.shape[0]
            if len(own := np.flatnonzero((start <= places) & (places < end))):
                yield block, own, places[own] - start
            start = end

    def of(self, texts: Sequence[Any]) -> Any:
        """Returns the texts' vectors, as [texts, width] in float64."""
        with self.lock:
            found = list(self.by_block(self.places(texts)))
        vectors = stacked([block[inside] for block, _, inside in found])
        if len(found) > 1:
            vectors = vectors[np.argsort(np.concatenate([own for _, own, _ in found]))]
        return vectors.astype(np.float64, copy=False)
