"""An audit from start to end, for the command and for Python alike."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ParamSpec

from iclaudit.audit import registry
from iclaudit.audit.core import hooks
from iclaudit.audit.core.model import Model, StaleCacheError
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.similarity import embedded_places
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.workflow.build_result import word
from iclaudit.audit.workflow.estimate import Estimate, estimate
from iclaudit.audit.workflow.inputs import read_inputs
from iclaudit.audit.workflow.plan import Plan, threat_kind
from iclaudit.audit.workflow.production import LoggedAnswers
from iclaudit.audit.workflow.provenance import provenance
from iclaudit.audit.workflow.result import AuditResult, Interrupted
from iclaudit.audit.workflow.runner import Answers, ask
from iclaudit.audit.workflow.vote_advice import Advice
from iclaudit.support import cluster
from iclaudit.support.options import list_options
from iclaudit.tables.files import Source

P = ParamSpec("P")
_PACKAGE = Path(__file__).parents[1]
_FOLDERS_THAT_CALL_MODELS = ("common", "estimators", "neural", "support")


def _once_more_if_void(audit: Callable[P, Any]) -> Callable[P, Any]:
    @functools.wraps(audit)
    def twice(*arguments: P.args, **options: P.kwargs) -> Any:
        with contextlib.suppress(StaleCacheError):
            return audit(*arguments, **options)
        return audit(*arguments, **options)

    return twice


@_once_more_if_void
def audit_table(
    table: Source,
    label: str,
    *,
    model: Any = None,
    queries: Source | None = None,
    pool: Source | None = None,
    since: Source | None = None,
    **options: Any,
) -> AuditResult | Estimate:
    """Finds how many rows of `table` must change, go or be added to change each query's answer.

    Example:
        audit_table("rents.csv", "rent", move=100, kind="drop").verdict(min_rows=3)

    Args:
        table: A file or a DataFrame.
        label: The column to predict.
        model: Whatever `--model` takes, a learner, an estimator, or a function `(x, y, queries)`.
            By default it is ridge, or for a store of texts or vectors, neighbours.
        queries: A table of rows to predict. By default, some rows are held out.
        pool: With `kind="add"`, a table of the only rows that may be added.
        since: An older table. The result then says which answers changed, and what is to blame.
    """
    settings = AuditSettings.parse(options)
    settings.check_tables(has_queries=queries is not None)
    is_default = model is None
    adapted = adapt(model := "ridge" if is_default else model, settings, AuditState())
    threat = threat_kind(registry.THREATS, settings, pool is not None)
    with cluster.connected(settings.ray_address), _warnings_of(adapted) as warned:
        inputs = read_inputs(table, label, queries, pool, adapted, settings, since)
        if is_default and settings.retrieves and embedded_places(inputs.table.context.columns):
            adapted = adapt(model := "neighbours", settings, AuditState())  # Ridge reads neither.
        tables = {"table": table, "queries": queries, "pool": pool, "since": since}
        origin = provenance(tables, label, model, settings)
        advice = Advice(Plan.of(inputs, adapted, threat, settings), registry.steps())
        if settings.dry_run:
            return estimate(advice.plan_to_estimate(), registry.steps())
        result = advice.added_to(_audited(advice.plan_to_audit(), table))
    result.provenance.update(origin)
    result.notes.extend(warned)
    if result.unfinished:
        raise Interrupted(result)
    hooks.finish(adapted)
    return result


list_options(audit_table, AuditSettings)


def _audited(plan: Plan, table: Source) -> AuditResult:
    """Asks the plan's questions, and keeps the proofs only if they are of the deployed model."""
    logged = LoggedAnswers(plan) if plan.settings.deployed else None
    answers = ask(plan, registry.steps())
    if logged:
        answers.checks["deployed"] = check = logged.compared_with(answers.clean)
        if check.values["differing"]:
            _disown(plan, answers, f"Production gave other answers, in {logged.name}.")
    result = word(plan, answers)
    if not (isinstance(plan.model, RetrievalModel | VoteModel) and result.has_proofs):
        return result
    # Here, since scikit-learn takes longer to import than ridge takes to audit.
    from iclaudit.audit.workflow.deployment import deploying_code
    from iclaudit.audit.workflow.second_route import first_mismatch

    try:
        if mismatch := next(filter(None, map(first_mismatch, answers.samples)), None):
            _disown(plan, answers, mismatch)
            return word(plan, answers)
        return dataclasses.replace(result, deploy=deploying_code(plan, table))
    except KeyboardInterrupt:
        return dataclasses.replace(result, unfinished=True)


def _disown(plan: Plan, answers: Answers, evidence: str) -> None:
    answers.is_another_model = True
    plan.model.state.withhold_proofs(f"{evidence} So the audited model is not the deployed one.")


@contextlib.contextmanager
def _warnings_of(model: Model) -> Iterator[list[str]]:
    """A model may warn on each of hundreds of refits. One note for each kind is enough."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        yield notes
    for each in {each.category: each for each in reversed(caught)}.values():
        folder = Path(each.filename).parent
        # A library may blame its warning on its caller, which is then one of our adapters.
        if folder.is_relative_to(_PACKAGE) and folder.name not in _FOLDERS_THAT_CALL_MODELS:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        else:
            text = str(each.message).strip().split("\n")[0]
            notes.append(f"{model.name} warned: {each.category.__name__}: {text}")
