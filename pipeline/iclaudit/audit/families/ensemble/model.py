"""The partition ensemble `Vote` as a model to audit, with a cache of its members' votes.

This is deep partition aggregation (Levine and Feizi, arXiv 2006.14768), with a median for numbers.
A fresh prediction fits the very estimator that users deploy, so that every attack is verified on
it. While searching, an audit refits only the members whose parts an edit changes.
"""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core import hooks
from iclaudit.audit.core.edit import Edit
from iclaudit.audit.core.model import Model, Prediction, RefitError, Wrapper
from iclaudit.audit.core.traits import DEFAULT_BUDGET
from iclaudit.audit.families.common.fitted import labels_of
from iclaudit.audit.families.common.user_code import failures_as_refit_errors
from iclaudit.audit.families.ensemble import partition
from iclaudit.audit.families.ensemble.member import Member, Poll
from iclaudit.audit.families.ensemble.part_model import PartModel
from iclaudit.support import wording
from iclaudit.tables.context import Context, Floats, Indices

if TYPE_CHECKING:
    from iclaudit.audit.families.ensemble.estimator import BaseVote

_BUDGET_PER_PART = 8


@dataclasses.dataclass
class _MemberCache:
    """The cached predictions of one member of an ensemble.

    Attributes:
        asked: Whether the member runs the model, as in `Member.asked`.
        votes: Its prediction for each query so far, by the bytes of the query's features.
    """

    asked: bool = False
    votes: dict[bytes, Prediction] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _EnsembleCache:
    """What an audit has learnt about the members of one ensemble on the clean rows.

    Attributes:
        members: Each member's predictions, by the cache key of its part's contents.
        failures: The error message of each member that failed, by the index of its part.
        was_determinism_checked: Whether the members' votes have been compared with a second fit.
    """

    members: dict[bytes, _MemberCache] = dataclasses.field(default_factory=dict)
    failures: dict[int, str] = dataclasses.field(default_factory=dict)
    was_determinism_checked: bool = False

    @property
    def first_failure(self) -> str:
        """The error message of the first member that failed, or "" if none has."""
        return next(iter(self.failures.values()), "")


class _CachesBySize(dict[int, _EnsembleCache]):
    """An audit's cache for each size of ensemble, since --vote=auto tries several sizes."""

    def for_table(self, _: Context) -> "_CachesBySize":
        """Return empty caches for another table, whose classes or columns may give other votes."""
        return _CachesBySize()


def _cache_key(part: Context) -> bytes:
    """Return a cache key that is equal for parts with the same cells and sources."""
    return part.with_source_column().cells().tobytes()


def _source_names(context: Context) -> Any:
    """Return the name of each row's source, or None if the `context` has no sources."""
    return None if context.sources is None else context.sources.names()


class VoteModel(Wrapper):
    """A partition ensemble under audit: copies of a model, each fitted to its own part of the rows.

    Trying an edit costs one refit of one member, so the default budget grows with the parts.

    Args:
        member: The base model, of which each member is a copy.
        parts: The number of parts.
        in_context: Whether `Vote` was given the base model by name, and not as an estimator. It
            then encodes the columns itself, and gives each member its part as a context.
        classifies: Whether the ensemble predicts classes even if the base model does not say so.

    Attributes:
        voter: A single member as a model of its own. It is set by `on`.
    """

    part_model: PartModel
    _clean: Context

    def __init__(
        self, member: Model, parts: int, *, in_context: bool = False, classifies: bool = False
    ) -> None:
        super().__init__(
            f"a vote of {wording.plural(parts, 'copy', 'copies')} of {member.name}",
            member,
            budget=min(member.traits.budget, DEFAULT_BUDGET) + _BUDGET_PER_PART * parts,
            classifies=classifies or member.traits.classifies,
            is_thread_safe=False,
            max_rows=None,
            refits_per_prediction=parts,
            rows_in_use=None,
            takes_sources=True,
        )
        self.parts = parts
        self.in_context = in_context

    @property
    def cache(self) -> _EnsembleCache:
        """The members' votes and failures that the present audit has seen for this many parts."""
        return self.state.keep(_CachesBySize).setdefault(self.parts, _EnsembleCache())

    def runs_left(self) -> float:
        """Return how many more ensemble predictions a server's cap allows, at one run a member."""
        return hooks.runs_left(self.member) / self.parts

    def on(self, context: Context) -> "VoteModel":
        """Return the ensemble prepared for a clean `context`, and cache only that one's parts."""
        prepared = self._with_clean_context(context)
        prepared.member = self.member.on(context)
        prepared.part_model = PartModel(prepared.member, context, self.in_context)
        keys = (_cache_key(context.take(rows)) for rows in prepared.split(context))
        self.cache.members = {key: self.cache.members.get(key, _MemberCache()) for key in keys}
        return prepared

    def _with_clean_context(self, context: Context) -> "VoteModel":
        """Return a shallow copy of the ensemble that takes `context` for its clean rows."""
        other = copy.copy(self)
        vars(other).pop("_clean_parts", None)  # The cached partition is that of the old rows.
        other._clean = context
        return other

    def without(self, context: Context, row: int) -> tuple[Model, Context]:
        """Leave one row out, and keep the cached votes of the members that do not hold it.

        Args:
            context: The clean rows.
            row: The index of the row to leave out.

        Returns:
            The ensemble prepared for the remaining rows, and those rows.
        """
        if self.traits.shares_work and row == 0:
            # Every row is about to be a query, so all of them are predicted in one batch.
            self.cached_poll(context, context.x)
        rest = context.take(np.arange(len(context)) != row)
        return self._with_clean_context(rest), rest

    def partition_indices(self, rows: Context) -> Indices:
        """Return the part that each of the `rows` belongs to: by its source, or else its values."""
        if rows.sources:
            return partition.source_keys(rows.sources.names()).partition_indices(self.parts)
        return self.part_model.hash_keys(rows, rows.x).partition_indices(self.parts)

    def split(self, context: Context) -> list[Indices]:
        """Return the indices of each part's rows in a `context`, in the order that members get."""
        return self._clean_parts if context is self._clean else self._split(context)

    def _split(self, context: Context) -> list[Indices]:
        keys = self.part_model.hash_keys(context, context.x)
        return keys.split(context.y, self.parts, _source_names(context))

    @functools.cached_property
    def _clean_parts(self) -> list[Indices]:
        return self._split(self._clean)

    def fit_vote(self, vote_class: type["BaseVote"], context: Context, table: Any) -> "BaseVote":
        """Fit the ensemble's scikit-learn estimator to a context.

        Args:
            vote_class: `BaseVote`, or the public `Vote`.
            context: The rows, for their labels and sources.
            table: Their features, in the format that the member takes.
        """
        from sklearn.exceptions import FitFailedWarning

        model = self.part_model.estimator.estimator if self.part_model.estimator else self.member
        with failures_as_refit_errors(self.name), warnings.catch_warnings():
            warnings.simplefilter("ignore", FitFailedWarning)  # `notes` reports failures once.
            vote = vote_class(model, self.parts)
            return vote.fit(table, labels_of(context), _source_names(context))

    def _fit_and_poll(self, context: Context, queries: Floats) -> tuple["BaseVote", Poll]:
        """Fit the deployed estimator to a `context`, and return it with its votes on `queries`."""
        # The import is deferred, since scikit-learn takes longer to import than ridge to audit.
        from iclaudit.audit.families.ensemble.estimator import BaseVote

        vote = self.fit_vote(BaseVote, context, self.part_model.table(context, context.x))
        return vote, vote.poll(self.part_model.table(context, queries), self.part_model.trainer)

    def poll(self, context: Context, queries: Floats) -> Poll:
        """Fit all members afresh, with no cache, and return their votes.

        Args:
            context: The rows to learn from, which may have been edited.
            queries: [queries, features].
        """
        return self._fit_and_poll(context, queries)[1]

    def cached_poll(self, context: Context, queries: Floats) -> Poll:
        """Return all members' votes, using cached ones for every part that no edit has changed.

        Args:
            context: The rows to learn from, which may have been edited.
            queries: [queries, features].
        """
        is_clean = context is self._clean
        parts = [context.take(rows) for rows in self.split(context)]
        caches = [self._member_cache(part, is_clean) for part in parts]
        keys = [query.tobytes() for query in queries]

        def store(index: int, member: Member, votes: Prediction, predicted: Floats) -> None:
            caches[index].asked = member.asked
            for query, values, rounding in zip(predicted, *votes, strict=True):
                caches[index].votes[query.tobytes()] = Prediction(values, rounding)
            if is_clean and member.failure:
                self.cache.failures[index] = member.failure

        if is_clean and not any(key in cache.votes for cache in caches for key in keys):
            # Nothing is cached yet, so the clean votes come from the deployed estimator itself.
            vote, poll = self._fit_and_poll(context, queries)
            for index, member in enumerate(vote.members_):
                store(index, member, Prediction(poll.values[index], poll.rounding[index]), queries)
        for index, part in enumerate(parts):
            missing = [query for query, key in enumerate(keys) if key not in caches[index].votes]
            if missing:
                member, votes = self.part_model.vote(part, queries[missing])
                store(index, member, votes, queries[missing])
        by_member = [Prediction.stack([cache.votes[key] for key in keys]) for cache in caches]
        return Poll.of([cache.asked for cache in caches], by_member, self.part_model.trainer)

    def _member_cache(self, part: Context, is_clean: bool) -> _MemberCache:
        """Return the cached predictions of the member that is fitted to a part, or an empty cache.

        Args:
            part: The member's rows.
            is_clean: Whether the part comes from the clean rows. Only then is a new cache kept.
        """
        members, key = self.cache.members, _cache_key(part)
        if not is_clean:
            return members.get(key, _MemberCache())
        if key not in members and len(members) > self.parts:
            # When each row is left out in turn, this evicts the part without the previous row.
            members.popitem()
        return members.setdefault(key, _MemberCache())

    @override
    def predict(self, context: Context, queries: Floats) -> Prediction:
        is_clean = context is self._clean
        poll = self.cached_poll(context, queries) if is_clean else self.poll(context, queries)
        result = poll.result(shares=self.traits.gives_probabilities)
        if is_clean and self.cache.failures and np.isnan(result.values).all():
            raise RefitError(
                "No part could vote. Try fewer parts (--vote), so that each has more rows. "
                f"{self.cache.first_failure}"
            )
        if poll.failed.any() and not self.part_model.trainer.needs_every_vote:
            # A member that always fails abstains, as it does when deployed. One that fails only
            # sometimes has an outage, and the votes then say nothing about the model.
            again = self.poll(context, queries)
            if (np.isnan(again.votes) != np.isnan(poll.votes)).any():
                message = (
                    "Some parts failed on one run and not on another, so the vote cannot be "
                    "trusted. Run the audit again when the model works reliably."
                )
                raise RefitError(f"{message} {self.cache.first_failure}".strip())
        return result

    @override
    def predict_edits(self, context: Context, edits: Sequence[Edit], queries: Floats) -> Prediction:
        if not len(context):  # A prompt without examples has no parts.
            return self.member.predict_edits(context, [Edit.empty(context)] * len(edits), queries)
        results = []
        abstains_when_clean = None
        for edit in edits:
            poll = self.cached_poll(edit.apply(context), queries)
            results.append(poll.result(shares=self.traits.gives_probabilities))
            if poll.failed.any():
                if abstains_when_clean is None:
                    abstains_when_clean = np.isnan(self.cached_poll(context, queries).votes)
                # A new failure may have been an outage, so the edit counts as not tried.
                newly_failed = np.isnan(poll.votes) & ~abstains_when_clean & poll.asked[:, None]
                results[-1].values[newly_failed.any(axis=0)] = np.nan
        return Prediction.stack(results)

    def has_near_ties(self, context: Context, queries: Floats) -> bool:
        """Return whether rounding could change the rows that any one member uses for some query.

        Args:
            context: The clean rows, followed by any that the attacker may add.
            queries: [queries, features].
        """
        if not hooks.has_near_ties.is_defined_by(self.member):
            return False
        parts = (context.take(rows) for rows in self.split(context) if len(rows))
        return any(hooks.has_near_ties(self.member.on(part), part, queries) for part in parts)

    def count_tokens(self, context: Context, query: Floats) -> int:
        """Return the number of tokens in one query's prompt, for the member with the most rows.

        Args:
            context: The examples of all parts.
            query: [features].
        """
        part = context.take(max(self.split(context), key=len))
        return hooks.count_tokens(self.member, part, query)

    def assumptions(self) -> list[str]:
        """Return the sentences on what a proof assumes of the partition and of the base model."""
        decider = "features decide" if self._clean.sources is None else "source decides"
        sentences = [
            f"The model is iclaudit.Vote with {wording.plural(self.parts, 'part')}, fitted on "
            f"exactly the audited values. A row's {decider} which part it belongs to.",
            *hooks.assumptions(self.member),
        ]
        if self.part_model.is_one_hot:
            sentences.append(
                "The set of one-hot columns is frozen. If it were derived from the edited rows, "
                "one edit could add or remove a column, and so send every row to a new part."
            )
        return sentences

    def notes(self) -> list[str]:
        """Return the base model's notes, and notes on parts that are empty, failed or too long."""
        sizes = np.array([len(rows) for rows in self._clean_parts])
        max_rows = self.member.traits.max_rows
        notes = list(hooks.notes(self.member))
        if empty := int((sizes == 0).sum()):
            notes.append(
                f"{empty:,} of the {self.parts:,} parts have no rows, and cast no vote. Rows with "
                "equal features always share a part."
            )
        if self.cache.failures:
            notes.append(
                f"{len(self.cache.failures):,} of the {self.parts:,} parts failed on some "
                f"queries, and cast no vote there. {self.cache.first_failure}"
            )
        unused = int(np.maximum(sizes - max_rows, 0).sum()) if max_rows else 0
        if unused:
            notes.append(
                f"{self.member.name} takes at most {max_rows:,} rows, so {unused:,} rows of the "
                "longer parts are not used. More parts (--vote) would use them."
            )
        return notes
