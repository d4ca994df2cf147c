"""The two planning questions: how far may tasks drift, and how many examples make up for it?"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from scipy import optimize

from iclaudit.study.shift.worst_case import MAX_RADIUS, WorstCase
from iclaudit.support.errors import InputError


def largest_safe_radius(worst_case: WorstCase, rise: float, seed: int = 0) -> float:
    """The radius at which the worst risk has risen by `rise`; infinite if none within the limit."""
    if not 0 < rise < math.inf:
        raise InputError(f"The tolerated rise must be above 0, not {rise}.")
    excess = functools.cache(lambda radius: worst_case(radius, seed).rise - rise)
    if excess(0.0) > 0:  # The nominal risk is infinite already.
        return 0.0
    low, high = 0.0, 0.25
    while excess(high) < 0:
        if high == MAX_RADIUS:
            return math.inf
        low = high
        high = min(4 * high, MAX_RADIUS)
    return float(optimize.brentq(excess, low, high, rtol=2e-3, xtol=1e-6))


def fewest_examples(
    worst_risk: Callable[[int], float], risk: float, limit: int, failing: int = 0
) -> int | None:
    """Doubles the length until the risk is held, then narrows in. None if `limit` is not enough.

    `failing` is a length that is known to be too short.
    """
    if limit < 1:
        raise InputError(f"The limit on examples must be at least 1, not {limit}.")
    if failing >= limit:
        return None
    excess = functools.cache(lambda length: worst_risk(length) - risk)
    length = min(max(2 * failing, 1), limit)
    while not excess(length) <= 0:
        if length == limit:
            return None
        failing = length
        length = min(2 * length, limit)
    while length - failing > 1:
        # Each length may cost a training, and interpolation tries fewer of them than bisection.
        above = excess(failing) if failing else math.inf
        share = above / (above - excess(length)) if 0 < above < math.inf else 0.5
        guess = round(max(failing, 1) ** (1 - share) * length**share)
        guess = min(max(guess, failing + 1), length - 1)
        failing, length = (failing, guess) if excess(guess) <= 0 else (guess, length)
    return length


def by_radius(
    worst_risk: Callable[[float, int], float],
    radii: Iterable[float],
    risk: float,
    baseline: int,
    limit: int,
) -> Iterator[tuple[float, int | None]]:
    """Each radius, with the fewest examples from `baseline` on that hold its worst risk."""
    failing = baseline - 1
    for radius in sorted(radii):
        needed = fewest_examples(functools.partial(worst_risk, radius), risk, limit, failing)
        failing = limit if needed is None else needed - 1  # A wider ball never needs fewer.
        yield radius, needed
