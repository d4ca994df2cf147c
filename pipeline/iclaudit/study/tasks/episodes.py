"""Prompts for in-context binary classification, drawn from labelled sentence embeddings."""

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
    """A task family whose prompts are distinct embedded sentences with labels of -1 and 1.

    All labels of a prompt are flipped together with probability 1/2, so that a learner must read
    the context and cannot memorise the classes.

    Attributes:
        features: The sentences' projected embeddings, [sentences, d].
        labels: The sentences' labels, [sentences].
        length: The number of labelled sentences in a prompt, not counting the query.
    """

    features: NDArray[np.float32]
    labels: NDArray[np.float32]
    length: int

    def sample(self, seed: tf.Tensor, count: int) -> Prompts:
        """Draw `count` prompts of distinct sentences, using the stateless `seed`."""
        row_seed, sign_seed = randomness.split(seed, 2)
        rows = distinct_rows(row_seed, count, len(self.labels), self.length + 1)
        signs = tf.where(tf.random.stateless_uniform([count, 1], sign_seed) < 0.5, -1.0, 1.0)
        return from_sequence(tf.gather(self.features, rows), signs * tf.gather(self.labels, rows))


class Splits(NamedTuple):
    """The training, validation and test splits of embedded sentences, each as a task family.

    Attributes:
        training: The episodes to train on.
        validation: The episodes for early stopping.
        test: The episodes to score on.
        projection: The matrix [embedding size, d] that maps a centred embedding to its features.
    """

    training: Episodes
    validation: Episodes
    test: Episodes
    projection: NDArray[np.float32]


def split_episodes(
    vectors: NDArray[np.float32],
    labels: NDArray[np.float32],
    dimension: int,
    length: int,
    seed: int,
) -> Splits:
    """Split labelled embeddings 70/15/15, and reduce their dimension by a random projection.

    The training split sets the mean that is subtracted, and the scale of the projection.

    Args:
        vectors: The sentences' embeddings, [sentences, embedding size].
        labels: The sentences' labels, which are -1 or 1.
        dimension: The number of features to project to.
        length: The number of labelled sentences in a prompt.
        seed: The seed of the split and of the projection.

    Raises:
        InputError: If a split has too few sentences for one prompt.
    """
    generator = np.random.default_rng(seed)
    cuts = [round(share * len(labels)) for share in (0.7, 0.85)]
    parts = np.split(generator.permutation(len(labels)), cuts)
    fewest = min(map(len, parts))
    if fewest <= length:
        raise InputError(
            f"An episode takes {length + 1} sentences, and the smallest split has {fewest}. "
            "Raise text.sentences or lower text.length."
        )
    centred = vectors - vectors[parts[0]].mean(axis=0)
    projection = generator.normal(size=(vectors.shape[1], dimension)).astype(np.float32)
    projection /= (centred[parts[0]] @ projection).std()
    episodes = [Episodes(centred[part] @ projection, labels[part], length) for part in parts]
    return Splits._make([*episodes, projection])
