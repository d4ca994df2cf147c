"""From a context and its queries to prompts: plain text, or the messages of a chat."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from iclaudit.adapters.language.template import Template, read_template
from iclaudit.config.audit import AuditSettings
from iclaudit.core import wording
from iclaudit.core.context import Column, Context, Floats

Layout = Literal["text", "turns", "message"]


class Message(NamedTuple):
    role: str
    content: str


Prompt = str | tuple[Message, ...]


class Writer:
    """`bind` comes first, since a template's places are a table's columns."""

    _template: Template

    def __init__(self, settings: AuditSettings) -> None:
        self._text = None if settings.template is None else read_template(settings.template)
        self._system = settings.system
        self.layout: Layout = (
            "turns" if settings.chat else "message" if settings.one_message else "text"
        )

    def bind(self, columns: tuple[Column, ...]) -> None:
        names = [column.name for column in columns]
        self._columns = columns
        self._template = (
            Template.default(names) if self._text is None else Template.parse(self._text, names)
        )

    @property
    def answers(self) -> list[str]:
        """Each class as it would follow a prompt."""
        gap = self._template.gap if self.layout == "text" else ""
        return [f"{gap}{value}" for value in self._columns[-1].values]

    def _before_label(self, row: Floats) -> str:
        cells = (column.spell(cell) for column, cell in zip(self._columns, row, strict=False))
        return self._template.before_label(["" if cell is None else str(cell) for cell in cells])

    def write(self, context: Context, queries: Floats) -> list[Prompt]:
        shots = [
            (self._before_label(row), str(context.label.spell(label)))
            for row, label in zip(context.x, context.y, strict=True)
        ]
        asked = [self._before_label(row).removesuffix(self._template.gap) for row in queries]
        opening = [Message("system", self._system)] if self._system else []
        if self.layout == "turns":
            for question, label in shots:
                opening += [Message("user", question.rstrip()), Message("assistant", label)]
            return [(*opening, Message("user", query.rstrip())) for query in asked]
        examples = "".join(question + label + self._template.ending for question, label in shots)
        if self.layout == "message":
            return [(*opening, Message("user", examples + query)) for query in asked]
        system = f"{self._system}\n\n" if self._system else ""
        return [system + examples + query for query in asked]

    def notes(self) -> Iterator[str]:
        unused = [
            c.name for at, c in enumerate(self._columns[:-1]) if at not in self._template.parts
        ]
        if unused:
            yield f"The template leaves out {wording.listing(unused)}."
        if not self._template.ending and self.layout != "turns":
            yield "The template ends at the label, so each row runs straight into the next."
