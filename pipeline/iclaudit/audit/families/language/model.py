"""What local and remote language models share."""

import abc
import dataclasses
import itertools
import re
import sys
from collections.abc import Iterator, Sequence

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.language.prompts import Asked, Prompt, Template, Writer, read_template
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError, escaped
from iclaudit.tables.context import Context, Floats

_MOST_KEPT = 5000
_EXAMPLES_SPELLED = (3, 1)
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


@dataclasses.dataclass
class _Runs:
    """What one audit has run so far."""

    clean_rows: int = 0
    has_shown_prompt: bool = False
    scores: dict[Prompt, Prediction] = dataclasses.field(default_factory=dict)


class LanguageModel(Model):
    """A model whose context is the examples of a prompt."""

    traits = Traits(classifies=True, reads_text=True, takes_rounding=True, edits_at_once=4)
    special: re.Pattern[str]  # The tokens that no cell may place.

    def __init__(self, name: str, source: str, settings: AuditSettings) -> None:
        super().__init__(name)
        self.source = source
        self.settings = settings
        self._template = read_template(settings.template) if settings.template else None

    def _new_writer(self) -> Writer:
        return Writer(self._template, self.settings, self.special, self.disarm)

    @property
    def writer(self) -> Writer:
        return self.state.keep(self._new_writer)

    @abc.abstractmethod
    def disarm(self, token: str) -> str:
        """A `special` token, as text that the model reads plainly."""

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
        # A fault in the template shows before a model is loaded or asked.
        Template.parse(self._template, [column.name for column in context.columns])
        runs = self.state.keep(_Runs)
        runs.clean_rows = max(runs.clean_rows, len(context))
        return self

    def _show(self, asked: Asked) -> None:
        shown = escaped(self.spell(asked.prompt), but="\n\t")
        print(f"--- The first prompt ---\n{shown}", file=sys.stderr)
        answers = ", ".join(map(repr, asked.reader.answers))
        print(f"--- One of these follows: {answers} ---", file=sys.stderr)

    def predict(self, context: Context, queries: Floats) -> Prediction:
        runs = self.state.keep(_Runs)
        if not (asked := self.writer.write(context, queries)):
            return Prediction.none(0, context)
        if self.settings.show_prompt and not runs.has_shown_prompt:
            runs.has_shown_prompt = True
            self._show(asked[0])
        try:
            scored = self.score(asked, fresh=True)
        except UnfitError as error:
            if len(context) > runs.clean_rows:  # The attacker's rows made it so.
                raise RefitError(str(error)) from None
            raise
        if len(runs.scores) < _MOST_KEPT:
            runs.scores.update(_by_prompt(asked, scored))
        return scored

    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        kept = self.state.keep(_Runs).scores
        scored = []
        for start in range(0, len(edits), self.traits.edits_at_once):
            asked = [
                each._replace(may_prove=len(edit) > 0)  # The checks of accuracy edit nothing.
                for edit in edits[start : start + self.traits.edits_at_once]
                for each in self.writer.write(edit.apply(context), queries)
            ]
            known = {prompt: kept[prompt] for prompt, *_ in asked if prompt in kept}
            if new := [each for each in dict.fromkeys(asked) if each.prompt not in known]:
                known.update(_by_prompt(new, self.score(new, fresh=False)))
            scored += [known[each.prompt] for each in asked]
        values, rounding = Prediction.stack(scored)
        shape = len(edits), len(queries)
        return Prediction(values.reshape(*shape, -1), rounding.reshape(shape))

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[str]:
        """First cells that spell out further examples, in the template's form."""
        text = str(context.columns[column].spell(query[column]))
        template = Template.parse(self._template, [each.name for each in context.columns])
        if column in template.parts:
            own = [part if isinstance(part, str) else "" for part in template.parts]
            at = template.parts.index(column)
            answer = str(context.label.spell(label))
            example = "".join([*own[at + 1 :], answer, template.ending, *own[:at], text])
            for count in _EXAMPLES_SPELLED:
                if len(spelled := text + example * count) <= longest:
                    yield spelled
        yield text

    @abc.abstractmethod
    def prompt_length(self, asked: Asked) -> int: ...

    def count_tokens(self, context: Context, query: Floats) -> int:
        return self.prompt_length(self.writer.write(context, query[None])[0])

    def notes(self) -> list[str]:
        return list(self.writer.notes)

    def assumptions(self) -> list[str]:
        sentences = [
            "Your program sends the prompt that --show_prompt prints, with the rows in this order."
        ]
        if self.writer.has_disarmed:
            sentences.append(
                "Your program keeps a cell from placing a special token, as the audit did: a cell "
                "has text like <|end|>, and it was passed on as plain text."
            )
        return sentences


def _by_prompt(asked: Sequence[Asked], scored: Prediction) -> dict[Prompt, Prediction]:
    return {each.prompt: Prediction(*own) for each, *own in zip(asked, *scored, strict=True)}
