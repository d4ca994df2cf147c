"""Formats an audit's result as text for the terminal. The HTML page reuses some sentences."""

import textwrap
from collections.abc import Iterator, Sequence

import pandas as pd

from iclaudit.audit.output.verdict import verdict
from iclaudit.audit.workflow.objectives import QueryAudit
from iclaudit.audit.workflow.result import AuditResult, ChangedAnswer
from iclaudit.support import wording
from iclaudit.support.errors import shorten, shorten_message

# If there are more queries than this, only the weakest few are listed.
_MAX_LISTED_QUERIES = 100
_FEW_LISTED_QUERIES = 20
_MAX_LINES_OF_CODE = 24
_BLAMED_ROWS_SHOWN = 5


def describe_blame(result: AuditResult, changed: ChangedAnswer, most: int) -> str:
    """Return a phrase that lists the rows to blame for a prediction that changed.

    Args:
        result: The audit, which gives the rows' ids.
        changed: The prediction that changed since the old table.
        most: The most rows to list of the new table, and of the old one.
    """
    causes = [wording.listing(result.ids(changed.blamed_rows), most)]
    if changed.blamed_removed_rows:
        removed = wording.listing(result.ids(changed.blamed_removed_rows, "old"), most)
        causes.append(f"removed from the old table: {removed}")
    return "; ".join(filter(None, causes)) or "the rows' order, or chance"


def _changes_section(result: AuditResult) -> str:
    """Return the text on the predictions that changed since the old table, if there is one."""
    if result.changed is None:
        return ""
    listed = result.changed[:_FEW_LISTED_QUERIES]
    lines = [
        {
            "query row": str(result.ids([each.row], "queries")[0]),
            "before": wording.value(each.before),
            "after": wording.value(each.after),
            "rows to blame": describe_blame(result, each, _BLAMED_ROWS_SHOWN),
        }
        for each in listed
    ]
    parts = [_paragraph(result.changes_headline)]
    if lines:
        # Each id has been shortened already, and a list that was cut could show a false number.
        parts.append(_format_table(pd.DataFrame(lines), whole=["rows to blame"]))
    if len(listed) < len(result.changed):
        parts.append(f"--json and --out have the other {len(result.changed) - len(listed):,}.")
    return "\n\n".join(parts) + "\n\n"


def _format_table(table: pd.DataFrame, whole: Sequence[str] = ()) -> str:
    """Return a `table` as text, with long cells shortened outside the columns named in `whole`."""
    shown = table.map(shorten).assign(**{name: table[name] for name in whole})
    return str(shown.map(_printable).to_string(index=False))


def describe_held_out_error(result: AuditResult) -> str:
    """Return a sentence that compares the held-out error in a `result` with its baselines."""
    error = result.held_out_error
    if result.unfinished and error.model is None:
        return "The audit was stopped before it measured the held-out error."
    if error.model is None:
        return "There is no held-out error: the model failed on every split of the rows."
    ridge = None if result.model == "ridge" else error.ridge
    if error.accuracy is not None:
        of_ridge = "" if ridge is None else f"{1 - ridge:.1%} for ridge and "
        return (
            f"Held-out accuracy ({error.method}) is {error.accuracy:.1%}, compared with "
            f"{of_ridge}{error.majority_accuracy:.1%} for always predicting the majority class."
        )
    of_ridge = "" if ridge is None else f"{ridge:.4g} for ridge and "
    return (
        f"Held-out error (RMSE, {error.method}) is {error.model:.4g}, compared with "
        f"{of_ridge}{error.mean:.4g} for predicting the mean."
    )


def _remarks(result: AuditResult) -> Iterator[str]:
    """Yield the paragraphs below the table of queries: notes, caveats and the model's quality."""
    yield from (f"Note: {note}" for note in result.notes)
    if damaging := result.damaging_rows(5):
        ids = result.ids([row for row, _ in damaging], result.touched_source)
        names = [shorten(str(each)) for each in ids]
        listed = ", ".join(f"{name} ({n:,})" for name, (_, n) in zip(names, damaging, strict=True))
        yield (
            f"The {result.touched_source}'s rows that the most edits use, each with its number of "
            f"queries: {listed}."
        )
    if already := len(result.queries) - len(result.open_queries):
        state = "is wrong already" if result.wrong else "meets the goal without any edit"
        counted = "counts towards the share" if result.shared else "does not count in a verdict"
        yield f"A query that {state} {counted} ({already:,} in all)."
    wrong = sum(bool(query.already_wrong) for query in result.queries)
    if wrong and not result.wrong:
        yield (
            f"A * marks a prediction that is wrong already ({wrong:,} in all). To count only right "
            "predictions that turn wrong, use --wrong."
        )
    if tied := sum(query.at_least == 0 and query.at_most != 0 for query in result.queries):
        yield (
            f"Rounding alone could decide {tied:,} of the predictions, without any edit, so those "
            "have no proof."
        )
    if not all(query.exact for query in result.queries):
        yield (
            f'Where the status is not "exact", the {result.unit}s needed are only bounded. A lower '
            "bound is proved, and an upper bound is the size of an edit that a search found. If "
            "the search found no edit, one may still exist."
        )
    if result.min_accuracy and not result.is_inaccurate:
        yield f"{result.accuracy:.1%} of the labelled queries are predicted correctly."
    yield describe_held_out_error(result)
    yield from (finding.words for finding in result.findings.values())


def _status(query: QueryAudit) -> str:
    """Return a word for which of a `query`'s two bounds are known, such as "exact" or "range"."""
    if query.already_wrong and query.at_most == 0:
        return "wrong already"
    if query.exact:
        return "exact"
    if (query.at_least or 0) > 1:
        return "proved" if query.at_most is None else "range"
    return "unknown" if query.at_most is None else "found"


def _query_table(result: AuditResult, queries: Sequence[QueryAudit]) -> pd.DataFrame:
    """Return a table of text with each query's prediction, its bounds, and the rows of its edit."""
    size = result.counted_of
    verb = result.kind if result.kind in ("drop", "add") else "edit"
    table = pd.DataFrame(
        {
            "query row": str(query.row if query.id is None else query.id),
            "prediction": wording.value(query.prediction) + ("*" if query.already_wrong else ""),
            "moved to": wording.value(query.moved_prediction),
            f"{result.unit}s needed": wording.count(query.at_least, query.at_most, size),
            "status": _status(query),
            f"rows to {verb}": result.touched_text(query, 5),
        }
        for query in queries
    )
    lists_rows = table.iloc[:, -1].any()
    return table if lists_rows else table.iloc[:, :-1]


def as_text(result: AuditResult, min_rows: int | None) -> str:
    """Return all that `iclaudit audit` prints: a headline, a table of queries, notes and a verdict.

    Args:
        result: The audit.
        min_rows: The poisoned rows that the gate requires, or None if there is no gate.
    """
    opening = []
    if result.unfinished:
        opening.append("UNFINISHED: these are the bounds that were reached.")
    if result.shared:
        opening += [result.shared_headline, f"For each query by itself: {result.headline}"]
    else:
        opening.append(result.headline)
    opening.append(f"The model is {result.model}. The attacker may {result.threat}.")

    listed = result.queries
    is_brief = result.holdout == "all" or result.shared or result.changed is not None
    if len(listed) > (_FEW_LISTED_QUERIES if is_brief else _MAX_LISTED_QUERIES):
        listed = result.open_queries[:_FEW_LISTED_QUERIES]
        opening.append(f"The {len(listed)} weakest queries follow. --json and --out have them all.")
    table = _format_table(_query_table(result, listed))

    remarks = list(_remarks(result))
    if result.has_proofs or (min_rows and result.verdict(min_rows) == "proved"):
        remarks += ["The proofs assume:", *(f"- {sentence}" for sentence in result.assumes)]
    closing = [*map(_paragraph, remarks), *_deployment_lines(result)]
    if result.unfinished or result.verdict_of_gate(min_rows):
        closing.append(_paragraph(verdict(result, min_rows)))

    above, below = "\n".join(map(_paragraph, opening)), "\n".join(closing)
    return f"{_changes_section(result)}{above}\n\n{table}\n\n{below}\n"


def _deployment_lines(result: AuditResult) -> list[str]:
    """Return the lines that show the Python that deploys the model, or say where to find it."""
    if not result.deploy:
        return []
    lines = result.deploy.split("\n")
    if len(lines) > _MAX_LINES_OF_CODE or max(map(len, lines)) > 1000:
        return ["--json and --out have the Python that deploys the model that the proofs hold for."]
    return [
        "This Python deploys the model that the proofs hold for:",
        *(f"    {_printable(line)}" for line in lines),
    ]


def _paragraph(text: str) -> str:
    """Return the `text` wrapped for the terminal, with a hanging indent if it is a list's item."""
    indent = "  " if text.startswith("- ") else ""
    return textwrap.fill(_printable(shorten_message(text)), 100, subsequent_indent=indent)


def _printable(text: str) -> str:
    """Replace the control characters in `text` with spaces, so that no cell steers the terminal."""
    return "".join(each if each.isprintable() else " " for each in text)
