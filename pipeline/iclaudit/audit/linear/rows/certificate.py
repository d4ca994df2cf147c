"""A bound on how far k rows can move a least-squares prediction, with its gradient.

Let F(t) be the least value of `loss(w) - 2 t (query . w)`. On any table the prediction is
`(F(-t) - F(t)) / 4t`. F(-t) is at most its value at any `witness` fit. F(t) is at least its clean
value less one term for each edited row, once the rows have shares (see `crowding`). So each row
gets a score, and k rows do at most the k highest. Every witness and t give a true bound.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.design import deviation
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.linear.rows.base import Base
from iclaudit.audit.linear.rows.region import Region
from iclaudit.tables.context import Floats, Indices


@dataclasses.dataclass(frozen=True, eq=False)
class Sites:
    """The edits of one row, each standing for `count` alike. A new row has 0 for its old parts.

    `share` is the old row's, and `new_share` that of the step from it to the new one.
    """

    count: Floats
    label: Floats
    point: Floats
    residual: Floats
    pull: Floats
    share: Floats
    new_share: Floats
    region: Region | None

    def take(self, rows: Indices, count: Floats) -> "Sites":
        parts = (self.label, self.point, self.residual, self.pull, self.share, self.new_share)
        label, point, residual, pull, share, new_share = (part[rows] for part in parts)
        region = self.region and self.region.take(rows)
        return Sites(count, label, point, residual, pull, share, new_share, region)


class Scores(NamedTuple):
    """`value` includes `gain * lever²`, which is all that depends on the old row's share."""

    value: Floats
    lever: Floats
    gain: Floats
    new_miss: Floats
    size: Floats  # Of the terms that `value` sums.


class Certificate:
    """For one side of one query. Its `settings` are the witness, t, and a logit.

    The logit divides the clean loss's curvature between the rows that go and those that come.
    Labels are in units of their spread, and the query has length 1.
    """

    def __init__(self, clean: Base, base: Base, query: int, side: Side) -> None:
        self.clean, self.base, self.threat = clean, base, clean.question.threat
        raw = side.of(self.threat.context.y)
        self._centre, self._unit = raw[0] + (raw - raw[0]).mean(), float(deviation(raw)) or 1.0
        labels, length = self._scaled(raw), float(np.linalg.norm(clean.points[query]))
        self._point, self._base_point = clean.points[query] / length, base.points[query] / length
        kept = labels * base.kept
        self._weights, self._base_weights = clean.rows.T @ labels, base.rows.T @ kept
        self._total = float(labels @ labels)
        self._lost = self._total - self._weights @ self._weights
        self._lost -= kept @ kept - self._base_weights @ self._base_weights
        self._offset = self._base_point @ self._base_weights - self._point @ self._weights

        self.need = (side.need - side.rounding) / self._unit / length
        coarseness = np.spacing(np.abs(raw).max()) / self._unit
        errors = clean.errors[query] + base.errors[query]
        self.tolerance = float(1e-12 + 4 * coarseness + 4 * errors / length)
        self.sites = self._sites(side, labels)

    def _scaled(self, values: Floats) -> Floats:
        return np.asarray((values - self._centre) / self._unit)

    def _sites(self, side: Side, labels: Floats) -> Sites:
        threat, base, region = self.threat, self.base, self.base.region
        if region is not None:
            old = np.full(1, np.nan) if threat.adds else threat.context.y
            ends = label_extremes(side, threat.limits, old)
            ends = ends if threat.pool is None else (threat.pool.y, threat.pool.y)
            region = region.labelled(*(self._scaled(side.of(end)) for end in ends))
        if region is not None and threat.adds:
            none, point = np.zeros(len(region.middle)), np.zeros((len(region.middle), 1))
            count = none + (np.inf if threat.pool is None else 1)
            return Sites(count, none, point * self._weights, none, none, none, none, region)
        residual = (labels - base.rows @ self._base_weights) * base.kept
        pull, none = base.rows @ self._base_point * base.kept, np.zeros(len(labels))
        return Sites(none + 1, labels, self.clean.rows, residual, pull, none, none, region)

    def start(self) -> Floats:
        tilt = max(len(self.threat.context) ** 0.5 / 2, self.need)
        witness = self._weights - tilt * self._point * (not self.threat.places_rows)
        return np.append(self.clean.slopes.T @ witness, [tilt, -3.0])

    def _constant(self, witness: Floats, tilt: float) -> tuple[float, Floats, float]:
        """The part of the bound that no row owns, and its slopes in the witness and in t."""
        shift, square = witness - self._weights, self._base_point @ self._base_point
        along = self._point @ shift + self._offset
        value = self._lost + shift @ shift + 2 * tilt * along + tilt**2 * square
        return value, 2 * (shift + tilt * self._point), 2 * (along + tilt * square)

    def _evaluate(self, settings: Floats, sites: Sites, rows: int) -> tuple[Scores, float, Floats]:
        witness, tilt = self.clean.slopes @ settings[:-2], float(settings[-2])
        is_split = sites.region is not None and not self.threat.adds
        to_new = 1 / (1 + np.exp(-settings[-1])) if is_split else float(self.threat.adds)
        to_old = 1 - to_new if is_split else 1.0

        # Residuals at the witness are `miss`, and at the clean minimum for t they are `tilted`.
        miss, tilted = sites.label - sites.point @ witness, sites.residual - tilt * sites.pull
        left = to_new / (to_new + sites.new_share) if to_new else np.zeros_like(miss)
        room = to_old - sites.share * (1 - left)
        gain = np.where(room > 0, sites.share / room, np.inf)
        new_miss = new_tilted = np.zeros_like(miss)
        if sites.region is not None:
            pair = np.ones((sites.region.middle.shape[1], 2))
            pair[:-1, 0] = -self.clean.whiten @ witness
            pair[:-1, 1] = -self.base.whiten @ (self._base_weights + tilt * self._base_point)
            cells = sites.region.highest(pair, (gain * left - 1) * left, -2 * gain * left * tilted)
            new_miss, new_tilted = (cells @ pair).T
        lever = tilted - left * new_tilted
        up, down = new_miss**2 + tilted**2 + gain * lever**2, miss**2 + left * new_tilted**2
        value = np.where(np.isfinite(up + down), up - down, np.inf)
        scores = Scores(value, lever, gain, new_miss, up + down)

        order = np.argsort(-value)
        count, taken = np.minimum(sites.count[order], rows), np.empty(len(order))
        taken[order] = np.clip(rows + count - np.cumsum(count), 0, count)
        taken[value <= 0] = 0
        total, by_witness, by_tilt = self._constant(witness, tilt)
        bound = float((total + taken @ value) / (4 * tilt))
        by_witness += 2 * (taken * miss) @ sites.point
        by_tilt -= 2 * (taken * (tilted + gain * lever)) @ sites.pull
        by_logit = 0.0
        if sites.region is not None:
            settled = new_tilted + gain * lever
            by_witness -= 2 * (taken * new_miss) @ cells[:, :-1] @ self.clean.whiten
            by_cells = (taken * left * settled) @ cells[:, :-1]
            by_tilt += 2 * by_cells @ self.base.whiten @ self._base_point
            by_share = gain * lever**2 / room * to_new - settled**2 * left * (1 - left)
            by_logit = is_split * to_old * (taken @ by_share)
        slope = np.append(by_witness @ self.clean.slopes, [by_tilt - 4 * bound, by_logit])
        return scores, bound if tilt > 0 and np.isfinite(bound) else np.inf, slope / (4 * tilt)

    def bound(self, settings: Floats, sites: Sites, rows: int) -> tuple[float, Floats]:
        """The most that so many rows can do, but for rounding, and its gradient."""
        return self._evaluate(settings, sites, rows)[1:]

    def check(self, settings: Floats, sites: Sites, rows: int) -> tuple[Scores, float, float]:
        """The scores, the bound, and how many rows these scores show to be too few.

        That number is proved up to `rows`, for which the shares hold, and a guess beyond it.
        """
        scores, bound, _ = self._evaluate(settings, sites, rows)
        if not np.isfinite(bound):
            return scores, bound, 0
        witness, tilt = self.clean.slopes @ settings[:-2], float(settings[-2])
        norms = [self._total**0.5, *map(np.linalg.norm, (witness, tilt * self._base_point)), tilt]
        size = float(sum(norms) + (rows * scores.size.max()) ** 0.5)
        error = self.tolerance * size * (1 + scores.gain.max()) ** 0.5
        spare = 4 * tilt * self.need - self._constant(witness, tilt)[0] - error * (4 * size + error)
        values = np.sort(np.maximum(scores.value, 0))[::-1]
        if not spare > 0:
            return scores, bound, 0
        if np.isinf(sites.count[0]):
            return scores, bound, float(np.ceil(spare / values[0]) - 1)
        return scores, bound, int(np.searchsorted(np.cumsum(values), spare))
