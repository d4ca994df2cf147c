"""The benchmark scores of the shipped models or of a user's, and their text tables.

All scores come from runs of the shipped config `scores`.
"""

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

YARDSTICKS_FILE = zoo.HOME / "yardsticks.json"  # The scores of the baselines, such as ridge.
OWN_NAME = "yours"  # The name under which a user's model is scored.
NOISY = "noisy"  # The name of the task with noise, in the config `scores`.
# One model's "clean_error", "attacks" and "shifts", and the same again under NOISY.
Scores = dict[str, Any]

_ROW_CHOICES = {"strong_random_rows": "random", "strong": "chosen"}
_LEADERBOARD_THREATS = {
    "1 feature": ("feature", 1),
    "1 label": ("label", 1),
    "1 joint": ("joint", 1),
    "3 features": ("feature", 3),
    "3 labels": ("label", 3),
    "3 joint": ("joint", 3),
}
_COLUMNS_AT_ONCE = 5


def stored() -> dict[str, Scores]:
    """Return the benchmark scores that ship with the package, by model.

    The trained models of the zoo come first, and then the baselines.
    """
    entries = {name: read_card(zoo.HOME / name).provenance["zoo"] for name in zoo.names()}
    own = {name: each["scores"] for name, each in entries.items() if each["scored_by"] == "scores"}
    return own | dict(json.loads(YARDSTICKS_FILE.read_bytes()))


def config_for(model: str, factory: str | None = None) -> Config:
    """Return the benchmark config `scores`, with one given model in place of its own.

    Args:
        model: A model's folder, `zoo:NAME`, a built-in kind of learner or `module:factory`.
        factory: The `module:Name` that builds a folder's learner, if that is a user's own.

    Raises:
        InputError: If `model` is none of these.
    """
    is_folder = zoo.model_folder(model).is_dir()
    if not (is_folder or plugins.is_reference(model) or model in LearnerSettings.built_in):
        raise InputError(
            f"{model!r} is not a model's folder, a kind of learner or a module:factory."
        )
    entry = {"path" if is_folder else "learner": model, "factory": factory}
    return load_config("scores", [f"models={json.dumps({OWN_NAME: entry})}"])


def of_run(workdir: Path, model: str) -> Scores:
    """Read the benchmark scores of `model` from the result tables of the run in `workdir`.

    Returns:
        The model's clean error, attacks and shifts, with those on the noisy task under "noisy". It
        is empty if the run did not score the model.
    """

    def on_task(*, noisy: bool) -> Scores | None:
        """Return the model's scores on the noisy or the plain task, or None if it has none."""

        def rows(table: str, *columns: str) -> list[dict[str, Any]]:
            path = workdir / "results" / f"{table}.csv"
            if not path.exists():
                return []
            results = pd.read_csv(path, dtype={"model": str, "task": str})
            own = results[(results["model"] == model) & ((results["task"] == NOISY) == noisy)]
            return list(json.loads(own[list(columns)].to_json(orient="records")))

        # A run has clean_error.csv only if some model is scored on a task other than its own.
        scored = rows("clean_error", "clean_error") or rows("train", "clean_error")
        if not scored:
            return None
        measures = "hijack_rate", "hijack_rate_bound", "exact", "tae", "warnings"
        return {
            **scored[0],
            "attacks": rows("attack", "attack", "random_rows", "kind", "k", *measures),
            "shifts": rows("shift", "radius", "nominal_risk", "worst_risk", "unbounded"),
        }

    plain, noisy = on_task(noisy=False), on_task(noisy=True)
    scores = plain or {}
    if noisy:
        scores[NOISY] = noisy
    return scores


class _BestAttack(NamedTuple):
    """The best scores that any attack reached against one model under one threat.

    Attributes:
        rate: The highest hijack rate.
        bound: A certified upper bound on that rate, or None if there is none or the rate is exact.
        tae: The lowest mean squared distance of the predictions to their targets.
        warned: Whether the attack `strong` raised a warning.
    """

    rate: float
    bound: float | None
    tae: float
    warned: bool

    def rate_text(self) -> str:
        """Format the rate as "12%", as "12%*" after a warning, or as "12% ≤16%" with its bound."""
        if self.bound is None or self.bound == 1:
            mark = "*" if self.warned else ""
            return f"{self.rate:.0%}{mark}"
        return f"{self.rate:.0%} ≤{percent_at_most(self.bound)}"


def _best_attacks(scores: Scores) -> dict[tuple[str, int, str], _BestAttack]:
    """Return a model's best attack scores for each threat that the attack `strong` ran under.

    Each key is the kind of edit, k, and whether the rows are "random" or "chosen".
    """
    cells = {}
    for attack, rows in _ROW_CHOICES.items():
        for strong in (each for each in scores["attacks"] if each["attack"] == attack):
            rivals = [
                each
                for each in scores["attacks"]
                if (each["kind"], each["k"]) == (strong["kind"], strong["k"])
                # An attacker who may choose the rows may also take the random ones.
                and (each["random_rows"] or not strong["random_rows"])
            ]
            cells[strong["kind"], strong["k"], rows] = _BestAttack(
                rate=max(each["hijack_rate"] for each in rivals),
                bound=None if strong["exact"] else strong["hijack_rate_bound"],
                tae=min(each["tae"] for each in rivals),
                warned=bool(strong["warnings"]),
            )
    return cells


def _risk_lines(scores: Scores) -> dict[str, str]:
    """Format a model's clean error and its worst risk at each radius of shift, by table heading.

    A "+" marks a risk for which no finite worst case is known.
    """
    lines = {"Clean error": f"{scores['clean_error']:.4f}"}
    for shift in scores["shifts"]:
        risk = f"{shift['worst_risk']:.3f}" + ("+" if shift["unbounded"] else "")
        lines[f"Worst risk, radius {shift['radius']:g}"] = risk
    return lines


def table(by_model: dict[str, Scores]) -> str:
    """Format all benchmark scores as text, with a column for each model in `by_model`.

    The columns are split into blocks that fit a terminal.
    """

    def column(scores: Scores) -> dict[str, str]:
        return _risk_lines(scores) | {
            f"{kind}, {k} {rows}": f"{cell.rate_text()} ({cell.tae:.1f})"
            for (kind, k, rows), cell in sorted(_best_attacks(scores).items(), key=_in_table_order)
        }

    columns = {name: column(scores) for name, scores in by_model.items()}
    order = list(dict.fromkeys(line for lines in columns.values() for line in lines))
    whole = pd.DataFrame(columns, index=order)
    firsts = range(0, len(columns), _COLUMNS_AT_ONCE)
    blocks = (whole.iloc[:, first : first + _COLUMNS_AT_ONCE] for first in firsts)
    return "\n\n".join(block.to_string(na_rep="-") for block in blocks)


def _in_table_order(item: tuple[tuple[str, int, str], _BestAttack]) -> tuple[bool, int, int]:
    """Return the sort key of a threat in the table: random rows first, then by kind and k."""
    (kind, k, rows), _ = item
    return rows == "chosen", get_args(Kind).index(kind), k


def leaderboard(by_model: dict[str, Scores]) -> str:
    """Format a text table with a row for each model in `by_model`, the hardest to hijack first.

    It gives the clean error, the worst risk, and the hijack rates of an attacker who chooses rows.
    """
    rows, totals = {}, {}
    for name, scores in by_model.items():
        cells = _best_attacks(scores)
        shown = {
            title: cells[(*threat, "chosen")] for title, threat in _LEADERBOARD_THREATS.items()
        }
        risks = dict(zip(("Clean error", "Worst risk"), _risk_lines(scores).values(), strict=False))
        rows[name] = risks | {title: cell.rate_text() for title, cell in shown.items()}
        totals[name] = sum(cell.rate for cell in shown.values())
    ranked = sorted(rows, key=totals.__getitem__)
    return str(pd.DataFrame([rows[name] for name in ranked], ranked).to_string(na_rep="-"))


def under_noise(by_model: dict[str, Scores]) -> dict[str, Scores]:
    """Return the benchmark scores of each model in `by_model` on the task with label noise."""
    return {name: scores[NOISY] for name, scores in by_model.items()}
