"""Searches, which propose the edits that give "at most". Each is a `core.question.Search`."""

from iclaudit.core.question import Search
from iclaudit.searches import class_flips, gradients, linear_labels, placing, refits

SEARCHES: dict[str, Search] = {
    "linear_labels": linear_labels,
    "class_flips": class_flips,
    "refits": refits,
    "placing": placing,
    "gradients": gradients,
}
