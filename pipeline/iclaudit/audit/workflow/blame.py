"""Finds the predictions that changed since an old table, and the rows to blame, for `--since`."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.model import Prediction
from iclaudit.audit.search.ridge import RidgeFit, targets
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.result import ChangedAnswer
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.names import listed
from iclaudit.tables.table import Table

# The blame for each changed prediction gets this many refits, unless --budget says otherwise.
_DEFAULT_REFITS = 40


class _TableDiff(NamedTuple):
    """The rows that were added, removed or edited between an old context and a new one.

    Attributes:
        new: For each change, its row's index in `new_context`, or -1 if the row was removed.
        old: For each change, its row's index in `old_context`, or -1 if the row was added.
        old_context: The rows that the model learnt from before.
        new_context: The rows that the model learns from now.
        old_positions: For each old row, where it would stand among the new ones.
    """

    new: Indices
    old: Indices
    old_context: Context
    new_context: Context
    old_positions: Floats

    def reverted(self, changes: Indices) -> Context:
        """Return the new context with the `changes` at these indices undone."""
        removed, restored = self.new[changes], self.old[changes]
        kept = np.setdiff1d(np.arange(len(self.new_context)), removed)
        restored = np.sort(restored[restored >= 0])
        rows = self.new_context.take(kept).followed_by(self.old_context.take(restored))
        return rows.take(np.argsort(np.append(kept, self.old_positions[restored]), kind="stable"))


def _keys(cells: Floats) -> list[bytes]:
    """Return a key for each row of `cells`. Equal rows get equal keys, even with missing values."""
    return [row.tobytes() for row in np.nan_to_num(cells, nan=np.inf) + 0.0]


def _first_matches(wanted: Sequence[Any], available: Sequence[Any]) -> Indices:
    """Return, for each `wanted` key, the index of its own copy among the `available`, or -1."""
    untaken: dict[Any, collections.deque[int]] = collections.defaultdict(collections.deque)
    for index, key in enumerate(available):
        untaken[key].append(index)
    return np.array([untaken[key].popleft() if untaken[key] else -1 for key in wanted], np.intp)


def _row_identities(table: Table) -> list[Any]:
    """Return a key for each row by which to match it in another table: its id, or its content."""
    if table.ids is None:
        return _keys(table.context.with_source_column().cells())
    if len(set(table.ids)) < len(table.ids) or None in table.ids:
        raise InputError(
            f"--since matches rows by --id, but {table.title} repeats or lacks an id. Give each "
            "row its own, or leave out --id to match rows by their content."
        )
    return table.ids


def _match_rows(new: Table, old: Table, held_out: Indices) -> Indices:
    """Return, for each row of the `old` table, its index in the `new` one, or -1 if it is gone.

    Args:
        new: The audited table.
        old: Its older version.
        held_out: The indices of the rows of `new` that serve as queries.
    """
    if (new.ids is None) != (old.ids is None):
        raise InputError(
            f"--since matches rows by --id, but {old.title} has no such column. Add it, or leave "
            "out --id to match rows by their content."
        )
    matches = _first_matches(_row_identities(old), _row_identities(new))
    if new.ids is None:
        # A query that was relabelled is still the same row. If it passed for a new one, the old
        # model would learn from the very row that it is asked about.
        queries, gone = np.setdiff1d(held_out, matches), np.flatnonzero(matches < 0)
        found = _first_matches(_keys(new.x[queries]), _keys(old.x[gone]))
        matches[gone[found[found >= 0]]] = queries[found >= 0]
    return matches


def _trusted_labels(queries: Table, old: Table, matches: Indices, held_out: Indices) -> list[Any]:
    """Return each query's true label as the user spells it, or None if it has none.

    A held-out row has the label that the `old` table gave it. A change that poisons the table may
    relabel the queries too, and the predictions that it spoilt would then look right.

    Args:
        queries: The audit's queries.
        old: The older version of the audited table.
        matches: For each row of `old`, its index in the audited table, or -1.
        held_out: The queries' indices in the audited table, or none if --queries gave them.
    """
    labels = [queries.context.label.spell(code) for code in queries.context.y]
    for old_index in np.flatnonzero(np.isin(matches, held_out)):
        query = np.searchsorted(held_out, matches[old_index])
        labels[query] = old.context.label.spell(old.context.y[old_index])
    return labels


def _held_out_indices(plan: AuditPlan) -> Indices:
    """Return the indices of the audited table's rows that serve as queries."""
    return np.setdiff1d(np.arange(len(plan.inputs.table.rows)), plan.split.context_indices)


def check_lost_classes(plan: AuditPlan, old: Table) -> None:
    """Check that held-out queries can show the loss of any class that only the `old` table has.

    The queries are drawn from the new table, so deleting a class also deletes every query whose
    prediction would turn wrong, and the change would look harmless.

    Raises:
        InputError: If a class is gone, and no held-out query belonged to it.
    """
    table = plan.inputs.table
    if plan.inputs.queries or not table.context.classes:
        return
    held_out = _held_out_indices(plan)
    labels = _trusted_labels(plan.split.queries, old, _match_rows(table, old, held_out), held_out)
    before, now = (
        set(map(each.context.label.spell, np.unique(each.context.y))) for each in (old, table)
    )
    if unseen := sorted(before - now - set(labels)):
        raise InputError(
            f"{old.title} has rows labelled {listed(unseen)}, and {table.title} has none, so no "
            "held-out query can show what that change harms. Give --queries, with labelled cases "
            "of every class."
        )


def _with_sorted_classes(context: Context) -> Context:
    """Return the `context` with its classes encoded in sorted order.

    A class that only the older table of --since has is encoded last, but a tie must go to the
    class that sorts first.
    """
    if not context.classes:
        return context
    label = dataclasses.replace(context.label, values=tuple(sorted(context.classes)))
    codes = np.array([label.codes[each] for each in context.classes], float)
    y = codes[context.y.astype(np.intp)]
    return dataclasses.replace(context, columns=(*context.features, label), y=y)


def _diff_tables(plan: AuditPlan, old: Table, matches: Indices) -> tuple[_TableDiff, Indices]:
    """Compare the audit's context with the `old` table, leaving the held-out rows out of both.

    Args:
        plan: The audit's plan.
        old: The older version of the audited table.
        matches: For each row of `old`, its index in the audited table, or -1.

    Returns:
        The changes, and the indices in the old table of the rows that form the old context.
    """
    split = plan.split
    old_rows = np.flatnonzero((matches < 0) | np.isin(matches, split.context_indices))
    # These are the indices in the new context of the old context's rows, with -1 for a removed one.
    counterparts = np.where(
        matches[old_rows] < 0, -1, np.searchsorted(split.context_indices, matches[old_rows])
    )
    before = _with_sorted_classes(old.context.take(old_rows))
    after = _with_sorted_classes(dataclasses.replace(split.context, columns=old.context.columns))
    old_cells = before.with_source_column().cells()
    new_cells = after.with_source_column().cells(counterparts)
    equal = np.isclose(old_cells, new_cells, rtol=1e-12, atol=0, equal_nan=True)
    altered = np.flatnonzero((counterparts < 0) | ~equal.all(axis=1))
    added = np.setdiff1d(np.arange(len(after)), counterparts)
    # A row that was removed goes back after the surviving row that it followed.
    survives = counterparts >= 0
    predecessors = np.maximum.accumulate(np.where(survives, np.arange(len(counterparts)), -1))
    positions = np.where(survives, counterparts, np.append(counterparts, -1)[predecessors] + 0.5)
    in_new = np.append(counterparts[altered], added)
    in_old = np.append(altered, np.full(len(added), -1))
    return _TableDiff(in_new, in_old, before, after, positions), old_rows


class _SuspectRanker:
    """A ranking of a table's changed rows by how likely each is to have changed a prediction.

    It uses a row's influence in a ridge surrogate, and its nearness to the query. A change counts
    as the arrival of its new row together with the departure of its old one.

    Args:
        plan: The audit's plan.
        diff: The changes to rank.
    """

    def __init__(self, plan: AuditPlan, diff: _TableDiff) -> None:
        self._model = plan.prepared_model
        before, after = diff.old_context, diff.new_context
        self._rows = after.take(diff.new).followed_by(before.take(diff.old))
        # The sign is 1 for a row that arrived, -1 for one that left, and 0 for a placeholder.
        self._signs = np.append(diff.new >= 0, -1.0 * (diff.old >= 0))
        if not self._model.traits.rows_in_use:
            self._fit = RidgeFit(DesignMatrix(after), after.x, 1.0)
            self._points = self._fit.coordinates(self._rows.x)
            self._fitted = self._points @ (self._fit.rows.T @ targets(after, after.y))

    def _ranks(self, scores: Floats) -> Floats:
        """Return each change's rank, from 0, by the summed `scores` of its new and its old row."""
        by_change = scores.reshape(2, -1).sum(axis=0)
        return np.asarray(np.argsort(np.argsort(-by_change, kind="stable"), kind="stable"), float)

    def ranked(self, query: Floats, before: Floats, after: Floats) -> Indices:
        """Return the indices of the changes, the most suspect first, for one changed prediction.

        Args:
            query: [features].
            before: The model's outputs on the old table, [outputs].
            after: The model's outputs on the new table, [outputs].
        """
        rows, direction = self._rows, np.sign(after - before)
        if rows.classes and not self._model.traits.gives_probabilities:
            direction = np.eye(len(before))[after.argmax()] - np.eye(len(before))[before.argmax()]
        labels = targets(rows, rows.y)
        # This is positive where a row's arrival or departure favours the change that was seen.
        agreement = self._signs * ((labels - (0 if rows.classes else before)) @ direction)
        if self._model.traits.rows_in_use:
            nearest = hooks.nearest_rows(self._model, rows, query)
            nearness = np.zeros(len(rows))
            nearness[nearest] = 1 / (1 + np.arange(len(nearest)))
            return np.argsort(self._ranks(np.sign(agreement) * nearness), kind="stable")
        design = self._fit.design
        distances = np.linalg.norm(
            design.standardise(rows.x) - design.standardise(query[None]), axis=1
        )
        # To first order, a row moves ridge's prediction by its label's weight times its residual.
        weights = self._points @ self._fit.coordinates(query[None])[0]
        by_influence = self._ranks(self._signs * weights * ((labels - self._fitted) @ direction))
        by_nearness = self._ranks(np.sign(agreement) / (distances + 1e-9))
        # The two rankings are interleaved, with influence first.
        return np.argsort(np.minimum(by_influence, by_nearness + 0.5), kind="stable")


def _minimal_restoring_set(
    suspects: Indices, restores: Callable[[Indices], bool], refits: int
) -> Indices:
    """Return a small subset of a table's changes whose undoing restores an old prediction.

    The shortest prefix that works is found by galloping and bisection. Its last change is needed,
    so that one is kept, and the search repeats on the changes before it. The refits for each change
    that is kept thus grow with the logarithm of the number of suspects.

    Args:
        suspects: The changes, the most suspect first. Undoing all of them is known to work.
        restores: A function that refits with some changes undone, and says whether that works.
        refits: The most calls of `restores`. If they run out, the subset works but may be larger.
    """
    needed = suspects[:0]
    while len(suspects) and refits > 0:
        # Once some changes are kept, even the empty prefix may be enough.
        too_short = -1 if len(needed) else 0
        enough, step = len(suspects), 1
        while enough - too_short > 1 and refits > 0:
            count = min(too_short + step, (too_short + enough + 1) // 2)
            refits -= 1
            if restores(np.append(needed, suspects[:count])):
                enough = count
            else:
                too_short, step = count, 2 * step
        if not enough or enough - too_short > 1:
            return np.append(needed, suspects[:enough])
        needed, suspects = np.append(needed, suspects[enough - 1]), suspects[: enough - 1]
    return np.append(needed, suspects)


def _changed_predictions(
    plan: AuditPlan, diff: _TableDiff, old_numbers: Indices, labels: Sequence[Any]
) -> Iterator[ChangedAnswer]:
    """Yield each query whose prediction differs between two contexts, with the rows to blame.

    Args:
        plan: The audit's plan.
        diff: The old and the new context, and the changes between them.
        old_numbers: The old context's row numbers in the old file.
        labels: Each query's true label, or None if it has none.

    Raises:
        InputError: If the model fails on either context, or stops working.
    """
    queries = plan.split.queries
    goal_spec = dataclasses.replace(plan.goal_spec, classes=diff.old_context.classes)
    was_predicted = np.ones(len(queries.rows), bool)
    was_predicted[list(plan.model.state.unanswered)] = False

    def attempt(context: Context, x: Floats) -> Prediction:
        with plan.model.state.on_another_table(context):
            return plan.model.on(context).attempt(context, x)

    def predict(context: Context, asked: Indices) -> Prediction:
        """Predict the queries at the indices `asked`, and raise an error if the model is down.

        A model may fail on some context, but if it also fails on the new one, it is down.
        """
        found = attempt(context, queries.x[asked])
        lost = asked[np.isnan(found.values).any(axis=1) & was_predicted[asked]]
        if len(lost):
            if np.isnan(attempt(diff.new_context, queries.x[lost]).values).any():
                cause = "".join(plan.model.state.failures[-1:])
                raise InputError(f"The model stopped working, so --since has no result. {cause}")
            found = attempt(context, queries.x[asked])  # It may have been down for a moment.
        return found

    all_queries = np.arange(len(queries.rows))
    before = predict(diff.old_context, all_queries)
    after = predict(diff.new_context, all_queries)
    for which, found in (("old", before), ("new", after)):
        if np.isnan(found.values[was_predicted]).any():
            cause = "".join(plan.model.state.failures[-1:])
            raise InputError(
                f"The model gave no prediction for some query on the {which} table, so --since has "
                f"no result. {cause}"
            )
    goal = goal_spec.goal_of_any_change(before)
    all_changes = np.arange(len(diff.new))
    changed = np.flatnonzero(goal.margin(after.values) <= 0)
    if not len(changed):
        return
    # If undoing every change does not restore a prediction, the rows' order or chance is to blame.
    is_restored = goal.margin(predict(diff.reverted(all_changes), all_queries).values) > 0
    ranker = _SuspectRanker(plan, diff) if len(all_changes) else None
    for query in changed.tolist():

        def restores(changes: Indices, query: int = query) -> bool:
            values = predict(diff.reverted(changes), np.array([query])).values
            return bool(goal[[query]].margin(values)[0] > 0)

        blamed = all_changes[:0]
        if ranker and is_restored[query]:
            suspects = ranker.ranked(queries.x[query], before.values[query], after.values[query])
            refits = (plan.settings.budget or _DEFAULT_REFITS) - 1
            blamed = _minimal_restoring_set(suspects, restores, refits)
        new, old = diff.new[blamed], diff.old[blamed]
        turned_wrong = False
        truth = labels[query]
        if truth is not None:
            label = goal_spec.classes.index(truth) if goal_spec.classes else truth
            both = np.array([before.values[query], after.values[query]])
            was_right, is_right = goal_spec.are_right(both, np.full(2, label, np.float64)).tolist()
            turned_wrong = was_right and not is_right
        blamed_indices = plan.split.context_indices[new[new >= 0]]
        yield ChangedAnswer(
            row=int(queries.rows[query]),
            before=goal_spec.decode(before.values[query]),
            after=goal_spec.decode(after.values[query]),
            blamed_rows=sorted(plan.inputs.table.rows[blamed_indices].tolist()),
            blamed_removed_rows=sorted(old_numbers[old[new < 0]].tolist()),
            turned_wrong=turned_wrong,
        )


def changes_since(plan: AuditPlan, old: Table) -> tuple[str, list[ChangedAnswer]]:
    """Compare the predictions from the `plan`'s table with those from an `old` version of it.

    Returns:
        A phrase that counts the added, removed and edited rows, and each prediction that changed,
        with the rows to blame for it.
    """
    table, queries = plan.inputs.table, plan.split.queries
    held_out = _held_out_indices(plan)
    matches = _match_rows(table, old, held_out)
    diff, old_rows = _diff_tables(plan, old, matches)
    added, removed = int((diff.old < 0).sum()), int((diff.new < 0).sum())
    counts = {"added": added, "removed": removed, "edited": len(diff.new) - added - removed}
    phrases = [f"{wording.plural(count, 'row')} {verb}" for verb, count in counts.items() if count]
    labels = _trusted_labels(queries, old, matches, held_out)
    current = map(queries.context.label.spell, queries.context.y)
    if relabelled := sum(was != now for was, now in zip(labels, current, strict=True)):
        phrases.append(f"{wording.plural(relabelled, 'held-out row')} relabelled")
    changed = list(_changed_predictions(plan, diff, old.rows[old_rows], labels))
    return ", ".join(phrases) or "no row changed", changed
