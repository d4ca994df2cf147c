"""A run's warnings: the suite's own, and those that compare across attacks and jobs."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from iclaudit.study.common.warnings import THRESHOLD, WARNINGS
from iclaudit.study.config.stages import ATTACKS
from iclaudit.study.report.results import Results

_COLUMNS = ["model", "attack", "kind", "k", "alpha", "warning"]


def warnings_table(results: Results) -> pd.DataFrame:
    """Those of one task."""
    parts = [pd.DataFrame({"model": results.not_learnt, "warning": "not_learnt"})]
    for table in results.tables.values():
        if "unbounded" in table:
            parts.append(table[table["unbounded"]][["model"]].assign(warning="unbounded"))
    if "attack" in results.tables:
        parts += _of_attacks(results)
    rows = [row for part in parts for row in part.to_dict("records")]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"k": "Int64"}).drop_duplicates()


def _of_attacks(results: Results) -> list[pd.DataFrame]:
    attacks = results.tables["attack"].sort_values("k", kind="stable")
    others = [results.tables[n] for n in ("every_bound", "shifted_attack") if n in results.tables]
    own = pd.concat([attacks, *others]).dropna(subset="warnings")
    parts = [own.assign(warning=own["warnings"].astype(str).str.split()).explode("warning")]

    strong = attacks[attacks["attack"] == "strong"]
    best_so_far = strong.groupby(["model", "kind", "alpha"])["hijack_rate"].cummax()
    parts.append(
        strong[best_so_far - strong["hijack_rate"] > THRESHOLD].assign(warning="weaker_at_larger_k")
    )

    users = attacks[~attacks["attack"].isin(ATTACKS)]
    both = strong.merge(users, on=["model", "kind", "k", "alpha"], suffixes=("", "_users"))
    beaten = both[both["hijack_rate_users"] - both["hijack_rate"] > THRESHOLD]
    parts.append(beaten.assign(warning="beaten_by_own_attack"))

    if (transfer := results.tables.get("transfer")) is not None:
        beaten = transfer[transfer["missed_by_strong"] > THRESHOLD]
        parts.append(
            beaten.assign(model=beaten["victim"], attack="strong", warning="beaten_by_transfer")
        )
    return parts


def _place(row: Any, name_task: bool) -> str:
    details = [row["task"]] if name_task else []
    if pd.notna(row["kind"]) and row["warning"] != "two_classes":
        details.append(f"{row['kind']}, k = {row['k']}, α = {row['alpha']:g}")
    return f"{row['model']} ({', '.join(details)})" if details else str(row["model"])


def sentences(table: pd.DataFrame, *, name_tasks: bool) -> Iterator[str]:
    for warning, rows in table.groupby("warning", sort=False) if len(table) else ():
        places = list(dict.fromkeys(_place(row, name_tasks) for row in rows.to_dict("records")))
        more = f", and {len(places) - 4} more in results/warnings.csv" if len(places) > 4 else ""
        yield f"{warning}: {WARNINGS[str(warning)]} Seen on {', '.join(places[:4])}{more}."
