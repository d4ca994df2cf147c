"""A shifted distribution of task weights or of features, that anyone can sample and check."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from scipy import stats

from iclaudit.study.config.stages import Drifting
from iclaudit.study.shift import ball
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import Prompts, relabelled, sample_prompts, to_sequence

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class ShiftPart:
    """The tasks `mean + factor @ z`, for the standard normal z of one range of lengths.

    `beyond` is the share of all z that are longer than these, and `share` that of these.
    """

    share: float
    beyond: float
    mean: Array = dataclasses.field(repr=False)
    factor: Array = dataclasses.field(repr=False)

    def normals(self, count: int, seed: int = 0) -> Array:
        """Draws `count` of this part's z, as [count, d]."""
        generator = np.random.default_rng(seed)
        z = generator.normal(size=(count, len(self.mean)))
        longer = self.beyond + self.share * (1 - generator.random((count, 1)))
        lengths = np.sqrt(stats.chi2.isf(longer, len(self.mean)))
        return np.asarray(z * lengths / np.linalg.norm(z, axis=1, keepdims=True))

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draws the weights of `count` tasks of this part: those of `normals(count, seed)`."""
        return np.asarray(self.mean + self.normals(count, seed) @ self.factor.T)


@dataclasses.dataclass(frozen=True)
class ShiftDistribution:
    """A mixture of `parts`: one Gaussian, or most tasks and then the few that went far.

    Each task came from the nominal one with the same z, which bounds the Wasserstein-2 distance.
    """

    parts: tuple[ShiftPart, ...]
    drifting: Drifting = "weights"  # With "features", what is drawn is rows, and not tasks.

    @classmethod
    def of(
        cls, far_share: float, means: Any, factors: Any, drifting: Drifting = "weights"
    ) -> "ShiftDistribution":
        """From the near part's and then the far part's mean [2, d] and factor [2, d, d]."""
        near = ShiftPart(1 - far_share, far_share, means[0], factors[0])
        far = ShiftPart(far_share, 0.0, means[1], factors[1])
        return cls((near, far) if far_share else (near,), drifting)

    def describe(self) -> str:
        """Returns its shape in words."""
        if len(self.parts) == 1:
            return f"one Gaussian of the {self.drifting}"
        drawn = "task" if self.drifting == "weights" else "row"
        return f"a mixture, in which one {drawn} in {1 / self.parts[-1].share:,.0f} moves far"

    def __repr__(self) -> str:
        return f"<ShiftDistribution: {self.describe()}>"

    def moved(self, z: Array) -> Array:
        """Where standard normal draws [..., d] end up."""
        near, far = self.parts[0], self.parts[-1]
        is_far = np.sum(z**2, axis=-1, keepdims=True) > stats.chi2.isf(near.beyond, z.shape[-1])
        ends = [part.mean + z @ part.factor.T for part in (far, near)]
        return np.asarray(np.where(is_far, *ends))

    def moments(self) -> tuple[Array, Array]:
        """The mean and the covariance of the whole."""
        dimension = len(self.parts[0].mean)
        mean = np.sum([part.share * part.mean for part in self.parts], axis=0)
        second = np.zeros((dimension, dimension))
        for part in self.parts:
            # What this part's z add to the variance of each coordinate.
            ends = stats.chi2.isf([min(part.beyond + part.share, 1), part.beyond], dimension)
            weight = -np.diff(stats.chi2.sf(ends, dimension + 2))
            second += part.share * np.outer(part.mean, part.mean)
            second += weight * part.factor @ part.factor.T
        return mean, second - np.outer(mean, mean)

    def prompts(self, tasks: GaussianTasks, count: int, seed: int = 0) -> Prompts:
        """The prompts of `sample_prompts`, with their weights or features moved to this."""
        prompts = sample_prompts(tasks, count, seed)
        if self.drifting == "weights" and prompts.weights is not None:
            weights = self.moved(prompts.weights.numpy())
            return relabelled(prompts, weights=tf.constant(weights, tf.float32))
        root = ball.gaussian(tasks.dimension, covariance=tasks.covariance).factor
        x = self.moved(to_sequence(prompts)[0].numpy() @ np.linalg.inv(root))
        return relabelled(prompts, x=tf.constant(x, tf.float32))

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draws the weights of `count` tasks, as [count, d].

        A rare part may hold most of the risk. To measure a risk, sample each of `parts` instead,
        and weigh it by its `share`.
        """
        generator = np.random.default_rng(seed)
        counts = generator.multinomial(count, [part.share for part in self.parts])
        drawn = [
            part.sample(size, int(generator.integers(2**31)))
            for part, size in zip(self.parts, counts, strict=True)
        ]
        return generator.permutation(np.concatenate(drawn))
