"""The tokenization of prompts and class names, in which no table cell becomes a special token."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from iclaudit.audit.families.language.prompts import Message, Prompt
from iclaudit.support.errors import InputError

# No tokenizer's choice at the end of a text depends on what lies more tokens back than this.
_LOOKBACK_TOKENS = 16
# Hidden text is written in hexadecimal between two copies of this private-use character.
_MARKER = "\U0010fffd"
_HIDDEN_TEXT = re.compile(f"{_MARKER}((?:[0-9a-f]{{2}})+){_MARKER}")
# A made-up message, which is easy to find in what a chat template renders.
_PROBE_TEXT = "Xq7"


class TokenizedPrompt(NamedTuple):
    """The token ids of a prompt, and for each class the token ids that would continue it.

    Attributes:
        prefix: The prompt's tokens, up to the first one that some class would change.
        continuations: For each class, the tokens that follow the `prefix` when it is written out.
        merged_tail: The prompt's own tokens after the `prefix`. There are some only if the
            tokenizer merges the end of the prompt with the start of a class.
        wants_next_token: Whether the likeliest token after each whole class is wanted too.
    """

    prefix: list[int]
    continuations: list[tuple[int, ...]]
    merged_tail: tuple[int, ...] = ()
    wants_next_token: bool = False

    @property
    def length(self) -> int:
        """The number of tokens in the prompt together with its longest class."""
        return len(self.prefix) + max(map(len, self.continuations))


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of leading tokens in which the sequences `first` and `second` agree."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


def hide(text: str) -> str:
    """Encode `text` in hexadecimal, so that no chat template or tokenizer sees a special token.

    `PromptTokenizer.encode` restores the text, and tokenizes it as ordinary characters.
    """
    return f"{_MARKER}{text.encode().hex()}{_MARKER}"


def _reveal(hexadecimal: str) -> str:
    return bytes.fromhex(hexadecimal).decode(errors="replace")


class PromptTokenizer:
    """A wrapper of a Hugging Face tokenizer that encodes prompts, chats and the classes after them.

    It gives the tokens that transformers would give, except that text passed through `hide` never
    becomes a special token.

    Args:
        tokenizer: The model's tokenizer, with any chat template.

    Attributes:
        special_token_pattern: The pattern of the text that must be hidden if a cell holds it: the
            tokenizer's special tokens, and the character that marks hidden text.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder.items()
        self._special_ids = {token.content: token_id for token_id, token in added if token.special}
        self._special_ids.update(
            zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
        )
        self._forbidden_ids = set(self._special_ids.values()) - {tokenizer.unk_token_id}
        longest_first = sorted([*self._special_ids, _MARKER], key=len, reverse=True)
        self.special_token_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        # Some tokenizers add a token before a text, and some add one after it too. A prompt is to
        # be continued, so it gets only those that come before.
        wrapped, bare = tokenizer.encode("a"), self._encode_text("a", as_plain_text=False)
        self._start_tokens = wrapped[: wrapped.index(bare[0])] if bare else []
        self._continuation_cache: dict[tuple[Any, ...], tuple[int, list[tuple[int, ...]]]] = {}

    def _encode_text(self, text: str, *, as_plain_text: bool) -> list[int]:
        """Return the token ids of a text, with no start or end token added.

        Args:
            text: The text to tokenize.
            as_plain_text: Whether to split special tokens into ordinary ones.

        Raises:
            InputError: If the text is to be plain, but the tokenizer cannot split a special token.
        """
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_plain_text, verbose=False
        )
        if not as_plain_text:
            return tokens
        if forbidden := self._forbidden_ids.intersection(tokens):
            raise InputError(
                f"A cell holds {self._tokenizer.decode([min(forbidden)])!r}, which this model's "
                "tokenizer can only read as a special token. Remove that text from the table."
            )
        return tokens

    def _apply_chat_template(self, chat: Sequence[Message], **options: bool) -> str:
        """Return a `chat` as the text that the model's chat template renders with the `options`."""
        if not self._tokenizer.chat_template:
            raise InputError("This model has no chat template. Leave out --chat and --one_message.")
        messages = [message._asdict() for message in chat]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except jinja2.TemplateError as error:
            raise InputError(
                f"The model's chat template refused the prompt: {error}. If it takes no system "
                "prompt, leave out --system."
            ) from None

    def _as_text(self, prompt: Prompt) -> str:
        """Return a plain `prompt` as it is, or a chat rendered up to the reply, thinking off."""
        if isinstance(prompt, str):
            return prompt
        return self._apply_chat_template(prompt, add_generation_prompt=True, enable_thinking=False)

    def thinks_by_default(self) -> bool:
        """Return whether passing `enable_thinking=False` changes what the chat template renders."""
        chat = (Message("user", _PROBE_TEXT),)
        return self._as_text(chat) != self._apply_chat_template(chat, add_generation_prompt=True)

    def _text_before_reply(self, prompt: Prompt) -> str:
        """Return any text that the chat template puts before a reply, such as Mistral's space."""
        if isinstance(prompt, str):
            return ""
        chat_with_reply = (*prompt, Message("assistant", _PROBE_TEXT))
        rendered = self._apply_chat_template(chat_with_reply, enable_thinking=False)
        up_to_reply = rendered.rpartition(_PROBE_TEXT)[0]
        prompt_text = self._as_text(prompt)
        return up_to_reply.removeprefix(prompt_text) if up_to_reply.startswith(prompt_text) else ""

    def render(self, prompt: Prompt) -> str:
        """Return the text of a `prompt` as the model gets it, with start token or chat template."""
        start = self._tokenizer.decode(self._start_tokens) if isinstance(prompt, str) else ""
        text = _HIDDEN_TEXT.sub(lambda match: _reveal(match[1]), self._as_text(prompt))
        return f"{start}{text}"

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of some token ids, without any special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def encode(self, prompt: Prompt, continuation: str = "") -> list[int]:
        """Return the token ids of a `prompt`, followed by the text of any `continuation`."""
        tokens = list(self._start_tokens) if isinstance(prompt, str) else []
        parts = _HIDDEN_TEXT.split(self._as_text(prompt) + continuation)
        if len(parts) == 1:
            return tokens + self._encode_text(parts[0], as_plain_text=False)
        # A special token that is not hidden is the user's or the chat template's own, and keeps its
        # id. All that lies between two of those is tokenized in one piece, as plain text. In the
        # result of each split, the matches of the pattern have the odd indices.
        plain_text = ""
        for part_index, part in enumerate(parts):
            if part_index % 2:
                plain_text += _reveal(part)
                continue
            for piece_index, piece in enumerate(self.special_token_pattern.split(part)):
                if piece_index % 2 and piece in self._special_ids:
                    tokens += self._encode_text(plain_text, as_plain_text=True)
                    tokens.append(self._special_ids[piece])
                    plain_text = ""
                else:
                    plain_text += piece
        return tokens + self._encode_text(plain_text, as_plain_text=True)

    def encode_with_classes(self, prompt: Prompt, class_texts: Sequence[str]) -> TokenizedPrompt:
        """Tokenize a prompt, and each class as it would be tokenized after that prompt.

        A class may merge with the prompt's last tokens. That stretch of the prompt then counts as
        a part of every class, so that all classes are scored after the same prefix.

        Args:
            prompt: The prompt that the classes continue.
            class_texts: The text of each class, with any space before it.

        Raises:
            InputError: If two classes have the same tokens.
        """
        tokens = self.encode(prompt)
        key = (*tokens[-_LOOKBACK_TOKENS:], *class_texts)
        if key not in self._continuation_cache:
            self._continuation_cache[key] = self._continuations(prompt, tokens, class_texts)
        merged_count, continuations = self._continuation_cache[key]
        prefix_length = len(tokens) - merged_count
        return TokenizedPrompt(tokens[:prefix_length], continuations, tuple(tokens[prefix_length:]))

    def _continuations(
        self, prompt: Prompt, prompt_tokens: list[int], class_texts: Sequence[str]
    ) -> tuple[int, list[tuple[int, ...]]]:
        """Tokenize a prompt with each class appended, and cut off the prefix that all share.

        Args:
            prompt: The prompt that the classes continue.
            prompt_tokens: The token ids of the prompt alone.
            class_texts: The text of each class.

        Returns:
            The number of the prompt's last tokens that are not in the shared prefix, and for each
            class the one or more tokens after that prefix.
        """
        separator = self._text_before_reply(prompt)
        completed = []
        for text in class_texts:
            escaped = self.special_token_pattern.sub(lambda match: hide(match[0]), text)
            completed.append(self.encode(prompt, separator + escaped))
        prefix_length = min(
            min(common_prefix_length(prompt_tokens, tokens), len(tokens) - 1)
            for tokens in completed
        )
        continuations = [tuple(tokens[prefix_length:]) for tokens in completed]
        for index, continuation in enumerate(continuations):
            first_index = continuations.index(continuation)
            if first_index != index:
                raise InputError(
                    f"The model reads the classes {class_texts[first_index].strip()!r} and "
                    f"{class_texts[index].strip()!r} as the same tokens. Rename one."
                )
        return len(prompt_tokens) - prefix_length, continuations
