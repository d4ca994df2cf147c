"""The class scores of a server's replies, and the record of how reliable those were in an audit."""

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from iclaudit.audit.families.language.class_matching import ClassMatcher
from iclaudit.audit.families.language.prompts import Prompt, QueryPrompt
from iclaudit.audit.families.language.replies import Reply
from iclaudit.audit.families.language.truncation import TruncationCheck
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Floats

# A close call is scored as a tie that the reply's class wins. It can then show that an edit works,
# but it supports no proof.
_TIE_MARGIN = 1e-12
# No class is scored further than this below the reply's, even if its margin is unknown.
MAX_MARGIN = 30.0


class ScoredReply(NamedTuple):
    """A server's reply, read as a predicted class with a score for every class.

    Attributes:
        class_index: The class that the reply names, or None if it names none.
        scores: [classes]. The reply's class has 0, and each other class minus its margin. All are
            NaN if the reply names no class.
        margin: The smallest log-probability margin over any other outcome, or infinity if unknown.
        sentence: The reply's text if other words come before its class, and otherwise "".
    """

    class_index: int | None
    scores: Floats
    margin: float = math.inf
    sentence: str = ""


def score_reply(reply: Reply, matcher: ClassMatcher, close_call_margin: float) -> ScoredReply:
    """Read the class from a reply's text, and score the other classes by how far they trailed.

    The text alone decides the prediction. Log-probabilities only show how close the call was.

    Args:
        reply: The server's reply.
        matcher: The classes, and the rules by which one is read from a reply.
        close_call_margin: The largest margin that the server's noise could reverse.
    """
    class_count = len(matcher.class_texts)
    winner, is_mid_sentence = matcher.match(reply.text, is_truncated=reply.is_truncated)
    if winner is None:
        return ScoredReply(None, np.full(class_count, np.nan))
    margins = None if is_mid_sentence else matcher.margins(reply.steps, winner)
    # Log-probabilities that would have chosen another token say nothing about this reply.
    if margins is None or margins.min() < -close_call_margin:
        margins = np.full(class_count + 1, np.inf)
    if margins.min() > close_call_margin:
        scores = -np.minimum(margins[:class_count], MAX_MARGIN)
    else:
        scores = np.full(class_count, -_TIE_MARGIN)
    scores[winner] = 0
    sentence = reply.text.strip() if is_mid_sentence else ""
    return ScoredReply(winner, scores, float(margins.min()), sentence)


@dataclasses.dataclass
class QueryReplies:
    """A summary of a server's replies for one query, over its clean and its edited prompts.

    Attributes:
        smallest_margin: The smallest margin among the replies that were not close calls when they
            came. The measured noise may grow past it later.
        closest_prompt: The prompt that had that margin.
        sentences: For each class, the distinct sentences in which it was named. A reply that began
            with the class counts as "".
    """

    smallest_margin: float = math.inf
    closest_prompt: Prompt = ""
    sentences: dict[int, set[str]] = dataclasses.field(default_factory=dict)


class ReplyLog:
    """The record of a server's replies in one audit, which decides what may be proved from them.

    The counts of replies cover the first reply to each prompt on which a proof may rest.

    Attributes:
        truncation_check: The check that the server reads each prompt whole.
        fatal_error: The first error that ended the requests. Any later run raises it again.
        first_replies: The first reply to each prompt, by the prompt's hash.
        queries: The summary for each query, by the query's text.
        smallest_proved_margin: The smallest margin of any query that was cleared for a proof.
        prompts_fetched: How many prompts have been run, repeated ones included.
        fell_back_to_chat: Whether prompts are sent as chats, as the server completes no plain text.
        reply_count: The number of replies.
        close_call_count: How many won by a margin that noise could reverse.
        unknown_margin_count: How many named a class, but had no usable log-probabilities.
        mid_sentence_count: How many named their class after other words.
        invalid_replies: How often each reply that names no class came, by the start of its text.
    """

    def __init__(self) -> None:
        self.truncation_check = TruncationCheck()
        self.fatal_error: InputError | None = None
        self.first_replies: dict[str, ScoredReply] = {}
        self.queries: dict[str, QueryReplies] = collections.defaultdict(QueryReplies)
        self.smallest_proved_margin = math.inf
        self.prompts_fetched = 0
        self.fell_back_to_chat = False
        self.reply_count = 0
        self.close_call_count = 0
        self.unknown_margin_count = 0
        self.mid_sentence_count = 0
        self.invalid_replies: collections.Counter[str] = collections.Counter()

    def record(
        self, prompt: QueryPrompt, reply: Reply, scored: ScoredReply, close_call_margin: float
    ) -> None:
        """Add the first reply to a prompt to the counts, and to the summary of the prompt's query.

        Args:
            prompt: The prompt that was sent.
            reply: The server's reply.
            scored: The class and the margin that were read from the reply.
            close_call_margin: The largest margin that the noise measured so far could reverse.
        """
        query = self.queries[prompt.query_text]
        self.reply_count += 1
        if scored.class_index is None:
            self.invalid_replies[reply.text.strip()[:40]] += 1
            return
        if scored.margin <= close_call_margin:
            self.close_call_count += 1
        elif math.isinf(scored.margin):
            self.unknown_margin_count += 1
        elif scored.margin < query.smallest_margin:
            query.smallest_margin, query.closest_prompt = scored.margin, prompt.prompt
        if scored.sentence:
            self.mid_sentence_count += 1
        query.sentences.setdefault(scored.class_index, set()).add(scored.sentence)
