"""Audits of every family, wrapper and kind of edit still give the results that were recorded."""

import json

import pytest

from recorded_audits import every_audit, results_of
from support import STORED

pytestmark = pytest.mark.extra


def test_predictions_and_proofs_are_as_recorded_and_the_searches_no_weaker():
    recorded = json.loads((STORED / "audits.json").read_text())
    with every_audit() as audits:
        found = {name: results_of(*audit) for name, audit in audits.items()}
    assert found.keys() == recorded.keys()
    rows_then = rows_now = 0
    for name, then in recorded.items():
        now = found[name]
        expected = [
            pytest.approx(prediction, rel=1e-4) if isinstance(prediction, float) else prediction
            for prediction in then["predictions"]
        ]
        assert now["predictions"] == expected, name
        # The certificate for rows is tuned by a descent, which rounding may steer elsewhere.
        is_tuned = name.startswith("ridge") and "labels" not in name
        assert now["at_least"] == pytest.approx(then["at_least"], abs=int(is_tuned)), name
        for before, after in zip(then["at_most"], now["at_most"], strict=True):
            if before is not None:
                assert after is not None, name
                rows_then, rows_now = rows_then + before, rows_now + after
    assert rows_now <= 1.03 * rows_then
