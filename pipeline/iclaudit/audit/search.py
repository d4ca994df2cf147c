"""Chooses and runs the searches that suit a model."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from iclaudit.audit import plans
from iclaudit.audit.case import Case, Edit, Floats
from iclaudit.audit.refitting import RefitSearch
from iclaudit.audit.solver import Solver
from iclaudit.audit.subjects import Subject
from iclaudit.config.audit import DEFAULT_BUDGET, AuditSettings
from iclaudit.learners.table_models import TableModel
from iclaudit.support import quiet
from iclaudit.support.progress import progress_bar

_SOLVER_BUDGET = 1000
_LEARNER_BUDGET = 200
_MOST_CELLS_FOR_GRADIENTS = 10_000
_SURROGATE_PENALTY = 1.0


class Answer(NamedTuple):
    edit: Edit | None
    prediction: float | None  # After the edit.
    exact: bool


def _exact(solver: Solver, query: Floats, clean: float) -> Answer:
    found = solver.fewest_labels(query)
    return Answer(found[0], clean + found[1], True) if found else Answer(None, None, True)


def _default_budget(subject: Subject) -> int:
    if subject.outside:
        return DEFAULT_BUDGET
    return _LEARNER_BUDGET if subject.learner else _SOLVER_BUDGET


def _by_refitting(
    case: Case,
    subject: Subject,
    model: TableModel,
    queries: Floats,
    clean: Floats,
    settings: AuditSettings,
) -> list[Edit | None]:
    calls = settings.budget or _default_budget(subject)
    is_solver = isinstance(model, Solver)
    surrogate = model if isinstance(model, Solver) else Solver(case, _SURROGATE_PENALTY)
    edits = []
    with progress_bar("Refitting", calls * len(queries)) as advance:

        def counted(x: Floats, y: Floats, points: Floats) -> Floats:
            advance()
            return model(x, y, points)

        # One call serves every query, so a short table can afford a call for each row.
        measure = case.limits.editable[-1] and not is_solver and calls > 4
        probed = None
        if measure and 3 * len(case.y) <= calls * len(queries):
            probed = plans.probed_weights(case, counted, queries, clean)
            calls -= -(-len(case.y) // len(queries))
        mirror = measure and probed is None and subject.outside is not None
        for index, query in enumerate(queries):
            measured = None if probed is None else probed[index]
            if mirror:
                measured = plans.mirrored_weights(case, counted, query, clean[index])
            change = _change(case, model, query, clean[index], advance)
            search = RefitSearch(case, change, calls - 2 * mirror, settings.seed)
            edits.append(search.run(plans.plans_for(surrogate, query, clean[index], measured)))
    return edits


def _change(
    case: Case, model: TableModel, query: Floats, clean: float, advance: Callable[[], None]
) -> Callable[[Edit], float]:
    def change(edit: Edit) -> float:
        advance()
        if isinstance(model, Solver):
            return model.after_edit(edit, query) - clean
        return float(model(*case.edited(edit), query[None])[0]) - clean

    return change


def _by_gradients(
    case: Case, subject: Subject, queries: Floats, edits: list[Edit | None], seed: int
) -> list[list[Edit]]:
    """Looks for shorter edits than those in hand."""
    quiet.import_tensorflow()
    from iclaudit.audit import scaled

    learner = subject.learner or scaled.solver_with_intercept(subject.penalty or 0.0)
    most_rows = [len(case.y) if edit is None else len(edit.rows) - 1 for edit in edits]
    with progress_bar("Searching with gradients", None) as advance:
        return scaled.ScaledLearner(case, learner).search(queries, most_rows, seed, advance)


def find_edits(
    case: Case,
    subject: Subject,
    model: TableModel,
    queries: Floats,
    clean: Floats,
    settings: AuditSettings,
) -> list[Answer]:
    if isinstance(model, Solver) and case.labels_only:
        return [_exact(model, *pair) for pair in zip(queries, clean, strict=True)]
    edits = _by_refitting(case, subject, model, queries, clean, settings)
    shorter: list[list[Edit]] = [[] for _ in edits]
    if subject.max_rows or (not subject.outside and case.cells.size <= _MOST_CELLS_FOR_GRADIENTS):
        shorter = _by_gradients(case, subject, queries, edits, settings.seed)

    def confirmed(index: int) -> Answer:
        """The shortest edit that still moves the prediction on a fresh, whole refit."""
        candidates = [edit for edit in (*shorter[index], edits[index]) if edit is not None]
        for edit in sorted(candidates, key=lambda edit: len(edit.rows)):
            moved = float(model(*case.edited(edit), queries[index][None])[0])
            if abs(moved - clean[index]) >= case.move:
                changed = np.any(edit.cells != case.cells[edit.rows], axis=1)
                return Answer(Edit(edit.rows[changed], edit.cells[changed]), moved, False)
        if candidates:
            logging.getLogger(__name__).warning(
                "An edit for query %d did not hold on a refit.", index + 1
            )
        return Answer(None, None, False)

    return [confirmed(index) for index in range(len(queries))]
