"""A text classifier's accuracy when every sentence embedding is translated by one vector.

Translating a distribution by v moves it by the Wasserstein-2 distance |v|: the translation itself
costs that much, and no coupling costs less than the distance between the means.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from iclaudit.study.common.graphs import as_graph
from iclaudit.study.learners.base import Learner
from iclaudit.study.tasks.episodes import Splits
from iclaudit.study.tasks.prompts import Prompts, sample_prompts

_RANDOM_DIRECTIONS = 8
_STARTS = 4
_ASCENT_STEPS = 20


def shift_curves(
    head: Learner, splits: Splits, radii: Sequence[float], seed: int
) -> list[dict[str, Any]]:
    """Measure a classifier's test risk and accuracy as all embeddings shift by a common vector.

    For each radius, the vector takes eight random directions, whose results are averaged, and the
    worst direction that projected gradient ascent finds on validation prompts.

    Args:
        head: The in-context classifier, which reads projected embeddings.
        splits: The validation and test tasks, and the projection from embeddings to features.
        radii: The norms of the shift, in the space of the embeddings.
        seed: The seed of the prompts and the directions.

    Returns:
        For each "radius" and "direction" ("random" or "worst"), the "risk" and the "accuracy".
    """
    validation = sample_prompts(splits.validation, 1024, seed)
    test = sample_prompts(splits.test, 4096, seed)
    generator = np.random.default_rng(seed)
    directions = generator.normal(size=(_RANDOM_DIRECTIONS, len(splits.projection)))
    directions = tf.math.l2_normalize(tf.constant(directions, tf.float32), axis=1)

    def evaluate(prompts: Prompts, shift: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        moved = tf.linalg.matvec(splits.projection, shift, transpose_a=True)
        prediction = head(prompts.x + moved, prompts.y, prompts.query + moved)
        correct = tf.cast(prediction * prompts.label > 0, tf.float32)
        return tf.reduce_mean((prediction - prompts.label) ** 2), tf.reduce_mean(correct)

    def ascent_step(shift: tf.Tensor, radius: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(shift)
            risk, _ = evaluate(validation, shift)
        uphill = tf.math.l2_normalize(tape.gradient(risk, shift))
        return radius * tf.math.l2_normalize(shift + radius * uphill)

    step = as_graph(ascent_step)
    rows = []
    for radius in radii:
        found = []
        first_directions = directions[: _STARTS // 2]
        for shift in [*(first_directions * radius), *(first_directions * -radius)]:
            for _ in range(_ASCENT_STEPS):
                shift = step(shift, tf.constant(radius, tf.float32))
            found.append(shift)
        worst = max(found, key=lambda shift: float(evaluate(validation, shift)[0]))
        for name, shifts in (("random", directions * radius), ("worst", [worst])):
            risk, accuracy = np.mean([evaluate(test, shift) for shift in shifts], axis=0).tolist()
            rows.append({"direction": name, "radius": radius, "risk": risk, "accuracy": accuracy})
    return rows
