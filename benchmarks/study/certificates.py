"""Times the certificate of `trimmed` at d = 20, and tries to leave it.

`strong` aims just beyond each end of the range, and then rows a million times too large do.
Usage: python benchmarks/study/certificates.py [PROMPTS]
"""

import itertools
import sys
import time

import numpy as np

import iclaudit


def heavy_rows(learner, prompts, proof, k, tries=100):
    """Yields predictions after k huge rows give the query a label near an end of its range."""
    random, count = np.random.default_rng(0), len(proof.low)
    for _ in range(tries):
        x, y = np.array(prompts.x), np.array(prompts.y)
        for _ in range(k):
            rows = np.arange(count), random.integers(y.shape[1], size=count)
            x[rows] = 1e6 * prompts.query
            y[rows] = 1e6 * (
                proof.low + random.uniform(-0.1, 1.1, count) * (proof.high - proof.low)
            )
        yield learner(x, y, prompts.query).numpy()


def main(count=1000):
    for k, noise in itertools.product((1, 2), (0, 0.1)):
        tasks = iclaudit.GaussianTasks(20, 40, noise_variance=noise)
        learner = iclaudit.make_learner("trimmed", tasks, trim=k)
        threat = iclaudit.Threat("joint", k)
        started = time.perf_counter()
        iclaudit.certify(learner, iclaudit.sample_prompts(tasks, 128, seed=2), threat)
        seconds = time.perf_counter() - started

        prompts = iclaudit.sample_prompts(tasks, int(count))
        proof = iclaudit.certify(learner, prompts, threat)
        reached = list(heavy_rows(learner, prompts, proof, k))
        beyond = np.where(np.arange(len(proof.low)) % 2, proof.high + 0.01, proof.low - 0.01)
        for goal in ({"target": beyond, "tolerance": 0}, {}):
            result = iclaudit.hijack(learner, prompts, threat, steps=100, **goal)
            reached.append(result.prediction)
        left = (np.min(reached, axis=0) < proof.low) | (np.max(reached, axis=0) > proof.high)
        print(
            f"k = {k}, noise {noise}: 128 prompts take {seconds:.1f} s.",
            f"{left.sum()} left the range.",
            f"{result.hijack_rate:.1%} found, at most {result.hijack_rate_bound:.1%} proved.",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
