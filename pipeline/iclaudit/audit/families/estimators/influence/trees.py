"""The poisoning search for trees, forests and boosted trees, by the leaves that rows share.

While its splits stay fixed, a tree predicts the mean label in the query's leaf. So each of that
leaf's n rows has the influence 1 / n, and a forest averages this over its trees. Boosted trees are
treated as a forest, which is enough to rank the rows.
"""

from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.families.estimators.influence.search import InfluenceSearch
from iclaudit.audit.families.estimators.model import FittedEstimator
from iclaudit.audit.search.influence import Influence
from iclaudit.tables.context import Floats


def _library(estimator: Any) -> str:
    """Return the name of the top-level package that defines the `estimator`'s class."""
    return type(estimator).__module__.split(".")[0]


def _is_histogram_boosting(estimator: Any) -> bool:
    return _library(estimator) == "sklearn" and type(estimator).__name__.startswith("HistGradient")


def _boosting_increments(estimator: Any, features: Any) -> Floats:
    """Return what each tree of a histogram boosting model adds to each row's raw score, rescaled.

    That estimator has no `apply` to give leaf indices. The increments stand in for them, since all
    the rows of one leaf get the same increment.
    """
    if hasattr(estimator, "staged_decision_function"):
        stages = np.stack(list(estimator.staged_decision_function(features)), axis=-1)
    else:
        stages = np.stack(list(estimator.staged_predict(features)), axis=-1)
        if estimator.loss in ("poisson", "gamma"):  # The trees add up on a logarithmic scale.
            stages = np.log(stages)
    return np.round(np.diff(stages, prepend=0) / (np.abs(stages).max() or 1), 10)


def _leaf_ids(fit: FittedEstimator, x: Floats) -> Any:
    """Return a number that identifies the leaf of each row of `x` in each tree, [rows, trees]."""
    estimator = fit.last_step
    features = fit.transform(x)
    if _library(estimator) == "lightgbm":
        leaves = estimator.predict(features, pred_leaf=True)
    elif _library(estimator) == "catboost":
        leaves = estimator.calc_leaf_indexes(features)
    elif _is_histogram_boosting(estimator):
        leaves = _boosting_increments(estimator, features)
    else:
        leaves = estimator.apply(features)
    return np.reshape(leaves, (len(x), -1))


class LeafSearch(InfluenceSearch):
    """A poisoning search for tree models, which ranks rows by the leaves shared with the query."""

    @override
    def supports(self, last_step: Any) -> bool:
        if _library(last_step) in ("sklearn", "xgboost"):
            return hasattr(last_step, "apply") or _is_histogram_boosting(last_step)
        return _library(last_step) in ("lightgbm", "catboost")

    @override
    def influences(
        self, fit: FittedEstimator, candidates: Floats, queries: Floats
    ) -> list[Influence]:
        rows = fit.context.x
        # All go through the trees in one call, since boosting increments are rescaled in each call.
        blocks = [queries, candidates]
        if not np.array_equal(rows, candidates, equal_nan=True):
            blocks.append(rows)
        leaves = _leaf_ids(fit, np.vstack(blocks))
        candidate_leaves = leaves[len(queries) :][: len(candidates)]
        row_leaves = leaves[-len(rows) :]
        influences = []
        for query_leaves in leaves[: len(queries)]:
            leaf_sizes = np.maximum((row_leaves == query_leaves).sum(axis=0), 1)
            shares_leaf = candidate_leaves == query_leaves
            influences.append(Influence(shares_leaf @ (1 / leaf_sizes) / len(query_leaves)))
        return influences
