"""What an audit is about to ask: of which model, on which rows, and under which threat."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import numpy as np

from iclaudit.audit.core import hooks
from iclaudit.audit.core.limits import Limits, longest_text
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.settings import MAX_SHARED_SIZE, MODEL_OPTIONS, AuditSettings
from iclaudit.audit.workflow.goal_spec import Aim, aim_of
from iclaudit.audit.workflow.inputs import Inputs, refuse_gaps_unless_taken
from iclaudit.audit.workflow.split import Split, split
from iclaudit.support import wording
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context
from iclaudit.tables.names import find_column


def threat_kind(
    threats: Mapping[str, type[Threat]], settings: AuditSettings, has_pool: bool
) -> type[Threat]:
    if (kind := threats.get(settings.kind.lower())) is None:
        raise InputError(f"--kind cannot be {settings.kind!r}. {suggest(settings.kind, threats)}")
    if has_pool and not kind.adds:
        raise InputError("--pool holds the rows that may be added, so it needs --kind=add.")
    return kind


def _limits(inputs: Inputs, settings: AuditSettings) -> Limits:
    """They come from the whole table, whichever rows are the context."""
    table = inputs.table
    names = [*table.features, table.label]
    locked = [find_column(name, names, "--lock: the audit") for name in settings.lock]
    limits = Limits.observed(table.context, settings.widen, settings.max_change, locked)
    # Whoever can ask a query can write it.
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
class Plan:
    inputs: Inputs
    model: Model
    kind: type[Threat]
    settings: AuditSettings
    aim: Aim
    limits: Limits
    is_prebuilt: bool = False  # Whether the user gave a Vote or a Retrieve, and not flags for one.
    first_queries: int | None = None  # For a pilot.

    @classmethod
    def of(
        cls, inputs: Inputs, model: Model, kind: type[Threat], settings: AuditSettings
    ) -> "Plan":
        aim = aim_of(inputs.table.context, model, settings)
        is_prebuilt = model.traits.takes_sources and not settings.retrieves
        return cls(inputs, model, kind, settings, aim, _limits(inputs, settings), is_prebuilt)

    def with_model(self, model: Model) -> "Plan":
        return dataclasses.replace(self, model=model)

    @functools.cached_property
    def split(self) -> Split:
        """A model that holds only so many rows keeps room for those that may be added."""
        holds = self.model.traits.max_rows
        if holds and self.kind.adds:
            holds -= min(self.settings.max_rows or holds // 4, holds // 2)
        most = min(filter(None, (holds, self.settings.context_rows)), default=None)
        whole = split(self.inputs, self.model, self.aim, most, self.settings)
        if self.first_queries is None:
            return whole
        first = np.arange(min(self.first_queries, len(whole.own_rows)))
        return dataclasses.replace(
            whole, queries=whole.queries.take(first), own_rows=whole.own_rows[first]
        )

    @property
    def max_rows(self) -> int | None:
        """The longest edit to look for."""
        wanted, holds = self.settings.max_rows, self.model.traits.max_rows
        if holds and self.kind.adds:
            return min(wanted or holds, holds - len(self.split.context))
        return wanted

    @functools.cached_property
    def bound_model(self) -> Model:
        """The model for the clean context."""
        return self.model.on(self.split.context)

    def threat_on(self, context: Context) -> Threat:
        pool = self.inputs.pool.context if self.inputs.pool else None
        return self.kind(context, self.limits, pool)

    @functools.cached_property
    def threat(self) -> Threat:
        return self.threat_on(self.split.context)

    def check(self) -> None:
        """Refuses a model that would not be the deployed one, or a threat that leaves no edit."""
        table, context = self.inputs.table, self.split.context
        queries = self.split.queries
        if self.settings.wrong and queries.y is None:
            row = queries.rows[np.isnan(queries.context.y).argmax()]
            raise InputError(
                f"--wrong needs each query's {table.label}, and query row {row} has none."
            )
        if self.settings.min_accuracy and np.isnan(queries.context.y).all():
            raise InputError(f"--min_accuracy needs queries with their true {table.label}.")
        size = len(queries.rows) * max(len(context.classes), 1) ** 2
        if self.settings.share and size > MAX_SHARED_SIZE:
            raise InputError(
                f"With --share, the queries times the square of the classes may be "
                f"{MAX_SHARED_SIZE:,}, and here they are {size:,}. Ask fewer queries."
            )
        held_out = 0 if self.inputs.queries else len(queries.rows)
        if self.inputs.old and len(context) + held_out != len(table.rows):
            raise InputError(
                "--since compares two whole tables on the same queries, so it takes neither "
                "--holdout=all nor a context that is drawn. Give --queries, or a number of rows."
            )
        if self.settings.source and not self.model.traits.takes_sources:
            raise InputError(
                "Nothing limits what one source does to a lone model, so --source needs --vote or "
                "--retrieve."
            )
        refuse_gaps_unless_taken(self.inputs, self.model, context)
        self.threat.describe()
        if table.left_out and hooks.picks_by_position(self.bound_model, context):
            raise InputError(
                f"{self.model.name} finds columns by their position, and did not get "
                f"{wording.listing(list(table.left_out))}. List the columns that it is deployed "
                "with, in their order, in --features."
            )

    def notes(self) -> Iterator[str]:
        """On the tables, the rows that were drawn, and settings that are of no use."""
        inputs, model, settings = self.inputs, self.model, self.settings
        yield from (note for each in inputs.given for note in each.notes)
        size, total = len(self.split.context), len(inputs.table.rows)
        held_out = 0 if inputs.queries or settings.holdout == "all" else len(self.split.own_rows)
        if size < total - held_out:
            yield f"The context is {size} of {total} rows, drawn with seed {settings.seed}."
        if model.traits.max_rows and self.kind.adds:
            yield f"The model holds {model.traits.max_rows} rows, so at most {self.max_rows} were added."
        if len(inputs.table.features) >= size and not (
            model.traits.reads_text or model.traits.retrieves
        ):
            yield "There are no more rows than features, so the data do not determine a linear fit."
        yield from self._idle_limits()
        yield from self._idle_flags()
        if inputs.old and np.isnan(self.split.queries.context.y).all():
            yield (
                f"No query has its true {inputs.table.label}, so the gate cannot tell whether an "
                "answer that changed is now wrong."
            )

    def _idle_flags(self) -> Iterator[str]:
        """Yields a note for each flag that the model or the queries make useless."""
        model, settings = self.model, self.settings
        if self.inputs.queries and settings.gives("holdout"):
            yield "--holdout makes no difference, since --queries gives the queries."
        for name in settings.given(MODEL_OPTIONS):
            if self.is_prebuilt:
                yield f"--{name} does not reach the model, which has its own `options`."
            elif name == "penalty" and not model.traits.penalty:
                yield f"{model.name} has no penalty. --penalty only sets the compared ridge's."
            elif name == "rounding" and not model.traits.takes_rounding:
                yield f"--rounding makes no difference, since {model.name} accounts for its own."
            elif name == "parallel" and not model.traits.reads_text:
                yield "--parallel makes no difference, since texts are embedded a batch at a time."

    def _idle_limits(self) -> Iterator[str]:
        threat, kind = self.threat, self.settings.kind
        changes = threat.changes_labels or threat.changes_features
        writes_numbers = (changes or threat.places_rows) and np.any(
            threat.limits.editable & [column.is_numeric for column in threat.limits.columns]
        )
        used = {"lock": changes, "max_change": changes and writes_numbers, "widen": writes_numbers}
        used["max_chars"] = threat.writes_text
        for name, is_used in used.items():
            if getattr(self.settings, name) and not is_used:
                yield f"--{name} makes no difference to this audit, with --kind={kind}."
