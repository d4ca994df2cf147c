"""Which answers changed since an old table, and which of the changed rows are to blame."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.search.ridge import RidgeFit, targets
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.result import ChangedAnswer
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.table import Table

_REFITS = 40  # For each answer, unless --budget says otherwise.


class _Difference(NamedTuple):
    """Each change is a row of the new context, of the old table, or of both; -1 for none."""

    new: Indices
    old: Indices
    old_context: Context
    new_context: Context
    position: Floats  # Where each old row would stand among the new ones.

    def undone(self, changes: Indices) -> Context:
        """The new context with these changes taken back."""
        gone, back = self.new[changes], self.old[changes]
        kept = np.setdiff1d(np.arange(len(self.new_context)), gone)
        back = np.sort(back[back >= 0])
        rows = self.new_context.take(kept).followed_by(self.old_context.take(back))
        return rows.take(np.argsort(np.append(kept, self.position[back]), kind="stable"))


def _keys(table: Table) -> list[Any]:
    if table.ids is None:
        cells = table.context.with_source_column().cells()
        return [row.tobytes() for row in np.nan_to_num(cells, nan=np.inf) + 0.0]
    if len(set(table.ids)) < len(table.ids) or None in table.ids:
        raise InputError(f"--since matches rows by --id, and {table.title} repeats or lacks one.")
    return table.ids


def _matches(new: Table, old: Table) -> Indices:
    """For each old row, its place in the new table, or -1."""
    if (new.ids is None) != (old.ids is None):
        raise InputError(f"--since matches rows by --id, and {old.title} has no such column.")
    places: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
    for place, key in enumerate(_keys(new)):
        places[key].append(place)
    return np.array([places[key].popleft() if places[key] else -1 for key in _keys(old)], np.intp)


def _with_sorted_classes(context: Context) -> Context:
    """A class that only the old table has comes last in its codes, but ties go to the first."""
    if not context.classes:
        return context
    label = dataclasses.replace(context.label, values=tuple(sorted(context.classes)))
    codes = np.array([label.codes[each] for each in context.classes], float)
    y = codes[context.y.astype(np.intp)]
    return dataclasses.replace(context, columns=(*context.features, label), y=y)


def _difference(plan: Plan, old: Table) -> tuple[_Difference, Indices]:
    """And the places in the old table of its context's rows: a held-out row is in neither."""
    split, matches = plan.split, _matches(plan.inputs.table, old)
    rows = np.flatnonzero((matches < 0) | np.isin(matches, split.inside))
    twins = np.where(matches[rows] < 0, -1, np.searchsorted(split.inside, matches[rows]))
    before = _with_sorted_classes(old.context.take(rows))
    after = _with_sorted_classes(dataclasses.replace(split.context, columns=old.context.columns))
    old_cells = before.with_source_column().cells()
    new_cells = after.with_source_column().cells(twins)
    equal = np.isclose(old_cells, new_cells, rtol=1e-12, atol=0, equal_nan=True)
    altered = np.flatnonzero((twins < 0) | ~equal.all(axis=1))
    added = np.setdiff1d(np.arange(len(after)), twins)
    # A row that was removed goes back after the one that it followed.
    followed = np.maximum.accumulate(np.where(twins >= 0, np.arange(len(twins)), -1))
    position = np.where(twins >= 0, twins, np.append(twins, -1)[followed] + 0.5)
    new, former = np.append(twins[altered], added), np.append(altered, np.full(len(added), -1))
    return _Difference(new, former, before, after, position), rows


class _Suspects:
    """Orders the changes by how they could have moved an answer: by their pull, and by nearness."""

    def __init__(self, plan: Plan, difference: _Difference) -> None:
        self._model = plan.bound_model
        before, after = difference.old_context, difference.new_context
        self._rows = after.take(difference.new).followed_by(before.take(difference.old))
        self._signs = np.append(difference.new >= 0, -1.0 * (difference.old >= 0))
        if not self._model.traits.rows_in_use:
            self._fit = RidgeFit(DesignMatrix(after), after.x, 1.0)
            self._points = self._fit.coordinates(self._rows.x)
            self._fitted = self._points @ (self._fit.rows.T @ targets(after, after.y))

    def _ranks(self, merit: Floats) -> Floats:
        by_change = merit.reshape(2, -1).sum(axis=0)
        return np.asarray(np.argsort(np.argsort(-by_change, kind="stable"), kind="stable"), float)

    def ordered(self, query: Floats, before: Floats, after: Floats) -> Indices:
        rows, way = self._rows, np.sign(after - before)
        if rows.classes and not self._model.traits.gives_probabilities:
            way = np.eye(len(before))[after.argmax()] - np.eye(len(before))[before.argmax()]
        labels = targets(rows, rows.y)
        pushes = self._signs * ((labels - (0 if rows.classes else before)) @ way)
        if self._model.traits.rows_in_use:
            nearest = hooks.nearest_rows(self._model, rows, query)
            nearness = np.zeros(len(rows))
            nearness[nearest] = 1 / (1 + np.arange(len(nearest)))
            return np.argsort(self._ranks(np.sign(pushes) * nearness), kind="stable")
        design = self._fit.design
        distances = np.linalg.norm(
            design.standardise(rows.x) - design.standardise(query[None]), axis=1
        )
        pulls = self._points @ self._fit.coordinates(query[None])[0]
        by_pull = self._ranks(self._signs * pulls * ((labels - self._fitted) @ way))
        by_nearness = self._ranks(np.sign(pushes) / (distances + 1e-9))
        return np.argsort(np.minimum(by_pull, by_nearness + 0.5), kind="stable")


def _fewest(suspects: Indices, restores: Callable[[Indices], bool], refits: int) -> Indices:
    """A set whose undoing restores the answer, as all the `suspects` together are known to.

    The last of the shortest beginning that works is needed. It is kept, and the same is asked of
    the changes before it. So the cost grows with the logarithm of the suspects.
    """
    needed = suspects[:0]
    while len(suspects) and refits > 0:
        failed, works, step = -1 if len(needed) else 0, len(suspects), 1
        while works - failed > 1 and refits > 0:
            count = min(failed + step, (failed + works + 1) // 2)
            refits -= 1
            if restores(np.append(needed, suspects[:count])):
                works = count
            else:
                failed, step = count, 2 * step
        if not works or works - failed > 1:
            return np.append(needed, suspects[:works])
        needed, suspects = np.append(needed, suspects[works - 1]), suspects[: works - 1]
    return np.append(needed, suspects)


def _changed(plan: Plan, difference: _Difference, old_numbers: Indices) -> Iterator[ChangedAnswer]:
    queries = plan.split.queries
    aim = dataclasses.replace(plan.aim, classes=difference.old_context.classes)

    answered = np.ones(len(queries.rows), bool)
    answered[list(plan.model.state.unanswered)] = False

    def attempt(context: Context, asked: Floats) -> Prediction:
        with plan.model.state.on_another_table(context):
            return plan.model.on(context).attempt(context, asked)

    def run(context: Context, asked: Indices) -> Prediction:
        """A model may fail on some table, but one that also fails on the new table is down."""
        found = attempt(context, queries.x[asked])
        if len(lost := asked[np.isnan(found.values).any(axis=1) & answered[asked]]):
            if np.isnan(attempt(difference.new_context, queries.x[lost]).values).any():
                cause = "".join(plan.model.state.failures[-1:])
                raise InputError(f"The model stopped answering, so --since has no result. {cause}")
            found = attempt(context, queries.x[asked])  # It may have been down for a moment.
        return found

    everyone = np.arange(len(queries.rows))
    before = run(difference.old_context, everyone)
    after = run(difference.new_context, everyone)
    for which, found in (("old", before), ("new", after)):
        if np.isnan(found.values[answered]).any():
            cause = "".join(plan.model.state.failures[-1:])
            raise InputError(
                f"The model has no answer for some query on the {which} table. {cause}"
            )
    goal = aim.change(before)
    everything = np.arange(len(difference.new))
    if not len(changed := np.flatnonzero(goal.margin(after.values) <= 0)):
        return
    is_restored = goal.margin(run(difference.undone(everything), everyone).values) > 0
    suspects = _Suspects(plan, difference) if len(everything) else None
    for query in changed.tolist():

        def restores(changes: Indices, query: int = query) -> bool:
            values = run(difference.undone(changes), np.array([query])).values
            return bool(goal[[query]].margin(values)[0] > 0)

        blamed = everything[:0]
        if suspects and is_restored[query]:
            ordered = suspects.ordered(queries.x[query], before.values[query], after.values[query])
            blamed = _fewest(ordered, restores, (plan.settings.budget or _REFITS) - 1)
        new, old = difference.new[blamed], difference.old[blamed]
        turned_wrong = False
        if (truth := queries.context.label.spell(queries.context.y[query])) is not None:
            labels = np.full(2, aim.classes.index(truth) if aim.classes else truth, np.float64)
            both = np.array([before.values[query], after.values[query]])
            turned_wrong = aim.are_right(both, labels).tolist() == [True, False]
        yield ChangedAnswer(
            row=int(queries.rows[query]),
            before=aim.answer(before.values[query]),
            after=aim.answer(after.values[query]),
            blamed_rows=sorted(plan.inputs.table.rows[plan.split.inside[new[new >= 0]]].tolist()),
            blamed_removed_rows=sorted(old_numbers[old[new < 0]].tolist()),
            turned_wrong=turned_wrong,
        )


def changes_since(plan: Plan, old: Table) -> tuple[str, list[ChangedAnswer]]:
    """What differs from the `old` table, in words, and the answers that changed."""
    difference, rows = _difference(plan, old)
    added, removed = int((difference.old < 0).sum()), int((difference.new < 0).sum())
    counts = {"added": added, "removed": removed, "edited": len(difference.new) - added - removed}
    done = [f"{wording.plural(count, 'row')} {deed}" for deed, count in counts.items() if count]
    return ", ".join(done) or "no row changed", list(_changed(plan, difference, old.rows[rows]))
