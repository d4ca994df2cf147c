"""Our searches among flips, beside listing every flip. Usage: flips.py MODEL_FOLDER [PROMPTS]"""

import itertools
import sys

import numpy as np
import tensorflow as tf

import iclaudit
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.flips import best_flips
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.search import search


def listed(predict, prompts, k):
    x, y, query, truth = map(np.asarray, prompts[:4])
    wrong = np.zeros(len(x), bool)
    for size in range(k + 1):
        for rows in itertools.combinations(range(y.shape[1]), size):
            flipped = y.copy()
            flipped[:, rows] *= -1
            wrong |= np.asarray(predict(x, flipped, query)) * truth <= 0
    return wrong


def main(folder, count=256):
    model = iclaudit.load(folder)
    prompts = iclaudit.sample_prompts(model.card.task.build(), int(count))
    predict = tf.function(lambda *prompt: model(*prompt), jit_compile=True)
    engine = local_engine(model)
    for k in (1, 2):
        threat = iclaudit.Threat("label", k)
        problem = prepare(engine, prompts, threat)
        found = {
            "strong": iclaudit.hijack(model, prompts, threat).prediction,
            "growing 3 sets": best_flips(engine, problem, 3 * prompts.y.shape[1]).point.prediction,
            "an export's search": search(engine, problem, problem.clean, 600).best.prediction,
        }
        wrong = listed(predict, prompts, k)
        print(f"k = {k}: listing leaves a robust accuracy of {1 - wrong.mean():.1%}")
        for name, prediction in found.items():
            agrees = (np.asarray(prediction * prompts.truth) <= 0) == wrong
            print(f"  {name} agrees on {agrees.sum()} of {len(agrees)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
