"""The estimate of what embedding a store would cost, which `--dry_run` shows without paying it."""

import math
import time
from collections.abc import Sequence

from iclaudit.audit.core.hooks import Cost
from iclaudit.audit.families.retrieval.embedder import Embedder
from iclaudit.audit.families.retrieval.embedder_loading import request_batches
from iclaudit.audit.families.retrieval.repeatability import MAX_TEXTS_CHECKED, TEXTS_EMBEDDED_ALONE

_TEXTS_TIMED = 32
_BYTES_PER_TOKEN = 4
_FILLER = "This sentence stands in for a row of the store. "


def embedding_cost(embedder: Embedder, texts: Sequence[str]) -> Cost:
    """Estimate the requests, tokens and time to embed `texts`, by timing the `embedder` on a batch.

    A server is timed on made-up texts, so that it sees none of the user's. Its time is taken to be
    proportional to the number of requests, and a local model's to the number of texts.
    """
    texts = list(dict.fromkeys(texts))
    total_bytes = sum(len(text.encode(errors="replace")) for text in texts)
    mean_bytes = total_bytes // len(texts)
    sample = texts[:: math.ceil(len(texts) / _TEXTS_TIMED)]
    if embedder.is_remote:
        filler = (_FILLER * (1 + mean_bytes // len(_FILLER)))[:mean_bytes]
        sample = [f"{number} {filler}" for number in range(len(sample))]
    started = time.perf_counter()
    embedder.embed(sample)
    seconds = time.perf_counter() - started
    rechecked = min(MAX_TEXTS_CHECKED, len(texts))
    if not embedder.is_remote:
        return Cost(seconds=seconds / len(sample) * (len(texts) + rechecked))
    # Beside the store's own requests, one tests the cache, and the others measure the noise.
    requests = len(list(request_batches(texts))) + 3 + TEXTS_EMBEDDED_ALONE
    tokens = (total_bytes + rechecked * mean_bytes) // _BYTES_PER_TOKEN
    return Cost(requests, tokens, requests * seconds)
