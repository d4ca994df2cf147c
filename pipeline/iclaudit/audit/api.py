"""`audit_table`, which runs a whole data poisoning audit, for the command and for Python alike."""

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
from iclaudit.audit.families.retrieval.similarity import embedded_columns
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.workflow.build_result import build_result
from iclaudit.audit.workflow.estimate import Estimate, estimate_cost
from iclaudit.audit.workflow.inputs import read_inputs
from iclaudit.audit.workflow.plan import AuditPlan, find_threat_class
from iclaudit.audit.workflow.production import LoggedPredictions
from iclaudit.audit.workflow.provenance import provenance
from iclaudit.audit.workflow.result import AuditResult, Interrupted
from iclaudit.audit.workflow.runner import RawResults, run_plan
from iclaudit.audit.workflow.vote_advice import VoteAdvisor
from iclaudit.support import cluster
from iclaudit.support.options import list_options
from iclaudit.tables.files import Source

P = ParamSpec("P")
_PACKAGE = Path(__file__).parents[1]
_FOLDERS_THAT_CALL_MODELS = ("common", "estimators", "neural", "support")


def _retry_on_stale_cache(audit: Callable[P, Any]) -> Callable[P, Any]:
    """Decorate an `audit` so that it starts again, once, if a cache that it used proves stale."""

    @functools.wraps(audit)
    def retrying(*arguments: P.args, **options: P.kwargs) -> Any:
        with contextlib.suppress(StaleCacheError):
            return audit(*arguments, **options)
        return audit(*arguments, **options)

    return retrying


@_retry_on_stale_cache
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
    """Audit a model for data poisoning: find how many poisoned rows change each prediction.

    For each query, a proof gives a lower bound on the rows of `table` that an attacker must change,
    drop or add, and a search for an attack gives an upper bound. The result is an `AuditResult`, or
    with `dry_run=True` an `Estimate` of the cost. Bad input raises `InputError`, and Ctrl-C raises
    `Interrupted`, which holds the bounds reached so far.

    Example:
        audit_table("rents.csv", "rent", move=100, kind="drop").verdict(min_rows=3)

    Args:
        table: The rows that the model learns from, as a file or a DataFrame.
        label: The column to predict.
        model: Whatever `--model` takes, a learner, an estimator, or a function `(x, y, queries)`.
            The default is "ridge", or "neighbours" for an example store of texts or vectors.
        queries: A table of rows to predict. By default, some rows are held out.
        pool: With `kind="add"`, a table of the only rows that may be added.
        since: An older version of the table. The result then says which predictions changed, and
            which rows are to blame.
        **options: The flags of `iclaudit audit`, which are listed below.
    """
    settings = AuditSettings.parse(options)
    settings.check_tables(has_queries=queries is not None)
    is_default = model is None
    if is_default:
        model = "ridge"
    adapted = adapt(model, settings, AuditState())
    threat_class = find_threat_class(registry.THREATS, settings, pool is not None)
    with cluster.connected(settings.ray_address), _warnings_as_notes(adapted) as warned:
        inputs = read_inputs(table, label, queries, pool, adapted, settings, since)
        if is_default and settings.retrieves and embedded_columns(inputs.table.context.columns):
            model = "neighbours"  # Ridge can use neither texts nor vectors.
            adapted = adapt(model, settings, AuditState())
        tables = {"table": table, "queries": queries, "pool": pool, "since": since}
        origin = provenance(tables, label, model, settings)
        plan = AuditPlan.of(inputs, adapted, threat_class, settings)
        advisor = VoteAdvisor(plan, registry.steps())
        if settings.dry_run:
            return estimate_cost(advisor.plan_to_estimate(), registry.steps())
        result = advisor.with_advice(_run_and_cross_check(advisor.plan_to_audit(), table))
    result.provenance.update(origin)
    result.notes.extend(warned)
    if result.unfinished:
        raise Interrupted(result)
    hooks.finish(adapted)
    return result


list_options(audit_table, AuditSettings)


def _run_and_cross_check(plan: AuditPlan, table: Source) -> AuditResult:
    """Run an audit, and withhold its proofs if the deployed model differs from the audited one.

    Args:
        plan: The audit's plan.
        table: The table as the user gave it, which the printed deployment code reads.
    """
    logged = LoggedPredictions(plan) if plan.settings.deployed else None
    raw = run_plan(plan, registry.steps())
    if logged:
        raw.checks["deployed"] = check = logged.compare_with(raw.clean)
        if check.values["differing"]:
            evidence = f"The column {logged.name} shows that production made other predictions."
            _mark_as_another_model(plan, raw, evidence)
    result = build_result(plan, raw)
    if not (isinstance(plan.model, RetrievalModel | VoteModel) and result.has_proofs):
        return result
    # These imports are deferred, since scikit-learn takes longer to load than ridge to audit.
    from iclaudit.audit.workflow.deployment import deploying_code
    from iclaudit.audit.workflow.second_route import first_mismatch

    try:
        for sample in raw.samples:
            if mismatch := first_mismatch(sample):
                _mark_as_another_model(plan, raw, mismatch)
                return build_result(plan, raw)
        return dataclasses.replace(result, deploy=deploying_code(plan, table))
    except KeyboardInterrupt:
        return dataclasses.replace(result, unfinished=True)


def _mark_as_another_model(plan: AuditPlan, raw: RawResults, evidence: str) -> None:
    """Withhold all proofs, since the `evidence` shows that the deployed model is another one."""
    raw.is_another_model = True
    plan.model.state.withhold_proofs(f"{evidence} So the audited model is not the deployed one.")


@contextlib.contextmanager
def _warnings_as_notes(model: Model) -> Iterator[list[str]]:
    """Catch the warnings that a `model` raises, and turn the first of each category into a note.

    A model may warn on each of hundreds of refits. Our own code's warnings are raised again.

    Yields:
        A list, which gets the notes when the block ends.
    """
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        yield notes
    first_of_category = {each.category: each for each in reversed(caught)}
    for each in first_of_category.values():
        folder = Path(each.filename).parent
        # A library may blame its warning on its caller, which is then one of our adapters.
        if folder.is_relative_to(_PACKAGE) and folder.name not in _FOLDERS_THAT_CALL_MODELS:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        else:
            text = str(each.message).strip().split("\n")[0]
            notes.append(f"{model.name} warned: {each.category.__name__}: {text}")
