"""Projected gradient ascent over task distributions (Zhang, Algorithm 1 and B.2)."""

from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from iclaudit.learners.base import Learner, has_gradients
from iclaudit.shift.ball import Gaussian
from iclaudit.shift.forms import CovarianceForm, FactorForm, IsotropicForm, Offset
from iclaudit.support.graphs import loop
from iclaudit.support.randomness import Stream, split, stream_seed
from iclaudit.tasks.prompts import Prompts, TaskFamily, relabelled

_DIFFERENCE = 0.2  # The step of a finite difference, as a share of the task weights' size.


class Method(NamedTuple):
    form: type[FactorForm]
    paper_schedule: bool


METHODS = {
    "ascent": Method(FactorForm, paper_schedule=False),
    "isotropic": Method(IsotropicForm, paper_schedule=False),
    "paper": Method(CovarianceForm, paper_schedule=True),
    "paper_isotropic": Method(IsotropicForm, paper_schedule=True),
}


def _draws(
    tasks: TaskFamily, weights: Gaussian, seed: tf.Tensor, count: int
) -> tuple[Prompts, tf.Tensor]:
    task_seed, weight_seed = split(seed, 2)
    distribution = tfp.distributions.MultivariateNormalLinearOperator(
        weights.mean, tf.linalg.LinearOperatorFullMatrix(weights.factor)
    )
    drawn = distribution.sample(count, seed=tf.cast(weight_seed, tf.int32))
    return tasks.sample(task_seed, count), drawn


def _squared_errors(learner: Learner, prompts: Prompts, weights: tf.Tensor) -> tf.Tensor:
    prompts = relabelled(prompts, weights=weights)
    return (learner(prompts.x, prompts.y, prompts.query) - prompts.label) ** 2


def sampled_risk(
    learner: Learner, tasks: TaskFamily, weights: Gaussian, seed: tf.Tensor, count: int
) -> tf.Tensor:
    """The mean squared error on tasks drawn from `weights`, and differentiable in it."""
    return tf.reduce_mean(_squared_errors(learner, *_draws(tasks, weights, seed, count)))


def _risk_by_differences(
    learner: Learner, tasks: TaskFamily, weights: Gaussian, seed: tf.Tensor, count: int
) -> tf.Tensor:
    """Has the gradient of `sampled_risk` on average, and needs only the learner's predictions.

    Each task is moved both ways along a random direction of its own.
    """
    draw_seed, direction_seed = split(seed, 2)
    prompts, drawn = _draws(tasks, weights, draw_seed, count)
    direction = tf.random.stateless_normal(drawn.shape, direction_seed)
    step = _DIFFERENCE * tf.sqrt(tf.reduce_mean(drawn**2))
    up, down = (
        _squared_errors(learner, prompts, drawn + sign * step * direction) for sign in (1, -1)
    )
    slope = tf.stop_gradient((up - down) / (2 * step))
    return tf.reduce_mean(slope * tf.reduce_sum(direction * drawn, axis=1))


def ascend(
    learner: Learner,
    tasks: TaskFamily,
    method: Method,
    nominal: Gaussian,
    radius: tf.Tensor,
    seed: tf.Tensor,
    steps: tf.Tensor,
) -> Gaussian:
    form = method.form(nominal, radius)
    # The gradient has d^2 entries to estimate, so more features need more draws.
    batch = 64 if nominal.mean.shape[0] <= 8 else 256
    objective = sampled_risk if has_gradients(learner) else _risk_by_differences

    def advance(step: tf.Tensor, offset: Offset) -> tuple[tf.Tensor, Offset]:
        draws = stream_seed(seed, Stream.SHIFT_SEARCH, step)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(offset)
            risk = objective(learner, tasks, form.distribution(offset), draws, batch)
        gradient = tape.gradient(risk, offset)
        if method.paper_schedule:
            return step + 1, form.step(
                offset, gradient, 0.1 * 0.95 ** tf.cast(step // 50, tf.float32)
            )
        # Steps that shrink as 1/t average the sampling noise away.
        return step + 1, form.unit_step(offset, gradient, 5 / (tf.cast(step, tf.float32) + 5))

    _, offset = loop(lambda step, _: step < steps, advance, (tf.constant(0), form.origin()))
    return form.distribution(offset)
