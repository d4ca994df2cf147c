"""scikit-learn's nearest neighbours: the rows that pull are those within the k-th distance."""

from typing import Any

import numpy as np

from iclaudit.audit.blackbox.estimator import Fit
from iclaudit.audit.blackbox.inside.search import InsideSearch, Pulls
from iclaudit.tables.context import Floats

# Of rows with equal weights the nearer goes first, also among those that are yet outside.
_TIE_BREAK = 1e-4


class Distances(InsideSearch):
    def can_read(self, last_step: Any) -> bool:
        is_stock = type(last_step).__module__.startswith("sklearn.")
        return is_stock and hasattr(last_step, "kneighbors")

    def pulls(self, fit: Fit, sites: Floats, queries: Floats) -> list[Pulls]:
        from sklearn.metrics import pairwise_distances

        estimator = fit.last_step
        asked = fit.features(queries)
        radius = estimator.kneighbors(asked)[0][:, -1:]
        distances = pairwise_distances(
            asked,
            fit.features(sites),
            estimator.effective_metric_,
            **estimator.effective_metric_params_,
        )
        relative = distances / np.maximum(radius, 1e-12)
        weights = (relative <= 1 + 1e-6).astype(float)
        if estimator.weights == "distance":
            weights /= relative + 1e-9
        weights += _TIE_BREAK / (1 + relative)
        return [Pulls(each / each.sum()) for each in weights]
