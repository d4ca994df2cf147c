"""Features as a matrix of numbers, for models that take nothing else."""

import functools

import numpy as np

from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices

MAX_WIDTH = 5000
# A fit holds several copies of the matrix. A large table may still grow in proportion.
MAX_CELLS = 30_000_000
MAX_GROWTH = 10


def standard_deviation(values: Floats) -> Floats:
    """Each column's standard deviation, without the squares that underflow near 1e-170."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    unit = np.ldexp(1.0, np.frexp(high - low)[1])
    scaled = values - low
    scaled /= unit
    if np.isnan(mean := scaled.mean(axis=0)).any():
        return np.asarray(unit * np.nanstd(scaled, axis=0))
    scaled -= mean
    return np.asarray(unit * np.sqrt(np.square(scaled, out=scaled).mean(axis=0)))


class DesignMatrix:
    """A category becomes a column of 0 and 1 for each value, and text is left out.

    `centre` and `spread` come from the clean context alone, so an attacker cannot move them.
    """

    def __init__(self, clean: Context) -> None:
        self.clean = clean
        self.is_plain = all(column.is_numeric for column in clean.features)
        widths = [
            len(column.values) if column.type == "category" else column.is_numeric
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
        # The feature that each column comes from.
        self.feature_of: Indices = np.repeat(np.arange(len(widths)), widths)
        self.categories = [i for i, c in enumerate(clean.features) if c.type == "category"]

    def expand(self, x: Floats) -> Floats:
        if self.is_plain:
            return x
        wide = x[:, self.feature_of]
        for feature in self.categories:
            block = self.feature_of == feature
            wide[:, block] = x[:, [feature]] == np.arange(block.sum())
        return wide

    def collapse(self, wide: Floats) -> Floats:
        """Undoes `expand`. A category takes the value whose column is highest."""
        x = np.full((len(wide), len(self.clean.features)), np.nan)
        x[:, self.feature_of] = wide
        for feature in self.categories:
            x[:, feature] = wide[:, self.feature_of == feature].argmax(axis=1)
        return x

    @functools.cached_property
    def _scaling(self) -> tuple[Floats, Floats]:
        wide = self.expand(self.clean.x)
        wide = np.where(np.isnan(wide).all(axis=0), 0.0, wide)
        spread = standard_deviation(wide)
        low = np.fmin.reduce(wide)
        return low + np.nanmean(wide - low, axis=0), np.where(spread > 0, spread, 1.0)

    @property
    def centre(self) -> Floats:
        return self._scaling[0]

    @property
    def spread(self) -> Floats:
        return self._scaling[1]

    def standardise(self, x: Floats) -> Floats:
        """A missing value becomes its column's mean."""
        scaled = (self.expand(x) - self.centre) / self.spread
        scaled[np.isnan(scaled)] = 0.0
        return scaled
