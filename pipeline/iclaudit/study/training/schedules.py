"""What changes from step to step: the learning rate and the batches."""

from collections.abc import Iterator

import keras
import tensorflow as tf

from iclaudit.study.common.randomness import Stream, split, stream_seed
from iclaudit.study.config.training import Curriculum, TrainingSettings
from iclaudit.study.tasks.prompts import Prompts, TaskFamily, relabelled, shortened, to_sequence


class WarmupDecay(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """Rises linearly, holds, then falls linearly to zero over the last share of the steps."""

    def __init__(self, settings: TrainingSettings) -> None:
        self.settings = settings

    def __call__(self, step: tf.Tensor | int) -> tf.Tensor:
        settings = self.settings
        step = tf.cast(step, tf.float32)
        rising = (step + 1) / max(settings.warmup_steps, 1)
        falling = (settings.steps - step) / max(settings.decay_share * settings.steps, 1)
        return settings.learning_rate * tf.minimum(1.0, tf.minimum(rising, falling))


def _size(curriculum: Curriculum, step: tf.Tensor | int) -> tf.Tensor:
    return curriculum.start + step // curriculum.every * curriculum.increment


def batches(
    tasks: TaskFamily,
    settings: TrainingSettings,
    seed: int,
    first_step: int,
    stacked: int,
    spare_rows: int = 0,
) -> Iterator[Prompts]:
    """The batches from `first_step` on, `stacked` at a time along a new first axis.

    Each depends on the seed and its step alone. A length curriculum leaves `spare_rows` more.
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
            prompts = relabelled(prompts, weights=None if pool is None else tf.gather(pool, drawn))
        if settings.dimension_curriculum:
            x, _ = to_sequence(prompts)
            used = tf.range(x.shape[2], dtype=tf.int64) < _size(settings.dimension_curriculum, step)
            prompts = relabelled(prompts, x=tf.where(used, x, 0.0))
        return prompts

    # Traced here first, so that a mistake in a task family is raised as itself.
    traced = tf.function(batch, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int64))
    dataset = tf.data.Dataset.range(first_step, settings.steps).map(traced).batch(stacked)
    for index, prompts in enumerate(dataset.prefetch(2)):
        step = first_step + index * stacked
        if settings.length_curriculum:
            prompts = shortened(prompts, _size(settings.length_curriculum, step) + spare_rows)
        yield prompts
