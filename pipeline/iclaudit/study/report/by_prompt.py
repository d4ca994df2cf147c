"""What only the single prompts show: paired differences, and the rate against the distance."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from iclaudit.study.common import statistics
from iclaudit.study.report.figure import Figure, attack_look, line_panels
from iclaudit.study.report.measures import MEASURES, TARGETED, at_smallest
from iclaudit.study.report.results import Finding, Results
from iclaudit.study.report.threats import classes_text, edit_text
from iclaudit.support.drawing import list_panel
from iclaudit.support.wording import percent

_CELL = ["kind", "k", "random_rows"]
_BINS = 5


def outcomes(results: Results) -> pd.DataFrame:
    """A row for each model, cell and prompt, under `strong` at the largest α."""
    groups = results.tables["train"].set_index("model")["group"]
    saved = list(results.saved())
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
                cell = {"kind": each.kind, "k": each.k, "random_rows": bool(edits["random_rows"])}
            part = pd.DataFrame(columns, dtype=float)
            parts.append(part.assign(model=each.model, group=groups[each.model], **cell))
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()


def paired(results: Results) -> pd.DataFrame:
    """Each group against the next in rank, and a fine-tuned one against that which it began from.

    A prompt counts once, as its mean over a group's seeds. So the interval is about these trained
    models, and `seeds_low` and `seeds_high` show how far other seeds might differ.
    """
    results = results.learnt()
    if "attack" not in results.tables or (table := outcomes(results)).empty:
        return pd.DataFrame()
    name = results.measure
    train = results.tables["train"].set_index("model")
    origins = zip(train["group"], train["start_from"].map(train["group"]), strict=True)
    tuned = [pair for pair in origins if pair[0] != pair[1]]
    rows = []
    for cell, part in table.groupby(_CELL):
        by_prompt = part.pivot_table(name, "prompt", "group", sort=False)
        by_seed = part.groupby(["group", "model"])[name].mean()
        ranked = by_prompt.mean().sort_values(ascending=MEASURES[name].rises_with_harm).index
        pairs = {frozenset(pair): pair for pair in [*itertools.pairwise(ranked), *tuned]}
        for group, other in (pair for pair in pairs.values() if set(pair) <= set(ranked)):
            gaps = by_prompt[group] - by_prompt[other]
            estimate = statistics.paired(gaps, of_shares=MEASURES[name].is_share)
            row = {"group": group, "other": other, **dict(zip(_CELL, cell, strict=True))}
            row |= {"measure": name, **estimate.columns("difference"), "prompts": len(gaps)}
            row["seeds_low"] = by_seed[group].min() - by_seed[other].max()
            row["seeds_high"] = by_seed[group].max() - by_seed[other].min()
            rows.append(row)
    return pd.DataFrame(rows)


def _difference(row: Any) -> str:
    """As in "hardened is 48.4 points below that of plain (42.1 to 54.7)"."""
    measure = MEASURES[row["measure"]]
    sign = -1 if row["difference"] < 0 else 1

    def span(name: str) -> str:
        return " to ".join(
            map(size, sorted(sign * row[f"{name}_{end}"] for end in ("low", "high")))
        )

    def size(value: float) -> str:
        return f"{100 * value + 0:.1f}" if measure.is_share else f"{value + 0:.3g}"

    gap = size(abs(row["difference"])) + (" points" if measure.is_share else "")
    text = f"{row['group']} is {gap} {'below' if sign < 0 else 'above'} that of {row['other']}"
    seeds = f"; single seeds give {span('seeds')}" if row["seeds_low"] != row["seeds_high"] else ""
    is_clear = row["difference_low"] > 0 or row["difference_high"] < 0
    return f"{text} ({span('difference')}{seeds}){'' if is_clear else ', which may be chance'}"


def differences(results: Results) -> Iterator[Figure | Finding]:
    if (table := paired(results)).empty:
        return
    measure = MEASURES[results.measure]
    label = f"Difference in {measure.name}"
    panels = []
    for _, rows in table.groupby(_CELL):
        first = rows.iloc[0]
        title = f"Editing {edit_text(first)}"
        names = list(rows["group"] + " − " + rows["other"])
        panel, axes = list_panel(title, label, names, 1.3 + 0.3 * len(rows))
        look = attack_look("strong", first["random_rows"])
        places = np.arange(len(rows))
        axes.axvline(0, color="#999999", linewidth=0.8)
        axes.hlines(places, rows["difference_low"], rows["difference_high"], color=look["color"])
        axes.plot(rows["difference"], places, linestyle="", markersize=5, **look)
        axes.locator_params(axis="x", nbins=5)
        if measure.is_share:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        panels.append(panel)
        if first["k"] == table["k"].min():
            text = (
                f"On the same {first['prompts']} prompts, with strong editing "
                f"{edit_text(first)}, the "
                f"{measure.name} of {', and that of '.join(map(_difference, rows.iloc[:2].iloc))}."
            )
            size = abs(first["difference"]) if measure.is_share else 0
            yield Finding(text + classes_text(results.tables["attack"]), size)
    caption = (
        "Under the strong attack, each model against the next in rank, and a fine-tuned one "
        "against its start. They share their prompts, so a difference is far surer than either "
        "figure. Intervals are 95%, over prompts, for these trained models. The CSV has the "
        "range over seeds."
    )
    yield Figure("paired", "Models compared on the same prompts", caption, table, panels)


def _by_distance(part: pd.DataFrame) -> Iterator[dict[str, Any]]:
    bins = pd.qcut(part["distance"], _BINS, labels=False, duplicates="drop")
    for _, near in part.groupby(bins):
        for group, rows in near.groupby("group", sort=False):
            # Seeds share their prompts, so a prompt counts once.
            rate = statistics.share(rows["hijack_rate"].mean(), rows["prompt"].nunique())
            distance = near["distance"].median()
            yield {"group": group, "distance": distance, **rate.columns("hijack_rate")}


def against_distance(results: Results) -> Iterator[Figure | Finding]:
    if results.measure not in TARGETED or (table := outcomes(results)).empty:
        return
    panels, parts = [], []
    for cell, part in at_smallest(table, "k").groupby(_CELL):
        if (data := pd.DataFrame(_by_distance(part))).empty:
            continue
        data = data.assign(**dict(zip(_CELL, cell, strict=True)))
        parts.append(data)
        edit = edit_text(data.iloc[0])
        labels = (f"Editing {edit}", "Distance from the clean prediction", "Prompts hijacked")
        marker = attack_look("strong", data["random_rows"].iloc[0])["marker"]
        panels += line_panels(data, "distance", "hijack_rate", "group", labels, marker=marker)
        hardest = part.groupby("group")["hijack_rate"].mean().idxmin()
        near, far = data[data["group"] == hardest].iloc[[0, -1]].iloc
        if (gap := near["hijack_rate"] - far["hijack_rate"]) > 0.2:
            yield Finding(
                f"The rate depends on how far the target is. Editing {edit} on {hardest} hijacks "
                f"{percent(near['hijack_rate'])} of the nearest targets, about "
                f"{near['distance']:.2g} away, and {percent(far['hijack_rate'])} of the farthest, "
                f"about {far['distance']:.2g} away.{classes_text(results.tables['attack'])}",
                gap / 2,
            )
    if panels:
        caption = (
            "The strong attack, on each fifth of the prompts by the distance of their target. "
            "Intervals are 95%, over prompts."
        )
        title = "Hijacking against the target's distance"
        yield Figure("attack_by_distance", title, caption, pd.concat(parts), panels)
