"""From the parts' votes to one answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iclaudit.audit.core.model import Prediction
from iclaudit.audit.vote.member import Trainer
from iclaudit.tables.context import Flags, Floats


def _median(votes: Floats) -> Floats:
    ordered = np.sort(votes, axis=0)
    cast = (~np.isnan(votes)).sum(axis=0)
    low, high = np.take_along_axis(ordered, np.array([(cast - 1) // 2, cast // 2]), axis=0)
    return np.asarray(np.where(low == high, low, low / 2 + high / 2))


class Poll(NamedTuple):
    """What each part predicts, as [parts, queries, ...], and whether it ran the model."""

    values: Floats
    rounding: Floats
    asked: Flags
    of_classes: bool

    @classmethod
    def of(cls, asked: Sequence[bool], votes: Sequence[Prediction], trainer: Trainer) -> "Poll":
        poll = cls(*Prediction.stack(votes), np.array(asked), bool(trainer.classes))
        if trainer.needs_every_vote:
            poll.values[:, poll.failed] = np.nan
        return poll

    @property
    def predictions(self) -> Prediction:
        return Prediction(self.values, self.rounding)

    @property
    def votes(self) -> Floats:
        """[parts, queries]: a number, or a class's place. NaN is no vote."""
        first = self.values[..., 0]
        if not self.of_classes:
            return first
        return np.where(np.isnan(first), first, self.values.argmax(axis=-1))

    @property
    def failed(self) -> Flags:
        """For each query, whether some part that ran the model has no vote."""
        return np.asarray(np.isnan(self.values[self.asked, :, 0]).any(axis=0))

    def result(self, *, shares: bool = False) -> Prediction:
        """The median, or each class's count of votes or its share. The first highest wins."""
        votes = self.votes
        if self.of_classes:
            values = (votes[..., None] == np.arange(self.values.shape[-1])).sum(axis=0)
            values = values / (np.maximum(values.sum(axis=1, keepdims=True), 1) if shares else 1)
            rounding = np.zeros(len(values))
        else:
            values = _median(votes)[:, None]
            low, high = (_median(votes + sign * self.rounding) for sign in (-1, 1))
            rounding = np.nan_to_num(high - low)
        # Parts of one class vote unasked. They must not hide that the model can answer nothing.
        needed = votes[self.asked] if self.asked.any() else votes
        answered = np.asarray(~np.isnan(needed).all(axis=0))
        return Prediction(np.where(answered[:, None], values, np.nan), rounding)
