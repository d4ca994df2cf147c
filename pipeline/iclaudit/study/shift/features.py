"""The search for the worst shift of the features' distribution within a Wasserstein-2 ball.

Each row of a prompt, and its query, is an independent draw of that distribution. So risk is not
linear in the distribution, and no method is exact. The search finds the worst Gaussian that it can,
and compares it with shifts that spend the whole radius on scaling up a few rows.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import stats
from typing_extensions import override

from iclaudit.study.common.graphs import keeping_compilations, python_errors
from iclaudit.study.common.randomness import Stream, stream_seed
from iclaudit.study.shift import ascent
from iclaudit.study.shift.ascent import BLOCK_SIZE, unrestricted
from iclaudit.study.shift.distribution import Array, ShiftDistribution
from iclaudit.study.shift.result import ShiftResult, build_result
from iclaudit.study.shift.worst_case import WorstCase, check_radius
from iclaudit.study.tasks.prompts import relabelled
from iclaudit.support.errors import InputError

_FAR_SHARES = (1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 1024)
_SCREENING_DIVISOR = 8  # Each candidate is tried on this many times fewer draws.
# Between the last two shares, a risk that grows with the squared length gains the same, and one
# that grows with its fourth power gains four times as much. Gains below the floor are rounding.
_UNBOUNDED_GROWTH = 2.5
_ROUNDING_FLOOR = 1e-6


def _looks_unbounded(rise: float, rise_of_rarest: float) -> bool:
    """Return whether risk seems to grow faster than the squared norm of the shifted rows.

    If it does, moving ever fewer rows ever farther raises the risk without bound.

    Args:
        rise: The increase in risk when the whole radius is spent on a small share of the rows.
        rise_of_rarest: The increase when it is spent on a quarter as many rows.
    """
    return bool(rise_of_rarest > max(_UNBOUNDED_GROWTH * rise, _ROUNDING_FLOOR))


@dataclasses.dataclass(eq=False)
class FeatureWorstCase(WorstCase):
    """A solver for a learner's worst risk when the distribution of the features shifts.

    It takes the arguments of `WorstCase`, where `nominal` is the unshifted distribution of one
    row's features. Calling it with a Wasserstein-2 radius and a seed returns a `ShiftResult`.
    """

    def __post_init__(self) -> None:
        if self.method == "exact":
            raise InputError(
                "No method is exact for a shift of the features. Leave the method out, or use "
                '"mixture".'
            )
        super().__post_init__()
        self._predict = self._graph(lambda *prompt: self._model(*prompt))
        method = ascent.METHODS["ascent" if self.method == "mixture" else self.method]
        rows = self.tasks.length + 1  # The query's features shift too.
        self._ascend_features = self._graph(
            functools.partial(ascent.ascend, self._model, self.tasks, method, rows=rows)
        )

    def _tail_scalings(self, radius: float) -> Iterator[ShiftDistribution]:
        """Yield shifts that spend the whole `radius` on scaling up ever rarer, largest rows.

        A row is F z, and those with |z|^2 > t are scaled by 1 + a. That costs
        a^2 E[|F z|^2; |z|^2 > t] = a^2 |F|^2 P(chi-squared > t), with d + 2 degrees of freedom (see
        `ShiftDistribution.moments`). Setting the cost to radius^2 gives a.
        """
        mean, factor = map(np.asarray, self.nominal)
        for share in _FAR_SHARES:
            threshold = stats.chi2.isf(share, len(mean))
            weight = np.sum(factor**2) * stats.chi2.sf(threshold, len(mean) + 2)
            far = factor * (1 + radius / weight**0.5)
            yield ShiftDistribution.of(share, [mean, mean], [factor, far], "features")

    def _block_risks(self, rows: ShiftDistribution, seed: int, blocks: range) -> Array:
        """Estimate the risk on each of `blocks` of prompts whose features are drawn from `rows`.

        A rare query may hold most of the risk, so the queries are stratified: each part of the
        mixture is scored on queries of its own, and weighted by its share.
        """
        risks = np.zeros(len(blocks))
        for index, block in enumerate(blocks):
            prompts = self.tasks.sample(stream_seed(seed, Stream.SHIFT_SCORE, block), BLOCK_SIZE)
            generator = np.random.default_rng([seed % 2**32, block])
            context = rows.moved(generator.normal(size=prompts.x.shape))
            query_seed = int(generator.integers(2**31))
            for part in rows.parts:
                x = np.concatenate([context, part.sample(BLOCK_SIZE, query_seed)[:, None]], axis=1)
                shifted = relabelled(prompts, x=tf.constant(x, tf.float32))
                errors = np.asarray(self._predict(*shifted[:3]) - shifted.label, np.float64)
                risks[index] += part.share * np.mean(errors**2)
        return risks

    @override
    @python_errors()
    @keeping_compilations()
    def __call__(self, radius: float, seed: int = 0) -> ShiftResult:
        check_radius(radius)

        def single_gaussian(gaussian: Any) -> ShiftDistribution:
            mean, factor = map(np.asarray, gaussian)
            return ShiftDistribution.of(0.0, [mean, mean], [factor, factor], "features")

        # Candidates are compared on other blocks than those that score the winner, so that the
        # choice does not bias the result.
        scoring = range(max(2, -(-self.samples // BLOCK_SIZE)))
        screening = range(len(scoring), len(scoring) + max(len(scoring) // _SCREENING_DIVISOR, 4))
        nominal = worst = single_gaussian(self.nominal)
        unbounded = False
        if radius:
            size, steps = tf.constant(radius, tf.float32), tf.constant(self.steps)
            key, prompts = tf.constant(seed), ascent.prompts_per_step(self.steps, self.samples)
            worst = single_gaussian(
                self._ascend_features(self.nominal, size, key, steps, prompts, unrestricted())
            )
        if radius and self.method == "mixture":
            candidates = [nominal, worst, *self._tail_scalings(radius)]
            risks = np.array([self._block_risks(c, seed, screening).mean() for c in candidates])
            worst = candidates[1 + int(np.argmax(risks[1:]))]
            unbounded = worst is candidates[-1] and _looks_unbounded(*(risks[-2:] - risks[0]))
            usual_length = float(tf.norm(self.nominal.factor))
            if unbounded and radius < usual_length:
                # The rises of a small shift may be chance, so a large one must show the same.
                rarest = list(self._tail_scalings(usual_length))[-2:]
                far = np.array([self._block_risks(c, seed, screening).mean() for c in rarest])
                unbounded = _looks_unbounded(*(far - risks[0]))
        self.met_unbounded |= bool(unbounded)
        before, after = (self._block_risks(each, seed, scoring) for each in (nominal, worst))
        return build_result(before, after, worst, radius, self.method, unbounded=bool(unbounded))
