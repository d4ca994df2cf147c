"""Distributionally robust training: the task distribution climbs while the learner descends."""

import keras
import tensorflow as tf

from iclaudit.study.learners.base import Learner
from iclaudit.study.shift import ball
from iclaudit.study.shift.forms import FactorForm, Offset
from iclaudit.study.tasks.prompts import Prompts, relabelled

# A batch is small, so each moves the distribution by only this share of the radius.
_STEP = 0.05


class WorstDrift:
    """Tracks the worst distribution of task weights within `radius` of N(0, I)."""

    def __init__(self, dimension: int, radius: float) -> None:
        self._form = FactorForm(ball.gaussian(dimension), radius)
        self.variables = [keras.Variable(part, trainable=False) for part in self._form.origin()]

    def reset(self) -> None:
        for variable, part in zip(self.variables, self._form.origin(), strict=True):
            variable.assign(part)

    def _shifted(self, prompts: Prompts, offset: Offset) -> Prompts:
        mean, factor = self._form.distribution(offset)
        unknown = prompts.weights is None
        return relabelled(
            prompts, weights=None if unknown else mean + tf.linalg.matvec(factor, prompts.weights)
        )

    def __call__(self, learner: Learner, prompts: Prompts) -> Prompts:
        """Returns the batch under the present distribution, then takes one step of ascent."""
        offset = Offset(*map(tf.convert_to_tensor, self.variables))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(offset)
            shifted = self._shifted(prompts, offset)
            risk = tf.reduce_mean((learner(*shifted[:3]) - shifted.label) ** 2)
        following = self._form.unit_step(offset, tape.gradient(risk, offset), _STEP)
        for variable, value in zip(self.variables, following, strict=True):
            variable.assign(value)
        return shifted
