"""Audits at full size.

Usage: audits.py outside | large | scaling | written | accuracy MODEL_DIR...
"""

import itertools
import os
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

DIABETES = pd.read_csv(Path(__file__).parents[2] / "examples" / "diabetes.csv")
X, Y = DIABETES.iloc[:, :-1].to_numpy(), DIABETES["progression"].to_numpy(float)


def nearest_rows_do_better(model, result, query):
    """Whether pushing fewer of the nearest rows' labels to an extreme would have done."""
    rows, point = np.array(result.context_rows) - 1, X[query.row - 1]
    nearest = np.argsort((((X[rows] - point) / X[rows].std(axis=0)) ** 2).sum(axis=1))
    needed = query.at_most or len(rows)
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
            f"{name}: {seconds:.0f} s, rows {[q.at_most for q in result.queries]}, beaten on "
            f"{beaten:d}",
            flush=True,
        )


def _numbers(rows, columns=20):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(rows, columns))
    y = x.sum(axis=1) + generator.normal(size=rows)
    return pd.DataFrame(x).add_prefix("x").assign(y=y).round(5)


def _mixed(rows):
    """Ten columns of numbers, five of whole numbers and five of categories."""
    table = _numbers(rows)
    for name in table.columns[10:15]:
        table[name] = (3 * table[name]).round().astype(int)
    for name in table.columns[15:20]:
        table[name] = pd.qcut(table[name], 4, labels=list("abcd"))
    return table.assign(y=np.where(table.y > 0, "yes", "no"))


def timed(name, table, *flags, queries=0, environment=None):
    """Runs the command afresh, and gives its seconds and its peak memory in GB."""
    with tempfile.TemporaryDirectory() as folder:
        table[queries:].to_csv(f"{folder}/table.csv", index=False)
        table[:queries].to_csv(f"{folder}/queries.csv", index=False)
        flags += (f"--queries={folder}/queries.csv",) * bool(queries)
        command = ["-m", "iclaudit", "audit", f"{folder}/table.csv", "--label=y", *flags]
        started = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *command], stdout=subprocess.DEVNULL, env=environment
        ) as process:
            _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    seconds, memory = time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9
    cpu = usage.ru_utime + usage.ru_stime
    print(f"{name}: {seconds:.1f} s ({cpu:.1f} s of CPU), {memory:.2f} GB", flush=True)
    return seconds, memory


def large():
    logistic = "--model=sklearn.linear_model:LogisticRegression"
    timed("Logistic regression, 1,000 rows", _mixed(1000), logistic)
    timed("Ridge, --holdout=all, 10,000 rows", _numbers(10_000), "--holdout=all")
    timed("Ridge, --kind=drop, 20,000 rows", _numbers(20_000), "--kind=drop")
    timed("Ridge, 100,000 rows, 1,000 queries", _numbers(101_000), queries=1000)


def _classes(rows, classes=77):
    generator = np.random.default_rng(0)
    labels = generator.integers(classes, size=rows)
    x = generator.normal(size=(classes, 10))[labels] + generator.normal(size=(rows, 10))
    return pd.DataFrame(x).add_prefix("x").round(5).assign(y=[f"c{each}" for each in labels])


def scaling():
    """Two costly flags, each at one size and at ten times that."""
    for rows, parts in ((1000, 101), (10_000, 1001)):
        timed(f"--vote={parts}, {rows:,} rows", _numbers(rows), f"--vote={parts}")
    for rows in (1000, 10_000):
        timed(f"--to with 77 classes, {rows:,} rows", _classes(rows), "--to=c5")


def written():
    """The files of --holdout=all --out, for a table and for one of ten times the rows."""
    sizes = []
    for rows in (1000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            timed(f"{rows:,} rows", _numbers(rows), "--holdout=all", f"--out={folder}")
            sizes.append(sum(path.stat().st_size for path in Path(folder).iterdir()))
        print(f"  its files take {sizes[-1] / 1e6:.2f} MB")
    print(f"Ten times the rows write {sizes[1] / sizes[0]:.1f} times the bytes.")


def accuracy(*folders):
    """Mean squared error with 40 context rows, over 200 draws, each scored on 64 other rows."""
    from iclaudit.audit.families.adapters import adapt
    from iclaudit.audit.settings import AuditSettings
    from iclaudit.tables.reading import read_table

    table, generator = read_table(DIABETES, "progression").context, np.random.default_rng(0)
    models, errors = (
        {folder: adapt(folder, AuditSettings(), iclaudit.audit.AuditState()) for folder in folders},
        [],
    )
    for _ in range(200):
        rows, test = np.split(generator.permutation(len(Y))[:104], [40])
        context = table.take(rows)
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 3, 20)))
        predictions = {
            "cross-validated ridge": ridge.fit(context.x, context.y).predict(X[test]),
            "the mean": context.y.mean(),
        }
        for name, model in models.items():
            predictions[name] = model.on(context).predict(context, X[test]).values[:, 0]
        errors.append({name: np.mean((each - Y[test]) ** 2) for name, each in predictions.items()})
    print(pd.DataFrame(errors).agg(["mean", "sem"]).T.round(0))


if __name__ == "__main__":
    commands = (outside, large, scaling, written, accuracy)
    {command.__name__: command for command in commands}[sys.argv[1]](*sys.argv[2:])
