"""From a plan and its answers to the result, with its notes and what its proofs assume."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.protocols import FixesScaling
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.workflow.objectives import ObjectiveAudit
from iclaudit.audit.workflow.plan import Plan
from iclaudit.audit.workflow.result import AuditResult, HeldOutError
from iclaudit.audit.workflow.runner import Answers
from iclaudit.support import wording
from iclaudit.tables.context import Context
from iclaudit.tables.table import Table

_Found = TypeVar("_Found", bound=ObjectiveAudit)


def _rows_and_columns(table: Table, context: Context) -> str:
    rows = f"{len(context):,} of the table's {table.rows_in_file:,} rows"
    if len(context) == table.rows_in_file:
        rows = f"all {len(context):,} rows"
    columns = wording.plural(len(table.features), "feature")
    if table.left_out:
        columns += f", without {wording.listing(list(table.left_out))}"
    return f"The model learns from {rows}, in their order, and from {columns}."


def _of_the_attacker(threat: Threat) -> Iterator[str]:
    context, limits = threat.context, threat.limits
    writes_labels = threat.changes_labels or (threat.adds and threat.pool is None)
    if context.classes:
        yield f"The classes are {wording.listing(context.classes, 12)}, and there is no other."
    elif writes_labels and np.isfinite(limits.low[-1]):
        low, high = (wording.value(float(end[-1])) for end in (limits.low, limits.high))
        yield f"An attacker's {context.label.name} lies between {low} and {high}."
    if threat.places_rows and any(column.type == "category" for column in context.features):
        yield "The attacker brings no new category."
    written = limits.written_columns if threat.writes_text else []
    fixed = [
        c.name for at, c in enumerate(context.features) if c.type == "text" and at not in written
    ]
    if fixed:
        yield f"The attacker may not change the text in {wording.listing(fixed)}."
    if context.sources is not None:
        yield (
            f"Every count is of sources ({context.sources.column.name}), each of which may edit any "
            "number of its own rows. The attacker cannot pass for more sources than they hold."
        )


def _assumptions(plan: Plan) -> Iterator[str]:
    """A verdict is only as true as these sentences."""
    model = plan.bound_model
    yield _rows_and_columns(plan.inputs.table, plan.split.context)
    yield from hooks.assumptions(model)
    if declared := [each.name for each in plan.split.context.features if each.declared]:
        yield f"The categories of {wording.listing(declared)} are fixed, whatever the rows."
    if isinstance(model, FixesScaling):
        yield from model.scaling_assumptions(plan.threat)
    if model.traits.is_users_own:
        yield "It answers the same question in the same way each time, as it did when asked twice."
    yield from _of_the_attacker(plan.threat)


def _notes(plan: Plan, answers: Answers) -> Iterator[str]:
    state = plan.model.state

    def numbers(queries: Iterable[int]) -> str:
        return wording.listing(plan.split.queries.rows[sorted(queries)].tolist())

    yield from plan.notes()
    if state.unanswered:
        yield (
            f"The model had no answer for query rows {numbers(state.unanswered)}, so nothing is "
            f"known of them. {state.unanswered[min(state.unanswered)]}"
        )
    for reason in dict.fromkeys(answers.withheld.values()):
        queries = [query for query, own in answers.withheld.items() if own == reason]
        yield f"Nothing is proved of query rows {numbers(queries)}. {reason}"
    if state.no_proof_because:
        yield f"{state.no_proof_because} Nothing is proved."
    yield from answers.notes
    if state.failures:
        yield (
            f"{wording.plural(len(state.failures), 'refit')} failed, and gave no answer. "
            f"The first: {state.failures[0]}"
        )
    yield from hooks.notes(plan.bound_model)


def _accuracy(plan: Plan, answers: Answers) -> float | None:
    """Returns the share of the labelled queries that are right. One without an answer is not."""
    labels = plan.split.queries.context.y
    if not len(labelled := np.flatnonzero(~np.isnan(labels))):
        return None
    answered = [place for place in labelled.tolist() if place in answers.clean]
    if not answered:
        return 0.0
    values = np.array([answers.clean[place].values for place in answered])
    return float(plan.aim.are_right(values, labels[answered]).sum() / len(labelled))


def _unproved(found: _Found) -> _Found:
    return dataclasses.replace(found, at_least=int(found.at_least != 0), exact=False, proof=None)


def word(plan: Plan, answers: Answers) -> AuditResult:
    table, split, settings = plan.inputs.table, plan.split, plan.settings
    queries = [answers.queries[place] for place in sorted(answers.queries)]
    shared = answers.shared
    if plan.model.state.no_proof_because:  # It may have come after they were settled.
        queries = list(map(_unproved, queries))
        shared = shared and _unproved(shared)
    sources = {
        "table": table,
        "old": plan.inputs.old,
        "queries": split.queries,
        "pool": plan.inputs.pool,
    }
    return AuditResult(
        model=plan.model.name,
        label=table.label,
        features=table.features,
        kind=settings.kind.lower(),
        move=plan.aim.move,
        widen=settings.widen,
        penalty=plan.model.traits.penalty or settings.penalty,
        table_rows=len(table.rows),
        context_rows=table.rows[split.inside].tolist(),
        queries=queries,
        held_out_error=answers.error or HeldOutError(None, None, None, "not reached"),
        notes=list(_notes(plan, answers)),
        table=table.title,
        goal=plan.aim.words,
        threat=plan.threat.describe(),
        covers=split.covers,
        classes=list(table.context.classes),
        to=plan.aim.to,
        threshold=settings.threshold,
        direction=settings.direction,
        holdout=None if plan.inputs.queries else settings.holdout,
        seed=settings.seed,
        probability_of=plan.aim.probability_of,
        source=table.context.sources.column.name if table.context.sources else None,
        wrong=settings.wrong,
        allow=settings.allow,
        shared=shared,
        since=plan.inputs.old.title if plan.inputs.old and answers.difference else None,
        difference=answers.difference,
        changed=answers.changed,
        assumes=list(_assumptions(plan)),
        unanswered=split.queries.rows[sorted(plan.model.state.unanswered)].tolist(),
        unfinished=answers.unfinished,
        accuracy=_accuracy(plan, answers),
        min_accuracy=settings.min_accuracy,
        is_another_model=answers.is_another_model,
        findings=answers.checks,
        sources={name: source for name, source in sources.items() if source},
        audited=plan.bound_model,
        only_adds=plan.threat.only_adds,
    )
