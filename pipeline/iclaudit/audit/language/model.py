"""What local and remote language models share."""

import abc
import itertools
import sys
from collections.abc import Sequence

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.language.prompts import Asked, Prompt, Writer
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Floats

_MOST_KEPT = 5000
TOKENS_IN_A_SENTENCE = 32  # How much more of a chat's reply is read than a class takes.


class UnfitError(InputError):
    """The model does not take this prompt whole, most often because it is too long."""


def without_longer(scores: Floats, spellings: Sequence[Sequence[object]]) -> Floats:
    """Takes from "card" the probability of "card fee", which could otherwise never win."""
    scores = scores.copy()
    by_length = sorted(range(len(spellings)), key=lambda at: -len(spellings[at]))
    for longer, shorter in itertools.combinations(by_length, 2):
        if spellings[longer][: len(spellings[shorter])] == spellings[shorter]:
            share = np.exp(min(scores[longer] - scores[shorter], 0.0))
            scores[shorter] += np.log(max(1 - share, 1e-3))
    return scores


class LanguageModel(Model):
    """A model whose context is the examples of a prompt."""

    classifies = reads_text = True
    edits_at_once = 4

    def __init__(self, name: str, settings: AuditSettings) -> None:
        super().__init__(name)
        self.writer = Writer(settings)
        self._show, self._clean_rows = settings.show_prompt, 0
        self._kept: dict[Prompt, Prediction] = {}

    @abc.abstractmethod
    def score(self, asked: Sequence[Asked], *, fresh: bool) -> Prediction:
        """[prompts, classes]. A `fresh` run uses no earlier work, and may raise UnfitError."""

    @abc.abstractmethod
    def spell(self, prompt: Prompt) -> str:
        """The prompt exactly as the model gets it."""

    def unfit(self, problem: str, *, fresh: bool) -> None:
        """A prompt that does not fit ends the audit, unless an edit made it so."""
        if fresh:
            raise UnfitError(problem)
        self.state.failures.append(problem)

    def on(self, context: Context) -> Model:
        self.writer.bind(context.columns)
        self._clean_rows = max(self._clean_rows, len(context))
        return self

    def predict(self, context: Context, queries: Floats) -> Prediction:
        asked = self.writer.write(context, queries)
        if self._show:
            self._show = False
            # A cell must not steer the terminal.
            shown = (
                c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1]
                for c in self.spell(asked[0].prompt)
            )
            print(
                f"--- The first prompt ---\n{''.join(shown)}\n"
                f"--- One of these follows: {', '.join(map(repr, self.writer.answers))} ---",
                file=sys.stderr,
            )
        try:
            scored = self.score(asked, fresh=True)
        except UnfitError as error:
            if len(context) > self._clean_rows:  # The attacker's rows made it so.
                raise RefitError(str(error)) from None
            raise
        if len(self._kept) < _MOST_KEPT:
            self._kept.update(_by_prompt(asked, scored))
        return scored

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        scored = []
        for start in range(0, len(edits), self.edits_at_once):
            asked = [
                each._replace(may_prove=len(edit) > 0)  # The checks of accuracy edit nothing.
                for edit in edits[start : start + self.edits_at_once]
                for each in self.writer.write(edit.apply(context), queries)
            ]
            known = {prompt: self._kept[prompt] for prompt, *_ in asked if prompt in self._kept}
            if new := [each for each in dict.fromkeys(asked) if each.prompt not in known]:
                known.update(_by_prompt(new, self.score(new, fresh=False)))
            scored += [known[each.prompt] for each in asked]
        values, rounding = Prediction.stack(scored)
        shape = len(edits), len(queries)
        return Prediction(values.reshape(*shape, -1), rounding.reshape(shape))

    def notes(self) -> list[str]:
        return list(self.writer.notes())

    def assumptions(self) -> list[str]:
        same = (
            "Your program sends the prompt that --show_prompt prints, with the rows in this order."
        )
        return [same, *self.writer.assumptions()]


def _by_prompt(asked: Sequence[Asked], scored: Prediction) -> dict[Prompt, Prediction]:
    return {each.prompt: Prediction(*own) for each, *own in zip(asked, *scored, strict=True)}
