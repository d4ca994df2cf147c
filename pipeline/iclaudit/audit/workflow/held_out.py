"""Measures the audited model's error on rows that it did not learn from, beside two baselines.

A model that ignores its data is trivially robust to poisoning, so a bound means little without it.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.util import hash_pandas_object

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.result import HeldOutError
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_MIN_TEST_ROWS = 30
_MAX_TEST_ROWS = 2000
_MAX_TEST_PROMPTS = 100  # A language model is slow, or is paid for.
_FOLDS = 5
_MIN_DISTINCT_ROWS = 10


def _row_hashes(cells: Floats) -> NDArray[np.uint64]:
    """Return a hash of each row of `cells`, [rows, columns], by which to find duplicates.

    Fractions are hashed at float32's precision, since a row that was saved again may have been
    rounded on the way.
    """
    fraction, exponent = np.frexp(cells)
    rounded = np.ldexp(fraction.astype(np.float32).astype(np.float64), exponent)
    rounded = np.where(cells == np.round(cells), cells, rounded) + 0.0  # This turns -0.0 into 0.0.
    return np.asarray(hash_pandas_object(pd.DataFrame(rounded), index=False))


def _repeats_are_copies(context: Context) -> bool:
    """Return whether rows with equal features in a `context` seem to be duplicated records.

    If the features take few values, rows also agree by chance, and then their labels often differ.
    The labels of copies never do.
    """
    distinct = len(np.unique(_row_hashes(context.x)))
    conflicts = len(np.unique(_row_hashes(context.cells()))) - distinct
    repeats = len(context) - distinct
    return distinct >= _MIN_DISTINCT_ROWS and conflicts <= 0.1 * min(distinct, repeats)


def _max_test_rows(model: Model) -> int:
    """Return the most rows to measure a `model`'s held-out error on, which is fewer if slow."""
    traits = model.traits
    if traits.reads_text:
        return _MIN_TEST_ROWS if traits.retrieves else _MAX_TEST_PROMPTS
    if traits.retrieves and traits.is_users_own:
        return 5 * _MAX_TEST_PROMPTS
    return _MAX_TEST_ROWS


def labelled_rows_outside(plan: AuditPlan, notes: list[str]) -> Context:
    """Return the labelled rows that are not in the context, for use as a test set.

    The rows of --queries come first, and then the table's own. Copies of the context's rows are
    left out.

    Args:
        plan: The audit's plan.
        notes: A list that gets a note for the user if some queries are such copies.
    """
    inputs, split, model = plan.inputs, plan.split, plan.model
    cells = inputs.table.context.cells(split.test_indices[:_MAX_TEST_ROWS])
    context_hashes = _row_hashes(split.context.cells())
    is_copy = np.isin(_row_hashes(cells), context_hashes)
    if is_copy.any() and _repeats_are_copies(split.context):
        cells = cells[~is_copy]
    if inputs.queries is not None and not np.isnan(inputs.queries.context.y).all():
        given = inputs.queries.context.cells()
        given = given[~np.isnan(given[:, -1])]
        repeated = np.isin(_row_hashes(given), context_hashes)
        if repeated.any():
            notes.append(
                f"{repeated.sum():,} of the queries are also rows of the context, so they do not "
                "count towards the held-out error."
            )
        cells = np.vstack([given[~repeated], cells])
    cells = cells[: _max_test_rows(model)]
    return Context(split.context.columns, cells[:, :-1], cells[:, -1])


def _folds(context: Context, seed: int) -> tuple[Iterator[tuple[Context, Context]], str]:
    """Return the (training, test) pairs that cross-validate a `context`, and the method in words.

    Copies of a row share a fold, since a model that has seen one would only have to remember it.
    """
    groups = pd.factorize(_row_hashes(context.x))[0]
    has_copies = groups.max() + 1 < len(context) and _repeats_are_copies(context)
    if not has_copies:
        groups = np.arange(len(context))
    order = np.random.default_rng(seed).permutation(groups.max() + 1)
    tested = [np.isin(groups, fold) for fold in np.array_split(order, min(_FOLDS, len(order)))]
    method = f"{len(tested)}-fold cross-validation"
    if has_copies:
        method += ", in which equal rows share a fold"
    return ((context.take(~rows), context.take(rows)) for rows in tested), method


def evaluation_splits(
    model: Model, context: Context, outside: Context, seed: int
) -> tuple[Iterator[tuple[Context, Context]], str]:
    """Choose how to measure a model's held-out error: on outside rows, or by cross-validation.

    Args:
        model: The audited model.
        context: The clean rows.
        outside: The labelled rows that are not in the context. They are used if there are enough.
        seed: The seed of the folds.

    Returns:
        The pairs of rows to fit on and rows to test on, and a phrase that names the method.
    """
    # A few-shot prompt has too few rows to spare any, so a small test set will do.
    enough = min(len(context), 4) if model.traits.reads_text else _MIN_TEST_ROWS
    if len(outside) >= enough:
        return iter([(context, outside)]), f"{len(outside):,} rows outside the context"
    folds, method = _folds(context, seed)
    if not model.traits.retrieves or len(context) <= _max_test_rows(model):
        return folds, method
    # In an example store, each test row costs a whole retrieval, so each fold is sampled.
    random, per_fold = np.random.default_rng(seed), _max_test_rows(model) // _FOLDS
    drawn = ((train, test.take(random.permutation(len(test))[:per_fold])) for train, test in folds)
    return drawn, f"{method}, on {per_fold * _FOLDS:,} of the rows"


def predict_with_cache(model: Model, context: Context, queries: Floats) -> Floats:
    """Return a model's outputs, and let a language model reuse its replies to known prompts.

    Args:
        model: The model to run.
        context: The rows to learn from.
        queries: [queries, features].

    Returns:
        The outputs, [queries, outputs], with NaN where the model failed.
    """
    if not model.traits.reads_text:
        return model.attempt(context, queries).values
    return np.asarray(model.predict_edits(context, [Edit.empty(context)], queries).values[0])


def _test_errors(model: Model | None, train: Context, test: Context) -> Floats:
    """Return the error on each `test` row of a `model` that is fitted on the `train` rows.

    That is the residual for a number, and for classes 1 if the prediction is wrong and 0 if not.
    All are NaN if there is no model, or if the fit failed.
    """
    try:
        values = None if model is None else predict_with_cache(model, train, test.x)
    except InputError:
        values = None
    if values is None or np.isnan(values).all():
        return np.full(len(test), np.nan)
    if test.classes:
        return np.asarray((values.argmax(axis=1) != test.y) | np.isnan(values[:, 0]), np.float64)
    return np.asarray(values[:, 0] - test.y)


def _constant_guess_errors(context: Context, train: Context, test: Context) -> Floats:
    """Return each `test` row's error when always predicting the mean, or the majority class.

    The mean is that of the `train` rows, and the majority that of the whole `context`.
    """
    if test.classes:
        # Each fold's own majority would do worse where classes are even, and flatter the model.
        return np.asarray(test.y != np.bincount(context.y.astype(np.intp)).argmax(), np.float64)
    return np.asarray(train.y.mean() - test.y)


def _average_error(errors: Floats, has_classes: bool) -> float | None:
    """Return the error rate for classes, or else the RMSE, or None if any error is not finite."""
    if not len(errors) or not np.isfinite(errors).all():
        return None
    if has_classes:
        return float(errors.mean())
    unit = np.abs(errors).max() or 1.0  # In this unit, the squares neither overflow nor underflow.
    return float(unit * np.sqrt(np.mean((errors / unit) ** 2)))


def held_out_error(plan: AuditPlan, outside: Context) -> HeldOutError:
    """Measure the errors of the audited model, of ridge and of a constant guess on the same rows.

    Args:
        plan: The audit's plan.
        outside: The labelled rows that are not in the context. If they are too few, the context is
            cross-validated.
    """
    model, context = plan.prepared_model, plan.split.context
    splits, method = evaluation_splits(model, context, outside, plan.settings.seed)
    penalty = model.traits.penalty or plan.settings.penalty
    has_text = any(column.type == "text" for column in context.features)
    uses_text = has_text and (model.traits.reads_text or model.traits.retrieves)
    ridge = None if uses_text else LinearModel("ridge", penalty).on(context)
    errors = np.hstack(
        [
            [
                _test_errors(model, train, test),
                _test_errors(ridge, train, test),
                _constant_guess_errors(context, train, test),
            ]
            for train, test in splits
        ]
    )
    scored = np.isfinite(errors[0])
    if not scored.all():
        method += f", without the {(~scored).sum():,} rows that the model could not predict"
    has_classes = bool(context.classes)
    of_model, of_ridge, of_guess = (_average_error(each[scored], has_classes) for each in errors)
    if has_classes and of_model is not None and of_guess is not None:
        return HeldOutError(of_model, of_ridge, of_guess, method, 1 - of_model, 1 - of_guess)
    return HeldOutError(of_model, of_ridge, of_guess, method)
