"""Figures and findings of the transfer stage."""

from collections.abc import Iterator

import pandas as pd

from iclaudit.study.report.figure import Figure, attack_look, heat_panel, line_panel
from iclaudit.study.report.measures import (
    MEASURES,
    at_largest,
    filled,
    hardest_first,
    is_share,
    is_targeted,
    measures_of,
)
from iclaudit.study.report.results import Finding, Results, pooled, with_interval
from iclaudit.study.report.threats import (
    attack_name,
    edit_text,
    strongest,
    strongest_first,
    with_attackers,
)
from iclaudit.support.drawing import Panel

_TITLES = {name: each.name[0].upper() + each.name[1:] for name, each in MEASURES.items()}
_TITLES["disagreement"] = "Disagreement"
_ATTACK = ["kind", "k", "attacker", "attack", "random_rows"]
_PAIR = [*_ATTACK, "source_group", "victim_group"]


def _threat(rows: pd.DataFrame) -> str:
    return "{attacker}, {kind}, k = {k}".format(**rows.iloc[0])


def _matrix(rows: pd.DataFrame, metric: str, source: str, victim: str) -> Panel:
    matrix = rows.pivot_table(metric, source, victim, sort=False)
    labels = (f"{_TITLES[metric]}\n{_threat(rows)}", "Victim", "Edits made for")
    return heat_panel(matrix, labels, rate=is_share(metric))


def _matrices(study: str, rows: pd.DataFrame) -> Figure:
    panels = [
        _matrix(part, metric, "source", "victim")
        for _, part in rows.groupby(["kind", "k", "attacker"], sort=False)
        for metric in [*measures_of(rows), *filled(rows, "disagreement")]
    ]
    caption = (
        "Edits made for one learner, shown to another. The CSV has 95% intervals over prompts."
    )
    if is_targeted(rows):
        caption += (
            f" Targets are at α = {rows['alpha'].max():g}. TAE is the victim's squared distance to "
            "the target, and disagreement its squared distance to the source's prediction."
        )
    return Figure(f"transfer_{study}", f"Transfer: {study}", caption, rows, panels)


def _between_seeds(study: str, rows: pd.DataFrame) -> Iterator[Figure | Finding]:
    """Models that differ only in their seed show how far an edit is peculiar to its weights."""
    others = rows[rows["source"] != rows["victim"]]
    if not (others["source_group"] == others["victim_group"]).any():
        return
    metric = measures_of(rows)[0]
    measure = MEASURES[metric]
    columns = [metric, f"{metric}_low", f"{metric}_high"]
    # Pairs that share a victim are not independent, so each victim counts once.
    by_victim = others.groupby([*_PAIR, "victim"], sort=False)[columns].mean().reset_index()
    data = pooled(by_victim, _PAIR, [metric])
    panels = []
    for _, part in data.groupby(["kind", "k", "attacker"], sort=False):
        panels.append(_matrix(part, metric, "source_group", "victim_group"))
        if (attack := part["attack"].iloc[0]) == strongest_first(data["attack"])[0]:
            alike = part[part["source_group"] == part["victim_group"]].to_dict("records")
            figures = [
                f"{with_interval(row, metric, measure.text)} on {row['victim_group']}"
                for row in alike
            ]
            yield Finding(
                f"Edits to {edit_text(part.iloc[0])}, made by {attack_name(attack)} for another "
                f"seed of the same learner, leave a {measure.name} of {', '.join(figures)}.",
                others["hijack_rate"].mean(),
            )
    caption = (
        "Means over pairs of different models, so the diagonal is transfer between seeds. The CSV "
        "has 95% intervals over the victim's seeds."
    )
    title = f"Transfer by learner: {study}"
    yield Figure(f"transfer_{study}_by_group", title, caption, data, panels)


def _against_alpha(study: str, rows: pd.DataFrame) -> Figure:
    metrics = ["tae", "disagreement"]
    data = pooled(rows[rows["source"] != rows["victim"]], [*_PAIR, "alpha"], metrics)
    data["pair"] = data["source_group"] + " → " + data["victim_group"]
    panels = []
    for _, part in data.groupby(_ATTACK, sort=False):
        mark = attack_look(*part.iloc[0][["attack", "random_rows"]])["marker"]
        for metric in metrics:
            labels = (_threat(part), "α", _TITLES[metric])
            panels.append(line_panel(part, "alpha", metric, "pair", labels, log=True, marker=mark))
    caption = (
        "Intervals are 95%: over pairs of models where there are several, otherwise over prompts."
    )
    title = f"Transfer against α: {study}"
    return Figure(f"transfer_{study}_by_alpha", title, caption, data, panels)


def section(results: Results) -> Iterator[Figure | Finding]:
    if "transfer" not in results.tables:
        return
    for study, rows in results.tables["transfer"].groupby("study", sort=False):
        rows = with_attackers(rows)
        # Formulas are drawn only where a study is about them: where every source has one.
        is_formula = rows["attack"] == "closed_form"
        all_have_one = rows["source"][is_formula].nunique() == rows["source"].nunique()
        shown = rows if all_have_one else rows[~is_formula]
        hardest = at_largest(shown, "alpha")
        across = strongest(hardest).query("source != victim")
        if across["hijack_rate"].any():
            metric = "tae" if results.measure == "tae" else measures_of(across)[0]
            measure = MEASURES[metric]
            best = hardest_first(across, metric).iloc[-1]
            where = f", in the study “{study}”" * (
                results.tables["transfer"]["study"].nunique() > 1
            )
            yield Finding(
                f"In the transfer study “{study}”, edits made by {attack_name(best['attack'])} for "
                f"one learner leave another a {measure.name} of "
                f"{measure.text(across[metric].mean())} on average, and "
                f"{measure.text(best[metric])} at worst ({best['source']} to {best['victim']}, "
                f"{edit_text(best)}).",
                across["hijack_rate"].mean(),
                "transfer",
                f"Edits that were made for one learner leave another a {measure.name} of "
                f"{measure.text(across[metric].mean())} on average{where}.",
            )
        if hardest["source_group"].nunique() > 1:
            yield from _between_seeds(str(study), hardest)
        yield _matrices(str(study), hardest)
        if shown["alpha"].nunique() > 1 and not across.empty:
            yield _against_alpha(str(study), shown)
