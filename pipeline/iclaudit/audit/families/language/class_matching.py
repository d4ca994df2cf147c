"""The rules that read a class from a language model's reply, and the margin by which it won."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iclaudit.audit.families.language.replies import DecodingStep
from iclaudit.tables.context import Floats

# The quotes, brackets and Markdown that may come before a class.
_OPENING_MARKS = "\"'`*_#>([“‘«"
_SPACES_AND_MARKS = rf"[\s{re.escape(_OPENING_MARKS)}]*"
# A class must be a whole word. So "cards", "card-x" and "card_x" do not name the class "card", and
# "-1" and "1.5" do not name the class "1".
_WORD_START = r"(?<![^\W_]|-)"
_WORD_END = r"(?![^\W_]|[_-]\w|[.,]\d)"
_NEGATION = re.compile(r"\b(no|not|never|neither|cannot)\b|n['’]t\b", re.IGNORECASE)


class ClassMatch(NamedTuple):
    """The class that was found in the text of a reply.

    Attributes:
        class_index: The index of the class, or None if the reply names no single class.
        is_mid_sentence: Whether other words come before the class.
    """

    class_index: int | None
    is_mid_sentence: bool = False


def _normalized(text: str) -> str:
    """Return `text` in lower case, without any spaces, and without opening quotes or Markdown."""
    # Some servers list tokens in their vocabulary's spelling, where ▁ and Ġ are spaces.
    return re.sub(r"[\s▁Ġ]", "", text).lstrip(_OPENING_MARKS).casefold()


class ClassMatcher:
    """A parser that finds which class a language model's reply names, in any case or spacing.

    A plain completion runs on into further made-up rows, so it must begin with its class. A chat's
    reply is read whole, and may also name one class inside a sentence.

    Args:
        class_texts: The text of each class as it would follow a prompt, with any space before it.
        is_chat: Whether the replies are chat messages, and not plain completions.
    """

    def __init__(self, class_texts: Sequence[str], *, is_chat: bool) -> None:
        self.class_texts = class_texts
        self.is_chat = is_chat
        self._names = [text.strip() for text in class_texts]
        self._normalized_names = [_normalized(name) for name in self._names]
        longest_first = sorted(self._names, key=len, reverse=True)
        # The words of a name may have any spaces between them, but no line break.
        patterns = (r"[^\S\n]*".join(map(re.escape, name.split())) for name in longest_first)
        any_class = f"{_WORD_START}({'|'.join(patterns)}){_WORD_END}"
        self._class_anywhere = re.compile(any_class, re.IGNORECASE)
        self._class_at_start = re.compile(f"{_SPACES_AND_MARKS}?{any_class}", re.IGNORECASE)

    def _class_index(self, name: str) -> int | None:
        """Return the index of the class with this `name`, or None if that is ambiguous.

        Case and spacing are ignored, unless several classes differ in nothing else.
        """
        if name in self._names:
            return self._names.index(name)
        wanted = _normalized(name)
        alike = [index for index, each in enumerate(self._normalized_names) if each == wanted]
        return alike[0] if len(alike) == 1 else None

    def match(self, text: str, *, is_truncated: bool = False) -> ClassMatch:
        """Return the class that a reply begins with, or the only one that a chat's reply mentions.

        A class in mid-sentence does not count if a negation comes before it.

        Args:
            text: The text of the reply.
            is_truncated: Whether the reply hit its limit on tokens. A class in mid-sentence does
                not count then, since the rest of the sentence is unknown.
        """
        at_start = self._class_at_start.match(text)
        if at_start:
            rest_of_line = text[at_start.end() :].partition("\n")[0]
            if not self.is_chat or not re.search(r"\w", rest_of_line):
                return ClassMatch(self._class_index(at_start[1]))
        if not self.is_chat:
            return ClassMatch(None)
        mentions = list(self._class_anywhere.finditer(text))
        if len({self._class_index(mention[1]) for mention in mentions}) != 1:
            return ClassMatch(None)
        if not at_start and (is_truncated or _NEGATION.search(text, 0, mentions[0].start())):
            return ClassMatch(None)
        return ClassMatch(self._class_index(mentions[0][1]), is_mid_sentence=not at_start)

    def _possible_classes(self, partial_reply: str) -> set[int]:
        """Return the indices of the classes that a `partial_reply` begins with, or may grow to."""
        possible: set[int] = set()
        if "\n" not in partial_reply.lstrip():
            start = _normalized(partial_reply)
            names = enumerate(self._normalized_names)
            possible = {index for index, name in names if name.startswith(start)}
        if at_start := self._class_at_start.match(partial_reply):
            complete = self._class_index(at_start[1])
            if complete is not None:
                possible.add(complete)
        return possible

    def is_decided(self, partial_reply: str) -> bool:
        """Return whether no further text can change the class that a `partial_reply` names.

        That is never so in a chat, whose reply is read whole.
        """
        if self.is_chat or not partial_reply.strip():
            return False
        at_start = self._class_at_start.match(partial_reply)
        if at_start is None:
            return not self._possible_classes(partial_reply)
        # It takes two more characters to see that a word has ended, as in "1. " against "1.5".
        has_word_ended = at_start.end() + 1 < len(partial_reply)
        return has_word_ended and len(self._possible_classes(partial_reply)) <= 1

    def margins(self, steps: Sequence[DecodingStep], winner: int) -> Floats | None:
        """Return the log-probability margins by which a greedy reply's class beat each other one.

        Greedy decoding reaches another outcome only if, at some step, a token that leads there
        overtakes the chosen token. So the margin over an outcome is the minimum, over the steps, of
        the chosen token's log-probability less that of the best token that leads to that outcome.

        Args:
            steps: The reply's tokens, each with the top log-probabilities at its position.
            winner: The index of the class that the reply names.

        Returns:
            The margins, [classes + 1]. The last is over a reply that names no class, and the
            winner's own is infinite. None if the steps do not single out the winner.
        """
        no_class = len(self._names)
        margins = np.full(no_class + 1, np.inf)
        text = ""
        for token, top_logprobs in steps:
            # A token that is not listed may lead to any outcome that is still possible. It is no
            # likelier than the last listed token, nor than all the unlisted ones together.
            unlisted_mass = max(1 - sum(map(math.exp, top_logprobs.values())), 1e-6)
            unlisted_bound = min(*top_logprobs.values(), math.log(unlisted_mass))
            best_rivals = np.full(no_class + 1, -np.inf)
            best_rivals[[*self._possible_classes(text), no_class]] = unlisted_bound
            for rival, logprob in top_logprobs.items():
                if rival != token:
                    outcomes = list(self._possible_classes(text + rival)) or [no_class]
                    best_rivals[outcomes] = np.maximum(best_rivals[outcomes], logprob)
            margins = np.minimum(margins, top_logprobs[token] - best_rivals)
            text += token
            at_start = self._class_at_start.match(text)
            is_past_class = at_start is not None and at_start.end() < len(text)
            if is_past_class and self._possible_classes(text) == {winner}:
                break
        margins[winner] = np.inf
        return margins if self._possible_classes(text) == {winner} else None
