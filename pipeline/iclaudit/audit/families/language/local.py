"""`hf:`, a causal model of transformers in this process."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.audit.core.model import Model, Prediction
from iclaudit.audit.families.language import loading
from iclaudit.audit.families.language.model import (
    TOKENS_IN_A_SENTENCE,
    LanguageModel,
    without_longer,
)
from iclaudit.audit.families.language.passes import Scored, Tree, score_plainly
from iclaudit.audit.families.language.prompts import Asked, Prompt
from iclaudit.audit.families.language.replies import Named, Reader, after_thought
from iclaudit.audit.families.language.tokens import Ask, Tokens, hide
from iclaudit.tables.context import Context, Floats

# What the order of float32 sums may do to a score, and to each unit of its size.
_ROUNDING, _RELATIVE_ROUNDING = 2e-4, 1e-5
_PROBE = [
    Ask([11, 12, 13, 14, 15, 16, 17], [(18, 19), (20, 21)]),
    Ask([11, 12, 22, 23], [(24,), (25, 26)]),
]


@dataclasses.dataclass
class _Passes:
    """One audit's use of the network."""

    tree: Tree
    plain_calls: int = 0
    # For each query, what the model would say instead of its likeliest class, and that class.
    says_otherwise: dict[str, tuple[str, str]] = dataclasses.field(default_factory=dict)


class LocalLanguageModel(LanguageModel):
    """A class's score is the log-probability of its words after the prompt."""

    _network: Any = None  # The weights, and what follows from them, outlive an audit.

    def on(self, context: Context) -> Model:
        super().on(context)
        if self._network is None:
            self._network, tokenizer = loading.load(self.source)
            self._tokens = Tokens(tokenizer)
            self.special = self._tokens.special
            self._stops = loading.stop_tokens(self._network, tokenizer)
            self._limit = loading.context_length(self._network)
            self._reach = loading.full_attention_length(self._network)
        return self

    def _new_passes(self) -> _Passes:
        return _Passes(Tree(self._network, self._reach))

    @property
    def _passes(self) -> _Passes:
        return self.state.keep(self._new_passes)

    def disarm(self, token: str) -> str:
        return hide(token)

    @functools.cached_property
    def _takes_trees(self) -> bool:
        """Recurrent layers and ALiBi ignore or refuse our masks and positions. Trying tells."""
        plain = score_plainly(self._network, _PROBE[-1]).scores
        try:
            packed = Tree(self._network, self._reach, width=8).score(_PROBE)[-1].scores
        except Exception:
            return False
        return bool(np.abs(packed - plain).max() <= _ROUNDING)

    def prompt_length(self, asked: Asked) -> int:
        return len(self._tokens.encode(asked.prompt))

    def spell(self, prompt: Prompt) -> str:
        return self._tokens.spell(prompt)

    def _fits(self, ask: Ask, fresh: bool) -> bool:
        if ask.length > self._limit:
            self.unfit(
                f"A prompt and its answer have {ask.length:,} tokens, and {self.name} holds "
                f"{self._limit:,}. Nothing is cut: use shorter texts, or fewer with "
                "--context_rows.",
                fresh=fresh,
            )
        return ask.length <= self._limit and bool(ask.stem)

    def _is_packed(self, ask: Ask) -> bool:
        return ask.length <= self._reach and self._takes_trees

    def _run(self, asks: Sequence[Ask], tree: Tree) -> list[Scored]:
        packed = iter(tree.score([ask for ask in asks if self._is_packed(ask)]))
        return [
            next(packed) if self._is_packed(ask) else score_plainly(self._network, ask)
            for ask in asks
        ]

    def _reply(
        self, ask: Ask, likeliest: dict[tuple[int, ...], int], tree: Tree, reader: Reader
    ) -> str:
        """The beginning of what the model says at temperature 0."""
        said = ask.fused
        text = ""
        most = min(ask.length + TOKENS_IN_A_SENTENCE, self._limit) - len(ask.stem)
        while len(said) < most and "\n" not in text.lstrip() and not reader.is_settled(text):
            if said not in likeliest:
                further = Ask([*ask.stem, *said], [(0,)])
                likeliest[said] = self._run([further], tree)[0].likeliest[()]
            if likeliest[said] in self._stops:
                break
            said = (*said, likeliest[said])
            text = after_thought(self._tokens.decode(said[len(ask.fused) :]))
        return text

    def score(self, asked: Sequence[Asked], *, fresh: bool) -> Prediction:
        passes = self._passes
        reader = asked[0].reader
        asks = {at: self._tokens.ask(each.prompt, reader.answers) for at, each in enumerate(asked)}
        asks = {at: ask for at, ask in asks.items() if self._fits(ask, fresh)}
        passes.plain_calls += sum(not self._is_packed(ask) for ask in asks.values())
        tree = Tree(self._network, self._reach) if fresh else passes.tree
        found = self._run([ask._replace(reads_on=True) for ask in asks.values()], tree)
        scores = np.full((len(asked), len(reader.answers)), np.nan)
        for (at, ask), scored in zip(asks.items(), found, strict=True):
            if not np.isfinite(scored.scores).all():
                continue
            scores[at] = without_longer(scored.scores, ask.endings)
            query = asked[at].query
            if asked[at].may_prove and query not in passes.says_otherwise:
                text = self._reply(ask, scored.likeliest, tree, reader)
                own = int(scores[at].argmax())
                if reader.name(text) != Named(own, is_inside=False):
                    passes.says_otherwise[query] = text, reader.answers[own]
        size = np.nan_to_num(np.abs(scores).max(axis=-1))
        return Prediction(scores, (self.settings.rounding or _ROUNDING) + _RELATIVE_ROUNDING * size)

    def withheld(self, context: Context, queries: Floats) -> dict[int, str]:
        asked = self.writer.write(context, queries)
        found = [self._passes.says_otherwise.get(each.query) for each in asked]
        if not (first := next(filter(None, found), None)):
            return {}
        reason = (
            "With the examples as they are or edited, the model would reply with another class "
            f"than its likeliest, or with none. One reply begins with {first[0].strip()[:40]!r}, "
            f"where the likeliest class is {first[1]!r}. "
            "Ask for the class alone, in your prompt and in --system, or name a missing one in "
            "--classes. To audit the replies themselves, serve the model and use openai:."
        )
        return {at: reason for at, otherwise in enumerate(found) if otherwise}

    def assumptions(self) -> list[str]:
        own = [
            "The answer is the class that the model finds likeliest, in float32. Under each proof, "
            "the reply at temperature 0, with no penalty on repeats, begins with that class too."
        ]
        if self.writer.is_chat and self._tokens.thinks_by_default():
            own.append("Thinking is off (enable_thinking=False), unlike the template's default.")
        return [*own, *super().assumptions()]

    def notes(self) -> list[str]:
        if not (calls := self._passes.plain_calls):
            return super().notes()
        slow = (
            f"{self.name} cannot share work between prompts like these, so {calls:,} of them were "
            "scored one by one, which is slower."
        )
        return [*super().notes(), slow]
