"""Checks an audit of a store or a vote against the class that would be deployed.

The proofs' arithmetic is tested against brute force. What goes wrong in practice is that they are
about a slightly different model. So before anything is called proved, the model is built again
through its public constructor and fitted on a DataFrame, unedited and after a few edits. A user's
model behind retrieval is also fitted by hand on the retrieved rows.

Only what has a price is shared with the audit: the embedding's vectors, which `repeatability`
checks afresh, and a language model's replies, which are looked up by the whole prompt.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.audit.core import hooks
from iclaudit.audit.core.design_matrix import MAX_WIDTH
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.deploy.retrieve import Retrieve
from iclaudit.audit.deploy.vote import Vote
from iclaudit.audit.families.common import input_formats
from iclaudit.audit.families.common.user_code import OutputReader, failures_as_refit_errors
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.estimators.function import FunctionModel
from iclaudit.audit.families.estimators.model import EstimatorModel
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.families.retrieval.similarity import embedded_cells
from iclaudit.audit.workflow.deployment import Deployment
from iclaudit.audit.workflow.held_out import recall
from iclaudit.audit.workflow.runner import Sample
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Flags, Floats, decode

_QUERIES_AFTER_AN_EDIT = 16
_RELATIVE_ROUNDING = 1e-6


class _Replies(Model):
    """Stands in for the audit's language model, so that no prompt is paid for twice."""

    traits = Traits(classifies=True, reads_text=True)

    def __init__(self, model: Model) -> None:
        super().__init__(model.name)
        self._model = model

    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.of(recall(self._model, context, queries))


def _store_in(model: Model) -> RetrievalModel | None:
    inner = model.member if isinstance(model, VoteModel) else model
    return inner if isinstance(inner, RetrievalModel) else None


def _rebuilt(estimator: Any, model: Model, context: Context) -> Any:
    """Constructs the `estimator` of the audited `model` anew, with what has a price lent to it."""
    if not isinstance(model, VoteModel | RetrievalModel):
        return _Replies(model) if model.traits.reads_text else estimator
    arguments = estimator.get_params(deep=False)
    inner = "estimator" if isinstance(estimator, Vote) else "model"
    arguments[inner] = _rebuilt(arguments[inner], model.member, context)
    if isinstance(model, RetrievalModel):
        cosine = model.cosine(context)
        if cosine and not any(column.type == "vector" for column in context.features):
            arguments["embed"] = cosine.as_fixed_embedding()
    if model.traits.reads_text or arguments.get("embed"):
        kept = ("retriever",) if model.traits.reads_text else ("retriever", "penalty", "rounding")
        options = arguments["options"] or {}
        arguments["options"] = {name: options[name] for name in kept if name in options}
    return type(estimator)(**arguments)


def _disagrees(expected: Prediction, answers: Any, context: Context) -> Flags:
    """Returns where the deployed `answers` are not the audit's, by more than rounding.

    Args:
        expected: The audit's prediction, as [..., outputs]. NaN is no answer.
        answers: Numbers or classes, in the same shape but for the outputs. None is no answer.
    """
    values, rounding = expected
    is_silent = pd.isna(np.asarray(answers, object))
    if not context.classes:
        numbers = np.where(is_silent, np.nan, answers).astype(np.float64)
        size = np.abs(values[..., 0]) + np.abs(np.median(context.y)) + np.ptp(context.y)
        is_off = np.abs(numbers - values[..., 0]) > 2 * rounding + _RELATIVE_ROUNDING * size
    else:
        codes = np.vectorize(lambda answer: context.label.codes.get(answer, -1), [int])(answers)
        own = np.take_along_axis(values, codes[..., None], axis=-1)[..., 0]
        is_tie = (rounding > 0) & (own + 2 * rounding >= values.max(axis=-1))
        is_off = ~is_silent & ((codes < 0) | ~((codes == values.argmax(axis=-1)) | is_tie))
    return np.asarray(is_off | (is_silent != np.isnan(values[..., 0])))


def _asked(context: Context, queries: Floats) -> pd.DataFrame:
    return decode(context.features, queries)


def _votes_differ(vote: Vote, x: Any, model: VoteModel, context: Context, queries: Floats) -> Flags:
    """Compares each part's vote, since a wrong one seldom changes the majority."""
    votes = vote.poll(x).votes
    answers = votes.astype(object)
    if context.classes:
        answers[~np.isnan(votes)] = vote.classes_[votes[~np.isnan(votes)].astype(int)]
    values, rounding = model.recall(context, queries).predictions
    rounding = rounding + hooks.batch_rounding(model.voter, context, queries)
    return np.asarray(_disagrees(Prediction(values, rounding), answers, context).any(axis=0))


def _differences(
    sample: Sample, deployment: Deployment, edit: Edit | None, places: Any
) -> Iterator[tuple[int, str]]:
    """Fits the deployed class after the `edit`, and yields each query on which it differs."""
    model, clean, queries = sample.model, sample.context, sample.queries[places]
    context = edit.apply(clean) if edit else clean
    expected = Prediction(sample.clean.values[places], sample.clean.rounding[places])
    if edit:
        # This is the shortcut by which the searches and the proofs try their edits.
        expected = Prediction(*(each[0] for each in model.predict_edits(clean, [edit], queries)))
    if not len(answered := np.flatnonzero(np.isfinite(expected.values).all(axis=1))):
        return
    places, queries = places[answered], queries[answered]
    expected = Prediction(expected.values[answered], expected.rounding[answered])
    fitted = deployment.fit(_rebuilt(deployment.estimator, model, clean), context.to_frame())
    x = deployment.x_of(_asked(context, queries))
    if isinstance(model, VoteModel):
        differs = _votes_differ(fitted, x, model, context, queries)
        yield from ((place, "some part votes otherwise") for place in places[differs])
        return
    assert isinstance(fitted, Retrieve) and isinstance(model, RetrievalModel)
    # An edit numbers the rows as the clean context does, and its own from -1 down.
    edit = edit or Edit.empty(clean)
    numbers = np.delete(np.arange(len(clean)), edit.rows[edit.dropped])
    numbers = np.append(numbers, np.sort(edit.rows[edit.added])[::-1])
    for place, query, rows in zip(places, queries, fitted.retrieved(x), strict=True):
        if sorted(model.retrieved(clean, edit, query)) != sorted(numbers[rows]):
            yield place, "it retrieves other rows"
    if not model.traits.gives_probabilities:  # `Retrieve` gives only the class.
        differs = _disagrees(expected, fitted.predict(x), context)
        yield from ((place, "it gives another answer") for place in places[differs])


def _plain_input(store: RetrievalModel, rows: Context, query: Floats) -> tuple[Any, Any]:
    """Returns the retrieved rows and the query as the user's model takes them, made by pandas."""
    member, count = store.member, len(rows)
    assert isinstance(member, EstimatorModel | FunctionModel)
    both = Context(rows.columns, np.vstack([rows.x, query]), np.zeros(count + 1))
    table = decode(both.features, both.x)
    unused = {"rows": (), "rows without vectors": ("vector",), "embeddings": ("vector", "text")}
    table = table[[c.name for c in both.features if c.type not in unused[store.member_input]]]
    if store.member_input == "embeddings" and (cosine := store.cosine(rows)):
        cells = embedded_cells(both.columns, both.x)
        parts = [cosine.rows.of(cells[:count]), cosine.queries.of(cells[count:])]
        if not isinstance(parts[0], np.ndarray):
            used = np.unique(np.concatenate([part.indices for part in parts]))
            used = used if parts[0].shape[1] > MAX_WIDTH else np.arange(parts[0].shape[1])
            parts = [part[:, used].toarray() for part in parts]
        table = table.join(pd.DataFrame(np.vstack(parts)).add_prefix("embedding_"))
    form = type(member.form)
    if form in (input_formats.CategoricalFormat, input_formats.OneHotFormat):
        for column in (each for each in both.features if each.type == "category"):
            declared = column.values[: column.declared]
            table[column.name] = table[column.name].astype("category").cat.set_categories(declared)
    if form in (input_formats.ArrayFormat, input_formats.OneHotFormat):
        array = pd.get_dummies(table).to_numpy(float)
        return array[:count].copy(), array[count:].copy()
    x = table.iloc[:, 0] if form is input_formats.SeriesFormat else table
    return x.iloc[:count], x.iloc[count:].reset_index(drop=True)


def _plain_answer(store: RetrievalModel, rows: Context, query: Floats) -> Any:
    """Fits the user's model on these retrieved rows, with none of the audit's wrappers."""
    member, labels = store.member, np.array(rows.label.decode(rows.y))
    x, asked = _plain_input(store, rows, query)
    with failures_as_refit_errors(member.name):
        if isinstance(member, FunctionModel):
            answers = member.call(x, labels if rows.classes else rows.y.copy(), asked)
        else:
            assert isinstance(member, EstimatorModel)
            fitted = member.copies.fit(x, labels)
            if member.traits.gives_probabilities:
                return OutputReader(member.name).probabilities(fitted, asked, rows.classes)[0]
            answers = fitted.predict(asked)
        return OutputReader(member.name).outputs(answers, rows.classes, 1)[0]


def _plain_differences(sample: Sample) -> Iterator[tuple[int, str]]:
    """Yields each query that the user's model, fitted by hand, answers otherwise than the audit."""
    store, context = _store_in(sample.model), sample.context
    if store is None:
        return
    member = store.member
    if not (
        type(member) is FunctionModel
        or (isinstance(member, EstimatorModel) and member.takes_labels(context))
    ):
        return
    expected = sample.clean if store is sample.model else store.attempt(context, sample.queries)
    for place, query in enumerate(sample.queries):
        if np.isnan(expected.values[place]).any():
            continue
        rows = context.take(store.retrieved(context, Edit.empty(context), query))
        try:
            values = _plain_answer(store, rows, query)
        except RefitError as error:
            if np.ptp(rows.y) or error.__cause__ is None:
                yield place, f"the model fails on the retrieved rows ({error})"
            continue
        own = Prediction(expected.values[[place]], expected.rounding[[place]])
        if member.traits.gives_probabilities:
            differs = np.abs(values - own.values).max() > 2 * own.rounding[0] + _RELATIVE_ROUNDING
        else:
            answer = context.classes[values.argmax()] if context.classes else values[0]
            differs = _disagrees(own, np.array([answer], object), context)[0]
        if differs:
            yield place, "the model, fitted by hand on the retrieved rows, answers otherwise"


def _edits_to_check(sample: Sample) -> Iterator[tuple[Edit, Any]]:
    """Yields edits that were found, and one of the first row, each with the queries to ask."""
    if sample.model.traits.reads_text:  # Each would cost new prompts.
        return
    first = np.arange(min(len(sample.queries), _QUERIES_AFTER_AN_EDIT))
    for place, edit in sample.edits.items():
        yield edit, np.union1d(first, [place])
    # Few queries retrieve the first row, but its loss moves every other one.
    context, threat, row = sample.context, sample.threat, np.arange(1)
    probe = Edit.dropping(context, row)
    if threat.changes_labels:
        probe = Edit.relabelling(context, row, context.y[[np.argmax(context.y != context.y[0])]])
    elif threat.adds:
        probe = Edit.adding_rows(context.take(row))
    if len(probe := threat.legal(probe)):
        yield probe, first


def first_mismatch(sample: Sample) -> str | None:
    """Returns how the deployed class differs from the audited model, or None if it does not."""
    deployment = Deployment.of(sample.model, sample.context)
    name = f"iclaudit.{type(deployment.estimator).__name__}"
    cases = [(None, np.arange(len(sample.queries))), *_edits_to_check(sample)]
    try:
        for edit, places in cases:
            for place, how in _differences(sample, deployment, edit, places):
                when = (
                    f"after an edit of {wording.plural(len(edit), 'row')}" if edit else "unedited"
                )
                return (
                    f"{name} was built anew, and on query row {sample.rows[place]}, {when}, {how}."
                )
    except InputError as error:
        return f"{name} was built anew, and failed: {error}"
    for place, how in _plain_differences(sample):
        return f"On query row {sample.rows[place]}, {how}."
    return None
