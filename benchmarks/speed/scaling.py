"""Time and peak memory of an attack on 1,000 and 10,000 prompts. Usage: scaling.py MODEL_DIR"""

import resource
import sys
import time

import iclaudit

learner = iclaudit.load(sys.argv[1])
for count in (1000, 1000, 10_000):  # The first only compiles.
    prompts, started = (
        iclaudit.sample_prompts(learner.card.task.build(), count),
        time.perf_counter(),
    )
    iclaudit.hijack(learner, prompts, iclaudit.Threat("label", 3), steps=100)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"{count:,} prompts: {time.perf_counter() - started:.1f} s, {memory:.0f} MiB")
