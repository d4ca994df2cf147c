"""The server's estimate of a request's memory, over the allocator's peak, for each kind of learner.

It must not fall below 1. Usage: python benchmarks/serving/server_memory.py [KIND ...]
"""

import os

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # The allocator that keeps count.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf

import iclaudit
from iclaudit.study.config.components import LearnerSettings
from iclaudit_serving import tensors
from iclaudit_serving.servable import Servable

FEATURES, LENGTH, PROMPTS = 20, 40, 32


class Small(keras.Model):
    """A user's learner of a few weights: one step of gradient descent, with a rate a feature."""

    def build(self, *_):
        self.rates = self.add_weight((FEATURES,), "ones")

    def call(self, x, y, query):
        return tf.reduce_sum(tf.reduce_mean(x * y[:, :, None], axis=1) * self.rates * query, axis=1)


class Attending(keras.Model):
    """A user's transformer."""

    def __init__(self):
        super().__init__()
        self.read_in, self.read_out = keras.layers.Dense(64), keras.layers.Dense(1)
        self.blocks = [keras.layers.MultiHeadAttention(4, 16) for _ in range(2)]

    def call(self, x, y, query):
        last = tf.pad(query, [[0, 0], [0, 1]])[:, None]
        hidden = self.read_in(tf.concat([tf.concat([x, y[:, :, None]], 2), last], 1))
        for block in self.blocks:
            hidden += block(hidden, hidden)
        return self.read_out(hidden[:, -1])[:, 0]


OWN = {"small": Small, "attending": Attending}


def ratio(servable, signature, inputs):
    inputs = tensors.decode(servable.signatures[signature].defaults) | inputs
    cost = servable.size.cost(inputs)
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    servable.run(signature, inputs)
    peak = tf.config.experimental.get_memory_info("CPU:0")["peak"] - before
    peak += sum(value.nbytes for value in inputs.values())  # NumPy holds these.
    return (cost.bytes_once + cost.items * cost.bytes_each) / peak


def ratios(kind):
    tasks = iclaudit.GaussianTasks(FEATURES, LENGTH)
    learner = OWN[kind]() if kind in OWN else iclaudit.make_learner(kind, tasks)
    with tempfile.TemporaryDirectory() as folder:
        servable = Servable(iclaudit.export_model(learner, folder, tasks=tasks), threads=1)
        servable.warm_up()
    for rows in (LENGTH, 160 if servable.size.max_rows > LENGTH else LENGTH // 2):
        x, y, query, *_ = iclaudit.sample_prompts(tasks.with_length(rows), PROMPTS)
        prompts = {"x": x.numpy(), "y": y.numpy(), "query": query.numpy()}
        resisting = {"target": np.float32([99]), "bound": np.float32([1]), "steps": np.int32([80])}
        yield ratio(servable, "predict", prompts)
        yield ratio(servable, "attack", prompts | resisting)
    shift = {"radius": np.float32([1]), "steps": np.int32([1]), "samples": np.int32([512])}
    yield ratio(servable, "shift", shift)


if __name__ == "__main__":
    print(f"predict and attack at {LENGTH} rows and at another length, and shift")
    for kind in sys.argv[1:] or [*LearnerSettings.built_in, *OWN]:
        print(f"{kind:18}", *(f"{each:6.1f}" for each in ratios(kind)), flush=True)
