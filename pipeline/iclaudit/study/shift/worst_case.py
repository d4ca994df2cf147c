"""A learner's worst risk within a ball: find the distribution, then score it on fresh draws."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from iclaudit.study.common.graphs import as_graph, keeping_compilations, python_errors
from iclaudit.study.common.randomness import Stream, stream_seed
from iclaudit.study.config.base import DEFAULT_SHIFT_SAMPLES, DEFAULT_SHIFT_STEPS, MAX_SHIFT_SAMPLES
from iclaudit.study.learners.base import (
    Learner,
    LinearInLabels,
    check_fits,
    is_traceable,
)
from iclaudit.study.learners.traced import compiled_in_chunks
from iclaudit.study.shift import ascent, exact, mixture
from iclaudit.study.shift.ascent import BLOCK, Batch, Count, Region, everywhere
from iclaudit.study.shift.ball import Gaussian
from iclaudit.study.shift.distribution import ShiftDistribution
from iclaudit.study.shift.forms import FactorForm, Offset
from iclaudit.study.shift.mixture import Mixture
from iclaudit.study.shift.result import ShiftResult, summarised
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.support.errors import InputError, suggest

MAX_RADIUS = 1e3
_SCREENING = 16  # Each candidate of the search is tried on this many times fewer draws.
_tails = as_graph(mixture.tails, any_shape=True)


class Scored(NamedTuple):
    """The worst distribution, and its risk beside the nominal one on each block of draws."""

    worst: Mixture
    unbounded: tf.Tensor
    nominal_risks: tf.Tensor
    worst_risks: tf.Tensor


def check_radius(radius: float) -> None:
    if not 0 <= radius <= MAX_RADIUS:
        raise InputError(f"radius must be from 0 to {MAX_RADIUS:g}, not {radius}.")


def default_method(learner: Learner) -> str:
    return "exact" if isinstance(learner, LinearInLabels) else "mixture"


def _blocks(samples: Count) -> tf.Tensor:
    return tf.range(tf.maximum(2, -(-samples // BLOCK)))


def _each_block(
    function: Callable[..., Any], seed: tf.Tensor, blocks: tf.Tensor, output: Any = tf.float32
) -> Any:
    return tf.map_fn(
        lambda block: function(stream_seed(seed, Stream.SHIFT_SCORE, block)),
        blocks,
        fn_output_signature=output,
        parallel_iterations=1,
    )


@dataclasses.dataclass(eq=False)
class WorstCase:
    """One learner on one family of tasks. Its graphs are reused from radius to radius."""

    learner: Learner
    tasks: GaussianTasks
    nominal: Gaussian
    method: str
    samples: int = DEFAULT_SHIFT_SAMPLES
    steps: int = DEFAULT_SHIFT_STEPS
    chunked: Learner | None = None  # The learner as the graphs call it. By default it is compiled.
    # Whether any result so far was `unbounded`, which then holds at every radius above 0.
    met_unbounded: bool = dataclasses.field(default=False, init=False)
    _baselines: dict[int, Any] = dataclasses.field(default_factory=dict, init=False)  # By seed.

    def __post_init__(self) -> None:
        known = ["exact", "mixture", *ascent.METHODS]
        if self.method not in known:
            raise InputError(f"Unknown method {self.method!r}. {suggest(self.method, known)}")
        if self.method == "exact" and not isinstance(self.learner, LinearInLabels):
            raise InputError("The exact method needs a learner that is linear in the labels.")
        if not 1 <= self.samples <= MAX_SHIFT_SAMPLES:
            raise InputError(f"samples must be from 1 to {MAX_SHIFT_SAMPLES:,}.")
        check_fits(self.learner, self.tasks.length, self.tasks.dimension)
        self._model = self.chunked or compiled_in_chunks(self.learner)

    def forget_results(self) -> None:
        """For when the learner's weights have changed. The graphs stay."""
        self.met_unbounded = False
        self._baselines.clear()

    def _graph(self, function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
        return as_graph(function, **options) if is_traceable(self.learner) else function

    @functools.cached_property
    def _risks_of_blocks(self) -> Callable[..., tf.Tensor]:
        def risks(
            weights: Gaussian, region: Region, seed: tf.Tensor, blocks: tf.Tensor, used: Count
        ) -> Any:
            def risk(seed: tf.Tensor) -> tf.Tensor:
                batch = Batch(BLOCK, used)
                return ascent.sampled_risk(self._model, self.tasks, weights, region, seed, batch)

            return _each_block(risk, seed, blocks)

        return self._graph(risks, any_shape=True)

    def _risks(
        self,
        weights: Gaussian,
        region: Region,
        seed: tf.Tensor,
        samples: Count,
        *,
        screening: bool = False,
    ) -> tf.Tensor:
        """Returns the risk on each block of draws. Screening has fewer blocks, of its own."""
        blocks = -1 - _blocks(samples // _SCREENING) if screening else _blocks(samples)
        # There are at least two blocks, so few samples do not fill them.
        used = ascent.at_most((samples + 1) // 2, BLOCK)
        return self._risks_of_blocks(weights, region, seed, blocks, used)

    @functools.cached_property
    def _ascend(self) -> Callable[..., Gaussian]:
        method = ascent.METHODS["ascent" if self.method == "mixture" else self.method]
        return self._graph(functools.partial(ascent.ascend, self._model, self.tasks, method))

    def _baseline(self, seed: tf.Tensor, samples: Count) -> Any:
        """The part of the work that does not depend on the radius."""
        if self.method != "exact":
            return self._risks(self.nominal, everywhere(), seed, samples)
        assert isinstance(self.learner, LinearInLabels)
        block = functools.partial(exact.sampled_quadratic, self.learner, self.tasks, count=BLOCK)
        output = exact.Quadratic(tf.float64, tf.float64)
        quadratics = self._graph(lambda seed: _each_block(block, seed, _blocks(samples), output))
        return quadratics(seed)

    def _search(
        self, radius: tf.Tensor, seed: tf.Tensor, steps: Count, samples: Count
    ) -> tuple[Gaussian, Mixture, tf.Tensor]:
        """The worst Gaussian and the worst mixture found, and whether the risk is unbounded."""
        prompts, climbs = ascent.prompts_per_step(steps, samples), tf.convert_to_tensor(steps)
        if self.method != "mixture":
            found = self._ascend(self.nominal, radius, seed, climbs, prompts, everywhere())
            return found, Mixture.alone(found), tf.constant(False)

        def risk(weights: Gaussian, region: Region) -> tf.Tensor:
            return tf.reduce_mean(self._risks(weights, region, seed, samples, screening=True))

        def climb(centre: Gaussian, distance: tf.Tensor, region: Region, start: Offset) -> Gaussian:
            # It starts well, so it takes fewer steps and shorter ones.
            share = tf.constant(0.4)
            return self._ascend(centre, distance, seed, climbs // 2, prompts, region, start, share)

        origin = FactorForm(self.nominal, radius).origin()
        gaussian = self._ascend(
            self.nominal, radius, seed, climbs, prompts, everywhere(), origin, tf.constant(1.0)
        )
        tails = functools.partial(_tails, dimension=self.tasks.dimension)
        return gaussian, *mixture.search(self.nominal, gaussian, radius, tails, risk, climb)

    def scored(
        self, radius: tf.Tensor, seed: tf.Tensor, steps: Count, samples: Count, baseline: Any = None
    ) -> Scored:
        """The whole computation as plain ops, so that a SavedModel can hold it too."""
        baseline = self._baseline(seed, samples) if baseline is None else baseline
        if self.method == "exact":
            matrix = tf.reduce_mean(baseline.matrix, 0)
            worst = exact.worst_distribution(matrix, self.nominal, radius)
            risks = baseline.risk(self.nominal), baseline.risk(worst)
            return Scored(Mixture.alone(worst), tf.constant(False), *risks)

        def risk(weights: Gaussian, region: Region) -> tf.Tensor:
            return self._risks(weights, region, seed, samples)

        def searched() -> Scored:
            gaussian, found, unbounded = self._search(radius, seed, steps, samples)
            plain = Scored(
                Mixture.alone(gaussian), unbounded, baseline, risk(gaussian, everywhere())
            )

            def worse_of_both() -> Any:
                # The search saw few draws, so its choice may be the milder one after all.
                mixed = Scored(found, unbounded, baseline, mixture.total(found, risk))
                milder = tf.reduce_mean(mixed.worst_risks) < tf.reduce_mean(plain.worst_risks)
                return tf.cond(milder, lambda: plain, lambda: mixed)

            worst: Scored = tf.cond(found.far_share > 0, worse_of_both, lambda: plain)
            return worst

        unmoved = Scored(Mixture.alone(self.nominal), tf.constant(False), baseline, baseline)
        scored: Scored = tf.cond(radius > 0, searched, lambda: unmoved)
        return scored

    @python_errors()
    @keeping_compilations()
    def __call__(self, radius: float, seed: int = 0) -> ShiftResult:
        check_radius(radius)
        key = tf.constant(seed)
        if seed not in self._baselines:
            self._baselines[seed] = self._baseline(key, self.samples)
        size = tf.constant(radius, tf.float32)
        scored = self.scored(size, key, self.steps, self.samples, self._baselines[seed])

        self.met_unbounded |= bool(scored.unbounded)
        found = {name: part.numpy() for name, part in scored.worst.description().items()}
        distribution = ShiftDistribution.of(
            float(found["far_share"]), found["part_means"], found["part_factors"]
        )
        risks = scored.nominal_risks, scored.worst_risks
        unbounded = bool(scored.unbounded)
        return summarised(*risks, distribution, radius, self.method, unbounded=unbounded)
