"""The report's section on transfer: how edits made for one model affect other models."""

import functools
from collections.abc import Iterator

import pandas as pd

from iclaudit.study.report.figure import ReportFigure, attack_style, heatmap_panel, line_panel
from iclaudit.study.report.measures import (
    MEASURES,
    at_largest,
    is_share,
    is_targeted,
    measures_of,
    most_robust_first,
    nonempty_columns,
)
from iclaudit.study.report.results import Finding, Results, pool_seeds, with_interval
from iclaudit.study.report.threats import (
    attack_name,
    edit_text,
    strongest_attack,
    strongest_first,
    with_attackers,
)
from iclaudit.support.drawing import Panel

_TITLES = {name: each.name[0].upper() + each.name[1:] for name, each in MEASURES.items()}
_TITLES["disagreement"] = "Disagreement"
_ATTACK_KEYS = ["kind", "k", "attacker", "attack", "random_rows"]
_PAIR_KEYS = [*_ATTACK_KEYS, "source_group", "victim_group"]
_ALPHA_METRICS = ["tae", "disagreement"]


def _threat_text(rows: pd.DataFrame) -> str:
    """Name the attack of the first row, as in "paper, random rows, label, k = 1"."""
    return "{attacker}, {kind}, k = {k}".format(**rows.iloc[0])


def _heatmaps(rows: pd.DataFrame, metrics: list[str], source: str, victim: str) -> list[Panel]:
    """Draw a heatmap for each attack and metric, by the columns named `source` and `victim`."""
    panels = []
    for _, part in rows.groupby(["kind", "k", "attacker"], sort=False):
        for metric in metrics:
            matrix = part.pivot_table(metric, source, victim, sort=False)
            labels = (f"{_TITLES[metric]}\n{_threat_text(part)}", "Victim", "Edits made for")
            panels.append(heatmap_panel(matrix, labels, rate=is_share(metric)))
    return panels


def _between_models(study: str, rows: pd.DataFrame) -> ReportFigure:
    """Return the heatmaps of how edits transfer between every pair of models in a study."""
    metrics = [*measures_of(rows), *nonempty_columns(rows, "disagreement")]
    draw = functools.partial(_heatmaps, rows, metrics, "source", "victim")
    caption = (
        "Edits that were made for one model (the source) are shown to another (the victim). The "
        "CSV has 95% intervals over prompts."
    )
    if is_targeted(rows):
        caption += (
            f" The targets are at α = {rows['alpha'].max():g}. TAE is the squared distance from "
            "the victim's prediction to the target, and disagreement is the squared distance from "
            "the victim's prediction to the source's."
        )
    return ReportFigure(f"transfer_{study}", f"Transfer: {study}", caption, rows, draw)


def _between_seeds(study: str, rows: pd.DataFrame) -> Iterator[ReportFigure | Finding]:
    """Yield findings and heatmaps of transfer averaged over seeds, if a learner has several.

    Transfer between seeds of one learner shows how far an edit is specific to a model's weights.
    """
    others = rows[rows["source"] != rows["victim"]]
    if not (others["source_group"] == others["victim_group"]).any():
        return
    metric = measures_of(rows)[0]
    measure = MEASURES[metric]
    columns = [metric, f"{metric}_low", f"{metric}_high"]
    # Pairs that share a victim are not independent, so each victim counts once.
    by_victim = others.groupby([*_PAIR_KEYS, "victim"], sort=False)[columns].mean().reset_index()
    data = pool_seeds(by_victim, _PAIR_KEYS, [metric])
    for _, part in data.groupby(["kind", "k", "attacker"], sort=False):
        attack = part["attack"].iloc[0]
        if attack == strongest_first(data["attack"])[0]:
            same_learner = part[part["source_group"] == part["victim_group"]]
            values = [
                f"{with_interval(row, metric, measure.text)} on {row['victim_group']}"
                for row in same_learner.to_dict("records")
            ]
            yield Finding(
                f"When the attack “{attack_name(attack)}” edits {edit_text(part.iloc[0])} for one "
                f"seed of a learner, the {measure.name} on another seed is {', '.join(values)}.",
                others["hijack_rate"].mean(),
            )
    caption = (
        "Each cell is a mean over pairs of different models, so the diagonal shows transfer "
        "between seeds. The CSV has 95% intervals over the victim's seeds."
    )
    title = f"Transfer by learner: {study}"
    draw = functools.partial(_heatmaps, data, [metric], "source_group", "victim_group")
    yield ReportFigure(f"transfer_{study}_by_group", title, caption, data, draw)


def _alpha_panels(data: pd.DataFrame) -> list[Panel]:
    """Plot the errors of transferred edits against α, with a line for each pair of learners."""
    panels = []
    for _, part in data.groupby(_ATTACK_KEYS, sort=False):
        marker = attack_style(part["attack"].iloc[0], part["random_rows"].iloc[0])["marker"]
        for metric in _ALPHA_METRICS:
            labels = (_threat_text(part), "α", _TITLES[metric])
            panels.append(
                line_panel(part, "alpha", metric, "pair", labels, log=True, marker=marker)
            )
    return panels


def _against_alpha(study: str, rows: pd.DataFrame) -> ReportFigure:
    """Return the figure of how transfer depends on α, the target's distance from the truth."""
    others = rows[rows["source"] != rows["victim"]]
    data = pool_seeds(others, [*_PAIR_KEYS, "alpha"], _ALPHA_METRICS)
    data["pair"] = data["source_group"] + " → " + data["victim_group"]
    draw = functools.partial(_alpha_panels, data)
    caption = (
        "The 95% intervals are over pairs of models where there are several, and otherwise over "
        "prompts."
    )
    title = f"Transfer against α: {study}"
    return ReportFigure(f"transfer_{study}_by_alpha", title, caption, data, draw)


def _overall_finding(study: str, pairs: pd.DataFrame, results: Results) -> Finding:
    """Return a finding on how well edits transfer: on average over the `pairs`, and at worst."""
    metric = "tae" if results.measure == "tae" else measures_of(pairs)[0]
    measure = MEASURES[metric]
    mean = measure.text(pairs[metric].mean())
    worst = most_robust_first(pairs, metric).iloc[-1]
    text = (
        f"In the transfer study “{study}”, edits that the attack “{attack_name(worst['attack'])}” "
        f"made for one model give a {measure.name} of {mean} on the others, on average. The worst "
        f"case is {measure.text(worst[metric])} (from {worst['source']} to {worst['victim']}, "
        f"with {edit_text(worst)})."
    )
    has_several_studies = results.tables["transfer"]["study"].nunique() > 1
    opening = f"In the study “{study}”, edits" if has_several_studies else "Edits"
    # A headline stands alone, and a TAE says nothing without a reference, so it gives the rate.
    main_metric = measures_of(pairs)[0]
    main = MEASURES[main_metric]
    headline = (
        f"{opening} that were made for one model give a {main.name} of "
        f"{main.text(pairs[main_metric].mean())} on the others, on average."
    )
    return Finding(text, pairs["hijack_rate"].mean(), topic="transfer", headline=headline)


def section(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield the figures and findings of each transfer study in one task's `results`."""
    if "transfer" not in results.tables:
        return
    for study, rows in results.tables["transfer"].groupby("study", sort=False):
        rows = with_attackers(rows)
        # Closed-form attacks are shown only if the study is about them: if every source has one.
        is_closed_form = rows["attack"] == "closed_form"
        all_have_one = rows["source"][is_closed_form].nunique() == rows["source"].nunique()
        shown = rows if all_have_one else rows[~is_closed_form]
        at_largest_alpha = at_largest(shown, "alpha")
        pairs = strongest_attack(at_largest_alpha).query("source != victim")
        if pairs["hijack_rate"].any():
            yield _overall_finding(str(study), pairs, results)
        if at_largest_alpha["source_group"].nunique() > 1:
            yield from _between_seeds(str(study), at_largest_alpha)
        yield _between_models(str(study), at_largest_alpha)
        if shown["alpha"].nunique() > 1 and not pairs.empty:
            yield _against_alpha(str(study), shown)
