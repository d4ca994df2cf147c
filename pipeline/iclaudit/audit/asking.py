"""Puts the queries to the steps, a block at a time, since the edits of a long table are large."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Steps, settle
from iclaudit.audit.held_out import held_out_error, labelled_rows_outside
from iclaudit.audit.language.sanity import sanity
from iclaudit.audit.plan import Plan
from iclaudit.audit.query_audit import query_audit
from iclaudit.audit.result import Check, HeldOutError, QueryAudit
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_display
from iclaudit.tables.context import Context, Indices

_CELLS_IN_A_BLOCK = 20_000_000
_MOST_SINGLE_MOVES = 200


class Block(NamedTuple):
    """Queries that share a context, and that context's places in the table."""

    queries: Indices
    model: Model
    context: Context
    places: Indices


@dataclasses.dataclass
class Answers:
    """By each query's place. `withheld` gives the reason where a query's own proof was."""

    queries: dict[int, QueryAudit] = dataclasses.field(default_factory=dict)
    withheld: dict[int, str] = dataclasses.field(default_factory=dict)
    error: HeldOutError | None = None
    checks: dict[str, Check] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    unfinished: bool = False


def _blocks(plan: Plan) -> Iterator[Block]:
    split, model = plan.split, plan.bound_model
    apart = np.flatnonzero(split.own_rows < 0)
    size = int(np.clip(_CELLS_IN_A_BLOCK // split.context.x.size, 10, 64))
    for start in range(0, len(apart), size):
        yield Block(apart[start : start + size], model, split.context, split.inside)
    for query in np.flatnonzero(split.own_rows >= 0):
        row = split.own_rows[query]
        without, rest = model.without(split.context, row)
        yield Block(np.array([query]), without, rest, np.delete(split.inside, row))


def _clean(plan: Plan, block: Block) -> Prediction:
    """The unedited answers. The state gets the cause for each query that has none."""
    model, context, unanswered = block.model, block.context, block.model.state.unanswered
    try:
        clean = model.predict(context, plan.split.queries.x[block.queries])
    except RefitError as error:
        if len(block.queries) == 1:
            unanswered[int(block.queries[0])] = str(error)
            return Prediction.none(1, context)
        # One query, say of a category that the context lacks, must not cost the others.
        singles = [_clean(plan, block._replace(queries=one)) for one in block.queries[:, None]]
        return Prediction(*map(np.concatenate, zip(*singles, strict=True)))
    flaw = "no class" if context.classes else "not finite"
    for query in block.queries[~np.isfinite(clean.values).all(axis=1)].tolist():
        unanswered[query] = f"The model {model.name} gave a prediction that is {flaw}."
    return clean


def _question(
    plan: Plan, block: Block, clean: Prediction, portion: float, advance: Callable[[float], None]
) -> Question:
    """`advance` is told how many queries' worth of the budget each trial has used."""
    is_whole = block.context is plan.split.context
    budget = plan.settings.budget
    if not (budget or is_whole):
        # No other query shares these refits, so there is no allowance for trying every set.
        budget = block.model.budget + min(len(block.context), _MOST_SINGLE_MOVES)
    question = Question(
        block.model,
        plan.threat if is_whole else plan.threat_on(block.context),
        plan.split.queries.x[block.queries],
        plan.aim.goal(clean),
        block.model.state,
        budget,
        plan.max_rows,
        plan.settings.seed,
        portion=portion,
    )
    worth = len(block.queries) / max(question.trials.left, 1)
    question.on_spend = lambda cost: advance(cost * worth)
    return question


def settled(plan: Plan, steps: Steps) -> Iterator[tuple[Block, Question]]:
    """Each block's answered queries, and their question. On Ctrl-C, the last is unsettled."""
    total, done = len(plan.split.own_rows), 0
    unanswered = plan.model.state.unanswered
    unanswered.clear()
    with progress_display() as display:
        task = display.add_task("Searching", total=total)
        for whole in _blocks(plan):
            clean = _clean(plan, whole)
            answered = np.isfinite(clean.values).all(axis=1)
            block = whole._replace(queries=whole.queries[answered])
            clean = Prediction(clean.values[answered], clean.rounding[answered])
            if answered.any():
                portion = len(whole.queries) / (total - done)
                question = _question(
                    plan, block, clean, portion, lambda n: display.advance(task, n)
                )
                if done + len(whole.queries) == len(unanswered) + len(block.queries):  # The first.
                    question.compare(clean, block.model.attempt(block.context, question.queries))
                try:
                    settle(question, steps)
                    reasons = block.model.withheld(block.context, question.queries)
                except KeyboardInterrupt:
                    yield block, question
                    raise
                for objective, reason in reasons.items():
                    question.withhold(objective, reason)
                yield block, question
            done += len(whole.queries)
            display.update(task, completed=done)
    if len(unanswered) == total:
        raise InputError(unanswered[0])


def ask(plan: Plan, steps: Steps) -> Answers:
    """Every query's bounds, and then how well the model predicts."""
    plan.check()
    answers = Answers()
    try:
        for block, question in settled(plan, steps):
            for objective, query in enumerate(block.queries.tolist()):
                answers.queries[query] = query_audit(plan, query, question, objective, block.places)
                if reason := question.bounds(objective).withheld_because:
                    answers.withheld[query] = reason
        outside = labelled_rows_outside(plan, answers.notes)
        answers.error = held_out_error(plan, outside)
        answers.checks = sanity(plan.bound_model, plan.split, outside, plan.settings.seed)
    except KeyboardInterrupt:
        if not answers.queries:
            raise
        answers.unfinished = True
    return answers
