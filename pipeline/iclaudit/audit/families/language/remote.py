"""The `openai:` model: a language model behind any server that has OpenAI's API."""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Sequence

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.families.common.disk_cache import digest
from iclaudit.audit.families.common.openai_client import BudgetSpentError, RefusedError
from iclaudit.audit.families.language import remote_notes
from iclaudit.audit.families.language.class_matching import ClassMatcher
from iclaudit.audit.families.language.endpoint import CompletionEndpoint
from iclaudit.audit.families.language.model import (
    EXTRA_REPLY_TOKENS,
    LanguageModel,
    PromptRejectedError,
)
from iclaudit.audit.families.language.prompts import Prompt, QueryPrompt, size_in_bytes
from iclaudit.audit.families.language.replies import Reply
from iclaudit.audit.families.language.reply_log import MAX_MARGIN, ReplyLog, score_reply
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_NO_SUCH_ROUTE_STATUSES = (404, 405, 501)
_BAD_PROMPT_STATUSES = (400, 413, 422)
# The noise is measured on this many repeated requests, if some query has a narrow margin.
_MIN_NOISE_SAMPLES = 16
_NARROW_MARGIN = 1.0
_BUDGET_SPENT = "The budget of requests ran out in the middle of a check. Raise --budget."


class _ChatOnlyServerError(Exception):
    """The signal that a server has no route for plain completions, so that chats must be sent."""


def _refusal_message(error: RefusedError) -> str:
    """Return the message of a server's `error`, with advice if the prompt seems too long."""
    # Servers share no error code for this, so the text must tell.
    if not re.search("context|too long|too large|tokens", error.body, re.IGNORECASE):
        return str(error)
    return f"{error} Give the server a longer context, or use fewer examples with --context_rows."


class RemoteLanguageModel(LanguageModel):
    """A model on an OpenAI-compatible server, whose prediction is the class that its reply names.

    Replies are requested at temperature 0, but a server's log-probabilities vary with batching and
    caching. So repeated requests measure that noise, and no proof rests on a close call, which is a
    reply whose margin the noise could reverse.
    """

    # It is safe in threads, since each call has its own connection and its own cap on requests.
    traits = dataclasses.replace(
        LanguageModel.traits, is_metered=True, is_thread_safe=True, shares_work=False
    )
    # A server parses special tokens out of text, and does not say which it has. These are their
    # usual shapes, such as <|end|>, </s> and [INST].
    special_token_pattern = re.compile(r"<[/|｜]?[\w▁|｜:/-]{1,60}>|\[(/?[A-Z_]{3,40}|gMASK)\]")

    def _connect(self) -> CompletionEndpoint:
        return CompletionEndpoint(self.source, self.settings)

    @property
    def _endpoint(self) -> CompletionEndpoint:
        return self.state.keep(self._connect)

    @property
    def _log(self) -> ReplyLog:
        return self.state.keep(ReplyLog)

    @override
    def on(self, context: Context) -> Model:
        # Connecting reports a bad address or cache before any prompt is written.
        self.state.keep(self._connect)
        return super().on(context)

    def runs_left(self) -> float:
        """Return how many more prompts the budget covers, at the requests per prompt so far."""
        requests_per_prompt = self._endpoint.replies_requested / max(1, self._log.prompts_fetched)
        return self._endpoint.requests_left / max(1, requests_per_prompt)

    @override
    def escape_special_token(self, token: str) -> str:
        return token[0] + "\N{ZERO WIDTH SPACE}" + token[1:]

    @override
    def render(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        return "\n".join(json.dumps(message._asdict(), ensure_ascii=False) for message in prompt)

    def _complete(self, matcher: ClassMatcher, prompt: Prompt) -> Reply:
        """Request a reply to a `prompt`, with enough tokens for any of the `matcher`'s classes."""
        # A token has at least one byte, and two more tokens show how the class ends.
        max_tokens = max(len(text.encode()) for text in matcher.class_texts) + 2
        if matcher.is_chat:
            max_tokens += EXTRA_REPLY_TOKENS
        return self._endpoint.complete(prompt, max_tokens)

    @override
    def prompt_length(self, prompt: QueryPrompt) -> int:
        """Return the server's count of a `prompt`'s tokens, or else a quarter of its bytes."""
        reply = self._complete(prompt.matcher, prompt.prompt)
        return reply.prompt_tokens or size_in_bytes(prompt.prompt) // 4

    def _reported_token_count(self, matcher: ClassMatcher, prompt: Prompt) -> int:
        """Send a `prompt`, and return the server's count of its tokens, or a huge one if refused.

        The count serves to detect truncation, and a server that refuses a long prompt does not
        truncate it.
        """
        try:
            return self._complete(matcher, prompt).prompt_tokens
        except RefusedError as error:
            if error.status not in _BAD_PROMPT_STATUSES:
                raise
            return sys.maxsize

    def _fetch(self, prompt: QueryPrompt) -> list[Reply] | RefusedError:
        """Request the reply to a `prompt`, and a second one if the first has no known margin.

        Without log-probabilities, only a second reply can show that the first was no fluke.

        Returns:
            The replies, of which there are none if the budget is spent. If the server refused this
            particular prompt, its error is returned instead.

        Raises:
            _ChatOnlyServerError: If the first request shows that plain text cannot be sent.
            InputError: On any other failure, which also stops all further requests.
        """
        try:
            replies = [self._complete(prompt.matcher, prompt.prompt)]
            scored = score_reply(replies[0], prompt.matcher, self._endpoint.close_call_margin)
            lacks_margin = scored.class_index is not None and math.isinf(scored.margin)
            if lacks_margin and digest(prompt.prompt) not in self._log.first_replies:
                replies.append(self._complete(prompt.matcher, prompt.prompt))
        except BudgetSpentError:
            return []
        except InputError as error:
            if isinstance(error, RefusedError):
                is_first_plain_text = not prompt.matcher.is_chat and not self._log.prompts_fetched
                if error.status in _NO_SUCH_ROUTE_STATUSES and is_first_plain_text:
                    raise _ChatOnlyServerError from None
                if error.status in _BAD_PROMPT_STATUSES:
                    return error
            if self._log.fatal_error is None:
                self._log.fatal_error = error
            self._endpoint.client.stopped.set()
            raise
        return replies

    def _fetch_all(self, prompts: Sequence[QueryPrompt]) -> list[list[Reply] | RefusedError]:
        """Request replies in parallel, and return for each prompt its replies or its refusal."""
        results = []
        # An audit's first request goes alone. It shows what the server accepts, and if something
        # is wrong, only one request fails.
        if not self._log.prompts_fetched:
            first = self._fetch(prompts[0])
            if isinstance(first, RefusedError):
                raise PromptRejectedError(_refusal_message(first))
            results.append(first)
        with concurrent.futures.ThreadPoolExecutor(self.settings.parallel) as pool:
            try:
                return [*results, *pool.map(self._fetch, prompts[len(results) :])]
            except BaseException:
                self._endpoint.client.stopped.set()
                raise

    def _truncation_message(self, reply: Reply) -> str:
        return (
            f"The server at {self._endpoint.client.host} truncates the start of a prompt: it "
            f"counted {reply.prompt_tokens:,} tokens, and no more for a longer prompt. Give it a "
            "longer context (for Ollama, OLLAMA_CONTEXT_LENGTH), or use fewer examples with "
            "--context_rows."
        )

    def _score_and_log(self, prompt: QueryPrompt, replies: list[Reply]) -> tuple[Floats, float]:
        """Turn a prompt's replies into class scores, and check them against its first reply.

        A prompt keeps the scores of its first reply for as long as later ones name the same class.
        If the class changes although neither reply was a close call, all proofs are withheld.

        Args:
            prompt: The prompt that was sent.
            replies: The one or two replies that the server has just given.

        Returns:
            The scores, [classes], and a bound on their error. The bound is 0 if the replies agree,
            and otherwise so large that neither a proof nor an attack can rest on the scores.
        """
        close_call_margin = self._endpoint.close_call_margin
        scored = [score_reply(reply, prompt.matcher, close_call_margin) for reply in replies]
        key = digest(prompt.prompt)
        if key not in self._log.first_replies:
            self._log.first_replies[key] = scored[0]
            if prompt.may_support_proof:
                self._log.record(prompt, replies[0], scored[0], close_call_margin)
        first, latest = self._log.first_replies[key], scored[-1]
        if latest.class_index == first.class_index:
            return first.scores, 0.0
        if min(first.margin, latest.margin) > close_call_margin:
            self.state.withhold_proofs(
                "The server gave two different predictions for one prompt at temperature 0. "
                f"{remote_notes.REDUCE_NOISE}"
            )
        if latest.class_index is None:
            return first.scores, MAX_MARGIN
        return latest.scores, MAX_MARGIN

    @override
    def score(self, prompts: Sequence[QueryPrompt], *, fresh: bool) -> Prediction:
        if self._log.fatal_error:
            raise self._log.fatal_error
        results = self._fetch_all(prompts)
        self._log.prompts_fetched += len(prompts)
        class_count = len(prompts[0].matcher.class_texts)
        values, rounding = Prediction.of(np.full((len(prompts), class_count), np.nan))
        # Once the longest prompt is known to be read whole, most others need no truncation check.
        sizes = [size_in_bytes(prompt.prompt) for prompt in prompts]
        for index in sorted(range(len(prompts)), key=lambda index: -sizes[index]):
            prompt, replies = prompts[index], results[index]
            count_tokens = functools.partial(self._reported_token_count, prompt.matcher)
            try:
                if isinstance(replies, RefusedError):
                    self.report_rejected_prompt(_refusal_message(replies), fresh=fresh)
                elif not replies:
                    raise BudgetSpentError
                elif self._log.truncation_check.was_read_whole(
                    prompt.prompt, replies[0].prompt_tokens, count_tokens
                ):
                    values[index], rounding[index] = self._score_and_log(prompt, replies)
                else:
                    self.report_rejected_prompt(self._truncation_message(replies[0]), fresh=fresh)
            except BudgetSpentError:
                self.state.withhold_proofs(_BUDGET_SPENT)
        self._withhold_proofs_if_unreliable()
        return Prediction(values, rounding)

    def _withhold_proofs_if_unreliable(self) -> None:
        """Withhold all proofs if the server switches models, samples, or has become too noisy."""
        if len(self._endpoint.model_names) > 1:
            names = wording.listing(sorted(map(repr, self._endpoint.model_names)))
            self.state.withhold_proofs(
                f"The server's replies came from several models: {names}. Audit one at a time."
            )
        if not self._endpoint.accepts_temperature:
            self.state.withhold_proofs(
                "The server refuses temperature 0, so its replies are sampled at random."
            )
        if self._log.smallest_proved_margin <= self._endpoint.close_call_margin:
            self.state.withhold_proofs(
                "The server's measured noise grew during the audit, and could reverse replies that "
                f"had seemed certain. {remote_notes.REDUCE_NOISE}"
            )

    def _check_and_announce_budget(self, query_count: int) -> None:
        """Check that the budget covers two requests per query, and print it on standard error."""
        budget = self._endpoint.client.budget
        route = self._endpoint.client.route
        if budget < 2 * query_count:
            raise InputError(
                f"--budget={budget} is too small. For an openai: model it limits the total number "
                f"of requests, and asking each query twice takes {2 * query_count:,}."
            )
        announcement = f"This audit will make at most {budget:,} requests to {route} (--budget)."
        print(announcement, file=sys.stderr)

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        if not self._endpoint.replies_requested:
            self._check_and_announce_budget(len(queries))
        if self._endpoint.requests_left < len(queries):
            self.state.withhold_proofs(_BUDGET_SPENT)
            raise RefitError("Too few requests were left to predict the queries. Raise --budget.")
        try:
            prediction = super().predict(context, queries)
        except _ChatOnlyServerError:
            self.prompt_builder.layout = "message"
            self._log.fell_back_to_chat = True
            prediction = super().predict(context, queries)
        invalid_count = self._log.invalid_replies.total()
        are_all_invalid = invalid_count > 0 and invalid_count == self._log.reply_count
        if are_all_invalid and np.isnan(prediction.values).all():
            raise RefitError(remote_notes.invalid_replies_note(self._log))
        return prediction

    def _measure_noise(self, prompts: list[QueryPrompt]) -> None:
        """Sample the server's noise by resending each query's prompt with the narrowest margin.

        This goes on until the noise has enough samples, but takes at most half the requests left.

        Args:
            prompts: The clean prompt of each query. A query with only wide margins is skipped.
        """
        queries = self._log.queries
        narrow = [
            prompt
            for prompt in prompts
            if queries[prompt.query_text].smallest_margin < _NARROW_MARGIN
        ]
        missing_samples = _MIN_NOISE_SAMPLES - self._endpoint.noise_samples
        repeats = max(min(missing_samples, self._endpoint.requests_left // 2), 0)
        for prompt in itertools.islice(itertools.cycle(narrow), repeats):
            closest = prompt._replace(prompt=queries[prompt.query_text].closest_prompt)
            self.score([closest], fresh=False)

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        """Return the queries that get no proof, since a reply nearly tied or varied in wording.

        This first measures the server's noise, which may take further requests.

        Args:
            context: The clean rows.
            queries: [queries, features].

        Returns:
            The reason to show the user, by the index of each such query.
        """
        prompts = self.prompt_builder.build(context, queries)
        if not self.state.no_proof_because and not self._endpoint.client.stopped.is_set():
            self._measure_noise(prompts)
        log, close_call_margin = self._log, self._endpoint.close_call_margin
        reasons = {}
        for index, prompt in enumerate(prompts):
            query = log.queries[prompt.query_text]
            clean = log.first_replies.get(digest(prompt.prompt))
            clean_margin = clean.margin if clean else math.inf
            if min(query.smallest_margin, clean_margin) <= close_call_margin:
                reasons[index] = (
                    f"A reply won by only {close_call_margin:.2g} or less in log-probability, "
                    f"which noise could reverse. {remote_notes.close_call_advice(self._endpoint)}"
                )
            elif any(len(sentences) > 1 for sentences in query.sentences.values()):
                reasons[index] = (
                    "The model named the same class in differing sentences, which your program may "
                    "parse differently. Ask for the class alone, in your prompt and in --system."
                )
            else:
                log.smallest_proved_margin = min(log.smallest_proved_margin, query.smallest_margin)
        return reasons

    def finish(self) -> None:
        """Delete the replies that were cached in case the audit was interrupted."""
        self._endpoint.finish()

    @override
    def notes(self) -> list[str]:
        """Return the notes on the template, on unusual replies, and on the requests made."""
        return [*super().notes(), *remote_notes.notes(self._endpoint, self._log)]

    @override
    def assumptions(self) -> list[str]:
        """Return the sentences that say what a proof assumes of the server and of the prompt."""
        is_chat = self.prompt_builder.is_chat
        of_server = remote_notes.assumptions(self._endpoint, self._log, is_chat=is_chat)
        return [*of_server, *super().assumptions()]
