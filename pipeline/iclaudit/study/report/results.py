"""A run's tables, and how models that differ only in their seed are pooled."""

import dataclasses
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.config.base import NOT_LEARNT
from iclaudit.study.config.card import Card
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report.measures import at_largest, filled, is_share

INTERVALS = (
    "Intervals are 95%: over training seeds where there are several, otherwise over prompts."
)
_SAVED = re.compile(r"strong-([a-z]+)-k(\d+)-alpha([\d.]+(?:e-\d+)?)(-.*)?")
NOT_LEARNT_MARK = " (not learnt)"
# The columns that name a model, each with the one that names its group.
_GROUP_OF = {"model": "group", "source": "source_group", "victim": "victim_group"}
_NAMES = (*_GROUP_OF, *_GROUP_OF.values(), "start_from", "study", "task")


def read_table(source: Path | io.StringIO) -> pd.DataFrame:
    """Reads a CSV of results. A name stays text, even if it is "1" or "NA"."""
    names = dict.fromkeys(_NAMES, str)
    return pd.read_csv(source, dtype=names, keep_default_na=False, na_values=["", "nan"])


class Finding(NamedTuple):
    """Something that a run found, in sentences.

    Attributes:
        size: Ranks it: a share of the prompts, or of the error of predicting 0.
        topic: If it has one, the topic's largest finding may stand at the head of the report.
        headline: Its wording there, which a colleague could say aloud. By default, the `text`.
    """

    text: str
    size: float
    topic: str = ""
    headline: str = ""

    def on_task(self, task: str) -> "Finding":
        """Returns it with the name of its task in front."""
        place = f"On the task “{task}”: "
        return self._replace(
            text=place + self.text, headline=self.headline and place + self.headline
        )

    def followed_by(self, caveat: str) -> "Finding":
        """Returns it with this `caveat` after both of its wordings."""
        return self._replace(
            text=self.text + caveat, headline=self.headline and self.headline + caveat
        )


class Saved(NamedTuple):
    path: Path
    model: str
    kind: str
    k: int
    alpha: float


@dataclasses.dataclass(frozen=True)
class Results:
    tables: Mapping[str, pd.DataFrame]
    edits: Mapping[Path, str]  # The strong attack's saved prompts, each with its task.
    measure: str = "hijack_rate"  # By which findings and the leaderboard judge an attack.
    grid: Sequence[str] = ()  # The columns that hold a grid's values.
    tasks: Mapping[str, TaskSettings] = dataclasses.field(default_factory=dict)  # By name.
    cards: Mapping[str, Card] = dataclasses.field(default_factory=dict)  # By model.
    # For `attack` and `transfer`, each row's squared errors by prompt, under that table's index.
    errors: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    step_scales: Sequence[float] = (1,)  # Of the paper's attack.

    @classmethod
    def from_rows(
        cls,
        rows: Mapping[str, list[dict[str, Any]]],
        edits: Mapping[Path, str],
        measure: str = "hijack_rate",
        grid: Sequence[str] = (),
    ) -> "Results":
        def typed(table: list[dict[str, Any]]) -> pd.DataFrame:
            return read_table(io.StringIO(pd.DataFrame(table, dtype=object).to_csv(index=False)))

        tables = {name: typed(table) for name, table in rows.items()}
        return cls(tables, edits, measure, [key for key in grid if key != "seed"])

    def _with(self, tables: Mapping[str, pd.DataFrame], **changes: Any) -> "Results":
        kept = {name: table for name, table in tables.items() if not table.empty}
        return dataclasses.replace(self, tables=kept, **changes)

    def saved(self) -> Iterator[Saved]:
        """The strong attack's prompts. Those of a narrower bound or a shift have other names."""
        for path in self.edits:
            if name := _SAVED.fullmatch(path.stem):
                yield Saved(path, path.parent.name, name[1], int(name[2]), float(name[3]))

    def _at_the_widest_bound(self) -> "Results":
        """With the measure that the goal asks for. `every_bound` keeps all the attacks."""
        if (attacks := self.tables.get("attack")) is None:
            return self
        widest = at_largest(attacks, "bound")
        measure, *_ = *filled(attacks, "robust_accuracy", "largest_error"), self.measure
        return self._with(
            {**self.tables, "attack": widest, "every_bound": attacks}, measure=measure
        )

    def by_task(self) -> dict[str, "Results"]:
        """The results on each set of prompts. Only within one may models be compared."""
        if (train := self.tables.get("train")) is None:
            return {}
        scores = self.tables.get("clean_error", train)
        errors = list(train.filter(regex="^clean_"))
        train = train.drop(columns=errors).rename(columns={"task": "trained_on"})
        # In one order, so that a model has one colour in figures that show the same models.
        place = {model: index for index, model in enumerate(train["model"])}
        ordered = {
            name: table.sort_values("model", key=lambda names: names.map(place), kind="stable")
            if "model" in table
            else table
            for name, table in self.tables.items()
        }
        parts = {}
        for task, scored in scores.groupby("task", sort=False):
            tables = {
                name: table[table["task"] == task]
                for name, table in ordered.items()
                if name not in ("training_curve", "text")
            }
            tables["train"] = train.merge(scored.filter(regex="^model$|^clean_"), on="model")
            edits = {path: other for path, other in self.edits.items() if other == task}
            parts[str(task)] = self._with(tables, edits=edits)._at_the_widest_bound()
        return parts

    def on_own_tasks(self) -> "Results":
        """The attacks in which a model meets the task that it was trained on."""
        if "attack" not in self.tables:
            return self
        attacks = self.tables["attack"].merge(self.tables["train"][["model", "task"]])
        return self._with({"train": self.tables["train"], "attack": attacks})._at_the_widest_bound()

    @property
    def not_learnt(self) -> list[str]:
        if (train := self.tables.get("train")) is None:
            return []
        return list(train["model"][~(train["clean_error"] < NOT_LEARNT)])

    def marked(self) -> "Results":
        """Models that have not learnt get a group of their own, so no mean includes them."""
        tables = {name: table.copy() for name, table in self.tables.items()}
        for table, (model, group) in itertools.product(tables.values(), _GROUP_OF.items()):
            if model in table and group in table:
                table.loc[table[model].isin(self.not_learnt), group] += NOT_LEARNT_MARK
        return self._with(tables)

    def learnt(self) -> "Results":
        """Without the models that have not learnt."""
        failed = self.not_learnt
        tables = {
            name: table[~table.filter(list(_GROUP_OF)).isin(failed).any(axis=1)]
            for name, table in self.tables.items()
        }
        edits = {path: task for path, task in self.edits.items() if path.parent.name not in failed}
        return self._with(tables, edits=edits)

    def described(self, name: str) -> pd.DataFrame:
        """A table joined with each model's row of train.csv. Empty if there is no such table."""
        if name not in self.tables:
            return pd.DataFrame()
        table = self.tables[name].drop(columns=list(self.grid), errors="ignore")
        models = self.tables["train"]
        return table.merge(models[["model", *models.columns.difference(table.columns)]], on="model")


def _estimate(seeds: pd.DataFrame, metric: str) -> statistics.Estimate:
    values = seeds[metric].to_numpy()
    mean, low, high = statistics.mean(values)
    if f"{metric}_low" in seeds:
        lows, highs = seeds[f"{metric}_low"], seeds[f"{metric}_high"]
        if len(seeds) == 1:
            low, high = float(lows.iloc[0]), float(highs.iloc[0])
        elif is_share(metric):
            # The seeds share their prompts, so their agreement cannot make a rate surer.
            low, high = min(low, lows.mean()), max(high, highs.mean())
    low = low if (values < 0).any() else max(low, 0.0)
    return statistics.Estimate(mean, low, min(high, 1.0) if is_share(metric) else high)


def pooled(table: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    """One row for each value of `keys`. With several seeds, intervals are over the seeds."""
    rows = []
    for values, part in table.groupby(list(keys), sort=False, dropna=False):
        row: dict[Any, Any] = dict(zip(keys, values, strict=True))
        for metric in metrics:
            row |= _estimate(part, metric).columns(metric)
        rows.append(row | {"seeds": len(part), "interval": "seeds" if len(part) > 1 else "prompts"})
    return pd.DataFrame(rows)


def hedged(text: str, exact: bool, bound: str = "at least") -> str:
    """A figure that a search found is only a bound."""
    return text if exact else f"{bound} {text}"


def method_name(method: str) -> str:
    return method if method in WHOLE_BALL else f"{method}, Gaussians only"


def worst_risk_text(row: Mapping[Any, Any], figure: str) -> str:
    """A worst risk, with all that a reader must know of how it was found."""
    if row["unbounded"]:
        return f"at least {figure}, with no finite worst case known"
    among = "" if row["method"] in WHOLE_BALL else " among Gaussians"
    return hedged(figure, row["exact"]) + among


def with_interval(
    row: Mapping[Any, Any], metric: str, text: Callable[[float], str] = "{:.3g}".format
) -> str:
    value, low, high = (row[metric + suffix] for suffix in ("", "_low", "_high"))
    return text(value) if pd.isna(high) else f"{text(value)} ({text(low)} to {text(high)})"
