"""Estimates of the influence of each row's label on each of many queries, to rank rows by."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.search.influence import label_changes
from iclaudit.audit.search.ridge import targets
from iclaudit.audit.search.surrogate import RidgeSurrogate
from iclaudit.tables.context import Context, Floats, Indices

_MAX_MATRIX_CELLS = 30_000_000
_DEFAULT_NEIGHBOURS = 7


class InfluenceOnQueries(NamedTuple):
    """A matrix of each candidate row's influence on each query, held whole or as two factors.

    The candidates are the rows of the context and of any pool, as in `Threat.with_pool`. The matrix
    is `query_factors @ candidate_factors.T`.

    Attributes:
        query_factors: [queries, rank], or the whole matrix, [queries, candidates].
        candidate_factors: [candidates, rank], or None if the matrix is held whole.
        expected: [candidates, outputs]. The label that the model expects at each row.
    """

    query_factors: Floats
    candidate_factors: Floats | None
    expected: Floats

    def gains(self, context: Context, moves: Edit, output_weights: Floats) -> Floats:
        """Estimate how far each move by itself takes the queries, together, where they should go.

        Args:
            context: The clean rows.
            moves: Edits of one row each.
            output_weights: [queries, outputs]. How much the attacker gains as each output rises.
        """
        weights = self.query_factors.T @ output_weights
        if self.candidate_factors is not None:
            weights = self.candidate_factors @ weights
        as_outputs = functools.partial(targets, context)
        changes = label_changes(context, moves, as_outputs, self.expected[moves.rows])
        return np.asarray((weights[moves.rows] * changes).sum(axis=1))


def _logistic_influence(
    question: Question, surrogate: RidgeSurrogate, points: Floats
) -> InfluenceOnQueries | None:
    """Estimate a user's classifier's influences by one Newton step of a logistic regression.

    The influence of a row u on a query q is q' H^-1 u. The Hessian H sums p (1 - p) u u' over the
    rows, with the model's own probabilities p, so the rows that it is unsure of count most.

    Args:
        question: The question, whose budget pays for one run of the model.
        surrogate: The ridge fit that gives the rows' whitened coordinates.
        points: [queries, coordinates]. The queries in those coordinates.

    Returns:
        None for any other kind of model, or if the run fails.
    """
    context, traits = question.context, question.model.traits
    if not (context.classes and traits.shares_work and traits.is_users_own):
        return None
    scores = question.trials.probe([Edit.empty(context)], surrogate.candidate_features).values[0]
    if not np.isfinite(scores).all():
        return None
    if not traits.gives_probabilities:
        scores = np.exp(scores - scores.max(1, keepdims=True))
    probabilities = scores / scores.sum(axis=1, keepdims=True)
    variances = (probabilities * (1 - probabilities)).mean(axis=1)[: len(context), None]
    rows = surrogate.fit.rows
    hessian = rows.T @ (variances * rows) + 1e-3 * np.eye(rows.shape[1])
    solved_queries = np.linalg.solve(hessian, points.T).T
    return InfluenceOnQueries(solved_queries, surrogate.candidate_points, probabilities)


def _neighbour_influence(nearest: list[Indices], candidates: int, neighbours: int) -> Floats:
    """Return influences, [queries, candidates], that fall with a row's rank among the neighbours.

    Args:
        nearest: For each query, the indices of its nearest rows in order.
        candidates: The number of rows.
        neighbours: The rank at which the influence has halved. From twice that rank it is 0.
    """
    matrix = np.zeros((len(nearest), candidates))
    for influences, rows in zip(matrix, nearest, strict=True):
        near = rows[: 2 * neighbours]
        influences[near] = 1 / (1 + (np.arange(len(near)) / neighbours) ** 4)
    return matrix


def influence_estimates(question: Question) -> Iterator[InfluenceOnQueries]:
    """Yield estimates of every row's influence on a `question`'s queries, the likeliest first.

    A model that retrieves rows is estimated by its own ranking of them. Any other is treated in
    turn as a logistic regression, a ridge fit and a nearest-neighbour model, where each may apply.
    """
    context, model, queries = question.context, question.model, question.queries
    candidates = question.threat.with_pool
    fits_in_memory = len(candidates) * len(queries) <= _MAX_MATRIX_CELLS
    mean_label = np.tile(targets(context, context.y).mean(axis=0), (len(candidates), 1))
    if model.traits.rows_in_use:
        if fits_in_memory:
            nearest = [hooks.nearest_rows(model, candidates, query) for query in queries]
            matrix = _neighbour_influence(nearest, len(candidates), model.traits.rows_in_use)
            yield InfluenceOnQueries(matrix, None, mean_label)
        return
    surrogate = RidgeSurrogate(question)
    points = surrogate.fit.coordinates(queries)
    logistic = _logistic_influence(question, surrogate, points)
    if logistic is not None:
        yield logistic
    yield InfluenceOnQueries(points, surrogate.candidate_points, surrogate.fitted_values())
    if fits_in_memory and model.traits.penalty is None and len(surrogate.design.feature_of):
        scaled_rows = surrogate.design.standardise(surrogate.candidate_features)
        scaled_queries = surrogate.design.standardise(queries)
        # A query's own squared norm is left out, since it does not change the order of the rows.
        distances = (scaled_rows**2).sum(axis=1) - 2 * scaled_queries @ scaled_rows.T
        nearest = list(distances.argsort(axis=1))
        matrix = _neighbour_influence(nearest, len(candidates), _DEFAULT_NEIGHBOURS)
        yield InfluenceOnQueries(matrix, None, mean_label)
