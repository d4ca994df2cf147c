"""Auditing a table, for the command and for Python alike."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.case import Case, Edit, Floats, Indices, limits_of
from iclaudit.audit.result import AuditResult, HeldOutError, QueryAudit
from iclaudit.audit.search import find_edits
from iclaudit.audit.solver import Solver
from iclaudit.audit.subjects import Subject, subject_of
from iclaudit.config.audit import MAX_QUERIES, AuditSettings
from iclaudit.learners.table_models import TableModel
from iclaudit.support.errors import InputError
from iclaudit.support.warnings import WARNINGS
from iclaudit.tables.reading import Source, Table, read_queries, read_table

_FEWEST_ROWS = 3
_FEWEST_TEST_ROWS = 30
_MOST_TEST_ROWS = 2000
_FOLDS = 5


def _split(
    rows: int, holdout: int, most: int | None, seed: int
) -> tuple[Indices, Indices, Indices]:
    """The queries, the context, and every row outside it. Only the seed and the sizes matter."""
    order = np.random.default_rng(seed).permutation(rows)
    end = holdout + (most or rows)
    return (
        np.sort(order[:holdout]),
        np.sort(order[holdout:end]),
        np.append(order[:holdout], order[end:]),
    )


def _held_out_error(
    case: Case, model: TableModel, ridge: Solver, outside: Floats, seed: int
) -> HeldOutError:
    trials = [(case.cells, outside[:_MOST_TEST_ROWS])]
    method = f"{len(trials[0][1])} rows outside the context"
    if len(outside) < _FEWEST_TEST_ROWS:
        folds = np.array_split(
            np.random.default_rng(seed).permutation(len(case.y)), min(_FOLDS, len(case.y))
        )
        method = f"{len(folds)}-fold cross-validation"
        trials = ((np.delete(case.cells, fold, axis=0), case.cells[fold]) for fold in folds)  # type: ignore[assignment]
    errors = []
    for context, test in trials:
        fit = context[:, :-1], context[:, -1], test[:, :-1]
        errors.append(
            np.stack([model(*fit), ridge(*fit), np.full(len(test), fit[1].mean())]) - test[:, -1]
        )
    own, of_ridge, of_mean = np.sqrt(np.mean(np.hstack(errors) ** 2, axis=1)).tolist()
    return HeldOutError(own, of_ridge, of_mean, method)


def _edited_cells(case: Case, edit: Edit | None, table: Table, numbers: Indices) -> pd.DataFrame:
    rows, new = edit or Edit(np.empty(0, np.intp), case.cells[:0])
    old = case.cells[rows]
    at = np.nonzero(new != old)
    columns = pd.Categorical.from_codes(at[1], pd.Index([*table.features, table.label]))
    return pd.DataFrame(
        {"row": numbers[rows[at[0]]], "column": columns, "old": old[at], "new": new[at]}
    )


def _audit(
    table: Table, queries: Table | None, subject: Subject, settings: AuditSettings
) -> AuditResult:
    assert table.y is not None
    cells, notes = np.column_stack([table.x, table.y]), list(table.notes)
    if len(cells) < _FEWEST_ROWS or np.ptp(table.y) == 0:
        raise InputError(f"An audit needs at least {_FEWEST_ROWS} rows, and a label that varies.")
    holdout = 0 if queries else min(settings.holdout, max(1, len(cells) // 4))
    most = min(filter(None, (subject.max_rows, settings.context_rows)), default=None)
    held, context, rest = _split(len(cells), holdout, most, settings.seed)
    points, numbers, outside = table.x[held], table.rows[held], cells[rest]
    if queries:
        if len(queries.x) > MAX_QUERIES:
            raise InputError(
                f"There are {len(queries.x):,} queries, and the limit is {MAX_QUERIES:,}."
            )
        points, numbers, notes = queries.x, queries.rows, notes + queries.notes
        if queries.y is not None:
            outside = np.vstack([np.column_stack([queries.x, queries.y]), outside])
    if len(rest) > holdout:
        notes.append(
            f"The context is {len(context)} of {len(cells)} rows, drawn with seed {settings.seed}."
        )
    if len(table.features) >= len(context):
        notes.append(
            "There are no more rows than features, so the data do not determine a linear fit."
        )

    limits = limits_of(cells, settings.kind, settings.widen)
    case = Case(cells[context], limits, settings.move or float(table.y.std()))
    model = subject.on(case)
    clean = model(case.x, case.y, points)
    if not np.isfinite(clean).all():
        raise InputError(f"The model {subject.name} gave a prediction that is not finite.")
    if subject.outside and not np.allclose(
        clean, model(case.x, case.y, points), 0, 1e-6 * case.move
    ):
        notes.append(f"not_deterministic: {WARNINGS['not_deterministic']}")
    answers = find_edits(case, subject, model, points, clean, settings)
    penalty = subject.penalty or settings.penalty
    return AuditResult(
        model=subject.name,
        label=table.label,
        features=table.features,
        kind=settings.kind,
        move=case.move,
        widen=settings.widen,
        penalty=penalty,
        table_rows=len(cells),
        context_rows=table.rows[context].tolist(),
        queries=[
            QueryAudit(
                row=int(number),
                prediction=float(prediction),
                rows_needed=len(answer.edit.rows) if answer.edit else None,
                exact=answer.exact,
                moved_prediction=answer.prediction,
                edits=_edited_cells(case, answer.edit, table, table.rows[context]),
            )
            for number, prediction, answer in zip(numbers, clean, answers, strict=True)
        ],
        held_out_error=_held_out_error(case, model, Solver(case, penalty), outside, settings.seed),
        notes=notes,
    )


def audit_table(
    table: Source,
    label: str,
    *,
    model: Any = "ridge",
    queries: Source | None = None,
    **options: Any,
) -> AuditResult:
    """Finds how many rows of `table` must change to move each query's prediction.

    Tables are files or DataFrames. `model` is "ridge", "ols", a learner or its folder, an estimator
    with `fit` and `predict`, or a function `(x, y, queries)`. `options` are the flags of
    `iclaudit audit`: features, kind, move, widen, holdout, context_rows, penalty, budget, decimal,
    drop_missing and seed.
    """
    settings = AuditSettings.parse(options)
    subject = subject_of(model, settings.penalty)
    reading: dict[str, Any] = {"decimal": settings.decimal, "drop_missing": settings.drop_missing}
    rows = read_table(table, label, settings.features, **reading)
    asked = None if queries is None else read_queries(queries, rows, **reading)
    # A model may warn on each of hundreds of refits. Once is enough.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = _audit(rows, asked, subject, settings)
    firsts = {
        each.category.__name__: str(each.message).strip().split("\n")[0]
        for each in reversed(caught)
    }
    result.notes.extend(
        f"{subject.name} warned: {name}: {text}" for name, text in firsts.items() if subject.outside
    )
    return result
