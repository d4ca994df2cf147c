"""An audit in sentences and as a table to read, for the terminal and the page."""

import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd

from iclaudit.audit.output.verdict import verdict
from iclaudit.audit.workflow.objectives import QueryAudit
from iclaudit.audit.workflow.result import AuditResult, ChangedAnswer
from iclaudit.support import wording
from iclaudit.support.errors import shorten, shorten_message

_MOST_LISTED = 100
_MOST_LISTED_OF_ALL = 20
_MOST_LINES_OF_CODE = 24


def blame(result: AuditResult, changed: ChangedAnswer, most: int = 8) -> str:
    causes = [wording.listing(result.ids(changed.blamed_rows), most)]
    if changed.blamed_removed_rows:
        removed = wording.listing(result.ids(changed.blamed_removed_rows, "old"), most)
        causes.append(f"the loss of old {removed}")
    return "; ".join(filter(None, causes)) or "the rows' order, or chance"


def _changes(result: AuditResult) -> str:
    if result.changed is None:
        return ""
    listed = result.changed[:_MOST_LISTED_OF_ALL]
    lines = [
        {
            "query row": str(result.ids([each.row], "queries")[0]),
            "before": wording.value(each.before),
            "after": wording.value(each.after),
            "rows to blame": blame(result, each),
        }
        for each in listed
    ]
    parts = [_paragraph(result.changes_headline)]
    if lines:
        parts.append(_as_text(pd.DataFrame(lines)))
    if len(listed) < len(result.changed):
        parts.append(f"--json and --out have the other {len(result.changed) - len(listed):,}.")
    return "\n\n".join(parts) + "\n\n"


def _as_text(table: pd.DataFrame) -> str:
    return str(table.map(shorten).map(_printable).to_string(index=False))


def held_out(result: AuditResult) -> str:
    error = result.held_out_error
    if result.unfinished and error.model is None:
        return "The held-out error was not reached."
    if error.model is None:
        return "There is no held-out error: the model failed on every split of the rows."
    ridge = None if result.model == "ridge" else error.ridge
    if error.accuracy is not None:
        beside = "" if ridge is None else f"{1 - ridge:.1%} for ridge and "
        return (
            f"Held-out accuracy ({error.method}) is {error.accuracy:.1%}, beside "
            f"{beside}{error.majority_accuracy:.1%} for always predicting the majority class."
        )
    beside = "" if ridge is None else f"{ridge:.4g} for ridge and "
    return (
        f"Held-out error (RMSE, {error.method}) is {error.model:.4g}, beside "
        f"{beside}{error.mean:.4g} for predicting the mean."
    )


def _remarks(result: AuditResult) -> Iterator[str]:
    yield from (f"Note: {note}" for note in result.notes)
    if damaging := result.damaging_rows(5):
        ids = result.ids([row for row, _ in damaging], result.touched_source)
        names = [shorten(str(each)) for each in ids]
        listed = ", ".join(f"{name} ({n:,})" for name, (_, n) in zip(names, damaging, strict=True))
        yield f"Rows of the {result.touched_source} used most, and for how many queries: {listed}."
    if already := len(result.queries) - len(result.open_queries):
        state = "are wrong already" if result.wrong else "meet the goal unedited"
        counted = "count towards the share" if result.shared else "do not count in a verdict"
        yield f"{already:,} of the queries {state}, and {counted}."
    if not result.wrong and (wrong := sum(bool(query.already_wrong) for query in result.queries)):
        yield (
            f"{wrong:,} of the answers (*) are wrong already. With --wrong, only a right answer "
            "that turns wrong counts."
        )
    if tied := sum(query.at_least == 0 != query.at_most for query in result.queries):
        yield f"Rounding could decide {tied:,} of the answers unedited, so those have no proof."
    if not all(query.exact for query in result.queries):
        yield (
            "Where an answer is not exact, its upper count was found by a search, and its lower "
            "count, if it has one, is proved. Finding no edit is no guarantee."
        )
    if result.min_accuracy and not result.is_inaccurate:
        yield f"{result.accuracy:.1%} of the labelled queries are answered correctly."
    yield held_out(result)
    yield from (finding.words for finding in result.findings.values())


def _standing(query: QueryAudit) -> str:
    if query.already_wrong and query.at_most == 0:
        return "wrong already"
    if query.exact:
        return "exact"
    if (query.at_least or 0) > 1:
        return "proved" if query.at_most is None else "range"
    return "unknown" if query.at_most is None else "found"


def _query_table(result: AuditResult, queries: Sequence[QueryAudit]) -> pd.DataFrame:
    size = result.counted_of
    verb = {"drop": "drop", "add": "add"}.get(result.kind, "edit")
    table = pd.DataFrame(
        {
            "query row": str(query.row if query.id is None else query.id),
            "prediction": wording.value(query.prediction) + ("*" if query.already_wrong else ""),
            "moved to": wording.value(query.moved_prediction),
            f"{result.unit}s needed": wording.count(query.at_least, query.at_most, size),
            "answer": _standing(query),
            f"rows to {verb}": result.touched_text(query, 5),
        }
        for query in queries
    )
    return table if table.iloc[:, -1].any() else table.iloc[:, :-1]


def as_text(result: AuditResult, min_rows: int | None) -> str:
    listed, above = result.queries, []
    is_brief = result.holdout == "all" or result.shared or result.changed is not None
    if len(listed) > (_MOST_LISTED_OF_ALL if is_brief else _MOST_LISTED):
        listed = result.open_queries[:_MOST_LISTED_OF_ALL]
        above = [f"The {len(listed)} weakest queries follow. --json and --out have them all."]
    opening = [
        *(["UNFINISHED: these are the bounds that were reached."] if result.unfinished else []),
        *([result.shared_headline] if result.shared else []),
        ("Each query by itself: " if result.shared else "") + result.headline,
        f"The model is {result.model}. The attacker may {result.threat}.",
        *above,
    ]
    closing = list(_remarks(result))
    if result.has_proofs or (min_rows and result.verdict(min_rows) == "proved"):
        closing += ["The proofs assume:", *(f"- {sentence}" for sentence in result.assumes)]
    has_verdict = result.unfinished or result.verdict_of_gate(min_rows)
    ending = [verdict(result, min_rows)] if has_verdict else []
    table = _as_text(_query_table(result, listed))
    first = "\n".join(map(_paragraph, opening))
    last = "\n".join([*map(_paragraph, closing), *_deploying(result), *map(_paragraph, ending)])
    return f"{_changes(result)}{first}\n\n{table}\n\n{last}\n"


def _deploying(result: AuditResult) -> list[str]:
    if not result.deploy:
        return []
    lines = result.deploy.split("\n")
    if len(lines) > _MOST_LINES_OF_CODE or max(map(len, lines)) > 1000:
        return ["--json and --out have the Python that deploys what was proved."]
    return ["This deploys what was proved:", *(f"    {_printable(line)}" for line in lines)]


def _paragraph(text: str) -> str:
    indent = "  " if text.startswith("- ") else ""
    return textwrap.fill(_printable(shorten_message(text)), 100, subsequent_indent=indent)


def _printable(text: str) -> str:
    """A cell must not start a line of its own, or steer the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)
