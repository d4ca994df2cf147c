"""The worst shift of the features, beside simple ones. Usage: feature_shift.py MODEL_FOLDER"""

import sys

import numpy as np
import tensorflow as tf

import iclaudit

DRAWS = 8192


def simple_shifts(x, radius, generator):
    """A random share of the rows is scaled, or moved along one axis, by the whole radius."""
    dimension = x.shape[2]
    for share in (1, 0.3, 0.1, 0.03, 0.01):
        chosen = generator.random((*x.shape[:2], 1)) < share
        yield x + chosen * x * radius / (share * dimension) ** 0.5
        yield x + chosen * np.eye(dimension)[0] * radius / share**0.5


def main(folder):
    model = iclaudit.load(folder)
    tasks = model.card.task.build()
    predict = tf.function(lambda *prompt: model(*prompt), jit_compile=True)
    generator = np.random.default_rng(0)
    clean = generator.normal(size=(DRAWS, tasks.length + 1, tasks.dimension))
    weights = generator.normal(size=(DRAWS, tasks.dimension))

    def risk(x):
        x, y = np.float32(x), np.float32(np.einsum("bnd,bd->bn", x, weights))
        parts = zip(np.split(x, 32), np.split(y, 32), strict=True)
        return np.mean(
            [(predict(x[:, :-1], y[:, :-1], x[:, -1]) - y[:, -1]) ** 2 for x, y in parts]
        )

    for radius in (1, 2):
        found, gaussian = (
            iclaudit.worst_shift(model, tasks, radius, of="features", method=method, samples=DRAWS)
            for method in ("mixture", "ascent")
        )
        print(
            f"radius {radius}: nominal {found.nominal_risk:.2f}, mixture {found.worst_risk:.2f} ± "
            f"{found.worst_risk_margin:.2f}, rescored {risk(found.distribution.moved(clean)):.2f}, "
            f"ascent {gaussian.worst_risk:.2f}, best of 10 simple "
            f"{max(map(risk, simple_shifts(clean, radius, generator))):.2f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
