"""A shifted distribution of task weights, in a form that anyone can sample and check."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class ShiftPart:
    """The tasks `mean + factor @ z`, for the standard normal z of one range of lengths.

    `beyond` is the share of all z that are longer than these, and `share` that of these.
    """

    share: float
    beyond: float
    mean: Array
    factor: Array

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

    @classmethod
    def of(cls, far_share: float, means: Array, factors: Array) -> "ShiftDistribution":
        """From the near part's and then the far part's mean [2, d] and factor [2, d, d]."""
        near = ShiftPart(1 - far_share, far_share, means[0], factors[0])
        far = ShiftPart(far_share, 0.0, means[1], factors[1])
        return cls((near, far) if far_share else (near,))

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
