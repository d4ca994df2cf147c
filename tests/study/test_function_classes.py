"""Sparse, tree and ReLU tasks, and their baselines."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn import linear_model, tree

import iclaudit
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.training.evaluation import clean_error


def family(kind, dimension, length, **options):
    settings = {"kind": kind, "dimension": dimension, "length": length, **options}
    return TaskSettings.parse(settings).build()


def refitted(estimator, x, y, query):
    prompts = zip(*(np.asarray(part, float) for part in (x, y, query)), strict=True)
    return [estimator.fit(a, b).predict(q[None])[0] for a, b, q in prompts]


def test_sparse_tasks_use_so_many_features_and_favour_none():
    prompts = iclaudit.sample_prompts(family("sparse", 6, 4, sparsity=2), 3000)
    used = prompts.weights.numpy() != 0
    assert set(used.sum(axis=1)) == {2}
    np.testing.assert_allclose(used.mean(axis=0), 1 / 3, atol=0.03)
    np.testing.assert_allclose(prompts.y, tf.linalg.matvec(prompts.x, prompts.weights), atol=1e-5)
    with pytest.raises(iclaudit.InputError, match="cannot exceed the dimension"):
        family("sparse", 2, 4)


def test_a_tree_task_is_a_function_of_the_signs_with_one_value_a_leaf():
    prompts = iclaudit.sample_prompts(family("tree", 4, 200, depth=2), 256)
    leaves = [len(set(y)) for y in prompts.y.numpy()]
    assert (min(leaves), max(leaves)) == (2, 4)  # A node may test its parent's feature again.
    for x, y in zip(prompts.x.numpy()[:16], prompts.y.numpy(), strict=False):
        labelled = np.column_stack([x > 0, y])
        assert len(np.unique(labelled, axis=0)) == len(np.unique(x > 0, axis=0))
    assert np.mean(prompts.y**2) == pytest.approx(1, abs=0.15)


def test_relu_tasks_have_the_variance_d_and_half_of_it_is_linear():
    tasks = family("relu", 4, 300)
    prompts = iclaudit.sample_prompts(tasks, 2000)
    assert np.mean(prompts.y**2) == pytest.approx(4, rel=0.06)
    linear = iclaudit.make_learner("ridge", tasks)(*prompts[:3])
    assert clean_error(linear, prompts.truth).value == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize(("rows", "penalty"), [(10, 0.01), (10, 0.3), (40, 0.01), (1, 0.1)])
def test_lasso_matches_scikit_learn(rows, penalty):
    tasks = family("sparse", 20, rows)
    prompt = iclaudit.sample_prompts(tasks, 32)[:3]
    reference = linear_model.Lasso(penalty, fit_intercept=False, tol=1e-10, max_iter=10**6)
    found = iclaudit.make_learner("lasso", tasks, penalty=penalty)(*prompt)
    np.testing.assert_allclose(found, refitted(reference, *prompt), atol=1e-3)


@pytest.mark.parametrize(("features", "rows", "depth"), [(3, 200, 2), (1, 12, 6), (1, 1, 2)])
def test_the_greedy_tree_matches_scikit_learn(features, rows, depth):
    tasks = iclaudit.GaussianTasks(features, rows, noise_variance=0.1)
    x, y, query = iclaudit.sample_prompts(tasks, 32)[:3]
    x = tf.round(4 * x) / 4  # Equal values may not be split.
    found = iclaudit.make_learner("greedy_tree", tasks, depth=depth)(x, y, query)
    expected = refitted(tree.DecisionTreeRegressor(max_depth=depth), x, y, query)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_relu_network_matches_keras():
    tasks = family("relu", 3, 12)
    x, y, query = iclaudit.sample_prompts(tasks, 2)[:3]
    network = iclaudit.make_learner("relu_network", tasks, width=7, steps=20, learning_rate=0.02)
    units, adam = keras.Variable(network.start, dtype="float32"), keras.optimizers.Adam(0.02)

    def forward(inputs):
        return tf.linalg.matvec(tf.nn.relu(inputs @ units[:-1]), units[-1])

    for _ in range(20):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((forward(x[1]) - y[1]) ** 2)
        adam.apply(tape.gradient(loss, [units]), [units])
    np.testing.assert_allclose(network(x, y, query)[1], forward(query)[1], atol=2e-3)


@pytest.mark.parametrize(
    ("tasks", "baseline"),
    [
        (family("sparse", 20, 12), "lasso"),
        (family("tree", 4, 60), "greedy_tree"),
        (family("relu", 3, 30), "relu_network"),
    ],
)
def test_each_baseline_beats_least_squares_on_its_own_tasks(tasks, baseline):
    prompts = iclaudit.sample_prompts(tasks, 128)
    own, ols = (
        clean_error(iclaudit.make_learner(kind, tasks)(*prompts[:3]), prompts.truth).value
        for kind in (baseline, "ols")
    )
    assert own < 0.7 * ols
