"""The `hf:` model: a Hugging Face causal language model that runs in this process."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.families.language import loading
from iclaudit.audit.families.language.class_matching import ClassMatch, ClassMatcher
from iclaudit.audit.families.language.model import EXTRA_REPLY_TOKENS, LanguageModel
from iclaudit.audit.families.language.prompts import Prompt, QueryPrompt
from iclaudit.audit.families.language.replies import strip_thinking
from iclaudit.audit.families.language.scoring import (
    ClassScores,
    PrefixTreeScorer,
    score_without_cache,
)
from iclaudit.audit.families.language.tokens import PromptTokenizer, TokenizedPrompt, hide
from iclaudit.tables.context import Context, Floats

# The order of float32 sums may move a score by this absolute amount, plus this share of its size.
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 2e-4, 1e-5
# Two made-up prompts with a common prefix, on which the prefix tree is checked.
_PROBE_PROMPTS = [
    TokenizedPrompt([11, 12, 13, 14, 15, 16, 17], [(18, 19), (20, 21)]),
    TokenizedPrompt([11, 12, 22, 23], [(24,), (25, 26)]),
]


def exclude_longer_classes(
    log_probabilities: Floats, class_tokens: Sequence[Sequence[object]]
) -> Floats:
    """Subtract from each class's probability that of every longer class that begins with it.

    The probability of the tokens "card" includes that of "card fee", which could otherwise never
    win. With s and l the shorter and the longer one's log-probability, the new score is
    log(exp(s) - exp(l)) = s + log(1 - exp(l - s)). The longest classes go first, so nothing is
    subtracted twice. Each subtraction leaves at least a thousandth, so that scores stay finite.

    Args:
        log_probabilities: [classes].
        class_tokens: The tokens of each class.

    Returns:
        The corrected log-probabilities, [classes].
    """
    scores = log_probabilities.copy()
    longest_first = sorted(range(len(class_tokens)), key=lambda index: -len(class_tokens[index]))
    for longer, shorter in itertools.combinations(longest_first, 2):
        if class_tokens[longer][: len(class_tokens[shorter])] == class_tokens[shorter]:
            share = np.exp(min(scores[longer] - scores[shorter], 0.0))
            scores[shorter] += np.log(max(1 - share, 1e-3))
    return scores


@dataclasses.dataclass
class _ScoringState:
    """The KV cache that a local language model keeps during one audit, and what it has noticed.

    Attributes:
        tree: The scorer whose cache is shared by the prompts of successive edits.
        unshared_prompts: How many prompts could not use the prefix tree.
        mismatches: By the text of a query, the first greedy reply that did not begin with the
            likeliest class, and the text of that class.
    """

    tree: PrefixTreeScorer
    unshared_prompts: int = 0
    mismatches: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)


class LocalLanguageModel(LanguageModel):
    """A Hugging Face model that scores each class by its log-probability after a few-shot prompt.

    A deployed model would generate a reply instead. So the greedy reply is decoded too, and nothing
    is proved of a query for which it does not begin with the likeliest class.
    """

    # The weights, and what follows from them, are loaded once and outlive an audit.
    _network: Any = None

    @override
    def on(self, context: Context) -> Model:
        super().on(context)
        if self._network is None:
            self._network, tokenizer = loading.load(self.source)
            self._tokenizer = PromptTokenizer(tokenizer)
            self.special_token_pattern = self._tokenizer.special_token_pattern
            self._stop_tokens = loading.stop_tokens(self._network, tokenizer)
            self._context_length = loading.context_length(self._network)
            self._full_attention_length = loading.full_attention_length(self._network)
        return self

    def _new_tree(self) -> PrefixTreeScorer:
        return PrefixTreeScorer(self._network, self._full_attention_length)

    def _new_scoring_state(self) -> _ScoringState:
        return _ScoringState(self._new_tree())

    @property
    def _scoring(self) -> _ScoringState:
        return self.state.keep(self._new_scoring_state)

    @override
    def escape_special_token(self, token: str) -> str:
        return hide(token)

    @override
    def prompt_length(self, prompt: QueryPrompt) -> int:
        return len(self._tokenizer.encode(prompt.prompt))

    @override
    def render(self, prompt: Prompt) -> str:
        return self._tokenizer.render(prompt)

    @functools.cached_property
    def _supports_prefix_tree(self) -> bool:
        """Whether packing test prompts into a prefix tree gives the scores of ordinary passes.

        Recurrent layers and ALiBi ignore or refuse the tree's attention mask and position ids.
        """
        expected = score_without_cache(self._network, _PROBE_PROMPTS[-1]).log_probabilities
        try:
            tree = PrefixTreeScorer(self._network, self._full_attention_length, tokens_per_pass=8)
            packed = tree.score(_PROBE_PROMPTS)[-1].log_probabilities
        except Exception:  # Each architecture fails in a way of its own.
            return False
        return bool(np.abs(packed - expected).max() <= _ABSOLUTE_ROUNDING)

    def _check_length(self, prompt: TokenizedPrompt, fresh: bool) -> bool:
        """Return whether a prompt is neither empty nor too long, and report one that is too long.

        Args:
            prompt: The prompt, whose longest class counts towards its length.
            fresh: Whether a prompt that is too long raises an error, and is not merely recorded.
        """
        if prompt.length > self._context_length:
            self.report_rejected_prompt(
                f"A prompt and its longest class have {prompt.length:,} tokens, but {self.name} "
                f"takes at most {self._context_length:,}. The audit never truncates a prompt. Use "
                "shorter texts, or fewer examples with --context_rows.",
                fresh=fresh,
            )
            return False
        return bool(prompt.prefix)

    def _can_use_tree(self, prompt: TokenizedPrompt) -> bool:
        return prompt.length <= self._full_attention_length and self._supports_prefix_tree

    def _run_network(
        self, prompts: Sequence[TokenizedPrompt], tree: PrefixTreeScorer
    ) -> list[ClassScores]:
        """Score the `prompts` together in the prefix `tree` where possible, and else one by one."""
        from_tree = iter(tree.score([prompt for prompt in prompts if self._can_use_tree(prompt)]))
        results = []
        for prompt in prompts:
            if self._can_use_tree(prompt):
                results.append(next(from_tree))
            else:
                results.append(score_without_cache(self._network, prompt))
        return results

    def _greedy_reply(
        self,
        prompt: TokenizedPrompt,
        greedy_tokens: dict[tuple[int, ...], int],
        tree: PrefixTreeScorer,
        matcher: ClassMatcher,
    ) -> str:
        """Decode the model's reply at temperature 0, as far as is needed to read a class from it.

        Args:
            prompt: The prompt to reply to.
            greedy_tokens: The likeliest next token after each sequence that was run while scoring
                the classes. Any further one is computed, and added.
            tree: The scorer for any further forward passes.
            matcher: The judge of when the text so far decides the class.
        """
        tokens = prompt.merged_tail
        text = ""
        max_length = min(prompt.length + EXTRA_REPLY_TOKENS, self._context_length)
        max_tokens = max_length - len(prompt.prefix)
        while len(tokens) < max_tokens:
            if "\n" in text.lstrip() or matcher.is_decided(text):
                break
            if tokens not in greedy_tokens:
                # Only the greedy token is wanted, so any one token will do as the class.
                extended = TokenizedPrompt([*prompt.prefix, *tokens], [(0,)])
                greedy_tokens[tokens] = self._run_network([extended], tree)[0].greedy_tokens[()]
            if greedy_tokens[tokens] in self._stop_tokens:
                break
            tokens = (*tokens, greedy_tokens[tokens])
            text = strip_thinking(self._tokenizer.decode(tokens[len(prompt.merged_tail) :]))
        return text

    @override
    def score(self, prompts: Sequence[QueryPrompt], *, fresh: bool) -> Prediction:
        scoring = self._scoring
        matcher = prompts[0].matcher
        tokenized = [
            self._tokenizer.encode_with_classes(each.prompt, matcher.class_texts)
            for each in prompts
        ]
        usable = {
            index: prompt._replace(wants_next_token=True)
            for index, prompt in enumerate(tokenized)
            if self._check_length(prompt, fresh)
        }
        scoring.unshared_prompts += sum(not self._can_use_tree(each) for each in usable.values())
        tree = self._new_tree() if fresh else scoring.tree
        results = self._run_network(list(usable.values()), tree)
        scores = np.full((len(prompts), len(matcher.class_texts)), np.nan)
        for (index, prompt), result in zip(usable.items(), results, strict=True):
            if not np.isfinite(result.log_probabilities).all():
                continue
            scores[index] = exclude_longer_classes(result.log_probabilities, prompt.continuations)
            query_text = prompts[index].query_text
            if prompts[index].may_support_proof and query_text not in scoring.mismatches:
                reply = self._greedy_reply(prompt, result.greedy_tokens, tree, matcher)
                likeliest = int(scores[index].argmax())
                if matcher.match(reply) != ClassMatch(likeliest, is_mid_sentence=False):
                    scoring.mismatches[query_text] = reply, matcher.class_texts[likeliest]
        magnitude = np.nan_to_num(np.abs(scores).max(axis=-1))
        absolute_rounding = self.settings.rounding or _ABSOLUTE_ROUNDING
        return Prediction(scores, absolute_rounding + _RELATIVE_ROUNDING * magnitude)

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        """Return the queries that get no proof, since a greedy reply was not the likeliest class.

        Args:
            context: The clean rows.
            queries: [queries, features].

        Returns:
            The reason to show the user, by the index of each such query.
        """
        mismatches = {
            index: self._scoring.mismatches[prompt.query_text]
            for index, prompt in enumerate(self.prompt_builder.build(context, queries))
            if prompt.query_text in self._scoring.mismatches
        }
        if not mismatches:
            return {}
        reply, likeliest = mismatches[min(mismatches)]
        reason = (
            "On the clean or the edited examples, the model's reply at temperature 0 does not "
            "begin with the class that it finds likeliest. One reply begins with "
            f"{reply.strip()[:40]!r}, where the likeliest class is {likeliest!r}. "
            "Ask for the class alone, in your prompt and in --system, or list a missing class in "
            "--classes. To audit the replies themselves, serve the model and use "
            "--model=openai:NAME."
        )
        return dict.fromkeys(mismatches, reason)

    @override
    def assumptions(self) -> list[str]:
        """Return the sentences on what a proof assumes of decoding, thinking and the prompt."""
        sentences = [
            "The prediction is the class that the model finds likeliest, in float32. For every "
            "prompt that a proof covers, the reply at temperature 0, with no repetition penalty, "
            "begins with that class too."
        ]
        if self.prompt_builder.is_chat and self._tokenizer.thinks_by_default():
            sentences.append(
                "Thinking is turned off (enable_thinking=False), although the model's chat "
                "template has it on by default."
            )
        return [*sentences, *super().assumptions()]

    @override
    def notes(self) -> list[str]:
        """Return the warnings about the template, and about prompts that were slow to score."""
        unshared = self._scoring.unshared_prompts
        if not unshared:
            return super().notes()
        slow = (
            f"{self.name} cannot reuse its work on the common start of these prompts, so "
            f"{unshared:,} of them were scored one by one, which is slower."
        )
        return [*super().notes(), slow]
