"""What a server said, and the class scores that follow from it."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from iclaudit.adapters.language.model import without_longer
from iclaudit.core.context import Floats

Listing = dict[str, float]  # The likeliest next tokens, with their log-probabilities.

# A class that trails by more than this cannot win, so its further tokens are not asked for.
_OUT_OF_REACH = 1.0


class Reply(NamedTuple):
    """`steps` has each token of the text with its listing, if the server gives any."""

    text: str
    steps: list[tuple[str, Listing]]

    @classmethod
    def parse(cls, body: Any) -> "Reply":
        """Raises LookupError, TypeError, ValueError or AttributeError on anything else."""
        choice = body["choices"][0]
        message, given = choice.get("message"), choice.get("logprobs") or {}
        text = (message.get("content") or message.get("refusal")) if message else choice["text"]
        if "content" in given:
            steps = [
                (
                    step["token"],
                    [(t["token"], t["logprob"]) for t in step.get("top_logprobs") or ()],
                )
                for step in given["content"] or ()
            ]
        else:
            tops = [list((top or {}).items()) for top in given.get("top_logprobs") or ()]
            steps = list(zip(given.get("tokens") or [""], tops, strict=False))
        return cls(str(text or ""), [(str(token), _listing(top)) for token, top in steps if top])

    def differs(self, other: "Reply", tolerance: float) -> bool:
        """Rounding may swap two tokens that nearly tie, and with them all later text."""
        if not (self.steps and other.steps):
            return self != other
        first, second = self.steps[0][1], other.steps[0][1]
        watched = {max(listing, key=listing.__getitem__) for listing in (first, second)}
        return any(abs(first.get(t, -1e9) - second.get(t, 1e9)) > tolerance for t in watched)


def _listing(pairs: Any) -> Listing:
    finite = [(str(t), float(p)) for t, p in pairs if p is not None and math.isfinite(p)]
    return dict(sorted(finite, key=lambda pair: pair[1]))  # Of equal spellings, the likeliest.


def class_named(text: str, answers: Sequence[str]) -> int | None:
    """The class that a text begins with, whatever its case and the marks around it."""
    names = [answer.strip() for answer in answers]
    for flags in (0, re.IGNORECASE):
        for name in sorted(names, key=len, reverse=True):
            if re.match(rf"[\s\"'`*]*{re.escape(name)}(?![\w-]|\.\d)", text, flags):
                return names.index(name)
    return None


def _next_token(listing: Listing, rest: str, is_first: bool) -> tuple[str, str] | None:
    """The listed token that spells most of `rest`, and what is then left of it."""
    fitting = [(rest[len(t) :], 0, t) for t in listing if t and rest.startswith(t)]
    if is_first:  # Servers differ on the space before a first word.
        bare, words = rest.lstrip(), [t for t in listing if t.strip()]
        fitting += [(bare[len(t.lstrip()) :], 1, t) for t in words if bare.startswith(t.lstrip())]
    if not fitting:
        return None
    left, _, token = min(fitting, key=lambda each: (len(each[0]), *each[1:]))
    return token, left


class Scores(NamedTuple):
    values: Floats | None  # None if the listings do not show which class wins.
    missing: list[int]  # The classes that a listing lacked.


def class_scores(answers: Sequence[str], after: Callable[[str], Listing | None]) -> Scores:
    """Follows each class token by token, the likeliest first, while it may still win.

    `after` gives the listing that follows a beginning of an answer, if it can be had. A class that
    is not followed to its end keeps its score so far, which is more than its true one.
    """
    scores, rest = np.zeros(len(answers)), list(answers)
    said: list[list[str]] = [[] for _ in answers]
    done: list[int] = []
    going, missing = set(range(len(answers))), []
    while going:
        at = max(going, key=lambda each: (scores[each], -each))
        if done and said[at] and scores[at] < scores[done].max() - _OUT_OF_REACH:
            break
        if not (listing := after("".join(said[at]))):
            going.remove(at)
        elif found := _next_token(listing, rest[at], not said[at]):
            scores[at] += listing[found[0]]
            said[at], rest[at] = [*said[at], found[0]], found[1]
            if not rest[at]:
                going.remove(at)
                done.append(at)
        else:
            # It is no likelier than the last that is listed, nor than all that are not.
            unlisted = max(1 - np.exp(list(listing.values())).sum(), 1e-6)
            scores[at] += min(*listing.values(), math.log(unlisted))
            going.remove(at)
            missing.append(at)
    scores[done] = without_longer(scores[done], [said[at] for at in done])
    return Scores(scores if scores.argmax() in done else None, missing)
