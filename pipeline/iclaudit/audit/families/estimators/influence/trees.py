"""Trees, forests and boosted trees: a row pulls on a query through the leaves that they share."""

from typing import Any

import numpy as np

from iclaudit.audit.families.estimators.influence.search import InfluenceSearch
from iclaudit.audit.families.estimators.model import FittedEstimator
from iclaudit.audit.search.influence import Influence
from iclaudit.tables.context import Floats


def _library(estimator: Any) -> str:
    return type(estimator).__module__.split(".")[0]


def _is_histogram_boosting(estimator: Any) -> bool:
    return _library(estimator) == "sklearn" and type(estimator).__name__.startswith("HistGradient")


def _steps_of_boosting(estimator: Any, features: Any) -> Floats:
    """Returns what each tree adds to each row. It has no `apply`, but a leaf's rows get alike."""
    if hasattr(estimator, "staged_decision_function"):
        stages = np.stack(list(estimator.staged_decision_function(features)), axis=-1)
    else:
        stages = np.stack(list(estimator.staged_predict(features)), axis=-1)
        stages = np.log(stages) if estimator.loss in ("poisson", "gamma") else stages
    return np.round(np.diff(stages, prepend=0) / (np.abs(stages).max() or 1), 10)


def _leaves(fit: FittedEstimator, x: Floats) -> Any:
    """Returns, as [rows, trees], a number that is equal for the rows of one leaf."""
    estimator = fit.last_step
    features = fit.features(x)
    if _library(estimator) == "lightgbm":
        leaves = estimator.predict(features, pred_leaf=True)
    elif _library(estimator) == "catboost":
        leaves = estimator.calc_leaf_indexes(features)
    elif _is_histogram_boosting(estimator):
        leaves = _steps_of_boosting(estimator, features)
    else:
        leaves = estimator.apply(features)
    return np.reshape(leaves, (len(x), -1))


class LeafSearch(InfluenceSearch):
    def can_read(self, last_step: Any) -> bool:
        if _library(last_step) in ("sklearn", "xgboost"):
            return hasattr(last_step, "apply") or _is_histogram_boosting(last_step)
        return _library(last_step) in ("lightgbm", "catboost")

    def pulls(self, fit: FittedEstimator, sites: Floats, queries: Floats) -> list[Influence]:
        """In each tree, the query's leaf gives each of its rows an equal share."""
        rows = fit.context.x
        is_same = np.array_equal(rows, sites, equal_nan=True)
        leaves = _leaves(fit, np.vstack([queries, sites] if is_same else [queries, sites, rows]))
        of_sites = leaves[len(queries) :][: len(sites)]
        of_rows = leaves[-len(rows) :]
        found = []
        for own in leaves[: len(queries)]:
            sizes = np.maximum((of_rows == own).sum(axis=0), 1)
            found.append(Influence((of_sites == own) @ (1 / sizes) / len(own)))
        return found
