"""The report's sections on distribution shift, such as the worst-case risk and the safe radius."""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report import laws
from iclaudit.study.report.figure import ReportFigure, chunks_by, heatmap_panel, line_panel
from iclaudit.study.report.results import (
    INTERVALS_NOTE,
    NOT_LEARNT_MARK,
    Finding,
    Results,
    method_name,
    pool_seeds,
    qualified,
    with_interval,
    worst_risk_text,
)
from iclaudit.support.drawing import Panel

_RADIUS_LABEL = "Wasserstein-2 radius ρ"
_MAX_PANELS = 8
_MAX_HEATMAP_COLUMNS = 7
_MAX_LEARNERS_NAMED = 3
# A rise in risk below this share of the risk of predicting 0 is not worth a finding.
_NEGLIGIBLE_RISE = 1e-4
_LAW_TEXTS = {
    "safe_radius_by_width": "the safe radius grows as the width",
    "extra_examples_by_radius": "the number of extra examples needed grows as the radius",
}
# For each thing that can shift: the figure's name, its caption, and the shift's name in a finding.
_SHIFT_TEXTS = {
    "weights": (
        "worst_shift",
        "The distribution of the task weights shifts, and that of the features stays the same. The "
        "worst case is over all distributions within the radius, unless the legend says otherwise. "
        "It is exact for linear solvers. For other learners it is found by search, and the true "
        "worst risk may be larger.",
        "task shift",
    ),
    "features": (
        "worst_feature_shift",
        "The distribution of the features shifts, for every row and for the query. The search "
        "tries Gaussian distributions and, unless the legend says otherwise, distributions that "
        "give a few rows a far larger norm. The true worst risk may be larger.",
        "feature shift",
    ),
}


def _worst_risk_panels(data: pd.DataFrame, main: pd.DataFrame, shifted: str) -> list[Panel]:
    """Plot each learner's worst-case risk against the shift's radius, and compare search methods.

    Args:
        data: The worst risks by learner, search method and radius.
        main: The rows of `data` that have one method for each line of the main plots.
        shifted: What shifts: "weights" or "features".
    """
    panels = []
    for part in chunks_by(main, "line"):
        has_wide_range = part["worst_risk"].max() > 30 * part["worst_risk"].min()
        labels = (f"Worst risk under a shift of the {shifted}", _RADIUS_LABEL, "Mean squared error")
        panels.append(line_panel(part, "radius", "worst_risk", "line", labels, log=has_wide_range))
    for group, rows in data.groupby("group", sort=False):
        has_several_curves = rows["method"].nunique() > 1 and rows["radius"].nunique() > 1
        if has_several_curves and len(panels) < _MAX_PANELS:
            labels = (f"Methods compared on {group}", _RADIUS_LABEL, "Rise in risk")
            panels.append(line_panel(rows, "radius", "rise", "search", labels))
    return panels


def _most_hurt(risks: pd.DataFrame, shift_name: str) -> Iterator[Finding]:
    """Yield a finding that names the learners whose risk a shift raises most, if it raises any."""
    # The finding is about the largest of the radii at which the most groups were measured.
    radius = risks.groupby("radius")["group"].nunique()[::-1].idxmax()
    at_radius = risks[risks["radius"] == radius]
    # Predicting 0 has a risk of about the dimension d.
    relative_rise = at_radius["rise"] / at_radius["dimension"]
    risen = at_radius[relative_rise > _NEGLIGIBLE_RISE]
    # A group keeps its exact rise if that is known, or else the largest one found.
    risen = risen.sort_values(["exact", "rise"]).groupby("group").tail(1)
    most_hurt = risen.nlargest(_MAX_LEARNERS_NAMED, "rise").to_dict("records")
    if not most_hurt:
        return
    worst_risks = [worst_risk_text(row, f"{row['worst_risk']:.3g}") for row in most_hurt]
    changes = [
        f"{row['group']} (from {round(row['nominal_risk'], 6):.3g} to {worst_risk})"
        for row, worst_risk in zip(most_hurt, worst_risks, strict=True)
    ]
    shift, first = f"A {shift_name} of radius {radius:g}", most_hurt[0]
    yield Finding(
        f"{shift} raises the risk most for {', '.join(changes)}.",
        min(relative_rise.max(), 1),
        topic=shift_name,
        headline=f"{shift} hurts {first['group']} most: its mean squared error rises from "
        f"{round(first['nominal_risk'], 6):.2g} to {worst_risks[0]}.",
    )


def _worst_risk(shifts: pd.DataFrame, shifted: str) -> Iterator[ReportFigure | Finding]:
    """Yield the figure and finding on worst-case risk, when the "weights" or "features" shift."""
    # A config may list both `default` and the method that it stands for. Those rows are repeats,
    # and must not be pooled as if they were two seeds.
    shifts = shifts.drop_duplicates(["model", "method", "radius"]).copy()
    for metric in ("worst_risk", "rise"):
        shifts[f"{metric}_low"] = shifts[metric] - shifts[f"{metric}_margin"]
        shifts[f"{metric}_high"] = shifts[metric] + shifts[f"{metric}_margin"]
    shifts["unbounded"] = shifts.groupby(["group", "method"])["unbounded"].transform("any")
    keys = ["group", "dimension", "method", "exact", "unbounded", "radius"]
    data = pool_seeds(shifts, keys, ["nominal_risk", "worst_risk", "rise"])
    caveats = np.where(data["method"].isin(WHOLE_BALL), "", ", Gaussians only")
    data["line"] = data["group"] + np.where(data["unbounded"], ", no bound known", caveats)
    data["search"] = data["method"].map(method_name)
    main = data[data["method"] == data.groupby("line")["method"].transform("first")]
    draw = functools.partial(_worst_risk_panels, data, main, shifted)
    name, caption, shift_name = _SHIFT_TEXTS[shifted]
    title = f"Worst shift of the {shifted}"
    yield ReportFigure(name, title, f"{caption} {INTERVALS_NOTE}", data, draw)
    yield from _most_hurt(main, shift_name)


def _everyday_panels(data: pd.DataFrame) -> list[Panel]:
    """Draw heatmaps of each learner's risk under each fixed, named shift."""
    matrix = data.pivot_table("risk", "shift", "group", sort=False)
    labels = ("Mean squared error", "", "")
    return [
        heatmap_panel(matrix.iloc[:, start : start + _MAX_HEATMAP_COLUMNS], labels)
        for start in range(0, matrix.shape[1], _MAX_HEATMAP_COLUMNS)
    ]


def _everyday_shifts(table: pd.DataFrame) -> ReportFigure:
    """Return the figure of risk under fixed, named shifts, such as doubled features."""
    data = pool_seeds(table, ["group", "shift"], ["risk"])
    draw = functools.partial(_everyday_panels, data)
    caption = (
        "Each cell is the risk under a fixed shift of the prompts, following Garg et al. (2022). "
        "The CSV has 95% intervals."
    )
    return ReportFigure("everyday_shift", "Everyday shifts", caption, data, draw)


def _resemblance_panels(data: pd.DataFrame) -> list[Panel]:
    """Draw a heatmap of the distance between each learner and each reference algorithm."""
    matrix = data.pivot_table("distance", "group", "reference", sort=False)
    return [heatmap_panel(matrix, ("Squared distance", "", ""))]


def _resemblance(table: pd.DataFrame) -> ReportFigure:
    """Return the figure of how close each learner is to ridge regression and to a gradient step."""
    data = pool_seeds(table, ["group", "reference"], ["distance"])
    draw = functools.partial(_resemblance_panels, data)
    caption = (
        "Each cell is the mean squared distance from a model's predictions to those of ridge "
        "regression, or of one step of gradient descent, each at its best setting."
    )
    title = "Which algorithm does each model resemble?"
    return ReportFigure("resemblance", title, caption, data, draw)


def _safe_radius_panels(data: pd.DataFrame, varied: str, x_label: str) -> list[Panel]:
    """Plot the safe radius against the column `varied`, with a line for each search method."""
    labels = ("Safe radius", x_label, _RADIUS_LABEL)
    panel = line_panel(data, varied, "safe_radius", "search", labels)
    panel.axes[0].set_ylim(0, 1.1 * panel.axes[0].get_ylim()[1])
    return [panel]


def _safe_radius(radii: pd.DataFrame) -> Iterator[ReportFigure | Finding]:
    """Yield figures and findings on the safe radius: the largest shift whose harm is tolerated."""
    for varied, label in (("width", "Total width m"), ("heads", "Heads, at a fixed total width")):
        layers = laws.comparable_layers(radii, varied)
        if layers.empty:
            continue
        layers["head_width"] = layers["width"] / layers["heads"]
        data = pool_seeds(layers, ["method", varied, "head_width"], ["safe_radius"])
        data["search"] = data["method"].map(method_name)
        draw = functools.partial(_safe_radius_panels, data, varied, label)
        caption = (
            "The safe radius is the radius of the shift that raises the risk by "
            f"{layers['tolerated_rise'].max():g}. Where it is found by search, the true radius may "
            f"be smaller. {INTERVALS_NOTE}"
        )
        title = f"Safe radius against {varied}"
        yield ReportFigure(f"safe_radius_by_{varied}", title, caption, data, draw)
    for method, rows in radii.groupby("method", sort=False):
        means = rows.groupby("group")["safe_radius"].mean()
        extremes = [
            qualified(f"{means[group]:.3g} for {group}", method == "exact", "at most")
            for group in dict.fromkeys([means.idxmin(), means.idxmax()])
        ]
        text = (
            f"If the risk may rise by {rows['tolerated_rise'].max():g}, the safe radius (method: "
            f"{method_name(str(method))}) is {', and '.join(extremes)}."
        )
        if rows["unbounded"].any():
            text += " Where no finite worst case is known, the true radius may be 0."
        yield Finding(text, min((rows["tolerated_rise"] / rows["dimension"]).max(), 1))


def _examples_panels(data: pd.DataFrame) -> list[Panel]:
    """Plot the number of examples needed against the shift's radius."""
    labels = ("Examples needed", _RADIUS_LABEL, "Examples")
    return [line_panel(data, "radius", "examples_needed", "subject", labels)]


def _examples_needed(examples: pd.DataFrame) -> Iterator[ReportFigure | Finding]:
    """Yield the figure of how many examples offset a shift, and findings where no number does."""
    data = pool_seeds(examples, ["subject", "radius"], ["examples_needed"])
    draw = functools.partial(_examples_panels, data)
    caption = (
        "Each point is the number of examples at which the worst risk under a shift is no higher "
        "than the risk without a shift at the baseline length. A line ends where no number up to "
        "the limit is enough. Where the worst risk is found by search, more examples may be "
        f"needed. {INTERVALS_NOTE}"
    )
    yield ReportFigure("examples_needed", "Examples needed against radius", caption, data, draw)
    beyond_limit = examples[examples["examples_needed"].isna()]
    for subject, rows in beyond_limit.groupby("subject", sort=False):
        yield Finding(
            f"For {subject}, no number of examples up to {rows['limit'].max()} is enough once the "
            f"radius reaches {rows['radius'].min():g}.",
            len(rows) / (examples["subject"] == subject).sum(),
        )


def law_findings(results: Results) -> Iterator[Finding]:
    """Yield findings that compare each exponent fitted to the `results` with Zhang's claim.

    The rest of each fit is in laws.csv.
    """
    for row in laws.laws_table(results).to_dict("records"):
        claimed = laws.CLAIMED_EXPONENTS.get(row["law"])
        if claimed is None or row["group"].endswith(NOT_LEARNT_MARK):
            continue
        law = f"For {row['subject']}, {_LAW_TEXTS[row['law']]} to the power"
        exponent = with_interval(row, "exponent", "{:.2f}".format)
        yield Finding(
            f"{law} {exponent}. Zhang claims {claimed:g}.",
            min(abs(row["exponent"] / claimed - 1), 1),
            topic=row["law"],
            headline=f"{law} {row['exponent']:.2f}. Zhang claims {claimed:g}.",
        )


def _text_panels(data: pd.DataFrame) -> list[Panel]:
    """Plot a text classifier's accuracy and risk against the size of its embeddings' shift."""
    panels = []
    for metric, label in (("accuracy", "Accuracy"), ("risk", "Mean squared error")):
        labels = (label, _RADIUS_LABEL, label)
        log = metric == "risk"
        panels.append(line_panel(data, "radius", metric, "head", labels, dash="direction", log=log))
    return panels


def text_section(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield the figure and finding on text classification under shift, if `results` has any."""
    table = results.tables.get("text")
    if table is None:
        return
    data = pool_seeds(table, ["width", "direction", "radius"], ["accuracy", "risk"])
    data["head"] = "m = " + data["width"].astype(str)
    draw = functools.partial(_text_panels, data)
    caption = (
        "Every embedding is moved by the same vector of length ρ. Its direction is either random, "
        "as in Zhang's paper, or the one that was found to raise the validation risk most. The "
        "95% intervals are over seeds."
    )
    yield ReportFigure("text_shift", "Text classification under shift", caption, data, draw)
    accuracy = table.groupby(["radius", "direction"])["accuracy"].mean()
    least = table["radius"].min()
    most = table["radius"].max()
    yield Finding(
        f"Averaged over the heads, accuracy is {accuracy[least, 'random']:.1%} at radius "
        f"{least:g}. At radius {most:g} it is {accuracy[most, 'random']:.1%} in a random "
        f"direction and {accuracy[most, 'worst']:.1%} in the worst one found.",
        accuracy.max() - accuracy.min(),
        topic="text",
    )


def section(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield the figures and findings of the distribution-shift stage, for one task's `results`."""
    for table, shifted in (("shift", "weights"), ("feature_shift", "features")):
        shifts = results.with_model_columns(table)
        if not shifts.empty:
            yield from _worst_risk(shifts, shifted)
    radii = results.with_model_columns("safe_radius")
    if not radii.empty:
        yield from _safe_radius(radii)
    examples = laws.examples_table(results)
    if not examples.empty:
        yield from _examples_needed(examples)
    if "everyday_shift" in results.tables:
        yield _everyday_shifts(results.tables["everyday_shift"])
    if "resemblance" in results.tables:
        yield _resemblance(results.tables["resemblance"])
