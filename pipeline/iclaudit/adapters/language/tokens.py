"""From prompts to tokens. Only the tokenizer and its chat template may place a special one."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from iclaudit.adapters.language.prompts import Prompt
from iclaudit.support.errors import InputError

# No tokenizer's choice at the end of a text depends on what lies further back than this.
_TAIL = 16
_MARK = "\U0010fffd"  # A private character, which stands in for special text in a chat template.


class Ask(NamedTuple):
    """A prompt's tokens, and for each class those that follow."""

    stem: list[int]
    endings: list[tuple[int, ...]]

    @property
    def length(self) -> int:
        return len(self.stem) + max(map(len, self.endings))


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(unequal, min(len(first), len(second)))


class Tokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._special = {token.content: at for at, token in added if token.special}
        self._special |= zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        self._forbidden = set(self._special.values()) - {tokenizer.unk_token_id}
        longest_first = sorted([*self._special, _MARK], key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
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
                f"The prompt holds {self._tokenizer.decode([min(found)])!r}, which this model's "
                "tokenizer can only read as a special token. Take it out."
            )
        return tokens

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template. Leave out --chat and --one_message.")
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True, enable_thinking=False
                )
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refused the prompt: {error}") from None

    def spell(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return f"{self._tokenizer.decode(self._opening)}{prompt}"
        return self._render([message._asdict() for message in prompt])

    def encode(self, prompt: Prompt, answer: str = "") -> list[int]:
        if isinstance(prompt, str):
            return self._opening + self._encode(prompt + answer, as_text=True)
        hidden: list[str] = []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{_MARK}{len(hidden) - 1}{_MARK}"

        messages = [{"role": r, "content": self._pattern.sub(hide, text)} for r, text in prompt]
        text = self._render(messages) + self._pattern.sub(hide, answer)
        if not hidden:
            return self._encode(text, as_text=False)
        # Every special token that is left is the template's own.
        tokens, run = [], ""
        for at, part in enumerate(text.split(_MARK)):
            for place, piece in enumerate(
                [hidden[int(part)]] if at % 2 else self._pattern.split(part)
            ):
                if place % 2:
                    tokens += [*self._encode(run, as_text=True), self._special[piece]]
                run = "" if place % 2 else run + piece
        return tokens + self._encode(run, as_text=True)

    def ask(self, prompt: Prompt, answers: Sequence[str]) -> Ask:
        """A class may fuse with the prompt's last tokens. Those then count as every class's."""
        tokens = self.encode(prompt)
        key = (*tokens[-_TAIL:], *answers)
        if key not in self._endings:
            whole = [self.encode(prompt, answer) for answer in answers]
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
        return Ask(tokens[: len(tokens) - fused], endings)
