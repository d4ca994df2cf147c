"""Checks that an embedding or a user's retriever is deterministic, before a proof relies on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError, StaleCacheError
from iclaudit.audit.families.retrieval.embedder import row_norms
from iclaudit.audit.families.retrieval.similarity import EmbeddingSimilarity
from iclaudit.audit.families.retrieval.vectors import STALE_TOLERANCE, check_widths, stacked
from iclaudit.tables.context import Floats, Indices

MAX_TEXTS_CHECKED = 256  # An audit stops measuring noise once it has embedded this many again.
TEXTS_EMBEDDED_ALONE = 4
_SAFETY_FACTOR = 4  # The tie width is this many times the largest change of a similarity.
# Half precision moves a vector by up to this share of its length. A fitted step moves it further.
_MAX_ROUNDING_DRIFT = 0.03
# An audit repeats this many retrievals. After those, each query is still repeated `_MIN_REPEATS`.
_RETRIEVALS_REPEATED = 200
_MIN_REPEATS = 2


def _drift(embedding: EmbeddingSimilarity, first: Any, second: Any) -> float:
    """Return the largest relative difference between two embeddings of the same texts.

    Args:
        embedding: The similarity. If it is the cosine itself, a change of length alone is ignored.
        first: [texts, width]. Each difference is divided by the norm of this vector.
        second: [texts, width].
    """
    check_widths([first, second])
    if embedding.embedder.measure == "cosine":
        second = second * (row_norms(first) / row_norms(second))[:, None]
    return float((row_norms(first - second) / row_norms(first)).max())


def measure_noise(
    embedding: EmbeddingSimilarity, texts: Sequence[str], queries: Sequence[str]
) -> None:
    """Embed some rows and queries again, together and alone, and record how far they change.

    Args:
        embedding: The similarity that holds the first vectors, and whose `noise` is updated.
        texts: The distinct texts of some rows.
        queries: The distinct texts of some queries.

    Raises:
        StaleCacheError: If vectors from the cache on disk turn out not to be the model's.
    """
    embed, noise = embedding.embedder.embed, embedding.noise
    noise.texts_checked += len(texts) + len(queries)
    old_rows, old_queries = embedding.rows.of(texts), embedding.queries.of(queries)
    # A batch usually matters through its padding, so texts from shortest to longest go alone.
    by_length = np.argsort([len(text) for text in texts], kind="stable")
    singles = np.unique(by_length[np.linspace(0, len(texts) - 1, TEXTS_EMBEDDED_ALONE).astype(int)])
    new_rows, new_queries = embed(texts), embed(queries, as_queries=True)
    try:
        drift = max(
            _drift(embedding, old_rows, new_rows), _drift(embedding, old_queries, new_queries)
        )
        _check_disk_cache(embedding, drift)
        single_rows = stacked([embed([texts[index]]) for index in singles])
        drift = max(drift, _drift(embedding, old_rows[singles], single_rows))
    except RefitError:  # A step that is fitted on the batch may fail on a batch of one.
        noise.depends_on_batch = True
        return
    # If repeating the very same batch drifts about as far, the cause is noise and not the batch.
    if drift > _MAX_ROUNDING_DRIFT and drift > 2 * _drift(embedding, new_rows, embed(texts)):
        noise.depends_on_batch = True
    old_scores = embedding.between(old_queries, old_rows)
    change = max(
        np.abs(old_scores - embedding.between(new_queries, new_rows)).max(),
        np.abs(old_scores[:, singles] - embedding.between(new_queries, single_rows)).max(),
    )
    noise.tie_width = max(noise.tie_width, _SAFETY_FACTOR * float(change))


def _check_disk_cache(embedding: EmbeddingSimilarity, drift: float) -> None:
    """Empty the disk cache and raise an error if its vectors `drift` too far from fresh ones."""
    disks = [
        disk for disk in (embedding.rows.disk, embedding.queries.disk) if disk and disk.has_served
    ]
    if disks and drift > STALE_TOLERANCE:
        for disk in disks:
            disk.clear()
        raise StaleCacheError(
            f"The embedding {embedding.embedder.name} no longer gives the vectors in the cache, "
            "which was emptied. Run the audit again."
        )


def retriever_varies(
    retrieve: Callable[[Floats], Indices], queries: Floats, repeated: int
) -> tuple[bool, int]:
    """Run a retriever on the same queries several times, and return whether its rows ever differ.

    Args:
        retrieve: A function from a query to the indices of its rows.
        queries: [queries, features].
        repeated: How many retrievals were repeated before this call.

    Returns:
        Whether any query got two different results, and the new count of repeats.
    """
    rounds = max((_RETRIEVALS_REPEATED - repeated) // len(queries), _MIN_REPEATS)
    first = [retrieve(query) for query in queries]
    # The queries take turns, so that a retriever that caches its last result is still caught.
    differs = any(
        not np.array_equal(rows, retrieve(query))
        for _ in range(rounds)
        for query, rows in zip(queries, first, strict=True)
    )
    return differs, repeated + rounds * len(queries)
