"""The search that writes poisoned rows: copies of the query, with texts that the model suggests."""

from collections.abc import Iterator

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.goal import Side
from iclaudit.audit.core.model import RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Search
from iclaudit.audit.core.threat import label_extremes
from iclaudit.audit.search.single_query import each_query
from iclaudit.tables.context import Context, Indices

_MOST_COPIES = 64


def _rows_to_write(question: Question, query: int, side: Side) -> Iterator[Indices]:
    """The rows that become the attacker's, the most promising first."""
    context, threat, model = question.context, question.threat, question.model
    if threat.adds:
        yield -1 - np.arange(_MOST_COPIES)
        return
    values, rows = side.of(context.y), np.arange(len(context))[::-1]  # A prompt's last weigh most.
    if model.traits.rows_in_use:
        used = hooks.nearest_rows(model, context, question.queries[query])[
            : model.traits.rows_in_use
        ]
        if threat.changes_labels:
            yield used[np.argsort(values[used], kind="stable")]
        rows = rows[~np.isin(rows, used)]
    if not threat.changes_labels:
        rows = rows[np.argsort(-values[rows], kind="stable")]
    yield rows[:_MOST_COPIES]


def _written(question: Question, query: int, side: Side, rows: Indices) -> Iterator[Edit]:
    """For each text that is worth a try, these `rows` with that text and the best label."""
    context: Context = question.context
    limits, asked = question.threat.limits, question.queries[query]
    old = np.where(rows < 0, np.nan, context.y[np.maximum(rows, 0)])
    best = np.clip(label_extremes(side, limits, old)[1], -1e50, 1e50)
    labels = best if limits.editable[-1] else old
    copies = Edit.of(rows, np.column_stack([np.tile(asked, (len(rows), 1)), labels]))
    if context.sources and question.threat.adds and question.model.traits.rows_in_use:
        # A row under an unhelpful source's name takes the place of that source's own.
        used = hooks.nearest_rows(question.model, context, asked)[
            : question.model.traits.rows_in_use
        ]
        values = side.of(context.y[used])
        unhelpful = min(len(rows), (values < side.of(labels[:1])).sum())
        worst = used[np.argsort(values, kind="stable")][:unhelpful]
        copies = copies.attributed_to(context.sources.names(worst))
    if not (columns := limits.written_columns):
        yield copies
        return
    column = max(columns, key=lambda at: len(str(context.columns[at].spell(asked[at]))))
    label = float(side.weights.argmax() if context.classes else labels[0])
    texts = hooks.texts_to_write(question.model, context, asked, label, column, limits.max_chars)
    try:
        yield from (copies.writing(column, [text] * len(rows)) for text in texts)
    except RefitError as error:  # The embedding failed on a text of ours.
        question.state.failures.append(str(error))


class WrittenRowsSearch(Search):
    """Writes the rows that the model proposes: one at first, and then copies of the best."""

    cost = 3.5

    def applies(self, question: Question) -> bool:
        threat = question.threat
        return threat.writes_text or (
            threat.places_rows and bool(question.model.traits.rows_in_use)
        )

    def search(self, question: Question) -> Iterator[tuple[int, Edit]]:
        for tries in each_query(question, 1 if question.threat.only_adds else 0.7):
            tried: list[tuple[float, Edit]] = []
            edits = (
                edit
                for side in tries.sides()
                for rows in _rows_to_write(question, tries.query, side)
                if len(rows)
                for edit in _written(question, tries.query, side, rows)
            )
            while tries.most_rows and (edit := next(edits, None)) is not None:
                tried.append((tries.margin(edit[:1]), edit))
            # The last texts are the plain ones, whose copies all get in.
            for _, edit in [*sorted(tried, key=lambda each: each[0])[:1], *tried[::-1]]:
                tries.shorten(edit)
        yield from question.trials.proposals()
