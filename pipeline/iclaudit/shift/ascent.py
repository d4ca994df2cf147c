"""Projected gradient ascent over task distributions (Zhang, Algorithm 1 and B.2)."""

from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from iclaudit.learners.base import Learner
from iclaudit.shift.ball import Gaussian
from iclaudit.shift.forms import CovarianceForm, FactorForm, IsotropicForm, Offset
from iclaudit.support.graphs import loop
from iclaudit.support.randomness import Stream, split, stream_seed
from iclaudit.tasks.prompts import TaskFamily, relabelled


class Method(NamedTuple):
    form: type[FactorForm]
    paper_schedule: bool


METHODS = {
    "ascent": Method(FactorForm, paper_schedule=False),
    "isotropic": Method(IsotropicForm, paper_schedule=False),
    "paper": Method(CovarianceForm, paper_schedule=True),
    "paper_isotropic": Method(IsotropicForm, paper_schedule=True),
}


def sampled_risk(
    learner: Learner, tasks: TaskFamily, weights: Gaussian, seed: tf.Tensor, count: int
) -> tf.Tensor:
    """The mean squared error on tasks drawn from `weights`, and differentiable in it."""
    task_seed, weight_seed = split(seed, 2)
    distribution = tfp.distributions.MultivariateNormalLinearOperator(
        weights.mean, tf.linalg.LinearOperatorFullMatrix(weights.factor)
    )
    drawn = distribution.sample(count, seed=tf.cast(weight_seed, tf.int32))
    prompts = relabelled(tasks.sample(task_seed, count), weights=drawn)
    return tf.reduce_mean((learner(prompts.x, prompts.y, prompts.query) - prompts.label) ** 2)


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

    def advance(step: tf.Tensor, offset: Offset) -> tuple[tf.Tensor, Offset]:
        draws = stream_seed(seed, Stream.SHIFT_SEARCH, step)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(offset)
            risk = sampled_risk(learner, tasks, form.distribution(offset), draws, batch)
        gradient = tape.gradient(risk, offset)
        if method.paper_schedule:
            return step + 1, form.step(
                offset, gradient, 0.1 * 0.95 ** tf.cast(step // 50, tf.float32)
            )
        # Steps that shrink as 1/t average the sampling noise away.
        return step + 1, form.unit_step(offset, gradient, 5 / (tf.cast(step, tf.float32) + 5))

    _, offset = loop(lambda step, _: step < steps, advance, (tf.constant(0), form.origin()))
    return form.distribution(offset)
