"""The data behind the paper's figures: each attack's errors by prompt, beside its model's history.

A cell is one kind of edit, one k and one α. Columns that end in `_each` hold an array of squared
errors, with an entry for each prompt. All models of one task share their prompts and targets.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from iclaudit.study.config.card import Card
from iclaudit.study.report.measures import at_largest
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results

CELL = ["kind", "k", "alpha"]


class Cells(NamedTuple):
    """A run's attacks and transfers under the paper's threat, which is that of random rows.

    Attributes:
        attacks: The rows of the `paper` attack, with `strong_tae_each` where `strong` ran too.
        transfers: Their models' columns begin with `source_` and `victim_`.
        method: Says in a sentence how the attack ran.
    """

    attacks: pd.DataFrame
    transfers: pd.DataFrame
    method: str


def _history(card: Card) -> dict[str, Any]:
    """Returns how a model is built and was trained, whether in this run or before it."""
    adversaries = [phase.get("adversary") for phase in card.provenance.get("training", [])]
    last = adversaries[-1] if adversaries else None
    recipe = last if last and last["kind"] == "paper" else {}
    options = card.architecture.plain() | {"max_rows": None}
    return {
        "architecture": json.dumps(options, sort_keys=True),
        "family": json.dumps(options | {"layers": None}, sort_keys=True),
        "task_but_length": json.dumps(card.task.plain() | {"length": None}, sort_keys=True),
        "is_plain": not any(adversaries),
        "is_pretrained": bool(recipe and adversaries[0]),
        "trained_against": recipe.get("edits"),
        "training_k": recipe.get("k"),
        "training_seed": card.provenance.get("seed"),
    }


def _models(results: Results) -> pd.DataFrame:
    train = results.tables["train"].rename(columns={"task": "trained_on"})
    kept = "^(model|group|learner|layers|length|parameters|trained_on|clean_error.*)$"
    histories = pd.DataFrame([_history(results.cards[model]) for model in train["model"]])
    models = train.filter(regex=kept).join(histories)
    models["has_learnt"] = ~models["model"].isin(results.not_learnt)
    models.loc[~models["has_learnt"], "group"] += NOT_LEARNT_MARK
    return models


def _with_errors(results: Results, name: str, columns: Sequence[str]) -> pd.DataFrame:
    """Returns a table's rows that have a target and random rows, each with its errors by prompt."""
    errors = results.errors.get(name)
    if errors is None or "tae" not in errors:
        return pd.DataFrame(columns=[*columns, "task", "attack", *CELL, "tae_each"])
    table = results.tables[name].join(errors.add_suffix("_each")).dropna(subset="tae_each")
    table = table[table["random_rows"]]
    table = at_largest(table, "bound") if "bound" in table else table
    return table[[*columns, "task", "attack", *CELL, *table.filter(regex="_each$")]]


def _method(results: Results) -> str:
    steps = "at its published step sizes"
    if list(results.step_scales) != [1]:
        scales = ", ".join(f"{scale:g}" for scale in results.step_scales)
        steps = f"with the best of its step sizes times {scales}"
    return (
        f"The attack is the paper's, on random rows, {steps}. Intervals are 95%, over prompts, for "
        "these trained models; seeds are averaged."
    )


def cells_of(results: Results) -> Cells:
    """Gathers the data for the paper's figures from a whole run's `results`."""
    models = _models(results)
    attacks = _with_errors(results, "attack", ["model"])
    keys = ["model", "task", *CELL]
    strong = attacks[attacks["attack"].isin(["strong", "strong_random_rows"])]
    strong = strong.drop_duplicates(keys)[[*keys, "tae_each"]]
    strong = strong.rename(columns={"tae_each": "strong_tae_each"})
    paper = attacks[attacks["attack"] == "paper"].merge(strong, on=keys, how="left")

    transfers = _with_errors(results, "transfer", ["study", "source", "victim"])
    for side in ("source", "victim"):
        described = models.add_prefix(f"{side}_").rename(columns={f"{side}_model": side})
        transfers = transfers.merge(described, on=side)
    transfers["has_learnt"] = transfers["source_has_learnt"] & transfers["victim_has_learnt"]
    # The models come first, so that lines keep the order of the config.
    return Cells(models.merge(paper, on="model"), transfers, _method(results))


def shared_by_all(rows: pd.DataFrame, subject: str, keys: Sequence[str] = CELL) -> pd.DataFrame:
    """Returns the rows of those cells that were measured for every value of `subject`."""
    counts = rows.groupby(list(keys))[subject].transform("nunique")
    return rows[counts == rows[subject].nunique()]


def models_with_cells(rows: pd.DataFrame, wanted: pd.DataFrame) -> pd.DataFrame:
    """Returns the `wanted` rows' cells, for each model of `rows` that has every one of them."""
    cells = wanted[CELL].drop_duplicates()
    rows = rows.merge(cells, on=CELL)
    return rows[rows.groupby("model")["k"].transform("size") == len(cells)]
