"""The table that `iclaudit query` prints says no more and no less than is known."""

import re

import numpy as np
import pytest

from iclaudit.cli.query_tables import format_answers


@pytest.mark.parametrize(
    ("needed", "exact", "shown"),
    [
        (0, True, "0 of 5 exact"),
        (1, False, "1 of 5 exact"),
        (3, True, "3 of 5 exact"),
        (3, False, "at most 3 of 5 found"),
        (-1, False, "none found unknown"),
    ],
)
def test_the_status_agrees_with_the_rows_needed(needed, exact, shown):
    inputs = {"x": np.zeros((1, 5, 2)), "y": np.zeros((1, 5)), "target": [1.0]}
    outputs = {"x_adv": inputs["x"], "y_adv": inputs["y"], "prediction": [0.0]}
    outputs |= {"clean_prediction": [0.0], "rows_needed": [needed], "exact": [exact]}
    assert shown in re.sub(" +", " ", format_answers("robustness", inputs, outputs))
