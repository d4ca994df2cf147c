"""The parsing of an OpenAI-compatible server's response into its text and log-probabilities."""

import math
from typing import Any, NamedTuple

# The likeliest next tokens at one position, with their log-probabilities.
TopLogprobs = dict[str, float]
# One step of decoding: the token that was chosen, and the likeliest ones, which include it.
DecodingStep = tuple[str, TopLogprobs]

_MAX_STEPS = 8
_MIN_LOGPROB = -90.0  # Servers write -100 or -9999 for a value that they did not compute.
_LOGPROB_TOLERANCE = 0.01  # Two reports of one token's log-probability may differ by this much.
_THINKING_START, _THINKING_END = "<think>", "</think>"


class Reply(NamedTuple):
    """A language model's reply to one request, as a server reported it.

    The disk cache stores the fields as a list, so their order must stay.

    Attributes:
        text: The generated text, without any thinking.
        steps: The text's first tokens, each with the top log-probabilities at its position, as far
            as the server gave usable ones.
        is_truncated: Whether generation stopped at the request's limit on tokens.
        has_thinking: Whether the model produced reasoning before its text.
        prompt_tokens: The server's count of the prompt's tokens, or 0 if it gave none.
        model: The server's own name for the model.
        fingerprint: The `system_fingerprint`, which identifies the server's build.
    """

    text: str
    steps: list[DecodingStep]
    is_truncated: bool = False
    has_thinking: bool = False
    prompt_tokens: int = 0
    model: str = ""
    fingerprint: str = ""

    @classmethod
    def parse(cls, body: Any) -> "Reply":
        """Return the reply in the JSON `body` of a completion or of a chat completion.

        A malformed body raises LookupError, TypeError, ValueError or AttributeError.
        """
        choice = body["choices"][0]
        usage = body.get("usage") or {}
        message = choice.get("message") or {"content": choice["text"]}
        text = str(message.get("content") or message.get("refusal") or "")
        has_thinking = bool(
            message.get("reasoning_content")
            or message.get("reasoning")
            or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            or strip_thinking(text) != text
        )
        return cls(
            text=strip_thinking(text),
            steps=[] if has_thinking else _parse_steps(choice.get("logprobs") or {}),
            is_truncated=choice.get("finish_reason") == "length",
            has_thinking=has_thinking,
            prompt_tokens=max(int(usage.get("prompt_tokens") or 0), 0),
            model=str(body.get("model") or ""),
            fingerprint=str(body.get("system_fingerprint") or ""),
        )

    def max_logprob_difference(self, other: "Reply") -> float:
        """Return the largest change of a token's log-probability from this reply to an `other`.

        A token that only one reply lists is compared with the lowest value in the other's list,
        which is the most that it can have there. The comparison ends where the texts diverge.
        """
        largest = 0.0
        for (token, top), (other_token, other_top) in zip(self.steps, other.steps, strict=False):
            for first, second in ((top, other_top), (other_top, top)):
                lowest = min(second.values())
                for candidate, logprob in first.items():
                    largest = max(largest, logprob - second.get(candidate, lowest))
            if token != other_token:
                break
        return largest


def strip_thinking(text: str) -> str:
    """Return the `text` after a model's `<think>` block, or "" if that block never ends."""
    rest = text.rpartition(_THINKING_END)[2]
    return "" if rest.lstrip().startswith(_THINKING_START) else rest


def _parse_steps(logprobs: Any) -> list[DecodingStep]:
    """Return a reply's first tokens with their top log-probabilities, up to any inconsistent one.

    Args:
        logprobs: The `logprobs` field of a response, in the format of either the chat API or the
            completions API.
    """
    if "content" in logprobs:
        raw_steps = [
            (
                step["token"],
                step.get("logprob"),
                [(top["token"], top["logprob"]) for top in step.get("top_logprobs") or ()],
            )
            for step in logprobs["content"] or ()
        ]
    else:
        tokens = logprobs.get("tokens") or []
        token_logprobs = logprobs.get("token_logprobs") or [None] * len(tokens)
        tops = [list((top or {}).items()) for top in logprobs.get("top_logprobs") or ()]
        raw_steps = list(zip(tokens, token_logprobs, tops, strict=False))
    steps = []
    for token, logprob, pairs in raw_steps[:_MAX_STEPS]:
        top_logprobs = _parse_top_logprobs(pairs)
        if token not in top_logprobs:
            break
        # vLLM has listed two tokens under one key, so a list may misstate even the chosen token.
        if logprob is not None and abs(top_logprobs[token] - logprob) > _LOGPROB_TOLERANCE:
            break
        steps.append((str(token), top_logprobs))
    return steps


def _parse_top_logprobs(pairs: Any) -> TopLogprobs:
    """Return (token, log-probability) `pairs` as a dictionary, without any placeholder values.

    If several tokens have the same text, the highest of their values is kept.
    """
    computed = [
        (str(token), float(logprob))
        for token, logprob in pairs
        if logprob is not None and _MIN_LOGPROB < logprob < math.inf
    ]
    return dict(sorted(computed, key=lambda pair: pair[1]))
