"""A closed form for how far one row can move a linear prediction, if its features have no limits.

The derivation is this project's own, from the standard updates of least squares by one row.

Notation. The coordinates are whitened, so that the clean table's penalised Gram matrix is the
identity, and they include the intercept. The clean fit is w*, and the query is q. The attacker
replaces a row u, with the label y and the leverage h = |u|², by a row v with the label y'. Some
features are free to take any value, and the others keep theirs.

Step 1: remove the old row. Its leave-one-out residual is ε = (y - u·w*) / (1 - h). The fit becomes
w = w* - ε u, so the prediction falls by ε u·q. The inverse Gram matrix is K = I + u uᵀ / (1 - h).

Step 2: add the new row. If e is its residual in the final fit, the normal equations make that fit
w + K p, with p = e v. So the prediction rises by p·c, where c = K q. The residual must satisfy
e = y' - v·(w + K p). Multiplied by e, this is

    e² - e y' + p·(w + K p) = 0.

Step 3: eliminate e. Split u into its projection on the directions of the free features, and a fixed
part of length l along a unit vector j. That length is positive, since the attacker cannot change
the intercept's column. Every legal v has v·j = l, so e = p·j / l. Within the span of j and the free
directions, the equation becomes the ellipsoid

    pᵀM p + b·p = 0,  with M = K + j jᵀ / l² and b = w - y' j / l.

Each of its points with p·j other than 0 comes from the legal row v = p / e, and the others are
limits of such points. By the Sherman-Morrison formula, M⁻¹ = I - u uᵀ - z zᵀ with z = j - l u.

Step 4: maximise. The ellipsoid has the centre -M⁻¹b / 2, and p·c is linear, so its maximum is

    (sqrt(bᵀM⁻¹b cᵀM⁻¹c) - cᵀM⁻¹b) / 2,  at  2p = sqrt(bᵀM⁻¹b / cᵀM⁻¹c) M⁻¹c - M⁻¹b.

Less the fall of step 1, this is the most that the row can add to the prediction. It is finite,
since a row far from the others has so much leverage that the fit passes through it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.design_matrix import standard_deviation
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Proof, Search
from iclaudit.audit.core.threat import Threat, label_extremes
from iclaudit.audit.core.threats import ChangeBoth, ChangeFeatures
from iclaudit.audit.families.linear.model import LinearModel, clean_fit
from iclaudit.audit.search.ridge import RidgeFit
from iclaudit.tables.context import Flags, Floats

# Without a row whose leverage is nearer to 1 than this, the fit is as good as singular.
_MIN_ONE_MINUS_LEVERAGE = 1e-6
_ROWS_TO_PROPOSE = 3


def free_features(threat: Threat) -> Flags:
    """Flag the features that the `threat` lets the attacker set to any real number, [features]."""
    limits = threat.limits
    return np.asarray(np.isinf(limits.low) & np.isinf(limits.largest_change))[:-1]


class SingleRowOptimum(NamedTuple):
    """For each row, the most that rewriting it alone can raise a linear prediction, and how.

    Attributes:
        rise: [rows]. The supremum of the prediction's rise. It is NaN for a row whose leverage is
            nearly 1.
        uncertainty: [rows]. How far rounding may have moved `rise`.
        change: [rows, free features]. What to add to the row's free features, in the table's own
            units. It is not finite if the supremum is reached only at infinity.
    """

    rise: Floats
    uncertainty: Floats
    change: Floats


def single_row_optimum(
    fit: RidgeFit, free: Flags, point: Floats, labels: Floats, new_labels: Floats, error: float
) -> SingleRowOptimum:
    """Compute how far each row alone can raise a linear prediction by changing its free features.

    The module's docstring derives the closed form, and defines the symbols in the comments.

    Args:
        fit: The fit to the clean rows, which must have full rank.
        free: [features]. The features that may take any value.
        point: [coordinates]. The query, in the fit's whitened coordinates.
        labels: [rows]. The clean labels, less their mean.
        new_labels: [rows]. The label that each row gets when it is rewritten, less the same mean.
        error: The relative rounding error of the coordinates and labels.
    """
    columns = free[fit.design.feature_of]
    free_axes, triangle = np.linalg.qr(np.pad(fit.basis[columns], [(0, 0), (0, 1)]).T)
    fixed = fit.rows - fit.rows @ free_axes @ free_axes.T
    length = np.linalg.norm(fixed, axis=1)  # l

    def in_row_basis(vector: Floats) -> Floats:
        """Project a `vector` on the free axes and then on each row's fixed part: [rows, axes]."""
        along_free_axes = np.tile(vector @ free_axes, (len(fixed), 1))
        return np.column_stack([along_free_axes, fixed @ vector / length])

    def dot(first: Floats, second: Floats) -> Floats:
        return np.asarray(np.einsum("ij,ij->i", first, second))

    # Step 1: remove each row.
    old_row = np.column_stack([fit.rows @ free_axes, length])  # u
    weights = fit.rows.T @ labels  # w*
    influence = fit.rows @ point  # u·q
    one_minus_leverage = 1 - dot(old_row, old_row)
    one_minus_leverage[one_minus_leverage < _MIN_ONE_MINUS_LEVERAGE] = np.nan
    left_out_residual = (labels - fit.rows @ weights) / one_minus_leverage  # ε

    # Steps 2 and 3: the prediction rises by p·c, for any p on the ellipsoid pᵀM p + b·p = 0.
    b = in_row_basis(weights) - old_row * left_out_residual[:, None]
    b[:, -1] -= new_labels / length
    c = in_row_basis(point) + old_row * (influence / one_minus_leverage)[:, None]
    z = np.eye(old_row.shape[1])[-1] - old_row * length[:, None]

    def times_inverse(vectors: Floats) -> Floats:
        """Multiply each row's vector by the inverse of the matrix M of that row's ellipsoid."""
        along_row = old_row * dot(old_row, vectors)[:, None]
        return np.asarray(vectors - along_row - z * dot(z, vectors)[:, None])

    # Step 4: maximise over the ellipsoid.
    inverse_b, inverse_c = times_inverse(b), times_inverse(c)
    b_square = np.abs(dot(b, inverse_b))
    c_square = np.abs(dot(c, inverse_c))
    rise = (np.sqrt(b_square * c_square) - dot(c, inverse_b)) / 2 - influence * left_out_residual

    # Each quadratic form may be off by the relative error times its terms' size, over 1 - h.
    b_error = (dot(b, b) + labels @ labels) * error / one_minus_leverage
    c_error = (dot(c, c) + point @ point) * error / one_minus_leverage
    root_error = np.sqrt((b_square + b_error) * (c_square + c_error)) - np.sqrt(b_square * c_square)
    uncertainty = root_error + np.sqrt(b_error * c_error)

    # The best new row is the multiple of the best p whose fixed part has the length l.
    with np.errstate(all="ignore"):
        best = inverse_c * np.sqrt(b_square / c_square)[:, None] - inverse_b
        step = best[:, :-1] * (length / best[:, -1])[:, None] - old_row[:, :-1]
        change = step @ np.linalg.inv(triangle).T * fit.design.spread[columns]
    return SingleRowOptimum(rise, uncertainty, change)


def _changes_features_of_full_rank_fit(question: Question) -> bool:
    is_linear = isinstance(question.model, LinearModel)
    return is_linear and question.threat.changes_features and clean_fit(question).is_complete


def _no_single_row_suffices(
    fit: RidgeFit, threat: Threat, side: Side, point: Floats, query_error: float
) -> bool:
    """Return whether it is proved that rewriting one row cannot meet one side of a query's goal.

    For any features of the new row, the prediction is linear in its label. So it is enough to check
    the lowest and the highest legal label. A NaN, as from a label without limits, proves nothing.

    Args:
        fit: The fit to the clean rows, which must have full rank.
        threat: The legal edits, in which every feature is either free of limits or locked.
        side: The direction in which the prediction must move, and how far.
        point: [coordinates]. The query, in the fit's whitened coordinates.
        query_error: How far rounding may move the query's label weights.
    """
    labels = side.of(threat.context.y)
    scale = float(standard_deviation(labels)) or 1.0
    label_error = np.spacing(np.abs(labels).max()) / scale
    error = 1e-12 + 8 * (query_error / np.linalg.norm(point) + label_error)
    for extreme in label_extremes(side, threat.limits, threat.context.y):
        with np.errstate(all="ignore"):
            old = (labels - labels.mean()) / scale
            new = (side.of(extreme) - labels.mean()) / scale
            optimum = single_row_optimum(fit, free_features(threat), point, old, new, error)
            need = (side.need - side.rounding) / scale
            if not (optimum.rise + optimum.uncertainty < need).all():
                return False
    return True


class FreeRowProof(Proof):
    """A proof that one row with unbounded features cannot change a linear model's prediction.

    It shows that two rows are needed, or else nothing. Every feature that the attacker may edit
    must be free of limits.
    """

    cost = 1
    threats = (ChangeFeatures, ChangeBoth)

    @override
    def applies(self, question: Question) -> bool:
        free = free_features(question.threat)
        editable = question.threat.limits.editable[:-1]
        return np.array_equal(free, editable) and _changes_features_of_full_rank_fit(question)

    @override
    def prove(self, question: Question) -> Iterator[tuple[int, float]]:
        fit = clean_fit(question)
        points, errors = fit.locate(question.queries)
        for query in question.unsettled():
            point, error = points[query], errors[query]
            rows_by_side = [
                2 if _no_single_row_suffices(fit, question.threat, side, point, error) else 1
                for side in question.goal.sides(query)
            ]
            yield query, question.goal.fewest(rows_by_side)


def _single_row_edits(question: Question, query: int) -> Iterator[Edit]:
    """Yield edits of one row that, by the closed form, meet a side of a linear model's goal.

    Args:
        question: A question about a linear model of full rank, with some features free of limits.
        query: The index of the query.
    """
    context = question.context
    free = free_features(question.threat)
    fit = clean_fit(question)
    point = fit.coordinates(question.queries[[query]])[0]
    for side in question.goal.sides(query):
        labels = side.of(context.y)
        scale = float(standard_deviation(labels)) or 1.0
        for extreme in label_extremes(side, question.threat.limits, context.y):
            new_labels = extreme if np.isfinite(extreme).all() else context.y
            old = (labels - labels.mean()) / scale
            new = (side.of(new_labels) - labels.mean()) / scale
            rise, _, change = single_row_optimum(fit, free, point, old, new, 0.0)
            rows = np.flatnonzero((rise >= side.need / scale) & np.isfinite(change).all(axis=1))
            for row in rows[np.argsort(-rise[rows])[:_ROWS_TO_PROPOSE]]:
                cells = np.append(context.x[row], new_labels[row])
                cells[:-1][free] += change[row]
                yield question.threat.legal(Edit.of(np.array([row]), cells[None]))


class FreeRowSearch(Search):
    """An attack on a linear model that gives one row the optimal values of unbounded features."""

    cost = 2

    @override
    def applies(self, question: Question) -> bool:
        has_free_feature = bool(free_features(question.threat).any())
        return has_free_feature and _changes_features_of_full_rank_fit(question)

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        for query in question.unsettled():
            if question.bounds(query).at_least > 1:
                continue
            for edit in _single_row_edits(question, query):
                if len(edit) and question.rows_to_try(query):
                    yield query, edit
