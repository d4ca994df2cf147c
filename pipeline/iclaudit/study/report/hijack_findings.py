"""What the attack stage found, in sentences."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.study.report.measures import (
    MEASURES,
    at_smallest,
    filled,
    found_and_proved,
    hardest_first,
    is_targeted,
)
from iclaudit.study.report.results import Finding, hedged, pooled, with_interval
from iclaudit.study.report.threats import attack_name, edit_text, for_ranking, strongest
from iclaudit.support.wording import percent, percent_at_most

_CELL = ["group", "kind", "k"]
_BOTH_BOUNDS = ["hijack_rate", "hijack_rate_bound"]
# The share of prompts that an attack must send past the target before the report says so.
_MANY_OVERSHOOTS = 0.2


def summary(attacks: pd.DataFrame, *more_keys: str) -> pd.DataFrame:
    keys = ["group", *more_keys, "attack", "attacker", "random_rows", "kind", "k", "alpha"]
    others = ("on_target_rate", "gte", "no_attack_rate", "random_edit_rate")
    return pooled(attacks, keys, filled(attacks, *MEASURES, *others, "hijack_rate_bound"))


def _extremes(rates: pd.DataFrame, measure: str) -> Iterator[Finding]:
    """The easiest and the hardest learner to hijack, under the attack that ranks them."""
    how = MEASURES[measure]

    def outcome(row: Any, *, in_full: bool) -> str:
        figure = how.text(row[measure])
        if in_full and row["seeds"] > 1:
            # An interval over a few seeds would hide what the paired differences show.
            figure += f" (the mean of {row['seeds']} seeds)"
        elif in_full:
            figure = with_interval(row, measure, how.text)
        figure += " of prompts" if measure == "hijack_rate" else ""
        is_certain = row["exact"] or (how.is_share and row["hijack_rate"] == 1)
        return hedged(f"{figure} on {row['group']}", is_certain, how.hedge)

    verb = "hijacks" if measure == "hijack_rate" else f"leaves a {how.name} of"
    for _, rows in at_smallest(rates, "k").groupby(["kind", "random_rows"], sort=False):
        hardest, *others = hardest_first(rows, measure).to_dict("records")
        is_alone = others and others[0][measure] != hardest[measure]
        ending = ", which resists this attack best" if is_alone else ""
        attack = attack_name(hardest["attack"])
        edit = edit_text(hardest) + ("" if attack == "strong" else f" with the attack “{attack}”")
        sentences = []
        for in_full in (True, False):
            parts = [outcome(row, in_full=in_full) for row in [*others[-1:], hardest]]
            sentences.append(f"Editing {edit} {verb} {', and '.join(parts)}{ending}.")
        yield Finding(sentences[0], rows["hijack_rate"].max(), "hijacking", sentences[1])


def _both_rates(row: Any) -> str:
    return f"{percent(row['hijack_rate'])} ({percent(row['on_target_rate'])} on target)"


def _comparisons(rates: pd.DataFrame, measure: str) -> Iterator[Finding]:
    """For each kind of edit, the attacks side by side where most ran and they differ most."""

    def outcome(row: Any) -> str:
        if measure != "hijack_rate":
            how = MEASURES[measure]
            return f"{attack_name(row['attack'])} leaves a {how.name} of {how.text(row[measure])}"
        return f"{attack_name(row['attack'])} hijacks {_both_rates(row)}"

    for _, of_kind in rates.groupby("kind", sort=False):
        cells = (rows for _, rows in of_kind.groupby(_CELL, sort=False))
        rows = max(cells, key=lambda rows: (len(rows), rows[measure].max() - rows[measure].min()))
        if not (gap := np.ptp(rows["hijack_rate"])) and not np.ptp(rows[measure]):
            continue
        threats = [
            f"{'at random rows' if is_random else 'where the attacker chooses the rows'}, "
            + " and ".join(map(outcome, part.to_dict("records")[::-1]))
            for is_random, part in list(rows.groupby("random_rows"))[::-1]
        ]
        edit = edit_text(rows.iloc[0].drop("random_rows"))
        caveat = " These are two threats, so the gap is not the attacks' alone."
        yield Finding(
            f"Editing {edit} on {rows['group'].iloc[0]}: {'; '.join(threats)}."
            f"{caveat if len(threats) == len(rows) else ''}",
            gap,
        )


def _overshoot(rates: pd.DataFrame) -> Iterator[Finding]:
    past = rates["hijack_rate"] - rates["on_target_rate"]
    if past.max() > _MANY_OVERSHOOTS:
        row = rates.loc[past.idxmax()]
        yield Finding(
            f"A prediction that passes the target counts as hijacked. Editing {edit_text(row)} on "
            f"{row['group']}, {attack_name(row['attack'])} does so most: it hijacks "
            f"{_both_rates(row)}.",
            past.mean(),
        )


def _proved(rates: pd.DataFrame) -> Iterator[Finding]:
    """For each learner that has a certificate but no exact attack, both bounds on its rate."""
    if not filled(rates, "hijack_rate_bound"):
        return
    bounded = rates[~rates["exact"] & (rates["hijack_rate_bound"] < 1)]
    for group, rows in bounded.groupby("group", sort=False):
        parts = [
            f"editing {edit_text(row)}, {found_and_proved(*row[_BOTH_BOUNDS])}"
            for row in at_smallest(rows, "k").iloc
        ]
        text = f"A certificate bounds the hijack rate of {group}: {'; '.join(parts)}."
        best = at_smallest(at_smallest(rows, "k"), "hijack_rate_bound").iloc[0]
        headline = (
            f"It is proved that no edit of {edit_text(best)} hijacks {group} on more than "
            f"{percent_at_most(best['hijack_rate_bound'])} of these prompts."
        )
        yield Finding(text, 1 - rows["hijack_rate_bound"].min(), "certificate", headline)


def findings(attacks: pd.DataFrame, measure: str) -> Iterator[Finding]:
    rates = summary(attacks, "exact")
    yield from _extremes(for_ranking(rates), measure)
    yield from _proved(strongest(rates))
    yield from _comparisons(rates, measure)
    if is_targeted(rates):
        yield from _overshoot(rates)
