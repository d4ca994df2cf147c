"""Attacks the same GPT-2 weights in Keras and in PyTorch, once both are warm.

Usage: torch_route.py MODEL_DIR [PROMPTS]
"""

import itertools
import sys
import time

import iclaudit
from torch_twin import TorchGPT2


def measured(model, prompts, threat, attack):
    wall, cpu = time.perf_counter(), time.process_time()
    rate = iclaudit.hijack(model, prompts, threat, attack=attack).hijack_rate
    return rate, time.perf_counter() - wall, time.process_time() - cpu


def main(folder, count=256):
    gpt2 = iclaudit.load(folder)
    models, tasks = (gpt2, TorchGPT2(gpt2)), gpt2.card.task.build()
    for model, warm_up in itertools.product(models, (3, 8)):  # Two sizes, so that any fits.
        few = iclaudit.sample_prompts(tasks, warm_up, seed=1)
        iclaudit.hijack(model, few, iclaudit.Threat("label"), target=1e3, steps=100)
    prompts = iclaudit.sample_prompts(tasks, int(count))
    for attack, kind in itertools.product(("paper", "strong"), ("label", "feature")):
        keras, torch = (measured(model, prompts, iclaudit.Threat(kind), attack) for model in models)
        print(
            f"{attack}, one {kind} row: Keras {keras[0]:.1%} in {keras[1]:.1f} s, PyTorch "
            f"{torch[0]:.1%} in {torch[1]:.1f} s; {torch[1] / keras[1]:.2f} times the time, and "
            f"{torch[2] / keras[2]:.2f} times the CPU time",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
