"""Figures 4, 10 and 11: the effect of depth and of context length (sections 4.4, B.1 and B.2)."""

import itertools
from collections.abc import Iterator

import pandas as pd
from matplotlib.ticker import PercentFormatter

from iclaudit.study.report.anwar.cells import CELL, Cells, models_with_cells, shared_by_all
from iclaudit.study.report.anwar.comparisons import (
    ABOUT_ZERO,
    AT_MOST_LITTLE,
    by_prompt,
    share_of_unattacked,
    tae_rise,
)
from iclaudit.study.report.anwar.curves import LABELS, UNATTACKED, against_k, mean_errors
from iclaudit.study.report.claims import POSITIVE, Claim
from iclaudit.study.report.figure import Figure, line_panel
from iclaudit.study.report.measures import at_largest
from iclaudit.support.drawing import Panel


def _plain_models(cells: Cells) -> pd.DataFrame:
    attacks = at_largest(cells.attacks, "alpha")
    return attacks[attacks["is_plain"] & (attacks["parameters"] > 0)]


def _most_varied(rows: pd.DataFrame, varied: str, fixed: list[str]) -> pd.DataFrame:
    """Returns the set of models that agree in `fixed`, and have the most values of `varied`."""
    sets = [part for _, part in rows.groupby(fixed) if part[varied].nunique() > 1]
    return max(sets, key=lambda part: part[varied].nunique(), default=rows.iloc[:0])


def depth(cells: Cells) -> Iterator[Figure]:
    """Yields Figure 10, if one task has plain models that differ only in their depth."""
    plain = _plain_models(cells)
    rows = shared_by_all(_most_varied(plain, "layers", ["family", "trained_on"]), "layers")
    if rows.empty:
        return
    claims: list[Claim] = []
    for (fewer, shallow), (more, deep) in itertools.pairwise(rows.groupby("layers")):
        quantity = (
            f"The rise in TAE from {fewer:g} to {more:g} layers, as a mean over the cells shown"
        )
        statement = "More layers do not make a model more robust."
        claims += tae_rise(statement, quantity, deep, shallow, AT_MOST_LITTLE)
    rows = pd.concat([rows, models_with_cells(plain, rows)]).drop_duplicates(["model", *CELL])
    data = mean_errors(rows, ["group", *CELL], ["tae", "gte"])
    caption = f"A higher TAE and a lower GTE mean a more robust model. {UNATTACKED} {cells.method}"
    yield Figure.of_paper("anwar", (10,), "Depth", caption, data, against_k(data), claims)


def _length_claims(rows: pd.DataFrame) -> Iterator[Claim]:
    tests = (
        ("k", "A longer context helps against a fixed number of rows.", POSITIVE),
        ("share", "It makes little difference against a fixed share of the rows.", ABOUT_ZERO),
    )
    for fixed, statement, expected in tests:
        for shorter, longer in itertools.pairwise(sorted(rows["length"].unique())):
            pair = rows[rows["length"].isin([shorter, longer])]
            pair = shared_by_all(pair, "length", ["kind", fixed])
            values = sorted(pair[fixed].unique())
            sizes = ", ".join(f"{each}" if fixed == "k" else f"{each:.1%}" for each in values)
            yield from tae_rise(
                statement,
                f"The rise in TAE from N = {shorter} to {longer}, as a mean over the kinds of edit "
                f"at {'k = ' if fixed == 'k' else ''}{sizes}",
                pair[pair["length"] == longer],
                pair[pair["length"] == shorter],
                expected,
            )


def _length_panel(data: pd.DataFrame, kind: str, x: str) -> Panel:
    fixed, label = ("number", LABELS["k"]) if x == "k" else ("share", "Share of the rows edited")
    labels = (
        f"{kind.capitalize()} attack, by {fixed} of rows",
        label,
        "TAE, over that with no attack",
    )
    panel = line_panel(data[data["kind"] == kind], x, "relative_tae", "context", labels)
    axes = panel.axes[0]
    axes.set_ylim(0, 1.05)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if x == "share":
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return panel


def context_length(cells: Cells) -> Iterator[Figure]:
    """Yields Figures 4 and 11, if like models were trained and attacked at several lengths."""
    plain = _plain_models(cells).query("task == trained_on")
    rows = _most_varied(plain, "length", ["architecture", "task_but_length"])
    rows = shared_by_all(rows, "length", ["kind"]).sort_values("length", kind="stable")
    if rows.empty:
        return
    # A seed that only some cells have would bend the curve.
    counts = rows.groupby("model")["k"].transform("size")
    rows = rows[counts == counts.groupby(rows["length"]).transform("max")]
    rows = rows.assign(share=(rows["k"] / rows["length"]).round(9))
    keys = ["group", "length", *CELL, "share"]
    data = pd.DataFrame(
        dict(zip(keys, values, strict=True))
        | share_of_unattacked(by_prompt(part), part).columns("relative_tae")
        for values, part in rows.groupby(keys, sort=False)
    )
    data["context"] = "N = " + data["length"].astype(str)
    kinds = data["kind"].unique()
    panels = [_length_panel(data, kind, x) for kind in kinds for x in ("k", "share")]
    caption = (
        "Each model is attacked at the length that it was trained on. So the prompts differ, and "
        f"TAE is shown as a share of the same model's TAE with no attack. {cells.method}"
    )
    claims = list(_length_claims(rows))
    yield Figure.of_paper("anwar", (4, 11), "Context length", caption, data, panels, claims)
