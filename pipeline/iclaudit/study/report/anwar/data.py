"""The data behind the figures of Anwar et al.: errors on each prompt, and each model's training.

An attack setting is one kind of edit, one k and one α. A column whose name ends in `_each` holds
arrays of squared errors, of shape [prompts]. All models of one task share prompts and targets.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from iclaudit.study.config.card import Card
from iclaudit.study.report.measures import at_largest
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results

SETTING = ["kind", "k", "alpha"]


class PaperData(NamedTuple):
    """A run's attacks and transfers under the threat model of Anwar et al.: edits of random rows.

    Attributes:
        attacks: The rows of the attack `paper`, with their models' columns. Where the attack
            `strong` ran on the same rows, its errors are in the column `strong_tae_each`.
        transfers: The rows of transfer.csv. Their models' columns begin with `source_` and
            `victim_`.
        method_note: The sentences of a caption that say how the attack ran.
    """

    attacks: pd.DataFrame
    transfers: pd.DataFrame
    method_note: str


def _card_columns(card: Card) -> dict[str, Any]:
    """Return columns that describe a model's architecture and training, read from its card.

    The card covers any training before this run too.
    """
    adversaries = [phase.get("adversary") for phase in card.provenance.get("training", [])]
    last = adversaries[-1] if adversaries else None
    # Only a last phase against the paper's own attack counts as the paper's adversarial training.
    paper_adversary = last if last and last["kind"] == "paper" else {}
    options = card.architecture.plain() | {"max_rows": None}
    return {
        # The first three columns are keys, which are equal for models that are alike.
        "architecture": json.dumps(options, sort_keys=True),
        "architecture_but_depth": json.dumps(options | {"layers": None}, sort_keys=True),
        "task_but_length": json.dumps(card.task.plain() | {"length": None}, sort_keys=True),
        "is_plain": not any(adversaries),
        # Adversarial pretraining has an adversary from the first phase on, unlike fine-tuning.
        "is_pretrained": bool(paper_adversary and adversaries[0]),
        "trained_against": paper_adversary.get("edits"),
        "training_k": paper_adversary.get("k"),
        "training_seed": card.provenance.get("seed"),
    }


def _models_table(results: Results) -> pd.DataFrame:
    """Return a row for each model, with its size, its clean error and how it was trained."""
    train = results.tables["train"].rename(columns={"task": "trained_on"})
    kept = "^(model|group|learner|layers|length|parameters|trained_on|clean_error.*)$"
    from_cards = pd.DataFrame([_card_columns(results.cards[model]) for model in train["model"]])
    models = train.filter(regex=kept).join(from_cards)
    models["has_learnt"] = ~models["model"].isin(results.not_learnt)
    models.loc[~models["has_learnt"], "group"] += NOT_LEARNT_MARK
    return models


def _with_prompt_errors(results: Results, name: str, columns: Sequence[str]) -> pd.DataFrame:
    """Return the targeted attacks on random rows in the table `name`, with each prompt's errors.

    Only the widest bound is kept. The result has the given `columns`, the task, the attack and its
    setting, and an `_each` column for each kind of error.
    """
    errors = results.errors.get(name)
    if errors is None or "tae" not in errors:
        return pd.DataFrame(columns=[*columns, "task", "attack", *SETTING, "tae_each"])
    table = results.tables[name].join(errors.add_suffix("_each")).dropna(subset="tae_each")
    table = table[table["random_rows"]]
    if "bound" in table:
        table = at_largest(table, "bound")
    return table[[*columns, "task", "attack", *SETTING, *table.filter(regex="_each$")]]


def _method_note(results: Results) -> str:
    """Return a caption's sentences on the attack's step sizes and the meaning of the intervals."""
    if list(results.step_scales) == [1]:
        steps = "with its published step sizes"
    else:
        scales = ", ".join(f"{scale:g}" for scale in results.step_scales)
        steps = f"and keeps the best result of {scales} times its published step sizes"
    return (
        f"The paper's attack edits random rows, {steps}. Seeds are averaged, and the 95% intervals "
        "are over prompts, for these trained models."
    )


def gather(results: Results) -> PaperData:
    """Gather the data for the figures of Anwar et al. from a whole run's `results`."""
    models = _models_table(results)
    attacks = _with_prompt_errors(results, "attack", ["model"])
    keys = ["model", "task", *SETTING]
    strong = attacks[attacks["attack"].isin(["strong", "strong_random_rows"])]
    strong = strong.drop_duplicates(keys)[[*keys, "tae_each"]]
    strong = strong.rename(columns={"tae_each": "strong_tae_each"})
    published = attacks[attacks["attack"] == "paper"].merge(strong, on=keys, how="left")

    transfers = _with_prompt_errors(results, "transfer", ["study", "source", "victim"])
    for side in ("source", "victim"):
        prefixed = models.add_prefix(f"{side}_").rename(columns={f"{side}_model": side})
        transfers = transfers.merge(prefixed, on=side)
    transfers["has_learnt"] = transfers["source_has_learnt"] & transfers["victim_has_learnt"]
    # The models are on the left of the merge, so that a plot's lines keep the config's order.
    return PaperData(models.merge(published, on="model"), transfers, _method_note(results))


def shared_settings(
    rows: pd.DataFrame, compared: str, keys: Sequence[str] = SETTING
) -> pd.DataFrame:
    """Keep only the attack settings that were measured for everything that is being compared.

    Args:
        rows: Attack or transfer results.
        compared: The column whose values are compared, such as "layers".
        keys: The columns that identify a setting.
    """
    counts = rows.groupby(list(keys))[compared].transform("nunique")
    return rows[counts == rows[compared].nunique()]


def models_with_settings(rows: pd.DataFrame, wanted: pd.DataFrame) -> pd.DataFrame:
    """Return the `rows` at the attack settings in `wanted`, for models that have all of them.

    A setting is one kind of edit, one k and one α.
    """
    settings = wanted[SETTING].drop_duplicates()
    rows = rows.merge(settings, on=SETTING)
    return rows[rows.groupby("model")["k"].transform("size") == len(settings)]
