"""Each text's vector, embedded once in an audit, and kept on disk for the next."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError
from iclaudit.audit.language.cache import opened
from iclaudit.audit.stores.embedders import Embedder, lengths
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Floats, Indices

MAX_NUMBERS = 2**30  # Rows times the embedding's width: a million rows of 1,024.
_TEXTS_AT_ONCE = 4096
_RECHECKED = 3
_SAME_VECTOR = 1e-4


def _key(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


class _Disk:
    """Vectors by the hash of their text. No text is kept."""

    def __init__(self, folder: Path, identity: str) -> None:
        path = folder / f"embeddings-{_key(identity)[:16]}.sqlite"
        self._table = functools.partial(opened, path, "kept (text PRIMARY KEY, type, vector)")

    def get(self, texts: Sequence[str]) -> dict[str, Floats]:
        by_key = {_key(text): text for text in texts}
        wanted = "SELECT * FROM kept WHERE text IN (SELECT value FROM json_each(?))"
        with self._table() as database:
            found = database.execute(wanted, [json.dumps(list(by_key))])
            return {by_key[key]: np.frombuffer(vector, kind) for key, kind, vector in found}

    def put(self, texts: Sequence[str], vectors: Floats) -> None:
        kind = "<f4" if (vectors.astype("<f4") == vectors).all() else "<f8"
        rows = zip(map(_key, texts), (each.tobytes() for each in vectors.astype(kind)), strict=True)
        with self._table() as database:
            database.executemany(f"REPLACE INTO kept VALUES (?, '{kind}', ?)", rows)

    def clear(self) -> None:
        with self._table() as database:
            database.execute("DELETE FROM kept")


def _stacked(blocks: Sequence[Any]) -> Any:
    from scipy import sparse

    if len({block.shape[-1] for block in blocks}) > 1:
        raise RefitError("The embedding gave vectors of different lengths.")
    return sparse.vstack(blocks, "csr") if sparse.issparse(blocks[0]) else np.vstack(blocks)


class Vectors:
    """The texts seen so far, each with a place. `folder` is the cache's, if there is one."""

    def __init__(self, embedder: Embedder, folder: Path | None, *, of_queries: bool) -> None:
        self._embedder = embedder
        self._of_queries = of_queries
        self._disk = None
        if folder and embedder.identity:
            self._disk = _Disk(folder, f"{embedder.identity} {of_queries}")
        self._trusts_disk = False
        self._places: dict[str, int] = {}
        # Ever smaller blocks, so that one more text does not copy a million vectors.
        self.blocks: list[Any] = []
        self.lengths: Floats = np.empty(0)

    def _recalled(self, texts: Sequence[str]) -> dict[str, Floats]:
        """A name does not show that the weights are the same, so a few are embedded again."""
        if not self._disk or not (kept := self._disk.get(texts)):
            return {}
        if self._trusts_disk:
            return kept
        some = list(kept)[:_RECHECKED]
        now = self._embedder.embed(some, as_queries=self._of_queries)
        self._trusts_disk = all(
            new.shape == kept[text].shape
            and np.linalg.norm(new - kept[text]) <= _SAME_VECTOR * np.linalg.norm(new)
            for text, new in zip(some, now, strict=True)
        )
        if not self._trusts_disk:
            self._disk.clear()
        return kept if self._trusts_disk else {}

    def _embedded(self, texts: Sequence[str]) -> Any:
        known = self._recalled(texts)
        if new := [text for text in texts if text not in known]:
            vectors = self._embedder.embed(new, as_queries=self._of_queries)
            if not isinstance(vectors, np.ndarray):
                return vectors
            if self._disk:
                self._disk.put(new, vectors)
            known |= zip(new, vectors, strict=True)
        return _stacked([known[text] for text in texts]).astype(np.float64)

    def _add(self, texts: Sequence[str]) -> None:
        parts = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            parts.append(self._embedded(texts[start : start + _TEXTS_AT_ONCE]))
            if isinstance(parts[0], np.ndarray) and len(texts) * parts[0].shape[1] > MAX_NUMBERS:
                raise InputError(
                    f"{len(texts):,} vectors of length {parts[0].shape[1]:,} pass the limit of "
                    f"{MAX_NUMBERS:,} numbers. Use a part of the store, or a narrower embedding."
                )
        block = _stacked(parts)
        if self.blocks:
            _stacked([self.blocks[0][:1], block[:1]])  # Refuses another width.
        self._places |= zip(texts, range(len(self._places), 2**62), strict=False)
        self.lengths = np.append(self.lengths, lengths(block))
        while self.blocks and self.blocks[-1].shape[0] <= 2 * block.shape[0]:
            block = _stacked([self.blocks.pop(), block])
        self.blocks.append(block)

    def places(self, texts: Sequence[str]) -> Indices:
        if new := list(dict.fromkeys(text for text in texts if text not in self._places)):
            self._add(new)
        return np.fromiter(map(self._places.__getitem__, texts), np.intp, len(texts))

    def by_block(self, places: Indices) -> Iterator[tuple[Any, Indices, Indices]]:
        """Each block that holds some of these `places`: which of them, and where in the block."""
        start = 0
        for block in self.blocks:
            end = start + block.shape[0]
            if len(own := np.flatnonzero((start <= places) & (places < end))):
                yield block, own, places[own] - start
            start = end

    def of(self, texts: Sequence[str]) -> Any:
        """[texts, width]."""
        found = list(self.by_block(self.places(texts)))
        order = np.argsort(np.concatenate([own for _, own, _ in found]))
        return _stacked([block[inside] for block, _, inside in found])[order]
