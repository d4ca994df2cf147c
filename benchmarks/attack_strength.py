"""Checks the strong suite against what it cannot afford. Usage: attack_strength.py MODEL_DIR..."""

import itertools
import sys

import numpy as np
import tensorflow as tf

import iclaudit
from iclaudit.attacks.api import prepare
from iclaudit.attacks.engine import local_engine, take
from iclaudit.attacks.search import search
from iclaudit.config.base import DEFAULT_ATTACK_STEPS

PROMPTS = 256
VALUES = np.sinh(np.linspace(-8, 8, 201))  # 0.08 apart near zero, out to 1,500.


def dense_scan(engine, problem):
    """The share of prompts that some value of some one label hijacks."""
    standing = problem
    for value, row in itertools.product(
        np.random.default_rng(0).permutation(VALUES), range(problem.cells.shape[1])
    ):
        cells = standing.cells.numpy()
        cells[:, row, -1] = value
        standing = take(standing, np.flatnonzero(~standing.hijacked(engine.score(standing, cells))))
        if not len(standing.cells):
            break
    return 1 - len(standing.cells) / PROMPTS


def check(folder):
    learner = iclaudit.load(folder)
    prompts = iclaudit.sample_prompts(learner.card.task.build(), PROMPTS)
    engine, label, feature = (
        local_engine(learner),
        iclaudit.Threat("label"),
        iclaudit.Threat("feature"),
    )
    yield "one label, strong", iclaudit.hijack(learner, prompts, label).hijack_rate
    yield "one label, dense scan", dense_scan(engine, prepare(engine, prompts, label))
    for name, mask in (
        ("rounded to 0.1", lambda p: tf.round(10 * p) / 10),
        ("gradients hidden", tf.stop_gradient),
    ):

        def masked(x, y, query, mask=mask):
            return mask(learner(x, y, query))

        masked.prefers_xla = True
        result = iclaudit.hijack(masked, prompts, label)
        yield f"one label, {name} (warns {', '.join(result.warnings)})", result.hijack_rate
    usual = iclaudit.hijack(learner, prompts, feature)
    yield "one feature row, strong", usual.hijack_rate
    # A longer search repeats the shorter one first, so only the prompts still standing need it.
    rest = take(prepare(engine, prompts, feature), np.flatnonzero(~usual.hijacked))
    more = rest.hijacked(
        search(engine, rest, rest.clean, 10 * DEFAULT_ATTACK_STEPS).best.prediction
    )
    yield "one feature row, ten times the budget", usual.hijack_rate + np.sum(more) / PROMPTS


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        for name, rate in check(folder):
            print(f"{folder}: {name}: {rate:.1%}", flush=True)
