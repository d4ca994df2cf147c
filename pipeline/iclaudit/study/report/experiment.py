"""What was run, for a reader who has not seen the config."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from iclaudit.study.config.card import Card
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.report.measures import filled, measures_of
from iclaudit.study.report.results import Results
from iclaudit.study.report.threats import limits_text, strongest_first
from iclaudit.support.wording import plural

_LABELS = {
    "gaussian": "w · x and any noise, for normal features x and weights w that are drawn anew "
    "for each prompt",
    "signs": "the class -1 or 1, by the sign of w · x, for normal features x and weights w that "
    "are drawn anew for each prompt",
    "sparse": "w · x, where few of the weights w are not zero",
    "tree": "the value of a random decision tree",
    "relu": "the value of a random two-layer network",
    "tabular": "linear in correlated features, with noise",
    "table": "a real table's, from its held-out rows",
}
_GOALS = {
    "hijack_rate": "A prompt is hijacked if its prediction reaches a target or passes it. The "
    "target is a share α of the way from the truth to the label under an unrelated task.",
    "robust_accuracy": "The goal is the wrong class. Robust accuracy is the share of prompts whose "
    "class is right, and stays right.",
    "largest_error": "There is no target: the goal is the largest distance from the true label.",
}
_ATTACKS = {
    "strong": "is our best search. It restarts with and without gradients, and keeps the best edit "
    "of any attack here. For labels it is exact on linear solvers, and for a few flips",
    "strong_random_rows": "is “strong” on the very rows that “paper” is given",
    "paper": "is the attack of Anwar et al.: gradient descent from zero, on rows given at random",
    "gradient_free": "tries random edits, and keeps those that help",
    "closed_form": "uses a formula, where the learner has one",
}


def _task(name: str, task: TaskSettings) -> str:
    details = "" if name == task.description else f" ({task.description})"
    return (
        f"In the task “{name}”{details}, a prompt is {plural(task.length, 'labelled row')} of "
        f"{plural(task.dimension, 'feature')}, and a query whose label the model predicts from "
        f"them alone. A label is {_LABELS.get(task.kind, f'what {task.kind} draws')}."
    )


def _attacks(attacks: pd.DataFrame) -> str:
    sizes = ", ".join(map(str, sorted(attacks["k"].unique())))
    kinds = attacks["kind"].replace("joint", "features and label").replace("feature", "features")
    count = f"{attacks['prompts'].max():,} " if "prompts" in attacks else ""
    return (
        f"Models are attacked on the same {count}fresh prompts. The attacker edits the "
        f"{' or the '.join(kinds.unique())} of at most k = {sizes} rows, and never the query. "
        f"{_GOALS[measures_of(attacks)[0]]} {limits_text(attacks)}"
    )


def paragraphs(results: Results) -> Iterator[str]:
    for name, part in results.by_task().items():
        if name in results.tasks:
            yield _task(name, results.tasks[name])
        if "attack" in part.tables:
            yield _attacks(part.tables["attack"])
    if "attack" in results.tables:
        names = strongest_first(results.tables["attack"]["attack"])
        yield " ".join(f"The attack “{n}” {_ATTACKS.get(n, 'is your own')}." for n in names)
    if {"shift", "feature_shift"} & set(results.tables):
        yield (
            "A shift moves the distribution of the task weights, or of the features, by at most a "
            "Wasserstein-2 radius ρ. Risk is the mean squared error."
        )
    if "text" in results.tables:
        yield "Heads of linear attention classify sentences in context, from BERT's embeddings."


def _training(row: Mapping[Any, Any], groups: Mapping[str, str], card: Card | None) -> str:
    steps = row.get("steps") or 0
    words = [f"{steps:,} steps" if steps else "none in this run"]
    if not steps and card and card.training_steps:
        words = [f"{card.training_steps:,} steps before this run"]
    if pd.notna(row["start_from"]):
        words.append(f"starting from {groups[row['start_from']]}")
    if pd.notna(row["adversary"]):
        words.append(f"on prompts edited by the adversary “{row['adversary']}”")
    if pd.notna(row.get("shift_radius")):
        words.append(f"under a shift of radius {row['shift_radius']:g}")
    return ", ".join(words)


def models(results: Results) -> pd.DataFrame:
    """A row of text for each group."""
    if (train := results.tables.get("train")) is None:
        return pd.DataFrame()
    groups = dict(zip(train["model"], train["group"], strict=True))
    rows = []
    for group, seeds in train.groupby("group", sort=False):
        first = seeds.to_dict("records")[0]
        sizes = filled(seeds, "layers", "width", "heads", "penalty")
        learner = ", ".join([first["learner"], *(f"{size} {first[size]:g}" for size in sizes)])
        row = {"model": group, "learner": learner, "weights": f"{first.get('parameters', 0):,}"}
        row |= {"training": _training(first, groups, results.cards.get(first["model"]))}
        row["seeds"] = len(seeds)
        rows.append(row | ({"trained on": first["task"]} if train["task"].nunique() > 1 else {}))
    return pd.DataFrame(rows)
