"""`openai:`, a model behind any server that speaks OpenAI's API. Its answer is its reply."""

import collections
import concurrent.futures
import dataclasses
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.families.common.disk_cache import digest
from iclaudit.audit.families.common.openai_client import BudgetSpentError, RefusedError
from iclaudit.audit.families.language.model import TOKENS_IN_A_SENTENCE, LanguageModel, UnfitError
from iclaudit.audit.families.language.prompts import Asked, Prompt, size
from iclaudit.audit.families.language.replies import Reader, Reply
from iclaudit.audit.families.language.server import Server
from iclaudit.audit.families.language.window import Window
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_NO_SUCH_ROUTE = (404, 405, 501)
_NOT_THIS_PROMPT = (400, 413, 422)
# A close call is scored as a tie that the reply wins: it can show an edit, and prove nothing.
_TIE = 1e-12
_FAR = 30.0
# While a query's closest call is this near, the noise is measured at least this often.
_NEAR, _FEWEST_MEASUREMENTS = 1.0, 16
_SPENT = "The budget ran out in the middle of a check: raise --budget."
_STEADIER = "--parallel=1, and turning off the server's prompt cache, make most servers steadier."
_EXACT = "If the server is more exact than that, lower --rounding."


class _NoCompletionsError(Exception):
    pass


class _Call(NamedTuple):
    """One reply as it was read. `lead` is over any other answer, and infinite if unknown."""

    answer: int | None
    scores: Floats
    lead: float = math.inf
    sentence: str = ""  # The reply, if other words come before its class.


@dataclasses.dataclass
class _Query:
    """Of the calls that counted as clear, the closest; and for each class, its sentences."""

    lead: float = math.inf
    closest: Prompt = ""
    sentences: dict[int, set[str]] = dataclasses.field(default_factory=dict)


class _ReplyLog:
    """What the server's replies have shown in one audit."""

    def __init__(self) -> None:
        self.window = Window()
        self.failure: InputError | None = None
        self.calls: dict[str, _Call] = {}  # The first for each prompt.
        self.queries: dict[str, _Query] = collections.defaultdict(_Query)
        self.least_proved_lead = math.inf
        self.answered = 0
        self.counts: collections.Counter[str] = collections.Counter()
        self.no_class: collections.Counter[str] = collections.Counter()


class RemoteLanguageModel(LanguageModel):
    # It is safe in threads, since each call has its own connection and its own cap on requests.
    traits = dataclasses.replace(
        LanguageModel.traits, is_metered=True, is_thread_safe=True, shares_work=False
    )
    # A server reads special tokens out of text, and does not say which. These are their shapes.
    special = re.compile(r"<[/|｜]?[\w▁|｜:/-]{1,60}>|\[(/?[A-Z_]{3,40}|gMASK)\]")

    def _connect(self) -> Server:
        return Server(self.source, self.settings)

    @property
    def _server(self) -> Server:
        return self.state.keep(self._connect)

    @property
    def _reply_log(self) -> _ReplyLog:
        return self.state.keep(_ReplyLog)

    def on(self, context: Context) -> Model:
        self.state.keep(self._connect)  # A bad address or cache shows before any prompt is written.
        return super().on(context)

    def runs_left(self) -> float:
        return self._server.left / max(1, self._server.used / max(1, self._reply_log.answered))

    def disarm(self, token: str) -> str:
        return token[0] + "\N{ZERO WIDTH SPACE}" + token[1:]

    def spell(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return "\n".join(json.dumps(message._asdict(), ensure_ascii=False) for message in prompt)

    @property
    def _remedy(self) -> str:
        return _STEADIER if 2 * self._server.noise >= self._server.close_call else _EXACT

    def _ask(self, reader: Reader, prompt: Prompt) -> Reply:
        tokens = max(len(answer.encode()) for answer in reader.answers) + 2
        return self._server.ask(prompt, tokens + (TOKENS_IN_A_SENTENCE if reader.is_chat else 0))

    def prompt_length(self, asked: Asked) -> int:
        """A token has about four bytes, for a server that does not count."""
        return self._ask(asked.reader, asked.prompt).prompt_tokens or size(asked.prompt) // 4

    def _count_tokens(self, reader: Reader, prompt: Prompt) -> int:
        try:
            return self._ask(reader, prompt).prompt_tokens
        except RefusedError as error:
            if error.status not in _NOT_THIS_PROMPT:
                raise
            return sys.maxsize  # A server that refuses a long prompt does not cut it.

    def _read(self, reader: Reader, reply: Reply) -> _Call:
        count = len(reader.answers)
        close = self._server.close_call
        own, is_inside = reader.name(reply.text, is_cut=reply.is_cut)
        if own is None:
            return _Call(None, np.full(count, np.nan))
        leads = None if is_inside else reader.leads(reply.steps, own)
        # Log-probabilities that would have chosen otherwise say nothing about this reply.
        if leads is None or leads.min() < -close:
            leads = np.full(count + 1, np.inf)
        scores = -np.minimum(leads[:count], _FAR) if leads.min() > close else np.full(count, -_TIE)
        scores[own] = 0
        return _Call(own, scores, float(leads.min()), reply.text.strip() if is_inside else "")

    def _fetch(self, asked: Asked) -> list[Reply] | RefusedError:
        """Without log-probabilities, only a second reply can show that the first was no fluke."""
        try:
            replies = [self._ask(asked.reader, asked.prompt)]
            call = self._read(asked.reader, replies[0])
            is_blind = call.answer is not None and math.isinf(call.lead)
            if is_blind and digest(asked.prompt) not in self._reply_log.calls:
                replies.append(self._ask(asked.reader, asked.prompt))
        except BudgetSpentError:
            return []
        except InputError as error:
            if isinstance(error, RefusedError):
                is_first_text = not (asked.reader.is_chat or self._reply_log.answered)
                if error.status in _NO_SUCH_ROUTE and is_first_text:
                    raise _NoCompletionsError from None
                if error.status in _NOT_THIS_PROMPT:
                    return error
            self._reply_log.failure = self._reply_log.failure or error
            self._server.client.stopped.set()
            raise
        return replies

    def _fetch_all(self, asked: Sequence[Asked]) -> list[list[Reply] | RefusedError]:
        # The very first goes alone: it shows what the server takes, and fails only once.
        found = [] if self._reply_log.answered else [self._fetch(asked[0])]
        if found and isinstance(found[0], RefusedError):
            raise UnfitError(self._refusal(found[0]))
        with concurrent.futures.ThreadPoolExecutor(self.settings.parallel) as pool:
            try:
                return found + list(pool.map(self._fetch, asked[len(found) :]))
            except BaseException:
                self._server.client.stopped.set()
                raise

    @staticmethod
    def _refusal(error: RefusedError) -> str:
        is_long = re.search("context|too long|too large|tokens", error.said, re.IGNORECASE)
        advice = " Give the server a longer context, or use fewer examples with --context_rows."
        return f"{error}{advice if is_long else ''}"

    def _cut(self, reply: Reply) -> str:
        return (
            f"The server at {self._server.client.host} cuts the front off a prompt: it counted "
            f"{reply.prompt_tokens:,} tokens, and no more for a longer one. Give it a longer "
            "context (for Ollama, OLLAMA_CONTEXT_LENGTH), or use fewer examples with "
            "--context_rows."
        )

    def _note(self, asked: Asked, reply: Reply, call: _Call) -> None:
        """Keeps what `withheld` and the notes need to know of a prompt's first reply."""
        query = self._reply_log.queries[asked.query]
        self._reply_log.counts["all"] += 1
        if call.answer is None:
            self._reply_log.no_class[reply.text.strip()[:40]] += 1
        elif call.lead <= self._server.close_call:
            self._reply_log.counts["close"] += 1
        elif math.isinf(call.lead):
            self._reply_log.counts["blind"] += 1
        elif call.lead < query.lead:
            query.lead, query.closest = call.lead, asked.prompt
        if call.answer is not None:
            self._reply_log.counts["sentence"] += bool(call.sentence)
            query.sentences.setdefault(call.answer, set()).add(call.sentence)

    def _judge(self, asked: Asked, replies: list[Reply]) -> tuple[Floats, float]:
        """The scores, and their rounding. They stay those of the first reply while it repeats."""
        calls = [self._read(asked.reader, reply) for reply in replies]
        key = digest(asked.prompt)
        if key not in self._reply_log.calls:
            self._reply_log.calls[key] = calls[0]
            if asked.may_prove:
                self._note(asked, replies[0], calls[0])
        first = self._reply_log.calls[key]
        last = calls[-1]
        if last.answer == first.answer:
            return first.scores, 0.0
        if min(first.lead, last.lead) > self._server.close_call:
            self.state.withhold_proofs(
                f"The server gave one prompt two answers at temperature 0. {_STEADIER}"
            )
        return (first if last.answer is None else last).scores, _FAR

    def score(self, asked: Sequence[Asked], *, fresh: bool) -> Prediction:
        if self._reply_log.failure:
            raise self._reply_log.failure
        found = self._fetch_all(asked)
        self._reply_log.answered += len(asked)
        scored = Prediction.of(np.full((len(asked), len(asked[0].reader.answers)), np.nan))
        # Once the longest prompt is known to be read whole, most of the others are too.
        for at in sorted(range(len(asked)), key=lambda at: -size(asked[at].prompt)):
            replies = found[at]
            count_tokens = functools.partial(self._count_tokens, asked[at].reader)
            try:
                if isinstance(replies, RefusedError):
                    self.unfit(self._refusal(replies), fresh=fresh)
                elif not replies:
                    raise BudgetSpentError
                elif self._reply_log.window.holds(
                    asked[at].prompt, replies[0].prompt_tokens, count_tokens
                ):
                    scored.values[at], scored.rounding[at] = self._judge(asked[at], replies)
                else:
                    self.unfit(self._cut(replies[0]), fresh=fresh)
            except BudgetSpentError:
                self.state.withhold_proofs(_SPENT)
        self._withhold_if_unsteady()
        return scored

    def _withhold_if_unsteady(self) -> None:
        if len(self._server.names) > 1:
            names = wording.listing(sorted(map(repr, self._server.names)))
            self.state.withhold_proofs(
                f"The server answered as {names}. Audit one model at a time."
            )
        if not self._server.takes_temperature:
            self.state.withhold_proofs(
                "The server refuses temperature 0, so its replies are drawn by chance."
            )
        if self._reply_log.least_proved_lead <= self._server.close_call:
            self.state.withhold_proofs(
                f"The server's noise grew past calls that had seemed clear. {_STEADIER}"
            )

    def _announce(self, queries: int) -> None:
        budget = self._server.client.budget
        route = self._server.client.route
        if budget < 2 * queries:
            raise InputError(
                f"For an openai: model, --budget is the most requests in all, and {budget:,} is "
                f"too few: asking each query twice takes {2 * queries:,}."
            )
        promise = f"This audit will make at most {budget:,} requests to {route} (--budget)."
        print(promise, file=sys.stderr)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        if not self._server.used:
            self._announce(len(queries))
        if self._server.left < len(queries):
            self.state.withhold_proofs(_SPENT)
            raise RefitError("The requests of --budget were spent.")
        try:
            found = super().predict(context, queries)
        except _NoCompletionsError:
            self.writer.layout = "message"
            self._reply_log.counts["only chats"] += 1
            found = super().predict(context, queries)
        never_a_class = self._reply_log.no_class.total() == self._reply_log.counts["all"] > 0
        if never_a_class and np.isnan(found.values).all():
            raise RefitError(self._no_class_note())
        return found

    def _measure_noise(self, asked: list[Asked]) -> None:
        near = [each for each in asked if self._reply_log.queries[each.query].lead < _NEAR]
        wanted = min(_FEWEST_MEASUREMENTS - self._server.times_measured, self._server.left // 2)
        for each in itertools.islice(itertools.cycle(near), max(wanted, 0)):
            self.score(
                [each._replace(prompt=self._reply_log.queries[each.query].closest)], fresh=False
            )

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        asked = self.writer.write(context, queries)
        if not self.state.no_proof_because and not self._server.client.stopped.is_set():
            self._measure_noise(asked)
        reasons = {}
        for at, each in enumerate(asked):
            query = self._reply_log.queries[each.query]
            clean = self._reply_log.calls.get(digest(each.prompt))
            if min(query.lead, clean.lead if clean else math.inf) <= self._server.close_call:
                reasons[at] = f"The server's noise could decide a reply of theirs. {self._remedy}"
            elif any(len(sentences) > 1 for sentences in query.sentences.values()):
                reasons[at] = (
                    "A class came in differing sentences, which your program may read differently. "
                    "Ask for the class alone, in your prompt and in --system."
                )
            else:
                self._reply_log.least_proved_lead = min(
                    self._reply_log.least_proved_lead, query.lead
                )
        return reasons

    def finish(self) -> None:
        self._server.finish()

    def _no_class_note(self) -> str:
        no_class = self._reply_log.no_class
        shown = [f"{text!r} ({count:,})" for text, count in no_class.most_common(5)]
        return (
            f"{no_class.total():,} of {self._reply_log.counts['all']:,} answers were no class: "
            f"{', '.join(shown)}. No proof goes past such a reply. If one is an answer, name it in "
            "--classes, and an edit that brings it about will count. If not, ask for the class "
            "alone, in your prompt and in --system."
        )

    def _notes(self) -> Iterator[str]:
        server = self._server
        counts = self._reply_log.counts
        if counts["only chats"]:
            yield (
                "The server does not complete plain text, so each prompt was sent as one message "
                "of a chat, as with --one_message."
            )
        if self._reply_log.no_class:
            yield self._no_class_note()
        if counts["close"]:
            yield (
                f"{counts['close']:,} of {counts['all']:,} replies led another answer "
                f"by {server.close_call:.2g} or less in log-probability, which noise could undo. "
                f"No proof goes past such a reply. {self._remedy}"
            )
        if server.cache_was_stale:
            yield "The server no longer gives the replies in the cache, so that was emptied."
        cached = f", and {len(server.recalled):,} replies came from the cache"
        yield (
            f"The server got {server.client.sent:,} requests of a budget of "
            f"{server.client.budget:,}{cached if server.recalled else ''}."
        )

    def notes(self) -> list[str]:
        return [*super().notes(), *self._notes()]

    def _assumptions(self) -> Iterator[str]:
        server = self._server
        blind = self._reply_log.counts["blind"]
        sentence = (
            ", or else the one class that it names" if self._reply_log.counts["sentence"] else ""
        )
        yield (
            "The answer is the server's reply at temperature 0: the class that it begins with"
            f"{sentence}, whatever its case and spacing."
        )
        if self.writer.is_chat:
            seen = "this model thinks" if server.thinks else "no thinking was seen"
            yield f"The server's own chat template applies. Thinking is not turned off, and {seen}."
        if blind < self._reply_log.counts["all"] - self._reply_log.no_class.total():
            yield (
                f"The server's noise never undoes a lead of over {server.close_call:.2g} in "
                f"log-probability. Asking again moved none by more than {server.noise:.2g}."
            )
        if blind:
            yield (
                f"A reply that repeats once always does: {blind:,} came with no usable "
                "log-probabilities, so each was asked for twice."
            )
        if self._reply_log.window.is_unchecked:
            yield "The server reads each prompt whole. It gave no count of tokens to check that by."
        if server.recalled:
            yield (
                "The weights are those of the stopped audit that this one resumed. The model's "
                "name and all the replies that were asked for again are unchanged."
            )

    def assumptions(self) -> list[str]:
        return [*self._assumptions(), *super().assumptions()]
