"""Tests that the shortcuts which make an audit fast change none of its results."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import iclaudit
from iclaudit.audit.families.estimators.model import EstimatorModel
from iclaudit.audit.families.linear.labels import largest_until
from iclaudit.audit.output import data as output


@pytest.mark.parametrize("draw", ["normal", "standard_cauchy", "ties", "misleading sample"])
@pytest.mark.parametrize("share", [0.001, 0.3, 1.5])
def test_the_largest_gains_are_those_of_a_full_sort(draw, share):
    random = np.random.default_rng(0)
    awkward = {
        "ties": random.integers(0, 3, 20_000) * 1.0,
        # The shortcut samples every 32nd value, and so sees only the large ones.
        "misleading sample": np.where(np.arange(20_000) % 32, 1.0, 9.0),
    }
    values = awkward[draw] if draw in awkward else np.abs(getattr(random, draw)(size=20_000))
    top, totals = largest_until(values, share * values.sum())
    assert np.array_equal(top, np.sort(values)[::-1][: len(top)])
    assert np.array_equal(totals, np.cumsum(top))
    assert totals[-1] >= share * values.sum() or len(top) == len(values)


def test_refits_in_other_processes_give_the_same_audit(monkeypatch):
    """Dropping the only row of a class makes a refit fail, which must be noted all the same."""
    table = pd.DataFrame({"x": np.arange(12.0), "y": ["a"] * 11 + ["b"]})

    def audit():
        options = {"model": LogisticRegression(), "queries": table[9:], "kind": "drop"}
        result = iclaudit.audit_table(table, "y", budget=20, **options)
        return "".join(output.json_pieces(result, None))

    monkeypatch.setattr(joblib, "cpu_count", lambda: 1)
    in_one_process = audit()

    sent_to_workers = []
    delayed = joblib.delayed

    def recording_delayed(call):
        sent_to_workers.append(call)
        return delayed(call)

    monkeypatch.setattr(joblib, "cpu_count", lambda: 2)
    monkeypatch.setattr(joblib, "delayed", recording_delayed)
    monkeypatch.setattr(EstimatorModel, "_should_use_workers", lambda *_: True)
    assert audit() == in_one_process
    assert sent_to_workers
    assert "failed" in in_one_process
