"""The plan of an audit: which model is attacked, on which rows, to what end, under what threat."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.limits import Limits, longest_text
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.settings import MAX_SHARED_SIZE, MODEL_OPTIONS, AuditSettings
from iclaudit.audit.workflow.goal_spec import GoalSpec, goal_spec_for
from iclaudit.audit.workflow.inputs import AuditInputs, check_missing_values
from iclaudit.audit.workflow.split import TableSplit, split_table
from iclaudit.support import wording
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context
from iclaudit.tables.names import find_column


def find_threat_class(
    threats: Mapping[str, type[Threat]], settings: AuditSettings, has_pool: bool
) -> type[Threat]:
    """Return the subclass of `Threat` that --kind names.

    Args:
        threats: The registered threats, by name.
        settings: The audit's settings.
        has_pool: Whether --pool was given.

    Raises:
        InputError: If there is no such threat, or if it has a pool but adds no rows.
    """
    threat_class = threats.get(settings.kind.lower())
    if threat_class is None:
        raise InputError(f"--kind cannot be {settings.kind!r}. {suggest(settings.kind, threats)}")
    if has_pool and not threat_class.adds:
        raise InputError("--pool holds the rows that may be added, so it needs --kind=add.")
    return threat_class


def _attacker_limits(inputs: AuditInputs, settings: AuditSettings) -> Limits:
    """Return the values that the attacker may write into each column.

    The ranges come from the whole table, whichever of its rows form the context.
    """
    table = inputs.table
    names = [*table.features, table.label]
    locked = [find_column(name, names, "--lock: the audit") for name in settings.lock]
    limits = Limits.observed(table.context, settings.widen, settings.max_change, locked)
    # Whoever can submit a text as a query can also write that text into a row.
    longest = max(limits.max_chars, longest_text((inputs.queries or table).context))
    limits = dataclasses.replace(limits, max_chars=settings.max_chars or longest)
    if len(table.rows) == table.rows_in_file:
        return limits
    origin = f"the {len(table.rows):,} rows that were kept, of {table.rows_in_file:,}"
    if table.context.label.is_numeric:
        low, high = (wording.value(float(end(table.context.y))) for end in (np.min, np.max))
        origin += f" ({table.label}: {low} to {high})"
    return dataclasses.replace(limits, origin=origin)


@dataclasses.dataclass(frozen=True, eq=False)
class AuditPlan:
    """Everything that defines one audit: its tables, model, threat, goal and settings.

    Attributes:
        inputs: The tables.
        model: The audited model, not yet prepared for a context.
        threat_class: The kind of edit that the attacker may make.
        settings: The user's settings.
        goal_spec: What the attacker wants.
        limits: The values that the attacker may write into each column.
        is_prebuilt: Whether the user passed a `Vote` or a `Retrieve` object, which has its own
            options, and not the flags that build one.
        first_queries: If set, only this many queries are audited, to time a dry run.
    """

    inputs: AuditInputs
    model: Model
    threat_class: type[Threat]
    settings: AuditSettings
    goal_spec: GoalSpec
    limits: Limits
    is_prebuilt: bool = False
    first_queries: int | None = None

    @classmethod
    def of(
        cls, inputs: AuditInputs, model: Model, threat_class: type[Threat], settings: AuditSettings
    ) -> "AuditPlan":
        """Return a plan whose goal and limits are derived from the tables and the settings.

        Args:
            inputs: The tables.
            model: The audited model.
            threat_class: The kind of edit that the attacker may make.
            settings: The user's settings.
        """
        goal_spec = goal_spec_for(inputs.table.context, model, settings)
        is_prebuilt = model.traits.takes_sources and not settings.retrieves
        limits = _attacker_limits(inputs, settings)
        return cls(inputs, model, threat_class, settings, goal_spec, limits, is_prebuilt)

    def with_model(self, model: Model) -> "AuditPlan":
        """Return a copy of the plan that audits another `model`."""
        return dataclasses.replace(self, model=model)

    @functools.cached_property
    def split(self) -> TableSplit:
        """The division of the table into the context and the queries.

        If the model's context has a maximum length, room is left for the attacker's added rows.
        """
        capacity = self.model.traits.max_rows
        if capacity and self.threat_class.adds:
            capacity -= min(self.settings.max_rows or capacity // 4, capacity // 2)
        max_context = min(filter(None, (capacity, self.settings.context_rows)), default=None)
        whole = split_table(self.inputs, self.model, self.goal_spec, max_context, self.settings)
        if self.first_queries is None:
            return whole
        first = np.arange(min(self.first_queries, whole.query_count))
        return dataclasses.replace(
            whole, queries=whole.queries.take(first), query_in_context=whole.query_in_context[first]
        )

    @property
    def max_rows(self) -> int | None:
        """The most rows that an edit may have in the search, or None if there is no limit."""
        wanted, capacity = self.settings.max_rows, self.model.traits.max_rows
        if capacity and self.threat_class.adds:
            return min(wanted or capacity, capacity - len(self.split.context))
        return wanted

    @functools.cached_property
    def prepared_model(self) -> Model:
        """The model, prepared for the clean context and for any edit of it."""
        return self.model.on(self.split.context)

    def threat_on(self, context: Context) -> Threat:
        """Return the plan's threat for a given `context`, such as one that lacks a query's row."""
        pool = self.inputs.pool.context if self.inputs.pool else None
        return self.threat_class(context, self.limits, pool)

    @functools.cached_property
    def threat(self) -> Threat:
        """The edits that the attacker may make to the clean context."""
        return self.threat_on(self.split.context)

    def check(self) -> None:
        """Check that the flags, the tables, the model and the threat fit together.

        Raises:
            InputError: If a flag lacks what it needs, if the threat allows no edit, or if the
                audited model would not be the one that the user deploys.
        """
        table, context = self.inputs.table, self.split.context
        queries = self.split.queries
        if self.settings.wrong and queries.y is None:
            row = queries.rows[np.isnan(queries.context.y).argmax()]
            raise InputError(
                f"--wrong needs each query's true {table.label}, but query row {row} has none."
            )
        if self.settings.min_accuracy and np.isnan(queries.context.y).all():
            raise InputError(f"--min_accuracy needs queries with their true {table.label}.")
        size = len(queries.rows) * max(len(context.classes), 1) ** 2
        if self.settings.share and size > MAX_SHARED_SIZE:
            raise InputError(
                "With --share, the number of queries times the squared number of classes may be at "
                f"most {MAX_SHARED_SIZE:,}, but here it is {size:,}. Give fewer queries."
            )
        held_out = 0 if self.inputs.queries else len(queries.rows)
        if self.inputs.old and len(context) + held_out != len(table.rows):
            raise InputError(
                "--since compares two whole tables on the same queries, so it cannot be used with "
                "--holdout=all or with a context that is sampled from the table. Give --queries, "
                "or a number for --holdout."
            )
        if self.settings.source and not self.model.traits.takes_sources:
            raise InputError(
                "--source needs --vote or --retrieve. Without either, nothing limits how far the "
                "rows of one source can move the model."
            )
        check_missing_values(self.inputs, self.model, context)
        self.threat.describe()  # Building the threat fails if --lock leaves nothing to edit.
        if table.left_out and hooks.picks_by_position(self.prepared_model, context):
            raise InputError(
                f"{self.model.name} finds columns by their position, and did not get "
                f"{wording.listing(list(table.left_out))}. List the columns that it is deployed "
                "with, in their order, in --features."
            )

    def notes(self) -> Iterator[str]:
        """Yield notes for the user on how the tables were read and sampled, and on unused flags."""
        inputs, traits, settings = self.inputs, self.model.traits, self.settings
        for table in inputs.current_tables:
            yield from table.notes
        size, total = len(self.split.context), len(inputs.table.rows)
        held_out = 0 if inputs.queries or settings.holdout == "all" else self.split.query_count
        if size < total - held_out:
            yield f"The context is {size} of {total} rows, drawn with seed {settings.seed}."
        if traits.max_rows and self.threat_class.adds:
            yield (
                f"The model holds {traits.max_rows} rows, so at most {self.max_rows} were added."
            )
        if len(inputs.table.features) >= size and not (traits.reads_text or traits.retrieves):
            yield "There are no more rows than features, so the data do not determine a linear fit."
        yield from self._notes_on_unused_limits()
        yield from self._notes_on_unused_flags()
        if inputs.old and np.isnan(self.split.queries.context.y).all():
            yield (
                f"No query has its true {inputs.table.label}, so the gate cannot tell whether a "
                "prediction that changed is now wrong."
            )

    def _notes_on_unused_flags(self) -> Iterator[str]:
        """Yield a note for each given flag that has no effect with this model or these queries."""
        model, settings = self.model, self.settings
        if self.inputs.queries and settings.gives("holdout"):
            yield "--holdout makes no difference, since --queries gives the queries."
        for name in settings.given(MODEL_OPTIONS):
            if self.is_prebuilt:
                yield f"--{name} does not reach the model, which has its own `options`."
            elif name == "penalty" and not model.traits.penalty:
                yield (
                    f"{model.name} has no penalty, so --penalty applies only to the ridge "
                    "regression that its held-out error is compared with."
                )
            elif name == "rounding" and not model.traits.takes_rounding:
                yield (
                    f"--rounding makes no difference, since {model.name} bounds its own rounding "
                    "error."
                )
            elif name == "parallel" and not model.traits.reads_text:
                yield "--parallel makes no difference, since texts are embedded a batch at a time."

    def _notes_on_unused_limits(self) -> Iterator[str]:
        """Yield a note for each flag that limits something that this threat never edits."""
        threat, kind = self.threat, self.settings.kind
        changes_cells = threat.changes_labels or threat.changes_features
        writes_numbers = (changes_cells or threat.places_rows) and np.any(
            threat.limits.editable & [column.is_numeric for column in threat.limits.columns]
        )
        used = {
            "lock": changes_cells,
            "max_change": changes_cells and writes_numbers,
            "widen": writes_numbers,
            "max_chars": threat.writes_text,
        }
        for name, is_used in used.items():
            if getattr(self.settings, name) and not is_used:
                yield f"--{name} makes no difference to this audit, with --kind={kind}."
