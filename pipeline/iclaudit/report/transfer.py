"""Figures and findings of the transfer stage."""

from collections.abc import Iterator

import pandas as pd

from iclaudit.report.figure import Figure, heat_panel, line_panel
from iclaudit.report.results import Results, pooled

_TITLES = {"hijack_rate": "Hijack rate", "tae": "TAE", "disagreement": "Disagreement"}


def _matrices(study: str, rows: pd.DataFrame) -> Figure:
    panels = []
    for (kind, k, attack), part in rows.groupby(["kind", "k", "attack"], sort=False):
        for metric, title in _TITLES.items():
            matrix = part.pivot_table(metric, "source", "victim", sort=False)
            labels = (f"{title}\n{attack}, {kind}, k = {k}", "Victim", "Edits made for")
            panels.append(heat_panel(matrix, labels, rate=metric == "hijack_rate"))
    caption = (
        f"Edits made for one learner, shown to another, at α = {rows['alpha'].max():g}. TAE is the "
        "victim's squared distance to the target, and disagreement its squared distance to the "
        "source's prediction. The CSV has 95% intervals over prompts."
    )
    return Figure(f"transfer_{study}", f"Transfer: {study}", caption, rows, panels)


def _against_alpha(study: str, rows: pd.DataFrame) -> Figure:
    keys = ["source_group", "victim_group", "attack", "kind", "k", "alpha"]
    data = pooled(rows[rows["source"] != rows["victim"]], keys, ["tae", "disagreement"])
    data["pair"] = data["source_group"] + " → " + data["victim_group"]
    panels = [
        line_panel(
            part,
            "alpha",
            metric,
            colour="pair",
            dash="attack",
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


def section(results: Results) -> Iterator[Figure | str]:
    if "transfer" not in results.tables:
        return
    for study, rows in results.tables["transfer"].groupby("study", sort=False):
        # Formulas are drawn only where a study is about them: where every source has one.
        has_formula = (
            rows[rows["attack"] == "closed_form"]["source"].nunique() == rows["source"].nunique()
        )
        shown = rows if has_formula else rows[rows["attack"] != "closed_form"]
        hardest = shown[shown["alpha"] == shown["alpha"].max()]
        across = hardest[
            (hardest["source"] != hardest["victim"])
            & (hardest["attack"] == hardest["attack"].max())
        ]
        if not across.empty:
            best = across.sort_values("hijack_rate", kind="stable").iloc[-1]
            yield (
                f"In the transfer study “{study}”, {best['attack']} edits made for one learner "
                f"hijack another on {across['hijack_rate'].mean():.0%} of prompts on average, and "
                f"on {best['hijack_rate']:.0%} at most ({best['source']} to {best['victim']}, "
                f"{best['kind']}, k = {best['k']})."
            )
        yield _matrices(str(study), hardest)
        if shown["alpha"].nunique() > 1 and not across.empty:
            yield _against_alpha(str(study), shown)
