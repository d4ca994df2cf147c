"""Whether a server read all of a prompt. Ollama drops the front of a long one, and says nothing."""

from collections.abc import Callable

from iclaudit.audit.families.language.prompts import Message, Prompt, size

_FRONT = "1 2 3 4\n"
_ROOM = 1.15  # A prompt vouches for others only if the server has read this much more.
_LONGEST = 1.05
_SPARSEST = 0.7  # Ollama may keep only half of its window, which shows as few tokens for a byte.


def _lengthened(prompt: Prompt, front: str) -> Prompt:
    """A chat keeps its system prompt when it is cut, so the addition goes after that."""
    if isinstance(prompt, str):
        return front + prompt
    at = int(prompt[0].role == "system")
    return (*prompt[:at], Message("user", front + prompt[at].content), *prompt[at + 1 :])


class Window:
    """A prompt was read whole if the server counts more tokens once its front is lengthened."""

    def __init__(self) -> None:
        self._roomy: list[tuple[int, int]] = []  # The bytes and tokens of prompts that vouch.
        self.is_unchecked = False

    def _is_vouched_for(self, length: int, tokens: int) -> bool:
        return any(
            length <= _LONGEST * its_length
            and _SPARSEST * length / its_length <= tokens / its_tokens <= _LONGEST
            for its_length, its_tokens in self._roomy
        )

    def holds(self, prompt: Prompt, tokens: int, count_tokens: Callable[[Prompt], int]) -> bool:
        """`tokens` is the server's count of the prompt, or 0 if it gave none."""
        length = max(size(prompt), 1)
        self.is_unchecked |= not tokens
        if not tokens or self._is_vouched_for(length, tokens):
            return True
        quarter = _FRONT * (length // (4 * len(_FRONT)) + 2)
        longer = count_tokens(_lengthened(prompt, quarter))
        if longer >= _ROOM * tokens:
            self._roomy.append((length, tokens))
        return longer > tokens or count_tokens(_lengthened(prompt, _FRONT)) > tokens
