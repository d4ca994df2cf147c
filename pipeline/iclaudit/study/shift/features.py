"""The worst shift of the features' distribution. Each row and the query are drawn from it.

Rows are drawn one by one, so risk is not linear in their distribution, and nothing is exact. The
search takes the worst Gaussian that it finds, and sets beside it shifts that spend the whole radius
on making a few rows far longer.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats

from iclaudit.study.common.graphs import keeping_compilations, python_errors
from iclaudit.study.common.randomness import Stream, stream_seed
from iclaudit.study.shift import ascent
from iclaudit.study.shift.ascent import BLOCK, everywhere
from iclaudit.study.shift.distribution import Array, ShiftDistribution
from iclaudit.study.shift.result import ShiftResult, summarised
from iclaudit.study.shift.worst_case import WorstCase, check_radius
from iclaudit.study.tasks.prompts import relabelled
from iclaudit.support.errors import InputError

_FAR_SHARES = (1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 1024)
_SCREENING = 8  # Each candidate is tried on this many times fewer draws.
# Between the last two shares, a risk that grows with the squared length gains the same, and one
# that grows with its fourth power gains four times as much. Gains below the floor are rounding.
_GROWTH = 2.5
_FLOOR = 1e-6


def _outgrows(rise: float, rise_of_rarest: float) -> bool:
    """Returns whether risk grows faster than the squared length, between the last two shares."""
    return bool(rise_of_rarest > max(_GROWTH * rise, _FLOOR))


@dataclasses.dataclass(eq=False)
class WorstFeatures(WorstCase):
    def __post_init__(self) -> None:
        if self.method == "exact":
            raise InputError("No method is exact for a shift of the features.")
        super().__post_init__()
        self._predict = self._graph(lambda *prompt: self._model(*prompt))
        method = ascent.METHODS["ascent" if self.method == "mixture" else self.method]
        rows = self.tasks.length + 1
        self._climb = self._graph(
            functools.partial(ascent.ascend, self._model, self.tasks, method, rows=rows)
        )

    def _lengthened(self, radius: float) -> Iterator[ShiftDistribution]:
        """For each share, the longest rows are scaled by the one factor that spends the radius."""
        mean, factor = map(np.asarray, self.nominal)
        for share in _FAR_SHARES:
            threshold = stats.chi2.isf(share, len(mean))
            # What those rows add to the mean of |factor z|^2.
            weight = np.sum(factor**2) * stats.chi2.sf(threshold, len(mean) + 2)
            far = factor * (1 + radius / weight**0.5)
            yield ShiftDistribution.of(share, [mean, mean], [factor, far], "features")

    def _block_risks(self, rows: ShiftDistribution, seed: int, blocks: range) -> Array:
        """A rare query may hold most of the risk, so each part's queries are scored apart."""
        risks = np.zeros(len(blocks))
        for place, block in enumerate(blocks):
            prompts = self.tasks.sample(stream_seed(seed, Stream.SHIFT_SCORE, block), BLOCK)
            generator = np.random.default_rng([seed % 2**32, block])
            context = rows.moved(generator.normal(size=prompts.x.shape))
            query_seed = int(generator.integers(2**31))
            for part in rows.parts:
                x = np.concatenate([context, part.sample(BLOCK, query_seed)[:, None]], axis=1)
                shifted = relabelled(prompts, x=tf.constant(x, tf.float32))
                errors = np.asarray(self._predict(*shifted[:3]) - shifted.label, np.float64)
                risks[place] += part.share * np.mean(errors**2)
        return risks

    @python_errors()
    @keeping_compilations()
    def __call__(self, radius: float, seed: int = 0) -> ShiftResult:
        check_radius(radius)

        def alone(gaussian: Any) -> ShiftDistribution:
            mean, factor = map(np.asarray, gaussian)
            return ShiftDistribution.of(0.0, [mean, mean], [factor, factor], "features")

        scoring = range(max(2, -(-self.samples // BLOCK)))
        screening = range(len(scoring), len(scoring) + max(len(scoring) // _SCREENING, 4))
        nominal = worst = alone(self.nominal)
        unbounded = False
        if radius:
            size, steps = tf.constant(radius, tf.float32), tf.constant(self.steps)
            key, prompts = tf.constant(seed), ascent.prompts_per_step(self.steps, self.samples)
            worst = alone(self._climb(self.nominal, size, key, steps, prompts, everywhere()))
        if radius and self.method == "mixture":
            candidates = [nominal, worst, *self._lengthened(radius)]
            risks = np.array([self._block_risks(c, seed, screening).mean() for c in candidates])
            worst = candidates[1 + int(np.argmax(risks[1:]))]
            unbounded = worst is candidates[-1] and _outgrows(*(risks[-2:] - risks[0]))
            if unbounded and radius < (usual_length := float(tf.norm(self.nominal.factor))):
                # The rises of a small shift may be chance, so a large one must show the same.
                rarest = list(self._lengthened(usual_length))[-2:]
                far = np.array([self._block_risks(c, seed, screening).mean() for c in rarest])
                unbounded = _outgrows(*(far - risks[0]))
        self.met_unbounded |= bool(unbounded)
        before, after = (self._block_risks(each, seed, scoring) for each in (nominal, worst))
        return summarised(before, after, worst, radius, self.method, unbounded=bool(unbounded))
