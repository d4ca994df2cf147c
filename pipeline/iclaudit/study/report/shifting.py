"""Figures and findings of the shift and text stages."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report import laws
from iclaudit.study.report.figure import Figure, heat_panel, in_parts, line_panel
from iclaudit.study.report.results import (
    INTERVALS,
    NOT_LEARNT_MARK,
    Finding,
    Results,
    hedged,
    method_name,
    pooled,
    with_interval,
    worst_risk_text,
)

_RADIUS = "Wasserstein-2 radius ρ"
_LINES = 8
_NAMED = 3
_NOTHING = 1e-4
_LAWS_IN_WORDS = {
    "safe_radius_by_width": "The safe radius grows as the width",
    "extra_examples_by_radius": "The extra examples needed grow as the radius",
}
# Each one's figure, caption, and word in a finding.
_DRIFTING = {
    "weights": (
        "worst_shift",
        "What drifts is the distribution of task weights, not the features. The worst case is "
        "over the whole ball, unless a line says otherwise. It is exact for linear solvers; for "
        "others it is found by search, and may be larger.",
        "task",
    ),
    "features": (
        "worst_feature_shift",
        "What drifts is the distribution from which each row and the query are drawn. The search "
        "tries Gaussians and, unless a line says otherwise, making a few rows far longer. The true "
        "worst risk may be larger.",
        "feature",
    ),
}


def _worst_risk(shifts: pd.DataFrame, of: str) -> Iterator[Figure | Finding]:
    # `default` and the method that it stands for are not two seeds.
    shifts = shifts.drop_duplicates(["model", "method", "radius"]).copy()
    for metric in ("worst_risk", "rise"):
        shifts[f"{metric}_low"] = shifts[metric] - shifts[f"{metric}_margin"]
        shifts[f"{metric}_high"] = shifts[metric] + shifts[f"{metric}_margin"]
    shifts["unbounded"] = shifts.groupby(["group", "method"])["unbounded"].transform("any")
    keys = ["group", "dimension", "method", "exact", "unbounded", "radius"]
    data = pooled(shifts, keys, ["nominal_risk", "worst_risk", "rise"])
    caveats = np.where(data["method"].isin(WHOLE_BALL), "", ", Gaussians only")
    data["line"] = data["group"] + np.where(data["unbounded"], ", no bound known", caveats)
    data["search"] = data["method"].map(method_name)
    main = data[data["method"] == data.groupby("line")["method"].transform("first")]
    panels = []
    for part in in_parts(main, "line"):
        wide = part["worst_risk"].max() > 30 * part["worst_risk"].min()
        labels = (f"Worst risk under a shift of the {of}", _RADIUS, "Mean squared error")
        panels.append(line_panel(part, "radius", "worst_risk", "line", labels, log=wide))
    for group, rows in data.groupby("group", sort=False):
        if rows["method"].nunique() > 1 and rows["radius"].nunique() > 1 and len(panels) < _LINES:
            labels = (f"Methods compared on {group}", _RADIUS, "Rise in risk")
            panels.append(line_panel(rows, "radius", "rise", "search", labels))
    name, caption, shift = _DRIFTING[of]
    yield Figure(name, f"Worst shift of the {of}", f"{caption} {INTERVALS}", data, panels)

    radius = main.groupby("radius")["group"].nunique()[::-1].idxmax()
    at_radius = main[main["radius"] == radius]
    share = at_radius["rise"] / at_radius["dimension"]  # Predicting 0 has a risk of about d.
    risen = at_radius[share > _NOTHING].sort_values(["exact", "rise"]).groupby("group").tail(1)
    parts = [
        f"{row['group']} (from {round(row['nominal_risk'], 6):.3g} to "
        + worst_risk_text(row, f"{row['worst_risk']:.3g}")
        + ")"
        for row in risen.nlargest(_NAMED, "rise").to_dict("records")
    ]
    if parts:
        worst = risen.nlargest(1, "rise").iloc[0].to_dict()
        yield Finding(
            f"A {shift} shift of radius {radius:g} raises the risk most for {', '.join(parts)}.",
            min(share.max(), 1),
            f"{shift} shift",
            f"A {shift} shift of radius {radius:g} hurts {worst['group']} most: its mean squared "
            f"error rises from {round(worst['nominal_risk'], 6):.2g} to "
            + worst_risk_text(worst, f"{worst['worst_risk']:.3g}")
            + ".",
        )


def _everyday(results: Results) -> Iterator[Figure]:
    if (table := results.tables.get("everyday_shift")) is not None:
        data = pooled(table, ["group", "shift"], ["risk"])
        matrix = data.pivot_table("risk", "shift", "group", sort=False)
        panels = [
            heat_panel(matrix.iloc[:, start : start + 7], ("Mean squared error", "", ""))
            for start in range(0, matrix.shape[1], 7)
        ]
        caption = "Risk under named shifts, after Garg et al. (2022). The CSV has 95% intervals."
        yield Figure("everyday_shift", "Everyday shifts", caption, data, panels)
    if (table := results.tables.get("resemblance")) is not None:
        data = pooled(table, ["group", "reference"], ["distance"])
        matrix = data.pivot_table("distance", "group", "reference", sort=False)
        panel = heat_panel(matrix, ("Squared distance", "", ""))
        caption = (
            "The mean squared distance to the predictions of ridge and of one gradient step, "
            "each at its best setting."
        )
        yield Figure("resemblance", "Which algorithm is it?", caption, data, [panel])


def _safe_radius(radii: pd.DataFrame) -> Iterator[Figure | Finding]:
    for varied, label in (("width", "Total width m"), ("heads", "Heads, at a fixed total width")):
        if not (layers := laws.comparable_layers(radii, varied)).empty:
            layers["head_width"] = layers["width"] / layers["heads"]
            data = pooled(layers, ["method", varied, "head_width"], ["safe_radius"])
            data["search"] = data["method"].map(method_name)
            labels = ("Safe radius", label, _RADIUS)
            panel = line_panel(data, varied, "safe_radius", "search", labels)
            panel.axes[0].set_ylim(0, 1.1 * panel.axes[0].get_ylim()[1])
            caption = (
                f"The radius at which risk has risen by {layers['tolerated_rise'].max():g}. "
                f"Where it is found by search, the true one may be smaller. {INTERVALS}"
            )
            title = f"Safe radius against {varied}"
            yield Figure(f"safe_radius_by_{varied}", title, caption, data, [panel])
    for method, rows in radii.groupby("method", sort=False):
        means = rows.groupby("group")["safe_radius"].mean()
        ends = [
            hedged(f"{means[group]:.3g} for {group}", method == "exact", "at most")
            for group in dict.fromkeys([means.idxmin(), means.idxmax()])
        ]
        unbounded = " Where no finite worst case is known, it may be 0."
        yield Finding(
            f"For a rise in risk of {rows['tolerated_rise'].max():g}, the safe radius by the "
            f"method {method_name(str(method))}{'' if method in WHOLE_BALL else ','} is "
            f"{', and '.join(ends)}.{unbounded if rows['unbounded'].any() else ''}",
            min((rows["tolerated_rise"] / rows["dimension"]).max(), 1),
        )


def _examples_needed(examples: pd.DataFrame) -> Iterator[Figure | Finding]:
    data = pooled(examples, ["subject", "radius"], ["examples_needed"])
    labels = ("Examples needed", _RADIUS, "Examples")
    panel = line_panel(data, "radius", "examples_needed", "subject", labels)
    caption = (
        "Examples that hold the worst risk to the nominal risk of the baseline length. A line ends "
        "where no number up to the limit is enough. Where the worst risk is found by search, more "
        f"may be needed. {INTERVALS}"
    )
    yield Figure("examples_needed", "Examples needed against radius", caption, data, [panel])
    beyond = examples[examples["examples_needed"].isna()]
    for subject, rows in beyond.groupby("subject", sort=False):
        yield Finding(
            f"For {subject}, no number of examples up to {rows['limit'].max()} is enough from "
            f"radius {rows['radius'].min():g}.",
            len(rows) / (examples["subject"] == subject).sum(),
        )


def law_findings(results: Results) -> Iterator[Finding]:
    """How far a fitted exponent is from the paper's. laws.csv has the rest of each fit."""
    for row in laws.laws_table(results).iloc:
        if row["law"] in laws.EXPONENTS and not row["group"].endswith(NOT_LEARNT_MARK):
            claimed = laws.EXPONENTS[row["law"]]
            what = row["law"].replace("_", " ").capitalize()
            yield Finding(
                f"{what} ({row['subject']}) has the exponent "
                f"{with_interval(row, 'exponent', '{:.2f}'.format)}; Zhang claims {claimed:g}.",
                min(abs(row["exponent"] / claimed - 1), 1),
                row["law"],
                f"{_LAWS_IN_WORDS[row['law']]} to the power {row['exponent']:.2f}, where Zhang "
                f"claims {claimed:g}. That is for {row['subject']}.",
            )


def text_section(results: Results) -> Iterator[Figure | Finding]:
    if (table := results.tables.get("text")) is None:
        return
    data = pooled(table, ["width", "direction", "radius"], ["accuracy", "risk"])
    data["head"] = "m = " + data["width"].astype(str)
    panels = []
    for metric, label in (("accuracy", "Accuracy"), ("risk", "Mean squared error")):
        labels = (label, _RADIUS, label)
        log = metric == "risk"
        panels.append(line_panel(data, "radius", metric, "head", labels, dash="direction", log=log))
    caption = (
        "Every embedding is moved by one vector of length ρ: in a random direction, as in the "
        "paper, or in the one found to raise the validation risk most. Intervals are 95%, over "
        "seeds."
    )
    yield Figure("text_shift", "Text classification under shift", caption, data, panels)
    accuracy = table.groupby(["radius", "direction"])["accuracy"].mean()
    least = table["radius"].min()
    most = table["radius"].max()
    yield Finding(
        f"Averaged over the heads, accuracy is {accuracy[least, 'random']:.1%} at radius "
        f"{least:g}. At radius {most:g} it is {accuracy[most, 'random']:.1%} in a random "
        f"direction and {accuracy[most, 'worst']:.1%} in the worst one found.",
        accuracy.max() - accuracy.min(),
        "text",
    )


def section(results: Results) -> Iterator[Figure | Finding]:
    for table, of in (("shift", "weights"), ("feature_shift", "features")):
        if not (shifts := results.described(table)).empty:
            yield from _worst_risk(shifts, of)
    if not (radii := results.described("safe_radius")).empty:
        yield from _safe_radius(radii)
    if not (examples := laws.examples_table(results)).empty:
        yield from _examples_needed(examples)
    yield from _everyday(results)
