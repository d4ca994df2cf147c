"""`Vote`, the partition ensemble that users deploy, around a model of any family."""

from typing import Any

from typing_extensions import override

from iclaudit.audit.core.model import Model, with_declared_traits
from iclaudit.audit.core.state import AuditState
from iclaudit.audit.deploy import old_pickles
from iclaudit.audit.deploy.retrieve import Retrieve
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.families.ensemble.estimator import BaseVote, is_estimator
from iclaudit.audit.families.ensemble.member import ContextTrainer, Member
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.settings import AuditSettings


class Vote(BaseVote):
    """An ensemble that limits data poisoning: each copy of a model sees only its part of the rows.

    A row's part is a hash of its features, so that one bad row spoils one vote. The prediction is
    the median of the parts' numbers, or the class with most votes. A tie goes to the class that
    comes first in `classes_`. This is deep partition aggregation (Levine and Feizi).

    Once it is fitted, several threads may call it, and it keeps nothing of their queries.

    Args:
        estimator: A regressor or classifier, in which a `random_state` of None is taken as 0; or
            any other model that `audit_table` takes. Such a model predicts classes if `y` is text,
            true and false, or categorical.
        parts: The number of parts, and so of copies.
        options: Options of `audit_table` for such a model, such as `{"template": "row.txt"}`.

    Example:
        vote = Vote(Ridge(), 15).fit(rows[features], rows["rent"])
        vote.predict(asked), vote.certify(asked, move=100)
    """

    @classmethod
    def unfitted(cls, audited: VoteModel) -> "Vote":
        """Return the unfitted `Vote` that a user would construct to deploy an audited ensemble.

        Args:
            audited: The audit's internal model of the ensemble.
        """
        member = audited.member
        if audited.part_model.estimator:
            return cls(audited.part_model.estimator.estimator, audited.parts)
        if isinstance(member, RetrievalModel):
            return cls(Retrieve.unfitted(member, member.given_scale), audited.parts)
        given, options = member.origin
        if is_estimator(given):  # A regressor learns classes only inside the audit's own model.
            given = member
        return cls(given, audited.parts, options=dict(options) or None)

    def audited_as(self, settings: AuditSettings, state: AuditState) -> Model | None:
        """Return the internal `Model` that an audit runs in place of this estimator.

        Args:
            settings: The audit's settings.
            state: The audit's state.

        Returns:
            None for a subclass, which may predict in another way, and is audited as any estimator.
        """
        if type(self) is not Vote:
            return None
        member_settings = self._settings(settings)
        return VoteModel(
            adapt(self.estimator, member_settings, state),
            self._checked_parts(),
            in_context=not self._refits_an_estimator(),
            classifies=member_settings.asks_for_classes,
        )

    @override
    def _refits_an_estimator(self) -> bool:
        # A `Retrieve` is run as a model, so that the audit can see its rows and near ties.
        return type(self.estimator) is not Retrieve and super()._refits_an_estimator()

    @override
    def _model(self) -> Model:
        if isinstance(self.estimator, Model):  # If it is an audit's, it keeps that audit's state.
            return with_declared_traits(self.estimator)
        # Cached replies are for a stopped audit, and may be stale.
        settings = AuditSettings.parse({**(self.options or {}), "cache": "none"})
        return adapt(self.estimator, settings, AuditState())

    def __getstate__(self) -> dict[str, Any]:
        """Return the parameters and the fitted members, or else the training table, for pickling.

        In-context members are stored as their table, and are fitted again on loading.
        """
        state = super().__getstate__()
        origin = getattr(self.estimator, "origin", None)
        if isinstance(self.estimator, Model) and origin and is_estimator(origin.given):
            # The audit's classes are internal, so a pickle holds the user's estimator instead.
            state |= {"estimator": origin.given, "stored_as_model": True}
        members = state.pop("members_", None)
        if members is None:
            return state
        if isinstance(self._trainer, ContextTrainer):
            return state | {"stored_table": self._table, "stored_truth_as_numbers": True}
        return state | {"stored_members": [vars(member) for member in members]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.upgraded_vote(state, Retrieve)
        table, members = state.pop("stored_table", None), state.pop("stored_members", None)
        is_model = state.pop("stored_as_model", False)
        self.__dict__.update(state)
        if is_model:
            self.estimator = self._model()
        if table:
            self._fit_in_context(self._model(), *table)
        elif members:
            self._trainer = self._estimator_trainer()
            self.members_ = [Member(**member) for member in members]


Vote.__module__ = "iclaudit"  # A pickle names the public class, wherever its file may move.
