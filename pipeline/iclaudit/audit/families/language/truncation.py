"""A check that a server has not silently truncated a prompt, as Ollama does with a long one."""

from collections.abc import Callable

from iclaudit.audit.families.language.prompts import Message, Prompt, size_in_bytes

_PADDING = "1 2 3 4\n"
# A prompt becomes a reference for others if the server read this many times its tokens once padded.
_MIN_HEADROOM = 1.15
# Another prompt may have this many times a reference's bytes and tokens.
_MAX_GROWTH = 1.05
# It also needs this share of the reference's tokens per byte. Ollama may keep only half of its
# context window, which shows as few tokens per byte.
_MIN_TOKEN_DENSITY = 0.7


def _padded(prompt: Prompt, padding: str) -> Prompt:
    """Return the `prompt` with some `padding` at its start, but after any system message.

    A server keeps a chat's system message when it truncates, so padding there would show nothing.
    """
    if isinstance(prompt, str):
        return padding + prompt
    index = 1 if prompt[0].role == "system" else 0
    padded_message = Message("user", padding + prompt[index].content)
    return (*prompt[:index], padded_message, *prompt[index + 1 :])


class TruncationCheck:
    """A test of whether a server read a whole prompt, from the token counts that it reports.

    A server that drops the start of a long prompt counts no more tokens when text is added there.
    So a prompt was read whole if padding its start raises the count. That costs a request or two,
    which are saved for a prompt that is about as short as one that is known to have room to spare.

    Attributes:
        lacked_token_count: Whether some prompt passed unchecked, since the server gave no count.
    """

    def __init__(self) -> None:
        # The bytes and the tokens of each prompt that fitted with room to spare.
        self._references: list[tuple[int, int]] = []
        self.lacked_token_count = False

    def _is_covered_by_reference(self, size: int, tokens: int) -> bool:
        """Return whether a prompt needs no check, as a similar one fitted with room to spare.

        Args:
            size: The prompt's length in bytes.
            tokens: The server's count of the prompt's tokens.
        """
        for reference_size, reference_tokens in self._references:
            token_ratio = tokens / reference_tokens
            is_short_enough = size <= _MAX_GROWTH * reference_size and token_ratio <= _MAX_GROWTH
            is_dense_enough = token_ratio >= _MIN_TOKEN_DENSITY * size / reference_size
            if is_short_enough and is_dense_enough:
                return True
        return False

    def was_read_whole(
        self, prompt: Prompt, tokens: int, count_tokens: Callable[[Prompt], int]
    ) -> bool:
        """Return whether the server read all of a prompt, or True if it reports no token count.

        Args:
            prompt: The prompt that was sent.
            tokens: The server's count of the prompt's tokens, or 0 if it gave none.
            count_tokens: A function that sends another prompt, and returns the server's count.
        """
        if not tokens:
            self.lacked_token_count = True
            return True
        size = max(size_in_bytes(prompt), 1)
        if self._is_covered_by_reference(size, tokens):
            return True
        # The padding is a little over a quarter of the prompt's size.
        long_padding = _PADDING * (size // (4 * len(_PADDING)) + 2)
        padded_tokens = count_tokens(_padded(prompt, long_padding))
        if padded_tokens >= _MIN_HEADROOM * tokens:
            self._references.append((size, tokens))
        if padded_tokens > tokens:
            return True
        # The long padding may itself have caused truncation, so the shortest one decides.
        return count_tokens(_padded(prompt, _PADDING)) > tokens
