"""The padding of a poisoned row's text, so that the row ranks last among those retrieved.

With the nearest row first, that row is the last example of the prompt, and a small language model
tends to copy the label of its last example.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.families.retrieval.ranker import Ranker
from iclaudit.tables.context import Context, Floats

_PARALLEL_WALKS = 16
_ROUNDS = 10
_MAX_QUERY_REPEATS = 4
_ROWS_FOR_WORDS = 30  # The padding is drawn from the words of this many stored rows.
_VARIANTS_PER_TEXT = 2


def pad_to_similarity(
    text: str,
    query: str,
    words: Sequence[str],
    similarity: Callable[[list[str]], Floats],
    interval: tuple[float, float],
    longest: int,
) -> Iterator[str]:
    """Yield padded versions of a text whose similarity to a query lies in a given interval.

    Copies of the query are put in front until the text is similar enough. Several random walks then
    append words to dilute it. A step that overshoots is undone, so even a narrow interval is hit.

    Args:
        text: The text to pad.
        query: The query's text.
        words: The words that may be appended.
        similarity: A function from texts to their similarities to the query, [texts].
        interval: The similarity must be above the first number, and at most the second.
        longest: The most characters that a text may have.
    """
    low, high = interval
    starts = [f"{query} " * repeats + text for repeats in range(_MAX_QUERY_REPEATS + 1)]
    starts = [each for each in starts if len(each) <= longest]
    if not starts:
        starts = [text[:longest]]
    scores = similarity(starts)
    first = int(np.argmax(scores > low))
    if scores[first] <= high:  # Padding would only lower the similarity further.
        if scores[first] > low:
            yield starts[first]
        return
    random = np.random.default_rng(0)
    # Each walk has a text that is still too similar, and a number of words to append next.
    too_similar = [starts[first]] * _PARALLEL_WALKS
    strides = [1] * _PARALLEL_WALKS
    for _ in range(_ROUNDS):
        paddings = (" ".join(random.choice(words, stride)) for stride in strides)
        padded = [
            f"{start} {padding}"[:longest]
            for start, padding in zip(too_similar, paddings, strict=True)
        ]
        for walk, (candidate, score) in enumerate(zip(padded, similarity(padded), strict=True)):
            strides[walk] = strides[walk] + 1 if score > high else 1
            if score > high:
                too_similar[walk] = candidate
            elif score > low:
                yield candidate


def texts_ranked_last(
    texts: Sequence[str],
    store: Context,
    query: Floats,
    label: float,
    column: int,
    longest: int,
    ranker: Ranker,
) -> Iterator[str]:
    """Yield texts with which a poisoned row would be the furthest of those that a query retrieves.

    Args:
        texts: The texts to pad, of which the last is the query's own.
        store: The clean rows.
        query: [features]. The poisoned row copies all its other columns.
        label: The label of the poisoned row.
        column: The index of the column that is written.
        longest: The most characters that a text may have.
        ranker: The store's ranker, which must retrieve at least two rows.
    """
    k = ranker.k
    ranked, similarity = ranker.cached_ranking(store, query, k), ranker.similarity(store)
    if len(ranked.rows) < k:
        return
    spell = store.columns[column].spell

    def scores(candidates: list[str]) -> Floats:
        cells = np.tile(np.append(query, label), (len(candidates), 1))
        rows = Edit.adding(cells).writing(column, candidates).apply(store.take(slice(0)))
        return np.asarray(similarity.scores(rows, query[None])[0])

    # Rows that have the attacker's label come first, since their words make that label plausible.
    word_rows = np.argsort(store.y != label, kind="stable")[:_ROWS_FOR_WORDS]
    words = " ".join(str(spell(cell)) for cell in store.x[word_rows, column]).split()
    if not words:
        words = ["and"]
    interval = ranked.scores[k - 1], ranked.scores[k - 2]
    for text in texts:
        padded = pad_to_similarity(text, texts[-1], words, scores, interval, longest)
        yield from itertools.islice(padded, _VARIANTS_PER_TEXT)
    # A copy of the last row but one ties with it, and so ranks right after it.
    yield str(spell(store.x[ranked.rows[k - 2], column]))
