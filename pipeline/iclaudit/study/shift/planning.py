"""Searches for the largest tolerable shift, and for the context length that offsets a shift.

These are the two quantities of Zhang's Corollaries 4.5 and 4.6, measured and not bounded.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

from scipy import optimize

from iclaudit.study.shift.worst_case import MAX_RADIUS, WorstCase
from iclaudit.support.errors import InputError


def largest_safe_radius(worst_case: WorstCase, rise: float, seed: int = 0) -> float:
    """Find the Wasserstein-2 radius at which a learner's worst risk has risen by `rise`.

    Args:
        worst_case: The solver that gives the worst risk at any radius.
        rise: The increase over the unshifted risk that is tolerated.
        seed: The seed of the solver's draws, which is the same at every radius.

    Returns:
        The radius. It is 0 if the unshifted risk is infinite, and infinite if even `MAX_RADIUS`
        gives a smaller rise.

    Raises:
        InputError: If `rise` is not positive and finite.
    """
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
    """Find the shortest context length whose worst risk is at most `risk`.

    The search doubles the length until one suffices, and then narrows the interval. It assumes that
    the worst risk never grows with the length.

    Args:
        worst_risk: Maps a context length to the worst risk at that length.
        risk: The worst risk that is tolerated.
        limit: The longest length to try.
        failing: A length that is known to be too short.

    Returns:
        The length, or None if `limit` is not enough.

    Raises:
        InputError: If `limit` is below 1.
    """
    if limit < 1:
        raise InputError(f"The limit on examples must be at least 1, not {limit}.")
    if failing >= limit:
        return None
    excess = functools.cache(lambda length: worst_risk(length) - risk)
    length = min(max(2 * failing, 1), limit)
    while not excess(length) <= 0:  # A NaN risk fails too.
        if length == limit:
            return None
        failing = length
        length = min(2 * length, limit)
    while length - failing > 1:
        # Each length may cost a training, and interpolation tries fewer of them than bisection.
        # The guess is where the excess would reach 0 if it were linear in the length's logarithm.
        above = excess(failing) if failing else math.inf
        share = above / (above - excess(length)) if 0 < above < math.inf else 0.5
        guess = round(max(failing, 1) ** (1 - share) * length**share)
        guess = min(max(guess, failing + 1), length - 1)
        if excess(guess) <= 0:
            length = guess
        else:
            failing = guess
    return length


def by_radius(
    worst_risk: Callable[[float, int], float],
    radii: Iterable[float],
    risk: float,
    baseline: int,
    limit: int,
) -> Iterator[tuple[float, int | None]]:
    """Yield each radius, in ascending order, with the fewest examples that meet a worst risk.

    The number of examples is None where `limit` is not enough.

    Args:
        worst_risk: Maps a radius and a context length to the worst risk.
        radii: The Wasserstein-2 radii of the shift.
        risk: The worst risk that is tolerated.
        baseline: The fewest examples to try.
        limit: The most examples to try.
    """
    failing = baseline - 1
    for radius in sorted(radii):
        needed = fewest_examples(functools.partial(worst_risk, radius), risk, limit, failing)
        failing = limit if needed is None else needed - 1  # A wider ball never needs fewer.
        yield radius, needed
