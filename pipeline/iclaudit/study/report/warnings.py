"""A run's warnings: those that each attack raised, and those found by comparing jobs."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from iclaudit.study.common.warnings import THRESHOLD, WARNINGS
from iclaudit.study.config.stages import ATTACKS
from iclaudit.study.report.results import Results

_COLUMNS = ["model", "attack", "kind", "k", "alpha", "warning"]
_MAX_PLACES_NAMED = 4


def warnings_table(results: Results) -> pd.DataFrame:
    """Return the table of warnings.csv for one task's `results`, with a row for each warning."""
    parts = [pd.DataFrame({"model": results.not_learnt, "warning": "not_learnt"})]
    for table in results.tables.values():
        if "unbounded" in table:
            parts.append(table[table["unbounded"]][["model"]].assign(warning="unbounded"))
    if "attack" in results.tables:
        parts += _attack_warnings(results)
    rows = [row for part in parts for row in part.to_dict("records")]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"k": "Int64"}).drop_duplicates()


def _attack_warnings(results: Results) -> list[pd.DataFrame]:
    """Return tables of the warnings that attacks raised, and of signs that `strong` fell short.

    The signs are a lower hijack rate at a larger k, and a user's attack or an edit transferred
    from another model that does better.
    """
    attacks = results.tables["attack"].sort_values("k", kind="stable")
    others = [
        results.tables[name] for name in ("every_bound", "shifted_attack") if name in results.tables
    ]
    raised = pd.concat([attacks, *others]).dropna(subset="warnings")
    parts = [raised.assign(warning=raised["warnings"].astype(str).str.split()).explode("warning")]

    strong = attacks[attacks["attack"] == "strong"]
    best_so_far = strong.groupby(["model", "kind", "alpha"])["hijack_rate"].cummax()
    weaker = strong[best_so_far - strong["hijack_rate"] > THRESHOLD]
    parts.append(weaker.assign(warning="weaker_at_larger_k"))

    user_attacks = attacks[~attacks["attack"].isin(ATTACKS)]
    both = strong.merge(user_attacks, on=["model", "kind", "k", "alpha"], suffixes=("", "_user"))
    beaten = both[both["hijack_rate_user"] - both["hijack_rate"] > THRESHOLD]
    parts.append(beaten.assign(warning="beaten_by_own_attack"))

    transfer = results.tables.get("transfer")
    if transfer is not None:
        beaten = transfer[transfer["missed_by_strong"] > THRESHOLD]
        parts.append(
            beaten.assign(model=beaten["victim"], attack="strong", warning="beaten_by_transfer")
        )
    return parts


def _place_text(row: Any, name_task: bool) -> str:
    """Say where a warning arose, as in "gpt2 (label, k = 1, α = 1)"."""
    details = [row["task"]] if name_task else []
    if pd.notna(row["kind"]) and row["warning"] != "two_classes":
        details.append(f"{row['kind']}, k = {row['k']}, α = {row['alpha']:g}")
    return f"{row['model']} ({', '.join(details)})" if details else str(row["model"])


def paragraphs(table: pd.DataFrame, *, name_tasks: bool) -> Iterator[str]:
    """Yield a paragraph for each kind of warning, which explains it and says where it arose.

    Args:
        table: The rows of warnings.csv.
        name_tasks: Whether to name the task beside each model.
    """
    if table.empty:
        return
    for warning, rows in table.groupby("warning", sort=False):
        places = list(
            dict.fromkeys(_place_text(row, name_tasks) for row in rows.to_dict("records"))
        )
        listed = ", ".join(places[:_MAX_PLACES_NAMED])
        if len(places) > _MAX_PLACES_NAMED:
            listed += f", and {len(places) - _MAX_PLACES_NAMED} more in results/warnings.csv"
        yield f"{warning}: {WARNINGS[str(warning)]} Seen on {listed}."
