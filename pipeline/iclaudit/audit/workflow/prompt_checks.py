"""Checks that a language model uses its examples, since one that ignores them seems robust."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model
from iclaudit.audit.workflow.held_out import evaluation_splits, predict_with_cache
from iclaudit.audit.workflow.result import Check
from iclaudit.audit.workflow.split import TableSplit
from iclaudit.support import wording
from iclaudit.tables.context import Context, Floats, Indices

_RANDOM_ORDERS = 3
# If flipping all labels changes no more than this share of its predictions, a model hardly uses
# which label belongs to which example. It may still follow the commonest label, or the last one.
_IGNORES_LABELS = 0.25

# A function that alters a prompt's examples.
Variant = Callable[[Context], Context]


def _predicted_classes(model: Model, context: Context, queries: Floats) -> Indices | None:
    """Return each query's class index, or -1 if it gets none. Return None if the budget ends."""
    if hooks.runs_left(model) < len(queries):
        return None
    scores = predict_with_cache(model, context, queries)
    if hooks.runs_left(model) < 1 and np.isnan(scores).any():
        return None
    return np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))


def _with_flipped_labels(context: Context) -> Context:
    """Return the `context` with each label replaced by the next class, cyclically."""
    return dataclasses.replace(context, y=(context.y + 1) % len(context.classes))


def _reordering(seed: int, number: int) -> Variant:
    """Return a function that shuffles a context's rows, and never leaves them in their order."""

    def reorder(context: Context) -> Context:
        order = np.random.default_rng([seed, number]).permutation(len(context))
        is_identity = (np.diff(order) > 0).all()
        return context.take(order[::-1] if is_identity else order)

    return reorder


def _predict_with_variant(
    model: Model, cases: Sequence[tuple[Context, Floats]], variant: Variant
) -> Indices | None:
    """Return the classes that a model predicts when its examples are altered by a `variant`.

    Args:
        model: The language model.
        cases: Pairs of examples and the queries to predict from them.
        variant: The function that alters the examples.

    Returns:
        The class indices of all the cases' queries, or None if the budget does not cover them.
    """
    parts = [_predicted_classes(model, variant(context), queries) for context, queries in cases]
    complete = [part for part in parts if part is not None]
    return np.concatenate(complete) if len(complete) == len(parts) else None


def _percent(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.1%}"


def sanity_checks(model: Model, split: TableSplit, outside: Context, seed: int) -> dict[str, Check]:
    """Measure how much a language model's predictions depend on its examples and on their order.

    The accuracy is measured with the examples, with none, and with every label flipped, on the same
    rows as the held-out error. The effect of reordering is measured on the audit's queries.

    Args:
        model: The audited model.
        split: The examples and the queries.
        outside: The labelled rows that are not among the examples.
        seed: The seed of the folds and of the random orders.

    Returns:
        The result under the key "sanity", or nothing if the model is not a language model.
    """
    if not model.traits.reads_text:
        return {}
    tests = list(evaluation_splits(model, split.context, outside, seed)[0])
    labelled = [(train, test.x) for train, test in tests]
    truth = np.hstack([test.y for _, test in tests])
    # A row of the context cannot be its own query, so then the test rows are reordered instead.
    asked = [(split.context, split.queries.x)] if (split.query_in_context < 0).all() else labelled
    variants: dict[str, Variant] = {
        "accuracy": lambda context: context,
        "accuracy_without_examples": lambda context: context.take(slice(0)),
        "accuracy_with_flipped_labels": _with_flipped_labels,
    }
    predicted = {
        name: _predict_with_variant(model, labelled, variant) for name, variant in variants.items()
    }
    accuracies = {
        name: None if classes is None else float(np.mean(classes == truth))
        for name, classes in predicted.items()
    }
    few_shot, zero_shot, flipped = map(_percent, accuracies.values())
    words = (
        f"Accuracy is {few_shot} with the examples, {zero_shot} with none, and {flipped} with "
        "every label flipped."
    )
    before, after = predicted["accuracy"], predicted["accuracy_with_flipped_labels"]
    if before is not None and after is not None and np.mean(before != after) <= _IGNORES_LABELS:
        words += (
            f" Flipping them all changes {np.sum(before != after):,} of {len(before):,} "
            "predictions. So the model hardly uses which label belongs to which example, and "
            "needing many poisoned rows is no sign that it learns robustly."
        )

    changed = None
    # Retrieval puts a store's rows in its own order, so reordering them would change nothing.
    count = 0 if model.traits.retrieves else _RANDOM_ORDERS
    orders = [_predict_with_variant(model, asked, _reordering(seed, n)) for n in range(count)]
    reordered = [order for order in orders if order is not None]
    clean = _predict_with_variant(model, asked, variants["accuracy"]) if count else None
    if clean is not None and reordered:
        changed = int((np.array(reordered) != clean).any(axis=0).sum())
        words += (
            f" Merely reordering the examples changes {changed:,} of {len(clean):,} predictions, "
            f"in {wording.plural(len(reordered), 'random order')}."
        )
    if None in accuracies.values() or (count and changed is None):
        words += " The budget did not cover all of these checks. Raise --budget to get them."
    counts = {
        "labelled_rows": len(truth),
        "changed_by_reordering": changed,
        "queries": sum(len(queries) for _, queries in asked),
        "orders": len(reordered),
    }
    return {"sanity": Check(words, accuracies | counts)}
