"""Puts the queries to the recipe, a block at a time, since the edits of a long table are large."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from iclaudit.audit.aims import Aim
from iclaudit.audit.recipe import settle
from iclaudit.audit.split import Split
from iclaudit.config.audit import AuditSettings
from iclaudit.core.context import Context, Floats, Indices
from iclaudit.core.model import Model, Prediction, RefitError
from iclaudit.core.question import Question
from iclaudit.core.threat import Threat
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_display

_CELLS_IN_A_BLOCK = 20_000_000
_MOST_SINGLE_MOVES = 200


@dataclasses.dataclass(eq=False)
class Asking:
    """`model` is the one for the clean context. `unanswered` gives each left-out query's cause."""

    model: Model
    split: Split
    threat: Callable[[Context], Threat]
    aim: Aim
    settings: AuditSettings
    max_rows: int | None
    settle: Callable[[Question], None] = settle

    def __post_init__(self) -> None:
        self.unanswered: dict[int, str] = {}
        self.withheld: dict[int, str] = {}

    def _blocks(self) -> Iterator[tuple[Indices, Model, Context, Indices]]:
        """Queries that share a context, and that context's places in the table."""
        context, inside, own_rows = self.split.context, self.split.inside, self.split.own_rows
        apart = np.flatnonzero(own_rows < 0)
        size = int(np.clip(_CELLS_IN_A_BLOCK // context.x.size, 10, 64))
        for start in range(0, len(apart), size):
            yield apart[start : start + size], self.model, context, inside
        for query in np.flatnonzero(own_rows >= 0):
            row = own_rows[query]
            yield np.array([query]), *self.model.without(context, row), np.delete(inside, row)

    def _clean(self, model: Model, context: Context, queries: Indices) -> Prediction:
        try:
            return model.predict(context, self.split.queries.x[queries])
        except RefitError as error:
            if len(queries) == 1:
                self.unanswered[int(queries[0])] = str(error)
                return Prediction.of(np.full((1, len(context.classes) or 1), np.nan))
        # One query, say of a category that the context lacks, must not cost the others.
        singles = [self._clean(model, context, one) for one in queries[:, None]]
        return Prediction(*map(np.concatenate, zip(*singles, strict=True)))

    def _budget(self, model: Model, context: Context) -> int | None:
        if self.settings.budget or context is self.split.context:
            return self.settings.budget
        # No other query shares these refits, so there is no allowance for trying every set.
        return model.budget + min(len(context), _MOST_SINGLE_MOVES)

    def answers(self) -> Iterator[tuple[Indices, Question, Indices]]:
        """Each block's queries, its settled question, and its context's places in the table."""
        total, checked = len(self.split.own_rows), False
        threat = self.threat(self.split.context)
        with progress_display() as display:
            task, done, share = display.add_task("Searching", total=total), 0, 0.0
            for block, model, context, places in self._blocks():
                clean = self._clean(model, context, block)
                answered = np.isfinite(clean.values).all(axis=1)
                for query in block[~answered].tolist():
                    self.unanswered.setdefault(query, _no_answer(model, context))
                if answered.any():
                    points: Floats = self.split.queries.x[block[answered]]
                    clean = Prediction(clean.values[answered], clean.rounding[answered])
                    question = Question(
                        model,
                        threat if context is threat.context else self.threat(context),
                        points,
                        self.aim.goal(clean),
                        self._budget(model, context),
                        self.max_rows,
                        self.settings.seed,
                        lambda cost: display.advance(task, cost * share),  # noqa: B023
                        len(block) / (total - done),
                    )
                    share = len(block) / max(question.trials.left, 1)
                    model.repeats = self.model.repeats
                    if not checked:
                        question.compare(clean, model.attempt(context, points))
                    try:
                        self.settle(question)
                        for entry, reason in model.withheld(context, points).items():
                            question.withhold(entry)
                            self.withheld[int(block[answered][entry])] = reason
                    except KeyboardInterrupt:
                        yield block[answered], question, places
                        raise
                    checked, self.model.repeats = True, model.repeats
                    yield block[answered], question, places
                done += len(block)
                display.update(task, completed=done)
        if len(self.unanswered) == total:
            raise InputError(self.unanswered[0])


def _no_answer(model: Model, context: Context) -> str:
    flaw = "no class" if context.classes else "not finite"
    return f"The model {model.name} gave a prediction that is {flaw}."
