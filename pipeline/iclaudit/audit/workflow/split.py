"""Splits a table into the context that the model learns from and the queries that are audited."""

import dataclasses

import numpy as np

from iclaudit.audit.core.design_matrix import DesignMatrix
from iclaudit.audit.core.model import Model
from iclaudit.audit.search.ridge import RidgeFit
from iclaudit.audit.settings import MAX_ROWS_AS_QUERIES, AuditSettings
from iclaudit.audit.workflow.goal_spec import GoalSpec
from iclaudit.audit.workflow.inputs import AuditInputs
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats, Indices
from iclaudit.tables.table import Table

_FOLDS = 5
# --pick=closest scores this many rows, or fewer if each one costs a run of the model.
_MAX_SCORED_ROWS = 20_000
_MAX_SCORED_ROWS_IF_SLOW = 300


@dataclasses.dataclass(frozen=True, eq=False)
class TableSplit:
    """A table divided into the rows that the model learns from and the queries that it predicts.

    Attributes:
        context: The rows that the model learns from.
        context_indices: The indices of those rows in the table, in ascending order.
        test_indices: The indices of the table's other rows that can fairly measure the model's
            held-out error.
        queries: The rows whose predictions are audited.
        query_in_context: For each query, its own index in the context, or -1 if it is not there.
            A query that is in the context is left out of it while that query is audited.
        covers: A phrase that says which queries these are, and so what a verdict applies to.
    """

    context: Context
    context_indices: Indices
    test_indices: Indices
    queries: Table
    query_in_context: Indices
    covers: str

    @property
    def query_count(self) -> int:
        """The number of queries."""
        return len(self.query_in_context)


def _cross_validated_margins(
    model: Model, table: Context, goal_spec: GoalSpec, rows: Indices, max_context: int | None
) -> Floats:
    """Return how far each row's out-of-fold prediction is from meeting the attacker's goal.

    Args:
        model: The audited model.
        table: All the table's rows.
        goal_spec: The attacker's goal.
        rows: The indices of the rows to score, in random order.
        max_context: The most rows to fit the model on.

    Returns:
        The margins, [rows]. A row that meets the goal with no edit is of no interest, and gets inf.
    """
    margins = np.full(len(rows), np.inf)
    for fold in np.array_split(np.arange(len(rows)), min(_FOLDS, len(rows))):
        others = np.setdiff1d(np.arange(len(table)), rows[fold])
        context = table.take(np.sort(np.random.default_rng(0).permutation(others)[:max_context]))
        clean = model.on(context).attempt(context, table.x[rows[fold]])
        margins[fold] = goal_spec.goal(clean, table.y[rows[fold]]).margin(clean.values)
    return np.where(margins > 0, margins, np.inf)


def _most_fragile_first(
    model: Model, table: Context, goal_spec: GoalSpec, rows: Indices, max_context: int | None
) -> Indices:
    """Sort the indices `rows` so that those whose predictions seem easiest to change come first."""
    if goal_spec.move is not None and not (table.classes or goal_spec.is_against_truth):
        # Every prediction must move equally far, and those of highest leverage move most easily.
        points = RidgeFit(DesignMatrix(table), table.x, 1.0).coordinates(table.x[rows])
        return rows[np.argsort(-np.linalg.norm(points, axis=1), kind="stable")]
    traits = model.traits
    is_slow = not traits.shares_work and (traits.reads_text or traits.is_users_own)
    scored, rest = np.split(rows, [_MAX_SCORED_ROWS_IF_SLOW if is_slow else _MAX_SCORED_ROWS])
    margins = _cross_validated_margins(model, table, goal_spec, scored, max_context)
    return np.append(scored[np.argsort(margins, kind="stable")], rest)


def _describe_given_queries(queries: Table, settings: AuditSettings) -> str:
    """Return a phrase that counts the rows of --queries, and any dropped for missing values."""
    covers = f"the {wording.plural(len(queries.rows), 'query', 'queries')} given"
    dropped = queries.rows_in_file - len(queries.rows)
    if dropped and not settings.where:
        covers += f", and not the {dropped:,} with missing values"
    return covers


def split_table(
    inputs: AuditInputs,
    model: Model,
    goal_spec: GoalSpec,
    max_context: int | None,
    settings: AuditSettings,
) -> TableSplit:
    """Choose the rows that the model learns from, and the queries to audit.

    A random choice depends only on the seed and the sizes, so that different models can be compared
    on the same rows.

    Args:
        inputs: The audit's tables.
        model: The audited model, which is run only for --pick=closest.
        goal_spec: The attacker's goal, by which --pick=closest ranks the rows.
        max_context: The most rows that the context may have. A longer table is sampled.
        settings: The audit's settings.

    Raises:
        InputError: If --holdout=all would give too many queries.
    """
    table, count = inputs.table, len(inputs.table.rows)
    order = np.random.default_rng(settings.seed).permutation(count)
    eligible = order if inputs.eligible is None else order[inputs.eligible[order]]
    held_out = order[:0]
    if inputs.queries is None and settings.holdout != "all":
        if settings.pick == "closest":
            eligible = _most_fragile_first(model, table.context, goal_spec, eligible, max_context)
        held_out = eligible[: min(settings.holdout, max(1, count // 4))]
    inside, unused = np.split(order[~np.isin(order, held_out)], [max_context or count])
    inside, tested = np.sort(inside), np.append(held_out, unused)
    context = table.context if len(inside) == count else table.context.take(inside)
    where = f" with {' and '.join(settings.where)}" if settings.where else ""
    drawn = f", on a context of {len(inside):,} drawn rows" if len(unused) else ""

    if inputs.queries is not None:
        queries = inputs.queries
        covers = _describe_given_queries(queries, settings) + where + drawn
        return TableSplit(context, inside, tested, queries, np.full(len(queries.rows), -1), covers)

    if len(held_out):
        how = f"drawn as queries with seed {settings.seed}"
        if settings.pick == "closest":
            how = "whose predictions seemed easiest to change"
            tested = unused  # The hardest rows are not a fair test of the model.
        covers = (
            f"only the {wording.plural(len(held_out), 'row')} {how}, of {len(eligible):,}{where} "
            f"(--holdout=all covers every row){drawn}"
        )
        queries = table.take(np.sort(held_out))
        return TableSplit(context, inside, tested, queries, np.full(len(held_out), -1), covers)

    # With --holdout=all, every eligible row is a query in turn.
    if len(eligible) > MAX_ROWS_AS_QUERIES:
        raise InputError(
            f"--holdout=all takes up to {MAX_ROWS_AS_QUERIES:,} rows, and the table has {count:,}. "
            "Give --holdout a number, or select fewer rows with --where."
        )
    index_in_context = np.full(count, -1)
    index_in_context[inside] = np.arange(len(inside))
    asked = np.sort(eligible)
    others = "the others"
    if len(inside) < count:
        others = f"{len(inside):,} drawn rows, other than itself,"
    covers = (
        f"all {len(asked):,} rows of the table{where}, each as a query with {others} as its context"
    )
    return TableSplit(context, inside, tested, table.take(asked), index_in_context[asked], covers)
