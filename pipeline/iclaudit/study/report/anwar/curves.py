"""The line plots in most figures of Anwar et al.: an attack's error against k or α."""

from collections.abc import Sequence

import pandas as pd

from iclaudit.study.common import statistics
from iclaudit.study.report.anwar.comparisons import prompt_errors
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
# The horizontal offset between neighbouring lines, as a share of the range of x.
_DODGE = 0.012
UNATTACKED_NOTE = "A dotted line shows the error with no attack."


def mean_errors(rows: pd.DataFrame, keys: Sequence[str], errors: Sequence[str]) -> pd.DataFrame:
    """Summarise squared errors by their mean and median over prompts, with 95% intervals.

    Args:
        rows: Results that have an `{error}_each` column of per-prompt arrays for each error.
        keys: The columns to group by. Within a group, each prompt is first averaged over the rows.
        errors: The names of the errors, such as "tae" and "gte".

    Returns:
        A row for each combination of the `keys`. It has `{error}` and `{error}_median` with their
        intervals, `no_attack_{error}` where that is known, and the number of `prompts`.
    """
    means = []
    for values, part in rows.groupby(list(keys), sort=False):
        row = dict(zip(keys, values, strict=True))
        for error in errors:
            by_prompt = prompt_errors(part, error)
            mean = statistics.mean(by_prompt)
            row |= mean._replace(low=max(mean.low, 0.0)).columns(error)
            row |= statistics.median(by_prompt).columns(f"{error}_median")
            if f"no_attack_{error}_each" in part:
                row[f"no_attack_{error}"] = prompt_errors(part, f"no_attack_{error}").mean()
        means.append(row | {"prompts": len(by_prompt)})
    return pd.DataFrame(means)


def error_panel(
    data: pd.DataFrame, x: str, error: str, title: str, line: str = "group", *, log: bool = False
) -> Panel:
    """Plot an error under attack against k or α, with a dotted line for the error with no attack.

    Args:
        data: A table that `mean_errors` returned.
        x: The column on the horizontal axis: "k" or "alpha".
        error: The column on the vertical axis.
        title: The panel's title.
        line: The column whose values each get a line.
        log: Whether the vertical axis is logarithmic.
    """
    # Each line is moved sideways a little, so that the intervals do not cover each other.
    line_index = data[line].factorize()[0]
    offset = _DODGE * (data[x].max() - data[x].min()) * (line_index - line_index.max() / 2)
    labels = (title, LABELS[x], LABELS[error])
    dodged = data.assign(**{x: data[x] + offset})
    panel = line_panel(dodged, x, error, line, labels, log=log)
    axes = panel.axes[0]
    axes.set_xticks(sorted(data[x].unique()))
    if f"no_attack_{error}" in data:
        unattacked = data.groupby(x)[f"no_attack_{error}"].mean()
        axes.plot(unattacked.index, unattacked, ":", color="#777777", linewidth=1)
    if not log:
        axes.set_ylim(bottom=0)
    return panel


def panels_against_k(data: pd.DataFrame, errors: Sequence[str] = ("tae", "gte")) -> list[Panel]:
    """Plot each of the `errors` in `data` against k, with a panel for each kind of edit."""
    return [
        error_panel(part, "k", error, f"{str(kind).capitalize()} attack: {error.upper()}")
        for error in errors
        for kind, part in data.groupby("kind", sort=False)
    ]
