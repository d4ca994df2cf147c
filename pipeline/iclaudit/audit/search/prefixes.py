"""The search for the shortest prefix of a ranked list that works, by galloping and bisection."""

import math

import numpy as np

# An interpolated length stays this far from both ends, which keeps the worst case short.
_LEAST_STEP = 0.2


class PrefixBisection:
    """A source of prefix lengths to try, until the shortest that works is known.

    Lengths grow geometrically until one works, and then the gap to the longest failure is bisected.
    The caller runs the trials, so the same routine serves plain loops and generators.

    Args:
        too_short: A length that is known to fail.
        enough: A length that is known to work, if there is one.
        first: The length to start growing from. With None, bisection starts at once.
        growth: The factor by which a length grows after a failure.

    Example:
        bisection = PrefixBisection()
        while (length := bisection.next_length(len(rows))) is not None:
            bisection.record(length, works=works(rows[:length]))
        return bisection.enough
    """

    def __init__(
        self, too_short: int = 0, enough: int | None = None, first: int | None = 1, growth: int = 2
    ) -> None:
        self.too_short = too_short
        self.enough = enough
        self._growth = growth
        self._gallop: float = math.inf if first is None else first
        self._ceiling = math.inf
        self._progress_if_short = 0.0
        self._progress_if_enough: float | None = None

    @property
    def is_exact(self) -> bool:
        """Whether a working length is known, and the next shorter one is known to fail."""
        return self.enough is not None and self.enough - self.too_short <= 1

    def next_length(self, longest: int) -> int | None:
        """Return the length to try next, or None if there is nothing left to learn.

        Args:
            longest: The longest prefix that would still be of use to the caller.
        """
        if self.is_exact or longest <= self.too_short:
            return None
        if self.enough is None:
            length = int(min(self._gallop, self._ceiling, longest))
            return length if length > self.too_short else None
        return int(min(self._gallop, self._between(self.enough)))

    def _between(self, enough: int) -> int:
        """Return a length inside the gap: by linear interpolation if progress is known, or half."""
        share = 0.5
        if self._progress_if_enough is not None:
            rise = self._progress_if_enough - self._progress_if_short
            share = np.clip((1 - self._progress_if_short) / rise, _LEAST_STEP, 1 - _LEAST_STEP)
        length = self.too_short + math.ceil(share * (enough - self.too_short) - 0.5)
        return min(max(length, self.too_short + 1), enough - 1)

    def record(self, length: int, *, works: bool, progress: float | None = None) -> None:
        """Note the outcome of a trial.

        Args:
            length: The length that was tried.
            works: Whether the prefix met the goal.
            progress: The share of the way to the goal that it went, if that is known. It is below
                1 for a failure, and at least 1 for a success.
        """
        if works:
            self.enough, self._progress_if_enough, self._gallop = length, progress, math.inf
            return
        self.too_short, self._progress_if_short = length, max(progress or 0.0, 0.0)
        if math.isfinite(self._gallop):
            self._gallop = max(self._growth * length, length + 1)

    def retreat(self, length: int) -> None:
        """Note that the model failed to run on a prefix of this `length`, and try a shorter one."""
        self._ceiling = length - 1
        self._gallop = (self.too_short + length) // 2
