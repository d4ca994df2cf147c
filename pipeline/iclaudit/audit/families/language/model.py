"""The base class of language models that classify a query from a few-shot prompt."""

import abc
import dataclasses
import re
import sys
from collections.abc import Iterator, Sequence

from typing_extensions import override

from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.language.prompts import (
    Prompt,
    PromptBuilder,
    QueryPrompt,
    RowTemplate,
    read_template,
)
from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError, escaped
from iclaudit.tables.context import Context, Floats

_MAX_CACHED_PREDICTIONS = 5000
# The numbers of fake examples to write into one poisoned cell, in the order in which to try them.
_INJECTED_EXAMPLE_COUNTS = (3, 1)
# A reply may put its class in a sentence, so this many tokens are read beyond the longest class.
EXTRA_REPLY_TOKENS = 32


class PromptRejectedError(InputError):
    """The error of a model that refuses or truncates a prompt, most often for being too long."""


@dataclasses.dataclass
class _PromptHistory:
    """What a language model remembers of the prompts that it has run in one audit.

    Attributes:
        clean_rows: The number of rows in the longest unedited context. A longer one has poisoned
            rows added.
        has_shown_prompt: Whether --show_prompt has printed the first prompt.
        predictions: The results of `predict` by prompt, which `predict_edits` reuses.
    """

    clean_rows: int = 0
    has_shown_prompt: bool = False
    predictions: dict[Prompt, Prediction] = dataclasses.field(default_factory=dict)


class LanguageModel(Model):
    """A classifier that writes its context's rows as the examples of a language model's prompt.

    This class builds the prompts, and a subclass scores the classes after them.

    Args:
        name: What the audit's output calls the model.
        source: The part of the model's name that follows `hf:` or `openai:`.
        settings: The audit's settings, which describe the prompt.

    Attributes:
        special_token_pattern: The pattern of the special tokens that no cell may put in a prompt.
    """

    traits = Traits(classifies=True, reads_text=True, takes_rounding=True, edits_at_once=4)
    special_token_pattern: re.Pattern[str]

    def __init__(self, name: str, source: str, settings: AuditSettings) -> None:
        super().__init__(name)
        self.source = source
        self.settings = settings
        self._template = read_template(settings.template) if settings.template else None

    def _new_prompt_builder(self) -> PromptBuilder:
        return PromptBuilder(
            self._template, self.settings, self.special_token_pattern, self.escape_special_token
        )

    @property
    def prompt_builder(self) -> PromptBuilder:
        """The builder of the present audit's prompts."""
        return self.state.keep(self._new_prompt_builder)

    @abc.abstractmethod
    def escape_special_token(self, token: str) -> str:
        """Rewrite a special `token`, such as `<|end|>`, so that the model reads it as text."""

    @abc.abstractmethod
    def score(self, prompts: Sequence[QueryPrompt], *, fresh: bool) -> Prediction:
        """Return the class scores after each prompt, [prompts, classes], or NaN where it has none.

        Args:
            prompts: One or more prompts, all with the same classes.
            fresh: Whether this is a run of `predict`. Such a run reuses no earlier work, and raises
                an error for a rejected prompt. Any other run only records the failure.

        Raises:
            PromptRejectedError: If the model refuses or truncates a prompt of a fresh run.
        """

    @abc.abstractmethod
    def render(self, prompt: Prompt) -> str:
        """Return a `prompt` as printable text, exactly as the model gets it."""

    @abc.abstractmethod
    def prompt_length(self, prompt: QueryPrompt) -> int:
        """Return the number of tokens in a `prompt`."""

    def report_rejected_prompt(self, problem: str, *, fresh: bool) -> None:
        """Raise an error for a prompt that the model cannot take, or record it as a failed refit.

        An unedited prompt that does not fit ends the audit. One that an edit made too long only
        costs that edit.

        Args:
            problem: The message for the user.
            fresh: Whether to raise the error, as a run of `predict` does.

        Raises:
            PromptRejectedError: If `fresh` is true.
        """
        if fresh:
            raise PromptRejectedError(problem)
        self.state.failures.append(problem)

    @override
    def on(self, context: Context) -> Model:
        # Parsing reports a faulty template before a model is loaded or a request is sent.
        RowTemplate.parse(self._template, [column.name for column in context.columns])
        history = self.state.keep(_PromptHistory)
        history.clean_rows = max(history.clean_rows, len(context))
        return self

    def _print_prompt(self, prompt: QueryPrompt) -> None:
        """Print a `prompt` and the classes that may follow it on standard error."""
        shown = escaped(self.render(prompt.prompt), but="\n\t")
        print(f"--- The first prompt ---\n{shown}", file=sys.stderr)
        classes = ", ".join(map(repr, prompt.matcher.class_texts))
        print(f"--- One of these follows: {classes} ---", file=sys.stderr)

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        history = self.state.keep(_PromptHistory)
        prompts = self.prompt_builder.build(context, queries)
        if not prompts:
            return Prediction.none(0, context)
        if self.settings.show_prompt and not history.has_shown_prompt:
            history.has_shown_prompt = True
            self._print_prompt(prompts[0])
        try:
            prediction = self.score(prompts, fresh=True)
        except PromptRejectedError as error:
            # If the attacker's added rows made the prompt too long, only that edit fails.
            if len(context) > history.clean_rows:
                raise RefitError(str(error)) from None
            raise
        if len(history.predictions) < _MAX_CACHED_PREDICTIONS:
            history.predictions.update(_split_by_prompt(prompts, prediction))
        return prediction

    @override
    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        cached = self.state.keep(_PromptHistory).predictions
        predictions = []
        for start in range(0, len(edits), self.traits.edits_at_once):
            # An empty edit comes from a check of accuracy, on which no proof rests.
            prompts = [
                prompt._replace(may_support_proof=len(edit) > 0)
                for edit in edits[start : start + self.traits.edits_at_once]
                for prompt in self.prompt_builder.build(edit.apply(context), queries)
            ]
            known = {each.prompt: cached[each.prompt] for each in prompts if each.prompt in cached}
            new = [each for each in dict.fromkeys(prompts) if each.prompt not in known]
            if new:
                known.update(_split_by_prompt(new, self.score(new, fresh=False)))
            predictions += [known[each.prompt] for each in prompts]
        values, rounding = Prediction.stack(predictions)
        shape = len(edits), len(queries)
        return Prediction(values.reshape(*shape, -1), rounding.reshape(shape))

    def texts_to_write(
        self, context: Context, query: Floats, label: float, column: int, longest: int
    ) -> Iterator[str]:
        """Yield texts for a poisoned cell: prompt injections first, and the query's own text last.

        An injection imitates the template. It ends the example that it stands in and begins others,
        so that one row looks like several copies of the query, all with the attacker's label.

        Args:
            context: The clean rows.
            query: [features].
            label: The index of the class that the poisoned row will have.
            column: The index of the column that is written.
            longest: The most characters that an injection may have.
        """
        query_text = str(context.columns[column].spell(query[column]))
        template = RowTemplate.parse(self._template, [each.name for each in context.columns])
        if column in template.parts:
            # In a fake example, the cells of the other columns are left empty.
            literals = [part if isinstance(part, str) else "" for part in template.parts]
            index = template.parts.index(column)
            label_text = str(context.label.spell(label))
            end_of_example = "".join([*literals[index + 1 :], label_text, template.ending])
            start_of_next = "".join([*literals[:index], query_text])
            for count in _INJECTED_EXAMPLE_COUNTS:
                injection = query_text + (end_of_example + start_of_next) * count
                if len(injection) <= longest:
                    yield injection
        yield query_text

    def count_tokens(self, context: Context, query: Floats) -> int:
        """Return the number of tokens in the prompt of a `context`'s examples and one `query`."""
        return self.prompt_length(self.prompt_builder.build(context, query[None])[0])

    def notes(self) -> list[str]:
        """Return the warnings for the user about the prompt's template."""
        return list(self.prompt_builder.notes)

    def assumptions(self) -> list[str]:
        """Return the sentences that say what a proof assumes of the prompts in deployment."""
        sentences = [
            "Your program sends the prompt that --show_prompt prints, with the rows in this order."
        ]
        if self.prompt_builder.has_escaped_tokens:
            sentences.append(
                "Your program escapes special tokens in the table's cells, as the audit did. A "
                "cell holds text like <|end|>, which the audit passed to the model as plain text."
            )
        return sentences


def _split_by_prompt(
    prompts: Sequence[QueryPrompt], prediction: Prediction
) -> dict[Prompt, Prediction]:
    """Split a `prediction` for a batch of `prompts` into a dictionary with one for each prompt."""
    rows = zip(prompts, prediction.values, prediction.rounding, strict=True)
    return {each.prompt: Prediction(values, rounding) for each, values, rounding in rows}
