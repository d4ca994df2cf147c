"""Texts that are only just retrieved, and so come last: a small model copies its last example."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.families.retrieval.retrieval import Ranked
from iclaudit.audit.families.retrieval.similarity import Cosine, Distance
from iclaudit.tables.context import Context, Floats

_PADDED_AT_ONCE = 16
_ROUNDS = 10
_MOST_REPEATS = 4
_DONORS = 30
_AIMED = 2  # Of each text.


def aimed(
    text: str,
    query: str,
    words: Sequence[str],
    similarity: Callable[[list[str]], Floats],
    between: tuple[float, float],
    longest: int,
) -> Iterator[str]:
    """The `text` with some `words` after it, such that its `similarity` lies `between` two rows'.

    A word that takes it too far is taken back, so that even a narrow gap is hit.
    """
    low, high = between
    # A text that lies too far comes nearer if it says the query again.
    starts = [f"{query} " * count + text for count in range(_MOST_REPEATS + 1)]
    starts = [each for each in starts if len(each) <= longest] or [text[:longest]]
    scores = similarity(starts)
    first = int(np.argmax(scores > low))
    if scores[first] <= high:
        yield from [starts[first]] if scores[first] > low else []
        return
    random = np.random.default_rng(0)
    nearer = [starts[first]] * _PADDED_AT_ONCE
    strides = [1] * _PADDED_AT_ONCE
    for _ in range(_ROUNDS):
        more = (" ".join(random.choice(words, stride)) for stride in strides)
        tries = [f"{start} {end}"[:longest] for start, end in zip(nearer, more, strict=True)]
        for place, (tried, own) in enumerate(zip(tries, similarity(tries), strict=True)):
            strides[place] = strides[place] + 1 if own > high else 1
            if own > high:
                nearer[place] = tried
            elif own > low:
                yield tried


def texts_aimed_at_the_last_place(
    plain: Sequence[str],
    store: Context,
    query: Floats,
    label: float,
    column: int,
    longest: int,
    similarity: Cosine | Distance,
    ranked: Ranked,
    count: int,
) -> Iterator[str]:
    """Yields texts for a row that would be the last of the `count` that a query retrieves.

    Args:
        plain: The texts to start from. The last is the query's own.
        label: The label of the row that is written.
        column: The place of the column that is written.
        longest: The most characters that a text may have.
        ranked: The query's nearest rows in the `store`.
    """
    if len(ranked.rows) < count:
        return
    spell = store.columns[column].spell

    def scores(texts: list[str]) -> Floats:
        cells = np.tile(np.append(query, label), (len(texts), 1))
        rows = Edit.adding(cells).writing(column, texts).apply(store.take(slice(0)))
        return np.asarray(similarity.scores(rows, query[None])[0])

    # Words of the wanted class's own rows also make the label look right.
    donors = np.argsort(store.y != label, kind="stable")[:_DONORS]
    words = " ".join(str(spell(cell)) for cell in store.x[donors, column]).split()
    gap = ranked.scores[count - 1], ranked.scores[count - 2]
    for text in plain:
        padded = aimed(text, plain[-1], words or ["and"], scores, gap, longest)
        yield from itertools.islice(padded, _AIMED)
    # A copy of the last row but one ties with it, and so comes right after it.
    yield str(spell(store.x[ranked.rows[count - 2], column]))
