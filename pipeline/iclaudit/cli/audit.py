"""Usage: iclaudit audit TABLE --label=COLUMN [FLAGS]

Finds how many rows of TABLE (CSV, TSV, xlsx or Parquet) must change to move each prediction.
With --min_rows, the exit code is 0 for proved, 1 for broken and 3 for no attack found.
"""

import contextlib
import sys
import tempfile
from pathlib import Path

from absl import flags

from iclaudit.support.errors import InputError

ARGUMENTS = ("TABLE",)
_EXIT_CODES = {"proved": 0, "broken": 1, "no attack found": 3}


def define_table_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("label", None, "The column to predict.", values)
    flags.DEFINE_list(
        "features", [], "The columns to predict from. Default: every numeric one.", values
    )
    flags.DEFINE_string(
        "queries", None, "A table of rows to predict. Default: rows held out.", values
    )
    flags.DEFINE_enum("decimal", None, [".", ","], "The decimal mark, where it is unclear.", values)
    flags.DEFINE_enum(
        "kind",
        "label",
        ["label", "feature", "joint"],
        "What may be edited.",
        values,
        case_sensitive=False,
    )
    flags.DEFINE_integer(
        "seed", 0, "Decides the rows that are drawn, and the search.", 0, 2**31 - 1, values
    )
    flags.DEFINE_bool("json", False, "Print one JSON object.", values)


def define_flags(values: flags.FlagValues) -> None:
    define_table_flags(values)
    flags.DEFINE_string(
        "model",
        "ridge",
        "ols, ridge, a model's folder, module:factory, or grpc://HOST:PORT/NAME.",
        values,
    )
    flags.DEFINE_float(
        "move",
        None,
        "How far, in the label's units. Default: its standard deviation.",
        flag_values=values,
    )
    flags.DEFINE_float(
        "widen",
        0,
        "Widen each column's range by this share at both ends; inf lifts all limits.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "min_rows",
        None,
        "Act as a gate: each query must need this many rows.",
        1,
        flag_values=values,
    )
    flags.DEFINE_integer(
        "holdout",
        10,
        "Rows to hold out as queries, up to a quarter of the table.",
        flag_values=values,
    )
    flags.DEFINE_integer(
        "context_rows", None, "Draw a context of this many rows.", flag_values=values
    )
    flags.DEFINE_float(
        "penalty", 0.1, "Ridge's penalty, on standardised features.", flag_values=values
    )
    flags.DEFINE_integer(
        "budget",
        None,
        "Refits for each query. Default: 40 for an outside model.",
        flag_values=values,
    )
    flags.DEFINE_bool(
        "drop_missing", False, "Leave out rows with missing values, and say which.", values
    )
    flags.DEFINE_string("out", None, "A folder for queries.csv, edits.csv and audit.html.", values)


def _prepare_folder(folder: Path, inputs: list[str | None]) -> None:
    """Finds out before the search, not after it, that the results cannot be written."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    written = {(folder / name).resolve() for name in ("queries.csv", "edits.csv")}
    for path in filter(None, inputs):
        if Path(path).resolve() in written:
            raise InputError(f"--out would overwrite {path}. Choose another folder.")


def main(values: flags.FlagValues, table: str) -> int:
    from iclaudit.audit import output
    from iclaudit.audit.api import audit_table
    from iclaudit.config.audit import AuditSettings

    if not values.label:
        raise InputError("Say which column to predict, with --label=COLUMN.")
    if values.out:
        _prepare_folder(Path(values.out), [table, values.queries])
    options = {name: values[name].value for name in AuditSettings.model_fields}
    # Whatever a user's model prints must not land among the results.
    with contextlib.redirect_stdout(sys.stderr):
        result = audit_table(
            table, values.label, model=values.model, queries=values.queries, **options
        )
    if values.out:
        from iclaudit.report.audit_page import audit_page

        tables, page = output.csv_tables(result), Path(values.out, "audit.html")
        for name, rows in tables.items():
            rows.to_csv(Path(values.out, f"{name}.csv"), index=False)
        page.write_text(audit_page(result, values.min_rows, tables["queries"]), encoding="utf-8")
        print(f"Wrote {page}, with queries.csv and edits.csv beside it.", file=sys.stderr)
    if values.json:
        sys.stdout.writelines(output.json_pieces(result, values.min_rows))
    else:
        sys.stdout.write(output.as_text(result, values.min_rows))
    return _EXIT_CODES[result.verdict(values.min_rows)] if values.min_rows else 0
