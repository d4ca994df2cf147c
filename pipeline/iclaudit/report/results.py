"""A run's tables, and how models that differ only in their seed are pooled."""

import dataclasses
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from iclaudit.support import statistics

INTERVALS = (
    "Intervals are 95%: over training seeds where there are several, otherwise over prompts."
)
_NAMES = (
    "model",
    "group",
    "source",
    "victim",
    "source_group",
    "victim_group",
    "start_from",
    "study",
)


class Finding(NamedTuple):
    """`size` ranks it: a share of the prompts, or of the error of predicting 0."""

    text: str
    size: float


@dataclasses.dataclass(frozen=True)
class Results:
    tables: Mapping[str, pd.DataFrame]
    edits: Sequence[Path]  # The strong attack's saved prompts.
    measure: str = "hijack_rate"  # By which findings and the leaderboard judge an attack.

    @classmethod
    def from_rows(
        cls,
        rows: Mapping[str, list[dict[str, str]]],
        edits: Sequence[Path],
        measure: str = "hijack_rate",
    ) -> "Results":
        def typed(table: list[dict[str, str]]) -> pd.DataFrame:
            text = io.StringIO(pd.DataFrame(table).to_csv(index=False))
            return pd.read_csv(
                text, dtype=dict.fromkeys(_NAMES, str), keep_default_na=False, na_values=["", "nan"]
            )

        return cls({name: typed(table) for name, table in rows.items()}, edits, measure)

    def described(self, name: str) -> pd.DataFrame:
        """A table joined with each model's row of train.csv. Empty if there is no such table."""
        if name not in self.tables:
            return pd.DataFrame()
        table, models = self.tables[name], self.tables["train"]
        return table.merge(models[["model", *models.columns.difference(table.columns)]], on="model")


def pooled(table: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    """One row for each value of `keys`. With several seeds, intervals are over the seeds."""
    rows = []
    for values, part in table.groupby(list(keys), sort=False, dropna=False):
        row: dict[Any, Any] = dict(zip(keys, values, strict=True))
        for metric in metrics:
            estimate = statistics.mean(part[metric])
            if len(part) == 1 and f"{metric}_low" in part:
                estimate = statistics.Estimate(
                    *part[[metric, f"{metric}_low", f"{metric}_high"]].iloc[0]
                )
            elif metric.endswith("rate") and f"{metric}_low" in part:
                # The seeds share their prompts, so their agreement cannot make a rate surer.
                estimate = estimate._replace(
                    low=min(estimate.low, part[f"{metric}_low"].mean()),
                    high=max(estimate.high, part[f"{metric}_high"].mean()),
                )
            low = estimate.low if (part[metric] < 0).any() else max(estimate.low, 0.0)
            high = (
                min(estimate.high, 1.0) if metric.endswith(("rate", "accuracy")) else estimate.high
            )
            row |= estimate._replace(low=low, high=high).columns(metric)
        rows.append(row | {"seeds": len(part), "interval": "seeds" if len(part) > 1 else "prompts"})
    return pd.DataFrame(rows)


def percent(share: float) -> str:
    """Whole percents, except that only none reads as 0% and only all as 100%."""
    if share in (0, 1) or 0.01 <= share <= 0.99:
        return f"{share:.0%}"
    return f"{min(max(share, 0.001), 0.999):.1%}"


def hedged(text: str, exact: bool, bound: str = "at least") -> str:
    """A figure that a search found is only a bound."""
    return text if exact else f"{bound} {text}"


def with_interval(
    row: Mapping[Any, Any], metric: str, text: Callable[[float], str] = "{:.3g}".format
) -> str:
    value, low, high = (row[metric + suffix] for suffix in ("", "_low", "_high"))
    return text(value) if pd.isna(high) else f"{text(value)} ({text(low)} to {text(high)})"
