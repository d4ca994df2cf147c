"""An attack on a linear model by projected gradient ascent on the features of all poisoned rows.

Let G be the poisoned table's Gram matrix, w its fit, and q the query. Differentiating the normal
equations gives the gradient of the prediction q·w in the features u of a row with the label y:

    (y - u·w) G⁻¹q - (u·G⁻¹q) w.

Between ascents, the features that were found are reassigned to the rows that suit them best. The
search is a heuristic of this project's own, and every edit that it proposes is verified.
"""

from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.search.greedy import craft_rows
from iclaudit.audit.search.surrogate import RidgeSurrogate, SurrogateTarget
from iclaudit.tables.context import Flags, Floats

_MAX_ROWS = 400
_MAX_COLUMNS = 100
_ROUNDS = 4  # Each round is an ascent, and then a reassignment of rows.
_ASCENT_STEPS = 40
_MAX_FAILURES = 4  # The search for one side of a goal ends after this many failed starts.


def _ascend(target: SurrogateTarget, edit: Edit, frozen: Flags) -> Edit:
    """Raise a linear prediction by projected Adam steps on the features of the poisoned rows.

    During the ascent, a row may hold a fraction of each value of a category. The result is rounded
    to the nearest legal cells.

    Args:
        target: The prediction to raise.
        edit: The starting point, whose rows and labels stay as they are.
        frozen: [columns]. The columns of the design matrix that take no steps.
    """
    low, high = target.box(edit.rows)
    labels = target.value(edit.cells[:, -1])
    scaled = target.design.standardise(edit.cells[:, :-1])
    step_scale = np.minimum(high - low, 8) * ~frozen
    first_moment = second_moment = np.zeros_like(scaled)
    for step in range(_ASCENT_STEPS):
        points = target.fit.whiten(scaled)
        inverse_gram, weights = target.solve(edit.rows, points, labels)
        inverse_query = inverse_gram @ target.point
        residuals = labels - points @ weights
        gradient = np.outer(residuals, inverse_query) - np.outer(points @ inverse_query, weights)
        gradient = gradient[:, :-1] @ target.fit.basis.T / (np.abs(labels).max() or 1)
        # A row's fractions of a category must keep their sum, so only the gradient's difference
        # from its weighted mean counts.
        for block in target.blocks:
            mean = (gradient * (scaled - low))[:, block].sum(axis=1, keepdims=True)
            gradient[:, block] = gradient[:, block] / target.design.spread[block] - mean
        first_moment = 0.7 * first_moment + 0.3 * gradient
        second_moment = 0.95 * second_moment + 0.05 * gradient**2
        # The rate falls linearly. Its last factor corrects the bias of the second moment.
        rate = 0.15 * (1 - step / _ASCENT_STEPS) * (1 - 0.95 ** (step + 1)) ** 0.5
        update = rate * step_scale * first_moment / (np.sqrt(second_moment) + 1e-30)
        scaled = np.clip(scaled + update, low, high)
        for block in target.blocks:  # Rescale each category's fractions to sum to 1.
            above_low = (scaled - low)[:, block]
            total = (above_low * target.design.spread[block]).sum(axis=1, keepdims=True)
            scaled[:, block] = low[:, block] + above_low / np.where(total > 0, total, 1)
    return target.edit_of(edit.rows, scaled, edit.cells[:, -1])


def _gain(target: SurrogateTarget, edit: Edit) -> float:
    """Return how far an `edit` raises the `target`'s prediction above the clean one."""
    return float(target.point @ target.after(edit)[1] - target.clean)


def _reassign_rows(target: SurrogateTarget, edit: Edit) -> Edit:
    """Keep an edit's poisoned features, but choose anew which rows to overwrite and their labels.

    To first order, overwriting a row loses its influence times its residual. If the row must keep
    its label, it gains that label times the influence of the new features. The best matching of
    features to rows is then a linear assignment problem. Added rows only get new labels.

    Args:
        target: The prediction to raise.
        edit: The edit whose features are kept.
    """
    from scipy.optimize import linear_sum_assignment

    inverse_gram, weights = target.after(edit)
    rows = edit.rows
    old = target.fit.rows
    influence: Floats = target.fit.coordinates(edit.cells[:, :-1]) @ inverse_gram @ target.point
    if not target.threat.adds:
        lost = (old @ (inverse_gram @ target.point)) * (target.values - old @ weights)
        kept_labels = np.zeros_like(lost) if target.threat.changes_labels else target.values
        # To keep the problem small, it has only the present rows and those that best suit the
        # lowest, the median and the highest influence.
        best = [
            np.argsort(lost - typical * kept_labels)[: 2 * len(edit)]
            for typical in np.percentile(influence, [0, 50, 100])
        ]
        candidates = np.unique(np.concatenate([rows, *best]))
        costs = lost[candidates] - np.outer(influence, kept_labels[candidates])
        rows = candidates[linear_sum_assignment(costs)[1]]
    scaled = target.design.standardise(edit.cells[:, :-1])
    return target.edit_of(rows, scaled, target.labels_for(rows, influence))


def _optimise(target: SurrogateTarget, edit: Edit) -> tuple[float, Edit]:
    """Improve a poisoning edit by alternating gradient ascent with the reassignment of its rows.

    Args:
        target: The prediction to raise.
        edit: The starting point, whose number of rows is kept.

    Returns:
        The largest rise of the prediction that was reached, and the edit that reached it.
    """
    design = target.design
    limits = target.limits
    has_few_values = limits.two_valued | (limits.whole & (limits.high - limits.low < 20))
    discrete = has_few_values[design.feature_of] | np.isin(design.feature_of, design.categories)
    best_gain, best_edit = _gain(target, edit), edit
    for _ in range(_ROUNDS):
        edit = _ascend(target, edit, frozen=np.zeros_like(discrete))
        if discrete.any():  # Rounding has moved the discrete columns, so the others make up for it.
            edit = _ascend(target, edit, frozen=discrete)
        gain = _gain(target, edit)
        if gain > best_gain:
            best_gain, best_edit = gain, edit
        if best_gain > target.side.need:
            break
        edit = _reassign_rows(target, edit)
    return best_gain, best_edit


def _random_start(target: SurrogateTarget, edit: Edit, random: np.random.Generator) -> Edit:
    """Return a restart for the ascent, with the poisoned rows at random corners of their limits.

    Some rows get a positive influence on the prediction and some a negative one, which a greedy
    start seldom mixes.

    Args:
        target: The prediction to raise.
        edit: Gives the number of rows, and the rows whose limits apply.
        random: The source of the random draws.
    """
    low, high = target.box(edit.rows)
    signs = np.where(random.random(len(edit)) < random.random(), 1.0, -1.0)
    towards_query = target.fit.basis @ target.point[:-1]
    noise = random.normal(size=low.shape) * np.abs(towards_query).mean()
    directions = signs[:, None] * towards_query + noise
    labels = target.labels_for(edit.rows, signs)
    corners = target.corner(directions, low, high)
    return _reassign_rows(target, target.edit_of(edit.rows, corners, labels))


def _shrinking_attacks(target: SurrogateTarget) -> Iterator[Edit]:
    """Yield ever shorter edits that raise the `target`'s prediction as far as its goal asks.

    The first start is a greedy edit. After a success the edit is cut short and optimised again, and
    after a failure it restarts at random.
    """
    question = target.question
    need = target.side.need
    random = np.random.default_rng(question.seed)
    failures = 0
    edit = craft_rows(target, min(question.rows_to_try(target.query), _MAX_ROWS))
    while len(edit) and failures < _MAX_FAILURES:
        start = _random_start(target, edit, random) if failures else edit
        gain, found = _optimise(target, start)
        if gain > need:
            legal = target.threat.legal(found)
            if len(legal):
                yield legal
        # The caller has verified any edit by this point, which lowers the length that is of use.
        useful_length = question.rows_to_try(target.query)
        if gain > need and useful_length < len(edit):
            edit = found[: min(useful_length, int(np.ceil(len(edit) * need / gain)))]
            failures = 0
        elif gain > 0.7 * need or len(edit) < 4:
            failures += 1
        else:  # A side that falls far short is not worth many starts.
            failures += _MAX_FAILURES // 2


class FeatureAscentSearch(Search):
    """An attack on a linear model that optimises the poisoned rows' features by gradient ascent."""

    cost = 5

    @override
    def applies(self, question: Question) -> bool:
        return isinstance(question.model, LinearModel) and question.threat.places_rows

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        surrogate = RidgeSurrogate(question)
        if len(surrogate.design.feature_of) > _MAX_COLUMNS:
            return
        for query in question.unsettled():
            for target in surrogate.targets(query):
                for edit in _shrinking_attacks(target):
                    yield query, edit
