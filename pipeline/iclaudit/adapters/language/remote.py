"""`openai:`, a model behind any server that speaks OpenAI's API."""

import collections
import concurrent.futures
import functools
import json
import re
import sys
import threading
from collections.abc import Iterator, Sequence

import numpy as np

from iclaudit.adapters.language.client import BudgetSpentError, RefusedError
from iclaudit.adapters.language.model import LanguageModel
from iclaudit.adapters.language.prompts import Message, Prompt
from iclaudit.adapters.language.replies import Listing, Reply, class_named, class_scores
from iclaudit.adapters.language.server import Server
from iclaudit.config.audit import AuditSettings
from iclaudit.core import wording
from iclaudit.core.context import Context, Floats
from iclaudit.core.model import Prediction, RefitError
from iclaudit.support.errors import InputError

_ROUNDING = 0.01
# A server reads special tokens out of text, and does not say which it has. These are their shapes.
_SPECIAL = re.compile(r"<(?=[/|｜]?[\w▁|｜:/-]{1,60}>)|\[(?=/?[A-Z_]{3,40}\]|gMASK\])")
_BREAK = "\u200b"
_NO_SUCH_ROUTE = (404, 405, 501)


class _NoCompletionsError(Exception):
    pass


class Remote(LanguageModel):
    shares_work = False

    def __init__(self, name: str, source: str, settings: AuditSettings) -> None:
        super().__init__(name, settings)
        self._rounding, self._parallel = settings.rounding or _ROUNDING, settings.parallel
        self._server = Server(source, settings, 2 * self._rounding)
        self._lock = threading.Lock()
        self._answered = 0
        self._failure: InputError | None = None
        self._needs_text = False  # Whether one token of plain text is too few to read a class from.
        self._no_class: collections.Counter[str] = collections.Counter()
        self._missing: collections.Counter[str] = collections.Counter()
        self._notes: dict[str, None] = {}

    def runs_left(self) -> float:
        return self._server.left / max(1, self._server.used / max(1, self._answered))

    def rounding(self, scores: Floats) -> Floats:
        return np.full(scores.shape[:-1], self._rounding)

    def _defused(self, prompt: Prompt) -> Prompt:
        if not isinstance(prompt, str):
            return tuple(Message(role, str(self._defused(text))) for role, text in prompt)
        if (safe := _SPECIAL.sub(rf"\g<0>{_BREAK}", prompt)) != prompt:
            self._notes[
                "Text shaped like a special token, such as <|end|>, was sent with a zero-width "
                "space after its first character, so that the server reads it as text."
            ] = None
        return safe

    def spell(self, prompt: Prompt) -> str:
        if isinstance(sent := self._defused(prompt), str):
            return sent
        return "\n".join(json.dumps(message._asdict(), ensure_ascii=False) for message in sent)

    def _doubt(self, reason: str) -> None:
        self.repeats, self.doubt = False, self.doubt or reason

    def _listing_after(
        self, prompt: Prompt, reply: Reply, fresh: bool, said: str
    ) -> Listing | None:
        for at, (_, listing) in enumerate(reply.steps):
            if "".join(token for token, _ in reply.steps[:at]) == said:
                return listing
        if not isinstance(prompt, str):  # There is no portable way to continue a chat's reply.
            return None
        steps = self._server.ask(prompt + said, 1, fresh=fresh).steps
        return steps[0][1] if steps else None

    def _read(self, prompt: Prompt, fresh: bool) -> Floats:
        answers = self.writer.answers
        enough = max(len(answer.encode()) for answer in answers) + 2
        is_short = isinstance(prompt, str) and not self._needs_text
        reply = self._server.ask(prompt, 1 if is_short else enough, fresh=fresh)
        if reply.steps:
            after = functools.cache(functools.partial(self._listing_after, prompt, reply, fresh))
            scores, missing = class_scores(answers, after)
            with self._lock:
                self._missing.update(answers[at].strip() for at in missing)
            if missing:
                self._doubt("The server's log-probabilities left out a class.")
            if scores is not None:
                return scores
        else:
            self._needs_text = True
            self._doubt("The server gave no log-probabilities, so a near tie cannot be told.")
        if is_short:
            reply = self._server.ask(prompt, enough, fresh=fresh)
        if (named := class_named(reply.text, answers)) is None:
            with self._lock:
                self._no_class[reply.text.strip()[:40]] += 1
            self._doubt("Some answers were no class.")
            return np.full(len(answers), np.nan)
        self._doubt("Some answers had to be read from their text, so a near tie cannot be told.")
        return np.where(np.arange(len(answers)) == named, 0.0, -1e3)

    def _score_one(self, prompt: Prompt, fresh: bool) -> Floats:
        try:
            scores = self._read(self._defused(prompt), fresh)
        except BudgetSpentError:
            self._doubt("The budget ran out in the middle of a check.")
            return np.full(len(self.writer.answers), np.nan)
        except InputError as error:
            is_lost = isinstance(error, RefusedError) and error.status in _NO_SUCH_ROUTE
            if is_lost and isinstance(prompt, str) and not self._answered:
                raise _NoCompletionsError from None
            self._failure = self._failure or error
            self._server.client.stopped.set()
            raise
        with self._lock:
            self._answered += 1
        return scores

    def score(self, prompts: Sequence[Prompt], *, fresh: bool) -> Floats:
        if self._failure:
            raise self._failure
        # The very first goes alone: it shows what the server takes, and fails only once.
        scores = [] if self._answered else [self._score_one(prompts[0], fresh)]
        rest = prompts[len(scores) :]
        with concurrent.futures.ThreadPoolExecutor(self._parallel) as pool:
            try:
                scores += pool.map(self._score_one, rest, [fresh] * len(rest))
            except BaseException:
                self._server.client.stopped.set()
                raise
        if not self._server.repeats:
            self.repeats, self.doubt = False, None
        return np.array(scores)

    def _announce(self, queries: int) -> None:
        budget, host = self._server.client.budget, self._server.client.host
        if budget < 2 * queries:
            raise InputError(
                f"For an openai: model, --budget is the most requests in all, and {budget:,} is "
                f"too few: asking each query twice takes {2 * queries:,}."
            )
        promise = f"This audit will make at most {budget:,} requests to {host} (--budget)."
        print(promise, file=sys.stderr)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        if not self._server.used:
            self._announce(len(queries))
        if self._server.left < len(queries):
            raise RefitError("The requests of --budget were spent.")
        try:
            found = super().predict(context, queries)
        except _NoCompletionsError:
            self.writer.layout = "message"
            self._notes[
                "The server does not complete plain text, so each prompt was sent as one message "
                "of a chat, as with --one_message."
            ] = None
            found = super().predict(context, queries)
        if np.isnan(found.values).all() and self._no_class.total() == self._answered > 0:
            raise RefitError(f"{self._no_class_note()} Name the classes in --system.")
        return found

    def _no_class_note(self) -> str:
        shown = [f"{text!r} ({count:,})" for text, count in self._no_class.most_common(5)]
        share = f"{self._no_class.total():,} of {self._answered:,}"
        return f"{share} answers were no class: {', '.join(shown)}."

    def _tallies(self) -> Iterator[str]:
        server = self._server
        if self._no_class:
            yield self._no_class_note()
        if self._missing:
            counts = [f"{name} ({count:,})" for name, count in self._missing.most_common()]
            yield f"Classes that the server did not list, and how often: {wording.listing(counts)}."
        if server.cache_was_stale:
            yield "The server no longer gives the replies in the cache, so that was emptied."
        cached = f", and {server.from_cache:,} more replies came from the cache"
        yield (
            f"The server got {server.client.sent:,} requests of a budget of "
            f"{server.client.budget:,}{cached * bool(server.from_cache)}."
        )

    def notes(self) -> list[str]:
        return [*super().notes(), *self._notes, *self._tallies()]
