"""Builds an `AuditResult` from an audit's measurements, with its notes and its assumptions."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.protocols import FixesScaling
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.workflow.objectives import ObjectiveAudit
from iclaudit.audit.workflow.plan import AuditPlan
from iclaudit.audit.workflow.result import AuditResult, HeldOutError
from iclaudit.audit.workflow.runner import RawResults
from iclaudit.support import wording
from iclaudit.tables.context import Context
from iclaudit.tables.table import Table

_Audit = TypeVar("_Audit", bound=ObjectiveAudit)


def _describe_context(table: Table, context: Context) -> str:
    """Return a sentence on how many of the table's rows and features the model learns from."""
    rows = f"{len(context):,} of the table's {table.rows_in_file:,} rows"
    if len(context) == table.rows_in_file:
        rows = f"all {len(context):,} rows"
    columns = wording.plural(len(table.features), "feature")
    if table.left_out:
        columns += f", without {wording.listing(list(table.left_out))}"
    return f"The model learns from {rows}, in their order, and from {columns}."


def _attacker_assumptions(threat: Threat) -> Iterator[str]:
    """Yield a sentence for each limit on the attacker that a proof under the `threat` relies on."""
    context, limits = threat.context, threat.limits
    writes_labels = threat.changes_labels or (threat.adds and threat.pool is None)
    if context.classes:
        yield f"The only classes are {wording.listing(context.classes, 12)}."
    elif writes_labels and np.isfinite(limits.low[-1]):
        low, high = (wording.value(float(end[-1])) for end in (limits.low, limits.high))
        yield f"Any {context.label.name} that the attacker writes lies between {low} and {high}."
    if threat.places_rows and any(column.type == "category" for column in context.features):
        yield "The attacker does not introduce a new category."
    written = limits.written_columns if threat.writes_text else []
    fixed = [
        column.name
        for index, column in enumerate(context.features)
        if column.type == "text" and index not in written
    ]
    if fixed:
        yield f"The attacker may not change the text in {wording.listing(fixed)}."
    if context.sources is not None:
        yield (
            f"Every bound counts sources (the column {context.sources.column.name}), each of which "
            "may edit any number of its own rows. The attacker cannot pose as more sources than "
            "they control."
        )


def _assumptions(plan: AuditPlan) -> Iterator[str]:
    """Yield a sentence for each assumption that the audit's proofs, and so its verdict, rest on."""
    model = plan.prepared_model
    yield _describe_context(plan.inputs.table, plan.split.context)
    yield from hooks.assumptions(model)
    if declared := [each.name for each in plan.split.context.features if each.declared]:
        yield f"The categories of {wording.listing(declared)} stay the same when rows are edited."
    if isinstance(model, FixesScaling):
        yield from model.scaling_assumptions(plan.threat)
    if model.traits.is_users_own:
        yield "The model is deterministic, as it was when it was run twice on the same input."
    yield from _attacker_assumptions(plan.threat)


def _notes(plan: AuditPlan, raw: RawResults) -> Iterator[str]:
    """Yield an audit's notes for the user, on its inputs, failed fits and withheld proofs."""
    state = plan.model.state

    def row_numbers(queries: Iterable[int]) -> str:
        return wording.listing(plan.split.queries.rows[sorted(queries)].tolist())

    yield from plan.notes()
    if state.unanswered:
        yield (
            f"The model gave no prediction for query rows {row_numbers(state.unanswered)}, so they "
            f"were not audited. {state.unanswered[min(state.unanswered)]}"
        )
    for reason in dict.fromkeys(raw.withheld.values()):
        queries = [query for query, cause in raw.withheld.items() if cause == reason]
        yield f"Nothing is proved for query rows {row_numbers(queries)}. {reason}"
    if state.no_proof_because:
        yield f"{state.no_proof_because} Nothing is proved."
    yield from raw.notes
    if state.failures:
        yield (
            f"{wording.plural(len(state.failures), 'refit')} failed, and gave no prediction. "
            f"The first error was: {state.failures[0]}"
        )
    yield from hooks.notes(plan.prepared_model)


def _query_accuracy(plan: AuditPlan, raw: RawResults) -> float | None:
    """Return the share of the labelled queries that are predicted correctly, if any is labelled.

    A query for which the model gave no prediction counts as wrong.
    """
    labels = plan.split.queries.context.y
    labelled = np.flatnonzero(~np.isnan(labels))
    if not len(labelled):
        return None
    predicted = [query for query in labelled.tolist() if query in raw.clean]
    if not predicted:
        return 0.0
    values = np.array([raw.clean[query].values for query in predicted])
    return float(plan.goal_spec.are_right(values, labels[predicted]).sum() / len(labelled))


def _without_proof(audit: _Audit) -> _Audit:
    """Return a copy of a query's or a shared edit's result, with only the trivial lower bound."""
    return dataclasses.replace(audit, at_least=int(audit.at_least != 0), exact=False, proof=None)


def build_result(plan: AuditPlan, raw: RawResults) -> AuditResult:
    """Return the `AuditResult` that the user gets, from the `plan` and its `raw` measurements."""
    table, split, settings = plan.inputs.table, plan.split, plan.settings
    queries = [raw.queries[query] for query in sorted(raw.queries)]
    shared = raw.shared
    # A reason to withhold the proofs may have turned up after these bounds were recorded.
    if plan.model.state.no_proof_because:
        queries = list(map(_without_proof, queries))
        shared = _without_proof(shared) if shared else None
    tables = {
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
        move=plan.goal_spec.move,
        widen=settings.widen,
        penalty=plan.model.traits.penalty or settings.penalty,
        table_rows=len(table.rows),
        context_rows=table.rows[split.context_indices].tolist(),
        queries=queries,
        held_out_error=raw.error or HeldOutError(None, None, None, "not reached"),
        notes=list(_notes(plan, raw)),
        table=table.title,
        goal=plan.goal_spec.description,
        threat=plan.threat.describe(),
        covers=split.covers,
        classes=list(table.context.classes),
        to=plan.goal_spec.to,
        threshold=settings.threshold,
        direction=settings.direction,
        holdout=None if plan.inputs.queries else settings.holdout,
        seed=settings.seed,
        probability_of=plan.goal_spec.probability_of,
        source=table.context.sources.column.name if table.context.sources else None,
        wrong=settings.wrong,
        allow=settings.allow,
        shared=shared,
        since=plan.inputs.old.title if plan.inputs.old and raw.difference else None,
        difference=raw.difference,
        changed=raw.changed,
        assumes=list(_assumptions(plan)),
        unanswered=split.queries.rows[sorted(plan.model.state.unanswered)].tolist(),
        unfinished=raw.unfinished,
        accuracy=_query_accuracy(plan, raw),
        min_accuracy=settings.min_accuracy,
        is_another_model=raw.is_another_model,
        findings=raw.checks,
        sources={name: each for name, each in tables.items() if each},
        audited=plan.prepared_model,
        only_adds=plan.threat.only_adds,
    )
