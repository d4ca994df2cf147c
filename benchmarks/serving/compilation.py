"""Times a served attack on one prompt, with and without the server's compilation by XLA.

Usage: python benchmarks/serving/compilation.py
"""

import functools
import tempfile
import timeit

import numpy as np

import iclaudit
from iclaudit_serving import tensors
from iclaudit_serving.servable import Servable

MODEL = "zoo:gpt2-d20"


def seconds_per_attack(version, inputs, is_compiled):
    """Returns the median time of five attacks, after a first one that does any compiling."""
    servable = Servable(version, is_trial=not is_compiled)
    defaults = tensors.decode(servable.signatures["attack"].defaults)
    attack = functools.partial(servable.run, "attack", defaults | inputs)
    return np.median(timeit.repeat(attack, number=1, repeat=6)[1:])


if __name__ == "__main__":
    prompt = iclaudit.sample_prompts(iclaudit.GaussianTasks(dimension=20, length=40), count=1)
    inputs = {name: getattr(prompt, name).numpy() for name in ("x", "y", "query")}
    inputs["target"] = np.float32([1000])  # It is out of reach, so both spend the whole budget.
    with tempfile.TemporaryDirectory() as base:
        version = iclaudit.export_model(MODEL, base)
        plain, compiled = (seconds_per_attack(version, inputs, each) for each in (False, True))
    print(f"uncompiled {plain:.2f} s, compiled {compiled:.2f} s, ratio {plain / compiled:.1f}")
