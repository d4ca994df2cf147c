"""The Python API for reading a finished run's tables and models."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import yaml
from typing_extensions import override

from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.storage import load
from iclaudit.study.report import page
from iclaudit.study.report.leaderboard import format_by_task
from iclaudit.study.report.results import Results, read_table
from iclaudit.study.runs.store import Store
from iclaudit.support.drawing import Panel
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import listing, plural


class _Tables(dict[str, pd.DataFrame]):
    """A run's tables by name, which print briefly and suggest a name for a misspelt one."""

    def __missing__(self, name: str) -> pd.DataFrame:
        raise KeyError(f"The run has no table {name!r}. {suggest(str(name), self)}")

    def __repr__(self) -> str:
        return f"{{{', '.join(f'{name!r}: {len(table):,} rows' for name, table in self.items())}}}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run(Presented):
    """The results of a finished `iclaudit run`: its tables and its trained models.

    Attributes:
        folder: Where the run is.
        tables: Each CSV of its `results` folder as a DataFrame, by name, such as "attack".
        models: The names of its models.
    """

    folder: Path
    tables: dict[str, pd.DataFrame]
    models: list[str]

    def model(self, name: str, factory: Callable[..., Learner] | None = None) -> Learner:
        """Load one of the run's models.

        Args:
            name: One of `models`.
            factory: For a learner of your own, the code that builds it, as for `iclaudit.load`.

        Raises:
            InputError: If the run has no model of this name.
        """
        if name not in self.models:
            raise InputError(f"The run has no model {name!r}. {suggest(str(name), self.models)}")
        return load(self.folder / "models" / name, factory)

    @override
    def _summary(self) -> Summary:
        headline = (
            f"The run in {self.folder} has {plural(len(self.models), 'model')} and "
            f"{plural(len(self.tables), 'table')} of results."
        )
        facts = {"models": listing(self.models, 12), "tables": ", ".join(self.tables)}
        warned = ['Read tables["warnings"] before you quote its figures.']
        return Summary(headline, facts, warned if "warnings" in self.tables else [])

    @override
    def _preview(self) -> pd.DataFrame:
        board = self.to_frame()
        return next(iter(format_by_task(board).values())) if "learnt" in board else board

    def to_frame(self) -> pd.DataFrame:
        """Return the leaderboard or, if the report has not been made, the table of the models."""
        for name in ("leaderboard", "train"):
            if name in self.tables:
                return self.tables[name].copy()
        return next(iter(self.tables.values())).copy()

    def plot(self) -> Panel:
        """Draw the figure that leads the run's report, such as robustness against clean error.

        Raises:
            InputError: If the run's tables were written by an earlier release.
        """
        if "train" in self.tables and "task" not in self.tables["train"]:
            raise InputError(
                f"{self.folder} is from an earlier release. Run its config again first."
            )
        # The report derives these tables from the others, so they are not among its inputs.
        derived = ("leaderboard", "warnings", "laws", "paired", "claims")
        tables = {name: table for name, table in self.tables.items() if name not in derived}
        attack = yaml.safe_load((self.folder / "config.yaml").read_bytes())["attack"] or {}
        results = Results(tables, {}, attack.get("measure", "hijack_rate"))
        figure = page.compose(results).lead_figure
        assert figure is not None
        return figure.panels[0]


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Read the results of `iclaudit run`.

    Args:
        folder: The run's folder, such as "runs/quick".

    Raises:
        InputError: If the folder holds no run, or the run has no results yet.

    Example:
        load_run("runs/quick").tables["attack"].query("attack == 'strong'")
    """
    root = Path(folder)
    if not Store(root).is_a_run():
        raise InputError(
            f"{root} is not the folder of a run. Pass the --workdir of `iclaudit run`."
        )
    files = sorted(root.glob("results/*.csv"))
    if not files:
        raise InputError(f"The run in {root} has no results yet. Run its command again to resume.")
    models = sorted(card.parent.name for card in root.glob("models/*/card.json"))
    return Run(root, _Tables({path.stem: read_table(path) for path in files}), models)
