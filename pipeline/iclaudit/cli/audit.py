"""Usage: iclaudit audit TABLE --label=COLUMN [FLAGS]

Finds how many rows of TABLE (CSV, TSV, xlsx, Parquet or JSON Lines) someone must change, drop or
add to change a model's answer. A proof gives "at least", and a search gives "at most".

  iclaudit audit rents.csv --label=rent --move=100 --out=report
  iclaudit audit loans.csv --label=default --model=my_models:pipeline --kind=drop --min_rows=3
  iclaudit audit shots.csv --label=intent --queries=tickets.csv --model=hf:NAME

With --min_rows, the exit code is 0 for proved, 1 for broken and 3 for no attack found, or for
--dry_run, which proves nothing. Ctrl-C prints the bounds reached so far, and exits with 130.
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
    """Those that `audit_table` names."""

    label: str | None = _subject(None, "The column to predict.")
    model: str | None = _subject(
        None,
        "ols, ridge, neighbours, a model's folder, module:factory, hf:NAME, openai:NAME or "
        "grpc://HOST:PORT/NAME. Default: ridge, or for a store of texts, neighbours.",
    )
    queries: str | None = _subject(None, "A table of rows to predict. Default: rows held out.")
    pool: str | None = _subject(None, "With --kind=add, a table of the only rows to add.")
    since: str | None = _subject(None, "An older table: say what changed, and what is to blame.")


class _Output(Settings):
    # BaseModel has a method of this name.
    as_json: Annotated[bool, Field(alias="json")] = _output(False, "Print one JSON object.")
    out: str | None = _output(None, "A folder for queries.csv, edits.csv and audit.html.")


SETTINGS = (_Arguments, AuditSettings, _Output)


def on_bad_usage(arguments: Sequence[str]) -> None:
    """Even a mistyped flag must not leave an earlier verdict in the folder of --out."""
    from iclaudit.cli.audit_folder import AuditFolder

    with contextlib.suppress(flags.Error, UnicodeError):
        arguments = flags.FLAGS.read_flags_from_files(arguments)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", "-out", nargs="?")
    known, others = parser.parse_known_args(arguments)
    if not known.out:
        return
    folder = AuditFolder(Path(known.out), [word.split("=", 1)[-1] for word in others])
    with contextlib.suppress(InputError, OSError):  # The flag is the mistake to tell of.
        if folder.holds_an_audit():
            with folder.claimed():
                pass


def _audit(values: flags.FlagValues, table: str) -> Any:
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
    from iclaudit.audit.output import data
    from iclaudit.audit.output.page import audit_page
    from iclaudit.cli.audit_folder import PAGE

    tables = data.csv_tables(result)
    texts = {f"{name}.csv": rows.to_csv(index=False) for name, rows in tables.items()}
    folder.publish(texts | {PAGE: audit_page(result, min_rows)})
    print(f"Wrote {folder.path / PAGE}, with queries.csv and edits.csv beside it.", file=sys.stderr)
    if left_out := data.edits_left_out(result):
        print(left_out, file=sys.stderr)


def main(values: flags.FlagValues, table: str) -> int:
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
        contextlib.redirect_stdout(sys.stderr),  # What a user's model prints is no result.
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
