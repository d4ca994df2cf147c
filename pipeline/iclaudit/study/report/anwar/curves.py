"""The panels that most of the paper's figures are made of: an error against k or α."""

from collections.abc import Sequence

import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.comparisons import by_prompt
from iclaudit.study.report.figure import line_panel
from iclaudit.support.drawing import Panel

LABELS = {
    "k": "Rows edited, k",
    "alpha": "α",
    "tae": "TAE: squared distance to target",
    "tae_median": "Squared distance to the target",
    "gte": "GTE: squared distance to truth",
    "disagreement": "Squared distance to OLS",
}
_ASIDE = 0.012
UNATTACKED = "A dotted line shows the error with no attack."


def mean_errors(rows: pd.DataFrame, keys: Sequence[str], errors: Sequence[str]) -> pd.DataFrame:
    """Returns a row for each value of `keys`, with the mean and the median of each error."""
    means = []
    for values, part in rows.groupby(list(keys), sort=False):
        row = dict(zip(keys, values, strict=True))
        for error in errors:
            estimate = statistics.mean(each := by_prompt(part, error))
            row |= estimate._replace(low=max(estimate.low, 0.0)).columns(error)
            row |= statistics.median(each).columns(f"{error}_median")
            if f"no_attack_{error}_each" in part:
                row[f"no_attack_{error}"] = by_prompt(part, f"no_attack_{error}").mean()
        means.append(row | {"prompts": len(each)})
    return pd.DataFrame(means)


def curves(
    data: pd.DataFrame, x: str, error: str, title: str, line: str = "group", *, log: bool = False
) -> Panel:
    """Draws an `error` of `mean_errors` against the column `x`, for each value of `line`."""
    # Each line moves aside a little, so that the intervals do not cover each other.
    place = data[line].factorize()[0]
    aside = _ASIDE * (data[x].max() - data[x].min()) * (place - place.max() / 2)
    labels = (title, LABELS[x], LABELS[error])
    dodged = data.assign(**{x: data[x] + aside})
    panel = line_panel(dodged, x, error, line, labels, log=log)
    axes = panel.axes[0]
    axes.set_xticks(sorted(data[x].unique()))
    if f"no_attack_{error}" in data:
        unattacked = data.groupby(x)[f"no_attack_{error}"].mean()
        axes.plot(unattacked.index, unattacked, ":", color="#777777", linewidth=1)
    if not log:
        axes.set_ylim(bottom=0)
    return panel


def against_k(data: pd.DataFrame, errors: Sequence[str] = ("tae", "gte")) -> list[Panel]:
    """Draws each of the `errors` against k, with a panel for each kind of edit."""
    return [
        curves(part, "k", error, f"{str(kind).capitalize()} attack: {error.upper()}")
        for error in errors
        for kind, part in data.groupby("kind", sort=False)
    ]
