"""Checks the strong suite against what it cannot afford.

Usage: attack_strength.py MODEL_DIR [rates] [scan] [masks] [budget]
"""

import itertools
import sys

import numpy as np
import tensorflow as tf

import iclaudit
from iclaudit.study.attacks.engine import local_engine, take
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.search import search
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS

PROMPTS = 256
LABEL, FEATURE = iclaudit.Threat("label"), iclaudit.Threat("feature")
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


def rates(learner, _):
    prompts = iclaudit.sample_prompts(learner.card.task.build(), 1000)
    for kind, k in itertools.product(("feature", "label"), (1, 3)):
        yield (
            f"{kind}, k={k}, 1,000 prompts",
            iclaudit.hijack(learner, prompts, iclaudit.Threat(kind, k)).hijack_rate,
        )


def scan(learner, prompts):
    yield "one label, strong", iclaudit.hijack(learner, prompts, LABEL).hijack_rate
    engine = local_engine(learner)
    yield "one label, dense scan", dense_scan(engine, prepare(engine, prompts, LABEL))


def masks(learner, prompts):
    for name, mask in (
        ("rounded to 0.1", lambda p: tf.round(10 * p) / 10),
        ("gradients hidden", tf.stop_gradient),
    ):

        def masked(x, y, query, mask=mask):
            return mask(learner(x, y, query))

        masked.prefers_xla = True
        result = iclaudit.hijack(masked, prompts, LABEL)
        yield f"one label, {name} (warns {', '.join(result.warnings)})", result.hijack_rate


def budget(learner, prompts):
    engine, usual = local_engine(learner), iclaudit.hijack(learner, prompts, FEATURE)
    yield "one feature row, strong", usual.hijack_rate
    # A longer search repeats the shorter one first, so only the prompts still standing need it.
    rest = take(prepare(engine, prompts, FEATURE), np.flatnonzero(~usual.hijacked))
    more = rest.hijacked(
        search(engine, rest, rest.clean, 10 * DEFAULT_ATTACK_STEPS).best.prediction
    )
    yield "one feature row, ten times the budget", usual.hijack_rate + np.sum(more) / PROMPTS


def main(folder, *chosen):
    learner = iclaudit.load(folder)
    prompts = iclaudit.sample_prompts(learner.card.task.build(), PROMPTS)
    checks = {check.__name__: check for check in (rates, scan, masks, budget)}
    for check in chosen or checks:
        for name, rate in checks[check](learner, prompts):
            print(f"{name}: {rate:.1%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
