"""A bound on how far k rows can move a least-squares prediction, with its gradient.

Let F(t) be the least value of `loss(w) - 2 t (query . w)`. The loss is quadratic, so on any table
the prediction is `(F(-t) - F(t)) / 4t`. After an edit, F(-t) is at most its value at any `witness`
fit, and F(t) is at least its clean value less one term for each edited row. So each row gets a
score, and k rows do at most the k highest. Every witness and every t > 0 give a true bound.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.families.linear.rows.base import Base
from iclaudit.audit.families.linear.rows.region import Region
from iclaudit.tables.context import Floats, Indices

_OF_EACH_ROW = ("label", "point", "residual", "pull", "share", "step_share")


@dataclasses.dataclass(frozen=True, eq=False)
class Sites:
    """The rows that may be edited, each standing for `count` alike.

    `region` holds what a row may become, and is None for a drop. The rest is of the old row, and 0
    for an added one. `share` is its share (see `crowding`), and `step_share` that of the step from
    it to the new row.
    """

    count: Floats
    label: Floats
    point: Floats
    residual: Floats
    pull: Floats
    share: Floats
    step_share: Floats
    region: Region | None

    def take(self, rows: Indices, count: Floats) -> "Sites":
        own = {name: getattr(self, name)[rows] for name in _OF_EACH_ROW}
        return Sites(count=count, region=self.region and self.region.take(rows), **own)


class Scores(NamedTuple):
    """`value` includes `give * imbalance²`, which is all that depends on the old row's share."""

    value: Floats
    imbalance: Floats
    give: Floats
    new_miss: Floats
    size: Floats  # Of the terms that `value` sums.


class Certificate:
    """For one side of one query. Its `settings` are the witness, t, and a logit.

    The logit divides the clean loss's curvature between the rows that go and those that come.
    Labels are in units of their spread, and the query has length 1.
    """

    def __init__(self, clean: Base, base: Base, query: int, side: Side) -> None:
        self.clean = clean
        self.base = base
        self.threat = clean.question.threat
        raw = side.of(self.threat.context.y)
        self._centre = raw[0] + (raw - raw[0]).mean()
        self._unit = float(standard_deviation(raw)) or 1.0
        labels = self._scaled(raw)
        kept = labels * base.kept
        length = float(np.linalg.norm(clean.points[query]))
        self._point, self._base_point = clean.points[query] / length, base.points[query] / length
        self._weights, self._base_weights = clean.rows.T @ labels, base.rows.T @ kept
        # F(-t) is taken on all rows and F(t) on the base's. Their losses and predictions differ so.
        self._total = float(labels @ labels)
        self._extra_loss = self._total - self._weights @ self._weights
        self._extra_loss -= kept @ kept - self._base_weights @ self._base_weights
        self._offset = self._base_point @ self._base_weights - self._point @ self._weights

        self.need = (side.need - side.rounding) / self._unit / length
        coarseness = np.spacing(np.abs(raw).max()) / self._unit
        errors = clean.errors[query] + base.errors[query]
        self.tolerance = float(1e-12 + 4 * coarseness + 4 * errors / length)
        self.sites = self._sites(side, labels)

    def _scaled(self, values: Floats) -> Floats:
        return np.asarray((values - self._centre) / self._unit)

    def _sites(self, side: Side, labels: Floats) -> Sites:
        threat = self.threat
        base = self.base
        region = base.region
        if region is not None:
            old = np.full(1, np.nan) if threat.adds else threat.context.y
            ends = label_extremes(side, threat.limits, old)
            ends = ends if threat.pool is None else (threat.pool.y, threat.pool.y)
            region = region.labelled(*(self._scaled(side.of(end)) for end in ends))
        if region is not None and threat.adds:
            none = np.zeros(len(region.middle))
            point = np.zeros((len(none), len(self._weights)))
            count = none + (np.inf if threat.pool is None else 1)
            return Sites(count, none, point, none, none, none, none, region)
        residual = (labels - base.rows @ self._base_weights) * base.kept
        pull = base.rows @ self._base_point * base.kept
        none = np.zeros(len(labels))
        return Sites(none + 1, labels, self.clean.rows, residual, pull, none, none, region)

    def with_shares(self, rows: int, weights: Floats) -> list[Sites]:
        """The sites with each kind of share that holds for any `rows` of them, rounded up.

        Any positive `weights` will do (see `SubsetLeverageBound.shares`).
        """
        sites = self.sites
        margin = self.tolerance
        if self.threat.places_rows:
            # (step . e)² is at most |step|² |e|², so each of k steps may take a k-th of |e|².
            step_share = rows * self.base.travel * (1 + margin) + margin
            sites = dataclasses.replace(sites, step_share=step_share)
            if self.threat.adds:
                return [sites]
        even = np.full(len(sites.count), self.base.crowding.even_share(rows))
        uneven = self.base.crowding.shares(weights, rows)
        choices = [(share + margin) * (1 + margin) for share in (uneven, even)]
        if not self.threat.adds:
            return [dataclasses.replace(sites, share=share * self.base.kept) for share in choices]
        # A pool's row that brings a new direction may be fitted exactly, at no cost.
        outside = 0 if self.base.holds_region else np.inf
        return [dataclasses.replace(sites, step_share=share + outside) for share in choices]

    def start(self) -> Floats:
        t = max(len(self.threat.context) ** 0.5 / 2, self.need)
        witness = self._weights if self.threat.places_rows else self._weights - t * self._point
        return np.append(self.clean.witnesses.T @ witness, [t, -3.0])

    def _witness_and_t(self, settings: Floats) -> tuple[Floats, float]:
        return self.clean.witnesses @ settings[:-2], float(settings[-2])

    def _constant(self, witness: Floats, t: float) -> tuple[float, Floats, float]:
        """The part of 4t times the bound that no row owns, and its slopes in the witness and t.

        Unedited, the witness costs `|shift|²` more than the least loss, and F(t) is the least loss
        less `2t (prediction) + t² |query|²`. A move counts from the clean prediction.
        """
        shift = witness - self._weights
        square = self._base_point @ self._base_point
        along = self._point @ shift + self._offset
        value = self._extra_loss + shift @ shift + 2 * t * along + t**2 * square
        return value, 2 * (shift + t * self._point), 2 * (along + t * square)

    def _evaluate(self, settings: Floats, sites: Sites, rows: int) -> tuple[Scores, float, Floats]:
        witness, t = self._witness_and_t(settings)
        # The edited F(t) lies some e away from the clean one, which costs |e|². By the shares, that
        # pays each edited row `to_old a² / share + to_new s² / step_share`, where `a` is
        # `old row . e` and `s` is `step . e`. Each row may then choose its own `a` and `s`.
        is_split = sites.region is not None and not self.threat.adds
        to_new = 1 / (1 + np.exp(-settings[-1])) if is_split else float(self.threat.adds)
        to_old = 1 - to_new if is_split else 1.0

        # A row's residual is `miss` at the witness, and `residual` where the clean F(t) is reached.
        miss = sites.label - sites.point @ witness
        residual = sites.residual - t * sites.pull
        # The best `s` leaves the new row's loss at `stays (new_residual - a)²`.
        stays = to_new / (to_new + sites.step_share) if to_new else np.zeros_like(miss)
        # The old row's `(residual - a)²` goes. What is left is a parabola in `a`, whose least is
        # `stays new_residual² - residual² - give imbalance²`, if it opens upwards.
        curvature = to_old - sites.share * (1 - stays)
        give = np.where(curvature > 0, sites.share / curvature, np.inf)
        new_miss = new_residual = np.zeros_like(miss)
        if sites.region is not None:
            # The new row's two residuals are linear in its cells, so the worst cells can be found.
            pair = np.ones((sites.region.middle.shape[1], 2))
            pair[:-1, 0] = -self.clean.whiten @ witness
            pair[:-1, 1] = -self.base.whiten @ (self._base_weights + t * self._base_point)
            curve = (give * stays - 1) * stays
            cells = sites.region.highest(pair, curve, -2 * give * stays * residual)
            new_miss, new_residual = (cells @ pair).T
        imbalance = residual - stays * new_residual
        # The score is what the row adds to F(-t), `new_miss² - miss²`, less that least.
        plus = new_miss**2 + residual**2 + give * imbalance**2
        minus = miss**2 + stays * new_residual**2
        value = np.where(np.isfinite(plus + minus), plus - minus, np.inf)
        scores = Scores(value, imbalance, give, new_miss, plus + minus)

        # The attacker takes the highest scores, and none that is below 0.
        order = np.argsort(-value)
        count = np.minimum(sites.count[order], rows)
        taken = np.empty(len(order))
        taken[order] = np.clip(rows + count - np.cumsum(count), 0, count)
        taken[value <= 0] = 0
        total, by_witness, by_t = self._constant(witness, t)
        bound = float((total + taken @ value) / (4 * t))

        # The gradient only guides the tuning. The rows and their cells are held where they are.
        by_witness += 2 * (taken * miss) @ sites.point
        by_t -= 2 * (taken * (residual + give * imbalance)) @ sites.pull
        by_logit = 0.0
        if sites.region is not None:
            settled = new_residual + give * imbalance
            by_witness -= 2 * (taken * new_miss) @ cells[:, :-1] @ self.clean.whiten
            by_cells = (taken * stays * settled) @ cells[:, :-1]
            by_t += 2 * by_cells @ self.base.whiten @ self._base_point
            by_share = give * imbalance**2 / curvature * to_new - settled**2 * stays * (1 - stays)
            by_logit = to_old * (taken @ by_share) if is_split else 0.0
        slope = np.append(by_witness @ self.clean.witnesses, [by_t - 4 * bound, by_logit])
        return scores, bound if t > 0 and np.isfinite(bound) else np.inf, slope / (4 * t)

    def bound(self, settings: Floats, sites: Sites, rows: int) -> tuple[float, Floats]:
        """The most that so many rows can do, but for rounding, and its gradient."""
        return self._evaluate(settings, sites, rows)[1:]

    def check(self, settings: Floats, sites: Sites, rows: int) -> tuple[Scores, float, float]:
        """The scores, the bound, and how many rows these scores show to be too few.

        `sites` must come from `with_shares(rows)`. The number is proved up to `rows`, for which
        those shares hold, and is a guess beyond it.
        """
        scores, bound, _ = self._evaluate(settings, sites, rows)
        if not np.isfinite(bound):
            return scores, bound, 0
        # The terms are squares. Their roots sum to `size` at most, and are out by `error` in all.
        witness, t = self._witness_and_t(settings)
        norms = [self._total**0.5, *map(np.linalg.norm, (witness, t * self._base_point)), t]
        size = float(sum(norms) + (rows * scores.size.max()) ** 0.5)
        error = self.tolerance * size * (1 + scores.give.max()) ** 0.5
        # Rows whose scores sum to less than this cannot meet the goal.
        spare = 4 * t * self.need - self._constant(witness, t)[0] - error * (4 * size + error)
        if not spare > 0:
            return scores, bound, 0
        values = np.sort(np.maximum(scores.value, 0))[::-1]
        if np.isinf(sites.count[0]):  # Each added row may be the worst one.
            return scores, bound, float(np.ceil(spare / values[0]) - 1)
        return scores, bound, int(np.searchsorted(np.cumsum(values), spare))
