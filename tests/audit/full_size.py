"""Runs the checks against brute force on as many cases as the manual's figures are from.

Each stops with an error at the first false bound.

Usage: python tests/audit/full_size.py CHECK [CASES]
The checks: awkward, combinations, deployed, dropping, proofs, shared, small, stores, votes.
"""

import collections
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import brute_force
import combination_cases
import deployed_cases
import iclaudit
import proof_cases
import shared_cases
import store_cases
import vote_cases


def awkward(count=2000):
    outcomes = (each for seed in range(count) for each in brute_force.check_awkward(seed))
    print(collections.Counter(each.split(":")[0] for each in outcomes))


def combinations(count=1000):
    print(sum(map(combination_cases.check, range(count)), collections.Counter()))


def deployed(count=2000):
    with tempfile.TemporaryDirectory() as folder:
        outcomes = (deployed_cases.check(seed, Path(folder)) for seed in range(count))
        print(pd.Series(each.split(":")[0] for each in outcomes).value_counts())


def dropping():
    table = pd.read_csv(Path(__file__).parents[2] / "examples" / "diabetes.csv")
    for share in (0.25, 1):
        move = share * table.progression.std(ddof=0)
        result = iclaudit.audit_table(table, "progression", kind="drop", move=move)
        print(f"A move of {share} deviations: {[query.at_most for query in result.queries]}")
        print(f"  ranking once: {brute_force.drops_by_influence(table, result).tolist()}")


def proofs(count=1000):
    for family in proof_cases.FAMILIES:
        at_least, truth = np.array(list(proof_cases.checked_cases(family, count))).T
        tight = (at_least == truth)[truth > 1]
        print(f"{family}: tight on {tight.mean():.1%} of the {len(tight)} that need over one row")


def shared(count=500):
    cases = [shared_cases.check(seed) for seed in range(count)]
    table = pd.DataFrame(cases, columns=["family", "at_least", "at_most", "truth"])
    meets = table[["at_least", "at_most"]].eq(table.truth, axis=0)
    print("How often each bound is the truth:", meets.mean().to_dict())
    print(meets.groupby(table.family).mean().round(2))


def stores(count=1000):
    cases = [store_cases.check(seed) for seed in range(count)]
    table = pd.DataFrame(cases, columns=["kind", "is_plain", "at_least", "at_most", "low", "high"])
    plain = table[table.is_plain]
    print("How often the audit of neighbours is exact:")
    print((plain.at_least == plain.at_most).groupby(plain.kind).agg(["sum", "size"]))


def small(count=200):
    """Print how many rows beyond the true minimum the audit needs, on small tables of classes."""
    warnings.simplefilter("ignore")
    cases = [brute_force.check_small_classes(seed) for seed in range(count)]
    excess = pd.DataFrame(cases, columns=["case", "rows too many"]).explode("rows too many")
    print(pd.crosstab(excess["case"].to_numpy(), excess["rows too many"].to_numpy(), margins=True))


def votes(count=1000):
    outcomes = [outcome for seed in range(count) for outcome in vote_cases.check(seed)]
    table = pd.DataFrame(outcomes, columns=["kind", "at_least", "at_most", "low", "truth"])
    known = table[(table.low == table.truth) & (table.truth > 1)]
    tight = known.assign(proof=known.at_least == known.truth, search=known.at_most == known.truth)
    print("How often each bound is the truth, where that is known and is over one row:")
    print(tight.groupby("kind")[["proof", "search"]].mean().round(2))


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(int, sys.argv[2:]))
