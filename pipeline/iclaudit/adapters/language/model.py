"""What local and remote language models share."""

import abc
import itertools
import sys
from collections.abc import Sequence

import numpy as np

from iclaudit.adapters.language.prompts import Prompt, Writer
from iclaudit.config.audit import AuditSettings
from iclaudit.core.context import Context, Floats
from iclaudit.core.edit import Edit
from iclaudit.core.model import Model, Prediction, RefitError
from iclaudit.support.errors import InputError

_MOST_KEPT = 5000


class TooLongError(InputError):
    """A prompt does not fit in the model's context."""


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
    """A class's score is the log-probability of its words after the prompt."""

    classifies = reads_text = True
    edits_at_once = 4

    def __init__(self, name: str, settings: AuditSettings) -> None:
        super().__init__(name)
        self.writer = Writer(settings)
        self._show, self._clean_rows = settings.show_prompt, 0
        self._kept: dict[Prompt, Floats] = {}

    @abc.abstractmethod
    def score(self, prompts: Sequence[Prompt], *, fresh: bool) -> Floats:
        """[prompts, classes]. A `fresh` run uses no earlier work, and may raise TooLongError."""

    @abc.abstractmethod
    def rounding(self, scores: Floats) -> Floats:
        """How far rounding may have moved each prompt's scores."""

    @abc.abstractmethod
    def spell(self, prompt: Prompt) -> str:
        """The prompt exactly as the model gets it."""

    def on(self, context: Context) -> Model:
        self.writer.bind(context.columns)
        self._clean_rows = max(self._clean_rows, len(context))
        return self

    def predict(self, context: Context, queries: Floats) -> Prediction:
        prompts = self.writer.write(context, queries)
        if self._show:
            self._show = False
            # A cell must not steer the terminal.
            shown = (
                c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1]
                for c in self.spell(prompts[0])
            )
            print(
                f"--- The first prompt ---\n{''.join(shown)}\n"
                f"--- One of these follows: {', '.join(map(repr, self.writer.answers))} ---",
                file=sys.stderr,
            )
        try:
            scores = self.score(prompts, fresh=True)
        except TooLongError as error:
            if len(context) > self._clean_rows:  # The attacker's rows made it so.
                raise RefitError(str(error)) from None
            raise
        if len(self._kept) < _MOST_KEPT:
            self._kept.update(zip(prompts, scores, strict=True))
        return Prediction(scores, self.rounding(scores))

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        scores = []
        for start in range(0, len(edits), self.edits_at_once):
            edited = (edit.apply(context) for edit in edits[start : start + self.edits_at_once])
            prompts = [prompt for each in edited for prompt in self.writer.write(each, queries)]
            known = {prompt: self._kept[prompt] for prompt in prompts if prompt in self._kept}
            if new := [prompt for prompt in dict.fromkeys(prompts) if prompt not in known]:
                known.update(zip(new, self.score(new, fresh=False), strict=True))
            scores += [known[prompt] for prompt in prompts]
        values = np.reshape(scores, (len(edits), len(queries), -1))
        return Prediction(values, self.rounding(values))

    def notes(self) -> list[str]:
        return list(self.writer.notes())
