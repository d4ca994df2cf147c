"""The search for a worst-case shift among mixtures: most tasks move a little, and a few move far.

Write a nominal task as mean + factor z, for a standard normal latent z. Move a share p of the tasks
(the far part) by a root mean square distance R, and the rest (the near part) by r. Pairing each
task with its own image is a coupling, so the shift stays within the Wasserstein-2 ball if

    p R^2 + (1 - p) r^2 <= radius^2.

Where a learner's output saturates, its risk gains most for each unit of that budget on tasks far
from the nominal ones, which no Gaussian in the ball reaches. The far part takes the z of the
largest norms, whose tasks have the least way to go.

The search picks R from a fixed list by scaling those tasks, improves their direction at that R by
gradient ascent, and then splits the budget between them and the worst Gaussian. One of the splits
is that Gaussian alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from iclaudit.study.common.graphs import loop
from iclaudit.study.shift.ascent import BLOCK_SIZE, LatentRegion, unrestricted
from iclaudit.study.shift.ball import Gaussian
from iclaudit.study.shift.parameterisations import Offset

# How far beyond the radius the far part may move, in root mean square norms of a nominal task.
_FAR_DISTANCES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0)
# The shares of the radius by which the near part may move. The first leaves no far part.
_NEAR_RADIUS_SHARES = (1.0, 0.75, 0.5, 0.25, 0.1, 0.0)
# Between the last two distances, a risk that grows as R^2 gains the same for its cost, and one
# that grows as R^4 gains 16 times as much. Gains below the floor are rounding.
_UNBOUNDED_GROWTH = 2.0
_ROUNDING_FLOOR = 1e-6


class Tail(NamedTuple):
    """The tail of a standard normal vector z: the draws whose squared norm exceeds a threshold.

    Divided by `stretch`, these draws have unit covariance. The norm of an offset to a mean and a
    factor is then the root mean square distance that they move, as it is for a whole Gaussian.

    Attributes:
        lengths: Evenly spaced quantiles of |z| / stretch within the tail, [BLOCK_SIZE].
        stretch: The standard deviation of each coordinate of z within the tail.
        threshold: The least squared norm in the tail.
    """

    lengths: tf.Tensor
    stretch: tf.Tensor
    threshold: tf.Tensor

    @property
    def region(self) -> LatentRegion:
        """The region to sample this part's tasks from: standard normal draws with a large norm."""
        return unrestricted()._replace(lengths=self.lengths)

    def centre(self, nominal: Gaussian) -> Gaussian:
        """Rewrite the Gaussian `nominal` so that it takes this tail's standardised draws.

        The result maps z / stretch to the task that `nominal` gives for z.
        """
        return Gaussian(nominal.mean, nominal.factor * self.stretch)


class Mixture(NamedTuple):
    """A shifted task distribution of two parts: a near bulk, and a rare tail that moves far.

    Attributes:
        near: Maps each standard normal z outside the tail to a task.
        far: Maps z / tail.stretch to a task, for each z in the tail.
        far_share: The probability of the tail.
        tail: The z of the largest norms.
    """

    near: Gaussian
    far: Gaussian
    far_share: tf.Tensor
    tail: Tail

    @classmethod
    def of_gaussian(cls, gaussian: Gaussian) -> "Mixture":
        """Return the mixture that is just `gaussian`, with an empty far part."""
        tail = Tail(tf.zeros(BLOCK_SIZE), tf.constant(1.0), unrestricted().limit)
        return cls(gaussian, gaussian, tf.constant(0.0), tail)

    def parameters(self) -> dict[str, tf.Tensor]:
        """Return the mixture's moments and the parameters of both parts, as named tensors.

        Let p be the far share and s the tail's stretch. The tail holds p s^2 I of E[z z'] = I, so
        the near part holds (1 - p s^2) I. By the law of total covariance, the mixture's is

            (1 - p s^2) near.covariance + p far.covariance + p (1 - p) gap gap',

        where gap is the difference between the two means.

        Returns:
            The whole mixture's "mean" [d] and "covariance" [d, d], the "far_share", and the near
            and far "part_means" [2, d] and "part_factors" [2, d, d]. Both factors multiply z
            itself, and not z / s.
        """
        share, near, far = self.far_share, self.near, self.far
        mean = (1 - share) * near.mean + share * far.mean
        gap = far.mean - near.mean
        covariance = (1 - share * self.tail.stretch**2) * near.covariance + share * far.covariance
        return {
            "mean": mean,
            "covariance": covariance + share * (1 - share) * gap[:, None] * gap,
            "far_share": share,
            "part_means": tf.stack([near.mean, far.mean]),
            "part_factors": tf.stack([near.factor, far.factor / self.tail.stretch]),
        }


def _upper_quantiles(shape: float, shares: tf.Tensor) -> tf.Tensor:
    """Invert the survival function of a gamma distribution at `shares`, by bisection.

    The distribution has the given `shape` and the scale 1. TensorFlow Probability's inverse works
    from 1 - share, and gives infinity for a share below 1e-16.
    """

    def bisect(below: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        is_below = tf.math.igammac(tf.constant(shape, tf.float64), below + step) >= shares
        return tf.where(is_below, below + step, below), step / 2

    highest = 3 * shape + 200  # Less than 1e-60 of the distribution lies above it.
    start = tf.zeros_like(shares), tf.constant(highest / 2, tf.float64)
    return loop(lambda _, step: step > 1e-8, bisect, start)[0]


def tails(shares: tf.Tensor, dimension: int) -> Tail:
    """Describe the tails of a standard normal vector z that have the given probabilities.

    |z|^2 / 2 has a gamma distribution of the shape d / 2, which gives the threshold t and the
    quantiles of the norm. A gamma density times its argument is its shape times the density of the
    next shape. So E[|z|^2; |z|^2 > t] = d Q(d / 2 + 1, t / 2), where Q is the survival function.
    Dividing by d and by the tail's probability gives the variance of each coordinate in the tail.

    Args:
        shares: The probability of each tail, [k].
        dimension: The number of coordinates, d.

    Returns:
        The k tails, along the first axis of each field.
    """
    shape = tf.constant(dimension / 2, tf.float64)
    share = tf.maximum(tf.cast(shares, tf.float64), 1e-30)
    # The first column gives the tail's threshold, and the others the midpoints of equal strata.
    quantiles = tf.constant(
        [1, *(1 - (i + 0.5) / BLOCK_SIZE for i in range(BLOCK_SIZE))], tf.float64
    )
    half_squared_norms = _upper_quantiles(dimension / 2, share[:, None] * quantiles)
    variance = tf.math.igammac(shape + 1, half_squared_norms[:, 0]) / share
    lengths = tf.sqrt(2 * half_squared_norms[:, 1:] / variance[:, None])
    stretch = tf.sqrt(variance)
    threshold = 2 * half_squared_norms[:, 0]
    return Tail(*(tf.cast(part, tf.float32) for part in (lengths, stretch, threshold)))


def _moved(gaussian: Gaussian, offset: Offset, share: tf.Tensor | float = 1.0) -> Gaussian:
    """Return `gaussian` with `share` times `offset` added to its mean and its factor."""
    return Gaussian(gaussian.mean + share * offset.mean, gaussian.factor + share * offset.spread)


def _offset(moved: Gaussian, origin: Gaussian) -> Offset:
    """Return the differences of mean and of factor from the Gaussian `origin` to `moved`."""
    return Offset(moved.mean - origin.mean, moved.factor - origin.factor)


def _map_rows(function: Callable[..., tf.Tensor], *lists: Any) -> tf.Tensor:
    """Call a scalar `function` on each entry along the first axis of `lists`, in a graph loop.

    Unlike a Python loop, this puts only one copy of the learner into the graph.
    """
    return tf.map_fn(
        lambda row: function(*row), lists, fn_output_signature=tf.float32, parallel_iterations=1
    )


def _best(values: tf.Tensor, candidates: Any) -> Any:
    """Return the entry of the stacked `candidates` at the first non-NaN maximum of `values`."""
    index = tf.argmax(tf.where(tf.math.is_nan(values), -float("inf"), values))
    return tf.nest.map_structure(lambda part: part[index], candidates)


def search(
    nominal: Gaussian,
    gaussian: Gaussian,
    radius: tf.Tensor,
    tails_of: Callable[[tf.Tensor], Tail],
    risk: Callable[[Gaussian, LatentRegion], tf.Tensor],
    ascend: Callable[[Gaussian, tf.Tensor, LatentRegion, Offset], Gaussian],
) -> tuple[Mixture, tf.Tensor]:
    """Find a two-part mixture of high risk within a Wasserstein-2 ball around a Gaussian.

    Args:
        nominal: The centre of the ball.
        gaussian: The worst Gaussian that was found in the ball. The near part moves towards it.
        radius: The radius of the ball.
        tails_of: Maps probabilities [k] to their tails, as `tails` does.
        risk: Estimates the risk of a Gaussian within a region, always on the same draws.
        ascend: Runs gradient ascent, given a centre, a radius, a region and a starting offset.

    Returns:
        The worst mixture found, and whether its risk looks unbounded: the gain in risk for each
        unit of budget still more than doubles between the two largest distances.
    """
    # `scaling` is the offset of norm 1 that scales every task about the origin.
    size = tf.linalg.global_norm(list(nominal))
    scaling = Offset(nominal.mean / size, nominal.factor / size)

    def scaled_risk(distance: tf.Tensor, tail: Tail) -> tf.Tensor:
        return risk(_moved(tail.centre(nominal), scaling, distance), tail.region)

    # First choose R. Spending the whole radius on the far part gives it the share (radius / R)^2,
    # so the total risk rises in proportion to that part's own rise over R^2.
    distances = radius + size * tf.constant(_FAR_DISTANCES)
    far_tails = tails_of((radius / distances) ** 2)
    risks = _map_rows(scaled_risk, distances, far_tails)
    gains = (risks - _map_rows(scaled_risk, 0 * distances, far_tails)) / distances**2
    # The comparison is negated so that a NaN gain counts as unbounded.
    unbounded = ~(gains[-1] <= _UNBOUNDED_GROWTH * tf.maximum(gains[-2], _ROUNDING_FLOOR))
    distance, tail, far_risk = _best(gains, (distances, far_tails, risks))

    # Then look for a worse direction than scaling at that R, and keep the worse of the two.
    start = Offset(distance * scaling.mean, distance * scaling.spread)
    ascended = ascend(tail.centre(nominal), distance, tail.region, start)
    offsets = tf.nest.map_structure(
        lambda *both: tf.stack(both), start, _offset(ascended, tail.centre(nominal))
    )
    far_offset = _best(tf.stack([far_risk, risk(ascended, tail.region)]), offsets)

    def mixture(near: tf.Tensor, share: tf.Tensor, tail: Tail) -> Mixture:
        near_part = _moved(nominal, _offset(gaussian, nominal), near)
        return Mixture(near_part, _moved(tail.centre(nominal), far_offset), share, tail)

    def split_risk(*settings: Any) -> tf.Tensor:
        return total_risk(mixture(*settings), risk)

    # Last, split the budget. With r = near * radius, p R^2 + (1 - p) r^2 = radius^2 gives
    # p = (radius^2 - r^2) / (R^2 - r^2).
    near = tf.constant(_NEAR_RADIUS_SHARES)
    shares = radius**2 * (1 - near**2) / (distance**2 - (radius * near) ** 2)
    splits = (near, shares, tails_of(shares))
    best_split = _best(_map_rows(split_risk, *splits), splits)
    return mixture(*best_split), unbounded


def total_risk(mixture: Mixture, risk: Callable[[Gaussian, LatentRegion], tf.Tensor]) -> tf.Tensor:
    """Return the risk of a `mixture`, given a function that estimates the `risk` of each part.

    Each part is scored on its own draws, so that a rare one is known as well as the other. The near
    part needs no weight, since its draws that fall in the tail add 0 to its mean.
    """
    near = risk(mixture.near, unrestricted(mixture.tail.threshold))
    return tf.cond(
        mixture.far_share > 0,
        lambda: near + mixture.far_share * risk(mixture.far, mixture.tail.region),
        lambda: near,
    )
