"""The encoding of a table's features as a standardised numeric matrix, for linear algebra."""

import functools

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices

MAX_WIDTH = 5000
# A fit holds several copies of the matrix, so its cells are capped. A table that is large already
# may still grow to `MAX_GROWTH` times its own number of columns.
MAX_CELLS = 30_000_000
MAX_GROWTH = 10


def standard_deviation(values: Floats) -> Floats:
    """Return the standard deviation of each column of `values`, ignoring NaN.

    Each column is first divided by a power of two near its range, which is exact. Otherwise the
    squares of values near 1e-170 would underflow.
    """
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    unit = np.ldexp(1.0, np.frexp(high - low)[1])
    scaled = values - low
    scaled /= unit
    mean = scaled.mean(axis=0)
    if np.isnan(mean).any():
        return np.asarray(unit * np.nanstd(scaled, axis=0))
    scaled -= mean
    return np.asarray(unit * np.sqrt(np.square(scaled, out=scaled).mean(axis=0)))


class DesignMatrix:
    """An encoder that one-hot encodes categorical features, leaves out text, and standardises.

    Vectors are left out too. The scaling comes from the clean context alone, so an attacker cannot
    move it.

    Args:
        clean: The clean rows.

    Attributes:
        feature_of: [encoded columns]. The index of the feature that each encoded column comes from.
        categories: The indices of the categorical features.

    Raises:
        InputError: If the encoding would have too many columns to fit in memory.
    """

    def __init__(self, clean: Context) -> None:
        self.clean = clean
        self._is_all_numeric = all(column.is_numeric for column in clean.features)
        widths = [
            len(column.values) if column.type == "category" else int(column.is_numeric)
            for column in clean.features
        ]
        limit = min(MAX_WIDTH, max(MAX_CELLS // max(len(clean), 1), MAX_GROWTH * len(widths)))
        if sum(widths) > limit:
            widest = clean.features[np.argmax(widths)]
            raise InputError(
                f"The categories make {sum(widths):,} columns, and with {len(clean):,} rows the "
                f"limit is {limit:,}. {widest.name!r} has {max(widths):,} values: leave it out "
                "with --exclude, or use fewer rows with --context_rows."
            )
        self.feature_of: Indices = np.repeat(np.arange(len(widths)), widths)
        self.categories = [i for i, c in enumerate(clean.features) if c.type == "category"]

    def expand(self, x: Floats) -> Floats:
        """Encode features `x`, [rows, features], as unscaled [rows, encoded columns]."""
        if self._is_all_numeric:
            return x
        wide = x[:, self.feature_of]
        for feature in self.categories:
            block = self.feature_of == feature
            wide[:, block] = x[:, [feature]] == np.arange(block.sum())
        return wide

    def collapse(self, wide: Floats) -> Floats:
        """Decode `wide`, [rows, encoded columns], into [rows, features], which inverts `expand`.

        A category takes the value whose one-hot column is highest, and a text becomes NaN.
        """
        x = np.full((len(wide), len(self.clean.features)), np.nan)
        x[:, self.feature_of] = wide
        for feature in self.categories:
            x[:, feature] = wide[:, self.feature_of == feature].argmax(axis=1)
        return x

    @functools.cached_property
    def _scaling(self) -> tuple[Floats, Floats]:
        """The mean and the standard deviation of each encoded column in the clean context."""
        wide = self.expand(self.clean.x)
        wide = np.where(np.isnan(wide).all(axis=0), 0.0, wide)
        spread = standard_deviation(wide)
        low = np.fmin.reduce(wide)
        return low + np.nanmean(wide - low, axis=0), np.where(spread > 0, spread, 1.0)

    @property
    def centre(self) -> Floats:
        """The mean of each encoded column in the clean context."""
        return self._scaling[0]

    @property
    def spread(self) -> Floats:
        """The standard deviation of each encoded column in the clean context, or 1 if constant."""
        return self._scaling[1]

    def standardise(self, x: Floats) -> Floats:
        """Encode and standardise features `x`, [rows, features], as [rows, encoded columns].

        A missing number becomes its column's mean, which is 0.
        """
        scaled = (self.expand(x) - self.centre) / self.spread
        scaled[np.isnan(scaled)] = 0.0
        return scaled
