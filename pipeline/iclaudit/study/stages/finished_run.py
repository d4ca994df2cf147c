"""Reading a finished run from Python."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import yaml

from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.storage import load
from iclaudit.study.report import page
from iclaudit.study.report.leaderboard import readable
from iclaudit.study.report.results import Results, read_table
from iclaudit.study.runs.store import Store
from iclaudit.support.drawing import Panel
from iclaudit.support.errors import InputError, suggest
from iclaudit.support.presentation import Presented, Summary
from iclaudit.support.wording import listing, plural


class _Tables(dict[str, pd.DataFrame]):
    def __missing__(self, name: str) -> pd.DataFrame:
        raise KeyError(f"The run has no table {name!r}. {suggest(str(name), self)}")

    def __repr__(self) -> str:
        return f"{{{', '.join(f'{name!r}: {len(table):,} rows' for name, table in self.items())}}}"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run(Presented):
    """A run's results.

    Attributes:
        folder: Where the run is.
        tables: Each CSV of its `results` folder as a DataFrame, by name, such as "attack".
        models: The names of its models.
    """

    folder: Path
    tables: dict[str, pd.DataFrame]
    models: list[str]

    def model(self, name: str, factory: Callable[..., Learner] | None = None) -> Learner:
        """Loads one of the run's models. `factory` is as for `load`."""
        if name not in self.models:
            raise InputError(f"The run has no model {name!r}. {suggest(str(name), self.models)}")
        return load(self.folder / "models" / name, factory)

    def _summary(self) -> Summary:
        headline = (
            f"The run in {self.folder} has {plural(len(self.models), 'model')} and "
            f"{plural(len(self.tables), 'table')} of results."
        )
        facts = {"models": listing(self.models, 12), "tables": ", ".join(self.tables)}
        warned = ['Read tables["warnings"] before you quote its figures.']
        return Summary(headline, facts, warned if "warnings" in self.tables else [])

    def _preview(self) -> pd.DataFrame:
        board = self.to_frame()
        return next(iter(readable(board).values())) if "learnt" in board else board

    def to_frame(self) -> pd.DataFrame:
        """Returns the leaderboard or, if the report has not been made, the table of the models."""
        names = [name for name in ("leaderboard", "train") if name in self.tables]
        return self.tables[[*names, *self.tables][0]].copy()

    def plot(self) -> Panel:
        """Draws the picture that leads the report: robustness against clean error, if attacked."""
        if "task" not in self.tables.get("train", {"task"}):
            raise InputError(
                f"{self.folder} is from an earlier release. Run its config again first."
            )
        compared = ("leaderboard", "warnings", "laws", "paired", "claims")
        tables = {name: table for name, table in self.tables.items() if name not in compared}
        attack = yaml.safe_load((self.folder / "config.yaml").read_bytes())["attack"] or {}
        results = Results(tables, {}, attack.get("measure", "hijack_rate"))
        figure = page.compose(results).lead_figure
        assert figure is not None
        return figure.panels[0]


def load_run(folder: str | os.PathLike[str]) -> Run:
    """Reads the results of `iclaudit run`.

    Args:
        folder: The run's folder, such as "runs/quick".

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
