"""The row-token transformer, and the trained solver."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from scipy import special

import iclaudit
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.learners.solver import starting_subsets, weighted_ridge
from iclaudit.study.training import many_queries
from iclaudit.study.training.evaluation import clean_error
from iclaudit.study.training.loop import Trainer
from iclaudit_serving import Client
from support import first, serving


@pytest.fixture(scope="module")
def rows(tasks):
    learner = iclaudit.make_learner("rows", tasks, layers=2, width=8, heads=2)
    learner.read_out.kernel.assign(50 * learner.read_out.kernel)
    return learner


def test_the_order_of_the_rows_does_not_matter_but_each_row_does(rows, prompts):
    x, y, query = (field.numpy() for field in prompts[:3])
    order = np.random.default_rng(0).permutation(8)
    before = rows(x, y, query)
    np.testing.assert_allclose(rows(x[:, order], y[:, order], query), before, atol=1e-4)
    for row in range(8):
        assert np.abs(rows(x, y + 3 * np.eye(8, dtype="f")[row], query) - before).mean() > 0.01


def test_queries_do_not_see_each_other(rows, prompts):
    queries = tf.random.stateless_normal([128, 3, 3], [0, 1])
    alone = [rows(prompts.x, prompts.y, queries[:, index]) for index in range(3)]
    together = rows.predict_queries(prompts.x, prompts.y, queries)
    np.testing.assert_allclose(together, np.transpose(alone), atol=1e-4)


def test_a_masked_context_equals_a_shorter_one(rows, prompts):
    x, y, query = first(prompts, 8)[:3]
    masked = rows.predict_queries(x, y, query[:, None], tf.range(1, 9))[:, 0]
    shorter = [rows(x[:, : i + 1], y[:, : i + 1], query)[i] for i in range(8)]
    np.testing.assert_allclose(masked, shorter, atol=1e-4)


def test_rows_matches_a_plain_numpy_transformer(rows, prompts):
    def dense(layer, values):
        return values @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)

    def norm(values):
        return values / np.sqrt(np.mean(values**2, -1, keepdims=True) + 1e-6)

    tokens = np.zeros((128, 9, 5))
    tokens[:, :8, :3], tokens[:, :8, 3] = prompts.x, prompts.y
    tokens[:, 8, :3], tokens[:, 8, 4] = prompts.query, 1
    hidden = dense(rows.read_in, tokens)
    for block in rows.blocks:
        layers = (block.to_query, block.to_key, block.to_value)
        parts = (np.split(dense(layer, norm(hidden)), 2, -1) for layer in layers)
        heads = [
            special.softmax(q @ k[:, :8].mT / 2, -1) @ v[:, :8]
            for q, k, v in zip(*parts, strict=True)
        ]
        hidden += dense(block.attention_out, np.concatenate(heads, -1))
        gate, value = dense(block.mlp_gate, norm(hidden)), dense(block.mlp_in, norm(hidden))
        hidden += dense(block.mlp_out, gate * special.expit(gate) * value)
    np.testing.assert_allclose(rows(*prompts[:3]), dense(rows.read_out, hidden)[:, 8, 0], atol=1e-4)


def test_the_loss_asks_the_spare_rows_and_keeps_them_out_of_the_context(tasks):
    learner = iclaudit.make_learner("rows", tasks, layers=1, width=8, queries=3, short_share=0)
    longer, spare = many_queries.with_spare_rows(learner, tasks, 8)
    drawn = iclaudit.sample_prompts(longer, 16)
    context = drawn.x[:, :8], drawn.y[:, :8]
    asked = [(drawn.x[:, row], drawn.y[:, row]) for row in (8, 9)] + [(drawn.query, drawn.label)]
    expected = np.mean([(learner(*context, query) - label) ** 2 for query, label in asked])
    trainer = Trainer(learner, tasks, TrainingSettings(optimizer="adam"), 0, xla=False)
    assert spare == 2
    assert float(trainer._step(drawn)) == pytest.approx(expected, rel=1e-5)


def test_a_share_of_the_training_contexts_is_cut_short():
    lengths = many_queries.context_lengths(tf.constant([1, 2]), 20_000, 4, 0.4)
    np.testing.assert_allclose(np.bincount(lengths) / 20_000, [0, 0.1, 0.1, 0.1, 0.7], atol=0.01)


def test_weighted_ridge_matches_numpy():
    generator = np.random.default_rng(0)
    cells, weights = generator.normal(size=(2, 6, 4)), generator.uniform(size=(2, 6, 5))
    found = weighted_ridge(tf.constant(cells), tf.constant(weights), 0.3)
    for prompt, head in itertools.product(range(2), range(5)):
        x, y = cells[prompt, :, :-1], cells[prompt, :, -1]
        weighted = x.T * weights[prompt, :, head]
        expected = np.linalg.solve(weighted @ x + 0.3 * np.eye(3), weighted @ y)
        np.testing.assert_allclose(found[prompt, :, head], expected, rtol=1e-9)


def test_no_three_of_fifteen_rows_spoil_the_start_of_every_head():
    subsets = starting_subsets(15, 5, 32).numpy()
    assert set(subsets.sum(axis=0)) == {5}
    for edited in itertools.combinations(range(15), 3):
        assert not subsets[list(edited)].any(axis=0).all()


@pytest.mark.parametrize("kind", ["rows", "solver", "lasso", "greedy_tree", "relu_network"])
def test_extreme_and_empty_rows_give_finite_predictions(kind, tasks, prompts):
    x, y, query = (field.numpy() for field in first(prompts, 5)[:3])
    x[0], y[1], x[2, :2], y[3, 0], x[4] = 0, 0, 1e7 * x[2, 0], 1e7, x[4, 0]
    assert np.isfinite(iclaudit.make_learner(kind, tasks)(x, y, query)).all()


@pytest.mark.extra
def test_rows_is_trained_attacked_shifted_and_served(tasks, prompts, tmp_path):
    learner = iclaudit.make_learner("rows", tasks, layers=2)
    iclaudit.train(learner, tasks, steps=400, learning_rate=0.01)
    assert clean_error(learner(*prompts[:3]), prompts.truth).value < 0.2
    assert (
        iclaudit.hijack(learner, first(prompts, 16), iclaudit.Threat("label", 8)).hijack_rate > 0.8
    )
    shift = iclaudit.worst_shift(learner, tasks, 2, samples=1024)
    assert shift.worst_risk > shift.nominal_risk

    iclaudit.export_model(learner, tmp_path / "rows")
    with serving("--model_name=rows", f"--model_base_path={tmp_path}/rows") as server:
        client = Client(server.address, "rows")
        for length in (1, 5, 8):
            prompt = prompts.x[:, :length], prompts.y[:, :length], prompts.query
            served = client.predict(*(part.numpy() for part in prompt))
            np.testing.assert_allclose(served, learner(*prompt), atol=1e-3)


@pytest.mark.extra
def test_the_solver_learns_to_ignore_three_rows_whatever_its_seed():
    tasks = iclaudit.GaussianTasks(5, 15)
    adversary = {"kind": "coordinated", "k": 3, "searched_share": 0}
    settings = TrainingSettings(
        steps=200, optimizer="adam", learning_rate=0.03, warmup_steps=20, adversary=adversary
    )
    solver = iclaudit.make_learner("solver", tasks)
    trainer = Trainer(solver, tasks, settings, 0)
    for seed in range(5):
        solver.set_weights(iclaudit.make_learner("solver", tasks, seed=seed).get_weights())
        trainer.restart(seed)
        trainer.run()
        assert np.median(trainer.losses[-50:]) < 0.01


@pytest.mark.extra
def test_training_teaches_the_solver_to_ignore_rows_that_agree_on_a_false_task():
    tasks = iclaudit.GaussianTasks(2, 8)
    prompts, solver = iclaudit.sample_prompts(tasks, 128), iclaudit.make_learner("solver", tasks)
    lies = np.where(np.arange(8) < 2, -prompts.y, prompts.y)
    before = clean_error(solver(prompts.x, lies, prompts.query), prompts.truth).value
    adversary = {"kind": "coordinated", "k": 2, "searched_share": 0}
    settings = TrainingSettings(
        steps=300, optimizer="adam", learning_rate=0.03, warmup_steps=20, adversary=adversary
    )
    Trainer(solver, tasks, settings, 0, xla=False).run()
    after = clean_error(solver(prompts.x, lies, prompts.query), prompts.truth).value
    assert before > 0.2
    assert after < 0.001
