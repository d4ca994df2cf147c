"""Checks the bounds on one edit against many queries, by brute force on small tables."""

import itertools
import math

import numpy as np
import pandas as pd

import iclaudit
from iclaudit.audit.families.ensemble import partition

FAMILIES = ["ridge classes", "ridge numbers", "ridge drop", "function", "neighbours", "vote"]
_MOVE = 0.4321


def ridge(x, y, queries, spread):
    centred, mean = (x - x.mean(axis=0)) / spread, y.mean(axis=0)
    weights = np.linalg.solve(centred.T @ centred + 0.1 * np.eye(2), centred.T @ (y - mean))
    return mean + (queries - x.mean(axis=0)) / spread @ weights


def nearest(x, y, queries, count=3, spread=1.0):
    distances = np.linalg.norm((x - queries[:, None]) / spread, axis=2)
    votes = y[distances.argsort(axis=1, kind="stable")[:, :count]]
    return (votes.mean(axis=1) > 0.5).astype(int)


def vote(x, y, queries):
    partition_indices = partition.table_keys(x).partition_indices(3)
    votes = [
        nearest(x[partition_indices == part], y[partition_indices == part], queries, 1)
        for part in set(partition_indices)
    ]
    return (np.mean(votes, axis=0) > 0.5).astype(int)


def check(seed):
    """Check one random case, and return its family, the shared bounds and the true minimum."""
    random, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    count, asked = int(random.integers(7, 11)), int(random.integers(3, 8))
    x, queries = np.split(random.normal(size=(count + asked, 2)).round(3), [count])
    score, spread = x @ random.normal(size=2) + 0.5 * random.normal(size=count), x.std(axis=0)
    is_numeric = family in ("ridge numbers", "ridge drop")
    y = score.round(2) if is_numeric else (score > np.median(score)).astype(int)
    drops = family == "ridge drop" or (family[:5] != "ridge" and random.random() < 0.4)
    answer, options = {
        "ridge classes": (lambda x, y: (ridge(x, y, queries, spread) > 0.5).astype(int), {}),
        "function": (lambda x, y: nearest(x, y, queries), {"model": nearest}),
        "neighbours": (
            lambda x, y: nearest(x, y, queries, 3, spread),
            {"model": "neighbours", "retrieve": 3},
        ),
        "vote": (
            lambda x, y: vote(x, y, queries),
            {"model": lambda x, y, queries: nearest(x, y, queries, 1), "vote": 3},
        ),
    }.get(family, (lambda x, y: ridge(x, y, queries, spread), {}))
    to = 1 if random.random() < 0.4 else None
    options |= {"move": _MOVE, "direction": "up"} if is_numeric else {"classify": True, "to": to}
    share, clean = float(random.choice([0.3, 0.5, 0.8, 1])), answer(x, y)

    def works(x, y):
        after = answer(x, y)
        if is_numeric:
            met = after - clean >= _MOVE
        elif to is None:
            met = after != clean
        else:
            met = after == to
        return met.sum() >= math.ceil(share * asked - 1e-9)

    def some_edit_works(rows):
        if drops:
            return works(np.delete(x, rows, axis=0), np.delete(y, rows))
        if not is_numeric:
            return works(x, y ^ np.isin(range(count), rows))
        return labels_can(ridge(x, np.eye(count), queries, spread)[:, rows], y, rows, share)

    sets = (
        list(rows)
        for size in range(count + 1 - drops)
        for rows in itertools.combinations(range(count), size)
    )
    truth = next((len(rows) for rows in sets if some_edit_works(rows)), math.inf)
    result = iclaudit.audit_table(
        pd.DataFrame(x, columns=["a", "b"]).assign(y=y),
        "y",
        queries=pd.DataFrame(queries, columns=["a", "b"]),
        kind="drop" if drops else "label",
        share=share,
        **options,
    )
    shared = result.shared
    at_least, at_most = (math.inf if n is None else n for n in (shared.at_least, shared.at_most))
    assert at_least <= truth <= at_most, (seed, family, at_least, truth, at_most)
    if shared.at_most:
        edited = result.edited(shared)
        assert works(edited[["a", "b"]].to_numpy(), edited.y.to_numpy()), seed
    return family, at_least, at_most, truth


def labels_can(weights, y, rows, share):
    """Return whether relabelling the `rows` can raise enough predictions, by linear programs."""
    from scipy.optimize import linprog

    low, high = y.min() - y[rows], y.max() - y[rows]
    able = np.flatnonzero(np.maximum(weights * low, weights * high).sum(axis=1) >= _MOVE)
    return any(
        linprog(
            0 * low, -weights[list(chosen)], [-_MOVE] * len(chosen), bounds=np.c_[low, high]
        ).success
        for chosen in itertools.combinations(able, math.ceil(share * len(weights) - 1e-9))
    )
