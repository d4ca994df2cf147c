"""A run's result tables, their averaging over training seeds, and the type of a written finding."""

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
from iclaudit.study.report.measures import at_largest, is_share, nonempty_columns

INTERVALS_NOTE = (
    "The 95% intervals are over training seeds where there are several, and otherwise over prompts."
)
NOT_LEARNT_MARK = " (not learnt)"
_SAVED_ATTACK_NAME = re.compile(r"strong-([a-z]+)-k(\d+)-alpha([\d.]+(?:e-\d+)?)(-.*)?")
# Each column that names a model, with the column that names that model's group.
_GROUP_COLUMN_OF = {"model": "group", "source": "source_group", "victim": "victim_group"}
_NAME_COLUMNS = (*_GROUP_COLUMN_OF, *_GROUP_COLUMN_OF.values(), "start_from", "study", "task")


def read_table(source: Path | io.StringIO) -> pd.DataFrame:
    """Read a CSV table of results from `source`, keeping names such as "1" or "NA" as text."""
    dtypes = dict.fromkeys(_NAME_COLUMNS, str)
    return pd.read_csv(source, dtype=dtypes, keep_default_na=False, na_values=["", "nan"])


class Finding(NamedTuple):
    """One result of a run, written out in sentences for the report.

    Attributes:
        text: The full wording.
        effect_size: The number by which findings are ranked. It is a share of the prompts, or a
            share of the error of predicting 0.
        topic: The subject, if the finding may be listed among the report's main findings. Only
            the largest finding on each topic is listed there.
        headline: A shorter wording for that list, if `text` will not do.
    """

    text: str
    effect_size: float
    topic: str = ""
    headline: str = ""

    @property
    def headline_text(self) -> str:
        """The wording for the list of main findings: the headline if set, or else the full text."""
        return self.headline or self.text

    def on_task(self, task: str) -> "Finding":
        """Return a copy whose text and headline begin with the name of the `task`."""
        prefix = f"On the task “{task}”: "
        headline = prefix + self.headline if self.headline else ""
        return self._replace(text=prefix + self.text, headline=headline)

    def followed_by(self, caveat: str) -> "Finding":
        """Return a copy with the `caveat` appended to both its text and its headline."""
        headline = self.headline + caveat if self.headline else ""
        return self._replace(text=self.text + caveat, headline=headline)


class SavedAttack(NamedTuple):
    """An .npz file of attacked prompts, with the model and the attack's settings.

    Attributes:
        path: Where the file is.
        model: The name of the attacked model.
        kind: What was edited: "feature", "label" or "joint".
        k: The most rows that could be edited.
        alpha: How far the targets lie from the true labels, from 0 to 1.
    """

    path: Path
    model: str
    kind: str
    k: int
    alpha: float


@dataclasses.dataclass(frozen=True)
class Results:
    """The result tables of a study run, with all else that its report is made from.

    Attributes:
        tables: Each table by the name of its CSV file, such as "train" or "attack". The column
            `group` has one value for all models that differ only in their seed.
        edits: The files of prompts that the attack `strong` saved, each with its task's name.
        measure: The metric by which the findings and the leaderboard judge an attack.
        grid: The columns that hold the values of the config's grid, other than the seed.
        tasks: Each task's settings, by the task's name.
        cards: Each model's card, by the model's name.
        errors: The squared errors on each prompt, for the tables "attack" and "transfer". Each
            frame has the same index as its table.
        step_scales: The multiples of its published step sizes that the attack `paper` tried.
    """

    tables: Mapping[str, pd.DataFrame]
    edits: Mapping[Path, str]
    measure: str = "hijack_rate"
    grid: Sequence[str] = ()
    tasks: Mapping[str, TaskSettings] = dataclasses.field(default_factory=dict)
    cards: Mapping[str, Card] = dataclasses.field(default_factory=dict)
    errors: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    step_scales: Sequence[float] = (1,)

    @classmethod
    def from_rows(
        cls,
        rows: Mapping[str, list[dict[str, Any]]],
        edits: Mapping[Path, str],
        measure: str = "hijack_rate",
        grid: Sequence[str] = (),
    ) -> "Results":
        """Build the results from raw CSV rows, inferring each column's type as `read_table` does.

        Args:
            rows: Each table's rows, by the table's name.
            edits: The files of prompts that the attack `strong` saved, each with its task's name.
            measure: The metric by which to judge an attack.
            grid: The keys of the config's grid.
        """

        def parse(table: list[dict[str, Any]]) -> pd.DataFrame:
            return read_table(io.StringIO(pd.DataFrame(table, dtype=object).to_csv(index=False)))

        tables = {name: parse(table) for name, table in rows.items()}
        return cls(tables, edits, measure, [key for key in grid if key != "seed"])

    def _with_tables(self, tables: Mapping[str, pd.DataFrame], **changes: Any) -> "Results":
        """Return a copy that has the non-empty `tables`, and the `changes` to other fields."""
        kept = {name: table for name, table in tables.items() if not table.empty}
        return dataclasses.replace(self, tables=kept, **changes)

    def saved_attacks(self) -> Iterator[SavedAttack]:
        """Yield the files of prompts that the attack `strong` saved, with their settings.

        Attacks within a narrower bound or after a distribution shift are left out, since their
        files are named differently.
        """
        for path in self.edits:
            if match := _SAVED_ATTACK_NAME.fullmatch(path.stem):
                yield SavedAttack(path, path.parent.name, match[1], int(match[2]), float(match[3]))

    def _at_widest_bound(self) -> "Results":
        """Return a copy whose table "attack" has only the widest bound on an edit's size.

        The whole table is kept as "every_bound". If the attacks have no target, `measure` becomes
        the metric of their goal.
        """
        attacks = self.tables.get("attack")
        if attacks is None:
            return self
        untargeted = nonempty_columns(attacks, "robust_accuracy", "largest_error")
        measure = untargeted[0] if untargeted else self.measure
        tables = {**self.tables, "attack": at_largest(attacks, "bound"), "every_bound": attacks}
        return self._with_tables(tables, measure=measure)

    def by_task(self) -> dict[str, "Results"]:
        """Split the results by the task on which the models were evaluated.

        Models share their prompts only within one task, so only there may they be compared.

        Returns:
            Each task's results, by the task's name. In each, the table "train" has the clean errors
            on that task, and names a model's training task in the column `trained_on`. The table
            "attack" has only the widest bound on an edit's size, and "every_bound" has them all.
        """
        train = self.tables.get("train")
        if train is None:
            return {}
        scores = self.tables.get("clean_error", train)
        score_columns = list(train.filter(regex="^clean_"))
        train = train.drop(columns=score_columns).rename(columns={"task": "trained_on"})
        # All tables list the models in one order, so that a model keeps its colour across figures
        # that show the same models.
        rank = {model: index for index, model in enumerate(train["model"])}
        ordered = dict(self.tables)
        for name, table in self.tables.items():
            if "model" in table:
                ordered[name] = table.sort_values(
                    "model", key=lambda names: names.map(rank), kind="stable"
                )
        by_task = {}
        for task, scored in scores.groupby("task", sort=False):
            tables = {
                name: table[table["task"] == task]
                for name, table in ordered.items()
                if name not in ("training_curve", "text")
            }
            tables["train"] = train.merge(scored.filter(regex="^model$|^clean_"), on="model")
            edits = {path: other for path, other in self.edits.items() if other == task}
            by_task[str(task)] = self._with_tables(tables, edits=edits)._at_widest_bound()
        return by_task

    def on_own_tasks(self) -> "Results":
        """Return the results of attacking each model on the task that it was trained on."""
        if "attack" not in self.tables:
            return self
        train = self.tables["train"]
        attacks = self.tables["attack"].merge(train[["model", "task"]])
        return self._with_tables({"train": train, "attack": attacks})._at_widest_bound()

    @property
    def not_learnt(self) -> list[str]:
        """The names of the models whose clean error is NaN, or hardly better than predicting 0."""
        train = self.tables.get("train")
        if train is None:
            return []
        return list(train["model"][~(train["clean_error"] < NOT_LEARNT)])

    def with_unlearnt_marked(self) -> "Results":
        """Return a copy in which models that failed to learn have "(not learnt)" after their group.

        That makes them a group of their own, so no mean over seeds mixes them with the others.
        """
        tables = {name: table.copy() for name, table in self.tables.items()}
        for table, (model, group) in itertools.product(tables.values(), _GROUP_COLUMN_OF.items()):
            if model in table and group in table:
                table.loc[table[model].isin(self.not_learnt), group] += NOT_LEARNT_MARK
        return self._with_tables(tables)

    def only_learnt(self) -> "Results":
        """Return a copy without the models that failed to learn their task."""
        failed = self.not_learnt
        tables = {
            name: table[~table.filter(list(_GROUP_COLUMN_OF)).isin(failed).any(axis=1)]
            for name, table in self.tables.items()
        }
        edits = {path: task for path, task in self.edits.items() if path.parent.name not in failed}
        return self._with_tables(tables, edits=edits)

    def with_model_columns(self, name: str) -> pd.DataFrame:
        """Return the table called `name`, joined with each model's row of the table "train".

        The result is empty if the run has no such table.
        """
        if name not in self.tables:
            return pd.DataFrame()
        table = self.tables[name].drop(columns=list(self.grid), errors="ignore")
        models = self.tables["train"]
        return table.merge(models[["model", *models.columns.difference(table.columns)]], on="model")


def _mean_over_seeds(seeds: pd.DataFrame, metric: str) -> statistics.Estimate:
    """Return the mean of the column `metric` over one row per seed, with a 95% interval.

    Several seeds give Student's interval, and a single seed keeps its own interval over prompts.
    The interval is clipped at 0 unless a value is negative, and at 1 for a fraction.
    """
    values = seeds[metric].to_numpy()
    mean, low, high = statistics.mean(values)
    if f"{metric}_low" in seeds:
        lows, highs = seeds[f"{metric}_low"], seeds[f"{metric}_high"]
        if len(seeds) == 1:
            low, high = float(lows.iloc[0]), float(highs.iloc[0])
        elif is_share(metric):
            # The seeds share their prompts, so however well they agree, the interval of a rate
            # must be at least as wide as its interval over those prompts.
            low, high = min(low, lows.mean()), max(high, highs.mean())
    if not (values < 0).any():
        low = max(low, 0.0)
    if is_share(metric):
        high = min(high, 1.0)
    return statistics.Estimate(mean, low, high)


def pool_seeds(table: pd.DataFrame, keys: Sequence[str], metrics: Sequence[str]) -> pd.DataFrame:
    """Average metrics over training seeds, with 95% confidence intervals.

    Args:
        table: A row for each seed and each combination of the `keys`.
        keys: The columns to group by.
        metrics: The columns to average.

    Returns:
        A row for each combination of the `keys`. It has each metric's mean, and its interval in
        `{metric}_low` and `{metric}_high`. The column `seeds` counts the rows that were averaged,
        and `interval` says whether the interval is over "seeds" or, for a single row, "prompts".
    """
    rows = []
    for values, part in table.groupby(list(keys), sort=False, dropna=False):
        row: dict[Any, Any] = dict(zip(keys, values, strict=True))
        for metric in metrics:
            row |= _mean_over_seeds(part, metric).columns(metric)
        rows.append(row | {"seeds": len(part), "interval": "seeds" if len(part) > 1 else "prompts"})
    return pd.DataFrame(rows)


def qualified(text: str, exact: bool, qualifier: str = "at least") -> str:
    """Put "at least" or "at most" before a number that a search found, since it is only a bound.

    Args:
        text: The formatted number, with any words that follow it.
        exact: Whether the number is exact, in which case the text is returned unchanged.
        qualifier: The words to put in front.
    """
    return text if exact else f"{qualifier} {text}"


def method_name(method: str) -> str:
    """Return the name of a worst-shift search `method`, noting if it tries only Gaussian shifts."""
    return method if method in WHOLE_BALL else f"{method}, Gaussians only"


def worst_risk_text(row: Mapping[Any, Any], number: str) -> str:
    """Add to a worst-case risk under distribution shift the caveats on how it was found.

    Args:
        row: A row of shift.csv, with its `method`, `exact` and `unbounded`.
        number: The formatted risk.

    Returns:
        A phrase such as "at least 0.5 among Gaussians".
    """
    if row["unbounded"]:
        return f"at least {number}, with no finite worst case known"
    scope = "" if row["method"] in WHOLE_BALL else " among Gaussians"
    return qualified(number, row["exact"]) + scope


def with_interval(
    row: Mapping[Any, Any], metric: str, text: Callable[[float], str] = "{:.3g}".format
) -> str:
    """Format a value with its confidence interval, as in "0.5 (0.4 to 0.6)".

    Args:
        row: A row with the columns `metric`, `{metric}_low` and `{metric}_high`.
        metric: The name of the value's column. If its interval is NaN, only the value is given.
        text: The function that formats one number.
    """
    value, low, high = (row[metric + suffix] for suffix in ("", "_low", "_high"))
    return text(value) if pd.isna(high) else f"{text(value)} ({text(low)} to {text(high)})"
