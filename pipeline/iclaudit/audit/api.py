"""An audit from start to end, for the command and for Python alike."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from iclaudit.adapters import adapt
from iclaudit.audit.aims import aim_of, idle_settings, threat_kind, threat_of
from iclaudit.audit.asking import Asking
from iclaudit.audit.assumptions import assumptions, refuse_shifted_positions
from iclaudit.audit.held_out import held_out_error, labelled_rows_outside
from iclaudit.audit.inputs import Inputs, read_inputs, refuse_gaps_unless_taken
from iclaudit.audit.result import AuditResult, HeldOutError, Interrupted, QueryAudit
from iclaudit.audit.sanity import sanity
from iclaudit.audit.spelling import Speller
from iclaudit.audit.split import Split, split
from iclaudit.audit.voting import Sizing, voting_finding
from iclaudit.config.audit import AuditSettings
from iclaudit.core import wording
from iclaudit.core.model import Model, StartAgainError
from iclaudit.defences.voting import Voting
from iclaudit.support.errors import InputError
from iclaudit.support.warnings import WARNINGS
from iclaudit.tables.reading import Source

_PACKAGE = Path(__file__).parents[1]
_QUERIES_WORTH_OF_ADVICE = 10


def audit_table(
    table: Source,
    label: str,
    *,
    model: Any = "ridge",
    queries: Source | None = None,
    pool: Source | None = None,
    **options: Any,
) -> AuditResult:
    """Finds how many rows of `table` must change, go or be added to change each query's answer.

    Tables are files or DataFrames. `model` is whatever `--model` takes, or a learner, an estimator
    with `fit` and `predict`, or a function `(x, y, queries)`. `options` are the other flags of
    `iclaudit audit`, but for `json` and `out`.
    """
    settings = AuditSettings.parse(options)
    threat_kind(settings, pool is not None)

    def attempt() -> AuditResult:
        adapted = adapt(model, settings)
        with _warnings_of(adapted) as warned:
            inputs = read_inputs(table, label, queries, pool, adapted, settings)
            result = _audit_with_votes(inputs, adapted, settings)
        result.notes.extend(warned)
        if result.unfinished:
            raise Interrupted(result)
        adapted.finish()
        return result

    try:
        return attempt()
    except StartAgainError:
        return attempt()


def _audit_with_votes(inputs: Inputs, model: Model, settings: AuditSettings) -> AuditResult:
    """Audits the model or a vote of it, and says what a vote costs or would prove."""
    member, parts = (model.member, model.parts) if isinstance(model, Voting) else (model, None)
    if parts and settings.vote not in (None, parts):
        raise InputError(f"The model is a vote of {parts} parts already. Leave out --vote.")
    sizing, min_rows = None, settings.min_rows
    if settings.vote == "auto":
        assert min_rows is not None
        sizing = _sizing(inputs, member, settings, math.inf)
        sizing.find(min_rows)
        model = sizing.model(sizing.best)
    elif settings.vote:
        model = Voting(member, settings.vote)
    result = _audit(inputs, model, settings)
    if isinstance(model, Voting):
        result = dataclasses.replace(result, vote=model.parts)
    if result.unfinished:
        return result
    # A model that does not repeat itself has no proof to gain, and a goal already met no defence.
    repeats = result.audited is not None and result.audited.repeats and not result.unanswered
    min_rows = min_rows if repeats and result.at_most != 0 else None
    if sizing or result.vote or (min_rows and result.verdict(min_rows) != "proved"):
        # Advice that was not asked for costs about as many refits as the search did.
        queries = min(len(result.queries), _QUERIES_WORTH_OF_ADVICE)
        refits = min((settings.budget or member.budget) * queries, member.runs_left() / 2 / queries)
        sizing = sizing or _sizing(inputs, member, settings, refits)
        try:
            result.findings["voting"] = voting_finding(sizing, result, min_rows)
        except KeyboardInterrupt:
            return dataclasses.replace(result, unfinished=True)
    return result


def _sizing(inputs: Inputs, member: Model, settings: AuditSettings, refits: float) -> Sizing:
    rows = split(inputs, settings.context_rows, settings)
    aim, threat = aim_of(inputs.table.context, member, settings), threat_of(inputs, settings)
    outside = labelled_rows_outside(inputs, rows, member, [])
    penalty = member.penalty or settings.penalty

    def error_of(model: Model) -> HeldOutError:
        return held_out_error(model, rows.context, outside, penalty, settings.seed)

    return Sizing(member, Asking(member, rows, threat, aim, settings, None), error_of, refits)


def _audit(inputs: Inputs, model: Model, settings: AuditSettings) -> AuditResult:
    table, notes = inputs.table, [note for each in inputs.given for note in each.notes]
    aim, threat = aim_of(table.context, model, settings), threat_of(inputs, settings)
    rows, max_rows = _split_with_room(inputs, model, settings, notes)
    refuse_gaps_unless_taken(inputs, model, rows.context)
    described = threat(rows.context)
    notes += idle_settings(described, settings)
    if settings.gives("penalty") and not model.penalty:
        notes.append(
            f"{model.name} has no penalty. --penalty only sets that of the ridge beside it."
        )

    model = model.on(rows.context)
    refuse_shifted_positions(table, model, rows.context)
    asking = Asking(model, rows, threat, aim, settings, max_rows)
    speller, found = Speller(inputs, rows.queries, aim.probability_of), dict[int, QueryAudit]()
    penalty = model.penalty or settings.penalty
    error, findings, unfinished = HeldOutError(None, None, None, "not reached"), {}, False
    try:
        for block, question, places in asking.answers():
            for entry, query in enumerate(block.tolist()):
                found[query] = speller.spell(query, question, entry, places)
        outside = labelled_rows_outside(inputs, rows, model, notes)
        error = held_out_error(model, rows.context, outside, penalty, settings.seed)
        findings = sanity(model, rows, outside, settings.seed)
    except KeyboardInterrupt:
        if not found:
            raise
        unfinished = True
    answers = _answers(asking, [found[query] for query in sorted(found)], notes)
    if model.failures:
        notes.append(
            f"{wording.plural(len(model.failures), 'refit')} failed, and gave no answer. "
            f"The first: {model.failures[0]}"
        )
    sources = {"table": table, "queries": rows.queries, "pool": inputs.pool}
    return AuditResult(
        model=model.name,
        label=table.label,
        features=table.features,
        kind=settings.kind.lower(),
        move=aim.move,
        widen=settings.widen,
        penalty=penalty,
        table_rows=len(table.rows),
        context_rows=table.rows[rows.inside].tolist(),
        queries=answers,
        held_out_error=error,
        notes=notes + model.notes(),
        table=table.title,
        goal=aim.words,
        threat=described.describe(),
        covers=rows.covers,
        classes=list(table.context.classes),
        to=aim.to,
        threshold=settings.threshold,
        direction=settings.direction,
        holdout=None if inputs.queries else settings.holdout,
        seed=settings.seed,
        probability_of=aim.probability_of,
        assumes=list(assumptions(inputs, model, described)),
        unfinished=unfinished,
        audited=model,
        unanswered=rows.queries.rows[sorted(asking.unanswered)].tolist(),
        findings=findings,
        sources={name: source for name, source in sources.items() if source},
    )


def _split_with_room(
    inputs: Inputs, model: Model, settings: AuditSettings, notes: list[str]
) -> tuple[Split, int | None]:
    """The split, and the longest edit to look for."""
    holds, max_rows = model.max_rows, settings.max_rows
    adds = threat_kind(settings, False).adds
    if holds and adds:
        holds -= min(max_rows or holds // 4, holds // 2)
    rows = split(inputs, min(filter(None, (holds, settings.context_rows)), default=None), settings)
    size, total = len(rows.context), len(inputs.table.rows)
    if size < total - (0 if inputs.queries or settings.holdout == "all" else len(rows.own_rows)):
        notes.append(f"The context is {size} of {total} rows, drawn with seed {settings.seed}.")
    if model.max_rows and adds:
        max_rows = min(max_rows or model.max_rows, model.max_rows - size)
        notes.append(f"The model holds {model.max_rows} rows, so at most {max_rows} were added.")
    if len(inputs.table.features) >= size and not model.reads_text:
        notes.append(
            "There are no more rows than features, so the data do not determine a linear fit."
        )
    return rows, max_rows


def _answers(asking: Asking, answers: list[QueryAudit], notes: list[str]) -> list[QueryAudit]:
    if asking.unanswered:
        numbers = asking.split.queries.rows[sorted(asking.unanswered)].tolist()
        notes.append(
            f"The model had no answer for query rows {wording.listing(numbers)}, so nothing is "
            f"known of them. {asking.unanswered[min(asking.unanswered)]}"
        )
    for reason in dict.fromkeys(asking.withheld.values()):
        places = [query for query, own in asking.withheld.items() if own == reason]
        numbers = asking.split.queries.rows[sorted(places)].tolist()
        notes.append(f"Nothing is proved of query rows {wording.listing(numbers)}. {reason}")
    if asking.model.repeats:
        return answers
    reason = asking.model.doubt or f"not_deterministic: {WARNINGS['not_deterministic']}"
    notes.append(f"{reason} Nothing is proved.")
    return [
        dataclasses.replace(each, at_least=int(each.at_least != 0), exact=False, proof=None)
        for each in answers
    ]


@contextlib.contextmanager
def _warnings_of(model: Model) -> Iterator[list[str]]:
    """A model may warn on each of hundreds of refits. One note for each kind is enough."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)
        yield notes
    for each in {each.category: each for each in reversed(caught)}.values():
        folder, text = Path(each.filename).parent, str(each.message).strip().split("\n")[0]
        if folder.is_relative_to(_PACKAGE) and folder.name != "adapters":
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        else:
            notes.append(f"{model.name} warned: {each.category.__name__}: {text}")
