"""The adversary of distributionally robust training, which shifts the distribution of tasks."""

import keras
import tensorflow as tf

from iclaudit.study.learners.base import Learner
from iclaudit.study.shift import ball
from iclaudit.study.shift.parameterisations import FactorParameterisation, Offset
from iclaudit.study.tasks.prompts import Prompts, relabelled

# A batch is small, so each moves the distribution by only this share of the radius.
_STEP_SHARE = 0.05


class ShiftAdversary:
    """A Gaussian distribution of task weights that is updated to maximise the learner's risk.

    It takes one step of projected gradient ascent for each batch, while the learner descends, and
    so tracks the worst Gaussian within a Wasserstein-2 ball around N(0, I).

    Args:
        dimension: The number of features.
        radius: The radius of the ball.

    Attributes:
        variables: The offsets of the mean [d] and of the covariance's factor [d, d] from N(0, I).
    """

    def __init__(self, dimension: int, radius: float) -> None:
        self._parameterisation = FactorParameterisation(ball.gaussian(dimension), radius)
        self.variables = [
            keras.Variable(part, trainable=False) for part in self._parameterisation.origin()
        ]

    def reset(self) -> None:
        """Set the shifted distribution of task weights back to N(0, I)."""
        for variable, part in zip(self.variables, self._parameterisation.origin(), strict=True):
            variable.assign(part)

    def _shifted(self, prompts: Prompts, offset: Offset) -> Prompts:
        """Relabel the prompts with task weights from N(0, I) as shifted by `offset`."""
        mean, factor = self._parameterisation.distribution(offset)
        weights = None  # `relabelled` raises the error for tasks that do not give their weights.
        if prompts.weights is not None:
            weights = mean + tf.linalg.matvec(factor, prompts.weights)
        return relabelled(prompts, weights=weights)

    def __call__(self, learner: Learner, prompts: Prompts) -> Prompts:
        """Return the batch under the current task distribution, and take one step of ascent."""
        offset = Offset(*map(tf.convert_to_tensor, self.variables))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(offset)
            shifted = self._shifted(prompts, offset)
            risk = tf.reduce_mean((learner(*shifted[:3]) - shifted.label) ** 2)
        next_offset = self._parameterisation.normalised_step(
            offset, tape.gradient(risk, offset), _STEP_SHARE
        )
        for variable, value in zip(self.variables, next_offset, strict=True):
            variable.assign(value)
        return shifted
