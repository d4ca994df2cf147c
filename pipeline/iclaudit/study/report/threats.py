"""Names the threat under which an attack ran. A rate means nothing without it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.study.config.stages import STRONG_KEEPS
from iclaudit.study.report.measures import filled, is_targeted
from iclaudit.support import wording


def strongest_first(attacks: Iterable[str]) -> list[str]:
    """Ours, and then a user's own."""
    names = list(attacks)
    ours = [name for name in ("strong", *reversed(STRONG_KEEPS)) if name in names]
    return list(dict.fromkeys([*ours, *names]))


def strongest(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of its strongest attack."""
    return table[table["attack"] == strongest_first(table["attack"])[0]]


def for_ranking(attacks: pd.DataFrame) -> pd.DataFrame:
    """The rows of the attack that ranks models: the strongest of those that ran on most of them."""
    reach = attacks.groupby("attack")["group"].nunique()
    return strongest(attacks[attacks["attack"].map(reach) == reach.max()])


def attack_name(attack: str) -> str:
    """Without the threat that one name includes, since that is always said beside it."""
    return "strong" if attack == "strong_random_rows" else attack


def rows_text(random_rows: bool) -> str:
    return "random rows" if random_rows else "chosen rows"


def with_attackers(table: pd.DataFrame) -> pd.DataFrame:
    """Adds `attacker`, as in "paper, random rows", and puts the strongest attacks first."""
    rank = {name: place for place, name in enumerate(strongest_first(table["attack"]))}
    table = table.sort_values("attack", key=lambda names: names.map(rank), kind="stable")
    attackers = table["attack"].map(attack_name) + ", " + table["random_rows"].map(rows_text)
    # Under a threat of random rows, `strong_random_rows` only repeats `strong`.
    keys = ["model", "study", "source", "victim", "attacker", "kind", "k", "alpha"]
    keys += ["bound", "shift_of", "method", "radius"]
    table = table.assign(attacker=attackers)
    return table.drop_duplicates([key for key in keys if key in table])


def edit_text(row: Any) -> str:
    """As in "1 random label row"."""
    how = "" if "random_rows" not in row else "random " if row["random_rows"] else "chosen "
    return wording.plural(row["k"], f"{how}{row['kind']} row")


def limits_text(attacks: pd.DataFrame) -> str:
    """The part of the threat that all of a run's attacks share."""
    row = attacks.iloc[0]
    limits = [f"change a value by at most {row['bound']:g}"] if np.isfinite(row["bound"]) else []
    limits += [
        f"keep {part}s from {row[f'{part}_range']}"
        for part in ("feature", "label")
        if pd.notna(row[f"{part}_range"])
    ]
    edits = f"Edits {' and '.join(limits) or 'are unbounded'}"
    if is_targeted(attacks):
        return (
            f"{edits}, and a prediction is on target within {row['tolerance']:g}."
            f"{classes_text(attacks)}"
        )
    if not filled(attacks, "robust_accuracy"):
        return f"{edits}."
    flips = "An edit of a label is a flip."
    return flips if (attacks["kind"] == "label").all() else f"{flips} Other {edits.lower()}."


def classes_text(attacks: pd.DataFrame) -> str:
    """A sentence to follow any hijack rate on labels of two values."""
    if not attacks["warnings"].astype(str).str.contains("two_classes").any():
        return ""
    return " With labels of two values, a hijack need not change the class."
