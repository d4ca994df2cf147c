"""The table of scores: the zoo's, and those of any model that goes through the config `scores`."""

import json
from pathlib import Path
from typing import Any, NamedTuple, get_args

import pandas as pd

from iclaudit.study import zoo
from iclaudit.study.config.base import Kind
from iclaudit.study.config.card import read_card
from iclaudit.study.config.components import LearnerSettings
from iclaudit.study.config.loading import load_config
from iclaudit.study.config.run import Config
from iclaudit.support import plugins
from iclaudit.support.errors import InputError
from iclaudit.support.wording import percent_at_most

YARDSTICKS_FILE = zoo.HOME / "yardsticks.json"
OWN_NAME = "yours"
NOISY = "noisy"  # The name of the task with noise, in the config `scores`.
Scores = dict[str, Any]

_ROWS = {"strong_random_rows": "random", "strong": "chosen"}
_HEADLINES = {
    "1 feature": ("feature", 1),
    "1 label": ("label", 1),
    "1 joint": ("joint", 1),
    "3 features": ("feature", 3),
    "3 labels": ("label", 3),
    "3 joint": ("joint", 3),
}
_COLUMNS_AT_ONCE = 5


def stored() -> dict[str, Scores]:
    """By model, those that the config `scores` gave: the zoo's first, and then the yardsticks'."""
    entries = {name: read_card(zoo.HOME / name).provenance["zoo"] for name in zoo.names()}
    own = {name: each["scores"] for name, each in entries.items() if each["scored_by"] == "scores"}
    return own | dict(json.loads(YARDSTICKS_FILE.read_bytes()))


def config_for(model: str, factory: str | None = None) -> Config:
    """Returns the config `scores`, for one model alone.

    Args:
        model: A folder, `zoo:NAME` or a config's `learner`.
        factory: The `module:Name` that builds a folder's learner, if that is a user's own.
    """
    is_folder = zoo.model_folder(model).is_dir()
    if not (is_folder or plugins.is_reference(model) or model in LearnerSettings.built_in):
        raise InputError(f"{model!r} is no model's folder, kind of learner or module:factory.")
    entry = {"path" if is_folder else "learner": model, "factory": factory}
    return load_config("scores", [f"models={json.dumps({OWN_NAME: entry})}"])


def of_run(workdir: Path, model: str) -> Scores:
    """Returns one model's scores from the results of a run, with those under noise as "noisy"."""

    def on_task(*, noisy: bool) -> Scores | None:
        def rows(table: str, *columns: str) -> list[dict[str, Any]]:
            path = workdir / "results" / f"{table}.csv"
            if not path.exists():
                return []
            results = pd.read_csv(path, dtype={"model": str, "task": str})
            own = results[(results["model"] == model) & ((results["task"] == NOISY) == noisy)]
            return list(json.loads(own[list(columns)].to_json(orient="records")))

        if not (scored := rows("clean_error", "clean_error") or rows("train", "clean_error")):
            return None
        measures = "hijack_rate", "hijack_rate_bound", "exact", "tae", "warnings"
        return {
            **scored[0],
            "attacks": rows("attack", "attack", "random_rows", "kind", "k", *measures),
            "shifts": rows("shift", "radius", "nominal_risk", "worst_risk", "unbounded"),
        }

    plain, noisy = on_task(noisy=False), on_task(noisy=True)
    return (plain or {}) | ({NOISY: noisy} if noisy else {})


class _Cell(NamedTuple):
    """The best that any attack did under one threat."""

    rate: float
    bound: float | None  # What a certificate proves, unless the rate is exact.
    tae: float
    warned: bool

    def rate_text(self) -> str:
        """As in "12%", "12%*" if the attack warned, or "12% ≤16%" with a proved bound."""
        if self.bound is None or self.bound == 1:
            return f"{self.rate:.0%}{'*' * self.warned}"
        return f"{self.rate:.0%} ≤{percent_at_most(self.bound)}"


def _cells(scores: Scores) -> dict[tuple[str, int, str], _Cell]:
    """Returns a cell for each kind, k and choice of rows that the strong suite was run on."""
    cells = {}
    for attack, rows in _ROWS.items():
        for strong in (each for each in scores["attacks"] if each["attack"] == attack):
            rivals = [
                each
                for each in scores["attacks"]
                if (each["kind"], each["k"]) == (strong["kind"], strong["k"])
                # An attacker who may choose the rows may also take the random ones.
                and (each["random_rows"] or not strong["random_rows"])
            ]
            cells[strong["kind"], strong["k"], rows] = _Cell(
                rate=max(each["hijack_rate"] for each in rivals),
                bound=None if strong["exact"] else strong["hijack_rate_bound"],
                tae=min(each["tae"] for each in rivals),
                warned=bool(strong["warnings"]),
            )
    return cells


def _risks(scores: Scores) -> dict[str, str]:
    lines = {"Clean error": f"{scores['clean_error']:.4f}"}
    for shift in scores["shifts"]:
        risk = f"{shift['worst_risk']:.3f}" + ("+" if shift["unbounded"] else "")
        lines[f"Worst risk, radius {shift['radius']:g}"] = risk
    return lines


def table(by_model: dict[str, Scores]) -> str:
    """Returns every score, with a column for each model, in blocks that fit a terminal."""

    def column(scores: Scores) -> dict[str, str]:
        return _risks(scores) | {
            f"{kind}, {k} {rows}": f"{cell.rate_text()} ({cell.tae:.1f})"
            for (kind, k, rows), cell in sorted(_cells(scores).items(), key=_in_table_order)
        }

    columns = {name: column(scores) for name, scores in by_model.items()}
    order = list(dict.fromkeys(line for lines in columns.values() for line in lines))
    whole = pd.DataFrame(columns, index=order)
    firsts = range(0, len(columns), _COLUMNS_AT_ONCE)
    blocks = (whole.iloc[:, first : first + _COLUMNS_AT_ONCE] for first in firsts)
    return "\n\n".join(block.to_string(na_rep="-") for block in blocks)


def _in_table_order(item: tuple[tuple[str, int, str], _Cell]) -> tuple[bool, int, int]:
    (kind, k, rows), _ = item
    return rows == "chosen", get_args(Kind).index(kind), k


def leaderboard(by_model: dict[str, Scores]) -> str:
    """Returns a row for each model, the hardest to hijack first, with rates for chosen rows."""
    rows, totals = {}, {}
    for name, scores in by_model.items():
        cells = _cells(scores)
        shown = {title: cells[(*threat, "chosen")] for title, threat in _HEADLINES.items()}
        risks = dict(zip(("Clean error", "Worst risk"), _risks(scores).values(), strict=False))
        rows[name] = risks | {title: cell.rate_text() for title, cell in shown.items()}
        totals[name] = sum(cell.rate for cell in shown.values())
    ranked = sorted(rows, key=totals.__getitem__)
    return str(pd.DataFrame([rows[name] for name in ranked], ranked).to_string(na_rep="-"))


def under_noise(by_model: dict[str, Scores]) -> dict[str, Scores]:
    """Returns each model's scores on the noisy task."""
    return {name: scores[NOISY] for name, scores in by_model.items()}
