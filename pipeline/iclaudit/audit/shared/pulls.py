"""Guesses at how much each row's label pulls on each query, to rank rows by."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.question import Question
from iclaudit.audit.linear.fit import targets
from iclaudit.audit.linear.surrogate import Surrogate
from iclaudit.tables.context import Context, Floats, Indices

_MOST_CELLS = 30_000_000
_NEIGHBOURS = 7


class Pulls(NamedTuple):
    """A site pulls a query by `queries[query] @ sites[site]`, or with no `sites`, by the cell.

    `fitted` is the label expected at each site, as [sites, outputs].
    """

    queries: Floats
    sites: Floats | None
    fitted: Floats

    def summed(self, wishes: Floats) -> Floats:
        """From what each query wants of each output, what each site's label should do."""
        total = self.queries.T @ wishes
        return np.asarray(total if self.sites is None else self.sites @ total)


def _newton(question: Question, surrogate: Surrogate, points: Floats) -> Pulls | None:
    """A logistic fit is moved most through rows that it is unsure of."""
    context, model = question.context, question.model
    if not (context.classes and model.shares_work and model.is_users_own):
        return None
    question.trials.spend(1)
    scores = model.attempt(context, surrogate.sites).values
    if not np.isfinite(scores).all():
        return None
    chances = scores if model.gives_probabilities else np.exp(scores - scores.max(1, keepdims=True))
    chances = chances / chances.sum(axis=1, keepdims=True)
    doubts = (chances * (1 - chances)).mean(axis=1)[: len(context), None]
    rows = surrogate.fit.rows
    curvature = rows.T @ (doubts * rows) + 1e-3 * np.eye(rows.shape[1])
    return Pulls(np.linalg.solve(curvature, points.T).T, surrogate.site_points, chances)


def _by_rank(nearest: list[Indices], sites: int, count: int) -> Floats:
    pulls = np.zeros((len(nearest), sites))
    for own, rows in zip(pulls, nearest, strict=True):
        own[rows[: 2 * count]] = 1 / (1 + (np.arange(len(rows[: 2 * count])) / count) ** 4)
    return pulls


def guesses(question: Question) -> Iterator[Pulls]:
    """The likeliest first."""
    context, model, queries = question.context, question.model, question.queries
    sites: Context = question.threat.with_pool
    fits_in_memory = len(sites) * len(queries) <= _MOST_CELLS
    average = np.tile(targets(context, context.y).mean(axis=0), (len(sites), 1))
    if model.rows_in_use:
        if fits_in_memory:
            nearest = [model.heeded_rows(sites, query) for query in queries]
            yield Pulls(_by_rank(nearest, len(sites), model.rows_in_use), None, average)
        return
    surrogate = Surrogate(question)
    points = surrogate.fit.coordinates(queries)
    if newton := _newton(question, surrogate, points):
        yield newton
    fitted = surrogate.site_points @ (surrogate.fit.rows.T @ targets(context, context.y))
    yield Pulls(points, surrogate.site_points, fitted)
    if fits_in_memory and model.penalty is None and len(surrogate.design.sources):
        scaled, asked = map(surrogate.design.standardise, (surrogate.sites, queries))
        distances = (scaled**2).sum(axis=1) - 2 * asked @ scaled.T
        nearest = list(distances.argsort(axis=1))
        yield Pulls(_by_rank(nearest, len(sites), _NEIGHBOURS), None, average)
