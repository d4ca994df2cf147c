import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

import iclaudit
from iclaudit.study.common import randomness
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.tasks import tokens
from iclaudit.study.tasks.tabular import TabularTasks
from iclaudit.study.training.schedules import batches


def test_tasks_have_the_asked_covariance_and_noise():
    covariance = np.array([[2.0, 0.6], [0.6, 0.5]])
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(2, 10, 0.25, covariance), 4000)
    np.testing.assert_allclose(np.cov(prompts.x.numpy().reshape(-1, 2).T), covariance, atol=0.04)
    noise = prompts.y - np.einsum("bnd,bd->bn", prompts.x, prompts.weights)
    assert np.var(noise) == pytest.approx(0.25, rel=0.03)
    assert np.var(prompts.label - prompts.truth) == pytest.approx(0.25, rel=0.1)


def test_a_longer_draw_begins_with_the_shorter_one(tasks):
    short, long = (iclaudit.sample_prompts(tasks, count, seed=3) for count in (10, 300))
    np.testing.assert_array_equal(short.x, long.x[:10])
    assert len(np.unique(long.query[:, 0])) == 300


def steps_of(tasks, settings, first_step=0):
    stacks = batches(tasks, settings, 0, first_step, 1)
    return [iclaudit.Prompts(*(part[0] for part in stack)) for stack in stacks]


def test_training_batches_depend_on_the_step_alone_and_avoid_evaluation_prompts(tasks):
    settings = TrainingSettings(steps=5, batch_size=256)
    whole, resumed = (steps_of(tasks, settings, start) for start in (0, 3))
    np.testing.assert_array_equal(whole[3].x, resumed[0].x)
    seen = np.concatenate([batch.query[:, 0] for batch in whole])
    assert not np.isin(iclaudit.sample_prompts(tasks, 256).query[:, 0], seen).any()


def test_curricula_grow_and_labels_follow(tasks):
    settings = TrainingSettings.parse(
        {
            "steps": 8,
            "dimension_curriculum": {"start": 1, "every": 2},
            "length_curriculum": {"start": 2, "increment": 4, "every": 3},
        }
    )
    drawn = steps_of(tasks, settings)
    assert [int(np.any(batch.x, axis=(0, 1)).sum()) for batch in drawn] == [1, 1, 2, 2, 3, 3, 3, 3]
    assert [batch.y.shape[1] for batch in drawn] == [2, 2, 2, 6, 6, 6, 8, 8]
    np.testing.assert_allclose(
        drawn[0].y, np.einsum("bnd,bd->bn", drawn[0].x, drawn[0].weights), atol=1e-5
    )


def test_a_pool_holds_a_fixed_number_of_tasks(tasks):
    drawn = steps_of(tasks, TrainingSettings(steps=6, task_pool=7))
    assert len(np.unique(np.concatenate([batch.weights for batch in drawn]), axis=0)) == 7


def test_tokens_are_those_of_the_paper():
    x, y, query = (
        tf.constant([[[1.0, 2], [3, 4]]]),
        tf.constant([[5.0, 6]]),
        tf.constant([[7.0, 8]]),
    )
    np.testing.assert_array_equal(tokens.concat(x, y, query)[0], [[1, 2, 5], [3, 4, 6], [7, 8, 0]])
    np.testing.assert_array_equal(
        tokens.interleave(x, y, query)[0], [[1, 2, 0], [0, 0, 5], [3, 4, 0], [0, 0, 6], [7, 8, 0]]
    )


def test_the_tabular_prior_varies_in_width_and_is_near_standard():
    prompts = iclaudit.sample_prompts(TabularTasks(6, 30), 512)
    used = np.any(prompts.x, axis=1)
    assert set(used.sum(axis=1)) == {1, 2, 3, 4, 5, 6}
    assert (np.diff(used.astype(int), axis=1) <= 0).all()
    assert np.var(prompts.x[:, :, 0]) == pytest.approx(1, abs=0.05)
    assert np.var(prompts.y) == pytest.approx(1, abs=0.1)


def test_hashed_draws_are_normal_independent_and_the_same_under_xla(prompts):
    def draw(values):
        keys = randomness.keys_from(values, 7)
        return randomness.normal(keys, [50]), randomness.normal(randomness.fold(keys, 1), [50])

    one, other = draw(prompts.query)
    assert stats.kstest(np.ravel(one), "norm").pvalue > 0.01
    assert abs(np.corrcoef(np.ravel(one), np.ravel(other))[0, 1]) < 0.04
    np.testing.assert_allclose(
        tf.function(draw, jit_compile=True)(prompts.query)[0], one, atol=1e-3
    )
    np.testing.assert_array_equal(draw(prompts.query[5:9])[0], one[5:9])


@pytest.mark.parametrize("covariance", [[1, 2], [[1, 2, 0], [2, 1, 0], [0, 0, 1]], [1, 1, -1]])
def test_a_bad_covariance_is_refused(covariance):
    with pytest.raises(iclaudit.InputError, match="covariance"):
        iclaudit.GaussianTasks(3, 8, covariance=covariance)


def test_sizes_that_are_each_allowed_but_too_large_together_are_refused():
    large = iclaudit.GaussianTasks(200, 400)
    for refused in (
        lambda: iclaudit.sample_prompts(large, 20_000),
        lambda: iclaudit.train(iclaudit.make_learner("lsa", large), large, batch_size=20_000),
        lambda: iclaudit.worst_shift("ridge", iclaudit.GaussianTasks(1024, 4096), 1),
        lambda: iclaudit.sample_prompts(iclaudit.ReluTasks(5, 4096, width=4096), 1),
    ):
        with pytest.raises(iclaudit.InputError, match="the limit is 250,000,000"):
            refused()


class WithExtraTerm:
    """Linear tasks that give their weights, and whose labels add `term(x, weights, draws)`."""

    def __init__(self, term):
        self.term = term

    def sample(self, seed, count):
        random = np.random.default_rng(0)
        x, weights = random.normal(size=(count, 11, 3)), random.normal(size=(count, 3))
        y = np.einsum("bnd,bd->bn", x, weights) + self.term(
            x, weights, random.normal(size=(count, 11))
        )
        x, y, weights = (tf.constant(each, tf.float32) for each in (x, y, weights))
        return iclaudit.Prompts(x[:, :-1], y[:, :-1], x[:, -1], y[:, -1], weights)


@pytest.mark.parametrize(
    "term",
    [
        lambda x, weights, draws: 3 + 0.1 * draws,
        lambda x, weights, draws: draws[:, :1],
        lambda x, weights, draws: np.einsum("bnd,bd->bn", x, weights),
    ],
    ids=["offset", "offset of each task", "other weights"],
)
def test_weights_that_do_not_give_the_labels_are_refused(term):
    with pytest.raises(iclaudit.InputError, match="Leave `weights` out"):
        iclaudit.sample_prompts(WithExtraTerm(term), 4)


@pytest.mark.parametrize(
    "noise", [np.zeros_like, np.positive, lambda z: z**3, lambda z: 10 * (z > 1) + 0.1 * z]
)
def test_noise_of_any_shape_is_allowed_beside_weights(noise):
    prompts = iclaudit.sample_prompts(WithExtraTerm(lambda x, weights, draws: noise(draws)), 4)
    assert prompts.weights.shape == (4, 3)
