"""Proofs, which give "at least". Each module is a `core.question.Proof`."""

from iclaudit.core.question import Proof
from iclaudit.proofs import every_set, linear_labels

PROOFS: dict[str, Proof] = {
    "linear_labels": linear_labels,
    "every_set": every_set,
}
