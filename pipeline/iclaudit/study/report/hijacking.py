"""Figures and findings of the attack stage."""

from collections.abc import Iterator

import pandas as pd

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report import by_prompt, why
from iclaudit.study.report.comparison import attacks_compared, dots
from iclaudit.study.report.figure import Figure, attack_look, in_parts, line_panel
from iclaudit.study.report.hijack_findings import findings, summary
from iclaudit.study.report.measures import MEASURES, at_largest, is_targeted, measures_of
from iclaudit.study.report.one_prompt import one_prompt
from iclaudit.study.report.results import INTERVALS, Finding, Results, method_name, with_interval
from iclaudit.study.report.threats import (
    classes_text,
    edit_text,
    limits_text,
    strongest,
    with_attackers,
)
from iclaudit.support.drawing import TITLE, Panel
from iclaudit.support.wording import percent

_LINES = 6
_K = "Rows edited, k"
# For each size: what is held fixed while it varies, its name, and its unit.
_SIZES = {
    "layers": (["trained_on"], "depth", "layers"),
    "length": (["layers", "dimension"], "context length", "examples"),
}


def _found(attacks: pd.DataFrame, *, shows_tae: bool = True) -> str:
    measure = MEASURES[measures_of(attacks)[0]]
    notes = ""
    if is_targeted(attacks):
        notes = " Grey shading is the rate of random edits."
        notes += " TAE is at the nearest that an attack came." if shows_tae else ""
    if attacks["exact"].all():
        return f"Each figure is exact for its prompts.{notes} {INTERVALS}"
    return (
        f"Unless attack.csv marks it exact, a {measure.name} is found by search, and "
        f"{measure.doubt}.{notes} {INTERVALS}"
    )


def _lines(rows: pd.DataFrame, x: str, metric: str, colour: str, labels: tuple[str, str]) -> Panel:
    """Of one attack, whose marker the lines have, and whose colour the title has."""
    look = attack_look(*rows.iloc[0][["attack", "random_rows"]])
    titles = (f"{labels[0]}: {rows['attacker'].iloc[0]}", labels[1], MEASURES[metric].label)
    log = metric == "tae" or (
        metric == "largest_error" and rows[metric].max() > 30 * rows[metric].min()
    )
    panel = line_panel(rows, x, metric, colour, titles, log=log, marker=look["marker"])
    panel.axes[0].set_title(titles[0], **TITLE, color=look["color"])
    if metric == "hijack_rate":
        chance = rows.groupby(x)["random_edit_rate"].max()
        panel.axes[0].fill_between(chance.index, 0, chance, color="#999999", alpha=0.3, linewidth=0)
    return panel


def _curves(rows: pd.DataFrame, x: str, x_label: str, colour: str = "group") -> list[Panel]:
    if rows[x].nunique() <= 2:  # A line through two points would suggest a trend.
        return dots(rows, x, colour)
    # An attack that ran at one point alone is left to the figure that compares the attacks.
    points = rows.groupby("attacker")[x].transform("nunique")
    swept = rows[points >= min(points.max(), 2)]
    return [
        _lines(part, x, metric, colour, (f"{str(kind).capitalize()} attack", x_label))
        for kind, of_kind in swept.groupby("kind", sort=False)
        for metric in measures_of(rows)
        for _, part in of_kind.groupby("attacker", sort=False)
    ]


def _families(attacks: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Sets of learners few enough for one plot. Hardened ones stand beside their plain twins."""
    if attacks["group"].nunique() <= _LINES:
        yield "all", "", attacks
        return
    plain = attacks[attacks["adversary"].isna()]
    for number, rows in enumerate(in_parts(plain, "group", _LINES), 1):
        yield f"plain{number}", ": plain learners", rows
    hardened = attacks.dropna(subset="adversary").fillna({"adversary_edits": ""})
    for number, (edits, rows) in enumerate(hardened.groupby("adversary_edits", sort=False), 1):
        twins = plain[plain["model"].isin(rows["start_from"]) & plain["k"].isin(rows["k"])]
        title = f": trained against {edits or 'other'} edits"
        yield f"hardened{number}", title, pd.concat([twins, rows])


def _against_k(attacks: pd.DataFrame) -> Iterator[Figure]:
    for name, title, rows in _families(attacks):
        data = summary(rows)
        caption = f"{limits_text(rows)} {_found(rows)}"
        if is_targeted(rows):
            caption = f"Targets at α = {rows['alpha'].max():g}. {caption}"
        elif "robust_accuracy" in data and data["k"].nunique() > 1:
            clean = data.drop_duplicates(["group", "attacker", "kind"])
            clean = clean.assign(k=0, robust_accuracy=1 - clean["no_attack_rate"])
            kept = ["group", "attack", "attacker", "random_rows", "kind", "k", "robust_accuracy"]
            data = pd.concat([clean[kept], data], ignore_index=True)
        panels = _curves(data, "k", _K)
        yield Figure(f"attack_by_k_{name}", f"Hijacking against k{title}", caption, data, panels)


def _strongest(attacks: pd.DataFrame) -> pd.DataFrame:
    return strongest(at_largest(with_attackers(attacks), "alpha"))


def _against_bound(results: Results) -> Iterator[Figure]:
    if (attacks := results.described("every_bound")).empty:
        return
    attacks = _strongest(attacks)
    swept = attacks[attacks.groupby(["kind", "k"])["bound"].transform("nunique") > 1]
    if swept.empty:
        return
    data = summary(swept, "bound")
    bounds = sorted(data["bound"].unique())
    placed = data.assign(place=data["bound"].map(bounds.index))
    panels = []
    for (kind, k), cell in placed.groupby(["kind", "k"], sort=False):
        for rows in in_parts(cell, "group"):
            labels = (f"{str(kind).capitalize()}, k = {k}", "The most that a value may change")
            panels.append(_lines(rows, "place", results.measure, "group", labels))
            ticks = [f"{bound:g}".replace("inf", "no bound") for bound in bounds]
            panels[-1].axes[0].set_xticks(range(len(bounds)), ticks)
    caption = f"The rest of this page is at the widest bound. {_found(swept, shows_tae=False)}"
    yield Figure("attack_by_bound", "Hijacking against the bound", caption, data, panels)


def _under_shift(results: Results) -> Iterator[Figure]:
    if (shifted := results.described("shifted_attack")).empty:
        return
    shifted = _strongest(shifted)
    own = _strongest(results.described("attack")).assign(radius=0.0)
    panels, parts = [], []
    shifted["search"] = shifted["method"].map(method_name).replace(list(WHOLE_BALL), "whole ball")
    for (of, search), rows in shifted.groupby(["shift_of", "search"], sort=False):
        rows = pd.concat([own[own["model"].isin(rows["model"])], rows])
        parts.append(summary(rows, "radius").assign(shift_of=of, search=search))
        for (kind, k), cell in parts[-1].groupby(["kind", "k"], sort=False):
            title = f"Shift of the {of}: {search}\n"
            labels = (f"{title}{str(kind).capitalize()}, k = {k}", "Wasserstein-2 radius ρ")
            panels += [
                _lines(some, "radius", results.measure, "group", labels)
                for some in in_parts(cell, "group")
            ]
    caption = (
        "Each model is attacked on prompts from the shift that is worst for its own risk, so above "
        "ρ = 0 their prompts differ. Another shift may help an attacker more. "
        f"{_found(shifted, shows_tae=False)}"
    )
    yield Figure("attack_under_shift", "Hijacking after a shift", caption, pd.concat(parts), panels)


def _against_alpha(attacks: pd.DataFrame) -> Iterator[Figure]:
    swept = attacks[attacks.groupby(["group", "kind", "k"])["alpha"].transform("nunique") > 1]
    for k, rows in swept.groupby("k"):
        data = summary(rows)
        caption = (
            f"At α = 0 the target is the true label; at 1, an unrelated task's. {_found(rows)}"
        )
        title = f"Hijacking against α, k = {k}"
        yield Figure(f"attack_by_alpha_k{k}", title, caption, data, _curves(data, "alpha", "α"))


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
    caption = _found(varied)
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
    if len(rates) > 1 and is_targeted(first):
        edit = edit_text(first.iloc[0])
        text = f"By {title}, editing {edit} hijacks at least {', '.join(rates)}."
        yield Finding(text, first["hijack_rate"].max() - first["hijack_rate"].min())


def _shown(results: Results) -> pd.DataFrame:
    """The attacks, without the formulas where there are searches."""
    attacks = with_attackers(results.described("attack"))
    searched = attacks[attacks["attack"] != "closed_form"]
    return attacks if searched.empty else searched


def against_length(results: Results) -> Iterator[Figure | Finding]:
    if "attack" in results.tables:
        yield from _against_size(at_largest(_shown(results), "alpha"), "length")


def section(results: Results) -> Iterator[Figure | Finding]:
    if "attack" not in results.tables:
        return
    attacks = _shown(results)
    hardest = at_largest(attacks, "alpha")
    for finding in findings(hardest, results.measure):
        yield finding.followed_by(classes_text(hardest))
    if is_targeted(hardest):
        yield from attacks_compared(hardest)
    yield from _against_k(hardest)
    yield from by_prompt.differences(results)
    yield from _against_bound(results)
    yield from by_prompt.against_distance(results)
    yield from _against_alpha(attacks)
    yield from _against_size(hardest, "layers")
    yield from _under_shift(results)
    yield from why.section(results)
    if is_targeted(hardest):
        yield from one_prompt(results)
