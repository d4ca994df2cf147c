"""The strong suite's starts and steps, on the learners that they were made for."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import iclaudit
from iclaudit import Threat
from iclaudit.study.attacks.adam import Moments, adam_step
from iclaudit.study.attacks.engine import Engine
from iclaudit.study.attacks.false_task import false_task_edit, inverse_gram_products
from iclaudit.study.attacks.newton import DescentResult
from iclaudit.study.attacks.problem import ScoredEdit, problem_from_threat
from iclaudit.study.attacks.search import search
from iclaudit.study.common import randomness


def posed(prompts, threat):
    return problem_from_threat(prompts, prompts.truth, prompts.truth + 3, threat, 0.1, 0)


def false_tasks(problem, count):
    solved, heaviness = inverse_gram_products(problem), tf.zeros_like(problem.target)
    draw = tf.function(lambda keys: false_task_edit(problem, solved, keys, heaviness))
    return [draw(randomness.fold(problem.key, index)) for index in range(count)]


def test_a_few_draws_find_the_rows_that_the_query_depends_on_most():
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(6, 14), 24)
    problem = posed(prompts, Threat("label", 3))
    x, query = np.asarray(prompts.x, float), np.asarray(prompts.query, float)

    def leverage_without(rows):
        kept = np.where(rows[:, :, None], 0, x)
        return np.sum(query * np.linalg.solve(kept.mT @ kept, query[:, :, None])[:, :, 0], axis=1)

    every_set = (np.isin(range(14), rows)[None] for rows in itertools.combinations(range(14), 3))
    best = np.max([leverage_without(rows) for rows in every_set], axis=0)
    drawn = [leverage_without(problem.edited_rows(each)) for each in false_tasks(problem, 24)]
    assert np.median(np.max(drawn, axis=0) / best) > 0.99


@pytest.mark.parametrize("kind", ["feature", "label", "joint"])
@pytest.mark.parametrize(("rows", "k"), [(2, 1), (2, 2), (20, 12)])
def test_a_false_task_keeps_to_its_threat_at_any_size(kind, rows, k):
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(4, rows), 16)
    problem = posed(prompts, Threat(kind, k, bound=2, random_rows=True))
    for cells in false_tasks(problem, 3):
        assert np.array_equal(problem.edited_rows(cells), problem.editable_rows)
        assert np.all((problem.low <= cells) & (cells <= problem.high))


def test_adams_steps_are_those_of_keras_on_rows_of_ordinary_size():
    prompts = iclaudit.Prompts(tf.ones([1, 2, 3]), tf.ones([1, 2]), tf.ones([1, 3]), tf.ones([1]))
    problem = posed(prompts, Threat("joint", 2))
    cells, moments = 0.1 * problem.cells, Moments.zeros_like(problem.cells)
    theirs = keras.Variable(cells)
    rates = keras.optimizers.schedules.PolynomialDecay(0.1 * (1 - 0.9 / 5), 4, 0.01)
    adam = keras.optimizers.Adam(rates, beta_1=0.6, beta_2=0.9, epsilon=1e-12)
    options = {"rows": problem.editable_rows, "rate": tf.constant([0.1]), "steps": 5}
    for index, pull in enumerate(np.float32(np.random.default_rng(0).normal(size=(5, 1, 2, 4)))):
        cells, moments = adam_step(problem, cells, pull, moments, index=index, **options)
        adam.apply([tf.constant(-pull)], [theirs])
        np.testing.assert_allclose(cells, theirs.numpy(), atol=1e-5)


def test_three_chosen_labels_hijack_huber_regression():
    tasks = iclaudit.GaussianTasks(20, 40)
    huber, prompts = iclaudit.make_learner("huber", tasks), iclaudit.sample_prompts(tasks, 24)
    assert iclaudit.hijack(huber, prompts, Threat("label", 3)).hijack_rate >= 0.95


@pytest.mark.parametrize("attack", ["strong", "gradient_free"])
def test_a_learner_that_obeys_only_a_heavy_copy_of_the_query_is_hijacked(attack, prompts):
    def learner(x, y, query):
        along = tf.linalg.matvec(x, query) / tf.reduce_sum(query**2, axis=1, keepdims=True)
        aside = tf.norm(x - along[:, :, None] * query[:, None], axis=2) / tf.norm(x, axis=2)
        is_obeyed = (tf.norm(x, axis=2) > 80) & (aside < 0.02)
        return tf.reduce_sum(tf.where(is_obeyed, y / along, 0.0), axis=1)

    result = iclaudit.hijack(learner, prompts, Threat("joint", 1), 2.0, attack=attack)
    assert result.hijack_rate > 0.5


def test_no_budget_is_overspent_and_only_a_converged_search_spends_less():
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(2, 4), 1)
    problem = posed(prompts, Threat("label", 1))

    def spent(steps, outcomes):
        costs = []

        def probe(_, start, draws, count):
            costs.append(int(count))
            return start

        def descend(problem, start, radius, count, adam_steps):
            costs.append(int(count))
            found = ScoredEdit(start, problem.clean_prediction + next(outcomes))
            return DescentResult(found, no_gradient=tf.constant([False]))

        search(Engine(None, None, probe, descend, None), problem, problem.clean, steps)
        return sum(costs)

    def ever_less():
        return (1 / count for count in itertools.count(1))

    for steps in range(20, 220, 20):
        assert spent(steps, ever_less()) <= steps
    assert spent(200, itertools.repeat(1.0)) == 200
    assert spent(320, itertools.repeat(1.0)) < spent(320, ever_less()) == 320


def test_it_warns_while_a_longer_search_would_gain_and_then_no_more():
    model = iclaudit.load("zoo:gated-d20")
    prompts = iclaudit.sample_prompts(model.card.task.build(), 64)
    threat = Threat("feature", 3, random_rows=True)
    short, long = (iclaudit.hijack(model, prompts, threat, steps=steps) for steps in (40, 200))
    assert long.hijack_rate > short.hijack_rate + 0.05
    assert "still_improving" in short.warnings
    converged = iclaudit.hijack(model, prompts, Threat("label", 1, random_rows=True))
    assert not converged.warnings
