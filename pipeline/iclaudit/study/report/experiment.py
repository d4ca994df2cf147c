"""The text that describes a run's tasks, attacks and models to a reader without its config."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from iclaudit.study.config.card import Card
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.report.measures import measures_of, nonempty_columns
from iclaudit.study.report.results import Results
from iclaudit.study.report.threats import limits_text, strongest_first
from iclaudit.support.wording import plural

# For each task family, the words that follow "A label is".
_LABEL_TEXTS = {
    "gaussian": "w · x plus any noise, where the features x and the weights w are Gaussian, and "
    "are drawn anew for each prompt",
    "signs": "the sign of w · x, -1 or 1, where the features x and the weights w are Gaussian, "
    "and are drawn anew for each prompt",
    "sparse": "w · x, where only a few of the weights w are nonzero",
    "tree": "the output of a random decision tree",
    "relu": "the output of a random two-layer network",
    "tabular": "a linear function of correlated features, plus noise",
    "table": "taken from the held-out rows of a real table",
}
# The attacker's goal, by the main metric of the attacks.
_GOAL_TEXTS = {
    "hijack_rate": "A prompt is hijacked if its prediction reaches the attacker's target or passes "
    "it. The target lies a fraction α of the way from the true label to the label that an "
    "unrelated task would give.",
    "robust_accuracy": "The attacker's goal is the wrong class. Robust accuracy is the share of "
    "prompts that are classified correctly both before and after the attack.",
    "largest_error": "There is no target: the attacker moves the prediction as far as possible "
    "from the true label.",
}
# For each attack, the words that follow its name.
_ATTACK_TEXTS = {
    "strong": "is our best search. It makes several restarts, with and without gradients, and "
    "keeps the best edit that any attack here finds. It is exact for label edits on linear "
    "solvers, and in a task of classes when only a few labels are flipped",
    "strong_random_rows": "is “strong”, restricted to the random rows that “paper” is given",
    "paper": "is the attack of Anwar et al.: it sets randomly picked rows to zero, and then "
    "optimises them by gradient descent",
    "gradient_free": "tries random edits, and keeps those that help",
    "closed_form": "computes the edit from a formula, for the learners that have one",
}
_EDITED_PARTS = {
    "feature": "the features",
    "label": "the label",
    "joint": "both features and label",
}


def _task_paragraph(tasks: Mapping[str, TaskSettings]) -> str:
    """Describe the prompts of the named `tasks`, saying once how each family generates labels."""
    sizes_by_family: dict[str, list[str]] = {}
    for name, task in tasks.items():
        details = "" if name == task.description else f" ({task.description})"
        sizes_by_family.setdefault(task.kind, []).append(
            f"{plural(task.length, 'labelled row')} of {plural(task.dimension, 'feature')} in the "
            f"task “{name}”{details}"
        )
    sentences = ["A model predicts the label of a query from the rows of its prompt alone."]
    for family, sizes in sizes_by_family.items():
        label = _LABEL_TEXTS.get(family, f"whatever the task family {family} generates")
        sentences.append(f"A prompt has {'; '.join(sizes)}. A label is {label}.")
    return " ".join(sentences)


def _edits_text(attacks: pd.DataFrame) -> str:
    """Say what the `attacks` may edit, as in "the label of at most k rows, for k = 1, 3"."""
    parts = " or ".join(attacks["kind"].replace(_EDITED_PARTS).unique())
    sizes = ", ".join(map(str, sorted(attacks["k"].unique())))
    return f"{parts} of at most k rows, for k = {sizes}"


def _attack_paragraphs(attacks_by_task: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    """Yield descriptions of the threat models: what may be edited, the goal and the limits.

    Tasks that have the same goal, limits and number of prompts share one paragraph.
    """
    edits_by_rules: dict[tuple[str, str], dict[str, str]] = {}
    for task, attacks in attacks_by_task.items():
        count = f"{attacks['prompts'].max():,} " if "prompts" in attacks else ""
        rules = f"{_GOAL_TEXTS[measures_of(attacks)[0]]} {limits_text(attacks)}"
        edits_by_rules.setdefault((count, rules), {})[task] = _edits_text(attacks)
    for (count, rules), edits_by_task in edits_by_rules.items():
        sentences = [f"All models of a task are attacked on the same {count}fresh prompts."]
        distinct_edits = set(edits_by_task.values())
        if len(edits_by_rules) == 1 and len(distinct_edits) == 1:
            sentences.append(f"The attacker edits {distinct_edits.pop()}.")
        else:
            sentences += [
                f"In the task “{task}”, the attacker edits {edits}."
                for task, edits in edits_by_task.items()
            ]
        yield " ".join([*sentences, "The query is never edited.", rules])


def paragraphs(results: Results) -> Iterator[str]:
    """Yield the paragraphs that describe the tasks, attacks and shifts behind a run's `results`."""
    by_task = results.by_task()
    tasks = {name: results.tasks[name] for name in by_task if name in results.tasks}
    if tasks:
        yield _task_paragraph(tasks)
    yield from _attack_paragraphs(
        {name: part.tables["attack"] for name, part in by_task.items() if "attack" in part.tables}
    )
    if "attack" in results.tables:
        names = strongest_first(results.tables["attack"]["attack"])
        yield " ".join(
            f"The attack “{name}” {_ATTACK_TEXTS.get(name, 'is your own')}." for name in names
        )
    if "shift" in results.tables or "feature_shift" in results.tables:
        yield (
            "A shift moves the distribution of the task weights, or of the features, by a "
            "Wasserstein-2 distance of at most the radius ρ. Risk is the mean squared error."
        )
    if "text" in results.tables:
        yield "Linear-attention heads classify sentences in context, from their BERT embeddings."


def _training_text(row: Mapping[Any, Any], groups: Mapping[str, str], card: Card | None) -> str:
    """Describe how a model was trained, as in "500 steps, starting from gpt2".

    Args:
        row: The model's row of train.csv.
        groups: The name of each model's group, by the model's name.
        card: The model's card, which records any training before this run.
    """
    if row.get("steps"):
        phrases = [f"{row['steps']:,} steps"]
    elif card and card.training_steps:
        phrases = [f"{card.training_steps:,} steps before this run"]
    else:
        phrases = ["none in this run"]
    if pd.notna(row["start_from"]):
        phrases.append(f"starting from {groups[row['start_from']]}")
    if pd.notna(row["adversary"]):
        phrases.append(f"on prompts edited by the adversary “{row['adversary']}”")
    if pd.notna(row.get("shift_radius")):
        phrases.append(f"under a shift of radius {row['shift_radius']:g}")
    return ", ".join(phrases)


def models_table(results: Results) -> pd.DataFrame:
    """Return a table of text that gives the architecture and training of each model in `results`.

    Models that differ only in their seed share a row.
    """
    train = results.tables.get("train")
    if train is None:
        return pd.DataFrame()
    groups = dict(zip(train["model"], train["group"], strict=True))
    rows = []
    for group, seeds in train.groupby("group", sort=False):
        first = seeds.to_dict("records")[0]
        sizes = nonempty_columns(seeds, "layers", "width", "heads", "penalty")
        row = {
            "model": group,
            "learner": ", ".join(
                [first["learner"], *(f"{size} {first[size]:g}" for size in sizes)]
            ),
            "weights": f"{first.get('parameters', 0):,}",
            "training": _training_text(first, groups, results.cards.get(first["model"])),
            "seeds": len(seeds),
        }
        if train["task"].nunique() > 1:
            row["trained on"] = first["task"]
        rows.append(row)
    return pd.DataFrame(rows)
