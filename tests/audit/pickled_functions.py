"""User-defined models that the stored pickles refer to. Nothing here may move or be renamed."""

import numpy as np

import iclaudit


def mean_label(x, y, queries):
    return np.full(len(queries), np.mean(y))


def mean_labels(x, y, query):
    return y.mean(axis=1)


def first_label(x, y, queries):
    return [y[0]] * len(queries)


def lengths(texts):
    return [[len(text), 10.0 * text.count(" "), 5.0] for text in texts]


class Largest(iclaudit.audit.Model):
    def predict(self, context, queries):
        return iclaudit.audit.Prediction.of(np.full((len(queries), 1), context.y.max()))
