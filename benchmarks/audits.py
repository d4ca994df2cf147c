"""Audits at full size. Usage: audits.py outside | large | accuracy MODEL_DIR..."""

import itertools
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestRegressor
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import HuberRegressor, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import iclaudit

DIABETES = pd.read_csv(Path(__file__).parents[1] / "examples" / "diabetes.csv")
X, Y = DIABETES.iloc[:, :-1].to_numpy(), DIABETES["progression"].to_numpy(float)


def nearest_rows_do_better(model, result, query):
    """Whether pushing fewer of the nearest rows' labels to an extreme would have done."""
    rows, point = np.array(result.context_rows) - 1, X[query.row - 1]
    nearest = np.argsort((((X[rows] - point) / X[rows].std(axis=0)) ** 2).sum(axis=1))
    needed = query.rows_needed or len(rows)
    for count, extreme in itertools.product(range(max(1, needed - 5), needed), (Y.min(), Y.max())):
        y = Y[rows]
        y[nearest[:count]] = extreme
        if abs(model.fit(X[rows], y).predict([point])[0] - query.prediction) >= result.move:
            return True
    return False


def outside():
    warnings.simplefilter("ignore")
    process = GaussianProcessRegressor(
        kernels.RBF(4.0), alpha=0.5, optimizer=None, normalize_y=True
    )
    models = {
        "ridge, exact": "ridge",
        "ridge, as a black box": make_pipeline(StandardScaler(), Ridge(0.1)),
        "Huber": HuberRegressor(),
        "random forest": RandomForestRegressor(random_state=0),
        "Gaussian process": make_pipeline(StandardScaler(), process),
    }
    for name, model in models.items():
        started = time.perf_counter()
        result = iclaudit.audit_table(DIABETES, "progression", model=model)
        seconds = time.perf_counter() - started
        beaten = model != "ridge" and sum(
            nearest_rows_do_better(model, result, q) for q in result.queries
        )
        print(
            f"{name}: {seconds:.0f} s, rows {[q.rows_needed for q in result.queries]}, beaten on "
            f"{beaten:d}",
            flush=True,
        )


def large():
    generator = np.random.default_rng(0)
    for rows in (10_000, 100_000):
        x = generator.normal(size=(rows + 100, 50))
        table = (
            pd.DataFrame(x)
            .add_prefix("x")
            .assign(y=x.sum(axis=1) + generator.normal(size=len(x)))
            .round(5)
        )
        with tempfile.TemporaryDirectory() as folder:
            table[100:].to_csv(f"{folder}/table.csv", index=False)
            table[:100].to_csv(f"{folder}/queries.csv", index=False)
            flags = [
                f"{folder}/table.csv",
                "--label=y",
                f"--queries={folder}/queries.csv",
                "--json",
            ]
            started = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "iclaudit", "audit", *flags],
                check=True,
                stdout=subprocess.DEVNULL,
            )
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"{rows:,} rows: {time.perf_counter() - started:.1f} s, {memory:.2f} GiB")


def accuracy(*folders):
    """Mean squared error with 40 context rows, over 200 draws, each scored on 64 other rows."""
    from iclaudit.audit.case import Case, limits_of
    from iclaudit.audit.scaled import ScaledLearner

    cells, generator = np.column_stack([X, Y]), np.random.default_rng(0)
    learners, errors = {folder: iclaudit.load(folder) for folder in folders}, []
    for _ in range(200):
        context, test = np.split(generator.permutation(len(Y))[:104], [40])
        case = Case(cells[context], limits_of(cells, "label", 0), 1.0)
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 3, 20))).fit(case.x, case.y)
        predictions = {"cross-validated ridge": ridge.predict(X[test]), "the mean": case.y.mean()}
        predictions |= {
            name: ScaledLearner(case, each)(case.x, case.y, X[test])
            for name, each in learners.items()
        }
        errors.append({name: np.mean((each - Y[test]) ** 2) for name, each in predictions.items()})
    print(pd.DataFrame(errors).agg(["mean", "sem"]).T.round(0))


if __name__ == "__main__":
    {"outside": outside, "large": large, "accuracy": accuracy}[sys.argv[1]](*sys.argv[2:])
