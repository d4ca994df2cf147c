"""In-context episodes from labelled embeddings."""

import dataclasses
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.common import randomness
from iclaudit.study.tasks.prompts import Prompts, distinct_rows, from_sequence
from iclaudit.support.errors import InputError


@dataclasses.dataclass(frozen=True)
class Episodes:
    """Distinct sentences, whose labels all flip at random so that the context must be read."""

    features: NDArray[np.float32]
    labels: NDArray[np.float32]
    length: int

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        row_seed, sign_seed = randomness.split(seed, 2)
        rows = distinct_rows(row_seed, count, len(self.labels), self.length + 1)
        signs = tf.where(tf.random.stateless_uniform([count, 1], sign_seed) < 0.5, -1.0, 1.0)
        return from_sequence(tf.gather(self.features, rows), signs * tf.gather(self.labels, rows))


class Splits(NamedTuple):
    training: Episodes
    validation: Episodes
    test: Episodes
    projection: NDArray[np.float32]  # How a move of an embedding moves its features.


def split_episodes(
    vectors: NDArray[np.float32],
    labels: NDArray[np.float32],
    dimension: int,
    length: int,
    seed: int,
) -> Splits:
    """Splits 70/15/15 and projects at random. The training part sets the centre and the scale."""
    generator = np.random.default_rng(seed)
    cuts = [round(share * len(labels)) for share in (0.7, 0.85)]
    parts = np.split(generator.permutation(len(labels)), cuts)
    if (fewest := min(map(len, parts))) <= length:
        raise InputError(
            f"An episode takes {length + 1} sentences, and the smallest split has {fewest}. "
            "Raise text.sentences or lower text.length."
        )
    centred = vectors - vectors[parts[0]].mean(axis=0)
    projection = generator.normal(size=(vectors.shape[1], dimension)).astype(np.float32)
    projection /= (centred[parts[0]] @ projection).std()
    episodes = [Episodes(centred[part] @ projection, labels[part], length) for part in parts]
    return Splits._make([*episodes, projection])
