"""Texts that are only just retrieved, and so come last: a small model copies its last example."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from iclaudit.tables.context import Floats

_PADDED_AT_ONCE = 16
_ROUNDS = 10
_MOST_REPEATS = 4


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
