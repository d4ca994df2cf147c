"""The solver for a learner's worst risk when the distribution of task weights shifts.

It finds a distribution within a Wasserstein-2 ball, in closed form or by search. A distribution
that a search found is then scored on fresh draws. Prompts are drawn in blocks of `BLOCK_SIZE`, and
the spread between the blocks' risks gives the confidence intervals.
"""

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
from iclaudit.study.shift.ascent import BLOCK_SIZE, Batch, Count, LatentRegion, unrestricted
from iclaudit.study.shift.ball import Gaussian
from iclaudit.study.shift.distribution import ShiftDistribution
from iclaudit.study.shift.mixture import Mixture
from iclaudit.study.shift.parameterisations import FactorParameterisation, Offset
from iclaudit.study.shift.result import ShiftResult, build_result
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.support.errors import InputError, suggest

MAX_RADIUS = 1e3
_SCREENING_DIVISOR = 16  # Each candidate of the search is tried on this many times fewer draws.
_tails = as_graph(mixture.tails, any_shape=True)


class ScoredShift(NamedTuple):
    """The worst task distribution that was found, with the risks before and after the shift.

    Attributes:
        worst: The shifted distribution.
        unbounded: Whether the search suggests that no finite worst case exists.
        nominal_risks: The unshifted risk on each block of random prompts, [blocks].
        worst_risks: The shifted risk on the same blocks, [blocks].
    """

    worst: Mixture
    unbounded: tf.Tensor
    nominal_risks: tf.Tensor
    worst_risks: tf.Tensor


def check_radius(radius: float) -> None:
    """Raise an InputError unless the `radius` of a shift is from 0 to `MAX_RADIUS`."""
    if not 0 <= radius <= MAX_RADIUS:
        raise InputError(f"radius must be from 0 to {MAX_RADIUS:g}, not {radius}.")


def default_method(learner: Learner) -> str:
    """Return "exact" for a `learner` that is linear in the labels, and "mixture" for any other."""
    return "exact" if isinstance(learner, LinearInLabels) else "mixture"


def _block_indices(samples: Count) -> tf.Tensor:
    """Return the indices of enough blocks to hold `samples` prompts, and of at least two."""
    return tf.range(tf.maximum(2, -(-samples // BLOCK_SIZE)))


def _map_blocks(
    function: Callable[..., Any], seed: tf.Tensor, blocks: tf.Tensor, output: Any = tf.float32
) -> Any:
    """Call `function` with a stateless seed for each index in `blocks`, and stack the results.

    The calls run in a graph loop, and `output` gives the dtypes of one result.
    """
    return tf.map_fn(
        lambda block: function(stream_seed(seed, Stream.SHIFT_SCORE, block)),
        blocks,
        fn_output_signature=output,
        parallel_iterations=1,
    )


@dataclasses.dataclass(eq=False)
class WorstCase:
    """A solver for one learner's worst risk when the distribution of task weights shifts.

    Calling it with a Wasserstein-2 radius and a seed returns a `ShiftResult`. Its graphs are reused
    from radius to radius.

    Args:
        learner: The model whose mean squared error is maximised.
        tasks: The tasks, which give the features, the context length and the label noise.
        nominal: The unshifted distribution of the task weights, at the centre of the ball.
        method: "exact", "mixture", or a key of `ascent.METHODS`.
        samples: The number of prompts that score the distribution that is found.
        steps: The number of steps of gradient ascent.
        chunked: The form of the learner to call inside graphs. By default it is compiled here, if
            it prefers XLA.

    Attributes:
        met_unbounded: Whether any result so far was `unbounded`, which then holds at every radius
            above 0.

    Raises:
        InputError: If the method or the tasks do not suit the learner, or `samples` is invalid.
    """

    learner: Learner
    tasks: GaussianTasks
    nominal: Gaussian
    method: str
    samples: int = DEFAULT_SHIFT_SAMPLES
    steps: int = DEFAULT_SHIFT_STEPS
    chunked: Learner | None = None
    met_unbounded: bool = dataclasses.field(default=False, init=False)
    _baselines: dict[int, Any] = dataclasses.field(default_factory=dict, init=False)  # By seed.

    def __post_init__(self) -> None:
        known = ["exact", "mixture", *ascent.METHODS]
        if self.method not in known:
            raise InputError(f"Unknown method {self.method!r}. {suggest(self.method, known)}")
        if self.method == "exact" and not isinstance(self.learner, LinearInLabels):
            raise InputError(
                "The exact method needs a learner that is linear in the labels. Leave the method "
                'out, or use "mixture".'
            )
        if not 1 <= self.samples <= MAX_SHIFT_SAMPLES:
            raise InputError(
                f"samples must be from 1 to {MAX_SHIFT_SAMPLES:,}, not {self.samples}."
            )
        check_fits(self.learner, self.tasks.length, self.tasks.dimension)
        self._model = compiled_in_chunks(self.learner) if self.chunked is None else self.chunked

    def forget_results(self) -> None:
        """Clear the cached results, as is needed after the learner changes, but keep the graphs."""
        self.met_unbounded = False
        self._baselines.clear()

    def _graph(self, function: Callable[..., Any], **options: bool) -> Callable[..., Any]:
        """Wrap `function` in a `tf.function`, unless the learner cannot be traced."""
        if is_traceable(self.learner):
            return as_graph(function, **options)
        return function

    @functools.cached_property
    def _risks_of_blocks(self) -> Callable[..., tf.Tensor]:
        """The graph that estimates the risk under Gaussian task weights, on each batch of draws."""

        def risks(
            weights: Gaussian, region: LatentRegion, seed: tf.Tensor, blocks: tf.Tensor, used: Count
        ) -> Any:
            def risk(seed: tf.Tensor) -> tf.Tensor:
                batch = Batch(BLOCK_SIZE, used)
                return ascent.sampled_risk(self._model, self.tasks, weights, region, seed, batch)

            return _map_blocks(risk, seed, blocks)

        return self._graph(risks, any_shape=True)

    def _risks(
        self,
        weights: Gaussian,
        region: LatentRegion,
        seed: tf.Tensor,
        samples: Count,
        *,
        screening: bool = False,
    ) -> tf.Tensor:
        """Estimate the learner's risk under a Gaussian of task weights, on each block of prompts.

        Args:
            weights: The distribution of the task weights.
            region: Restricts the standard normal draws behind the weights.
            seed: An integer seed.
            samples: About how many prompts to score.
            screening: Whether to use fewer, separate blocks, to compare a search's candidates.
        """
        if screening:
            # Negative indices keep these draws apart from those that score the final result.
            blocks = -1 - _block_indices(samples // _SCREENING_DIVISOR)
        else:
            blocks = _block_indices(samples)
        # There are at least two blocks, so few samples do not fill them.
        used = ascent.static_minimum((samples + 1) // 2, BLOCK_SIZE)
        return self._risks_of_blocks(weights, region, seed, blocks, used)

    @functools.cached_property
    def _ascend(self) -> Callable[..., Gaussian]:
        """The graph of the gradient ascent over Gaussians, bound to this learner and its tasks."""
        method = ascent.METHODS["ascent" if self.method == "mixture" else self.method]
        return self._graph(functools.partial(ascent.ascend, self._model, self.tasks, method))

    def _baseline(self, seed: tf.Tensor, samples: Count) -> Any:
        """Compute the part of a worst-case result that does not depend on the radius.

        For the exact method this is the risk as a quadratic in the task weights, and for any other
        the unshifted risk. Either has one estimate for each block of prompts.
        """
        if self.method != "exact":
            return self._risks(self.nominal, unrestricted(), seed, samples)
        assert isinstance(self.learner, LinearInLabels)
        block = functools.partial(
            exact.sampled_quadratic, self.learner, self.tasks, count=BLOCK_SIZE
        )
        output = exact.QuadraticRisk(tf.float64, tf.float64)
        quadratics = self._graph(
            lambda seed: _map_blocks(block, seed, _block_indices(samples), output)
        )
        return quadratics(seed)

    def _search(
        self, radius: tf.Tensor, seed: tf.Tensor, steps: Count, samples: Count
    ) -> tuple[Gaussian, Mixture, tf.Tensor]:
        """Search the ball of this `radius` for the task distribution with the highest risk.

        Returns:
            The worst Gaussian found, the worst mixture found, and whether the risk looks unbounded.
            Unless the method is "mixture", the mixture is just that Gaussian.
        """
        prompts, ascent_steps = ascent.prompts_per_step(steps, samples), tf.convert_to_tensor(steps)
        if self.method != "mixture":
            found = self._ascend(self.nominal, radius, seed, ascent_steps, prompts, unrestricted())
            return found, Mixture.of_gaussian(found), tf.constant(False)

        def risk(weights: Gaussian, region: LatentRegion) -> tf.Tensor:
            return tf.reduce_mean(self._risks(weights, region, seed, samples, screening=True))

        def ascend_far_part(
            centre: Gaussian, distance: tf.Tensor, region: LatentRegion, start: Offset
        ) -> Gaussian:
            # This ascent has a warm start, so it takes fewer steps and shorter ones.
            share = tf.constant(0.4)
            return self._ascend(
                centre, distance, seed, ascent_steps // 2, prompts, region, start, share
            )

        # Passing the defaults explicitly lets both ascents share one traced graph.
        origin = FactorParameterisation(self.nominal, radius).origin()
        gaussian = self._ascend(
            self.nominal,
            radius,
            seed,
            ascent_steps,
            prompts,
            unrestricted(),
            origin,
            tf.constant(1.0),
        )
        tails = functools.partial(_tails, dimension=self.tasks.dimension)
        return gaussian, *mixture.search(
            self.nominal, gaussian, radius, tails, risk, ascend_far_part
        )

    def solve(
        self, radius: tf.Tensor, seed: tf.Tensor, steps: Count, samples: Count, baseline: Any = None
    ) -> ScoredShift:
        """Find and score the worst task distribution with TensorFlow ops, which can be exported.

        Args:
            radius: The radius of the Wasserstein-2 ball.
            seed: An integer seed.
            steps: The number of steps of gradient ascent.
            samples: About how many prompts score the distribution.
            baseline: The result of `_baseline` for this seed and these samples, if it is known.
        """
        if baseline is None:
            baseline = self._baseline(seed, samples)
        if self.method == "exact":
            matrix = tf.reduce_mean(baseline.matrix, 0)
            worst = exact.worst_distribution(matrix, self.nominal, radius)
            risks = baseline.risk(self.nominal), baseline.risk(worst)
            return ScoredShift(Mixture.of_gaussian(worst), tf.constant(False), *risks)

        def risk(weights: Gaussian, region: LatentRegion) -> tf.Tensor:
            return self._risks(weights, region, seed, samples)

        def searched() -> ScoredShift:
            gaussian, found, unbounded = self._search(radius, seed, steps, samples)
            plain = ScoredShift(
                Mixture.of_gaussian(gaussian), unbounded, baseline, risk(gaussian, unrestricted())
            )

            def worse_of_both() -> Any:
                # The search saw few draws, so its choice may be the milder one after all.
                mixed = ScoredShift(found, unbounded, baseline, mixture.total_risk(found, risk))
                milder = tf.reduce_mean(mixed.worst_risks) < tf.reduce_mean(plain.worst_risks)
                return tf.cond(milder, lambda: plain, lambda: mixed)

            worst: ScoredShift = tf.cond(found.far_share > 0, worse_of_both, lambda: plain)
            return worst

        unshifted = ScoredShift(
            Mixture.of_gaussian(self.nominal), tf.constant(False), baseline, baseline
        )
        scored: ScoredShift = tf.cond(radius > 0, searched, lambda: unshifted)
        return scored

    @python_errors()
    @keeping_compilations()
    def __call__(self, radius: float, seed: int = 0) -> ShiftResult:
        """Find the worst shift within a Wasserstein-2 `radius`, with draws from `seed`."""
        check_radius(radius)
        key = tf.constant(seed)
        if seed not in self._baselines:
            self._baselines[seed] = self._baseline(key, self.samples)
        size = tf.constant(radius, tf.float32)
        scored = self.solve(size, key, self.steps, self.samples, self._baselines[seed])

        self.met_unbounded |= bool(scored.unbounded)
        found = {name: part.numpy() for name, part in scored.worst.parameters().items()}
        distribution = ShiftDistribution.of(
            float(found["far_share"]), found["part_means"], found["part_factors"]
        )
        risks = scored.nominal_risks, scored.worst_risks
        unbounded = bool(scored.unbounded)
        return build_result(*risks, distribution, radius, self.method, unbounded=unbounded)
