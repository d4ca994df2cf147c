"""Usage: iclaudit audit TABLE --label=COLUMN [FLAGS]

Finds how many rows of TABLE (CSV, TSV, xlsx, Parquet or JSON Lines) someone must change, drop or
add to change a model's answer. A proof gives "at least", and a search gives "at most".

  iclaudit audit rents.csv --label=rent --move=100 --out=report
  iclaudit audit loans.csv --label=default --model=my_models:pipeline --kind=drop --min_rows=3
  iclaudit audit shots.csv --label=intent --queries=tickets.csv --model=hf:NAME

With --min_rows, the exit code is 0 for proved, 1 for broken and 3 for no attack found.
"""

import contextlib
import sys
import tempfile
from pathlib import Path
from typing import Any

from absl import flags

from iclaudit.cli import audit_flags
from iclaudit.support.errors import InputError

ARGUMENTS = ("TABLE",)
FLAG_GROUPS = {heading: tuple(group) for heading, group in audit_flags.GROUPS.items()}
_EXIT_CODES: dict[str | None, int] = {"proved": 0, "broken": 1, "no attack found": 3}


def define_flags(values: flags.FlagValues) -> None:
    audit_flags.define(values, *(name for group in FLAG_GROUPS.values() for name in group))


def define_table_flags(values: flags.FlagValues) -> None:
    """Those that `iclaudit query` shares."""
    audit_flags.define(values, "label", "features", "queries", "decimal", "seed", "json")
    kinds = ["label", "feature", "joint"]
    flags.DEFINE_enum("kind", "label", kinds, "What may be edited.", values, case_sensitive=False)


def _prepare_folder(folder: Path, inputs: list[str | None]) -> None:
    """Finds out before the search, not after it, that the results cannot be written."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    written = {(folder / name).resolve() for name in ("queries.csv", "edits.csv")}
    for path in filter(None, inputs):
        if Path(path).resolve() in written:
            raise InputError(f"--out would overwrite {path}. Choose another folder.")


def main(values: flags.FlagValues, table: str) -> int:
    from iclaudit.audit import output, summary
    from iclaudit.audit.api import audit_table

    if not values.label:
        raise InputError("Say which column to predict, with --label=COLUMN.")
    if values.out:
        _prepare_folder(Path(values.out), [table, values.queries, values.pool])
    names = {name for name in values if values[name].present} - {"json", "out"}
    given: dict[str, Any] = {name: values[name].value for name in names}
    # Whatever a user's model prints must not land among the results.
    with contextlib.redirect_stdout(sys.stderr):
        result = audit_table(table, **given)
    if values.out:
        from iclaudit.report.audit_page import audit_page

        page = Path(values.out, "audit.html")
        for name, rows in output.csv_tables(result).items():
            rows.to_csv(Path(values.out, f"{name}.csv"), index=False)
        page.write_text(audit_page(result, values.min_rows), encoding="utf-8")
        print(f"Wrote {page}, with queries.csv and edits.csv beside it.", file=sys.stderr)
    if values.json:
        sys.stdout.writelines(output.json_pieces(result, values.min_rows))
    else:
        sys.stdout.write(summary.as_text(result, values.min_rows))
    return _EXIT_CODES[result.verdict(values.min_rows)] if values.min_rows else 0
