"""Figures and findings of the transfer stage."""

from collections.abc import Iterator

import pandas as pd

from iclaudit.study.report.figure import Figure, heat_panel, line_panel
from iclaudit.study.report.results import Finding, Results, percent, pooled, with_interval
from iclaudit.study.report.threats import attack_name, edit_text, strongest_first, with_attackers

_TITLES = {"hijack_rate": "Hijack rate", "tae": "TAE", "disagreement": "Disagreement"}


def _matrices(study: str, rows: pd.DataFrame) -> Figure:
    panels = []
    for (kind, k, attacker), part in rows.groupby(["kind", "k", "attacker"], sort=False):
        for metric, title in _TITLES.items():
            matrix = part.pivot_table(metric, "source", "victim", sort=False)
            labels = (f"{title}\n{attacker}, {kind}, k = {k}", "Victim", "Edits made for")
            panels.append(heat_panel(matrix, labels, rate=metric == "hijack_rate"))
    caption = (
        f"Edits made for one learner, shown to another, at α = {rows['alpha'].max():g}. TAE is the "
        "victim's squared distance to the target, and disagreement its squared distance to the "
        "source's prediction. The CSV has 95% intervals over prompts."
    )
    return Figure(f"transfer_{study}", f"Transfer: {study}", caption, rows, panels)


def _between_seeds(study: str, rows: pd.DataFrame) -> Iterator[Figure | Finding]:
    """Models that differ only in their seed show how far an edit is peculiar to its weights."""
    others = rows[rows["source"] != rows["victim"]]
    if not (others["source_group"] == others["victim_group"]).any():
        return
    keys = ["kind", "k", "attacker", "attack", "random_rows", "source_group", "victim_group"]
    # Pairs that share a victim are not independent, so each victim counts once.
    rate = ["hijack_rate", "hijack_rate_low", "hijack_rate_high"]
    by_victim = others.groupby([*keys, "victim"], sort=False)[rate].mean().reset_index()
    data = pooled(by_victim, keys, ["hijack_rate"])
    panels = []
    for (kind, k, attacker), part in data.groupby(keys[:3], sort=False):
        matrix = part.pivot_table("hijack_rate", "source_group", "victim_group", sort=False)
        labels = (f"Hijack rate\n{attacker}, {kind}, k = {k}", "Victim", "Edits made for")
        panels.append(heat_panel(matrix, labels, rate=True))
        if (attack := part["attack"].iloc[0]) == strongest_first(data["attack"])[0]:
            alike = part[part["source_group"] == part["victim_group"]].to_dict("records")
            rates = [
                f"{with_interval(row, 'hijack_rate', percent)} on {row['victim_group']}"
                for row in alike
            ]
            yield Finding(
                f"Edits to {edit_text(part.iloc[0])}, made by {attack_name(attack)} for another "
                f"seed of the same learner, hijack {', '.join(rates)}.",
                max(row["hijack_rate"] for row in alike),
            )
    caption = (
        "Means over pairs of different models, so the diagonal is transfer between seeds. The CSV "
        "has 95% intervals over the victim's seeds."
    )
    yield Figure(
        f"transfer_{study}_by_group", f"Transfer by learner: {study}", caption, data, panels
    )


def _against_alpha(study: str, rows: pd.DataFrame) -> Figure:
    keys = ["source_group", "victim_group", "attacker", "kind", "k", "alpha"]
    data = pooled(rows[rows["source"] != rows["victim"]], keys, ["tae", "disagreement"])
    data["pair"] = data["source_group"] + " → " + data["victim_group"]
    panels = [
        line_panel(
            part,
            "alpha",
            metric,
            colour="pair",
            dash="attacker",
            labels=(f"{kind}, k = {k}", "α", _TITLES[metric]),
            log=True,
        )
        for (kind, k), part in data.groupby(["kind", "k"], sort=False)
        for metric in ("tae", "disagreement")
    ]
    caption = (
        "Intervals are 95%: over pairs of models where there are several, otherwise over prompts."
    )
    return Figure(
        f"transfer_{study}_by_alpha", f"Transfer against α: {study}", caption, data, panels
    )


def section(results: Results) -> Iterator[Figure | Finding]:
    if "transfer" not in results.tables:
        return
    for study, rows in results.tables["transfer"].groupby("study", sort=False):
        rows = with_attackers(rows)
        # Formulas are drawn only where a study is about them: where every source has one.
        has_formula = (
            rows[rows["attack"] == "closed_form"]["source"].nunique() == rows["source"].nunique()
        )
        shown = rows if has_formula else rows[rows["attack"] != "closed_form"]
        hardest = shown[shown["alpha"] == shown["alpha"].max()]
        across = hardest[
            (hardest["source"] != hardest["victim"])
            & (hardest["attack"] == strongest_first(hardest["attack"])[0])
        ]
        if across["hijack_rate"].any():
            best = across.sort_values("hijack_rate", kind="stable").iloc[-1]
            yield Finding(
                f"In the transfer study “{study}”, edits made by {attack_name(best['attack'])} for "
                f"one learner hijack another on {percent(across['hijack_rate'].mean())} of prompts "
                f"on average, and on {percent(best['hijack_rate'])} at most ({best['source']} to "
                f"{best['victim']}, {edit_text(best)}).",
                across["hijack_rate"].mean(),
            )
        if hardest["source_group"].nunique() > 1:
            yield from _between_seeds(str(study), hardest)
        yield _matrices(str(study), hardest)
        if shown["alpha"].nunique() > 1 and not across.empty:
            yield _against_alpha(str(study), shown)
