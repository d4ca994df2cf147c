"""Figures and findings of the attack stage."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure as Panel

from iclaudit.study.report.comparison import METRICS, attacks_compared, dots
from iclaudit.study.report.figure import Figure, line_panel
from iclaudit.study.report.hijack_findings import findings, summary
from iclaudit.study.report.one_prompt import one_prompt
from iclaudit.study.report.results import INTERVALS, Finding, Results, percent, with_interval
from iclaudit.study.report.threats import classes_text, edit_text, limits_text, with_attackers

_FOUND = (
    "Rates are found by search, so the true ones may be higher; strong label attacks on linear "
    "solvers are exact. TAE is at the nearest that an attack came."
)
_LINES = 6
_K = "Rows edited, k"
# For each size: what is held fixed while it varies, its name, and its unit.
_SIZES = {
    "layers": (["trained_on"], "depth", "layers"),
    "length": (["layers", "dimension"], "context length", "examples"),
}


def _curves(rows: pd.DataFrame, x: str, x_label: str, colour: str = "group") -> list[Panel]:
    if rows[x].nunique() <= 2:  # A line through two points would suggest a trend.
        return dots(rows, x, colour)
    panels = []
    # An attack that ran at one point alone is left to the figure that compares the attacks.
    points = rows.groupby("attacker")[x].transform("nunique")
    for kind, part in rows[points >= min(points.max(), 2)].groupby("kind", sort=False):
        for metric, label in METRICS.items():
            labels = (f"{str(kind).capitalize()} attack", x_label, label)
            panel = line_panel(
                part, x, metric, colour=colour, dash="attacker", labels=labels, log=metric == "tae"
            )
            if metric == "hijack_rate":
                chance = part.groupby(x)["random_edit_rate"].max()
                panel.axes[0].fill_between(
                    chance.index, 0, chance, color="#999999", alpha=0.3, linewidth=0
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
            f"Targets at α = {rows['alpha'].max():g}. Grey shading is the rate of random "
            f"edits. {limits_text(rows)} {_FOUND} {INTERVALS}"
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


def _against_size(attacks: pd.DataFrame, size: str) -> Iterator[Figure | Finding]:
    fixed, title, unit = _SIZES[size]
    plain = attacks[attacks["adversary"].isna() & (attacks["learner"] == "gpt2")]
    varied = plain[plain.groupby([*fixed, "width"])[size].transform("nunique") > 1]
    varied = varied[varied.groupby(["kind", "k"])[size].transform("nunique") > 1]
    if varied.empty:
        return
    data = summary(varied.astype({size: int}), size)
    data["rows"] = "k = " + data["k"].astype(str)
    panels = _curves(data, size, size.capitalize(), colour="rows")
    caption = f"{_FOUND} {INTERVALS}"
    if size == "length":
        data = summary(plain[plain["group"].isin(varied["group"])], size)
        data["share"] = data["k"] / data["length"]
        panels += _curves(data, "share", "Share of rows edited")
        caption = f"Each model has the task that it was trained on, so prompts differ. {caption}"
    yield Figure(f"attack_by_{size}", f"Hijacking against {title}", caption, data, panels)
    first = data[data["attack"] == data["attack"].iloc[0]]
    first = first[(first["kind"] == first["kind"].iloc[0]) & (first["k"] == first["k"].min())]
    rates = [
        f"{with_interval(row, 'hijack_rate', percent)} at {row[size]} {unit}"
        for row in first.sort_values(size).to_dict("records")
    ]
    if len(rates) > 1:
        text = (
            f"By {title}, editing {edit_text(first.iloc[0])} hijacks at least {', '.join(rates)}."
        )
        yield Finding(text, first["hijack_rate"].max() - first["hijack_rate"].min())


def _shown(results: Results) -> pd.DataFrame:
    """The attacks, without the formulas where there are searches."""
    attacks = with_attackers(results.described("attack"))
    searched = attacks[attacks["attack"] != "closed_form"]
    return attacks if searched.empty else searched


def _hardest(attacks: pd.DataFrame) -> pd.DataFrame:
    return attacks[attacks["alpha"] == attacks["alpha"].max()]


def against_length(results: Results) -> Iterator[Figure | Finding]:
    if "attack" in results.tables:
        yield from _against_size(_hardest(_shown(results)), "length")


def section(results: Results) -> Iterator[Figure | Finding]:
    if "attack" not in results.tables:
        return
    attacks = _shown(results)
    hardest = _hardest(attacks)
    for finding in findings(hardest, results.measure):
        yield finding._replace(text=finding.text + classes_text(hardest))
    yield from attacks_compared(hardest)
    yield from _against_k(hardest)
    yield from _against_alpha(attacks)
    yield from _against_size(hardest, "layers")
    yield from one_prompt(results)
