"""Stored models of each kind that `stored/v1` lacks open, and predict as they did."""

import json

import numpy as np
import pytest

import iclaudit
from support import STORED, first

FOLDER = STORED / "v2" / "learners"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_stored_model_predicts_as_it_did(kind, prompts):
    learner, (x, y, query, *_) = iclaudit.load(FOLDER / kind), first(prompts, 4)
    assert (learner.card.architecture.kind, learner.card.task.kind) == (
        kind,
        EXPECTED[kind]["task"],
    )
    noisy = y + np.sin(np.arange(8, dtype="f"))  # On exact labels any weighing gives one fit.
    np.testing.assert_allclose(learner(x, noisy, query), EXPECTED[kind]["predictions"], atol=1e-4)
