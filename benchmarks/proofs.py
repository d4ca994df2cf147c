"""The figures of docs/proofs.md: `python benchmarks/proofs.py cases|diabetes|long [NAME ...]`.

`cases` stops with an error if any proof exceeds brute force.
"""

import argparse
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import iclaudit
from iclaudit.searches import SEARCHES

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from proof_cases import FAMILIES, checked_cases

KINDS = ["drop", "add", "feature", "joint"]


def cases(names, count):
    for family in names or FAMILIES:
        at_least, truth = np.array(list(checked_cases(family, count))).T
        tight, hard = at_least == truth, truth > 1
        print(
            f"{family}: {count} cases, none false, {tight.mean():.1%} tight; of the {hard.sum()} "
            f"that one row does not settle, {tight[hard].mean():.1%}",
            flush=True,
        )


def diabetes(names, _):
    table = load_diabetes(as_frame=True, scaled=False).frame
    for kind in names or KINDS:
        for share in (0.25, 1):
            move = share * table.target.std(ddof=0)
            queries = iclaudit.audit_table(table, "target", kind=kind, move=move).queries
            print(kind, share, [(query.at_least, query.rows_needed) for query in queries])


def long(names, _):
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
    parts = {part.__name__: part for part in (cases, diabetes, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--cases", type=int, default=1000)
    arguments = parser.parse_args()
    parts[arguments.part](arguments.names, arguments.cases)
