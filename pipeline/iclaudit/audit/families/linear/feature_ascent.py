"""Chosen features against a linear fit: gradient ascent on all the edited rows at once.

Between ascents, the places that were found are given to the rows that suit them best.
"""

from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.search.greedy import place
from iclaudit.audit.search.surrogate import RidgeSurrogate, SurrogateTarget
from iclaudit.tables.context import Flags, Floats

_MOST_ROWS = 400
_MOST_FEATURES = 100
_ROUNDS = 4
_STEPS = 40
_STARTS = 4


def _ascend(target: SurrogateTarget, edit: Edit, frozen: Flags) -> Edit:
    """Adam's steps within the box, on the columns that are not `frozen`."""
    low, high = target.box(edit.rows)
    values = target.value(edit.cells[:, -1])
    scaled = target.design.standardise(edit.cells[:, :-1])
    reach = np.minimum(high - low, 8) * ~frozen
    momentum = power = np.zeros_like(scaled)
    for step in range(_STEPS):
        points = target.fit.whiten(scaled)
        inverse, weights = target.solve(edit.rows, points, values)
        pull = inverse @ target.point
        slope = np.outer(values - points @ weights, pull) - np.outer(points @ pull, weights)
        slope = slope[:, :-1] @ target.fit.basis.T / (np.abs(values).max() or 1)
        for block in target.blocks:  # A row's shares of the categories keep their sum.
            mean = (slope * (scaled - low))[:, block].sum(axis=1, keepdims=True)
            slope[:, block] = slope[:, block] / target.design.spread[block] - mean
        momentum = 0.7 * momentum + 0.3 * slope
        power = 0.95 * power + 0.05 * slope**2
        size = 0.15 * (1 - step / _STEPS) * (1 - 0.95 ** (step + 1)) ** 0.5
        scaled = np.clip(scaled + size * reach * momentum / (np.sqrt(power) + 1e-30), low, high)
        for block in target.blocks:
            above = (scaled - low)[:, block]
            total = (above * target.design.spread[block]).sum(axis=1, keepdims=True)
            scaled[:, block] = low[:, block] + above / np.where(total > 0, total, 1)
    return target.edit_of(edit.rows, scaled, edit.cells[:, -1])


def _gain(target: SurrogateTarget, edit: Edit) -> float:
    return float(target.point @ target.after(edit)[1] - target.clean)


def _reassign_rows(target: SurrogateTarget, edit: Edit) -> Edit:
    """Gives the edit's places to the rows that gain most there, less what they did before."""
    from scipy.optimize import linear_sum_assignment

    inverse, weights = target.after(edit)
    rows = edit.rows
    old = target.fit.rows
    pulls: Floats = target.fit.coordinates(edit.cells[:, :-1]) @ inverse @ target.point
    if not target.threat.adds:
        lost = (old @ (inverse @ target.point)) * (target.values - old @ weights)
        kept = np.zeros_like(lost) if target.threat.changes_labels else target.values
        typical = np.percentile(pulls, [0, 50, 100])
        best = [np.argsort(lost - pull * kept)[: 2 * len(edit)] for pull in typical]
        near = np.unique(np.concatenate([rows, *best]))
        rows = near[linear_sum_assignment(lost[near] - np.outer(pulls, kept[near]))[1]]
    scaled = target.design.standardise(edit.cells[:, :-1])
    return target.edit_of(rows, scaled, target.labels_for(rows, pulls))


def _improved(target: SurrogateTarget, edit: Edit) -> tuple[float, Edit]:
    design = target.design
    limits = target.limits
    coarse = limits.two_valued | (limits.whole & (limits.high - limits.low < 20))
    frozen = coarse[design.feature_of] | np.isin(design.feature_of, design.categories)
    best = _gain(target, edit), edit
    for _ in range(_ROUNDS):
        edit = _ascend(target, edit, np.zeros_like(frozen))
        # Rounding has moved the coarse columns, so the others make up for it.
        edit = _ascend(target, edit, frozen) if frozen.any() else edit
        best = max(best, (_gain(target, edit), edit), key=lambda pair: pair[0])
        if best[0] > target.side.need:
            break
        edit = _reassign_rows(target, edit)
    return best


def _random_start(target: SurrogateTarget, edit: Edit, random: np.random.Generator) -> Edit:
    """Rows at random corners on both sides of the fit, which a greedy start seldom mixes."""
    low, high = target.box(edit.rows)
    sides = np.where(random.random(len(edit)) < random.random(), 1.0, -1.0)
    toward = target.fit.basis @ target.point[:-1]
    slope = sides[:, None] * toward + random.normal(size=low.shape) * np.abs(toward).mean()
    labels = target.labels_for(edit.rows, sides)
    return _reassign_rows(
        target, target.edit_of(edit.rows, target.corner(slope, low, high), labels)
    )


def _shorten(target: SurrogateTarget) -> Iterator[Edit]:
    need = target.side.need
    random = np.random.default_rng(target.question.seed)
    failures = 0
    edit = place(target, min(target.question.rows_to_try(target.query), _MOST_ROWS))
    while len(edit) and failures < _STARTS:
        gain, found = _improved(target, _random_start(target, edit, random) if failures else edit)
        if gain > need and len(legal := target.threat.legal(found)):
            yield legal
        if gain > need and (most := target.question.rows_to_try(target.query)) < len(edit):
            edit = found[: min(most, int(np.ceil(len(edit) * need / gain)))]
            failures = 0
        else:  # A side that falls far short is not worth many starts.
            failures += 1 if gain > 0.7 * need or len(edit) < 4 else _STARTS // 2


class FeatureAscentSearch(Search):
    cost = 5

    def applies(self, question: Question) -> bool:
        return isinstance(question.model, LinearModel) and question.threat.places_rows

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        surrogate = RidgeSurrogate(question)
        if len(surrogate.design.feature_of) <= _MOST_FEATURES:
            for query in question.unsettled():
                for target in surrogate.targets(query):
                    yield from ((query, edit) for edit in _shorten(target))
