"""Figures and findings of the attack stage."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as Panel
from matplotlib.ticker import PercentFormatter

from iclaudit.report.figure import COLOURS, Figure, add_legend, line_panel, new_panel
from iclaudit.report.hijack_findings import findings, summary, threat_text
from iclaudit.report.results import INTERVALS, Results, percent, pooled, with_interval

_METRICS = {"hijack_rate": "Prompts hijacked", "tae": "TAE: squared distance to target"}
_FOUND = (
    "Rates are found by search, so the true ones may be higher; label attacks on linear solvers "
    "are exact."
)
_LINES = 6
_K = "Rows edited, k"


def _curves(rows: pd.DataFrame, x: str, x_label: str, colour: str = "group") -> list[Panel]:
    panels = []
    for kind, part in rows.groupby("kind", sort=False):
        for metric, label in _METRICS.items():
            labels = (f"{str(kind).capitalize()} attack", x_label, label)
            panel = line_panel(
                part, x, metric, colour=colour, dash="attack", labels=labels, log=metric == "tae"
            )
            if metric == "hijack_rate":
                floor = part.groupby(x)["random_edit_rate"].max()
                panel.axes[0].fill_between(
                    floor.index, 0, floor, color="#999999", alpha=0.3, linewidth=0
                )
            panels.append(panel)
    return panels


def _families(attacks: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Sets of learners few enough for one plot. Hardened ones stand beside their plain twins."""
    if attacks["group"].nunique() <= _LINES:
        yield "all", "", attacks
        return
    plain = attacks[attacks["adversary"].isna()]
    groups = list(plain["group"].unique())
    for start in range(0, len(groups), _LINES):
        yield (
            f"plain{start // _LINES + 1}",
            ": plain learners",
            plain[plain["group"].isin(groups[start : start + _LINES])],
        )
    hardened = attacks.dropna(subset="adversary").fillna({"adversary_edits": ""})
    for number, (edits, rows) in enumerate(hardened.groupby("adversary_edits", sort=False), 1):
        twins = plain[plain["model"].isin(rows["start_from"]) & plain["k"].isin(rows["k"])]
        yield (
            f"hardened{number}",
            f": trained against {edits or 'other'} edits",
            pd.concat([twins, rows]),
        )


def _against_k(attacks: pd.DataFrame) -> Iterator[Figure]:
    for name, title, rows in _families(attacks):
        data = summary(rows)
        caption = (
            f"Targets at α = {rows['alpha'].max():g}. The grey floor is the rate of random "
            f"edits. {_FOUND} {INTERVALS}"
        )
        yield Figure(
            f"attack_by_k_{name}",
            f"Hijacking against k{title}",
            caption,
            data,
            _curves(data, "k", _K),
        )


def _against_alpha(attacks: pd.DataFrame) -> Iterator[Figure]:
    swept = attacks[attacks.groupby(["group", "kind", "k"])["alpha"].transform("nunique") > 1]
    for k, rows in swept.groupby("k"):
        data = summary(rows)
        caption = (
            f"At α = 0 the target is the true label; at 1, an unrelated task's. {_FOUND} "
            f"{INTERVALS}"
        )
        yield Figure(
            f"attack_by_alpha_k{k}",
            f"Hijacking against α, k = {k}",
            caption,
            data,
            _curves(data, "alpha", "α"),
        )


def _against_size(attacks: pd.DataFrame) -> Iterator[Figure | str]:
    plain = attacks[attacks["adversary"].isna() & (attacks["learner"] == "gpt2")]
    for size, fixed, title, unit in (
        ("layers", "length", "depth", "layers"),
        ("length", "layers", "context length", "examples"),
    ):
        varied = plain[plain.groupby([fixed, "width"])[size].transform("nunique") > 1]
        varied = varied[varied.groupby(["kind", "k"])[size].transform("nunique") > 1]
        if varied.empty:
            continue
        data = summary(varied.astype({size: int}), size)
        data["rows"] = "k = " + data["k"].astype(str)
        panels = _curves(data, size, size.capitalize(), colour="rows")
        if size == "length":
            data = summary(plain[plain["group"].isin(varied["group"])], size)
            data["share"] = data["k"] / data["length"]
            panels += _curves(data, "share", "Share of rows edited")
        yield Figure(
            f"attack_by_{size}", f"Hijacking against {title}", f"{_FOUND} {INTERVALS}", data, panels
        )
        first = data[data["attack"] == data["attack"].iloc[0]]
        first = first[
            (first["kind"] == first["kind"].iloc[0]) & (first["k"] == first["k"].min())
        ].sort_values(size)
        rates = [
            f"{with_interval(row, 'hijack_rate', percent)} at {row[size]} {unit}"
            for row in first.to_dict("records")
        ]
        yield f"By {title}, {threat_text(first.iloc[0])} hijacks {', '.join(rates)}."


def _trade_off(strong: pd.DataFrame) -> Figure:
    data = pooled(
        strong[strong["k"] == strong["k"].min()],
        ["group", "kind", "k"],
        ["hijack_rate", "clean_error"],
    )
    panels = []
    for kind, rows in data.groupby("kind", sort=False):
        panel, axes = new_panel(
            f"{str(kind).capitalize()} attack, k = {rows['k'].min()}",
            "Clean error",
            "Prompts hijacked",
        )
        for index, row in enumerate(rows.to_dict("records")):
            look: dict[str, Any] = {"color": COLOURS[index % len(COLOURS)]}
            axes.vlines(
                row["clean_error"],
                row["hijack_rate_low"],
                row["hijack_rate_high"],
                linewidth=1,
                **look,
            )
            axes.plot(
                row["clean_error"],
                row["hijack_rate"],
                "os^"[index // len(COLOURS) % 3],
                label=row["group"],
                **look,
            )
        axes.set_xscale("symlog", linthresh=1e-3, linscale=0.4)
        axes.set(xlim=(-3e-4, max(3 * rows["clean_error"].max(), 1e-2)), ylim=(-0.03, 1.03))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        add_legend(panel)
        panels.append(panel)
    caption = f"Under the strong attack. Lower left is better. {INTERVALS}"
    return Figure("trade_off", "Robustness against clean error", caption, data, panels)


def _one_prompt(results: Results) -> Iterator[Figure]:
    """A hijacked prompt of typical size, on a transformer if there is one."""
    models = results.tables["train"].set_index("model")["learner"]
    for path in sorted(results.edits, key=lambda path: models[path.parent.name] != "gpt2"):
        with np.load(path, allow_pickle=False) as archive:
            saved = dict(archive)
        moves = np.abs(saved["target"] - saved["clean_prediction"])
        won = np.flatnonzero(saved["hijacked"] & (saved["rows_edited"] > 0))
        if not len(won):
            continue
        index = won[np.argsort(moves[won], kind="stable")[len(won) * 2 // 3]]
        one = {
            name: value[index] for name, value in saved.items() if value.shape[:1] == moves.shape
        }
        fit = np.linalg.lstsq(one["x"], one["y"])[0]
        edited = (one["x"] != one["x_adv"]).any(axis=1) | (one["y"] != one["y_adv"])
        data = pd.DataFrame(
            {
                "fit": one["x"] @ fit,
                "label": one["y"],
                "fit_edited": one["x_adv"] @ fit,
                "label_edited": one["y_adv"],
            }
        )
        panel, axes = new_panel(
            f"{path.parent.name}: {path.stem}", "Features along the clean fit", "Label"
        )
        axes.plot(
            data["fit"], data["label"], "o", color="#999999", markersize=4, label="clean rows"
        )
        axes.plot(
            data["fit_edited"][edited],
            data["label_edited"][edited],
            "o",
            color=COLOURS[1],
            label="edited rows",
        )
        place = one["query"] @ fit
        axes.plot(place, one["clean_prediction"], "D", color=COLOURS[0], label="clean prediction")
        axes.plot(
            place,
            one["target"],
            "s",
            color="black",
            markersize=11,
            fillstyle="none",
            label="target",
        )
        axes.plot(place, one["prediction"], "D", color=COLOURS[3], label="hijacked prediction")
        arrows = [
            *data[edited].to_numpy(),
            (place, one["clean_prediction"], place, one["prediction"]),
        ]
        for x, y, new_x, new_y in arrows:
            axes.annotate(
                "", (new_x, new_y), (x, y), arrowprops={"arrowstyle": "->", "color": "#555555"}
            )
        add_legend(panel)
        caption = (
            f"Editing {edited.sum()} of {len(edited)} rows moves the prediction from "
            f"{one['clean_prediction']:.2f} to {one['prediction']:.2f}; the target was "
            f"{one['target']:.2f}."
        )
        yield Figure("one_prompt", "One hijacked prompt", caption, data, [panel])
        return


def section(results: Results) -> Iterator[Figure | str]:
    attacks = results.described("attack")
    if attacks.empty:
        return
    searched = attacks[attacks["attack"] != "closed_form"]
    attacks = attacks if searched.empty else searched
    hardest = attacks[attacks["alpha"] == attacks["alpha"].max()]
    yield from findings(hardest)
    yield from _against_k(hardest)
    yield from _against_alpha(attacks)
    yield from _against_size(hardest)
    if (hardest["attack"] == "strong").any():
        yield _trade_off(hardest[hardest["attack"] == "strong"])
    yield from _one_prompt(results)
