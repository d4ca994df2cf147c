"""Dynamic loss scaling for layers that compute in float16 (Micikevicius et al., 2018).

Small gradients round to zero in float16, so the loss is multiplied before it is differentiated.
The initial scale and the doubling interval are those of Keras's `LossScaleOptimizer`.
"""

from collections.abc import Sequence

import tensorflow as tf

from iclaudit.study.training.optimizer import Optimizer

_INITIAL_SCALE = 2.0**15
_STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """A dynamic loss scale for float16 training.

    The scale halves after a gradient overflows, and doubles after 2,000 steps without an overflow.

    Attributes:
        value: The current scale.
        variables: The state that a checkpoint must hold.
    """

    def __init__(self) -> None:
        self.value = tf.Variable(_INITIAL_SCALE, trainable=False)
        self._good_steps = tf.Variable(0, trainable=False, dtype=tf.int64)
        self.variables = [self.value, self._good_steps]

    def apply(self, optimizer: Optimizer, gradients: Sequence[tf.Tensor]) -> None:
        """Apply the unscaled `gradients` with `optimizer` if all are finite, and adapt the scale.

        A skipped step still advances the optimiser's step count.
        """
        is_finite = tf.reduce_all([tf.reduce_all(tf.math.is_finite(each)) for each in gradients])

        def step() -> None:
            optimizer.apply(gradients)

        def skip() -> None:
            optimizer.iterations.assign_add(1)

        tf.cond(is_finite, step, skip)
        good_steps = tf.where(is_finite, self._good_steps + 1, tf.zeros_like(self._good_steps))
        grows = good_steps == _STEPS_BEFORE_DOUBLING
        self.value.assign(self.value * tf.where(is_finite, tf.where(grows, 2.0, 1.0), 0.5))
        self._good_steps.assign(good_steps % _STEPS_BEFORE_DOUBLING)
