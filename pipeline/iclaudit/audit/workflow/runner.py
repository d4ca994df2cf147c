"""Runs an audit's proofs and searches on its queries, and collects what they find.

The queries are handled in blocks, since the edits of a long table take much memory.
"""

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
from iclaudit.audit.workflow.blame import changes_since, check_lost_classes
from iclaudit.audit.workflow.held_out import held_out_error, labelled_rows_outside
from iclaudit.audit.workflow.objectives import QueryAudit, SharedAudit
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.prompt_checks import sanity_checks
from iclaudit.audit.workflow.query_audit import query_audit, shared_audit
from iclaudit.audit.workflow.result import ChangedAnswer, Check, HeldOutError
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_bar
from iclaudit.tables.context import Context, Floats, Indices

# A block's queries, times the cells of the context, come to about this many.
_CELLS_IN_A_BLOCK = 20_000_000
# A query with a context of its own gets an extra refit for each row, up to this many.
_MAX_EXTRA_REFITS = 200
# With --share, all the queries' own searches together get the usual budget of this many queries.
_QUERY_BUDGETS_WITH_SHARE = 10
# How much of an audit is compared with the deployed class.
_CONTEXTS_SAMPLED, _EDITS_SAMPLED = 2, 2
_QUERIES_SAMPLED, _QUERIES_SAMPLED_OF_USER_MODEL = 128, 1024


class QueryBlock(NamedTuple):
    """A batch of queries that are predicted from the same context, and audited together.

    Attributes:
        queries: The indices of the queries among all those of the audit.
        model: The model, prepared for `context`.
        context: The clean rows.
        context_indices: The indices of those rows in the table.
    """

    queries: Indices
    model: Model
    context: Context
    context_indices: Indices


@dataclasses.dataclass
class AuditedSample:
    """Audited queries of one context, kept so that the deployed class can be checked against them.

    Attributes:
        model: The audited model, prepared for the context.
        threat: The legal edits, and the clean context.
        rows: The queries' row numbers in their file, [queries].
        queries: The queries' features, [queries, features].
        clean: The queries' predictions without any edit.
        edits: A few of the edits that were found, by their query's index in this sample.
    """

    model: Model
    threat: Threat
    rows: Indices
    queries: Floats
    clean: Prediction
    edits: dict[int, Edit] = dataclasses.field(default_factory=dict)

    @property
    def context(self) -> Context:
        """The clean rows from which the sample's queries were predicted."""
        return self.threat.context


@dataclasses.dataclass
class RawResults:
    """What an audit has measured so far, from which its `AuditResult` is built.

    Attributes:
        queries: The bounds and the edit of each query, by the query's index.
        clean: The prediction of each query without any edit, by the query's index.
        samples: Some audited queries, for the comparison with the deployed class.
        withheld: The reason why a query's own proof was withheld, by the query's index.
        shared: With --share, the bounds on one edit against many queries.
        difference: With --since, how the table differs from the old one, in words.
        changed: With --since, the predictions that changed.
        error: The model's held-out error.
        checks: The results of further checks, by name.
        notes: Sentences for the user.
        unfinished: Whether Ctrl-C stopped the audit.
        is_another_model: Whether the deployed model was seen to differ from the audited one.
    """

    queries: dict[int, QueryAudit] = dataclasses.field(default_factory=dict)
    clean: dict[int, Prediction] = dataclasses.field(default_factory=dict)
    samples: list[AuditedSample] = dataclasses.field(default_factory=list)
    withheld: dict[int, str] = dataclasses.field(default_factory=dict)
    shared: SharedAudit | None = None
    difference: str | None = None
    changed: list[ChangedAnswer] | None = None
    error: HeldOutError | None = None
    checks: dict[str, Check] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    unfinished: bool = False
    is_another_model: bool = False


def query_blocks(plan: AuditPlan) -> Iterator[QueryBlock]:
    """Yield the `plan`'s queries in batches that share a context.

    A query that is itself a row of the context forms a batch of one, whose context lacks that row.
    """
    split, model = plan.split, plan.prepared_model
    outside = np.flatnonzero(split.query_in_context < 0)
    size = int(np.clip(_CELLS_IN_A_BLOCK // split.context.x.size, 10, 64))
    for start in range(0, len(outside), size):
        yield QueryBlock(outside[start : start + size], model, split.context, split.context_indices)
    for query in np.flatnonzero(split.query_in_context >= 0):
        row = split.query_in_context[query]
        without, rest = leave_one_out(model, split.context, row)
        yield QueryBlock(np.array([query]), without, rest, np.delete(split.context_indices, row))


def _predict_clean(plan: AuditPlan, block: QueryBlock) -> Prediction:
    """Predict a block's queries without any edit.

    A query that the model fails on gets NaN, and the cause is recorded in the audit's state.
    """
    model, context, unanswered = block.model, block.context, block.model.state.unanswered
    try:
        clean = model.predict(context, plan.split.queries.x[block.queries])
    except RefitError as error:
        if len(block.queries) == 1:
            unanswered[int(block.queries[0])] = str(error)
            return Prediction.none(1, context)
        # One bad query, such as one of an unseen category, must not cost the others their audit.
        singles = [block._replace(queries=one) for one in block.queries[:, None]]
        return Prediction.joined([_predict_clean(plan, single) for single in singles])
    flaw = "no class" if context.classes else "not finite"
    for query in block.queries[~np.isfinite(clean.values).all(axis=1)].tolist():
        unanswered[query] = f"The model {model.name} gave a prediction that is {flaw}."
    return clean


def _check_repeatability(plan: AuditPlan, block: QueryBlock) -> None:
    with contextlib.suppress(RefitError):  # `_predict_clean` finds the query that is to blame.
        hooks.check_repeatability(block.model, block.context, plan.split.queries.x[block.queries])


def make_question(
    plan: AuditPlan, block: QueryBlock, clean: Prediction, portion: float, **shared: Any
) -> Question:
    """Return the `Question` that proofs and searches work on for a block, with its budget set.

    Args:
        plan: The audit's plan.
        block: The queries, and their context.
        clean: The predictions of those queries without any edit.
        portion: The share of a server's remaining requests that the question may use.
        **shared: For one edit against many queries, `Question`'s `shared_by` and `own_bounds`.
    """
    has_whole_context = block.context is plan.split.context
    precedes_shared_edit = bool(plan.settings.share and not shared)
    budget, query_count = plan.settings.budget, plan.split.query_count
    if not (budget or has_whole_context):
        # No other query shares these refits, so there is no allowance for trying every set.
        budget = block.model.traits.budget + min(len(block.context), _MAX_EXTRA_REFITS)
    elif not budget and precedes_shared_edit and query_count > _QUERY_BUDGETS_WITH_SHARE:
        # The shared edit is what matters. Each query's own gives only a hint, and a first bound.
        budget = math.ceil(block.model.traits.budget * (_QUERY_BUDGETS_WITH_SHARE / query_count))
    return Question(
        block.model,
        plan.threat if has_whole_context else plan.threat_on(block.context),
        plan.split.queries.x[block.queries],
        plan.goal_spec.goal(clean, plan.split.queries.context.y[block.queries]),
        block.model.state,
        budget,
        plan.max_rows,
        plan.settings.seed,
        portion=portion / (2 if precedes_shared_edit else 1),
        **shared,
    )


def solve_blocks(plan: AuditPlan, steps: Steps) -> Iterator[tuple[QueryBlock, Question]]:
    """Run the proofs and searches on each block of queries in turn.

    Args:
        plan: The audit's plan.
        steps: The proofs and searches, with their names.

    Yields:
        Each block, less the queries that the model cannot predict, and the question that holds its
        bounds. On Ctrl-C, the block in progress is yielded with the bounds reached so far.

    Raises:
        InputError: If the model can predict none of the queries.
    """
    total, done = plan.split.query_count, 0
    unanswered = plan.model.state.unanswered
    unanswered.clear()
    with progress_bar("Searching", total) as bar:
        for whole in query_blocks(plan):
            _check_repeatability(plan, whole)
            clean = _predict_clean(plan, whole)
            is_predicted = np.isfinite(clean.values).all(axis=1)
            block = whole._replace(queries=whole.queries[is_predicted])
            clean = Prediction(clean.values[is_predicted], clean.rounding[is_predicted])
            if is_predicted.any():
                portion = len(whole.queries) / (total - done)
                question = make_question(plan, block, clean, portion)
                rate = len(block.queries) / max(question.trials.left, 1)
                question.trials.on_spend = lambda cost: bar.advance(cost * rate)  # noqa: B023
                # The first block that has predictions is run twice, to test for determinism.
                predicted_so_far = done + len(whole.queries) - len(unanswered)
                if predicted_so_far == len(block.queries):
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


def _audit_shared_edit(
    plan: AuditPlan, steps: Steps, query_bounds: list[Bounds], share: float
) -> SharedAudit:
    """Bound the size of one edit that meets the goal on a `share` of all the queries at once.

    An edit that works on m queries works on each of them. So the m-th smallest of the lower bounds
    in `query_bounds` is a lower bound to start from.
    """
    model, split = plan.prepared_model, plan.split
    if unanswered := model.state.unanswered:
        cause = unanswered[min(unanswered)]
        raise InputError(f"--share needs a prediction for every query. {cause}")
    block = QueryBlock(np.arange(len(query_bounds)), model, split.context, split.context_indices)
    needed = max(math.ceil(share * len(query_bounds) - 1e-9), 1)
    clean = _predict_clean(plan, block)
    question = make_question(plan, block, clean, 1, shared_by=needed, own_bounds=query_bounds)
    question.accept(0, sorted(bounds.at_least for bounds in query_bounds)[needed - 1], "each_query")
    settle(question, steps)
    is_doubted = any(bounds.withheld_because for bounds in query_bounds)
    if is_doubted or hooks.withheld(model, split.context, question.queries):
        question.withhold(0)
    question.withhold_if_in_doubt()
    return shared_audit(plan, question)


def _add_to_samples(samples: list[AuditedSample], rows: Indices, question: Question) -> None:
    """Keep a solved block's queries and some of its edits for the check of the deployed class.

    Only the first queries of the first contexts are kept. After the very first, a context with a
    single query is kept only if that query has a proof.

    Args:
        samples: The samples so far, which are extended in place.
        rows: The row numbers of the block's queries.
        question: The block's question, with its bounds.
    """
    bounds = [objective.bounds for objective in question.objectives]
    clean = question.goal.clean
    if samples and samples[-1].context is question.context:
        sample = samples[-1]
        # A user's model may go wrong on one query alone, and the audit has refitted it far more.
        is_users_own = question.model.traits.is_users_own
        limit = _QUERIES_SAMPLED_OF_USER_MODEL if is_users_own else _QUERIES_SAMPLED
        if len(sample.rows) >= limit:
            return
        sample.rows = np.append(sample.rows, rows)
        sample.queries = np.vstack([sample.queries, question.queries])
        sample.clean = Prediction.joined([sample.clean, clean])
    elif len(samples) < _CONTEXTS_SAMPLED and (len(rows) > 1 or not samples or bounds[0].proof):
        sample = AuditedSample(question.model, question.threat, rows, question.queries, clean)
        samples.append(sample)
    else:
        return
    start = len(sample.rows) - len(rows)
    proved_first = sorted(enumerate(bounds, start), key=lambda each: not each[1].proof)
    for index, query_bounds in proved_first:
        if query_bounds.edit and len(sample.edits) < _EDITS_SAMPLED:
            sample.edits[index] = query_bounds.edit


def run_plan(plan: AuditPlan, steps: Steps) -> RawResults:
    """Bound the poisoned rows that each query needs, and then measure how well the model predicts.

    Args:
        plan: The audit's plan.
        steps: The proofs and searches, with their names.

    Returns:
        The measurements. After Ctrl-C they are marked as unfinished, if any query was reached.
    """
    plan.check()
    if plan.inputs.old:
        check_lost_classes(plan, plan.inputs.old)
    raw = RawResults()
    query_bounds: dict[int, Bounds] = {}
    try:
        for block, question in solve_blocks(plan, steps):
            _add_to_samples(raw.samples, plan.split.queries.rows[block.queries], question)
            for objective, query in enumerate(block.queries.tolist()):
                raw.clean[query] = Prediction(*(each[objective] for each in question.goal.clean))
                raw.queries[query] = query_audit(
                    plan, query, question, objective, block.context_indices
                )
                if plan.settings.share:
                    query_bounds[query] = question.bounds(objective)
                if reason := question.bounds(objective).withheld_because:
                    raw.withheld[query] = reason
        if share := plan.settings.share:
            raw.shared = _audit_shared_edit(plan, steps, list(query_bounds.values()), share)
        if plan.inputs.old:
            raw.difference, raw.changed = changes_since(plan, plan.inputs.old)
        outside = labelled_rows_outside(plan, raw.notes)
        raw.error = held_out_error(plan, outside)
        raw.checks = sanity_checks(plan.prepared_model, plan.split, outside, plan.settings.seed)
    except KeyboardInterrupt:
        if not raw.queries:
            raise
        raw.unfinished = True
    return raw
