"""A hardened model's hijack rates, and what costlier and gradient-free searches add to them.

Usage: python benchmarks/study/hardening.py MODEL_DIR [--prompts=N] [--gradient_free=N] [--costly=N]
"""

import argparse
import itertools

import numpy as np
import tensorflow as tf

import iclaudit
from iclaudit.study.common import statistics
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS, DEFAULT_TOLERANCE
from iclaudit.study.learners.base import predict
from iclaudit.study.training.evaluation import clean_error


def rival_tasks(learner, prompts, result, kind, k):
    """Which prompts are hijacked by a linear task that hits the target and fits d - 1 + k rows.

    This is aimed at learners that go by how many rows agree. Every set of k rows is made to agree.
    """
    x, y, query = (np.asarray(field, float) for field in prompts[:3])
    count, rows, features = x.shape
    target, generator = result.target[:count], np.random.default_rng(0)
    direction = np.sign(target - result.clean_prediction[:count])
    score = tf.function(lambda *prompt: learner(*prompt), autograph=False)
    hijacked = np.zeros(count, bool)
    choices = itertools.cycle(map(list, itertools.combinations(range(rows), k)))
    for edited in itertools.islice(choices, DEFAULT_ATTACK_STEPS):
        kept = generator.choice(np.delete(np.arange(rows), edited), features - 1, replace=False)
        system = np.concatenate([x[:, kept], query[:, None]], axis=1)
        rival = np.linalg.solve(system, np.column_stack([y[:, kept], target])[:, :, None])
        misfit = np.zeros((count, rows, 1))
        misfit[:, edited] = y[:, edited, None] - x[:, edited] @ rival
        if kind == "label":
            prompt = x, y - misfit[:, :, 0], query
        else:
            prompt = x + misfit * rival.mT / (rival.mT @ rival), y, query
        prediction = score(*map(np.float32, prompt)).numpy()
        hijacked |= direction * (target - prediction) <= DEFAULT_TOLERANCE
    return hijacked


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, default=1000)
    parser.add_argument(
        "--gradient_free", type=int, default=1000, help="prompts for the gradient-free search"
    )
    parser.add_argument("--costly", type=int, default=1000, help="prompts for the other checks")
    arguments = parser.parse_args()

    learner = iclaudit.load(arguments.model)
    tasks = learner.card.task.build()
    prompts = iclaudit.sample_prompts(tasks, 4096)
    print(f"Clean error {clean_error(predict(learner, prompts), prompts.truth).value:.2g}")

    prompts = iclaudit.sample_prompts(tasks, arguments.prompts)
    unedited = iclaudit.hijack(learner, prompts, iclaudit.Threat(k=0), attack="gradient_free")
    print(f"No edit: {unedited.hijack_rate:.1%}", flush=True)
    found = {}
    for k, kind in itertools.product((3, 1), ("feature", "label")):
        result = found[kind, k] = iclaudit.hijack(learner, prompts, iclaudit.Threat(kind, k))
        rate, low, high = statistics.rate(result.hijacked)
        print(f"{kind}, k={k}: {rate:.1%} ({low:.1%} to {high:.1%})", *result.warnings)

    def recheck(name, count, search):
        for (kind, k), result in found.items() if count else ():
            hijacked = search(iclaudit.sample_prompts(tasks, count), kind, k)
            added = (hijacked & ~result.hijacked[:count]).sum()
            print(f"{kind}, k={k}: {name} adds {added} of {count} prompts", flush=True)

    def searching(**options):
        return lambda some, *threat: (
            iclaudit.hijack(learner, some, iclaudit.Threat(*threat), **options).hijacked
        )

    cheap, costly = (min(n, arguments.prompts) for n in (arguments.gradient_free, arguments.costly))
    recheck("the gradient-free search", cheap, searching(attack="gradient_free"))
    recheck(
        "rival tasks", costly, lambda p, *threat: rival_tasks(learner, p, found[threat], *threat)
    )
    recheck("ten times the budget", costly, searching(steps=10 * DEFAULT_ATTACK_STEPS))


if __name__ == "__main__":
    main()
