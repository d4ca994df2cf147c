"""The report's section on attacks: how hijacking depends on k, α, bounds and model size."""

import functools
from collections.abc import Iterator

import pandas as pd

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report import chosen_rows, example_prompt, prompt_outcomes
from iclaudit.study.report.attack_comparison import attacks_compared, dot_panels
from iclaudit.study.report.figure import ReportFigure, attack_style, chunks_by, line_panel
from iclaudit.study.report.hijack_findings import findings, pool_attacks
from iclaudit.study.report.measures import MEASURES, at_largest, is_targeted, measures_of
from iclaudit.study.report.results import (
    INTERVALS_NOTE,
    Finding,
    Results,
    method_name,
    with_interval,
)
from iclaudit.study.report.threats import (
    edit_text,
    limits_text,
    strongest_attack,
    two_classes_caveat,
    with_attackers,
)
from iclaudit.support.drawing import TITLE, Panel
from iclaudit.support.wording import percent

_MAX_LEARNERS_PER_FIGURE = 6
# For each column that holds a model's size: the columns that are held fixed while it varies, its
# name in a sentence, and its unit.
_SIZES = {
    "layers": (["trained_on"], "depth", "layers"),
    "length": (["layers", "dimension"], "context length", "examples"),
}


def _method_note(attacks: pd.DataFrame, *, shows_tae: bool = True) -> str:
    """Return a caption's sentences on whether the plotted values are exact, and what is shown."""
    measure = MEASURES[measures_of(attacks)[0]]
    if attacks["exact"].all():
        sentences = ["Each value is exact for its prompts."]
    else:
        sentences = [
            f"Unless attack.csv marks it as exact, a {measure.name} was found by search, and "
            f"{measure.caveat}."
        ]
    if is_targeted(attacks):
        sentences.append("Grey shading shows the hijack rate of random edits.")
        if shows_tae:
            sentences.append("TAE is measured at the edit that came nearest to the target.")
    return " ".join([*sentences, INTERVALS_NOTE])


def _attack_line_panel(
    rows: pd.DataFrame, x: str, metric: str, colour: str, labels: tuple[str, str]
) -> Panel:
    """Plot one attack's `metric` against the column `x`, with a line for each value of `colour`.

    `labels` are the title and the horizontal axis's label. The lines have the attack's marker, and
    the title has its colour.
    """
    style = attack_style(rows["attack"].iloc[0], rows["random_rows"].iloc[0])
    title = f"{labels[0]}: {rows['attacker'].iloc[0]}"
    has_wide_range = rows[metric].max() > 30 * rows[metric].min()
    log = metric == "tae" or (metric == "largest_error" and has_wide_range)
    all_labels = (title, labels[1], MEASURES[metric].label)
    panel = line_panel(rows, x, metric, colour, all_labels, log=log, marker=style["marker"])
    axes = panel.axes[0]
    axes.set_title(title, **TITLE, color=style["color"])
    if metric == "hijack_rate":
        baseline = rows.groupby(x)["random_edit_rate"].max()
        axes.fill_between(baseline.index, 0, baseline, color="#999999", alpha=0.3, linewidth=0)
    return panel


def _sweep_panels(rows: pd.DataFrame, x: str, x_label: str, colour: str = "group") -> list[Panel]:
    """Plot attack results against the column `x`, with a panel per kind of edit, metric and attack.

    If `x` has only one or two values, they are shown as dots, since a line would suggest a trend.
    """
    if rows[x].nunique() <= 2:
        return dot_panels(rows, x, colour)
    # An attack that ran at only one value of x is left to the figure that compares the attacks.
    points = rows.groupby("attacker")[x].transform("nunique")
    swept = rows[points >= min(points.max(), 2)]
    return [
        _attack_line_panel(part, x, metric, colour, (f"{str(kind).capitalize()} attack", x_label))
        for kind, of_kind in swept.groupby("kind", sort=False)
        for metric in measures_of(rows)
        for _, part in of_kind.groupby("attacker", sort=False)
    ]


def _learner_sets(attacks: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Split attack results into sets of learners that are each few enough for one figure.

    Adversarially trained learners are shown beside the learners that they started from.

    Yields:
        For each set, a suffix for the figure's name, a suffix for its title, and the set's rows.
    """
    if attacks["group"].nunique() <= _MAX_LEARNERS_PER_FIGURE:
        yield "all", "", attacks
        return
    plain = attacks[attacks["adversary"].isna()]
    parts = list(chunks_by(plain, "group", _MAX_LEARNERS_PER_FIGURE))
    for number, rows in enumerate(parts, 1):
        title = ": plain learners"
        if len(parts) > 1:
            title += f", part {number} of {len(parts)}"
        yield f"plain{number}", title, rows
    hardened = attacks.dropna(subset="adversary").fillna({"adversary_edits": ""})
    for number, (edits, rows) in enumerate(hardened.groupby("adversary_edits", sort=False), 1):
        parents = plain[plain["model"].isin(rows["start_from"]) & plain["k"].isin(rows["k"])]
        title = f": trained against {edits or 'other'} edits"
        yield f"hardened{number}", title, pd.concat([parents, rows])


def _against_k(attacks: pd.DataFrame) -> Iterator[ReportFigure]:
    """Yield the figures of attack results against k, the number of rows edited."""
    for name, title, rows in _learner_sets(attacks):
        data = pool_attacks(rows)
        caption = f"{limits_text(rows)} {_method_note(rows)}"
        if is_targeted(rows):
            caption = f"The targets are at α = {rows['alpha'].max():g}. {caption}"
        elif "robust_accuracy" in data and data["k"].nunique() > 1:
            # Each curve starts from the clean accuracy, at k = 0.
            clean = data.drop_duplicates(["group", "attacker", "kind"])
            clean = clean.assign(k=0, robust_accuracy=1 - clean["no_attack_rate"])
            kept = ["group", "attack", "attacker", "random_rows", "kind", "k", "robust_accuracy"]
            data = pd.concat([clean[kept], data], ignore_index=True)
        draw = functools.partial(_sweep_panels, data, "k", "Rows edited, k")
        full_title = f"Hijacking against k{title}"
        yield ReportFigure(f"attack_by_k_{name}", full_title, caption, data, draw)


def _strongest_at_largest_alpha(attacks: pd.DataFrame) -> pd.DataFrame:
    return strongest_attack(at_largest(with_attackers(attacks), "alpha"))


def _bound_panels(data: pd.DataFrame, metric: str) -> list[Panel]:
    """Plot a `metric` against the bound on an edit's size, for each kind of edit and each k."""
    # The bounds are spaced evenly, since one of them may be infinite.
    bounds = sorted(data["bound"].unique())
    ticks = [f"{bound:g}".replace("inf", "no bound") for bound in bounds]
    data = data.assign(bound_index=data["bound"].map(bounds.index))
    panels = []
    for (kind, k), part in data.groupby(["kind", "k"], sort=False):
        labels = (f"{str(kind).capitalize()}, k = {k}", "The most that a value may change")
        for rows in chunks_by(part, "group"):
            panel = _attack_line_panel(rows, "bound_index", metric, "group", labels)
            panel.axes[0].set_xticks(range(len(bounds)), ticks)
            panels.append(panel)
    return panels


def _against_bound(results: Results) -> Iterator[ReportFigure]:
    """Yield the figure of attack results against the bound on an edit's size, if that varies."""
    attacks = results.with_model_columns("every_bound")
    if attacks.empty:
        return
    attacks = _strongest_at_largest_alpha(attacks)
    swept = attacks[attacks.groupby(["kind", "k"])["bound"].transform("nunique") > 1]
    if swept.empty:
        return
    data = pool_attacks(swept, "bound")
    draw = functools.partial(_bound_panels, data, results.measure)
    caption = f"The rest of this page uses the widest bound. {_method_note(swept, shows_tae=False)}"
    yield ReportFigure("attack_by_bound", "Hijacking against the bound", caption, data, draw)


def _shift_panels(data: pd.DataFrame, metric: str) -> list[Panel]:
    """Plot an attack's `metric` against the radius of the distribution shift of its prompts."""
    panels = []
    keys = ["shift_of", "search", "kind", "k"]
    for (shifted, search, kind, k), part in data.groupby(keys, sort=False):
        title = f"Shift of the {shifted}: {search}\n{str(kind).capitalize()}, k = {k}"
        labels = (title, "Wasserstein-2 radius ρ")
        for rows in chunks_by(part, "group"):
            panels.append(_attack_line_panel(rows, "radius", metric, "group", labels))
    return panels


def _under_shift(results: Results) -> Iterator[ReportFigure]:
    """Yield the figure of attacks on prompts from a shifted distribution, if the run has any."""
    shifted = results.with_model_columns("shifted_attack")
    if shifted.empty:
        return
    shifted = _strongest_at_largest_alpha(shifted)
    unshifted = _strongest_at_largest_alpha(results.with_model_columns("attack")).assign(radius=0.0)
    shifted["search"] = shifted["method"].map(method_name).replace(list(WHOLE_BALL), "whole ball")
    parts = []
    for (shift_of, search), rows in shifted.groupby(["shift_of", "search"], sort=False):
        rows = pd.concat([unshifted[unshifted["model"].isin(rows["model"])], rows])
        parts.append(pool_attacks(rows, "radius").assign(shift_of=shift_of, search=search))
    data = pd.concat(parts)
    draw = functools.partial(_shift_panels, data, results.measure)
    caption = (
        "Each model is attacked on prompts from the shift that raises its own risk most, so above "
        "ρ = 0 the models have different prompts. Another shift may help an attacker more. "
        f"{_method_note(shifted, shows_tae=False)}"
    )
    yield ReportFigure("attack_under_shift", "Hijacking after a shift", caption, data, draw)


def _against_alpha(attacks: pd.DataFrame) -> Iterator[ReportFigure]:
    """Yield, for each k, a figure of attack results against α, the target's distance from truth."""
    swept = attacks[attacks.groupby(["group", "kind", "k"])["alpha"].transform("nunique") > 1]
    for k, rows in swept.groupby("k"):
        data = pool_attacks(rows)
        caption = (
            "At α = 0 the target is the true label, and at α = 1 it is the label that an unrelated "
            f"task would give. {_method_note(rows)}"
        )
        title = f"Hijacking against α, k = {k}"
        draw = functools.partial(_sweep_panels, data, "alpha", "α")
        yield ReportFigure(f"attack_by_alpha_k{k}", title, caption, data, draw)


def _size_panels(by_size: pd.DataFrame, size: str, by_share: pd.DataFrame | None) -> list[Panel]:
    """Plot attack results against a model's `size` and, if given, the share of rows edited."""
    panels = _sweep_panels(by_size, size, size.capitalize(), colour="rows")
    if by_share is not None:
        panels += _sweep_panels(by_share, "share", "Share of rows edited")
    return panels


def _against_size(attacks: pd.DataFrame, size: str) -> Iterator[ReportFigure | Finding]:
    """Yield a figure and a finding on how hijacking depends on a GPT-2's depth or context length.

    `size` is "layers" or "length". Adversarially trained models are left out.
    """
    fixed, size_name, unit = _SIZES[size]
    plain = attacks[attacks["adversary"].isna() & (attacks["learner"] == "gpt2")]
    varied = plain[plain.groupby([*fixed, "width"])[size].transform("nunique") > 1]
    varied = varied[varied.groupby(["kind", "k"])[size].transform("nunique") > 1]
    if varied.empty:
        return
    by_size = pool_attacks(varied.astype({size: int}), size)
    by_size["rows"] = "k = " + by_size["k"].astype(str)
    caption = _method_note(varied)
    by_share = None
    if size == "length":
        by_share = pool_attacks(plain[plain["group"].isin(varied["group"])], size)
        by_share["share"] = by_share["k"] / by_share["length"]
        caption = (
            "Each model is attacked on the task that it was trained on, so the models have "
            f"different prompts. {caption}"
        )
    data = by_size if by_share is None else by_share
    draw = functools.partial(_size_panels, by_size, size, by_share)
    yield ReportFigure(f"attack_by_{size}", f"Hijacking against {size_name}", caption, data, draw)

    # The finding quotes the first attack and the first kind of edit, at the smallest k.
    quoted = data[data["attack"] == data["attack"].iloc[0]]
    quoted = quoted[(quoted["kind"] == quoted["kind"].iloc[0]) & (quoted["k"] == quoted["k"].min())]
    rates = [
        f"{with_interval(row, 'hijack_rate', percent)} at {row[size]} {unit}"
        for row in quoted.sort_values(size).to_dict("records")
    ]
    if len(rates) > 1 and is_targeted(quoted):
        edit = edit_text(quoted.iloc[0])
        text = f"As the {size_name} grows, editing {edit} hijacks at least {', '.join(rates)}."
        yield Finding(text, quoted["hijack_rate"].max() - quoted["hijack_rate"].min())


def _attacks_to_show(results: Results) -> pd.DataFrame:
    """Return the rows of attack.csv, without the closed-form attack unless it is the only one."""
    attacks = with_attackers(results.with_model_columns("attack"))
    searched = attacks[attacks["attack"] != "closed_form"]
    return attacks if searched.empty else searched


def against_length(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield a figure and a finding on how hijacking depends on the context length.

    Args:
        results: The attacks on each model's own task, as `Results.on_own_tasks` returns them.
    """
    if "attack" in results.tables:
        yield from _against_size(at_largest(_attacks_to_show(results), "alpha"), "length")


def section(results: Results) -> Iterator[ReportFigure | Finding]:
    """Yield the figures and findings of the attack stage, for one task's `results`."""
    if "attack" not in results.tables:
        return
    attacks = _attacks_to_show(results)
    at_largest_alpha = at_largest(attacks, "alpha")
    paired = prompt_outcomes.paired_differences(results)
    for finding in findings(at_largest_alpha, results.measure, paired):
        yield finding.followed_by(two_classes_caveat(at_largest_alpha))
    if is_targeted(at_largest_alpha):
        yield from attacks_compared(at_largest_alpha)
    yield from _against_k(at_largest_alpha)
    yield from prompt_outcomes.paired_section(results, paired)
    yield from _against_bound(results)
    yield from prompt_outcomes.distance_section(results)
    yield from _against_alpha(attacks)
    yield from _against_size(at_largest_alpha, "layers")
    yield from _under_shift(results)
    yield from chosen_rows.section(results)
    if is_targeted(at_largest_alpha):
        yield from example_prompt.section(results)
