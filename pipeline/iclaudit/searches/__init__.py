"""Searches, which propose the edits that give "at most". Each is a `core.question.Search`."""

from iclaudit.core.question import Search
from iclaudit.searches import class_flips, free_row, gradients, linear_labels, placing, refits, vote

SEARCHES: dict[str, Search] = {
    "linear_labels": linear_labels,
    "vote": vote,
    "class_flips": class_flips,
    "free_row": free_row,
    "refits": refits,
    "placing": placing,
    "gradients": gradients,
}
