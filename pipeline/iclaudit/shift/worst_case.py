"""A learner's worst risk within a ball: find the distribution, then score it on fresh draws."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.config.base import DEFAULT_SHIFT_SAMPLES, DEFAULT_SHIFT_STEPS, MAX_SHIFT_SAMPLES
from iclaudit.learners.base import Learner, LinearInLabels, check_fits, is_traceable, prefers_xla
from iclaudit.shift import ascent, exact
from iclaudit.shift.ball import Gaussian
from iclaudit.support import statistics
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.graphs import as_graph, python_errors
from iclaudit.support.randomness import Stream, stream_seed
from iclaudit.tasks.gaussian import GaussianTasks

_BLOCK = 256
MAX_RADIUS = 1e3
Count: TypeAlias = "tf.Tensor | int"


class Scored(NamedTuple):
    """The worst distribution, and its risk beside the nominal one on each block of draws."""

    worst: Gaussian
    nominal_risks: tf.Tensor
    worst_risks: tf.Tensor


@dataclasses.dataclass(frozen=True)
class ShiftResult:
    """Risks include the label noise. The errors are 95% margins from sampling prompts.

    `exact` means that no distribution in the ball is worse, up to that error. Otherwise the
    distribution was found by ascent, and the true worst risk may be larger.
    """

    nominal_risk: float
    worst_risk: float
    worst_risk_margin: float
    rise: float
    rise_margin: float
    exact: bool
    mean: NDArray[np.float32]
    covariance: NDArray[np.float32]


def default_method(learner: Learner) -> str:
    return "exact" if isinstance(learner, LinearInLabels) else "ascent"


@dataclasses.dataclass(frozen=True, eq=False)
class WorstCase:
    """One learner on one family of tasks. Its graphs are reused from radius to radius."""

    learner: Learner
    tasks: GaussianTasks
    nominal: Gaussian
    method: str
    samples: int = DEFAULT_SHIFT_SAMPLES
    steps: int = DEFAULT_SHIFT_STEPS

    def __post_init__(self) -> None:
        known = ["exact", *ascent.METHODS]
        if self.method not in known:
            raise InputError(f"Unknown method {self.method!r}. {suggest(self.method, known)}")
        if self.method == "exact" and not isinstance(self.learner, LinearInLabels):
            raise InputError("The exact method needs a learner that is linear in the labels.")
        if not 1 <= self.samples <= MAX_SHIFT_SAMPLES:
            raise InputError(f"samples must be from 1 to {MAX_SHIFT_SAMPLES:,}.")
        check_fits(self.learner, self.tasks.length, self.tasks.dimension)

    def _each_block(
        self, function: Callable[..., Any], seed: tf.Tensor, samples: Count, output: Any
    ) -> Any:
        blocks = tf.range(tf.maximum(2, -(-samples // _BLOCK)))
        return tf.map_fn(
            lambda block: function(stream_seed(seed, Stream.SHIFT_SCORE, block), _BLOCK),
            blocks,
            fn_output_signature=output,
            parallel_iterations=1,
        )

    def _risks(self, weights: Gaussian, seed: tf.Tensor, samples: Count) -> tf.Tensor:
        risk = functools.partial(ascent.sampled_risk, self.learner, self.tasks, weights)
        return self._each_block(risk, seed, samples, tf.float32)

    def _quadratics(self, seed: tf.Tensor, samples: Count) -> Any:
        assert isinstance(self.learner, LinearInLabels)
        quadratic = functools.partial(exact.sampled_quadratic, self.learner, self.tasks)
        return self._each_block(quadratic, seed, samples, exact.Quadratic(tf.float64, tf.float64))

    def _solve(self, blocks: exact.Quadratic, radius: tf.Tensor) -> Scored:
        worst = exact.worst_distribution(tf.reduce_mean(blocks.matrix, 0), self.nominal, radius)
        return Scored(worst, blocks.risk(self.nominal), blocks.risk(worst))

    def _ascend(self, radius: tf.Tensor, seed: tf.Tensor, steps: Count) -> Gaussian:
        method = ascent.METHODS[self.method]
        return ascent.ascend(self.learner, self.tasks, method, self.nominal, radius, seed, steps)

    def in_graph(self, radius: tf.Tensor, seed: tf.Tensor, steps: Count, samples: Count) -> Scored:
        """The whole computation as plain ops, for a SavedModel, whose caller sets the effort."""
        if self.method == "exact":
            return self._solve(self._quadratics(seed, samples), radius)
        worst = self._ascend(radius, seed, steps)
        # One loop over both distributions keeps a second copy of the learner out of the graph.
        pair = tf.nest.map_structure(lambda *both: tf.stack(both), self.nominal, worst)
        risks = tf.map_fn(
            lambda each: self._risks(each, seed, samples), pair, fn_output_signature=tf.float32
        )
        return Scored(worst, risks[0], risks[1])

    @functools.cached_property
    def _compiled(self) -> dict[str, Callable[..., Any]]:
        xla = prefers_xla(self.learner)
        parts: dict[str, Callable[..., Any]] = {
            "ascend": self._ascend,
            "risks": self._risks,
            "quadratics": self._quadratics,
        }
        if not is_traceable(self.learner):
            return parts
        return {name: as_graph(f, xla=xla) for name, f in parts.items()}

    @functools.cached_property
    def _baselines(self) -> dict[int, tf.Tensor]:
        """For each seed, the part of the work that does not depend on the radius."""
        return {}

    @python_errors()
    def __call__(self, radius: float, seed: int = 0) -> ShiftResult:
        if not 0 <= radius <= MAX_RADIUS:
            raise InputError(f"radius must be from 0 to {MAX_RADIUS:g}, not {radius}.")
        run, key, size = self._compiled, tf.constant(seed), tf.constant(radius, tf.float32)
        is_exact = self.method == "exact"
        if seed not in self._baselines:
            baseline = (
                run["quadratics"] if is_exact else functools.partial(run["risks"], self.nominal)
            )
            self._baselines[seed] = baseline(key, self.samples)
        if is_exact:
            scored = self._solve(self._baselines[seed], size)
        else:
            worst = run["ascend"](size, key, self.steps) if radius else self.nominal
            scored = Scored(worst, self._baselines[seed], run["risks"](worst, key, self.samples))

        nominal = statistics.mean(scored.nominal_risks)
        worst_risk = statistics.mean(scored.worst_risks)
        # Both risks come from the same draws, so their difference is far surer than either.
        rise = statistics.mean(scored.worst_risks - scored.nominal_risks)
        return ShiftResult(
            nominal_risk=nominal.value,
            worst_risk=worst_risk.value,
            worst_risk_margin=worst_risk.high - worst_risk.value,
            rise=rise.value if math.isfinite(nominal.value) else math.inf,
            rise_margin=rise.high - rise.value,
            exact=is_exact,
            mean=scored.worst.mean.numpy(),
            covariance=scored.worst.covariance.numpy(),
        )
