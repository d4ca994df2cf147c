"""The conversion of an audited model into the fitted estimator that its owner would deploy."""

from typing import Any

from iclaudit.audit.core.model import Model
from iclaudit.audit.deploy.retrieve import Retrieve
from iclaudit.audit.deploy.vote import Vote
from iclaudit.audit.families.common.fitted import ConvertingEstimator, ModelWithContext
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.estimators.model import EstimatorModel
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.tables.context import Context


def fitted_estimator(model: Model, context: Context) -> Any:
    """Return an audited `model` fitted on a `context`, as an object whose `predict` takes a frame.

    That is a `Vote`, a `Retrieve` or the user's own estimator, or else the model with its context.
    """
    if isinstance(model, VoteModel):
        return _fitted_vote(model, context)
    if isinstance(model, RetrievalModel):
        return Retrieve.of(model, context)
    if isinstance(model, EstimatorModel) and model.takes_labels(context):
        return model.fitted(context)
    return ModelWithContext(model, context)


def _fitted_vote(model: VoteModel, context: Context) -> Any:
    """Return the `Vote` that an audited ensemble stands for, fitted on the `context`."""
    plain = model.part_model.estimator
    if plain is not None:
        table = plain.deployed_format(context.features, context.x)
        vote = model.fit_vote(Vote, context, table)
        return ConvertingEstimator.around(vote, plain.deployed_format, context.features)
    # The vote is fitted with the audit's own member, whose weights and vectors are loaded already.
    vote = model.fit_vote(Vote, context, model.part_model.table(context, context.x))
    return vote.set_params(**Vote.unfitted(model).get_params(deep=False))
