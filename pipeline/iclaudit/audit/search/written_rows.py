"""The search that writes poisoned rows: copies of the query, with texts that the model suggests."""

from collections.abc import Iterator

import numpy as np
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.search.single_query import each_query
from iclaudit.tables.context import Indices

_MAX_COPIES = 64


def _retrieved_rows(question: Question, query: int) -> Indices:
    """Return the clean rows that the `query`'s prediction depends on, nearest first."""
    nearest = hooks.nearest_rows(question.model, question.context, question.queries[query])
    return nearest[: question.model.traits.rows_in_use]


def _rows_to_write(question: Question, query: int, side: Side) -> Iterator[Indices]:
    """Yield alternative lists of the rows to overwrite or add, each with the most promising first.

    Args:
        question: The question that the query belongs to.
        query: The query's index.
        side: The direction of the attack.
    """
    context, threat = question.context, question.threat
    if threat.adds:
        yield -1 - np.arange(_MAX_COPIES)
        return
    values = side.of(context.y)
    rows = np.arange(len(context))[::-1]  # The last examples of a prompt weigh most.
    if question.model.traits.rows_in_use:
        retrieved = _retrieved_rows(question, query)
        if threat.changes_labels:
            yield retrieved[np.argsort(values[retrieved], kind="stable")]
        rows = rows[~np.isin(rows, retrieved)]
    if not threat.changes_labels:  # The labels stay, so the most helpful ones go first.
        rows = rows[np.argsort(-values[rows], kind="stable")]
    yield rows[:_MAX_COPIES]


def _poisoned_copies(question: Question, query: int, side: Side, rows: Indices) -> Iterator[Edit]:
    """Yield edits that turn some rows into copies of the query, with the most helpful label.

    If the attacker may write text, there is one edit for each text that the model suggests.

    Args:
        question: The question that the query belongs to.
        query: The query's index.
        side: The direction of the attack.
        rows: The rows to overwrite, or negative indices for rows to add.
    """
    context, limits, features = question.context, question.threat.limits, question.queries[query]
    old = np.where(rows < 0, np.nan, context.y[np.maximum(rows, 0)])
    best = np.clip(label_extremes(side, limits, old)[1], -1e50, 1e50)
    labels = best if limits.editable[-1] else old
    copies = Edit.of(rows, np.column_stack([np.tile(features, (len(rows), 1)), labels]))
    if context.sources and question.threat.adds and question.model.traits.rows_in_use:
        # A row under an unhelpful source's name takes the place of that source's own.
        retrieved = _retrieved_rows(question, query)
        values = side.of(context.y[retrieved])
        unhelpful_count = min(len(rows), (values < side.of(labels[:1])).sum())
        least_helpful = retrieved[np.argsort(values, kind="stable")][:unhelpful_count]
        copies = copies.attributed_to(context.sources.names(least_helpful))
    columns = limits.written_columns
    if not columns:
        yield copies
        return
    # The suggested text goes into the column in which the query's own is longest.
    column = max(columns, key=lambda at: len(str(context.columns[at].spell(features[at]))))
    label = float(side.weights.argmax() if context.classes else labels[0])
    texts = hooks.texts_to_write(question.model, context, features, label, column, limits.max_chars)
    try:
        yield from (copies.writing(column, [text] * len(rows)) for text in texts)
    except RefitError as error:  # The embedder failed on a suggested text.
        question.state.failures.append(str(error))


class WrittenRowsSearch(Search):
    """An attack that plants copies of the query, with the attacker's label and a crafted text.

    The model suggests the texts, through `hooks.texts_to_write`. Each is first tried in one row.
    Prefix bisection then finds the fewest copies that work, starting with the best text.
    """

    cost = 3.5

    @override
    def applies(self, question: Question) -> bool:
        threat = question.threat
        retrieves = bool(question.model.traits.rows_in_use)
        return threat.writes_text or (threat.places_rows and retrieves)

    @override
    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        budget_share = 1 if question.threat.only_adds else 0.7
        for trials in each_query(question, budget_share):
            tried: list[tuple[float, Edit]] = []
            edits = (
                edit
                for side in trials.sides()
                for rows in _rows_to_write(question, trials.query, side)
                if len(rows)
                for edit in _poisoned_copies(question, trials.query, side, rows)
            )
            # The budget is checked before each edit is made, since suggesting a text takes work.
            while trials.most_rows:
                edit = next(edits, None)
                if edit is None:
                    break
                tried.append((trials.margin(edit[:1]), edit))
            # After the best text, the rest go in reverse. The last ones are the plainest, and all
            # copies of those get retrieved.
            best = sorted(tried, key=lambda each: each[0])[:1]
            for _, edit in [*best, *reversed(tried)]:
                trials.shorten(edit)
        yield from question.trials.proposals()
