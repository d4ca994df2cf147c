"""How every public result presents itself: as brief text, as HTML, as a table and as a picture."""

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

MOST_LINES = 25
_WIDTH = 100
_ROWS_SHOWN = 5
_LONGEST_CELL = 30


class Summary(NamedTuple):
    """What a result says of itself.

    Attributes:
        headline: The main figures, in a sentence or two.
        facts: Further figures in words, each under the name of its attribute.
        notes: Warnings and limits, in sentences.
    """

    headline: str
    facts: Mapping[str, str] = {}
    notes: Sequence[str] = ()


def _cell(value: Any) -> str:
    number = float(value) if getattr(value, "dtype", None) == "float32" else value
    return escaped(shorten(wording.value(number, 4), _LONGEST_CELL))


class Presented(abc.ABC):
    """A result that prints briefly, shows as HTML in a notebook, and has a table and a picture."""

    @abc.abstractmethod
    def _summary(self) -> Summary: ...

    @abc.abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """Returns the result as a DataFrame."""

    @abc.abstractmethod
    def plot(self) -> "Figure":
        """Returns the result's most useful picture, as a Matplotlib figure."""

    def _preview(self) -> "pd.DataFrame":
        """Returns the table whose first rows are printed."""
        return self.to_frame()

    def _first_rows(self) -> tuple["pd.DataFrame", str]:
        """Returns those rows as text, and a sentence that says where the rest is."""
        head = self._preview().head(_ROWS_SHOWN).astype(object)
        head = head.where(head.notna(), None).map(_cell).rename(columns=_cell)
        rows = wording.plural(len(self.to_frame()), "row")
        return head, f"to_frame() gives a table of {rows}, and plot() a picture."

    def __repr__(self) -> str:
        headline, facts, notes = self._summary()
        paragraphs = [headline, *(f"{name}: {text}" for name, text in facts.items()), *notes]
        wrapper = textwrap.TextWrapper(_WIDTH, subsequent_indent="  ", break_on_hyphens=False)
        lines = [line for text in paragraphs for line in wrapper.wrap(escaped(text))]
        head, rest = self._first_rows()
        table = head.to_string(index=False).splitlines()
        # The words come first, so a table that does not fit is left out.
        fits = len(lines) + len(table) + 1 < MOST_LINES and max(map(len, table)) <= _WIDTH + 20
        if fits and not head.empty:
            lines += ["", *table]
        if len(lines) >= MOST_LINES:
            lines[MOST_LINES - 2 :] = ["..."]
        return "\n".join([*lines, rest])

    def _repr_html_(self) -> str:
        headline, facts, notes = self._summary()
        head, rest = self._first_rows()
        listed = [
            f"<code>{html.escape(name)}</code>: {html.escape(text)}" for name, text in facts.items()
        ]
        listed += map(html.escape, notes)
        table = "" if head.empty else head.to_html(index=False, border=0, escape=True)
        # These classes keep a notebook from reading a user's dollar signs as a formula.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"<p><strong>{html.escape(headline)}</strong></p>"
            f"<ul>{''.join(f'<li>{item}</li>' for item in listed)}</ul>"
            f"{table}<p>{rest}</p></div>"
        )
