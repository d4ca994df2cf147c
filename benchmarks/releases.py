"""Audits that every release can run, for `audit_forest` and `audit_linear`."""

import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import iclaudit
import protocol


def _measured(table, label, **options):
    audit, started = iclaudit.audit_table, time.perf_counter()
    result = audit(table, label, **options)
    return {
        "seconds": time.perf_counter() - started,
        "rows": sum(query.at_most for query in result.queries),
        "peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "source": iclaudit.__file__,
    }


def forest():
    from sklearn.ensemble import RandomForestRegressor

    diabetes = Path(__file__).parents[1] / "examples" / "diabetes.csv"
    return _measured(diabetes, "progression", model=RandomForestRegressor(random_state=0))


def linear():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(101_000, 20))
    table = pd.DataFrame(x).add_prefix("x").assign(y=x.sum(axis=1) + generator.normal(size=len(x)))
    return _measured(table[1000:], "y", queries=table[:1000])


if __name__ == "__main__":
    protocol.serve(globals(), *sys.argv[1:])
