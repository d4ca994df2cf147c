"""The figures of docs/proofs.md: `python benchmarks/audit/proofs.py diabetes|long [KIND ...]`."""

import argparse
import time
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import iclaudit
from iclaudit.audit.registry import SEARCHES

KINDS = ["drop", "add", "feature", "joint"]


def diabetes(names):
    table = load_diabetes(as_frame=True, scaled=False).frame
    for kind in names or KINDS:
        for share in (0.25, 1):
            move = share * table.target.std(ddof=0)
            queries = iclaudit.audit_table(table, "target", kind=kind, move=move).queries
            print(kind, share, [(query.at_least, query.at_most) for query in queries])


def long(names):
    random = np.random.default_rng(0)
    x = random.normal(size=(20_002, 20))
    y = x @ random.normal(size=20) / 20**0.5 + random.normal(size=len(x))
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    for kind in names or KINDS:
        start = time.process_time()
        with mock.patch.dict(SEARCHES, clear=True):
            result = iclaudit.audit_table(table, "y", kind=kind, move=y.std() / 4, holdout=2)
        seconds = (time.process_time() - start) / 2
        print(kind, [query.at_least for query in result.queries], f"{seconds:.1f} CPU s a query")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (diabetes, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.names)
