"""The construction of few-shot prompts from a table's rows, as plain text or as chat messages."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from iclaudit.audit.families.language.class_matching import ClassMatcher
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import wording
from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.context import Context, Floats

MAX_TEMPLATE_BYTES = 100_000
# A doubled brace, or a pair of braces on one line, whose content is captured.
_BRACES = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")


class Message(NamedTuple):
    """One message of a chat, whose `role` is "system", "user" or "assistant"."""

    role: str
    content: str


Prompt = str | tuple[Message, ...]


class QueryPrompt(NamedTuple):
    """The few-shot prompt for one query, with what is needed to interpret the model's reply.

    Attributes:
        prompt: The examples, followed by the query.
        query_text: The query's own part of the prompt. No edit changes it, so it identifies the
            query across edits.
        matcher: The classes, and the rules by which one is read from a reply.
        may_support_proof: Whether a lower bound may rest on the prediction for this prompt. That is
            not so for a prompt that only measures accuracy.
    """

    prompt: Prompt
    query_text: str
    matcher: ClassMatcher
    may_support_proof: bool = True


class _CellText(str):
    """A string marked as coming from a table's cell, and so untrusted, unlike a template's text."""


def size_in_bytes(prompt: Prompt) -> int:
    """Return the length in UTF-8 of a plain `prompt`, or of all the messages of a chat."""
    text = prompt if isinstance(prompt, str) else "".join(message.content for message in prompt)
    return len(text.encode(errors="replace"))


@dataclasses.dataclass(frozen=True)
class RowTemplate:
    """A parsed template that says how one row of a table is written as an example in a prompt.

    Attributes:
        parts: All that comes before the label. A string is literal text, and an integer is the
            index of the feature whose cell goes there.
        ending: The literal text that follows the label.
    """

    parts: tuple[str | int, ...]
    ending: str

    @classmethod
    def parse(cls, text: str | None, names: Sequence[str]) -> "RowTemplate":
        """Parse a template with `{column}` placeholders, of which the label's comes last.

        A doubled brace stands for one. Braces around anything that does not look like a name are
        literal text too, so that a template may be JSON.

        Args:
            text: The template, or None for one line `column: value` for each column.
            names: The names of the columns, the label last.

        Raises:
            InputError: If a placeholder names no column, the label is not the last placeholder or
                is repeated, or no feature has a placeholder.
        """
        parts: list[str | int] = []
        if text is None:
            for index, name in enumerate(names[:-1]):
                parts += [f"{name}: ", index, "\n"]
            return cls((*parts, f"{names[-1]}: "), "\n\n")
        end = 0
        for match in _BRACES.finditer(text):
            parts += [text[end : match.start()], _template_part(match, names)]
            end = match.end()
        parts.append(text[end:])
        label = len(names) - 1
        placeholders = [part for part in parts if isinstance(part, int)]
        if placeholders.count(label) != 1 or placeholders[-1] != label or len(placeholders) < 2:
            raise InputError(
                f"The --template file needs a placeholder for a feature, such as {{{names[0]}}}, "
                f"and it needs {{{names[-1]}}} once, as its last placeholder."
            )
        label_index = parts.index(label)
        return cls(tuple(parts[:label_index]), "".join(map(str, parts[label_index + 1 :])))

    @property
    def space_before_label(self) -> str:
        """The space that the template has just before the label, or "" if it has none.

        Tokenizers join a space to the next word, so it belongs to the class and not to the prompt.
        """
        return " " if str(self.parts[-1]).endswith(" ") else ""


def _template_part(braces: re.Match[str], names: Sequence[str]) -> str | int:
    """Return what some braces in a template stand for: a column's index, or literal text.

    Args:
        braces: A match of a doubled brace, or of a pair of braces and their content.
        names: The names of the columns.

    Raises:
        InputError: If the content looks like a name, but no column has that name.
    """
    content = braces[1]
    if content is None:
        return braces[0][0]
    if content in names:
        return names.index(content)
    if re.fullmatch(r"\w[\w -]*", content):
        raise InputError(
            f"The --template file has the placeholder {braces[0]}, but the audit has no such "
            f"column. {suggest(content, names)} To write a literal brace, double it."
        )
    return braces[0]


def read_template(path: Path) -> str:
    """Return the text of the template file at `path`.

    Raises:
        InputError: If the file cannot be read, is too large, or is not UTF-8.
    """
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


def _pieces_before_label(template: RowTemplate, context: Context, row: Floats) -> list[str]:
    """Fill a template with one row's features, and return the pieces of text up to the label.

    Args:
        template: The template to fill.
        context: The rows whose columns decode the features.
        row: [features]. A missing value is written as nothing.
    """
    values = (column.spell(cell) for column, cell in zip(context.features, row, strict=True))
    cells = [_CellText("" if value is None else value) for value in values]
    return [part if isinstance(part, str) else cells[part] for part in template.parts]


class PromptBuilder:
    """The builder of one audit's few-shot prompts, which keeps cells from injecting special tokens.

    It stores no columns between calls, since an edit or an ensemble may encode the texts anew.

    Args:
        template: The text of the row template, or None for the default one.
        settings: The audit's settings, which give the system prompt and the layout.
        special_token_pattern: The pattern of the model's special tokens, such as `<|end|>`.
        escape: A function that makes a special token plain text. It is applied to each one that
            comes from a cell, even in part.

    Attributes:
        layout: "text" for a plain completion, "message" for all the text as one chat message, or
            "turns" for a user's and an assistant's message for each example.
        has_escaped_tokens: Whether a special token from a cell has been escaped in this audit.
        notes: The warnings for the user about the template, as of the latest `build`.
    """

    def __init__(
        self,
        template: str | None,
        settings: AuditSettings,
        special_token_pattern: re.Pattern[str],
        escape: Callable[[str], str],
    ) -> None:
        self._template = template
        self._system = settings.system
        self._special_token_pattern = special_token_pattern
        self._escape = escape
        self._matcher_for = functools.cache(ClassMatcher)
        self.layout: Literal["text", "message", "turns"] = "text"
        if settings.chat:
            self.layout = "turns"
        elif settings.one_message:
            self.layout = "message"
        self.has_escaped_tokens = False
        self.notes: list[str] = []

    @property
    def is_chat(self) -> bool:
        """Whether the prompts are chat messages, and not plain text to complete."""
        return self.layout != "text"

    def _join_and_escape(self, pieces: Sequence[str]) -> str:
        """Join `pieces` of text, and escape each special token that overlaps a table's cell."""
        text = "".join(pieces)
        if not self._special_token_pattern.search(text):
            return text
        is_cell = [isinstance(piece, _CellText) for piece in pieces]
        character_is_from_cell = np.repeat(is_cell, list(map(len, pieces)))

        def escape_if_from_cell(match: re.Match[str]) -> str:
            if not character_is_from_cell[match.start() : match.end()].any():
                return match[0]
            self.has_escaped_tokens = True
            return self._escape(match[0])

        return self._special_token_pattern.sub(escape_if_from_cell, text)

    def build(self, context: Context, queries: Floats) -> list[QueryPrompt]:
        """Return a prompt for each query: the context's rows as examples, and then that query.

        Args:
            context: The examples, in the order in which they are written.
            queries: [queries, features].
        """
        template = RowTemplate.parse(self._template, [column.name for column in context.columns])
        self.notes = list(self._template_warnings(template, context))
        space = "" if self.is_chat else template.space_before_label
        class_texts = tuple(f"{space}{value}" for value in context.classes)
        matcher = self._matcher_for(class_texts, is_chat=self.is_chat)

        # What all queries share is either whole messages, or text that the query's own continues.
        shared_messages: list[Message] = []
        shared_text: list[str] = []
        if self._system and self.is_chat:
            shared_messages.append(Message("system", self._system))
        elif self._system:
            shared_text.append(f"{self._system}\n\n")
        for row, class_index in zip(context.x, context.y, strict=True):
            features = _pieces_before_label(template, context, row)
            label = _CellText(context.label.spell(class_index))
            if self.layout == "turns":
                shared_messages.append(Message("user", self._join_and_escape(features).rstrip()))
                shared_messages.append(Message("assistant", self._join_and_escape([label])))
            else:
                shared_text += [*features, label, template.ending]

        prompts = []
        for row in queries:
            query = _pieces_before_label(template, context, row)
            text = self._join_and_escape([*shared_text, *query])
            text = text.removesuffix(template.space_before_label)
            if self.layout == "turns":
                text = text.rstrip()
            prompt = (*shared_messages, Message("user", text)) if self.is_chat else text
            prompts.append(QueryPrompt(prompt, "".join(query), matcher))
        return prompts

    def _template_warnings(self, template: RowTemplate, context: Context) -> Iterator[str]:
        """Yield a warning if the `template` omits a feature, or puts nothing between examples."""
        unused = [
            column.name
            for index, column in enumerate(context.features)
            if index not in template.parts
        ]
        if unused:
            yield f"The template leaves out {wording.listing(unused)}."
        if not template.ending and self.layout != "turns":
            yield (
                "The template ends at the label, so each row runs straight into the next. "
                "To separate the rows, end the --template file with a line break."
            )
