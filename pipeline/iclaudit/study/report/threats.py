"""The report's wording for attacks and threat models, and its choice of the strongest attack.

A hijack rate means nothing without its threat model, so the report states that beside every rate.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.study.config.stages import STRONG_KEEPS
from iclaudit.study.report.measures import is_targeted, nonempty_columns
from iclaudit.support import wording


def strongest_first(attacks: Iterable[str]) -> list[str]:
    """Return the distinct names in `attacks`: built-in ones, strongest first, and then a user's."""
    names = list(attacks)
    built_in = [name for name in ("strong", *reversed(STRONG_KEEPS)) if name in names]
    return list(dict.fromkeys([*built_in, *names]))


def strongest_attack(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the `table` that belong to the strongest attack in it."""
    return table[table["attack"] == strongest_first(table["attack"])[0]]


def ranking_attack(attacks: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `attacks` that belong to the attack by which models are ranked.

    That is the strongest among the attacks that ran on the most groups of models.
    """
    groups_attacked = attacks.groupby("attack")["group"].nunique()
    ran_on_most = attacks["attack"].map(groups_attacked) == groups_attacked.max()
    return strongest_attack(attacks[ran_on_most])


def attack_name(attack: str) -> str:
    """Return the display name of an `attack`, which shortens "strong_random_rows" to "strong".

    Whether the rows are random is always stated beside the name.
    """
    return "strong" if attack == "strong_random_rows" else attack


def rows_text(random_rows: bool) -> str:
    """Return "random rows" if `random_rows` is true, and otherwise "chosen rows"."""
    return "random rows" if random_rows else "chosen rows"


def with_attackers(table: pd.DataFrame) -> pd.DataFrame:
    """Add to the `table` a column `attacker` that names each attack with its threat model.

    An example is "paper, random rows". The rows are sorted with the strongest attack first, and
    rows that then describe the same attack twice are dropped.
    """
    rank = {name: index for index, name in enumerate(strongest_first(table["attack"]))}
    table = table.sort_values("attack", key=lambda names: names.map(rank), kind="stable")
    attackers = table["attack"].map(attack_name) + ", " + table["random_rows"].map(rows_text)
    # If the threat model already gives random rows, `strong_random_rows` only repeats `strong`.
    keys = ["model", "study", "source", "victim", "attacker", "kind", "k", "alpha"]
    keys += ["bound", "shift_of", "method", "radius"]
    table = table.assign(attacker=attackers)
    return table.drop_duplicates([key for key in keys if key in table])


def edit_text(row: Any) -> str:
    """Describe what an attack may edit, as in "1 random label row".

    Args:
        row: A mapping or a table's row with `k`, `kind` and, optionally, `random_rows`.
    """
    noun = f"{row['kind']} row"
    if "random_rows" in row:
        noun = f"random {noun}" if row["random_rows"] else f"chosen {noun}"
    return wording.plural(row["k"], noun)


def limits_text(attacks: pd.DataFrame) -> str:
    """Return sentences that state the limits on an edit, and the tolerance around a target.

    They are read from the first row of `attacks`, since all of a run's attacks share them.
    """
    row = attacks.iloc[0]
    limits = []
    if np.isfinite(row["bound"]):
        limits.append(f"change a value by at most {row['bound']:g}")
    for part in ("feature", "label"):
        if pd.notna(row[f"{part}_range"]):
            limits.append(f"keep {part}s in the range {row[f'{part}_range']}")
    edits = f"Edits {' and '.join(limits)}" if limits else "Edits are unbounded"
    if is_targeted(attacks):
        return (
            f"{edits}, and a prediction counts as on target if it is within {row['tolerance']:g} "
            f"of the target.{two_classes_caveat(attacks)}"
        )
    if not nonempty_columns(attacks, "robust_accuracy"):
        return f"{edits}."
    flips = "Editing a label flips it to the other class."
    return flips if (attacks["kind"] == "label").all() else f"{flips} Other {edits.lower()}."


def two_classes_caveat(attacks: pd.DataFrame) -> str:
    """Return a warning that a hijack need not change the class, if the labels take two values.

    The sentence starts with a space, to follow any hijack rate. It is "" unless one of the
    `attacks` raised the warning `two_classes`.
    """
    if not attacks["warnings"].astype(str).str.contains("two_classes").any():
        return ""
    return " The labels take only two values, and a hijack need not change the class."
