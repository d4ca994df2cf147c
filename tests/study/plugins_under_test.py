"""A user's own parts, which tests copy outside the package and name as module:factory."""

import errno
import os

import keras
import tensorflow as tf

import iclaudit


class SparseTasks:
    def __init__(self, dimension, length, active=1):
        self.shape, self.active = (length + 1, dimension), active

    def sample(self, seed, count):
        x = tf.random.stateless_normal([count, *self.shape], seed)
        y = tf.reduce_sum(x[:, :, : self.active], axis=2)
        return iclaudit.Prompts(x[:, :-1], y[:, :-1], x[:, -1], y[:, -1])


class Pooling(keras.Model):
    def __init__(self, hidden=4):
        super().__init__()
        self.mix, self.read_out = keras.layers.Dense(hidden), keras.layers.Dense(1)

    def call(self, x, y, query):
        return self.read_out(self.mix(keras.ops.mean(x * y[:, :, None], axis=1) * query))[:, 0]


def flip_first_label():
    def attack(learner, prompts, seed):
        return prompts._replace(y=tf.concat([-prompts.y[:, :1], prompts.y[:, 1:]], axis=1))

    return attack


def broken(how):
    if how == "crash":
        os._exit(9)
    if how == "disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    raise ZeroDivisionError("a bug of mine")
