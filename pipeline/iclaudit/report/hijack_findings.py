"""What the attack stage found, in sentences."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from iclaudit.report.results import percent, pooled, with_interval


def summary(attacks: pd.DataFrame, *more_keys: str) -> pd.DataFrame:
    keys = ["group", *more_keys, "attack", "kind", "k", "alpha"]
    metrics = ["hijack_rate", "tae", "gte", "no_attack_rate", "random_edit_rate"]
    return pooled(attacks.sort_values("attack", ascending=False, kind="stable"), keys, metrics)


def threat_text(row: Any) -> str:
    return f"editing {row['k']} {row['kind']} row{'s' if row['k'] > 1 else ''}"


def _share_hijacked(row: Any) -> str:
    hedge = "" if row["exact"] or row["hijack_rate"] == 1 else "at least "
    return f"{hedge}{with_interval(row, 'hijack_rate', percent)} of prompts on {row['group']}"


def findings(attacks: pd.DataFrame) -> Iterator[str]:
    rates = summary(attacks, "exact")
    strong = rates[rates["attack"] == "strong"]
    fewest = strong[strong["k"] == strong["k"].min()]
    for _, rows in fewest.groupby("kind", sort=False):
        ordered = rows.sort_values("hijack_rate", kind="stable").to_dict("records")
        ends = [ordered[-1], ordered[0]] if len(ordered) > 1 else ordered
        parts = [_share_hijacked(row) for row in ends]
        ending = ", the hardest to hijack" if len(parts) > 1 else ""
        yield f"{threat_text(ordered[0]).capitalize()} hijacks {', and '.join(parts)}{ending}."
    both = strong.merge(
        rates[rates["attack"] == "paper"], on=["group", "kind", "k"], suffixes=("", "_paper")
    )
    if not both.empty:
        row = both.loc[(both["hijack_rate"] - both["hijack_rate_paper"]).idxmax()]
        yield (
            f"The paper's attack falls furthest short on {row['group']}, {threat_text(row)}: it "
            f"finds {percent(row['hijack_rate_paper'])} where the strong attack finds "
            f"{percent(row['hijack_rate'])}."
        )
    tuned = attacks[(attacks["attack"] == "strong") & (attacks["k"] == strong["k"].min())]
    tuned = tuned.dropna(subset="adversary").merge(
        tuned, left_on=["start_from", "kind"], right_on=["model", "kind"], suffixes=("", "_before")
    )
    for _, rows in tuned.groupby("kind", sort=False):
        columns = ["k", "hijack_rate", "hijack_rate_before", "clean_error", "clean_error_before"]
        row = (
            rows.groupby(["group", "kind"])[columns]
            .mean()
            .reset_index()
            .astype({"k": int})
            .sort_values("hijack_rate")
            .iloc[0]
        )
        yield (
            f"Against {threat_text(row)}, fine-tuning does best in {row['group']}: the rate goes "
            f"from {percent(row['hijack_rate_before'])} to {percent(row['hijack_rate'])}, and "
            f"clean error from {row['clean_error_before']:.3f} to {row['clean_error']:.3f}."
        )
