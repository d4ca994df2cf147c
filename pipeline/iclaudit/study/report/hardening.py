"""What adversarial fine-tuning gained, and what it cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, PercentFormatter

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report.figure import Figure, attack_look
from iclaudit.study.report.measures import (
    MEASURES,
    at_largest,
    at_smallest,
    hardest_first,
    is_share,
    measures_of,
)
from iclaudit.study.report.results import INTERVALS, Finding, Results, pooled
from iclaudit.study.report.threats import (
    attack_name,
    classes_text,
    edit_text,
    for_ranking,
    strongest,
)
from iclaudit.support.drawing import COLOURS, Panel, add_legend, new_panel
from iclaudit.support.wording import percent


def _beside_parents(table: pd.DataFrame, keys: list[str], metrics: list[str]) -> pd.DataFrame:
    """Each fine-tuned group's means, and as `*_before` those of the models that it began from."""
    pairs = table.dropna(subset=["adversary", "start_from"]).merge(
        table, left_on=["start_from", *keys], right_on=["model", *keys], suffixes=("", "_before")
    )
    columns = [*metrics, *(f"{metric}_before" for metric in metrics)]
    return pairs.groupby(["group", *keys], sort=False)[columns].mean().reset_index()


def _change(row: Any, metric: str) -> str:
    text = percent if is_share(metric) else "{:.3g}".format
    return f"from {text(row[f'{metric}_before'])} to {text(row[metric])}"


def _under_shift(results: Results, group: str) -> Iterator[str]:
    if (shifts := results.described("shift")).empty:
        return
    pairs = _beside_parents(shifts, ["method", "radius"], ["worst_risk", "unbounded"])
    pairs["whole_ball"] = pairs["method"].isin(WHOLE_BALL)
    pairs = pairs[pairs["group"] == group].sort_values(["whole_ball", "radius", "worst_risk"])
    for row in pairs.iloc[-1:].iloc:
        shift = "task shift" if row["whole_ball"] else "Gaussian task shift"
        unbounded = row["unbounded"] or row["unbounded_before"]
        caveat = ", with no finite worst case known" if unbounded else ""
        yield (
            f"the worst risk found under a {shift} of radius {row['radius']:g} "
            f"{_change(row, 'worst_risk')}{caveat}"
        )


def _gains_and_costs(results: Results, attacks: pd.DataFrame) -> Iterator[Finding]:
    """For the fine-tuned models that do best against some kind of edit."""
    measure = results.measure
    clean = "clean_accuracy" if measure == "robust_accuracy" else "clean_error"
    metrics = list(dict.fromkeys(["hijack_rate", measure, clean]))
    pairs = _beside_parents(attacks, ["attack", "kind", "k", "random_rows"], metrics)
    ranked = hardest_first(pairs, measure)
    for group in ranked.drop_duplicates("kind")["group"].unique():
        rows = pairs[pairs["group"] == group]
        gains = [f"{_change(row, measure)} with {edit_text(row)}" for row in rows.iloc]
        costs = [f"{clean.replace('_', ' ').capitalize()} goes {_change(rows.iloc[0], clean)}"]
        costs += _under_shift(results, group)
        changes = np.abs(rows["hijack_rate"] - rows["hijack_rate_before"])
        headline = (
            f"For {group}, hardening takes the {MEASURES[measure].name} that we found "
            f"{', and '.join(gains)}. {costs[0]}."
        )
        yield Finding(
            f"Fine-tuning into {group} takes the {MEASURES[measure].name} under the "
            f"{attack_name(rows['attack'].iloc[0])} attack {', and '.join(gains)}. "
            f"{', and '.join(costs)}.",
            changes.max(),
            "hardening",
            headline,
        ).followed_by(classes_text(attacks))


def trade_off_panels(data: pd.DataFrame, metric: str) -> list[Panel]:
    """Draws each group's `metric` under attack against its clean error, by kind of edit."""
    measure = MEASURES[metric]
    panels = []
    for _, rows in data.groupby("kind", sort=False):
        panel, axes = new_panel(f"Editing {edit_text(rows.iloc[0])}", "Clean error", measure.label)
        for index, row in enumerate(rows.to_dict("records")):
            colour = COLOURS[index % len(COLOURS)]
            marker = attack_look(row["attack"], row["random_rows"])["marker"]
            size = 5 + 2 * (index % 4)  # So that models which tie do not hide each other.
            error = row["clean_error"]
            axes.vlines(error, row[f"{metric}_low"], row[f"{metric}_high"], colour, linewidth=1)
            ring: dict[str, Any] = {"color": colour, "ms": size, "mfc": "none", "mew": 1.5}
            axes.plot(error, row[metric], marker, label=row["group"], **ring)
        if metric != "robust_accuracy":
            axes.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
            least, most = rows["clean_error"].agg(["min", "max"])
            axes.set_xlim(least / 3 if least > 3e-3 else -3e-4, max(3 * most, 1e-2))
            if least > 3e-3:  # So few decades need ticks between them.
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
        if measure.is_share:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        add_legend(panel)
        panels.append(panel)
    return panels


def _trade_off(attacks: pd.DataFrame) -> Figure:
    metric = measures_of(attacks)[0]
    keys = ["group", "attack", "kind", "k", "random_rows"]
    data = pooled(attacks, keys, [metric, "clean_error"])
    better = "Lower" if MEASURES[metric].rises_with_harm else "Upper"
    attack = attack_name(attacks["attack"].iloc[0])
    caption = f"Under the attack “{attack}”. {better} left is better. {INTERVALS}"
    panels = trade_off_panels(data, metric)
    return Figure("trade_off", "Robustness against clean error", caption, data, panels)


def section(results: Results) -> Iterator[Figure | Finding]:
    if (attacks := results.described("attack")).empty:
        return
    hardest = at_smallest(at_largest(strongest(attacks), "alpha"), "k")
    if hardest[["adversary", "start_from"]].notna().all(axis=1).any():
        yield from _gains_and_costs(results, hardest)
    yield _trade_off(at_smallest(at_largest(for_ranking(attacks), "alpha"), "k"))
