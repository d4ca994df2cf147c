"""Chosen features against a linear fit: gradient ascent on all the edited rows at once.

Between ascents, the places that were found are dealt out again to the rows that suit them best.
"""

from collections.abc import Iterator

import numpy as np

from iclaudit.core.context import Flags, Floats
from iclaudit.core.edit import Edit
from iclaudit.core.model import LinearInLabels
from iclaudit.core.question import Question
from iclaudit.searches.growing import place
from iclaudit.searches.surrogate import Push, Surrogate

COST = 5
_MOST_ROWS = 400
_MOST_FEATURES = 100
_ROUNDS = 4
_STEPS = 40
_STARTS = 4


def applies(question: Question) -> bool:
    return isinstance(question.model, LinearInLabels) and question.threat.places_rows


def _ascend(push: Push, edit: Edit, frozen: Flags) -> Edit:
    """Adam's steps within the box, on the columns that are not `frozen`."""
    (low, high), values = push.box(edit.rows), push.value(edit.cells[:, -1])
    scaled, spread = push.design.standardise(edit.cells[:, :-1]), push.design.spread
    reach = np.minimum(high - low, 8) * ~frozen
    first, second = np.zeros_like(scaled), np.zeros_like(scaled)
    for step in range(_STEPS):
        points = push.fit.whiten(scaled)
        inverse, weights = push.solve(edit.rows, points, values)
        pull = inverse @ push.point
        slope = np.outer(values - points @ weights, pull) - np.outer(points @ pull, weights)
        slope = slope[:, :-1] @ push.fit.basis.T / (np.abs(values).max() or 1)
        for block in push.blocks:  # A row's shares of the categories keep their sum.
            mean = (slope * (scaled - low))[:, block].sum(axis=1, keepdims=True)
            slope[:, block] = slope[:, block] / spread[block] - mean
        first, second = 0.7 * first + 0.3 * slope, 0.95 * second + 0.05 * slope**2
        size = 0.15 * (1 - step / _STEPS) * (1 - 0.95 ** (step + 1)) ** 0.5
        scaled = np.clip(scaled + size * reach * first / (np.sqrt(second) + 1e-30), low, high)
        for block in push.blocks:
            above = (scaled - low)[:, block]
            total = (above * spread[block]).sum(axis=1, keepdims=True)
            scaled[:, block] = low[:, block] + above / np.where(total > 0, total, 1)
    return push.edit_of(edit.rows, scaled, edit.cells[:, -1])


def _gain(push: Push, edit: Edit) -> float:
    return float(push.point @ push.after(edit)[1] - push.clean)


def _redeal(push: Push, edit: Edit) -> Edit:
    from scipy.optimize import linear_sum_assignment

    (inverse, weights), rows, old = push.after(edit), edit.rows, push.fit.rows
    pulls: Floats = push.fit.coordinates(edit.cells[:, :-1]) @ inverse @ push.point
    if not push.threat.adds:
        lost = (old @ (inverse @ push.point)) * (push.values - old @ weights)
        kept = np.zeros_like(lost) if push.threat.changes_labels else push.values
        typical = np.percentile(pulls, [0, 50, 100])
        best = [np.argsort(lost - pull * kept)[: 2 * len(edit)] for pull in typical]
        near = np.unique(np.concatenate([rows, *best]))
        rows = near[linear_sum_assignment(lost[near] - np.outer(pulls, kept[near]))[1]]
    scaled = push.design.standardise(edit.cells[:, :-1])
    return push.edit_of(rows, scaled, push.labels_for(rows, pulls))


def _improved(push: Push, edit: Edit) -> tuple[float, Edit]:
    design, limits = push.design, push.limits
    coarse = limits.two_valued | (limits.whole & (limits.high - limits.low < 20))
    frozen = coarse[design.sources] | np.isin(design.sources, design.categories)
    best = _gain(push, edit), edit
    for _ in range(_ROUNDS):
        edit = _ascend(push, edit, np.zeros_like(frozen))
        # Rounding has moved the coarse columns, so the others make up for it.
        edit = _ascend(push, edit, frozen) if frozen.any() else edit
        best = max(best, (_gain(push, edit), edit), key=lambda pair: pair[0])
        if best[0] > push.side.need:
            break
        edit = _redeal(push, edit)
    return best


def _random_start(push: Push, edit: Edit, random: np.random.Generator) -> Edit:
    """Rows at random corners on both sides of the fit, which a greedy start seldom mixes."""
    low, high = push.box(edit.rows)
    sides = np.where(random.random(len(edit)) < random.random(), 1.0, -1.0)
    toward = push.fit.basis @ push.point[:-1]
    slope = sides[:, None] * toward + random.normal(size=low.shape) * np.abs(toward).mean()
    labels = push.labels_for(edit.rows, sides)
    return _redeal(push, push.edit_of(edit.rows, push.corner(slope, low, high), labels))


def _shorten(push: Push) -> Iterator[Edit]:
    question, need = push.question, push.side.need
    random, failures = np.random.default_rng(question.seed), 0
    edit = place(push, min(question.rows_to_try(push.query), _MOST_ROWS))
    while len(edit) and failures < _STARTS:
        gain, found = _improved(push, _random_start(push, edit, random) if failures else edit)
        if gain > need and len(legal := push.threat.legal(found)):
            yield legal
        if gain > need and (most := question.rows_to_try(push.query)) < len(edit):
            edit, failures = found[: min(most, int(np.ceil(len(edit) * need / gain)))], 0
        else:  # A side that falls far short is not worth many starts.
            failures += 1 if gain > 0.7 * need or len(edit) < 4 else _STARTS // 2


def search(question: Question) -> Iterator[tuple[int, Edit]]:
    surrogate = Surrogate(question)
    if len(surrogate.design.sources) <= _MOST_FEATURES:
        for query in question.unsettled():
            for push in surrogate.pushes(query):
                yield from ((query, edit) for edit in _shorten(push))
