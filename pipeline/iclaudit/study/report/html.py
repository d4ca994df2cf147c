"""Renders the one page template. It escapes all text, and needs no network."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from iclaudit.study.report.figure import Figure, data_url, svg_url


def render_page(
    title: str,
    findings: Sequence[str],
    warnings: Sequence[str],
    tables: Mapping[tuple[str, str], pd.DataFrame],
    figures: Sequence[Figure],
) -> str:
    """`tables` maps a heading and a caption to cells that are already text."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["svg_url"] = svg_url
    environment.filters["csv_url"] = lambda data: data_url(
        data.to_csv(index=False).encode(), "text/csv"
    )
    return environment.get_template("page.html").render(
        title=title, findings=findings, warnings=warnings, tables=tables, figures=figures
    )
