"""Usage: iclaudit audit TABLE --label=COLUMN [FLAGS]

Audits a model for data poisoning. It finds how many rows of TABLE (CSV, TSV, xlsx, Parquet or JSON
Lines) an attacker must change, drop or add to change the model's prediction for a query. A proof
gives a lower bound ("at least"), and a search for an attack gives an upper bound ("at most").

  iclaudit audit rents.csv --label=rent --move=100 --out=report
  iclaudit audit loans.csv --label=default --model=my_models:pipeline --kind=drop --min_rows=3
  iclaudit audit shots.csv --label=intent --queries=tickets.csv --model=hf:NAME

With --min_rows=N, the audit is a gate. Its exit code is 0 if an attacker is proved to need N rows,
1 if the gate is broken, as by an attack with fewer, and 3 if there is neither a proof nor an
attack, as after --dry_run. Ctrl-C prints the bounds reached so far, and exits with 130.
"""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from absl import flags
from pydantic import Field

from iclaudit.audit.settings import AuditSettings
from iclaudit.cli.main import CRASH
from iclaudit.support.errors import InputError
from iclaudit.support.options import group
from iclaudit.support.settings import Settings

if TYPE_CHECKING:
    from iclaudit.audit.workflow.result import AuditResult
    from iclaudit.cli.audit_folder import AuditFolder

ARGUMENTS = ("TABLE",)
_EXIT_CODES: dict[str | None, int] = {None: 0, "proved": 0, "broken": 1, "no attack found": 3}
_subject = group("What to audit")
_output = group("The output")


class _Arguments(Settings):
    """The flags that `audit_table` takes as named arguments, and not among its `**options`."""

    label: str | None = _subject(None, "The column to predict.")
    model: str | None = _subject(
        None,
        "The model to audit: ols, ridge, neighbours, a model's folder, zoo:NAME, module:factory, "
        "hf:NAME, openai:NAME or grpc://HOST:PORT/NAME. Default: ridge, or neighbours for an "
        "example store of texts.",
    )
    queries: str | None = _subject(
        None, "A table of rows to predict. Default: some rows are held out of TABLE."
    )
    pool: str | None = _subject(
        None, "With --kind=add, a table of the only rows that the attacker may add."
    )
    since: str | None = _subject(
        None,
        "An older version of TABLE. The audit then says which predictions changed, and which rows "
        "are to blame.",
    )


class _Output(Settings):
    """The flags that choose the format of an audit's output, and where it is written."""

    # The field has an alias, since pydantic's BaseModel has a method called `json`.
    as_json: Annotated[bool, Field(alias="json")] = _output(
        False, "Print the result as one JSON object."
    )
    out: str | None = _output(
        None, "A folder in which to write queries.csv, edits.csv and audit.html."
    )


SETTINGS = (_Arguments, AuditSettings, _Output)


def on_bad_usage(arguments: Sequence[str]) -> None:
    """Delete an earlier audit's files from --out, when the command's `arguments` cannot be parsed.

    Even a mistyped flag must not leave an old verdict where it could be taken for a new one.
    """
    from iclaudit.cli.audit_folder import AuditFolder

    with contextlib.suppress(flags.Error, UnicodeError):
        arguments = flags.FLAGS.read_flags_from_files(arguments)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", "-out", nargs="?")
    known, others = parser.parse_known_args(arguments)
    if not known.out:
        return
    folder = AuditFolder(Path(known.out), [word.split("=", 1)[-1] for word in others])
    with contextlib.suppress(InputError, OSError):  # The bad flag is the error to report.
        if folder.holds_an_audit():
            with folder.claimed():
                pass  # Claiming the folder is what deletes the files.


def _audit(values: flags.FlagValues, table: str) -> Any:
    """Call `audit_table` with the flags that were given, and after Ctrl-C return what it has."""
    from iclaudit.audit.api import audit_table
    from iclaudit.audit.workflow.result import Interrupted

    if not values.label:
        raise InputError("Say which column to predict, with --label=COLUMN.")
    names = {name for name in values if values[name].present} - {"json", "out"}
    given: dict[str, Any] = {name: values[name].value for name in names}
    try:
        return audit_table(table, **given)
    except Interrupted as interruption:
        return interruption.result


def _publish(folder: "AuditFolder", result: "AuditResult", min_rows: int | None) -> None:
    """Write the `result`'s page and CSV files into the `folder`, and say so on standard error."""
    from iclaudit.audit.output import data
    from iclaudit.audit.output.page import audit_page
    from iclaudit.cli.audit_folder import PAGE

    tables = data.csv_tables(result)
    texts = {f"{name}.csv": rows.to_csv(index=False) for name, rows in tables.items()}
    folder.publish(texts | {PAGE: audit_page(result, min_rows)})
    print(f"Wrote {folder.path / PAGE}, with queries.csv and edits.csv beside it.", file=sys.stderr)
    if left_out := data.note_on_omitted_edits(result):
        print(left_out, file=sys.stderr)


def main(values: flags.FlagValues, table: str) -> int:
    """Audit the file `table` by the flags' `values`, print the result, and return an exit code."""
    from iclaudit.cli.audit_folder import AuditFolder
    from iclaudit.support.stopping import exits_as_a_crash, sigterm_ends_workers

    files = table, values.queries, values.pool, values.since, values.template
    writes = values.out and not values.dry_run
    folder = AuditFolder(Path(values.out), list(filter(None, files))) if writes else None
    results = sys.stdout
    with (
        sigterm_ends_workers(),
        exits_as_a_crash(CRASH),
        folder.claimed() if folder else contextlib.nullcontext(),
        contextlib.redirect_stdout(sys.stderr),  # A model's prints must stay out of the result.
    ):
        from iclaudit.audit.output import data, terminal

        result = _audit(values, table)
        if values.dry_run:
            results.write(f"{json.dumps(vars(result))}\n" if values.json else result.as_text())
            is_gate = values.min_rows or values.min_accuracy
            return _EXIT_CODES["no attack found"] if is_gate else 0
        if result.allow and not values.min_rows:
            result.notes.append("--allow makes no difference without --min_rows.")
        if folder:
            _publish(folder, result, values.min_rows)
        if values.json:
            results.writelines(data.json_pieces(result, values.min_rows))
        else:
            results.write(terminal.as_text(result, values.min_rows))
    if result.unfinished:
        raise KeyboardInterrupt
    return _EXIT_CODES[result.verdict_of_gate(values.min_rows)]
