"""What a server said, the class that it names, and how nearly it said something else."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.tables.context import Floats

Listing = dict[str, float]  # The likeliest next tokens, with their log-probabilities.

_MOST_STEPS = 8
_LOWEST = -90.0  # Servers write -100 or -9999 for a value that they did not compute.
_SAME = 0.01
_THOUGHT_OPENS, _THOUGHT_ENDS = "<think>", "</think>"
_MARKS = "\"'`*_#>([“‘«"
_LEAD = rf"[\s{re.escape(_MARKS)}]*"
_DENIAL = re.compile(r"\b(no|not|never|neither|cannot)\b|n['’]t\b", re.IGNORECASE)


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


class Named(NamedTuple):
    position: int | None  # None if the reply is no class.
    is_inside: bool = False  # Whether other words come before the class.


def _squeezed(text: str) -> str:
    # Some servers list tokens in their vocabulary's spelling, where these two are spaces.
    return re.sub(r"[\s▁Ġ]", "", text).lstrip(_MARKS).casefold()


class Reader:
    """A chat's reply is read whole. Plain text runs on into further rows, so only its start is."""

    def __init__(self, answers: Sequence[str], *, is_chat: bool) -> None:
        self.answers = answers  # Each class as it would follow a prompt.
        self._names = [answer.strip() for answer in answers]
        self._squeezed = [_squeezed(name) for name in self._names]
        self.is_chat = is_chat
        longest_first = sorted(self._names, key=len, reverse=True)
        spaced = (r"[^\S\n]*".join(map(re.escape, name.split())) for name in longest_first)
        name = rf"(?<![^\W_]|-)({'|'.join(spaced)})(?![^\W_]|[_-]\w|[.,]\d)"
        self._anywhere = re.compile(name, re.IGNORECASE)
        self._at_start = re.compile(rf"{_LEAD}?{name}", re.IGNORECASE)

    def _position(self, words: str) -> int | None:
        """Of classes that differ only in case or spacing, one must be spelled exactly."""
        if words in self._names:
            return self._names.index(words)
        alike = [at for at, name in enumerate(self._squeezed) if name == _squeezed(words)]
        return alike[0] if len(alike) == 1 else None

    def name(self, text: str, *, is_cut: bool = False) -> Named:
        """The class that a reply begins with, or the one that a whole sentence names."""
        start = self._at_start.match(text)
        if start:
            rest_of_line = text[start.end() :].partition("\n")[0]
            if not self.is_chat or not re.search(r"\w", rest_of_line):
                return Named(self._position(start[1]))
        found = list(self._anywhere.finditer(text)) if self.is_chat else []
        if len({self._position(each[1]) for each in found}) != 1:
            return Named(None)
        if not start and (is_cut or _DENIAL.search(text, 0, found[0].start())):
            return Named(None)
        return Named(self._position(found[0][1]), is_inside=not start)

    def _open_after(self, text: str) -> set[int]:
        """The classes that a reply which begins so may turn out to name."""
        said, start = _squeezed(text), self._at_start.match(text)
        unfinished = {at for at, name in enumerate(self._squeezed) if name.startswith(said)}
        if "\n" in text.lstrip():
            unfinished.clear()
        whole = self._position(start[1]) if start else None
        return unfinished if whole is None else unfinished | {whole}

    def is_settled(self, text: str) -> bool:
        """Whether nothing that follows can change the class that plain text begins with."""
        if self.is_chat or not text.strip():
            return False
        start = self._at_start.match(text)
        if start is None:
            return not self._open_after(text)
        return start.end() + 1 < len(text) and len(self._open_after(text)) <= 1

    def leads(self, steps: Sequence[tuple[str, Listing]], own: int) -> Floats | None:
        """By how much the reply's tokens led any that turn to each class, and last to no class.

        The reply's own class has infinity. None if the steps do not show that it won.
        """
        count, said = len(self._names), ""
        leads = np.full(count + 1, np.inf)
        for token, listing in steps:
            # A token that is not listed is no likelier than the last that is, nor than all others.
            rest = max(1 - sum(map(math.exp, listing.values())), 1e-6)
            rivals = np.full(count + 1, -np.inf)
            rivals[[*self._open_after(said), count]] = min(*listing.values(), math.log(rest))
            for rival, value in listing.items():
                if rival != token:
                    turns = list(self._open_after(said + rival)) or [count]
                    rivals[turns] = np.maximum(rivals[turns], value)
            leads = np.minimum(leads, listing[token] - rivals)
            said += token
            start = self._at_start.match(said)
            if start and start.end() < len(said) and self._open_after(said) == {own}:
                break
        leads[own] = np.inf
        return leads if self._open_after(said) == {own} else None
