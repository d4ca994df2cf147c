"""What embedding a store would cost, for `--dry_run`, which does not embed it."""

import time
from collections.abc import Sequence

from iclaudit.audit.core.hooks import Cost
from iclaudit.audit.families.retrieval.embedder import Embedder
from iclaudit.audit.families.retrieval.embedder_loading import batches
from iclaudit.audit.families.retrieval.repeatability import MOST_TEXTS_CHECKED, TEXTS_EMBEDDED_ALONE

_TEXTS_TIMED = 32
_BYTES_IN_A_TOKEN = 4
_FILLER = "This sentence stands in for a row of the store. "


def embedding_cost(embedder: Embedder, texts: Sequence[str]) -> Cost:
    """Estimates the cost of embedding these texts, from one batch. A server gets made-up texts.

    A server's time is taken to go with its requests, and a local model's with its texts.
    """
    texts = list(dict.fromkeys(texts))
    size = sum(len(text.encode(errors="replace")) for text in texts)
    length = size // len(texts)
    sample = texts[:: -(-len(texts) // _TEXTS_TIMED)]
    if embedder.is_remote:
        filler = (_FILLER * (1 + length // len(_FILLER)))[:length]
        sample = [f"{number} {filler}" for number in range(len(sample))]
    started = time.perf_counter()
    embedder.embed(sample)
    seconds = time.perf_counter() - started
    again = min(MOST_TEXTS_CHECKED, len(texts))
    if not embedder.is_remote:
        return Cost(seconds=seconds / len(sample) * (len(texts) + again))
    # Beside the store's, one tests the cache, and a few measure the noise.
    requests = len(list(batches(texts))) + 3 + TEXTS_EMBEDDED_ALONE
    return Cost(requests, (size + again * length) // _BYTES_IN_A_TOKEN, requests * seconds)
