"""Figures 4, 10 and 11 of Anwar et al.: how depth and context length affect robustness.

They belong to the paper's sections 4.4, B.1 and B.2.
"""

import functools
import itertools
from collections.abc import Iterator

import pandas as pd
from matplotlib.ticker import PercentFormatter

from iclaudit.study.report.anwar.comparisons import (
    ABOUT_ZERO,
    AT_MOST_LITTLE,
    NOTICEABLE,
    prompt_errors,
    share_of_unattacked,
    tae_rise_claim,
)
from iclaudit.study.report.anwar.curves import (
    LABELS,
    UNATTACKED_NOTE,
    mean_errors,
    panels_against_k,
)
from iclaudit.study.report.anwar.data import (
    SETTING,
    PaperData,
    models_with_settings,
    shared_settings,
)
from iclaudit.study.report.claims import Claim
from iclaudit.study.report.figure import ReportFigure, line_panel
from iclaudit.study.report.measures import at_largest
from iclaudit.support.drawing import Panel


def _plain_models(paper: PaperData) -> pd.DataFrame:
    """Return the attacks at the largest α on models that were trained without an adversary."""
    attacks = at_largest(paper.attacks, "alpha")
    return attacks[attacks["is_plain"] & (attacks["parameters"] > 0)]


def _most_varied(rows: pd.DataFrame, varied: str, fixed: list[str]) -> pd.DataFrame:
    """Group the rows by the `fixed` columns, and return the group with the most values of `varied`.

    The result is empty if no group has more than one value.
    """
    sets = [part for _, part in rows.groupby(fixed) if part[varied].nunique() > 1]
    return max(sets, key=lambda part: part[varied].nunique(), default=rows.iloc[:0])


def depth(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figure 10, which compares the robustness of models of different depths.

    It needs models in one task's `paper` data that differ only in depth, and had no adversary.
    """
    plain = _plain_models(paper)
    rows = _most_varied(plain, "layers", ["architecture_but_depth", "trained_on"])
    rows = shared_settings(rows, "layers")
    if rows.empty:
        return
    claims: list[Claim] = []
    for (fewer, shallow), (more, deep) in itertools.pairwise(rows.groupby("layers")):
        claims += tae_rise_claim(
            "More layers do not make a model more robust.",
            f"The rise in TAE from {fewer:g} to {more:g} layers, averaged over the kinds of edit "
            "and the values of k that are shown",
            deep,
            shallow,
            AT_MOST_LITTLE,
        )
    rows = pd.concat([rows, models_with_settings(plain, rows)]).drop_duplicates(["model", *SETTING])
    data = mean_errors(rows, ["group", *SETTING], ["tae", "gte"])
    caption = (
        "A higher TAE and a lower GTE mean a more robust model. "
        f"{UNATTACKED_NOTE} {paper.method_note}"
    )
    draw = functools.partial(panels_against_k, data)
    yield ReportFigure.of_paper("anwar", (10,), "Depth", caption, data, draw, claims)


def _length_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    """Yield tests of whether a longer context helps against a fixed number, or share, of edits."""
    tests = (
        ("k", "A longer context helps against a fixed number of edited rows.", NOTICEABLE),
        (
            "share",
            "Context length makes little difference when a fixed share of the rows is edited.",
            ABOUT_ZERO,
        ),
    )
    for fixed, statement, expected in tests:
        for shorter, longer in itertools.pairwise(sorted(rows["length"].unique())):
            pair = rows[rows["length"].isin([shorter, longer])]
            pair = shared_settings(pair, "length", ["kind", fixed])
            values = sorted(pair[fixed].unique())
            if fixed == "k":
                sizes = "k = " + ", ".join(map(str, values))
            else:
                sizes = "the shares " + ", ".join(f"{share:.1%}" for share in values)
            yield from tae_rise_claim(
                statement,
                f"The rise in TAE from N = {shorter} to {longer}, averaged over the kinds of edit "
                f"and over {sizes}",
                pair[pair["length"] == longer],
                pair[pair["length"] == shorter],
                expected,
            )


def _length_panel(data: pd.DataFrame, kind: str, x: str) -> Panel:
    """Plot the relative attack error against `x`, "k" or "share", for each context length."""
    if x == "k":
        title, x_label = f"{kind.capitalize()} attack, by number of rows", LABELS["k"]
    else:
        title, x_label = f"{kind.capitalize()} attack, by share of rows", "Share of the rows edited"
    labels = (title, x_label, "TAE, over that with no attack")
    panel = line_panel(data[data["kind"] == kind], x, "relative_tae", "context", labels)
    axes = panel.axes[0]
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if x == "share":
        axes.locator_params(axis="x", nbins=5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return panel


def _length_panels(data: pd.DataFrame) -> list[Panel]:
    return [_length_panel(data, kind, x) for kind in data["kind"].unique() for x in ("k", "share")]


def context_length(paper: PaperData) -> Iterator[ReportFigure]:
    """Yield Figures 4 and 11, which compare the robustness of models of different context lengths.

    They need models in the `paper` data that are alike, except for the length at which each was
    both trained and attacked.
    """
    plain = _plain_models(paper).query("task == trained_on")
    rows = _most_varied(plain, "length", ["architecture", "task_but_length"])
    rows = shared_settings(rows, "length", ["kind"]).sort_values("length", kind="stable")
    if rows.empty:
        return
    # A seed that was attacked in only some of the settings would bend the curve, so it is dropped.
    counts = rows.groupby("model")["k"].transform("size")
    rows = rows[counts == counts.groupby(rows["length"]).transform("max")]
    rows = rows.assign(share=(rows["k"] / rows["length"]).round(9))
    keys = ["group", "length", *SETTING, "share"]
    data = pd.DataFrame(
        dict(zip(keys, values, strict=True))
        | share_of_unattacked(prompt_errors(part), part).columns("relative_tae")
        for values, part in rows.groupby(keys, sort=False)
    )
    data["context"] = "N = " + data["length"].astype(str)
    draw = functools.partial(_length_panels, data)
    caption = (
        "Each model is attacked at the length that it was trained on. The models thus have "
        "different prompts, so TAE is shown as a share of the same model's TAE with no attack. "
        f"{paper.method_note}"
    )
    claims = list(_length_claims(rows))
    yield ReportFigure.of_paper("anwar", (4, 11), "Context length", caption, data, draw, claims)
