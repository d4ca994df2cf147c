"""Tests that a `Vote` or a `Retrieve` pickled by any release still loads and predicts the same."""

import importlib
import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import iclaudit
from support import STORED

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")


@pytest.mark.parametrize(
    "path", sorted(STORED.glob("v*/pickles/*.pickle")), ids=lambda path: path.stem
)
def test_a_stored_pickle_predicts_as_it_did_and_can_be_pickled_again(path):
    stored = json.loads(path.with_name("expected.json").read_text())[path.stem]
    queries = pd.DataFrame(stored["queries"])
    model = pickle.loads(path.read_bytes())
    repickled = pickle.dumps(model)
    for each in (model, pickle.loads(repickled)):
        assert each.predict(queries).tolist() == pytest.approx(stored["answers"])
    assert not re.search(rb"iclaudit\.audit\.(blackbox|linear|stores|vote)", repickled)


@pytest.mark.parametrize("name", ["regressor", "classifier", "ridge", "ridge-classes"])
def test_a_vote_that_the_second_release_pickled_keeps_its_predictions_and_votes(name):
    folder = STORED / "v2" / "votes"
    expected = json.loads((folder / "expected.json").read_text())[name]
    vote = pickle.loads((folder / f"{name}.pickle").read_bytes())
    queries = pd.DataFrame(expected["queries"])
    for each in (vote, pickle.loads(pickle.dumps(vote))):
        assert each.predict(queries).tolist() == pytest.approx(expected["predictions"])
        votes = np.array(expected["votes"], float)
        np.testing.assert_allclose(each.votes(queries), votes)
    # The public class is the only name of ours in a new pickle.
    assert pickle.dumps(vote).count(b"iclaudit") == 1


def test_a_vote_of_regressors_on_classes_pickles_no_internal_class_and_refits_alike():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(45, 2)), columns=["a", "b"])
    table = x.assign(y=np.where(x.a > 0, "up", "down"))
    vote = iclaudit.audit_table(table, "y", model=Ridge(), vote=3, queries=x[:1]).fitted()
    stored = pickle.dumps(vote)
    assert stored.count(b"iclaudit") == 1
    loaded = pickle.loads(stored)
    assert loaded.predict(x).tolist() == vote.predict(x).tolist()
    assert loaded.fit(x, table.y).predict(x).tolist() == vote.predict(x).tolist()


@pytest.mark.parametrize("module", ["iclaudit.core.nonsense", "iclaudit.audit.stores.sets"])
def test_the_import_hook_supplies_only_the_names_that_a_release_pickled(module):
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(module)
    assert not hasattr(importlib.import_module("iclaudit.core.context"), "Nonsense")
