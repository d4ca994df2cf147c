"""Puts the queries to the steps, a block at a time, since the edits of a long table are large."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.bounds import Bounds
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.protocols import leave_one_out
from iclaudit.audit.core.question import Question
from iclaudit.audit.core.steps import Steps, settle
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.workflow.blame import changes_since
from iclaudit.audit.workflow.held_out import held_out_error, labelled_rows_outside
from iclaudit.audit.workflow.objectives import QueryAudit, SharedAudit
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.prompt_checks import sanity
from iclaudit.audit.workflow.query_audit import query_audit, shared_audit
from iclaudit.audit.workflow.result import ChangedAnswer, Check, HeldOutError
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_bar
from iclaudit.tables.context import Context, Floats, Indices

_CELLS_IN_A_BLOCK = 20_000_000
_MOST_SINGLE_MOVES = 200
_QUERIES_WORTH = 10
_CONTEXTS_SAMPLED, _EDITS_SAMPLED = 2, 2
_QUERIES_SAMPLED, _USERS_QUERIES_SAMPLED = 128, 1024


class Block(NamedTuple):
    """Queries that share a context, and that context's places in the table."""

    queries: Indices
    model: Model
    context: Context
    places: Indices


@dataclasses.dataclass
class Sample:
    """Audited queries that share a context, for the check against the deployed class.

    Attributes:
        rows: The queries' row numbers.
        clean: Their unedited predictions.
        edits: A few of the edits that were found, by their query's place here.
    """

    model: Model
    threat: Threat
    rows: Indices
    queries: Floats
    clean: Prediction
    edits: dict[int, Edit] = dataclasses.field(default_factory=dict)

    @property
    def context(self) -> Context:
        return self.threat.context


@dataclasses.dataclass
class Answers:
    """By each query's place. `withheld` gives the reason where a query's own proof was."""

    queries: dict[int, QueryAudit] = dataclasses.field(default_factory=dict)
    clean: dict[int, Prediction] = dataclasses.field(default_factory=dict)
    samples: list[Sample] = dataclasses.field(default_factory=list)
    withheld: dict[int, str] = dataclasses.field(default_factory=dict)
    shared: SharedAudit | None = None
    difference: str | None = None
    changed: list[ChangedAnswer] | None = None
    error: HeldOutError | None = None
    checks: dict[str, Check] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    unfinished: bool = False
    is_another_model: bool = False  # Whether the deployed model was seen to answer otherwise.


def blocks(plan: Plan) -> Iterator[Block]:
    split, model = plan.split, plan.bound_model
    apart = np.flatnonzero(split.own_rows < 0)
    size = int(np.clip(_CELLS_IN_A_BLOCK // split.context.x.size, 10, 64))
    for start in range(0, len(apart), size):
        yield Block(apart[start : start + size], model, split.context, split.inside)
    for query in np.flatnonzero(split.own_rows >= 0):
        row = split.own_rows[query]
        without, rest = leave_one_out(model, split.context, row)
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
        return Prediction.joined(singles)
    flaw = "no class" if context.classes else "not finite"
    for query in block.queries[~np.isfinite(clean.values).all(axis=1)].tolist():
        unanswered[query] = f"The model {model.name} gave a prediction that is {flaw}."
    return clean


def _check_repeatability(plan: Plan, block: Block) -> None:
    with contextlib.suppress(RefitError):  # `_clean` finds the query that is to blame.
        hooks.check_repeatability(block.model, block.context, plan.split.queries.x[block.queries])


def question_of(
    plan: Plan, block: Block, clean: Prediction, portion: float, **shared: Any
) -> Question:
    is_whole = block.context is plan.split.context
    budget = plan.settings.budget
    if not (budget or is_whole):
        # No other query shares these refits, so there is no allowance for trying every set.
        budget = block.model.traits.budget + min(len(block.context), _MOST_SINGLE_MOVES)
    elif not budget and plan.settings.share and not shared:
        # The shared edit is the question. Each query's own is only a hint, and a first bound.
        budget = math.ceil(
            block.model.traits.budget * min(1, _QUERIES_WORTH / len(plan.split.own_rows))
        )
        budget = budget if len(plan.split.own_rows) > _QUERIES_WORTH else None
    return Question(
        block.model,
        plan.threat if is_whole else plan.threat_on(block.context),
        plan.split.queries.x[block.queries],
        plan.aim.goal(clean, plan.split.queries.context.y[block.queries]),
        block.model.state,
        budget,
        plan.max_rows,
        plan.settings.seed,
        portion=portion / (2 if plan.settings.share and not shared else 1),
        **shared,
    )


def settled(plan: Plan, steps: Steps) -> Iterator[tuple[Block, Question]]:
    """Each block's answered queries, and their question. On Ctrl-C, the last is unsettled."""
    total, done = len(plan.split.own_rows), 0
    unanswered = plan.model.state.unanswered
    unanswered.clear()
    with progress_bar("Searching", total) as bar:
        for whole in blocks(plan):
            _check_repeatability(plan, whole)
            clean = _clean(plan, whole)
            answered = np.isfinite(clean.values).all(axis=1)
            block = whole._replace(queries=whole.queries[answered])
            clean = Prediction(clean.values[answered], clean.rounding[answered])
            if answered.any():
                portion = len(whole.queries) / (total - done)
                question = question_of(plan, block, clean, portion)
                worth = len(block.queries) / max(question.trials.left, 1)
                question.trials.on_spend = lambda cost: bar.advance(cost * worth)  # noqa: B023
                if done + len(whole.queries) == len(unanswered) + len(block.queries):  # The first.
                    question.compare(clean, block.model.attempt(block.context, question.queries))
                try:
                    settle(question, steps)
                    reasons = hooks.withheld(block.model, block.context, question.queries)
                except KeyboardInterrupt:
                    yield block, question
                    raise
                for objective, reason in reasons.items():
                    question.withhold(objective, reason)
                yield block, question
            done += len(whole.queries)
            bar.done = done
    if len(unanswered) == total:
        raise InputError(unanswered[0])


def _shared(plan: Plan, steps: Steps, own: list[Bounds], share: float) -> SharedAudit:
    """To turn m queries, an edit needs at least the m-th smallest of their `own` bounds."""
    model, split = plan.bound_model, plan.split
    if unanswered := model.state.unanswered:
        raise InputError(f"--share needs an answer for every query. {unanswered[min(unanswered)]}")
    block = Block(np.arange(len(own)), model, split.context, split.inside)
    needed = max(math.ceil(share * len(own) - 1e-9), 1)
    question = question_of(plan, block, _clean(plan, block), 1, shared_by=needed, own_bounds=own)
    question.accept(0, sorted(bounds.at_least for bounds in own)[needed - 1], "each_query")
    settle(question, steps)
    is_doubted = any(bounds.withheld_because for bounds in own)
    if is_doubted or hooks.withheld(model, split.context, question.queries):
        question.withhold(0)
    question.withhold_if_in_doubt()
    return shared_audit(plan, question)


def _add_to_samples(samples: list[Sample], rows: Indices, question: Question) -> None:
    """Keeps the first queries of the first contexts that have a proof. `rows` are their numbers."""
    bounds = [objective.bounds for objective in question.objectives]
    clean = question.goal.clean
    if samples and samples[-1].context is question.context:
        sample = samples[-1]
        # A user's model may fault on one query alone, and the audit has refitted it far more.
        if len(sample.rows) >= (
            _USERS_QUERIES_SAMPLED if question.model.traits.is_users_own else _QUERIES_SAMPLED
        ):
            return
        sample.rows = np.append(sample.rows, rows)
        sample.queries = np.vstack([sample.queries, question.queries])
        sample.clean = Prediction.joined([sample.clean, clean])
    elif len(samples) < _CONTEXTS_SAMPLED and (len(rows) > 1 or not samples or bounds[0].proof):
        sample = Sample(question.model, question.threat, rows, question.queries, clean)
        samples.append(sample)
    else:
        return
    start = len(sample.rows) - len(rows)
    proved_first = sorted(enumerate(bounds, start), key=lambda each: not each[1].proof)
    for place, own in proved_first:
        if own.edit and len(sample.edits) < _EDITS_SAMPLED:
            sample.edits[place] = own.edit


def ask(plan: Plan, steps: Steps) -> Answers:
    """Every query's bounds, and then how well the model predicts."""
    plan.check()
    answers = Answers()
    own: dict[int, Bounds] = {}
    try:
        for block, question in settled(plan, steps):
            _add_to_samples(answers.samples, plan.split.queries.rows[block.queries], question)
            for objective, query in enumerate(block.queries.tolist()):
                answers.clean[query] = Prediction(
                    *(each[objective] for each in question.goal.clean)
                )
                answers.queries[query] = query_audit(plan, query, question, objective, block.places)
                if plan.settings.share:
                    own[query] = question.bounds(objective)
                if reason := question.bounds(objective).withheld_because:
                    answers.withheld[query] = reason
        if plan.settings.share:
            answers.shared = _shared(plan, steps, list(own.values()), plan.settings.share)
        if plan.inputs.old:
            answers.difference, answers.changed = changes_since(plan, plan.inputs.old)
        outside = labelled_rows_outside(plan, answers.notes)
        answers.error = held_out_error(plan, outside)
        answers.checks = sanity(plan.bound_model, plan.split, outside, plan.settings.seed)
    except KeyboardInterrupt:
        if not answers.queries:
            raise
        answers.unfinished = True
    return answers
