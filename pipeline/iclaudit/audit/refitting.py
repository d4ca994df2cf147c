"""The search for a model that can only be refitted, where every call is dear.

It finds the shortest working prefix of each plan, then tries to do with one row fewer by swapping
rows and cells.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np

from iclaudit.audit.case import Case, Edit
from iclaudit.audit.plans import Plan


class _OutOfCalls(Exception):  # noqa: N818
    pass


class RefitSearch:
    """`change` refits the model on an edit, and returns how far the prediction moved."""

    def __init__(self, case: Case, change: Callable[[Edit], float], calls: int, seed: int) -> None:
        self._case, self._change, self._calls = case, change, calls
        self._random = np.random.default_rng(seed)
        self._misses: list[tuple[float, Plan]] = []
        self.best: Plan | None = None

    def run(self, plans: Sequence[Plan]) -> Edit | None:
        with contextlib.suppress(_OutOfCalls):
            for plan in plans:
                self._shorten(plan)
            for plan in plans:
                if plan.jumpy and self.best:
                    self._scan(plan)
            while plans and self._rows_to_try(math.inf) >= 1:
                self._improve(plans)
        return self.best.edit if self.best else None

    def _rows_to_try(self, most: float) -> float:
        return min(most, len(self.best.edit.rows) - 1) if self.best else most

    def _gain(self, direction: int, edit: Edit) -> float:
        """The share of the move that an edit achieves. At 1 or more, it becomes the best so far."""
        if self._calls <= 0:
            raise _OutOfCalls
        self._calls -= 1
        share = self._change(edit) / self._case.move
        if not math.isfinite(share):
            return -math.inf
        if abs(share) >= 1:
            self.best = Plan(1 if share > 0 else -1, edit)
            return abs(share)
        self._misses.append((direction * share, Plan(direction, edit)))
        return direction * share

    def _shorten(self, plan: Plan) -> None:
        most = int(self._rows_to_try(len(plan.edit.rows)))
        count = most if self.best else min(most, 1 + len(self._case.y) // 50)
        short, short_gain = 0, 0.0
        while count and (gain := self._gain(plan.direction, plan.edit.first(count))) < 1:
            if count == most:
                return
            short, short_gain, count = count, max(gain, 0.0), min(most, 3 * count)
        while count - short > 1:
            # Interpolating takes fewer calls than halving, and the clip keeps the worst case short.
            share = np.clip((1 - short_gain) / (gain - short_gain), 0.2, 0.8)
            middle = int(np.clip(round(short + share * (count - short)), short + 1, count - 1))
            if (middle_gain := self._gain(plan.direction, plan.edit.first(middle))) >= 1:
                count, gain = middle, middle_gain
            else:
                short, short_gain = middle, max(middle_gain, 0.0)

    def _scan(self, plan: Plan) -> None:
        """Tries ever shorter prefixes while they come near. A forest does not respond smoothly."""
        for count in range(int(self._rows_to_try(len(plan.edit.rows))), 0, -1):
            if self._gain(plan.direction, plan.edit.first(count)) < 0.6 and count > 4:
                return

    def _improve(self, plans: Sequence[Plan]) -> None:
        """Tries one variation on the nearest miss that would beat the best edit."""
        most = self._rows_to_try(math.inf)
        fitting = [miss for miss in self._misses if len(miss[1].edit.rows) <= most]
        self._misses = sorted(fitting, key=lambda miss: miss[0])[-1:]
        base = self._misses[0][1] if self._misses else plans[0]
        if self.best and (not self._misses or self._random.random() < 0.2):
            # The best edit without one of its rows, most likely a late one.
            rows, cells = self.best.edit
            kept = np.arange(len(rows)) != int(len(rows) * self._random.random() ** 0.3)
            self._gain(self.best.direction, Edit(rows[kept], cells[kept]))
        elif self._case.labels_only or self._random.random() < 0.3:
            self._gain(base.direction, self._swapped(base, plans, most))
        else:
            self._gain(base.direction, self._retouched(base.edit))

    def _swapped(self, base: Plan, plans: Sequence[Plan], most: float) -> Edit:
        """Swaps some late rows for the first unused ones of a plan in the same direction."""
        alike = [plan.edit for plan in plans if plan.direction == base.direction] or [base.edit]
        donor, (rows, cells) = alike[self._random.integers(len(alike))], base.edit
        count = int(self._random.integers(1, len(rows) // 5 + 2))
        lateness = np.arange(1, len(rows) + 1) * self._random.random(len(rows))
        kept = np.sort(np.argsort(lateness)[: len(rows) - count])
        room = int(most) - len(kept) if self.best else count
        unused = np.flatnonzero(~np.isin(donor.rows, rows))[: 2 * room + 1]
        added = np.sort(self._random.permutation(unused)[:room])
        if not len(added):
            return self._retouched(base.edit)
        return Edit(
            np.append(rows[kept], donor.rows[added]), np.vstack([cells[kept], donor.cells[added]])
        )

    def _retouched(self, edit: Edit) -> Edit:
        """Shakes one editable column, in one row or in all."""
        column = self._random.choice(np.flatnonzero(self._case.limits.editable))
        rows = slice(None) if self._random.random() < 0.3 else self._random.integers(len(edit.rows))
        cells = edit.cells.copy()
        cells[rows, column] += self._case.spread[column] * self._random.standard_cauchy() * 1.5
        return self._case.allowed(edit.rows, cells)
