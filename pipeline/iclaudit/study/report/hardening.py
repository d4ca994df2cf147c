"""The report's section on adversarial fine-tuning: the robustness gained and the accuracy lost."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.ticker import LogLocator, PercentFormatter

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report.figure import ReportFigure, attack_style
from iclaudit.study.report.measures import (
    MEASURES,
    at_largest,
    at_smallest,
    is_share,
    measures_of,
    most_robust_first,
)
from iclaudit.study.report.prompt_outcomes import may_be_chance, paired_differences
from iclaudit.study.report.results import INTERVALS_NOTE, Finding, Results, pool_seeds
from iclaudit.study.report.threats import (
    attack_name,
    edit_text,
    ranking_attack,
    strongest_attack,
    two_classes_caveat,
)
from iclaudit.support.drawing import COLOURS, Panel, add_legend, new_panel
from iclaudit.support.wording import percent


def _before_and_after(table: pd.DataFrame, keys: list[str], metrics: list[str]) -> pd.DataFrame:
    """Return the mean `metrics` of adversarially fine-tuned learners, before and after fine-tuning.

    There is a row for each such learner and each value of the `keys`. The columns
    `{metric}_before` hold the values of the models that it started from, and `group_before` names
    their group.
    """
    pairs = table.dropna(subset=["adversary", "start_from"]).merge(
        table, left_on=["start_from", *keys], right_on=["model", *keys], suffixes=("", "_before")
    )
    columns = [*metrics, *(f"{metric}_before" for metric in metrics)]
    return pairs.groupby(["group", "group_before", *keys], sort=False)[columns].mean().reset_index()


def _change_text(row: Any, metric: str) -> str:
    """Describe how fine-tuning changed a `metric`, as in "from 78% to 20%"."""
    before, after = row[f"{metric}_before"], row[metric]
    if is_share(metric):
        return f"from {percent(before)} to {percent(after)}"
    return f"from {before:.3g} to {after:.3g}"


def _shift_cost_text(results: Results, group: str) -> str:
    """Return a sentence on how fine-tuning changed a learner's worst risk under a task shift.

    The sentence starts with a space, and is "" if that risk was not measured before and after.
    """
    shifts = results.with_model_columns("shift")
    if shifts.empty:
        return ""
    pairs = _before_and_after(shifts, ["method", "radius"], ["worst_risk", "unbounded"])
    pairs["whole_ball"] = pairs["method"].isin(WHOLE_BALL)
    pairs = pairs[pairs["group"] == group]
    if pairs.empty:
        return ""
    # A search of the whole Wasserstein ball is preferred, and then the largest radius.
    row = pairs.sort_values(["whole_ball", "radius", "worst_risk"]).iloc[-1]
    shift = "task shift" if row["whole_ball"] else "Gaussian task shift"
    is_unbounded = row["unbounded"] or row["unbounded_before"]
    caveat = ", with no finite worst case known" if is_unbounded else ""
    return (
        f" The worst risk found under a {shift} of radius {row['radius']:g} goes "
        f"{_change_text(row, 'worst_risk')}{caveat}."
    )


def _gains_and_costs(results: Results, attacks: pd.DataFrame) -> Iterator[Finding]:
    """Yield findings on the robustness that adversarial fine-tuning gained, and what it cost.

    There is one for each fine-tuned learner that is the most robust against some kind of edit.
    """
    metric = results.measure
    clean = "clean_accuracy" if metric == "robust_accuracy" else "clean_error"
    metrics = list(dict.fromkeys(["hijack_rate", metric, clean]))
    pairs = _before_and_after(attacks, ["attack", "kind", "k", "random_rows"], metrics)
    paired = paired_differences(results)

    def gain_text(row: Any) -> str:
        text = f"{_change_text(row, metric)} with {edit_text(row)}"
        if may_be_chance(paired, row, row["group_before"]):
            text += " (which may be due to chance)"
        return text

    for group in most_robust_first(pairs, metric).drop_duplicates("kind")["group"].unique():
        rows = pairs[pairs["group"] == group]
        gains = ", and ".join(map(gain_text, rows.to_dict("records")))
        cost = f"{clean.replace('_', ' ').capitalize()} goes {_change_text(rows.iloc[0], clean)}."
        name, attack = MEASURES[metric].name, attack_name(rows["attack"].iloc[0])
        text = (
            f"Under the attack “{attack}”, the fine-tuning that gave {group} changes the {name} "
            f"{gains}. {cost}{_shift_cost_text(results, group)}"
        )
        headline = f"For {group}, hardening changes the measured {name} {gains}. {cost}"
        effect_size = np.abs(rows["hijack_rate"] - rows["hijack_rate_before"]).max()
        finding = Finding(text, effect_size, topic="hardening", headline=headline)
        yield finding.followed_by(two_classes_caveat(attacks))


def trade_off_panels(data: pd.DataFrame, metric: str) -> list[Panel]:
    """Plot each learner's result under attack against its clean error, for each kind of edit.

    Args:
        data: A row for each learner and kind of edit, with the attack, the `clean_error`, and the
            metric with its interval.
        metric: The name of the metric on the vertical axis.
    """
    measure = MEASURES[metric]
    panels = []
    for _, rows in data.groupby("kind", sort=False):
        panel, axes = new_panel(f"Editing {edit_text(rows.iloc[0])}", "Clean error", measure.label)
        for index, row in enumerate(rows.to_dict("records")):
            colour = COLOURS[index % len(COLOURS)]
            marker = attack_style(row["attack"], row["random_rows"])["marker"]
            # The markers are hollow and differ in size, so that models which tie stay visible.
            size = 5 + 2 * (index % 4)
            style: dict[str, Any] = {"color": colour, "ms": size, "mfc": "none", "mew": 1.5}
            error = row["clean_error"]
            axes.vlines(error, row[f"{metric}_low"], row[f"{metric}_high"], colour, linewidth=1)
            axes.plot(error, row[metric], marker, label=row["group"], **style)
        if metric != "robust_accuracy":
            axes.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
            least, most = rows["clean_error"].agg(["min", "max"])
            axes.set_xlim(least / 3 if least > 3e-3 else -3e-4, max(3 * most, 1e-2))
            if least > 3e-3:  # The axis spans few decades, so it needs ticks between them.
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter("{x:g}")
        if measure.is_share:
            axes.set_ylim(-0.03, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        add_legend(panel)
        panels.append(panel)
    return panels


def _trade_off(attacks: pd.DataFrame) -> ReportFigure:
    """Return the figure of robustness against clean error, for the results of one attack."""
    metric = measures_of(attacks)[0]
    keys = ["group", "attack", "kind", "k", "random_rows"]
    data = pool_seeds(attacks, keys, [metric, "clean_error"])
    side = "lower" if MEASURES[metric].rises_with_harm else "upper"
    attack = attack_name(attacks["attack"].iloc[0])
    caption = f"The attack is “{attack}”. Better models are at the {side} left. {INTERVALS_NOTE}"
    draw = functools.partial(trade_off_panels, data, metric)
    return ReportFigure("trade_off", "Robustness against clean error", caption, data, draw)


def section(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield findings on adversarial fine-tuning, and the figure of robustness against clean error.

    Both use the largest α and the smallest k in one task's `results`.
    """
    attacks = results.with_model_columns("attack")
    if attacks.empty:
        return
    strongest = at_smallest(at_largest(strongest_attack(attacks), "alpha"), "k")
    is_fine_tuned = strongest[["adversary", "start_from"]].notna().all(axis=1)
    if is_fine_tuned.any():
        yield from _gains_and_costs(results, strongest)
    yield _trade_off(at_smallest(at_largest(ranking_attack(attacks), "alpha"), "k"))
