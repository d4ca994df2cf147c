"""Projected gradient ascent on a learner's risk, over the Gaussians in a Wasserstein-2 ball.

It follows Zhang's Algorithm 1 and appendix B.2. Draws are written as `mean + factor @ z` for a
standard normal latent z, so that a sampled risk is differentiable in the mean and the factor.
"""

import math
from typing import NamedTuple, TypeAlias

import tensorflow as tf
import tensorflow_probability as tfp

from iclaudit.study.common.graphs import loop
from iclaudit.study.common.randomness import Stream, split, stream_seed
from iclaudit.study.learners.base import Learner, for_gradients, has_gradients
from iclaudit.study.shift.ball import Gaussian
from iclaudit.study.shift.parameterisations import (
    CovarianceParameterisation,
    FactorParameterisation,
    IsotropicParameterisation,
    Offset,
)
from iclaudit.study.tasks.prompts import Prompts, TaskFamily, map_fields, relabelled

BLOCK_SIZE = 256  # The number of prompts that are scored at a time.
# The step of a finite difference, as a share of the root mean square of the values it changes.
_FINITE_DIFFERENCE_SHARE = 0.2
_PROMPTS_FOR_EACH_STEP = 4
Count: TypeAlias = "tf.Tensor | int"


class AscentMethod(NamedTuple):
    """One variant of the gradient ascent that finds the worst Gaussian shift.

    Attributes:
        parameterisation: The parameters of the Gaussian to ascend in, and their projection.
        paper_schedule: Whether to use the step sizes of Zhang's B.2: 0.1, times 0.95 after every 50
            steps. Otherwise steps are normalised, and shrink as 1/t.
    """

    parameterisation: type[FactorParameterisation]
    paper_schedule: bool


METHODS = {
    "ascent": AscentMethod(FactorParameterisation, paper_schedule=False),
    "isotropic": AscentMethod(IsotropicParameterisation, paper_schedule=False),
    "paper": AscentMethod(CovarianceParameterisation, paper_schedule=True),
    "paper_isotropic": AscentMethod(IsotropicParameterisation, paper_schedule=True),
}


class LatentRegion(NamedTuple):
    """A restriction on the norm of the standard normal z from which a task is drawn.

    It lets the bulk and the tail of a distribution be scored separately.

    Attributes:
        lengths: Ascending norms, [BLOCK_SIZE]. Where one is above 0, that draw of z is rescaled to
            it, which samples a tail.
        limit: A draw whose squared norm is above this adds 0 to the risk, which cuts a tail off.
    """

    lengths: tf.Tensor
    limit: tf.Tensor


def unrestricted(limit: tf.Tensor | float = math.inf) -> LatentRegion:
    """Return the region that leaves standard normal draws as they are.

    If a `limit` is given, draws with a larger squared norm add nothing to the risk.
    """
    return LatentRegion(tf.zeros(BLOCK_SIZE), tf.convert_to_tensor(limit, tf.float32))


class Batch(NamedTuple):
    """The size of a batch of random prompts, of which only some may go to the learner.

    Drawing is cheap, and only the learner's calls cost time.

    Attributes:
        drawn: The number of prompts to draw.
        used: The most of them to score.
    """

    drawn: int
    used: Count

    def used_indices(self) -> tf.Tensor:
        """Return the indices of the prompts to score, evenly spaced over those that are drawn.

        The spacing matters for a tail, whose draws are sorted by their norm.
        """
        count = static_minimum(self.used, self.drawn)
        return (2 * tf.range(count) + 1) * self.drawn // (2 * count)


def static_minimum(count: Count, limit: int) -> Count:
    """Return the smaller of `count` and `limit`, as an int if possible, to keep shapes static."""
    if isinstance(count, int):
        return min(count, limit)
    return tf.minimum(count, limit)


def prompts_per_step(steps: Count, samples: Count) -> Count:
    """Return the most prompts that one step of the gradient ascent may score.

    Only a request with both few `steps` and few `samples`, such as a server's warm-up, gets less
    than a full batch.
    """
    if isinstance(steps, int) and isinstance(samples, int):
        return min(max(samples, _PROMPTS_FOR_EACH_STEP * steps), BLOCK_SIZE)
    return tf.maximum(samples, _PROMPTS_FOR_EACH_STEP * steps)


def _draw_batch(
    tasks: TaskFamily,
    weights: Gaussian,
    region: LatentRegion,
    seed: tf.Tensor,
    batch: Batch,
    rows: int,
) -> tuple[Prompts, tf.Tensor, tf.Tensor]:
    """Draw prompts, and a sample of a shifted Gaussian to use as their task weights or features.

    Args:
        tasks: The task family, which draws everything that does not shift.
        weights: The Gaussian of the task weights or, if `rows` is above 0, of the features.
        region: Restricts the standard normal draws behind the task weights.
        seed: A stateless random seed, [2].
        batch: How many prompts to draw, and how many of them to use.
        rows: 0 to shift the task weights, or a prompt's n + 1 rows to shift the features.

    Returns:
        The B unshifted prompts, their new task weights [B, d] or features [B, rows, d], and a mask
        of the prompts that lie within the region's limit.
    """
    count, kept = batch.drawn, batch.used_indices()
    task_seed, weight_seed = split(seed, 2)
    standard = tfp.distributions.MultivariateNormalDiag(tf.zeros(weights.mean.shape))
    prompts = map_fields(tasks.sample(task_seed, count), lambda field: tf.gather(field, kept))
    if rows:
        z = tf.gather(standard.sample([count, rows], seed=tf.cast(weight_seed, tf.int32)), kept)
        drawn = weights.mean + tf.einsum("bnd,ed->bne", z, weights.factor)
        return prompts, drawn, tf.constant(True)
    z = standard.sample(count, seed=tf.cast(weight_seed, tf.int32))
    lengths = region.lengths[:: BLOCK_SIZE // count, None]
    z = tf.gather(tf.where(lengths > 0, lengths * tf.math.l2_normalize(z, axis=1), z), kept)
    drawn = weights.mean + tf.matmul(z, weights.factor, transpose_b=True)
    return prompts, drawn, tf.reduce_sum(z**2, axis=1) <= region.limit


def _squared_errors(learner: Learner, prompts: Prompts, drawn: tf.Tensor) -> tf.Tensor:
    """Return the learner's squared errors [B] on the prompts, once relabelled with `drawn`.

    `drawn` holds new task weights [B, d], or new features [B, n + 1, d].
    """
    if drawn.shape.rank == 3:
        prompts = relabelled(prompts, x=drawn)
    else:
        prompts = relabelled(prompts, weights=drawn)
    return (learner(prompts.x, prompts.y, prompts.query) - prompts.label) ** 2


def sampled_risk(
    learner: Learner,
    tasks: TaskFamily,
    weights: Gaussian,
    region: LatentRegion,
    seed: tf.Tensor,
    batch: Batch,
    rows: int = 0,
) -> tf.Tensor:
    """Estimate the learner's mean squared error under a shifted Gaussian, on one random batch.

    The estimate is differentiable in the Gaussian's mean and factor.

    Args:
        learner: The model to score.
        tasks: The task family, which draws everything that does not shift.
        weights: The Gaussian of the task weights or, if `rows` is above 0, of the features.
        region: Restricts the standard normal draws behind the task weights.
        seed: A stateless random seed, [2].
        batch: How many prompts to draw, and how many of them to use.
        rows: 0 to shift the task weights, or a prompt's n + 1 rows to shift the features.
    """
    prompts, drawn, in_region = _draw_batch(tasks, weights, region, seed, batch, rows)
    return tf.reduce_mean(tf.where(in_region, _squared_errors(learner, prompts, drawn), 0.0))


def _finite_difference_surrogate(
    learner: Learner,
    tasks: TaskFamily,
    weights: Gaussian,
    region: LatentRegion,
    seed: tf.Tensor,
    batch: Batch,
    rows: int = 0,
) -> tf.Tensor:
    """Return a scalar whose gradient estimates that of the risk, from predictions alone.

    It stands in for `sampled_risk`, whose arguments it takes, where the learner has no gradients.
    Its value has no meaning.

    Each task w is moved both ways along a standard normal direction u of its own. The central
    difference s = (f(w + h u) - f(w - h u)) / 2h of the squared error f is about u . grad f(w), and
    E[u u'] = I, so s u is on average about grad f(w). With s held constant, s (u . w) has that
    gradient in w, and the chain rule carries it to the Gaussian's mean and factor.
    """
    draw_seed, direction_seed = split(seed, 2)
    prompts, drawn, _ = _draw_batch(tasks, weights, region, draw_seed, batch, rows)
    direction = tf.random.stateless_normal(tf.shape(drawn), direction_seed)
    step = _FINITE_DIFFERENCE_SHARE * tf.sqrt(tf.reduce_mean(drawn**2))
    up, down = (
        _squared_errors(learner, prompts, drawn + sign * step * direction) for sign in (1, -1)
    )
    slope = tf.stop_gradient((up - down) / (2 * step))
    return tf.reduce_mean(slope * tf.reduce_sum(direction * drawn, axis=[1, 2] if rows else 1))


def ascend(
    learner: Learner,
    tasks: TaskFamily,
    method: AscentMethod,
    nominal: Gaussian,
    radius: tf.Tensor,
    seed: tf.Tensor,
    steps: tf.Tensor,
    prompts: Count,
    region: LatentRegion,
    start: Offset | None = None,
    first_share: tf.Tensor | float = 1.0,
    rows: int = 0,
) -> Gaussian:
    """Find a Gaussian of high risk within a Wasserstein-2 ball, by projected gradient ascent.

    Args:
        learner: The model whose mean squared error is maximised.
        tasks: The task family, which draws everything that does not shift.
        method: The parameterisation and the step sizes.
        nominal: The centre of the ball.
        radius: The radius of the ball.
        seed: An integer seed. Each step draws a fresh batch.
        steps: The number of steps.
        prompts: The most prompts that a step may score.
        region: Restricts the standard normal draws behind the task weights.
        start: A warm start, as an offset from `nominal`. The default is `nominal` itself.
        first_share: The length of the first normalised step, as a share of the radius.
        rows: 0 to shift the task weights, or a prompt's n + 1 rows to shift the features.

    Returns:
        The Gaussian after the last step.
    """
    parameterisation = method.parameterisation(nominal, radius)
    # The gradient has d^2 entries to estimate, so more features need more draws.
    batch = Batch(64 if nominal.mean.shape[0] <= 8 else BLOCK_SIZE, prompts)
    objective = sampled_risk
    if not has_gradients(learner):
        objective = _finite_difference_surrogate
    learner = for_gradients(learner)

    def advance(step: tf.Tensor, offset: Offset) -> tuple[tf.Tensor, Offset]:
        step_seed = stream_seed(seed, Stream.SHIFT_SEARCH, step)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(offset)
            shifted = parameterisation.distribution(offset)
            risk = objective(learner, tasks, shifted, region, step_seed, batch, rows)
        gradient = tape.gradient(risk, offset)
        if method.paper_schedule:
            size = 0.1 * 0.95 ** tf.cast(step // 50, tf.float32)
            return step + 1, parameterisation.step(offset, gradient, size)
        # Steps that shrink as 1/t average the sampling noise away.
        share = first_share * 5 / (tf.cast(step, tf.float32) + 5)
        return step + 1, parameterisation.normalised_step(offset, gradient, share)

    state = (tf.constant(0), parameterisation.origin() if start is None else start)
    _, offset = loop(lambda step, _: step < steps, advance, state)
    return parameterisation.distribution(offset)
