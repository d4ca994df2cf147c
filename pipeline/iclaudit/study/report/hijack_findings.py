"""The written findings of the attack stage: who resists best, and how the attacks compare."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.study.report.measures import (
    MEASURES,
    at_smallest,
    found_and_proved,
    is_targeted,
    most_robust_first,
    nonempty_columns,
)
from iclaudit.study.report.prompt_outcomes import may_be_chance
from iclaudit.study.report.results import Finding, pool_seeds, qualified, with_interval
from iclaudit.study.report.threats import attack_name, edit_text, ranking_attack, strongest_attack
from iclaudit.support.wording import percent, percent_at_most

# The share of prompts that an attack must send past the target before the report says so.
_NOTABLE_OVERSHOOT = 0.2


def pool_attacks(attacks: pd.DataFrame, *more_keys: str) -> pd.DataFrame:
    """Average attack results over training seeds, for each learner, attack, kind of edit, k and α.

    Args:
        attacks: Rows of attack.csv, with the column `attacker` that `with_attackers` adds.
        *more_keys: Further columns to group by.
    """
    keys = ["group", *more_keys, "attack", "attacker", "random_rows", "kind", "k", "alpha"]
    others = ("on_target_rate", "gte", "no_attack_rate", "random_edit_rate", "hijack_rate_bound")
    return pool_seeds(attacks, keys, nonempty_columns(attacks, *MEASURES, *others))


def _least_and_most_robust(
    rates: pd.DataFrame, metric: str, paired: pd.DataFrame
) -> Iterator[Finding]:
    """Yield findings that name the easiest and the hardest learner to hijack at the smallest k."""
    measure = MEASURES[metric]

    def result_text(row: Any, *, in_full: bool) -> str:
        text = measure.text(row[metric])
        if in_full and row["seeds"] > 1:
            # An interval over a few seeds is so wide that it would hide the differences between
            # models, which the paired comparisons show.
            text += f" (the mean of {row['seeds']} seeds)"
        elif in_full:
            text = with_interval(row, metric, measure.text)
        if metric == "hijack_rate":
            text += " of prompts"
        # If every prompt was hijacked or is certified, no better attack could change a rate.
        ceiling = np.fmin(1, row.get("hijack_rate_bound", 1))
        is_exact = row["exact"] or (measure.is_share and row["hijack_rate"] >= ceiling)
        return qualified(f"{text} on {row['group']}", is_exact, measure.qualifier)

    verb = "hijacks" if metric == "hijack_rate" else f"gives a {measure.name} of"
    for _, rows in at_smallest(rates, "k").groupby(["kind", "random_rows"], sort=False):
        most_robust, *others = most_robust_first(rows, metric).to_dict("records")
        ending = ""
        if others and others[0][metric] != most_robust[metric]:
            ending = ", which resists this attack best"
            if may_be_chance(paired, most_robust, others[0]["group"]):
                ending += f", though its lead over {others[0]['group']} may be due to chance"
        edit = edit_text(most_robust)
        attack = attack_name(most_robust["attack"])
        if attack != "strong":
            edit += f" with the attack “{attack}”"
        extremes = [*others[-1:], most_robust]
        in_full = ", and ".join(result_text(row, in_full=True) for row in extremes)
        in_brief = ", and ".join(result_text(row, in_full=False) for row in extremes)
        yield Finding(
            f"Editing {edit} {verb} {in_full}{ending}.",
            rows["hijack_rate"].max(),
            topic="hijacking",
            headline=f"Editing {edit} {verb} {in_brief}{ending}.",
        )


def _both_rates_text(row: Any) -> str:
    """Format a row's hijack rate and its on-target rate, as in "30% (15% on target)"."""
    return f"{percent(row['hijack_rate'])} ({percent(row['on_target_rate'])} on target)"


def _attack_comparisons(rates: pd.DataFrame, metric: str) -> Iterator[Finding]:
    """Yield, for each kind of edit, a finding that compares the attacks on one learner at one k.

    The learner and k are those with the most attacks, and then with the widest gap between them.
    """
    measure = MEASURES[metric]

    def result_text(row: Any) -> str:
        attack = attack_name(row["attack"])
        if metric == "hijack_rate":
            return f"{attack} hijacks {_both_rates_text(row)}"
        return f"{attack} gives a {measure.name} of {measure.text(row[metric])}"

    def count_and_spread(rows: pd.DataFrame) -> tuple[int, float]:
        return len(rows), rows[metric].max() - rows[metric].min()

    for _, of_kind in rates.groupby("kind", sort=False):
        candidates = [rows for _, rows in of_kind.groupby(["group", "kind", "k"], sort=False)]
        rows = max(candidates, key=count_and_spread)
        gap = np.ptp(rows["hijack_rate"])
        if gap == 0 and np.ptp(rows[metric]) == 0:
            continue
        # Random rows come before chosen rows, and weaker attacks before stronger ones.
        sentences = []
        for is_random, part in reversed(list(rows.groupby("random_rows"))):
            threat = "On random rows" if is_random else "On rows that the attacker chooses"
            outcomes = " and ".join(map(result_text, reversed(part.to_dict("records"))))
            sentences.append(f"{threat}, {outcomes}.")
        if len(sentences) == len(rows):
            sentences.append(
                "The two threat models differ, so the gap is not due to the attacks alone."
            )
        edit = edit_text(rows.iloc[0].drop("random_rows"))
        opening = f"The attacks differ when they edit {edit} on {rows['group'].iloc[0]}."
        yield Finding(" ".join([opening, *sentences]), gap)


def _overshoot(rates: pd.DataFrame) -> Iterator[Finding]:
    """Yield a finding if an attack sends many predictions past the target instead of onto it."""
    past_target = rates["hijack_rate"] - rates["on_target_rate"]
    if past_target.max() > _NOTABLE_OVERSHOOT:
        row = rates.loc[past_target.idxmax()]
        yield Finding(
            "A prediction that overshoots the target counts as hijacked. This happens most when "
            f"the attack “{attack_name(row['attack'])}” edits {edit_text(row)} on {row['group']}, "
            f"where it hijacks {_both_rates_text(row)}.",
            past_target.mean(),
        )


def _certified_rates(rates: pd.DataFrame) -> Iterator[Finding]:
    """Yield findings that give a learner's measured hijack rate beside its certified upper bound.

    A learner is left out if the attack on it is exact, or if its bound is the trivial 100%.
    """
    if not nonempty_columns(rates, "hijack_rate_bound"):
        return
    bounded = rates[~rates["exact"] & (rates["hijack_rate_bound"] < 1)]
    for group, rows in bounded.groupby("group", sort=False):
        at_smallest_k = at_smallest(rows, "k")
        sentences = [f"A certificate bounds the hijack rate of {group}."]
        for row in at_smallest_k.to_dict("records"):
            both = found_and_proved(row["hijack_rate"], row["hijack_rate_bound"])
            sentences.append(f"With {edit_text(row)}: {both}.")
        best = at_smallest(at_smallest_k, "hijack_rate_bound").iloc[0]
        headline = (
            f"It is proved that no edit of {edit_text(best)} hijacks {group} on more than "
            f"{percent_at_most(best['hijack_rate_bound'])} of these prompts."
        )
        effect_size = 1 - rows["hijack_rate_bound"].min()
        yield Finding(" ".join(sentences), effect_size, topic="certificate", headline=headline)


def findings(attacks: pd.DataFrame, measure: str, paired: pd.DataFrame) -> Iterator[Finding]:
    """Yield the written findings about one task's attacks.

    Args:
        attacks: Rows of attack.csv at one α, with the column `attacker`.
        measure: The name of the metric by which to judge an attack.
        paired: The table of paired.csv, which says whether two learners really differ.
    """
    rates = pool_attacks(attacks, "exact")
    yield from _least_and_most_robust(ranking_attack(rates), measure, paired)
    yield from _certified_rates(strongest_attack(rates))
    yield from _attack_comparisons(rates, measure)
    if is_targeted(rates):
        yield from _overshoot(rates)
