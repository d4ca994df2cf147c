"""The base class that gives every public result a brief repr, notebook HTML, a table and a plot."""

import abc
import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from iclaudit.support import wording
from iclaudit.support.errors import escaped, shorten

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MAX_LINES = 25
_TEXT_WIDTH = 100
_MAX_TABLE_WIDTH = 120
_ROWS_SHOWN = 5
_MAX_CELL_LENGTH = 30


class Summary(NamedTuple):
    """The text that describes a result when it is printed or shown in a notebook.

    Attributes:
        headline: The main numbers, in a sentence or two.
        facts: Further numbers in words, each keyed by the name of the attribute that holds it.
        notes: Warnings and limitations, in sentences.
    """

    headline: str
    facts: Mapping[str, str] = {}
    notes: Sequence[str] = ()


def _cell_text(value: Any) -> str:
    """Format a table's value for display: rounded, shortened, with control characters escaped."""
    number = float(value) if getattr(value, "dtype", None) == "float32" else value
    return escaped(shorten(wording.value(number, 4), _MAX_CELL_LENGTH))


class Presented(abc.ABC):
    """A base class for results that print briefly, show as HTML, and offer a table and a plot.

    A subclass implements `_summary`, `to_frame` and `plot`. It inherits a repr of at most 25
    lines, and the HTML that a notebook shows.
    """

    @abc.abstractmethod
    def _summary(self) -> Summary:
        """Return the text that describes the result in its repr and in a notebook."""

    @abc.abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """Return the result as a DataFrame."""

    @abc.abstractmethod
    def plot(self) -> "Figure":
        """Return the most useful plot of the result, as a Matplotlib figure."""

    def _preview(self) -> "pd.DataFrame":
        """Return the table whose first rows are displayed, which by default is `to_frame()`."""
        return self.to_frame()

    def _head_and_footer(self) -> tuple["pd.DataFrame", str]:
        """Return the table's first rows as text, and a sentence on how to get the whole table."""
        head = self._preview().head(_ROWS_SHOWN).astype(object)
        head = head.where(head.notna(), None).map(_cell_text).rename(columns=_cell_text)
        rows = wording.plural(len(self.to_frame()), "row")
        return head, f"to_frame() gives a table of {rows}, and plot() a picture."

    def __repr__(self) -> str:
        headline, facts, notes = self._summary()
        paragraphs = [headline, *(f"{name}: {text}" for name, text in facts.items()), *notes]
        wrapper = textwrap.TextWrapper(_TEXT_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        lines = [line for text in paragraphs for line in wrapper.wrap(escaped(text))]
        head, footer = self._head_and_footer()
        table = head.to_string(index=False).splitlines()
        # The summary matters more than the table, so a table that does not fit is left out.
        fits = len(lines) + len(table) + 1 < _MAX_LINES and max(map(len, table)) <= _MAX_TABLE_WIDTH
        if fits and not head.empty:
            lines += ["", *table]
        if len(lines) >= _MAX_LINES:
            lines[_MAX_LINES - 2 :] = ["..."]
        return "\n".join([*lines, footer])

    def _repr_html_(self) -> str:
        """Return the result's summary and first rows as HTML, which a notebook displays."""
        headline, facts, notes = self._summary()
        head, footer = self._head_and_footer()
        items = [
            f"<code>{html.escape(name)}</code>: {html.escape(text)}" for name, text in facts.items()
        ]
        items += map(html.escape, notes)
        table = "" if head.empty else head.to_html(index=False, border=0, escape=True)
        # These CSS classes keep a notebook from reading a user's dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{html.escape(headline)}</strong></p>"
            f"<ul>{''.join(f'<li>{item}</li>' for item in items)}</ul>"
            f"{table}<p>{footer}</p></div>"
        )
