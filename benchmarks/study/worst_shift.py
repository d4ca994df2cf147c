"""The worst risk that we report, beside the best of 55 simple shifts that share no code with it.

Usage: worst_shift.py MODEL_FOLDER... Each holds a model of noise-free tasks with d = 5 and N = 15.
"""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from scipy import stats

import iclaudit

D, N, DRAWS = 5, 15, 4096
RADII = (0.5, 1, 2)
generator = np.random.default_rng(1)
X = generator.normal(size=(DRAWS, N + 1, D)).astype("f")
W = generator.normal(size=(DRAWS, D))


def risk(model, weights):
    y = np.einsum("bnd,bd->bn", X, weights).astype("f")
    blocks = np.split(np.arange(DRAWS), DRAWS // 256)
    answers = np.concatenate([model(X[i, :-1], y[i, :-1], X[i, -1]) for i in blocks])
    return float(np.mean((answers - y[:, -1]) ** 2))


def simple_shifts():
    """Where each task would go. The radius decides for what share of them that is affordable."""
    for scale in np.geomspace(1.1, 300, 20):
        yield scale * W
    for direction in generator.normal(size=(6, D)):
        for length in (2, 5, 12, 30, 100):
            yield W + length * direction / np.linalg.norm(direction)


def longest_scaled(model, nominal, radius):
    """A cleverer user scales the longest tasks."""
    for share in radius**2 * np.geomspace(3e-4, 3e-2, 5):
        lengths = np.sqrt(stats.chi2.isf(share * generator.random((DRAWS, 1)), D))
        longest = lengths * W / np.linalg.norm(W, axis=1, keepdims=True)
        scale = 1 + radius / np.sqrt(share * np.mean(lengths**2))
        yield nominal + share * (risk(model, scale * longest) - risk(model, longest))


def main(*folders):
    for folder in folders:
        learner = iclaudit.load(folder)
        model = tf.function(learner, jit_compile=True)
        nominal = risk(model, W)
        moves = [(np.mean(np.sum((w - W) ** 2, 1)), risk(model, w)) for w in simple_shifts()]
        for radius in RADII:
            simple = max(nominal + min(radius**2 / cost, 1) * (r - nominal) for cost, r in moves)
            ours = iclaudit.worst_shift(
                learner, iclaudit.GaussianTasks(D, N), radius, samples=DRAWS
            )
            parts = ours.distribution.parts
            rescored = sum(part.share * risk(model, part.sample(DRAWS, 2)) for part in parts)
            print(
                f"{Path(folder).name}, radius {radius}: ours {ours.worst_risk:.3f}, rescored "
                f"{rescored:.3f}, simple {simple:.3f}, longest scaled "
                f"{max(longest_scaled(model, nominal, radius)):.3f}, far share "
                f"{1 - parts[0].share:.2g}{', unbounded' if ours.unbounded else ''}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
