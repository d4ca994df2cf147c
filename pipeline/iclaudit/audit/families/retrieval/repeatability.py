"""Measures whether an embedding or a retriever repeats itself, before any proof relies on it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import RefitError, StaleCacheError
from iclaudit.audit.families.retrieval.embedder import lengths
from iclaudit.audit.families.retrieval.similarity import Cosine
from iclaudit.audit.families.retrieval.vectors import SAME_VECTOR, check_widths, stacked
from iclaudit.tables.context import Floats, Indices

MOST_TEXTS_CHECKED = 256  # In a whole audit.
TEXTS_EMBEDDED_ALONE = 4
_SAFETY_FACTOR = 4
# Half precision moves a vector by up to this share of its length. A fitted step moves it further.
_MOST_ROUNDING = 0.03
_RETRIEVALS_REPEATED = 200  # In a whole audit. After those, each query is still asked twice more.
_FEWEST_REPEATS = 2


def _drift(cosine: Cosine, first: Any, second: Any) -> float:
    """Returns the most that any text's two vectors differ, as a share of the first's length."""
    check_widths([first, second])
    if cosine.embedder.measure == "cosine":
        second = second * (lengths(first) / lengths(second))[:, None]
    return float((lengths(first - second) / lengths(first)).max())


def measure_noise(cosine: Cosine, texts: Sequence[str], queries: Sequence[str]) -> None:
    """Embeds some rows and queries again, together and alone, and updates `cosine.noise`.

    Raises:
        StartAgainError: If vectors from the cache on disk turn out not to be the model's.
    """
    embed, noise = cosine.embedder.embed, cosine.noise
    noise.texts_checked += len(texts) + len(queries)
    rows, asked = cosine.rows.of(texts), cosine.queries.of(queries)
    # Padding is the usual way for a batch to matter, so the shortest and the longest go alone.
    by_length = np.argsort([len(text) for text in texts], kind="stable")
    lone = np.unique(by_length[np.linspace(0, len(texts) - 1, TEXTS_EMBEDDED_ALONE).astype(int)])
    new_rows, new_asked = embed(texts), embed(queries, as_queries=True)
    try:
        drift = max(_drift(cosine, rows, new_rows), _drift(cosine, asked, new_asked))
        _refuse_a_stale_cache(cosine, drift)
        alone = stacked([embed([texts[place]]) for place in lone])
        drift = max(drift, _drift(cosine, rows[lone], alone))
    except RefitError:  # A step that is fitted on the batch may fail on a batch of one.
        noise.depends_on_batch = True
        return
    if drift > _MOST_ROUNDING and drift > 2 * _drift(cosine, new_rows, embed(texts)):
        noise.depends_on_batch = True
    before = cosine.between(asked, rows)
    change = max(
        np.abs(before - cosine.between(new_asked, new_rows)).max(),
        np.abs(before[:, lone] - cosine.between(new_asked, alone)).max(),
    )
    noise.tie = max(noise.tie, _SAFETY_FACTOR * float(change))


def _refuse_a_stale_cache(cosine: Cosine, drift: float) -> None:
    disks = [disk for disk in (cosine.rows.disk, cosine.queries.disk) if disk and disk.has_served]
    if disks and drift > SAME_VECTOR:
        for disk in disks:
            disk.clear()
        raise StaleCacheError(
            f"The embedding {cosine.embedder.name} no longer gives the vectors in the cache, which "
            "was emptied. Run the audit again."
        )


def varies(
    retrieve: Callable[[Floats], Indices], queries: Floats, repeated: int
) -> tuple[bool, int]:
    """Asks a retriever the same queries several times.

    Args:
        retrieve: Maps a query to the positions of its rows.
        queries: [queries, features].
        repeated: How many retrievals were repeated before this call.

    Returns:
        Whether any query got two different answers, and the new count of repeats.
    """
    times = max((_RETRIEVALS_REPEATED - repeated) // len(queries), _FEWEST_REPEATS)
    first = [retrieve(query) for query in queries]
    # The queries take turns, so that a retriever that remembers its last answer does not hide.
    differs = any(
        not np.array_equal(rows, retrieve(query))
        for _ in range(times)
        for query, rows in zip(queries, first, strict=True)
    )
    return differs, repeated + times * len(queries)
