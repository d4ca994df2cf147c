"""How well the model predicts rows that it was not given. A useless model is easily robust."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_pandas_object

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.result import HeldOutError
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_FEWEST_TEST_ROWS = 30
_MOST_TEST_ROWS = 2000
_MOST_TEST_TEXTS = 100  # A language model is slow, or is paid for.
_FOLDS = 5
_FEWEST_KINDS = 10


def _row_keys(cells: Floats) -> NDArray[np.uint64]:
    """Equal for equal rows, although one that was saved again may have been rounded on the way."""
    fraction, exponent = np.frexp(cells)
    rounded = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
    rounded = np.where(cells == np.round(cells), cells, rounded) + 0.0
    return np.asarray(hash_pandas_object(pd.DataFrame(rounded), index=False))


def _repeats_are_copies(context: Context) -> bool:
    """Rows of a few kinds agree by chance, and then their labels differ. Copies never differ."""
    kinds = len(np.unique(_row_keys(context.x)))
    with_labels = len(np.unique(_row_keys(context.cells())))
    return kinds >= _FEWEST_KINDS and with_labels - kinds <= 0.1 * min(kinds, len(context) - kinds)


def _most_tests(model: Model) -> int:
    if model.traits.reads_text:
        return _FEWEST_TEST_ROWS if model.traits.retrieves else _MOST_TEST_TEXTS
    return (
        5 * _MOST_TEST_TEXTS
        if model.traits.retrieves and model.traits.is_users_own
        else _MOST_TEST_ROWS
    )


def labelled_rows_outside(plan: Plan, notes: list[str]) -> Context:
    """The labelled rows that the context lacks: those of `--queries`, then the table's own."""
    inputs, split, model = plan.inputs, plan.split, plan.model
    cells = inputs.table.context.cells(split.outside[:_MOST_TEST_ROWS])
    own = _row_keys(split.context.cells())
    if (copied := np.isin(_row_keys(cells), own)).any() and _repeats_are_copies(split.context):
        cells = cells[~copied]
    if inputs.queries is not None and not np.isnan(inputs.queries.context.y).all():
        given = inputs.queries.context.cells()
        given = given[~np.isnan(given[:, -1])]
        repeated = np.isin(_row_keys(given), own)
        if repeated.any():
            notes.append(
                f"{repeated.sum():,} of the queries are also rows of the context, so they do not "
                "count towards the held-out error."
            )
        cells = np.vstack([given[~repeated], cells])
    cells = cells[: _most_tests(model)]
    return Context(split.context.columns, cells[:, :-1], cells[:, -1])


def _folds(context: Context, seed: int) -> tuple[Iterator[tuple[Context, Context]], str]:
    """A model that has seen a row's copy would only have to remember it."""
    groups = pd.factorize(_row_keys(context.x))[0]
    has_copies = groups.max() + 1 < len(context) and _repeats_are_copies(context)
    if not has_copies:
        groups = np.arange(len(context))
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    tested = [np.isin(groups, fold) for fold in np.array_split(order, min(_FOLDS, len(order)))]
    method = f"{len(tested)}-fold cross-validation"
    if has_copies:
        method += ", in which equal rows share a fold"
    return ((context.take(~rows), context.take(rows)) for rows in tested), method


def trials_for(
    model: Model, context: Context, outside: Context, seed: int
) -> tuple[Iterator[tuple[Context, Context]], str]:
    """Pairs of a context and the rows to test on it, and that method in words."""
    # A few-shot prompt has too few rows to spare any.
    if len(outside) >= (min(len(context), 4) if model.traits.reads_text else _FEWEST_TEST_ROWS):
        return iter([(context, outside)]), f"{len(outside):,} rows outside the context"
    folds, method = _folds(context, seed)
    if not model.traits.retrieves or len(context) <= _most_tests(model):
        return folds, method
    # Each row that is tested costs a store a whole retrieval.
    random, most = np.random.default_rng(seed), _most_tests(model) // _FOLDS
    drawn = ((fit, test.take(random.permutation(len(test))[:most])) for fit, test in folds)
    return drawn, f"{method}, on {most * _FOLDS:,} of the rows"


def recall(model: Model, context: Context, queries: Floats) -> Floats:
    """As `Model.attempt`, but a language model need not pay again for what it has answered."""
    if not model.traits.reads_text:
        return model.attempt(context, queries).values
    return np.asarray(model.predict_edits(context, [Edit.empty(context)], queries).values[0])


def _misses(model: Model | None, fit: Context, test: Context) -> Floats:
    """For each test row: the error, or for classes 1 if it is wrong. NaN if the refit failed."""
    try:
        values = None if model is None else recall(model, fit, test.x)
    except InputError:
        values = None
    if values is None or np.isnan(values).all():
        return np.full(len(test), np.nan)
    if test.classes:
        return np.asarray((values.argmax(axis=1) != test.y) | np.isnan(values[:, 0]), np.float64)
    return np.asarray(values[:, 0] - test.y)


def _guessing(context: Context, fit: Context, test: Context) -> Floats:
    if test.classes:
        # Each fold's own majority would do worse where classes are even, and flatter the model.
        return np.asarray(test.y != np.bincount(context.y.astype(np.intp)).argmax(), np.float64)
    return np.asarray(fit.y.mean() - test.y)


def _average(misses: Floats, classes: bool) -> float | None:
    if not len(misses) or not np.isfinite(misses).all():
        return None
    unit = np.abs(misses).max() or 1.0
    return float(misses.mean() if classes else unit * np.sqrt(np.mean((misses / unit) ** 2)))


def held_out_error(plan: Plan, outside: Context) -> HeldOutError:
    model, context = plan.bound_model, plan.split.context
    trials, method = trials_for(model, context, outside, plan.settings.seed)
    penalty = model.traits.penalty or plan.settings.penalty
    has_text = any(column.type == "text" for column in context.features)
    uses_text = has_text and (model.traits.reads_text or model.traits.retrieves)
    ridge = None if uses_text else LinearModel("ridge", penalty).on(context)
    misses = np.hstack(
        [
            [_misses(model, *each), _misses(ridge, *each), _guessing(context, *each)]
            for each in trials
        ]
    )
    scored = np.isfinite(misses[0])
    if not scored.all():
        method += f", without the {(~scored).sum():,} rows that the model could not predict"
    classes = bool(context.classes)
    own, of_ridge, of_guess = (_average(each[scored], classes) for each in misses)
    if classes and own is not None and of_guess is not None:
        return HeldOutError(own, of_ridge, of_guess, method, 1 - own, 1 - of_guess)
    return HeldOutError(own, of_ridge, of_guess, method)
