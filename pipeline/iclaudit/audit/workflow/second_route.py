"""Cross-checks the audit of an example store or a vote against the class that would be deployed.

The proofs' arithmetic is tested against brute force. What goes wrong in practice is that they are
about a slightly different model. So before anything is called proved, the model is built again
through its public constructor and fitted on a DataFrame, unedited and after a few edits. A user's
model behind retrieval is also fitted by hand on the retrieved rows.

Only what is costly is shared with the audit: the embedding's vectors, which are checked separately
for repeatability, and a language model's replies, which are looked up by the whole prompt.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from typing_extensions import override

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
from iclaudit.audit.workflow.held_out import predict_with_cache
from iclaudit.audit.workflow.runner import AuditedSample
from iclaudit.support import wording
from iclaudit.support.errors import InputError
from iclaudit.tables.context import Context, Flags, Floats, decode

_QUERIES_AFTER_AN_EDIT = 16
_RELATIVE_ROUNDING = 1e-6


class _CachedLanguageModel(Model):
    """A stand-in for the audited language `model` that reuses its replies to known prompts."""

    traits = Traits(classifies=True, reads_text=True)

    def __init__(self, model: Model) -> None:
        super().__init__(model.name)
        self._model = model

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        return Prediction.of(predict_with_cache(self._model, context, queries))


def _store_in(model: Model) -> RetrievalModel | None:
    """Return the retrieval model that a `model` is, or that its vote is made of, or else None."""
    inner = model.member if isinstance(model, VoteModel) else model
    return inner if isinstance(inner, RetrievalModel) else None


def _rebuilt(estimator: Any, model: Model, context: Context) -> Any:
    """Construct a `Retrieve` or a `Vote` anew, and lend it the audit's embeddings and replies.

    Args:
        estimator: The unfitted estimator, or in a recursive call the model inside it.
        model: The audited model that corresponds to it.
        context: The clean rows.
    """
    if not isinstance(model, VoteModel | RetrievalModel):
        return _CachedLanguageModel(model) if model.traits.reads_text else estimator
    arguments = estimator.get_params(deep=False)
    inner = "estimator" if isinstance(estimator, Vote) else "model"
    arguments[inner] = _rebuilt(arguments[inner], model.member, context)
    if isinstance(model, RetrievalModel):
        embedding = model.embedding(context)
        if embedding and not any(column.type == "vector" for column in context.features):
            arguments["embed"] = embedding.as_fixed_embedding()
    if model.traits.reads_text or arguments.get("embed"):
        # The options of the language model or the embedding do not apply to their stand-ins.
        kept = ("retriever",) if model.traits.reads_text else ("retriever", "penalty", "rounding")
        options = arguments["options"] or {}
        arguments["options"] = {name: options[name] for name in kept if name in options}
    return type(estimator)(**arguments)


def _disagrees(expected: Prediction, deployed: Any, context: Context) -> Flags:
    """Return where the deployed model's predictions differ from the audit's by more than rounding.

    Args:
        expected: The audit's outputs, [..., outputs], with NaN where there is no prediction.
        deployed: The deployed model's numbers or classes, [...], with None where there is none.
        context: The rows that both were fitted on.
    """
    values, rounding = expected
    is_missing = pd.isna(np.asarray(deployed, object))
    if not context.classes:
        numbers = np.where(is_missing, np.nan, deployed).astype(np.float64)
        size = np.abs(values[..., 0]) + np.abs(np.median(context.y)) + np.ptp(context.y)
        is_off = np.abs(numbers - values[..., 0]) > 2 * rounding + _RELATIVE_ROUNDING * size
    else:
        codes = np.vectorize(lambda each: context.label.codes.get(each, -1), [int])(deployed)
        # The deployed class agrees if it scores highest in the audit, or does so but for rounding.
        scores = np.take_along_axis(values, codes[..., None], axis=-1)[..., 0]
        is_tie = (rounding > 0) & (scores + 2 * rounding >= values.max(axis=-1))
        is_off = ~is_missing & ((codes < 0) | ~((codes == values.argmax(axis=-1)) | is_tie))
    return np.asarray(is_off | (is_missing != np.isnan(values[..., 0])))


def _votes_differ(vote: Vote, x: Any, model: VoteModel, context: Context, queries: Floats) -> Flags:
    """Return for each query whether any part of a deployed vote differs from the audited one.

    The parts are compared one by one, since a single wrong vote seldom changes the majority.

    Args:
        vote: The deployed vote, fitted on the context.
        x: The queries, in the format that it takes.
        model: The audited vote.
        context: The rows, which may have been edited.
        queries: The same queries as the audit encodes them, [queries, features].
    """
    votes = vote.poll(x).votes
    deployed = votes.astype(object)
    if context.classes:
        deployed[~np.isnan(votes)] = vote.classes_[votes[~np.isnan(votes)].astype(int)]
    values, rounding = model.cached_poll(context, queries).predictions
    rounding = rounding + hooks.batch_rounding(model.part_model, context, queries)
    return np.asarray(_disagrees(Prediction(values, rounding), deployed, context).any(axis=0))


def _deployed_mismatches(
    sample: AuditedSample, deployment: Deployment, edit: Edit | None, indices: Any
) -> Iterator[tuple[int, str]]:
    """Fit the deployed class, and yield each query on which it differs from the audited model.

    Args:
        sample: The audited model, its context and some of its queries.
        deployment: How to build and fit the deployed class.
        edit: An edit to apply to the context first, or None.
        indices: The indices in the sample of the queries to compare.

    Yields:
        A query's index in the sample, and a clause that says what differs.
    """
    model, clean, queries = sample.model, sample.context, sample.queries[indices]
    context = edit.apply(clean) if edit else clean
    expected = Prediction(sample.clean.values[indices], sample.clean.rounding[indices])
    if edit:
        # This is the shortcut by which the searches and the proofs try their edits.
        expected = Prediction(*(each[0] for each in model.predict_edits(clean, [edit], queries)))
    predicted = np.flatnonzero(np.isfinite(expected.values).all(axis=1))
    if not len(predicted):
        return
    indices, queries = indices[predicted], queries[predicted]
    expected = Prediction(expected.values[predicted], expected.rounding[predicted])
    fitted = deployment.fit(_rebuilt(deployment.estimator, model, clean), context.to_frame())
    x = deployment.features_of(decode(context.features, queries))
    if isinstance(model, VoteModel):
        differs = _votes_differ(fitted, x, model, context, queries)
        yield from ((index, "one of its parts votes differently") for index in indices[differs])
        return
    assert isinstance(fitted, Retrieve) and isinstance(model, RetrievalModel)
    # An edit numbers the rows as the clean context does, and its own from -1 down.
    edit = edit or Edit.empty(clean)
    numbers = np.delete(np.arange(len(clean)), edit.rows[edit.dropped])
    numbers = np.append(numbers, np.sort(edit.rows[edit.added])[::-1])
    for index, query, rows in zip(indices, queries, fitted.retrieved(x), strict=True):
        if sorted(model.retrieved(clean, edit, query)) != sorted(numbers[rows]):
            yield index, "it retrieves other rows"
    if not model.traits.gives_probabilities:  # `Retrieve` gives only the class.
        differs = _disagrees(expected, fitted.predict(x), context)
        yield from ((index, "it gives another prediction") for index in indices[differs])


def _direct_input(store: RetrievalModel, rows: Context, query: Floats) -> tuple[Any, Any]:
    """Convert retrieved rows and a query to the input of the user's model, using pandas alone.

    Args:
        store: The audited retrieval model, whose member is the user's model.
        rows: The retrieved rows.
        query: [features].

    Returns:
        The features of the rows, and those of the query.
    """
    member, count = store.member, len(rows)
    assert isinstance(member, EstimatorModel | FunctionModel)
    both = Context(rows.columns, np.vstack([rows.x, query]), np.zeros(count + 1))
    table = decode(both.features, both.x)
    unused = {"rows": (), "rows without vectors": ("vector",), "embeddings": ("vector", "text")}
    table = table[[c.name for c in both.features if c.type not in unused[store.member_input]]]
    if store.member_input == "embeddings" and (embedding := store.embedding(rows)):
        cells = embedded_cells(both.columns, both.x)
        parts = [embedding.rows.of(cells[:count]), embedding.queries.of(cells[count:])]
        if not isinstance(parts[0], np.ndarray):
            used = np.unique(np.concatenate([part.indices for part in parts]))
            used = used if parts[0].shape[1] > MAX_WIDTH else np.arange(parts[0].shape[1])
            parts = [part[:, used].toarray() for part in parts]
        table = table.join(pd.DataFrame(np.vstack(parts)).add_prefix("embedding_"))
    form = type(member.input_format)
    if form in (input_formats.CategoricalFormat, input_formats.OneHotFormat):
        categorical = [column for column in both.features if column.type == "category"]
        for column in categorical:
            declared = column.values[: column.declared]
            table[column.name] = table[column.name].astype("category").cat.set_categories(declared)
    if form in (input_formats.ArrayFormat, input_formats.OneHotFormat):
        array = pd.get_dummies(table).to_numpy(float)
        return array[:count].copy(), array[count:].copy()
    x = table.iloc[:, 0] if form is input_formats.SeriesFormat else table
    return x.iloc[:count], x.iloc[count:].reset_index(drop=True)


def _direct_outputs(store: RetrievalModel, rows: Context, query: Floats) -> Any:
    """Fit the user's model directly on the retrieved `rows`, and return its outputs for a `query`.

    None of the audit's wrappers is used, so a fault in one of them shows as a mismatch.
    """
    member, labels = store.member, np.array(rows.label.decode(rows.y))
    x, asked = _direct_input(store, rows, query)
    with failures_as_refit_errors(member.name):
        if isinstance(member, FunctionModel):
            predicted = member.call(x, labels if rows.classes else rows.y.copy(), asked)
        else:
            assert isinstance(member, EstimatorModel)
            fitted = member.copies.fit(x, labels)
            if member.traits.gives_probabilities:
                return OutputReader(member.name).probabilities(fitted, asked, rows.classes)[0]
            predicted = fitted.predict(asked)
        return OutputReader(member.name).outputs(predicted, rows.classes, 1)[0]


def _direct_fit_mismatches(sample: AuditedSample) -> Iterator[tuple[int, str]]:
    """Fit the user's model directly on each query's retrieved rows, and yield any mismatch.

    Yields:
        A query's index in the `sample`, and a clause that says how the model differs from the
        audit. Nothing is yielded unless the user's own model stands behind retrieval.
    """
    store, context = _store_in(sample.model), sample.context
    if store is None:
        return
    member = store.member
    is_estimator = isinstance(member, EstimatorModel) and member.takes_labels(context)
    if not (type(member) is FunctionModel or is_estimator):
        return
    expected = sample.clean if store is sample.model else store.attempt(context, sample.queries)
    for index, query in enumerate(sample.queries):
        if np.isnan(expected.values[index]).any():
            continue
        rows = context.take(store.retrieved(context, Edit.empty(context), query))
        try:
            values = _direct_outputs(store, rows, query)
        except RefitError as error:
            # A model may refuse rows that all have one label, which is not a mismatch.
            if np.ptp(rows.y) or error.__cause__ is None:
                yield index, f"the model fails on the retrieved rows ({error})"
            continue
        audited = Prediction(expected.values[[index]], expected.rounding[[index]])
        if member.traits.gives_probabilities:
            tolerance = 2 * audited.rounding[0] + _RELATIVE_ROUNDING
            differs = np.abs(values - audited.values).max() > tolerance
        else:
            predicted = context.classes[values.argmax()] if context.classes else values[0]
            differs = _disagrees(audited, np.array([predicted], object), context)[0]
        if differs:
            yield index, "the model predicts differently when fitted directly on the retrieved rows"


def _edits_to_check(sample: AuditedSample) -> Iterator[tuple[Edit, Any]]:
    """Yield the edits after which to compare the deployed class, each with its queries' indices.

    They are some edits that the audit found, and one that touches the context's first row.
    """
    if sample.model.traits.reads_text:  # Each edit would cost a language model new prompts.
        return
    first = np.arange(min(len(sample.queries), _QUERIES_AFTER_AN_EDIT))
    for index, edit in sample.edits.items():
        yield edit, np.union1d(first, [index])
    # Few queries retrieve the first row, but dropping it shifts the index of every other one.
    context, threat, row = sample.context, sample.threat, np.arange(1)
    probe = Edit.dropping(context, row)
    if threat.changes_labels:
        probe = Edit.relabelling(context, row, context.y[[np.argmax(context.y != context.y[0])]])
    elif threat.adds:
        probe = Edit.adding_rows(context.take(row))
    probe = threat.legal(probe)
    if len(probe):
        yield probe, first


def first_mismatch(sample: AuditedSample) -> str | None:
    """Compare the deployed class with the audited model on a `sample` of the audit's queries.

    Returns:
        A sentence on the first difference between the two, or None if there is none.
    """
    deployment = Deployment.of(sample.model, sample.context)
    name = f"iclaudit.{type(deployment.estimator).__name__}"
    cases = [(None, np.arange(len(sample.queries))), *_edits_to_check(sample)]
    try:
        for edit, indices in cases:
            for index, how in _deployed_mismatches(sample, deployment, edit, indices):
                when = "without any edit"
                if edit:
                    when = f"after an edit of {wording.plural(len(edit), 'row')}"
                return (
                    f"{name} was built anew as a check. On query row {sample.rows[index]}, {when}, "
                    f"{how}."
                )
    except InputError as error:
        return f"{name} was built anew as a check, and failed: {error}"
    for index, how in _direct_fit_mismatches(sample):
        return f"On query row {sample.rows[index]}, {how}."
    return None
