"""From a context and its queries to prompts: plain text, or the messages of a chat."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from iclaudit.audit.language.reading import Reader
from iclaudit.audit.language.template import Template, read_template
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.tables.context import Column, Context, Floats

Layout = Literal["text", "turns", "message"]


class Message(NamedTuple):
    role: str
    content: str


Prompt = str | tuple[Message, ...]


class Asked(NamedTuple):
    """`query` is the query's own part of the prompt, which no edit changes."""

    prompt: Prompt
    query: str
    may_prove: bool = True  # Whether a proof may rest on its answer.


class _Cell(str):
    """Text from a table. All other text in a prompt is the user's own."""


def size(prompt: Prompt) -> int:
    text = prompt if isinstance(prompt, str) else "".join(content for _, content in prompt)
    return len(text.encode(errors="replace"))


class Writer:
    """`bind` comes first, since a template's places are a table's columns."""

    _template: Template

    def __init__(self, settings: AuditSettings) -> None:
        self._text = None if settings.template is None else read_template(settings.template)
        self._system = settings.system
        self.layout: Layout = (
            "turns" if settings.chat else "message" if settings.one_message else "text"
        )
        self._special: re.Pattern[str] | None = None
        self._disarm: Callable[[str], str] = str
        self._has_disarmed = False
        self._readers: dict[tuple[object, ...], Reader] = {}

    def guard(self, special: re.Pattern[str], disarm: Callable[[str], str]) -> None:
        """From now on, a `special` token in which a cell has any part goes through `disarm`."""
        self._special, self._disarm = special, disarm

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

    @property
    def is_chat(self) -> bool:
        return self.layout != "text"

    @property
    def reader(self) -> Reader:
        if (key := (self.layout, *self.answers)) not in self._readers:
            self._readers[key] = Reader(self.answers, is_chat=self.is_chat)
        return self._readers[key]

    def _before_label(self, row: Floats) -> list[str]:
        spelled = (column.spell(cell) for column, cell in zip(self._columns, row, strict=False))
        cells = [_Cell("" if cell is None else cell) for cell in spelled]
        return [part if isinstance(part, str) else cells[part] for part in self._template.parts]

    def _joined(self, pieces: Sequence[str]) -> str:
        text = "".join(pieces)
        if self._special is None or not self._special.search(text):
            return text
        in_cell = np.repeat([isinstance(each, _Cell) for each in pieces], list(map(len, pieces)))

        def guarded(match: re.Match[str]) -> str:
            if not in_cell[match.start() : match.end()].any():
                return match[0]
            self._has_disarmed = True
            return self._disarm(match[0])

        return self._special.sub(guarded, text)

    def write(self, context: Context, queries: Floats) -> list[Asked]:
        self.bind(context.columns)  # The parts of a vote code their texts anew.
        shots = [
            (self._before_label(row), _Cell(context.label.spell(label)))
            for row, label in zip(context.x, context.y, strict=True)
        ]
        opening = [Message("system", self._system)] if self._system else []
        examples = [f"{self._system}\n\n"] if self._system and not self.is_chat else []
        for question, label in shots:
            if self.layout == "turns":
                opening.append(Message("user", self._joined(question).rstrip()))
                opening.append(Message("assistant", self._joined([label])))
            else:
                examples += [*question, label, self._template.ending]
        asked = []
        for query in map(self._before_label, queries):
            text = self._joined([*examples, *query]).removesuffix(self._template.gap)
            last = Message("user", text.rstrip() if self.layout == "turns" else text)
            asked.append(Asked((*opening, last) if self.is_chat else text, "".join(query)))
        return asked

    def assumptions(self) -> Iterator[str]:
        if self._has_disarmed:
            yield (
                "Your program keeps a cell from placing a special token, as the audit did: a cell "
                "has text like <|end|>, and it was passed on as plain text."
            )

    def notes(self) -> Iterator[str]:
        unused = [
            c.name for at, c in enumerate(self._columns[:-1]) if at not in self._template.parts
        ]
        if unused:
            yield f"The template leaves out {wording.listing(unused)}."
        if not self._template.ending and self.layout != "turns":
            yield "The template ends at the label, so each row runs straight into the next."
