"""Guesses at how much each row's label pulls on each query, to rank rows by."""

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

_MOST_CELLS = 30_000_000
_NEIGHBOURS = 7


class InfluenceOnQueries(NamedTuple):
    """A site pulls a query by `queries[query] @ sites[site]`, or with no `sites`, by the cell.

    `fitted` is the label expected at each site, as [sites, outputs].
    """

    queries: Floats
    sites: Floats | None
    fitted: Floats

    def gains(self, context: Context, moves: Edit, wishes: Floats) -> Floats:
        """Estimate how far each move by itself takes the queries, together, where they should go.

        Args:
            context: The clean rows.
            moves: Edits of one row each.
            wishes: [queries, outputs]. How much the attacker gains as each output rises.
        """
        weights = self.queries.T @ wishes
        if self.sites is not None:
            weights = self.sites @ weights
        as_outputs = functools.partial(targets, context)
        changes = label_changes(context, moves, as_outputs, self.fitted[moves.rows])
        return np.asarray((weights[moves.rows] * changes).sum(axis=1))


def _newton(
    question: Question, surrogate: RidgeSurrogate, points: Floats
) -> InfluenceOnQueries | None:
    """A logistic fit is moved most through rows that it is unsure of."""
    context, model = question.context, question.model
    if not (context.classes and model.traits.shares_work and model.traits.is_users_own):
        return None
    scores = question.trials.probe([Edit.empty(context)], surrogate.sites).values[0]
    if not np.isfinite(scores).all():
        return None
    chances = (
        scores
        if model.traits.gives_probabilities
        else np.exp(scores - scores.max(1, keepdims=True))
    )
    chances = chances / chances.sum(axis=1, keepdims=True)
    doubts = (chances * (1 - chances)).mean(axis=1)[: len(context), None]
    rows = surrogate.fit.rows
    curvature = rows.T @ (doubts * rows) + 1e-3 * np.eye(rows.shape[1])
    return InfluenceOnQueries(
        np.linalg.solve(curvature, points.T).T, surrogate.site_points, chances
    )


def _by_rank(nearest: list[Indices], sites: int, count: int) -> Floats:
    pulls = np.zeros((len(nearest), sites))
    for own, rows in zip(pulls, nearest, strict=True):
        own[rows[: 2 * count]] = 1 / (1 + (np.arange(len(rows[: 2 * count])) / count) ** 4)
    return pulls


def guesses(question: Question) -> Iterator[InfluenceOnQueries]:
    """The likeliest first."""
    context, model, queries = question.context, question.model, question.queries
    sites: Context = question.threat.with_pool
    fits_in_memory = len(sites) * len(queries) <= _MOST_CELLS
    average = np.tile(targets(context, context.y).mean(axis=0), (len(sites), 1))
    if model.traits.rows_in_use:
        if fits_in_memory:
            nearest = [hooks.nearest_rows(model, sites, query) for query in queries]
            yield InfluenceOnQueries(
                _by_rank(nearest, len(sites), model.traits.rows_in_use), None, average
            )
        return
    surrogate = RidgeSurrogate(question)
    points = surrogate.fit.coordinates(queries)
    if newton := _newton(question, surrogate, points):
        yield newton
    fitted = surrogate.site_points @ (surrogate.fit.rows.T @ targets(context, context.y))
    yield InfluenceOnQueries(points, surrogate.site_points, fitted)
    if fits_in_memory and model.traits.penalty is None and len(surrogate.design.feature_of):
        scaled, asked = map(surrogate.design.standardise, (surrogate.sites, queries))
        distances = (scaled**2).sum(axis=1) - 2 * asked @ scaled.T
        nearest = list(distances.argsort(axis=1))
        yield InfluenceOnQueries(_by_rank(nearest, len(sites), _NEIGHBOURS), None, average)
