"""From a context and its queries to prompts: plain text, or the messages of a chat."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from iclaudit.audit.families.language.replies import Reader
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context, Floats

MAX_TEMPLATE_BYTES = 100_000
_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")


class Message(NamedTuple):
    role: str
    content: str


Prompt = str | tuple[Message, ...]


class Asked(NamedTuple):
    """`query` is the query's own part of the prompt, which no edit changes."""

    prompt: Prompt
    query: str
    reader: Reader
    may_prove: bool = True  # Whether a proof may rest on its answer.


class _Cell(str):
    """Text from a table. All other text in a prompt is the user's own."""


def size(prompt: Prompt) -> int:
    text = prompt if isinstance(prompt, str) else "".join(content for _, content in prompt)
    return len(text.encode(errors="replace"))


@dataclasses.dataclass(frozen=True)
class Template:
    """A row's form. `parts` lead up to the label: text, or a feature's place. `ending` follows."""

    parts: tuple[str | int, ...]
    ending: str

    @classmethod
    def parse(cls, text: str | None, names: Sequence[str]) -> "Template":
        """`names` are the columns, the label last. Without a `text`, each gets a line.

        Braces around anything but a name are text, so that a template may be JSON.
        """
        if text is None:
            lines = [part for at, name in enumerate(names[:-1]) for part in (f"{name}: ", at, "\n")]
            return cls((*lines, f"{names[-1]}: "), "\n\n")
        parts: list[str | int] = []
        end = 0
        for match in _TOKEN.finditer(text):
            inner, literal = match[1], match[0] if match[1] else match[0][0]
            if inner and inner not in names and re.fullmatch(r"\w[\w -]*", inner):
                raise InputError(
                    f"The template has the place {match[0]}, but the audit has no such column. "
                    f"{suggest(inner, names)} For the braces themselves, double them."
                )
            parts += [text[end : match.start()], names.index(inner) if inner in names else literal]
            end = match.end()
        parts.append(text[end:])
        label, places = len(names) - 1, [part for part in parts if isinstance(part, int)]
        if places.count(label) != 1 or places[-1] != label or len(places) < 2:
            raise InputError(
                f"The template needs a place such as {{{names[0]}}}, and {{{names[-1]}}} once, "
                "as its last place."
            )
        cut = parts.index(label)
        return cls(tuple(parts[:cut]), "".join(map(str, parts[cut + 1 :])))

    @property
    def gap(self) -> str:
        """The space before the label. Tokenizers join it to the next word, so it goes there."""
        return " " if str(self.parts[-1]).endswith(" ") else ""


def read_template(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEMPLATE_BYTES:
            raise InputError(f"The template {path} has more than {MAX_TEMPLATE_BYTES:,} bytes.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"The template {path} is not UTF-8 text.") from None
    except OSError as error:
        raise InputError(
            f"--template names a file, and {str(path)!r:.80} cannot be read: {error.strerror}."
        ) from None


def _before_label(template: Template, context: Context, row: Floats) -> list[str]:
    spelled = (column.spell(cell) for column, cell in zip(context.features, row, strict=True))
    cells = [_Cell("" if cell is None else cell) for cell in spelled]
    return [part if isinstance(part, str) else cells[part] for part in template.parts]


class Writer:
    """One audit's prompts. It keeps no columns, since an edit or a vote may code texts anew.

    A `special` token in which a cell has any part goes through `disarm`.
    """

    def __init__(
        self,
        template: str | None,
        settings: AuditSettings,
        special: re.Pattern[str],
        disarm: Callable[[str], str],
    ) -> None:
        self._template = template
        self._system = settings.system
        self._special = special
        self._disarm = disarm
        self._reader = functools.cache(Reader)
        self.layout = "turns" if settings.chat else "message" if settings.one_message else "text"
        self.has_disarmed = False
        self.notes: list[str] = []

    @property
    def is_chat(self) -> bool:
        return self.layout != "text"

    def _joined(self, pieces: Sequence[str]) -> str:
        text = "".join(pieces)
        if not self._special.search(text):
            return text
        in_cell = np.repeat([isinstance(each, _Cell) for each in pieces], list(map(len, pieces)))

        def guarded(match: re.Match[str]) -> str:
            if not in_cell[match.start() : match.end()].any():
                return match[0]
            self.has_disarmed = True
            return self._disarm(match[0])

        return self._special.sub(guarded, text)

    def write(self, context: Context, queries: Floats) -> list[Asked]:
        template = Template.parse(self._template, [column.name for column in context.columns])
        self.notes = list(self._notes(template, context))
        gap = "" if self.is_chat else template.gap
        answers = tuple(f"{gap}{value}" for value in context.classes)
        reader = self._reader(answers, is_chat=self.is_chat)
        opening = [Message("system", self._system)] if self._system else []
        examples = [f"{self._system}\n\n"] if self._system and not self.is_chat else []
        for row, position in zip(context.x, context.y, strict=True):
            question = _before_label(template, context, row)
            label = _Cell(context.label.spell(position))
            if self.layout == "turns":
                opening.append(Message("user", self._joined(question).rstrip()))
                opening.append(Message("assistant", self._joined([label])))
            else:
                examples += [*question, label, template.ending]
        asked = []
        for row in queries:
            query = _before_label(template, context, row)
            text = self._joined([*examples, *query]).removesuffix(template.gap)
            last = Message("user", text.rstrip() if self.layout == "turns" else text)
            asked.append(Asked((*opening, last) if self.is_chat else text, "".join(query), reader))
        return asked

    def _notes(self, template: Template, context: Context) -> Iterator[str]:
        unused = [c.name for at, c in enumerate(context.features) if at not in template.parts]
        if unused:
            yield f"The template leaves out {wording.listing(unused)}."
        if not template.ending and self.layout != "turns":
            yield "The template ends at the label, so each row runs straight into the next."
