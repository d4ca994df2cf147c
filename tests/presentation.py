"""The checks that every public result must pass."""

import html.parser
import io

import pandas as pd
from matplotlib.figure import Figure

TABLE_TAGS = ("table", "thead", "tbody", "tr", "th", "td")


def tags_and_text(page):
    tags, text = set(), []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = text.append
    parser.feed(page)
    return tags, "".join(text)


def check_presents_itself(result, rows):
    lines = repr(result).splitlines()
    assert len(lines) <= 25
    assert all(line.isprintable() and len(line) <= 120 for line in lines)
    assert str(result) == repr(result)

    tags, text = tags_and_text(result._repr_html_())
    assert tags <= {"div", "p", "strong", "ul", "li", "code", *TABLE_TAGS}
    assert text.startswith(lines[0][:30])

    assert isinstance(result.to_frame(), pd.DataFrame)
    assert len(result.to_frame()) == rows
    figure = result.plot()
    assert isinstance(figure, Figure)
    assert figure.axes[0].has_data()
    figure.savefig(io.BytesIO(), format="png", dpi=30)
