"""The worst-case distribution of task weights or features, in a form to sample and check."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from scipy import stats

from iclaudit.study.config.stages import ShiftedQuantity
from iclaudit.study.shift import ball
from iclaudit.study.tasks.gaussian import GaussianTasks
from iclaudit.study.tasks.prompts import Prompts, relabelled, sample_prompts, to_sequence

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class ShiftPart:
    """One component of a shifted distribution: `mean + factor @ z`, for z in a range of norms.

    The latent z is standard normal, conditioned on its norm lying between two quantiles.

    Attributes:
        share: The probability that z is in this range, which is the component's mixture weight.
        beyond: The probability that z has a norm above this range.
        mean: The component's mean, [d].
        factor: The matrix that multiplies z, [d, d].
    """

    share: float
    beyond: float
    mean: Array = dataclasses.field(repr=False)
    factor: Array = dataclasses.field(repr=False)

    def normals(self, count: int, seed: int = 0) -> Array:
        """Draw `count` standard normal vectors with norms in this part's range, as [count, d]."""
        generator = np.random.default_rng(seed)
        z = generator.normal(size=(count, len(self.mean)))
        # The direction of z is uniform, and its squared norm is chi-squared. The inverse
        # survival function at a uniform draw from (beyond, beyond + share] is in this part's range.
        survival = self.beyond + self.share * (1 - generator.random((count, 1)))
        lengths = np.sqrt(stats.chi2.isf(survival, len(self.mean)))
        return np.asarray(z * lengths / np.linalg.norm(z, axis=1, keepdims=True))

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw `count` task weights (or feature rows) from this mixture component, as [count, d].

        They are `mean + factor @ z` for the z of `normals(count, seed)`.
        """
        return np.asarray(self.mean + self.normals(count, seed) @ self.factor.T)


@dataclasses.dataclass(frozen=True)
class ShiftDistribution:
    """A shifted distribution of task weights or features: a Gaussian, or a mixture of two parts.

    In a mixture, the near part holds most draws, and the far part holds the few whose standard
    normal latent z has the largest norms. Pairing each draw with the unshifted one of the same z
    is a coupling, whose cost is an upper bound on the Wasserstein-2 distance.

    Attributes:
        parts: The near part, and then the far part if there is one.
        drifting: What a draw is: a task's "weights", or one row's "features".
    """

    parts: tuple[ShiftPart, ...]
    drifting: ShiftedQuantity = "weights"

    @classmethod
    def of(
        cls, far_share: float, means: Any, factors: Any, drifting: ShiftedQuantity = "weights"
    ) -> "ShiftDistribution":
        """Build a shifted distribution from the parameters of its near part and its far part.

        Args:
            far_share: The mixture weight of the far part. With 0 the result is a single Gaussian.
            means: The near part's mean and then the far part's, [2, d].
            factors: Their factors, [2, d, d].
            drifting: Whether the distribution is of task "weights" or of "features".
        """
        near = ShiftPart(1 - far_share, far_share, means[0], factors[0])
        far = ShiftPart(far_share, 0.0, means[1], factors[1])
        parts = (near, far) if far_share else (near,)
        return cls(parts, drifting)

    def describe(self) -> str:
        """Return a short phrase that says whether the distribution is a Gaussian or a mixture."""
        if len(self.parts) == 1:
            return f"one Gaussian of the {self.drifting}"
        drawn = "task" if self.drifting == "weights" else "row"
        return f"a mixture, in which one {drawn} in {1 / self.parts[-1].share:,.0f} moves far"

    def __repr__(self) -> str:
        return f"<ShiftDistribution: {self.describe()}>"

    def moved(self, z: Array) -> Array:
        """Map standard normal draws `z` [..., d] to the matching draws of this distribution."""
        near, far = self.parts[0], self.parts[-1]
        is_far = np.sum(z**2, axis=-1, keepdims=True) > stats.chi2.isf(near.beyond, z.shape[-1])
        if_far, if_near = (part.mean + z @ part.factor.T for part in (far, near))
        return np.asarray(np.where(is_far, if_far, if_near))

    def moments(self) -> tuple[Array, Array]:
        """Return the mean [d] and the covariance [d, d] of the whole mixture.

        A part holds the z with a < |z|^2 < b. By symmetry they add nothing to E[z], and add w I to
        E[z z'], where w = E[|z|^2; a < |z|^2 < b] / d. The chi-squared densities satisfy
        t f_d(t) = d f_(d+2)(t), so w is the probability of (a, b) with d + 2 degrees of freedom.
        The part therefore adds share * mean mean' + w * factor factor' to the second moment.
        """
        dimension = len(self.parts[0].mean)
        mean = np.sum([part.share * part.mean for part in self.parts], axis=0)
        second_moment = np.zeros((dimension, dimension))
        for part in self.parts:
            ends = stats.chi2.isf([min(part.beyond + part.share, 1), part.beyond], dimension)
            weight = -np.diff(stats.chi2.sf(ends, dimension + 2))
            second_moment += part.share * np.outer(part.mean, part.mean)
            second_moment += weight * part.factor @ part.factor.T
        return mean, second_moment - np.outer(mean, mean)

    def prompts(self, tasks: GaussianTasks, count: int, seed: int = 0) -> Prompts:
        """Draw prompts whose task weights or features follow this shifted distribution.

        They are the prompts of `sample_prompts`, shifted and then relabelled with the same noise.

        Args:
            tasks: The unshifted tasks.
            count: The number of prompts.
            seed: The seed for `sample_prompts`.
        """
        prompts = sample_prompts(tasks, count, seed)
        if self.drifting == "weights" and prompts.weights is not None:
            weights = self.moved(prompts.weights.numpy())
            return relabelled(prompts, weights=tf.constant(weights, tf.float32))
        root = ball.gaussian(tasks.dimension, covariance=tasks.covariance).factor
        x = self.moved(to_sequence(prompts)[0].numpy() @ np.linalg.inv(root))
        return relabelled(prompts, x=tf.constant(x, tf.float32))

    def sample(self, count: int, seed: int = 0) -> Array:
        """Draw `count` task weights (or feature rows) from the whole mixture, as [count, d].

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
