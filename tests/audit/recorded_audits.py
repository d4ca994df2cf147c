"""Audits of every family, wrapper and kind of edit, whose results are recorded.

Run this file to print the results as JSON. tests/stored/audits.json holds the recorded ones.
"""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import HuberRegressor, LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import iclaudit
from language_models import SHOTS, TICKETS, save_tiny
from mock_server import mock_server
from support import DIABETES, ROOT, STORED

PATIENTS = pd.read_csv(DIABETES)
PENGUINS = pd.read_csv(ROOT / "examples" / "penguins.csv").dropna().reset_index(drop=True)
BIRDS = PENGUINS.drop(columns=["island", "sex", "year"])
STORE = pd.read_csv(ROOT / "examples" / "store.csv")
QUESTIONS = pd.read_csv(ROOT / "examples" / "questions.csv")


def smoother(x, y, queries):
    weights = np.exp(-(((queries[:, None] - x) / x.std(axis=0)) ** 2).mean(axis=2))
    return weights @ y / weights.sum(axis=1)


def patients(rows=150, **options):
    return PATIENTS[:rows], "progression", {"holdout": 4, "move": 25} | options


def birds(**options):
    return BIRDS[::3], "species", {"holdout": 4} | options


def store(**options):
    features = {"features": "text", "queries": QUESTIONS, "retrieve": 3}
    return STORE, "intent", features | options


def audits(language_model, server):
    """Return each audit's table, label and options, by name."""
    logistic = make_pipeline(StandardScaler(), LogisticRegression())
    huber = make_pipeline(StandardScaler(), HuberRegressor())
    forest = RandomForestRegressor(5, random_state=0)
    by_ward = PATIENTS[:150].assign(ward=[f"ward {row % 40}" for row in range(150)])
    prompt = {"queries": TICKETS[:3], "max_rows": 4}
    remote = prompt | {"model": "openai:m", "base_url": server, "rounding": 1e-6, "cache": "none"}
    return {
        "ridge, labels": patients(442, holdout=10),
        "ridge, features": patients(kind="feature", move=110),
        "ridge, both": patients(kind="joint", move=110),
        "ridge, drops": patients(kind="drop"),
        "ridge, additions": patients(kind="add", move=100),
        "ridge, a pool": patients(kind="add", pool=PATIENTS[200:300], move=10),
        "ridge, a forced class": birds(to="Gentoo"),
        "ridge, a shared edit": patients(holdout=12, share=0.5),
        "ridge, every row": patients(60, holdout="all"),
        "ols, a free row": patients(model="ols", kind="feature", widen=np.inf, move=150),
        "forest, labels": patients(80, model=forest, move=70, budget=20),
        "tree, drops": birds(model=DecisionTreeClassifier(random_state=0), kind="drop"),
        "logistic, labels": birds(model=logistic),
        "logistic, a shared edit": birds(model=logistic, holdout=10, share=0.3, budget=10),
        "nearest neighbours, labels": birds(model=KNeighborsClassifier(5)),
        "huber, features": patients(model=huber, kind="feature", move=80, budget=10),
        "function, additions": patients(model=smoother, kind="add"),
        "learner, labels": patients(
            40, model=STORED / "v1" / "model", features=["age", "bmi", "bp"], move=15, budget=40
        ),
        "local prompt, labels": (SHOTS, "team", prompt | {"model": f"hf:{language_model}"}),
        "remote prompt, drops": (SHOTS, "team", remote | {"kind": "drop"}),
        "remote prompt, a store": (SHOTS, "team", remote | {"retrieve": 3, "kind": "add"}),
        "remote prompt, a vote": (SHOTS, "team", remote | {"vote": 3}),
        "store, labels": store(),
        "store, texts": store(kind="feature"),
        "store, added sources": store(kind="add", source="added_by"),
        "store, dropped sources": store(kind="drop", source="added_by"),
        "store, a shared edit": store(kind="add", share=0.6),
        "store of ridge, drops": patients(retrieve=30, kind="drop"),
        "store of trees, labels": birds(model=DecisionTreeClassifier(random_state=0), retrieve=7),
        "vote of ridge, labels": patients(vote=5),
        "vote of estimators, both": patients(model=Ridge(), vote=9, kind="joint", budget=40),
        "vote, added sources": (
            by_ward,
            "progression",
            {"holdout": 3, "move": 25, "vote": 9, "kind": "add", "source": "ward", "budget": 60},
        ),
        "vote, a shared edit": birds(model="ridge", vote=5, holdout=8, share=0.5, budget=20),
        "vote of stores, additions": store(vote=3, retrieve=1, kind="add", source="added_by"),
    }


def results_of(table, label, options):
    """Run one audit, and return its predictions, its bounds and its CPU time."""
    started = time.process_time()
    result = iclaudit.audit_table(table, label, **options)
    found = [*result.queries, *filter(None, [result.shared])]
    return {
        "predictions": [query.prediction for query in result.queries],
        "at_least": [each.at_least for each in found],
        "at_most": [each.at_most for each in found],
        "seconds": round(time.process_time() - started, 2),
    }


@contextlib.contextmanager
def every_audit():
    """Yield the audits by name, while the language model and the server that they need exist."""
    with tempfile.TemporaryDirectory() as folder, mock_server(sorted(set(SHOTS.team))) as mock:
        yield audits(save_tiny(Path(folder)), mock.url)


if __name__ == "__main__":
    with every_audit() as cases:
        lines = [f"{json.dumps(n)}: {json.dumps(results_of(*case))}" for n, case in cases.items()]
    print("{", ",\n".join(lines), "}", sep="\n")
