"""Checks the proof for votes against brute force, and says how often each bound is the truth.

python benchmarks/votes.py [CASES [FIRST_SEED]]
"""

import sys
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from vote_cases import check


def main(cases: int = 1000, first: int = 0) -> None:
    outcomes = [outcome for seed in range(first, first + cases) for outcome in check(seed)]
    table = pd.DataFrame(outcomes, columns=["kind", "at_least", "at_most", "low", "truth"])
    print(f"No bound contradicts brute force on {cases:,} cases, {len(table):,} queries.")
    # Where one row is enough, any proof is tight.
    known = table[(table.low == table.truth) & (table.truth > 1)]
    tight = known.assign(proof=known.at_least == known.truth, search=known.at_most == known.truth)
    print("Of the queries that brute force settled at 2 rows or more, or as impossible:")
    shares = {"proof_is_tight": ("proof", "mean"), "search_is_tight": ("search", "mean")}
    print(tight.groupby("kind").agg(queries=("truth", "size"), **shares).round(2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
