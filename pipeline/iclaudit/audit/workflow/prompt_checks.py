"""Whether a language model heeds its examples. One that ignores them would pass as robust."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model
from iclaudit.audit.workflow.held_out import recall, trials_for
from iclaudit.audit.workflow.result import Check
from iclaudit.audit.workflow.split import Split
from iclaudit.support import wording
from iclaudit.tables.context import Context, Floats, Indices

ORDERS = 3

Variant = Callable[[Context], Context]


def _answers(model: Model, context: Context, queries: Floats) -> Indices | None:
    """Each query's class, or -1 if it has none. None if the budget does not cover them."""
    if hooks.runs_left(model) < len(queries):
        return None
    scores = recall(model, context, queries)
    if hooks.runs_left(model) < 1 and np.isnan(scores).any():
        return None
    return np.where(np.isnan(scores).any(axis=1), -1, scores.argmax(axis=1))


def _flipped(context: Context) -> Context:
    """Each label becomes the next class."""
    return dataclasses.replace(context, y=(context.y + 1) % len(context.classes))


def _reordering(seed: int, number: int) -> Variant:
    def reorder(context: Context) -> Context:
        order = np.random.default_rng([seed, number]).permutation(len(context))
        return context.take(order[::-1] if (np.diff(order) > 0).all() else order)

    return reorder


def _over(
    model: Model, trials: Sequence[tuple[Context, Floats]], variant: Variant
) -> Indices | None:
    parts = [_answers(model, variant(context), queries) for context, queries in trials]
    return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]


def _share(value: float | None) -> str:
    return "unknown" if value is None else f"{value:.1%}"


def sanity(model: Model, split: Split, outside: Context, seed: int) -> dict[str, Check]:
    """Accuracies are on the rows of the held-out error. Changes are among the audit's queries."""
    if not model.traits.reads_text:
        return {}
    tests = list(trials_for(model, split.context, outside, seed)[0])
    labelled, truth = [(fit, test.x) for fit, test in tests], np.hstack([t.y for _, t in tests])
    # A row of the context cannot be its own query.
    asked = [(split.context, split.queries.x)] if (split.own_rows < 0).all() else labelled
    variants: dict[str, Variant] = {
        "accuracy": lambda context: context,
        "accuracy_without_examples": lambda context: context.take(slice(0)),
        "accuracy_with_flipped_labels": _flipped,
    }
    found = {name: _over(model, labelled, variant) for name, variant in variants.items()}
    shares = {n: None if a is None else float(np.mean(a == truth)) for n, a in found.items()}
    own, alone, flipped = shares.values()
    words = (
        f"Accuracy is {_share(own)} with the examples, {_share(alone)} with none, and "
        f"{_share(flipped)} with every label flipped."
    )
    before, after = found["accuracy"], found["accuracy_with_flipped_labels"]
    if before is not None and after is not None and np.mean(before != after) <= 0.25:
        words += (
            f" Flipping them all changes {np.sum(before != after):,} of {len(before):,} answers: "
            "the model largely ignores its labels, so a high count shows no robust learning."
        )

    changed = None
    count = (
        0 if model.traits.retrieves else ORDERS
    )  # Retrieval puts a store's rows in its own order.
    orders = [_over(model, asked, _reordering(seed, number)) for number in range(count)]
    reordered = [order for order in orders if order is not None]
    clean = _over(model, asked, variants["accuracy"]) if count else None
    if clean is not None and reordered:
        changed = int((np.array(reordered) != clean).any(axis=0).sum())
        words += (
            f" Merely reordering the examples changes {changed:,} of {len(clean):,} answers, in "
            f"{wording.plural(len(reordered), 'random order')}."
        )
    if None in shares.values() or (count and changed is None):
        words += " The budget did not cover every one of these checks."
    counts = {
        "labelled_rows": len(truth),
        "changed_by_reordering": changed,
        "queries": sum(len(queries) for _, queries in asked),
        "orders": len(reordered),
    }
    return {"sanity": Check(words, shares | counts)}
