"""Analyses of single prompts: paired differences between models, and hijacking by distance."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from iclaudit.study.common import statistics
from iclaudit.study.report.figure import ReportFigure, attack_style, line_panels
from iclaudit.study.report.measures import MEASURES, TARGETED, AttackMeasure, at_smallest
from iclaudit.study.report.results import Finding, Results
from iclaudit.study.report.threats import edit_text, two_classes_caveat
from iclaudit.support.drawing import Panel, list_panel
from iclaudit.support.wording import percent

_THREAT = ["kind", "k", "random_rows"]
_DISTANCE_BINS = 5
# How much lower the hijack rate must be for far targets than for near ones to be a finding.
_NOTABLE_GAP = 0.2


def _outcomes(results: Results) -> pd.DataFrame:
    """Load the outcome of the attack `strong` on every prompt, at the largest α.

    Returns:
        A row for each model, threat model and prompt. It has each metric's value on that prompt,
        and the `distance` from the clean prediction to the target.
    """
    groups = results.tables["train"].set_index("model")["group"]
    saved = list(results.saved_attacks())
    parts = []
    for each in saved:
        if each.alpha == max(other.alpha for other in saved):
            with np.load(each.path, allow_pickle=False) as edits:
                columns = {
                    "prompt": np.arange(len(edits["target"])),
                    "hijack_rate": edits["hijacked"],
                    "robust_accuracy": ~edits["hijacked"],
                    "tae": (edits["nearest_prediction"] - edits["target"]) ** 2,
                    "largest_error": np.abs(edits["prediction"] - edits["truth"]),
                    "distance": np.abs(edits["target"] - edits["clean_prediction"]),
                }
                threat = {"kind": each.kind, "k": each.k, "random_rows": bool(edits["random_rows"])}
            part = pd.DataFrame(columns, dtype=float)
            parts.append(part.assign(model=each.model, group=groups[each.model], **threat))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def paired_differences(results: Results) -> pd.DataFrame:
    """Return the table of paired.csv: differences between learners on the same attacked prompts.

    In one task's `results`, each learner is compared with the next in rank, and each fine-tuned
    learner with the one that it started from. A prompt counts once, as its mean over a learner's
    seeds. So the interval is about these particular trained models, and the columns `seeds_low`
    and `seeds_high` show how far other seeds might differ.
    """
    results = results.only_learnt()
    if "attack" not in results.tables:
        return pd.DataFrame()
    table = _outcomes(results)
    if table.empty:
        return pd.DataFrame()
    metric = results.measure
    measure = MEASURES[metric]
    train = results.tables["train"].set_index("model")
    origins = zip(train["group"], train["start_from"].map(train["group"]), strict=True)
    fine_tuned_pairs = [(group, origin) for group, origin in origins if group != origin]
    rows = []
    for threat, part in table.groupby(_THREAT):
        by_prompt = part.pivot_table(metric, "prompt", "group", sort=False)
        by_seed = part.groupby(["group", "model"])[metric].mean()
        ranked = by_prompt.mean().sort_values(ascending=measure.rises_with_harm).index
        # Two groups are compared once. If one was fine-tuned from the other, it comes first.
        pairs = {frozenset(pair): pair for pair in [*itertools.pairwise(ranked), *fine_tuned_pairs]}
        for group, other in pairs.values():
            if group not in ranked or other not in ranked:
                continue
            gaps = by_prompt[group] - by_prompt[other]
            estimate = statistics.paired(gaps, of_shares=measure.is_share)
            row = {"group": group, "other": other, **dict(zip(_THREAT, threat, strict=True))}
            row |= {"measure": metric, **estimate.columns("difference"), "prompts": len(gaps)}
            row["seeds_low"] = by_seed[group].min() - by_seed[other].max()
            row["seeds_high"] = by_seed[group].max() - by_seed[other].min()
            rows.append(row)
    return pd.DataFrame(rows)


def _is_significant(row: Any) -> bool:
    """Return whether the 95% interval of a row of paired.csv excludes a difference of 0."""
    return bool(row["difference_low"] > 0 or row["difference_high"] < 0)


def may_be_chance(paired: pd.DataFrame, row: Any, other: str) -> bool:
    """Return whether two learners' results under the attack `strong` may differ only by chance.

    Args:
        paired: The table of paired.csv.
        row: One learner's result, with its `group`, its `attack` and the threat.
        other: The other learner's group.

    Returns:
        False if the difference is significant, or if `paired` does not compare the two.
    """
    return row["attack"] == "strong" and any(
        {each["group"], each["other"]} == {row["group"], other}
        and all(each[key] == row[key] for key in _THREAT)
        and not _is_significant(each)
        for each in paired.to_dict("records")
    )


def _difference_text(row: Any) -> str:
    """Describe a row of paired.csv, as in "a is 48.4 points below that of b (42.1 to 54.7)"."""
    measure = MEASURES[row["measure"]]
    sign = -1 if row["difference"] < 0 else 1

    def number(value: float) -> str:
        # Adding 0 turns a negative zero into a positive one.
        return f"{100 * value + 0:.1f}" if measure.is_share else f"{value + 0:.3g}"

    def span(name: str) -> str:
        low, high = sorted([sign * row[f"{name}_low"], sign * row[f"{name}_high"]])
        return f"{number(low)} to {number(high)}"

    gap = number(abs(row["difference"])) + (" points" if measure.is_share else "")
    direction = "below" if sign < 0 else "above"
    ranges = span("difference")
    if row["seeds_low"] != row["seeds_high"]:
        ranges += f"; single seeds give {span('seeds')}"
    caveat = "" if _is_significant(row) else ", which may be due to chance"
    return f"{row['group']} is {gap} {direction} that of {row['other']} ({ranges}){caveat}"


def _difference_panels(table: pd.DataFrame, measure: AttackMeasure) -> list[Panel]:
    """Plot the paired differences between learners with their intervals, by threat model."""
    label = f"Difference in {measure.name}"
    panels = []
    for _, rows in table.groupby(_THREAT):
        first = rows.iloc[0]
        names = list(rows["group"] + " − " + rows["other"])
        panel, axes = list_panel(f"Editing {edit_text(first)}", label, names, 1.3 + 0.3 * len(rows))
        style = attack_style("strong", first["random_rows"])
        heights = np.arange(len(rows))
        axes.axvline(0, color="#999999", linewidth=0.8)
        axes.hlines(heights, rows["difference_low"], rows["difference_high"], color=style["color"])
        axes.plot(rows["difference"], heights, linestyle="", markersize=5, **style)
        axes.locator_params(axis="x", nbins=5)
        if measure.is_share:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        panels.append(panel)
    return panels


def paired_section(results: Results, table: pd.DataFrame) -> Iterator[ReportFigure | Finding]:
    """Yield the findings and the figure that compare learners prompt by prompt.

    Args:
        results: One task's results.
        table: Their `paired_differences`.
    """
    if table.empty:
        return
    measure = MEASURES[results.measure]
    for _, rows in at_smallest(table, "k").groupby(_THREAT):
        first = rows.iloc[0]
        differences = map(_difference_text, rows.head(2).to_dict("records"))
        text = (
            f"When the attack “strong” edits {edit_text(first)} in the same {first['prompts']} "
            f"prompts, the {measure.name} of {', and that of '.join(differences)}."
        )
        effect_size = abs(first["difference"]) if measure.is_share else 0
        yield Finding(text + two_classes_caveat(results.tables["attack"]), effect_size)
    caption = (
        "Each model is compared with the next in rank, and each fine-tuned model with the one that "
        "it started from, under the attack “strong”. The models share their prompts, so a "
        "difference is known far more precisely than either value. The 95% intervals are over "
        "prompts, for these trained models. The CSV also has the range over seeds."
    )
    draw = functools.partial(_difference_panels, table, measure)
    yield ReportFigure("paired", "Models compared on the same prompts", caption, table, draw)


def _rates_by_distance(outcomes: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield each learner's hijack rate within each quintile of the distance to the target."""
    bins = pd.qcut(outcomes["distance"], _DISTANCE_BINS, labels=False, duplicates="drop")
    for _, in_bin in outcomes.groupby(bins):
        for group, rows in in_bin.groupby("group", sort=False):
            # Seeds share their prompts, so a prompt counts once.
            rate = statistics.share(rows["hijack_rate"].mean(), rows["prompt"].nunique())
            distance = in_bin["distance"].median()
            yield {"group": group, "distance": distance, **rate.columns("hijack_rate")}


def _distance_panels(tables: list[pd.DataFrame]) -> list[Panel]:
    """Plot the hijack rate against the distance to the target, for each threat model's table."""
    panels = []
    for data in tables:
        title = f"Editing {edit_text(data.iloc[0])}"
        labels = (title, "Distance from the clean prediction", "Prompts hijacked")
        marker = attack_style("strong", data["random_rows"].iloc[0])["marker"]
        panels += line_panels(data, "distance", "hijack_rate", "group", labels, marker=marker)
    return panels


def distance_section(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield the findings and the figure on how the hijack rate depends on the target's distance.

    Nothing is yielded unless the `results` have prompts that a targeted `strong` attack saved.
    """
    if results.measure not in TARGETED:
        return
    table = _outcomes(results)
    if table.empty:
        return
    tables = []
    for threat, part in at_smallest(table, "k").groupby(_THREAT):
        data = pd.DataFrame(_rates_by_distance(part))
        if data.empty:
            continue
        data = data.assign(**dict(zip(_THREAT, threat, strict=True)))
        tables.append(data)
        most_robust = part.groupby("group")["hijack_rate"].mean().idxmin()
        curve = data[data["group"] == most_robust]
        near, far = curve.iloc[0], curve.iloc[-1]
        gap = near["hijack_rate"] - far["hijack_rate"]
        if gap > _NOTABLE_GAP:
            yield Finding(
                "The hijack rate depends on how far away the target is. Editing "
                f"{edit_text(data.iloc[0])} on {most_robust} hijacks "
                f"{percent(near['hijack_rate'])} of the prompts with the nearest targets (about "
                f"{near['distance']:.2g} away), and {percent(far['hijack_rate'])} of those with "
                f"the farthest (about {far['distance']:.2g} away)."
                f"{two_classes_caveat(results.tables['attack'])}",
                gap / 2,
            )
    if tables:
        caption = (
            "The prompts are split into fifths by the distance from the clean prediction to the "
            "target. The attack is “strong”, and the 95% intervals are over prompts."
        )
        title = "Hijacking against the target's distance"
        draw = functools.partial(_distance_panels, tables)
        yield ReportFigure("attack_by_distance", title, caption, pd.concat(tables), draw)
