"""Logistic regression and other linear models: one Newton step predicts each row's pull.

With the loss's Hessian H, a row x pulls on the query q by x' H^-1 q.
"""

from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse import linalg

from iclaudit.audit.families.estimators.influence.search import InfluenceSearch
from iclaudit.audit.families.estimators.model import FittedEstimator
from iclaudit.audit.search.influence import Influence
from iclaudit.tables.context import Floats

_MOST_ITERATIONS = 200
_LEAST_PENALTY = 1e-6


def _matrix(fit: FittedEstimator, x: Floats) -> Any:
    features = fit.features(x)
    return sparse.csr_array(features) if sparse.issparse(features) else np.asarray(features, float)


def _expected(fit: FittedEstimator, x: Floats) -> Floats:
    """The number, or the probability of each class."""
    answers = fit.answer(x)
    is_score = fit.context.classes and not fit.gives_probabilities
    return np.asarray(special.softmax(answers, axis=1)) if is_score else answers


def _penalty(estimator: Any) -> float:
    settings = estimator.get_params()
    penalty = 1 / settings["C"] if "C" in settings else settings.get("alpha", 0.0)
    return max(float(penalty), _LEAST_PENALTY)


class NewtonSearch(InfluenceSearch):
    growth = 8  # A few rows hardly change the others' pulls.

    def can_read(self, last_step: Any) -> bool:
        kind = type(last_step)
        is_linear_svm = kind.__module__.startswith("sklearn.svm") and "Linear" in kind.__name__
        return is_linear_svm or kind.__module__.startswith("sklearn.linear_model")

    def pulls(self, fit: FittedEstimator, sites: Floats, queries: Floats) -> list[Influence]:
        rows = _matrix(fit, fit.context.x)
        curvature = np.ones(rows.shape[0])
        if fit.context.classes:
            curvature = (1 - (_expected(fit, fit.context.x) ** 2).sum(axis=1)) / 2 + 1e-9
        # The intercept has no penalty, so it amounts to centring. Sparse rows must stay sparse.
        centre = rows.T @ curvature / curvature.sum()
        penalty = _penalty(fit.last_step)

        def hessian_times(vector: Floats) -> Floats:
            weighted = curvature * (rows @ vector - centre @ vector)
            return np.asarray(rows.T @ weighted + penalty * vector)

        hessian = linalg.LinearOperator((len(centre), len(centre)), hessian_times, dtype=float)
        candidates = _matrix(fit, sites)
        expected = _expected(fit, sites)
        found = []
        for query in _matrix(fit, queries) - centre:
            step, _ = linalg.cg(hessian, query, maxiter=_MOST_ITERATIONS)
            weights = 1 / curvature.sum() + candidates @ step - centre @ step
            found.append(Influence(weights, expected))
        return found
