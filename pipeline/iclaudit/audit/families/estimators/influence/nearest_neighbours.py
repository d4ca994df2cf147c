"""scikit-learn's nearest neighbours: the rows that pull are those within the k-th distance."""

from typing import Any

import numpy as np

from iclaudit.audit.families.estimators.influence.search import InfluenceSearch
from iclaudit.audit.families.estimators.model import FittedEstimator
from iclaudit.audit.search.influence import Influence
from iclaudit.tables.context import Floats

# Of rows with equal weights the nearer goes first, also among those that are yet outside.
_TIE_BREAK = 1e-4


class NeighbourDistanceSearch(InfluenceSearch):
    def can_read(self, last_step: Any) -> bool:
        is_stock = type(last_step).__module__.startswith("sklearn.")
        return is_stock and hasattr(last_step, "kneighbors")

    def pulls(self, fit: FittedEstimator, sites: Floats, queries: Floats) -> list[Influence]:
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
        return [Influence(each / each.sum()) for each in weights]
