"""The poisoning search for logistic regression and other linear models, by influence functions.

Under squared or logistic loss, raising the label of a row x by 1 lowers the loss's gradient by x.
With the loss's Hessian H, one Newton step then moves the weights by H^-1 x, and so the score of a
query q by q' H^-1 x.

The intercept has no penalty, so eliminating it centres the rows. Let h_i be the loss's curvature at
the row x_i, and c the mean of the rows weighted by h. Then the influence of x on q is

    1 / sum(h) + (q - c)' H^-1 (x - c),   with   H = sum_i h_i (x_i - c)(x_i - c)' + penalty * I.

This is exact for ridge regression. For any other linear model it only ranks the rows.
"""

from typing import Any

import numpy as np
from scipy import sparse, special
from scipy.sparse import linalg
from typing_extensions import override

from iclaudit.audit.families.estimators.influence.search import InfluenceSearch
from iclaudit.audit.families.estimators.model import FittedEstimator
from iclaudit.audit.search.influence import Influence
from iclaudit.tables.context import Floats

_MAX_SOLVER_ITERATIONS = 200
_MIN_PENALTY = 1e-6


def _feature_matrix(fit: FittedEstimator, x: Floats) -> Any:
    """Return the rows `x` as a pipeline's last step gets them, in a dense or a sparse matrix."""
    features = fit.transform(x)
    return sparse.csr_array(features) if sparse.issparse(features) else np.asarray(features, float)


def _expected_labels(fit: FittedEstimator, x: Floats) -> Floats:
    """Return the predicted number or class probabilities for the rows `x`, [rows, outputs]."""
    outputs = fit.predict(x)
    are_logits = fit.context.classes and not fit.gives_probabilities
    return np.asarray(special.softmax(outputs, axis=1)) if are_logits else outputs


def _penalty(estimator: Any) -> float:
    """Return a linear `estimator`'s regularisation strength, 1 / C or alpha, kept above zero."""
    parameters = estimator.get_params()
    penalty = 1 / parameters["C"] if "C" in parameters else parameters.get("alpha", 0.0)
    return max(float(penalty), _MIN_PENALTY)


class NewtonSearch(InfluenceSearch):
    """A poisoning search for linear models, which estimates influence by one Newton step."""

    growth = 8  # Editing a few rows hardly changes the influence of the others.

    @override
    def supports(self, last_step: Any) -> bool:
        kind = type(last_step)
        is_linear_svm = kind.__module__.startswith("sklearn.svm") and "Linear" in kind.__name__
        return is_linear_svm or kind.__module__.startswith("sklearn.linear_model")

    @override
    def influences(
        self, fit: FittedEstimator, candidates: Floats, queries: Floats
    ) -> list[Influence]:
        rows = _feature_matrix(fit, fit.context.x)
        curvature = np.ones(rows.shape[0])
        if fit.context.classes:
            # For two classes, this is the logistic loss's curvature p (1 - p).
            curvature = (1 - (_expected_labels(fit, fit.context.x) ** 2).sum(axis=1)) / 2 + 1e-9
        # The centre is subtracted from each product and not from the rows, which may be sparse.
        centre = rows.T @ curvature / curvature.sum()
        penalty = _penalty(fit.last_step)

        def hessian_times(vector: Floats) -> Floats:
            weighted = curvature * (rows @ vector - centre @ vector)
            # The entries of `weighted` sum to 0, so the left factor needs no centring.
            return np.asarray(rows.T @ weighted + penalty * vector)

        hessian = linalg.LinearOperator((len(centre), len(centre)), hessian_times, dtype=float)
        candidate_rows = _feature_matrix(fit, candidates)
        expected = _expected_labels(fit, candidates)
        influences = []
        for centred_query in _feature_matrix(fit, queries) - centre:
            step, _ = linalg.cg(hessian, centred_query, maxiter=_MAX_SOLVER_ITERATIONS)
            weights = 1 / curvature.sum() + candidate_rows @ step - centre @ step
            influences.append(Influence(weights, expected))
        return influences
