"""Looks for the settings and shares with which a certificate rules out the most rows.

Any choice of these gives a true bound. The proof rests on two things here: `_try` checks all the
sites and not a sample, and `too_few` believes no count beyond the rows that were tried.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from iclaudit.audit.families.linear.rows.certificate import Certificate, Scores, Sites
from iclaudit.tables.context import Floats

_PASSES = 6
_CALLS = 30
_TRIES = 8
_IDLE = 0.01
_PRECISION = 0.02
_LOGITS = (-7.0, -1.5)


class Tuner:
    def __init__(self, certificate: Certificate) -> None:
        self._certificate = certificate
        self._threat = certificate.threat
        self._settings = certificate.start()
        self._weights = np.ones(len(certificate.sites.count))
        self._scores: Scores | None = None
        scales = np.append(np.full(len(self._settings) - 1, self._settings[-2]), 10)
        self._first_inverse = np.diag(scales**2) / (30 * certificate.need)
        self._inverse_hessian = self._first_inverse

    def too_few(self, known: int, most: int, start: int) -> int:
        """The most rows that are proved too few, from `known` to `most`."""
        failed = most + 1
        rows = min(max(start, known + 1), most)
        while failed - known > max(1, _PRECISION * known):
            before = self._weights, self._scores
            shown = self._try(rows)
            if shown < rows and known:  # What suits too many rows is a poor start for fewer.
                self._weights, self._scores = before
            known = max(known, int(min(shown, rows)))
            failed = rows if shown < rows else failed
            if failed > most:
                rows = int(min(max(2 * rows, math.sqrt(rows * min(shown, most))), most))
            else:
                rows = max(round(math.sqrt(max(known, 0.5) * failed)), known + 1)
        return known

    def _try(self, rows: int) -> float:
        certificate = self._certificate
        shown = 0.0
        before = math.inf
        self._inverse_hessian = self._inverse_hessian + 0.01 * self._first_inverse
        for passes_left in range(_PASSES)[::-1]:
            sites = self._best_sites(rows, is_new=math.isinf(before))
            self._scores, bound, count = certificate.check(self._settings, sites, rows)
            shown = max(shown, count)
            is_slow = (before - bound) * min(passes_left, 3) < bound - certificate.need
            # The shares take a pass to catch up with the settings, so the first may lose ground.
            is_warm = passes_left < _PASSES - (1 if self._threat.adds or rows == 1 else 2)
            if shown >= rows or (is_warm and (is_slow or math.isinf(bound))):
                break
            before = bound
            function = functools.partial(certificate.bound, sites=self._sample(sites), rows=rows)
            self._settings, self._inverse_hessian = _descend(
                function, self._settings, self._inverse_hessian, 0.98 * certificate.need
            )
        return shown

    def _sample(self, sites: Sites) -> Sites:
        """The sites with the highest scores, and ever fewer to stand for those further down."""
        size = 250 if self._threat.places_rows else 1500
        if len(sites.count) <= size:
            return sites
        if self._scores is None:
            order = np.argsort(-sites.share)
            cuts = np.linspace(0, 1, size)
        else:
            order = np.argsort(-self._scores.value)
            cuts = np.geomspace(0.01, 1.01, size) - 0.01
        edges = np.unique(np.maximum(cuts * len(order), np.arange(size)).round().astype(np.intp))
        chosen = np.append(order[(edges[:-1] + edges[1:]) // 2], sites.share.argmax())
        return sites.take(chosen, np.append(np.diff(edges), 1e-9))

    def _best_sites(self, rows: int, *, is_new: bool) -> Sites:
        """The sites with whichever shares give the lowest bound. A new try also picks the logit."""
        if self._threat.adds and self._threat.places_rows:  # There is nothing to choose.
            return self._certificate.with_shares(rows, self._weights)[0]
        self._weights = self._reweighed(rows)
        options = self._certificate.with_shares(rows, self._weights)
        logits = [self._settings[-1]]
        if is_new and self._threat.changes_features:
            logits += _LOGITS
        trials = [
            (self._certificate.bound(settings, sample, rows)[0], option, settings)
            for option, sample in zip(options, map(self._sample, options), strict=True)
            for settings in (np.append(self._settings[:-1], logit) for logit in logits)
        ]
        _, sites, self._settings = min(trials, key=lambda trial: trial[0])
        return sites

    def _reweighed(self, rows: int) -> Floats:
        """Weights that give small shares to rows with high scores, at the cost of the others."""
        crowding = self._certificate.base.crowding
        scores = self._scores
        weights = self._weights
        own = crowding.leverage
        if scores is not None and rows > 1:
            value = np.where(np.isfinite(scores.value), scores.value, 0)
            cut = max(np.partition(value, -rows)[-rows], 0)
            if self._threat.adds:
                weights = np.clip(1 - cut / scores.new_miss**2, 1e-3, 1)
            else:
                imbalance = np.abs(np.nan_to_num(scores.imbalance))
                # The further share that each row can bear before its score reaches the cut.
                spare = cut - value + np.nan_to_num(scores.give, posinf=0) * imbalance**2
                affordable = np.minimum(spare / (spare + imbalance**2), 0.99) - own
                affordable[~((spare > 0) & (affordable > 0))] = 0
                for _ in range(2):
                    others = crowding.neighbours(weights, rows)
                    chosen = (imbalance + others) / np.maximum(1 - own, 1e-6)
                    weights = np.fmin(chosen, others / affordable)
        return np.clip(np.nan_to_num(weights, nan=1.0), 1e-9, 1e9)


def _descend(
    function: Callable[[Floats], tuple[float, Floats]],
    point: Floats,
    inverse: Floats,
    enough: float,
) -> tuple[Floats, Floats]:
    """A lower point, and the new estimate of the inverse Hessian. It stops once below `enough`.

    This is BFGS with a weak Wolfe line search, which keeps going at kinks where libraries stop.
    """
    value, slope = function(point)
    calls = _CALLS
    idle = 0
    while calls > 0 and idle < 4 and enough <= value < np.inf:
        way = -inverse @ slope
        if not (rate := float(way @ slope)) < 0:
            break
        short, long = 0.0, np.inf  # Steps that are known to be too short, and too long.
        step = 1.0
        best = None
        for _ in range(_TRIES):
            calls -= 1
            new_value, new_slope = function(point + step * way)
            if not new_value <= value + 1e-4 * step * rate:
                long = step
            else:
                short = step
                best = new_value, new_slope
                if way @ new_slope >= 0.9 * rate or new_value < enough:
                    break
            step = 3 * step if long == np.inf else short + 0.3 * (long - short)
        if best is None:
            break
        moved = short * way
        turned = best[1] - slope
        # Steps that close next to none of the gap mean that it will not be closed.
        idle = idle + 1 if value - best[0] < _IDLE * (value - enough) else 0
        point = point + moved
        value, slope = best
        if (curve := moved @ turned) > 0:
            keep = np.eye(len(point)) - np.outer(moved, turned) / curve
            inverse = keep @ inverse @ keep.T + np.outer(moved, moved) / curve
    return point, inverse
