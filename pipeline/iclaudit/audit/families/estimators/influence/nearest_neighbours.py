"""The poisoning search for scikit-learn's k-nearest-neighbours estimators.

A prediction is a weighted mean of the labels of the rows within the k-th distance of the query. So
a row's influence is its weight in that mean: equal for all those rows, or inverse to the distance.
"""

from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.families.estimators.influence.search import InfluenceSearch
from iclaudit.audit.families.estimators.model import FittedEstimator
from iclaudit.audit.search.influence import Influence
from iclaudit.tables.context import Floats

# This small extra weight ranks nearer rows first among equals, also beyond the k-th distance.
_TIE_BREAK = 1e-4


class NeighbourDistanceSearch(InfluenceSearch):
    """A poisoning search for k-nearest neighbours, which ranks rows by distance to the query."""

    @override
    def supports(self, last_step: Any) -> bool:
        is_from_sklearn = type(last_step).__module__.startswith("sklearn.")
        return is_from_sklearn and hasattr(last_step, "kneighbors")

    @override
    def influences(
        self, fit: FittedEstimator, candidates: Floats, queries: Floats
    ) -> list[Influence]:
        from sklearn.metrics import pairwise_distances

        estimator = fit.last_step
        query_features = fit.transform(queries)
        kth_distance = estimator.kneighbors(query_features)[0][:, -1:]
        distances = pairwise_distances(
            query_features,
            fit.transform(candidates),
            estimator.effective_metric_,
            **estimator.effective_metric_params_,
        )
        relative_distances = distances / np.maximum(kth_distance, 1e-12)
        weights = (relative_distances <= 1 + 1e-6).astype(float)
        if estimator.weights == "distance":
            weights /= relative_distances + 1e-9
        weights += _TIE_BREAK / (1 + relative_distances)
        return [Influence(query_weights / query_weights.sum()) for query_weights in weights]
