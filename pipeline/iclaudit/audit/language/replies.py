"""What a server said."""

import math
from typing import Any, NamedTuple

Listing = dict[str, float]  # The likeliest next tokens, with their log-probabilities.

_MOST_STEPS = 8
_LOWEST = -90.0  # Servers write -100 or -9999 for a value that they did not compute.
_SAME = 0.01
_THOUGHT_OPENS, _THOUGHT_ENDS = "<think>", "</think>"


class Reply(NamedTuple):
    """`steps` has the text's first tokens with their listings, as far as the server gives any."""

    text: str
    steps: list[tuple[str, Listing]]
    is_cut: bool = False  # Whether it ran into the limit on its tokens.
    thinks: bool = False
    prompt_tokens: int = 0
    model: str = ""  # The server's own name for the model.
    fingerprint: str = ""

    @classmethod
    def parse(cls, body: Any) -> "Reply":
        """Raises LookupError, TypeError, ValueError or AttributeError on anything else."""
        choice, usage = body["choices"][0], body.get("usage") or {}
        message = choice.get("message") or {"content": choice["text"]}
        text = str(message.get("content") or message.get("refusal") or "")
        thinks = bool(
            message.get("reasoning_content")
            or message.get("reasoning")
            or (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            or after_thought(text) != text
        )
        return cls(
            text=after_thought(text),
            steps=[] if thinks else _steps(choice.get("logprobs") or {}),
            is_cut=choice.get("finish_reason") == "length",
            thinks=thinks,
            prompt_tokens=max(int(usage.get("prompt_tokens") or 0), 0),
            model=str(body.get("model") or ""),
            fingerprint=str(body.get("system_fingerprint") or ""),
        )

    def shift(self, other: "Reply") -> float:
        """The most by which any listed token's log-probability differs between two replies."""
        most = 0.0
        for (token, first), (other_token, second) in zip(self.steps, other.steps, strict=False):
            for one, two in ((first, second), (second, first)):
                floor = min(two.values())
                most = max(most, *(value - two.get(each, floor) for each, value in one.items()))
            if token != other_token:  # From here on they continue different texts.
                break
        return most


def after_thought(text: str) -> str:
    """What a model that thinks aloud says in the end; nothing if it never got there."""
    said = text.rpartition(_THOUGHT_ENDS)[2]
    return "" if said.lstrip().startswith(_THOUGHT_OPENS) else said


def _steps(given: Any) -> list[tuple[str, Listing]]:
    if "content" in given:
        found = [
            (
                step["token"],
                step.get("logprob"),
                [(top["token"], top["logprob"]) for top in step.get("top_logprobs") or ()],
            )
            for step in given["content"] or ()
        ]
    else:
        tokens = given.get("tokens") or []
        own = given.get("token_logprobs") or [None] * len(tokens)
        tops = [list((top or {}).items()) for top in given.get("top_logprobs") or ()]
        found = list(zip(tokens, own, tops, strict=False))
    steps = []
    for token, value, pairs in found[:_MOST_STEPS]:
        listing = _listing(pairs)
        # vLLM has listed two tokens under one key, so a listing may misstate even the one chosen.
        if token not in listing or (value is not None and abs(listing[token] - value) > _SAME):
            break
        steps.append((str(token), listing))
    return steps


def _listing(pairs: Any) -> Listing:
    known = [(str(t), float(p)) for t, p in pairs if p is not None and _LOWEST < p < math.inf]
    return dict(sorted(known, key=lambda pair: pair[1]))  # Of equal spellings, the likeliest.
