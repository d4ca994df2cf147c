"""From prompts to the tokens that transformers would give, but a cell places no special one."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from iclaudit.audit.families.language.prompts import Message, Prompt
from iclaudit.support.errors import InputError

# No tokenizer's choice at the end of a text depends on what lies further back than this.
_TAIL = 16
_MARK = "\U0010fffd"  # A private character, between two of which hidden text stands in hexadecimal.
_HIDDEN = re.compile(f"{_MARK}((?:[0-9a-f]{{2}})+){_MARK}")
_ANY_REPLY = "Xq7"


class Ask(NamedTuple):
    """A prompt's tokens, and for each class those that follow.

    `fused` are the prompt's last tokens, if a class changes them. `stem` is without those.
    With `reads_on`, the token after each whole class is wanted too.
    """

    stem: list[int]
    endings: list[tuple[int, ...]]
    fused: tuple[int, ...] = ()
    reads_on: bool = False

    @property
    def length(self) -> int:
        return len(self.stem) + max(map(len, self.endings))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(unequal, min(len(first), len(second)))


def hide(text: str) -> str:
    """Keeps special text from a chat template and the tokenizer, until `Tokens.encode` is ready."""
    return f"{_MARK}{text.encode().hex()}{_MARK}"


def _reveal(hidden: str) -> str:
    return bytes.fromhex(hidden).decode(errors="replace")


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: at for at, token in added if token.special}
        self._special |= zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        self._forbidden = set(self._special.values()) - {tokenizer.unk_token_id}
        longest_first = sorted([*self._special, _MARK], key=len, reverse=True)
        self.special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        # Some tokenizers open a text with a token, and some close it too, as a prompt must not.
        marked, bare = tokenizer.encode("a"), self._encode("a", as_text=False)
        self._opening = marked[: marked.index(bare[0])] if bare else []
        self._endings: dict[tuple[Any, ...], tuple[int, list[tuple[int, ...]]]] = {}

    def _encode(self, text: str, *, as_text: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )
        if as_text and (found := self._forbidden.intersection(tokens)):
            raise InputError(
                f"A cell holds {self._tokenizer.decode([min(found)])!r}, which this model's "
                "tokenizer can only read as a special token. Take it out."
            )
        return tokens

    def _render(self, prompt: Sequence[Message], **options: bool) -> str:
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template. Leave out --chat and --one_message.")
        messages = [message._asdict() for message in prompt]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except jinja2.TemplateError as error:
            raise InputError(
                f"The model's chat template refused the prompt: {error}. If it takes no system "
                "prompt, leave out --system."
            ) from None

    def _text(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return self._render(prompt, add_generation_prompt=True, enable_thinking=False)

    def thinks_by_default(self) -> bool:
        chat = (Message("user", _ANY_REPLY),)
        return self._text(chat) != self._render(chat, add_generation_prompt=True)

    def _before_reply(self, prompt: Prompt) -> str:
        """What a chat template puts between the prompt and a reply, such as Mistral's space."""
        if isinstance(prompt, str):
            return ""
        answered = self._render((*prompt, Message("assistant", _ANY_REPLY)), enable_thinking=False)
        before, asked = answered.rpartition(_ANY_REPLY)[0], self._text(prompt)
        return before.removeprefix(asked) if before.startswith(asked) else ""

    def spell(self, prompt: Prompt) -> str:
        opening = self._tokenizer.decode(self._opening) if isinstance(prompt, str) else ""
        return f"{opening}{_HIDDEN.sub(lambda match: _reveal(match[1]), self._text(prompt))}"

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def encode(self, prompt: Prompt, ending: str = "") -> list[int]:
        tokens = list(self._opening) if isinstance(prompt, str) else []
        parts = _HIDDEN.split(self._text(prompt) + ending)
        if len(parts) == 1:
            return tokens + self._encode(parts[0], as_text=False)
        # Every special token that is not hidden is the user's or the chat template's own.
        run = ""
        for at, part in enumerate(parts):
            for place, piece in enumerate([_reveal(part)] if at % 2 else self.special.split(part)):
                if place % 2 and piece in self._special:
                    tokens += [*self._encode(run, as_text=True), self._special[piece]]
                    run = ""
                else:
                    run += piece
        return tokens + self._encode(run, as_text=True)

    def ask(self, prompt: Prompt, answers: Sequence[str]) -> Ask:
        """A class may fuse with the prompt's last tokens. Those then count as every class's."""
        tokens = self.encode(prompt)
        key = (*tokens[-_TAIL:], *answers)
        if key not in self._endings:
            lead = self._before_reply(prompt)
            guarded = (self.special.sub(lambda match: hide(match[0]), each) for each in answers)
            whole = [self.encode(prompt, lead + answer) for answer in guarded]
            cut = min(min(shared_length(tokens, each), len(each) - 1) for each in whole)
            endings = [tuple(each[cut:]) for each in whole]
            for at, ending in enumerate(endings):
                if (first := endings.index(ending)) != at:
                    raise InputError(
                        f"The model reads the classes {answers[first].strip()!r} and "
                        f"{answers[at].strip()!r} as the same tokens. Rename one."
                    )
            self._endings[key] = len(tokens) - cut, endings
        fused, endings = self._endings[key]
        cut = len(tokens) - fused
        return Ask(tokens[:cut], endings, tuple(tokens[cut:]))
