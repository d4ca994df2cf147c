"""The learning-rate schedule, and the stream of training batches with its curricula."""

from collections.abc import Iterator

import keras
import tensorflow as tf

from iclaudit.study.common.randomness import Stream, split, stream_seed
from iclaudit.study.config.training import Curriculum, TrainingSettings
from iclaudit.study.tasks.prompts import Prompts, TaskFamily, relabelled, shortened, to_sequence


class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A learning-rate schedule with a linear warm-up, a plateau, and a linear decay to zero.

    Args:
        settings: Gives the peak `learning_rate`, the `warmup_steps`, the total `steps`, and the
            `decay_share` of them over which the rate falls.
    """

    def __init__(self, settings: TrainingSettings) -> None:
        self.settings = settings

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        """Return the learning rate at `step`, which is counted from 0."""
        settings = self.settings
        step = tf.cast(step, tf.float32)
        rising = (step + 1) / max(settings.warmup_steps, 1)
        falling = (settings.steps - step) / max(settings.decay_share * settings.steps, 1)
        return settings.learning_rate * tf.minimum(1.0, tf.minimum(rising, falling))


def _curriculum_size(curriculum: Curriculum, step: tf.Tensor | int) -> tf.Tensor:
    """Return the number of features or of rows that the `curriculum` allows at this `step`."""
    return curriculum.start + step // curriculum.every * curriculum.increment


def batches(
    tasks: TaskFamily,
    settings: TrainingSettings,
    seed: int,
    first_step: int,
    stacked: int,
    spare_rows: int = 0,
) -> Iterator[Prompts]:
    """Yield the training batches, with any curricula and any fixed pool of tasks applied.

    Each batch depends on the seed and its step alone.

    Args:
        tasks: The task family to draw from.
        settings: Gives the batch size, the number of steps, the curricula and the task pool.
        seed: The seed of all draws.
        first_step: The step to begin at, counted from 0.
        stacked: How many consecutive batches are yielded together, along a new first axis.
        spare_rows: Rows to keep beyond a length curriculum's size, to serve as extra queries.
    """
    pool = None
    if settings.task_pool:
        pool = tasks.sample(stream_seed(seed, Stream.TASK_POOL), settings.task_pool).weights

    def batch(step: tf.Tensor) -> Prompts:
        task_seed, pool_seed = split(stream_seed(seed, Stream.TRAINING, step), 2)
        prompts = tasks.sample(task_seed, settings.batch_size)
        if settings.task_pool:
            shape = [settings.batch_size]
            drawn = tf.random.stateless_uniform(shape, pool_seed, 0, settings.task_pool, tf.int32)
            # For tasks that do not give their weights, `relabelled` raises the error.
            weights = None if pool is None else tf.gather(pool, drawn)
            prompts = relabelled(prompts, weights=weights)
        if settings.dimension_curriculum:
            x, _ = to_sequence(prompts)
            used = tf.range(x.shape[2], dtype=tf.int64) < _curriculum_size(
                settings.dimension_curriculum, step
            )
            prompts = relabelled(prompts, x=tf.where(used, x, 0.0))
        return prompts

    # Tracing before tf.data does lets an error in a task family surface without tf.data's wrapping.
    traced = tf.function(batch, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int64))
    dataset = tf.data.Dataset.range(first_step, settings.steps).map(traced).batch(stacked)
    for index, prompts in enumerate(dataset.prefetch(2)):
        step = first_step + index * stacked
        if settings.length_curriculum:
            prompts = shortened(
                prompts, _curriculum_size(settings.length_curriculum, step) + spare_rows
            )
        yield prompts
