"""Optimisation of a linear fit's certificate, so that it rules out as many rows as it can.

Any parameters and any scaling of the leverage bounds give a true bound, so nearly everything here
is a heuristic that affects only how much is proved. The proof rests on just two things: `_attempt`
certifies on all editable rows and never on a sample, and `certified_radius` believes no count
beyond the k for which the leverage bounds were computed.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from iclaudit.audit.families.linear.rows.certificate import (
    EditableRows,
    RowEditCertificate,
    RowScores,
)
from iclaudit.tables.context import Floats

_MAX_PASSES = 6  # Each pass renews the leverage bounds, and then runs BFGS.
_RADIUS_PRECISION = 0.02  # The search ends once it knows the radius to within this fraction.
_RESTART_LOGITS = (-7.0, -1.5)
_MAX_EVALUATIONS = 30  # No BFGS step starts after this many evaluations.
_MAX_LINE_SEARCH_STEPS = 8
# BFGS gives up after this many steps in a row that each close less than this fraction of the gap.
_MAX_STALLED_STEPS = 4
_MIN_PROGRESS = 0.01


class CertificateTuner:
    """A search for the largest number of poisoned rows that a certificate can rule out.

    For each number of rows that it tries, it lowers the certificate's bound by BFGS, with a warm
    start from the previous attempt.

    Args:
        certificate: The bound on how far k rows can move one prediction in one direction.
    """

    def __init__(self, certificate: RowEditCertificate) -> None:
        self._certificate = certificate
        self._threat = certificate.threat
        self._parameters = certificate.initial_parameters()
        self._scaling = np.ones(len(certificate.editable.count))
        self._scores: RowScores | None = None
        # The witness and the tilt vary on the scale of the tilt, and the logit on a scale of 10.
        tilt = self._parameters[-2]
        scales = np.append(np.full(len(self._parameters) - 1, tilt), 10)
        self._initial_inverse_hessian = np.diag(scales**2) / (30 * certificate.need)
        self._inverse_hessian = self._initial_inverse_hessian

    def certified_radius(self, known: int, limit: int, first_guess: int) -> int:
        """Return the largest number of poisoned rows that could be proved unable to meet the goal.

        The number to try grows geometrically until a proof fails, and is then bisected on a
        logarithmic scale.

        Args:
            known: A radius that is already proved. The result is at least this.
            limit: The largest radius that is of interest.
            first_guess: The radius to try first.
        """
        failed = limit + 1
        k = min(max(first_guess, known + 1), limit)
        while failed - known > max(1, _RADIUS_PRECISION * known):
            previous = self._scaling, self._scores
            ruled_out = self._attempt(k)
            if ruled_out < k:
                failed = k
                if known:  # What suits too many rows is a poor warm start for fewer.
                    self._scaling, self._scores = previous
            known = max(known, int(min(ruled_out, k)))
            if failed > limit:
                k = int(min(max(2 * k, math.sqrt(k * min(ruled_out, limit))), limit))
            else:
                k = max(round(math.sqrt(max(known, 0.5) * failed)), known + 1)
        return known

    def _attempt(self, k: int) -> float:
        """Tune the certificate against `k` poisoned rows, and return the most that it ruled out.

        The result is proved only up to `k`.
        """
        certificate = self._certificate
        ruled_out = 0.0
        previous_bound = math.inf
        self._inverse_hessian = self._inverse_hessian + 0.01 * self._initial_inverse_hessian
        # The leverage bounds take a pass to catch up with the parameters, so the first pass may
        # lose ground. That does not happen to added rows, or to a single row.
        warm_up_passes = 1 if self._threat.adds or k == 1 else 2
        for passes_done in range(_MAX_PASSES):
            editable = self._choose_leverage_bounds(k, restart_logit=math.isinf(previous_bound))
            self._scores, bound, count = certificate.certify(self._parameters, editable, k)
            ruled_out = max(ruled_out, count)
            if ruled_out >= k:
                break
            passes_left = _MAX_PASSES - 1 - passes_done
            expected_fall = (previous_bound - bound) * min(passes_left, 3)
            is_hopeless = expected_fall < bound - certificate.need or math.isinf(bound)
            if passes_done >= warm_up_passes and is_hopeless:
                break
            previous_bound = bound
            objective = functools.partial(
                certificate.bound_and_gradient, editable=self._sample(editable), k=k
            )
            self._parameters, self._inverse_hessian = _minimise(
                objective, self._parameters, self._inverse_hessian, 0.98 * certificate.need
            )
        return ruled_out

    def _sample(self, editable: EditableRows) -> EditableRows:
        """Return a weighted, stratified sample of the `editable` rows, to make tuning cheaper.

        The rows with the highest scores are all kept, and strata grow further down the ranking.
        Before any scores are known, the rows are ranked by leverage bound and the strata are equal.
        """
        size = 250 if self._threat.places_rows else 1500
        if len(editable.count) <= size:
            return editable
        if self._scores is None:
            order = np.argsort(-editable.leverage_bound)
            quantiles = np.linspace(0, 1, size)
        else:
            order = np.argsort(-self._scores.value)
            quantiles = np.geomspace(0.01, 1.01, size) - 0.01
        edges = np.maximum(quantiles * len(order), np.arange(size))
        edges = np.unique(edges.round().astype(np.intp))
        midpoints = order[(edges[:-1] + edges[1:]) // 2]
        # The row with the highest leverage bound joins with next to no weight, so that parameters
        # which make its score infinite are noticed.
        chosen = np.append(midpoints, editable.leverage_bound.argmax())
        return editable.take(chosen, np.append(np.diff(edges), 1e-9))

    def _choose_leverage_bounds(self, k: int, *, restart_logit: bool) -> EditableRows:
        """Return the editable rows with whichever leverage bounds give the tightest certificate.

        Args:
            k: The number of poisoned rows.
            restart_logit: Whether also to try a few fixed values of the certificate's last
                parameter, and keep the best. That parameter matters only if rows are rewritten.
        """
        certificate = self._certificate
        if self._threat.adds and self._threat.places_rows:  # There is nothing to choose.
            return certificate.with_leverage_bounds(k, self._scaling)[0]
        self._scaling = self._updated_scaling(k)
        logits = [self._parameters[-1]]
        if restart_logit and self._threat.changes_features:
            logits += _RESTART_LOGITS
        trials = []
        for editable in certificate.with_leverage_bounds(k, self._scaling):
            sample = self._sample(editable)
            for logit in logits:
                parameters = np.append(self._parameters[:-1], logit)
                bound, _ = certificate.bound_and_gradient(parameters, sample, k)
                trials.append((bound, editable, parameters))
        _, best, self._parameters = min(trials, key=lambda trial: trial[0])
        return best

    def _updated_scaling(self, k: int) -> Floats:
        """Return the Gershgorin scaling that gives high-scoring rows the lowest leverage bounds.

        Only the `k` highest scores enter the certificate. So any other row can take a larger
        leverage bound for free, until its score reaches the k-th highest.
        """
        subset_leverage = self._certificate.subset.subset_leverage
        leverage = subset_leverage.leverage
        scores = self._scores
        scaling = self._scaling
        if scores is not None and k > 1:
            value = np.where(np.isfinite(scores.value), scores.value, 0)
            cutoff = max(np.partition(value, -k)[-k], 0)
            if self._threat.adds:
                scaling = np.clip(1 - cutoff / scores.new_witness_residual**2, 1e-3, 1)
            else:
                # A dropped row's leverage bound α adds α / (1 - α) imbalance² to its score. Solve
                # for the α that brings the score to the cutoff, and subtract the row's leverage.
                imbalance = np.abs(np.nan_to_num(scores.imbalance))
                amplification = np.nan_to_num(scores.amplification, posinf=0)
                headroom = cutoff - value + amplification * imbalance**2
                affordable = np.minimum(headroom / (headroom + imbalance**2), 0.99) - leverage
                affordable[~((headroom > 0) & (affordable > 0))] = 0
                # A row that counts is scaled by how large its residual could grow once k rows go.
                # Any other row is scaled down until its bound uses up what it can afford.
                for _ in range(2):
                    off_diagonal = subset_leverage.off_diagonal_sums(scaling, k)
                    grown_residual = (imbalance + off_diagonal) / np.maximum(1 - leverage, 1e-6)
                    scaling = np.fmin(grown_residual, off_diagonal / affordable)
        return np.clip(np.nan_to_num(scaling, nan=1.0), 1e-9, 1e9)


def _minimise(
    objective: Callable[[Floats], tuple[float, Floats]],
    point: Floats,
    inverse_hessian: Floats,
    target: float,
) -> tuple[Floats, Floats]:
    """Lower a function by BFGS, until it falls below a target, stalls or uses up its evaluations.

    The line search asks only for the weak Wolfe conditions. So it keeps going at the kinks of a
    function that is not smooth, where a library's optimiser would stop.

    Args:
        objective: Returns the function's value and gradient at a point.
        point: [parameters]. The starting point.
        inverse_hessian: [parameters, parameters]. The starting estimate.
        target: A value that is low enough.

    Returns:
        The last point, and the updated estimate of the inverse Hessian.
    """
    value, gradient = objective(point)
    evaluations = 0
    stalled = 0
    while (
        evaluations < _MAX_EVALUATIONS and stalled < _MAX_STALLED_STEPS and target <= value < np.inf
    ):
        direction = -inverse_hessian @ gradient
        slope = float(direction @ gradient)
        if not slope < 0:
            break
        # `accepted` is the longest step that lowered the value enough, and `too_long` the shortest
        # that did not.
        accepted, too_long = 0.0, np.inf
        at_accepted = None
        step = 1.0
        for _ in range(_MAX_LINE_SEARCH_STEPS):
            evaluations += 1
            trial_value, trial_gradient = objective(point + step * direction)
            if trial_value <= value + 1e-4 * step * slope:
                accepted = step
                at_accepted = trial_value, trial_gradient
                if direction @ trial_gradient >= 0.9 * slope or trial_value < target:
                    break
            else:
                too_long = step
            step = 3 * step if too_long == np.inf else accepted + 0.3 * (too_long - accepted)
        if at_accepted is None:
            break
        new_value, new_gradient = at_accepted
        move = accepted * direction
        gradient_change = new_gradient - gradient
        # Steps that close next to none of the gap mean that it will not be closed.
        has_stalled = value - new_value < _MIN_PROGRESS * (value - target)
        stalled = stalled + 1 if has_stalled else 0
        point = point + move
        value, gradient = new_value, new_gradient
        curvature = move @ gradient_change
        if curvature > 0:
            projector = np.eye(len(point)) - np.outer(move, gradient_change) / curvature
            inverse_hessian = (
                projector @ inverse_hessian @ projector.T + np.outer(move, move) / curvature
            )
    return point, inverse_hessian
