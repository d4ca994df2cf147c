"""Proofs, which give "at least". Each module is a `core.question.Proof`."""

from iclaudit.core.question import Proof
from iclaudit.proofs import class_flips, every_set, free_row, linear_labels, linear_rows, vote

PROOFS: dict[str, Proof] = {
    "vote": vote,
    "linear_labels": linear_labels,
    "free_row": free_row,
    "linear_rows": linear_rows,
    "class_flips": class_flips,
    "every_set": every_set,
}
