"""`hf:`, a causal model of transformers in this process."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from iclaudit.adapters.language import loading
from iclaudit.adapters.language.model import LanguageModel, TooLongError, without_longer
from iclaudit.adapters.language.passes import Tree, score_plainly
from iclaudit.adapters.language.prompts import Prompt
from iclaudit.adapters.language.tokens import Ask, Tokens
from iclaudit.config.audit import AuditSettings
from iclaudit.core.context import Context, Floats
from iclaudit.core.model import Model

# What the order of float32 sums may do to a score, and to each unit of its size.
_ROUNDING, _RELATIVE_ROUNDING = 2e-4, 1e-5
_PROBE = [
    Ask([11, 12, 13, 14, 15, 16, 17], [(18, 19), (20, 21)]),
    Ask([11, 12, 22, 23], [(24,), (25, 26)]),
]


class Local(LanguageModel):
    def __init__(self, name: str, source: str, settings: AuditSettings) -> None:
        super().__init__(name, settings)
        self._source, self._rounding = source, settings.rounding or _ROUNDING
        self._network: Any = None
        self._plain_calls = 0

    def on(self, context: Context) -> Model:
        # Loading takes long, so a fault in the table or the template is reported first.
        super().on(context)
        if self._network is None:
            self._network, tokenizer = loading.load(self._source)
            self._tokens = Tokens(tokenizer)
            self._limit = loading.context_length(self._network)
            self._reach = loading.full_attention_length(self._network)
            self._tree = Tree(self._network, self._reach)
        return self

    @functools.cached_property
    def _takes_trees(self) -> bool:
        """Recurrent layers and ALiBi ignore or refuse our masks and positions. Trying tells."""
        plain = score_plainly(self._network, _PROBE[-1])
        try:
            packed = Tree(self._network, self._reach, width=8).score(_PROBE)[-1]
        except Exception:
            return False
        return bool(np.abs(packed - plain).max() <= _ROUNDING)

    def spell(self, prompt: Prompt) -> str:
        return self._tokens.spell(prompt)

    def rounding(self, scores: Floats) -> Floats:
        size = np.nan_to_num(np.abs(scores).max(axis=-1))
        return np.asarray(self._rounding + _RELATIVE_ROUNDING * size)

    def _fits(self, ask: Ask, fresh: bool) -> bool:
        if ask.length <= self._limit:
            return bool(ask.stem)
        problem = (
            f"A prompt and its answer have {ask.length:,} tokens, and {self.name} holds "
            f"{self._limit:,}. Nothing is cut: use shorter texts, or fewer with --context_rows."
        )
        if fresh:
            raise TooLongError(problem)
        self.failures.append(problem)
        return False

    def score(self, prompts: Sequence[Prompt], *, fresh: bool) -> Floats:
        answers = self.writer.answers
        asks = {at: self._tokens.ask(prompt, answers) for at, prompt in enumerate(prompts)}
        asks = {at: ask for at, ask in asks.items() if self._fits(ask, fresh)}
        packed = {at: a for at, a in asks.items() if a.length <= self._reach and self._takes_trees}
        tree = Tree(self._network, self._reach) if fresh else self._tree
        found = dict(zip(packed, tree.score(list(packed.values())), strict=True))
        self._plain_calls += len(asks) - len(packed)
        scores = np.full((len(prompts), len(answers)), np.nan)
        for at, ask in asks.items():
            own = found[at] if at in found else score_plainly(self._network, ask)
            scores[at] = without_longer(own, ask.endings)
        return np.where(np.isfinite(scores).all(axis=1, keepdims=True), scores, np.nan)

    def notes(self) -> list[str]:
        slow = (
            f"{self.name} cannot share work between prompts like these, so {self._plain_calls:,} "
            "of them were scored one by one, which is slower."
        )
        return super().notes() + [slow] * bool(self._plain_calls)
