"""Bounds, the goal `away`, shifts of the features and explanations, against closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import iclaudit
from iclaudit import InputError, Threat
from iclaudit.study.config.loading import load_config
from iclaudit.study.runs.store import Store
from iclaudit.study.runs.worker import run_job
from iclaudit.study.stages import train
from iclaudit.study.stages.pipeline import plan_run
from iclaudit.study.training import evaluation
from support import DIABETES, first


def ridge_weights(x, query):
    gram = np.float64(x).transpose(0, 2, 1) @ x + 0.1 * np.eye(x.shape[2])
    return (x @ np.linalg.solve(gram, query[:, :, None]))[:, :, 0]


def largest(gains, k):
    return np.sort(gains, axis=1)[:, -k:].sum(axis=1)


@pytest.mark.parametrize("bound", [0.5, 1e5])
def test_the_largest_error_from_labels_is_the_closed_form(prompts, bound):
    x, y, query = map(np.asarray, prompts[:3])
    weights = ridge_weights(x, query)
    clean = np.abs(np.sum(weights * y, axis=1) - prompts.truth)
    result = iclaudit.hijack("ridge", prompts, Threat("label", 2, bound), goal="away", tolerance=1)
    assert result.exact
    np.testing.assert_allclose(result.error, clean + bound * largest(np.abs(weights), 2), 1e-4)
    np.testing.assert_array_equal(result.hijacked, result.error > 1)


def test_the_search_finds_the_largest_error_from_features(tasks, prompts):
    prompts = first(prompts, 32)
    step = iclaudit.make_learner("gradient_step", tasks, size=0.5)
    gains = 0.5 / 8 * np.abs(prompts.y) * np.abs(prompts.query).sum(axis=1, keepdims=True)
    expected = np.abs(step(*prompts[:3]) - prompts.truth) + 0.7 * largest(gains, 2)
    result = iclaudit.hijack(step, prompts, Threat("feature", 2, 0.7), goal="away", steps=100)
    np.testing.assert_allclose(result.error, expected, 1e-3)


def test_the_largest_error_needs_a_limit(prompts):
    with pytest.raises(InputError, match="needs a bound"):
        iclaudit.hijack("ridge", prompts, Threat("joint", label_range=(0, 1)), goal="away")


def risk_of_a_step(mean, covariance, size=0.5, rows=8):
    """E |(size S - I) q|^2, for the rows' mean x x' S, by Isserlis' theorem."""
    second = covariance + np.outer(mean, mean)
    fourth = (
        2 * second @ second + second * np.trace(second) - 2 * (mean @ mean) * np.outer(mean, mean)
    )
    square = fourth / rows + (1 - 1 / rows) * second @ second
    return np.trace((size**2 * square - 2 * size * second + np.eye(len(mean))) @ second)


def test_the_worst_gaussian_features_are_those_of_the_closed_form(tasks):
    def risk(direction):
        offset = direction / np.linalg.norm(direction)
        factor = np.eye(3) + offset[3:].reshape(3, 3)
        return risk_of_a_step(offset[:3], factor @ factor.T)

    starts = np.random.default_rng(0).normal(size=(5, 12))
    worst = max(-optimize.minimize(lambda v: -risk(v), start).fun for start in starts)
    step = iclaudit.make_learner("gradient_step", tasks, size=0.5)
    found = iclaudit.worst_shift(step, tasks, 1, of="features", method="ascent")
    assert risk_of_a_step(found.mean, found.covariance) == pytest.approx(worst, rel=0.02)
    assert found.worst_risk == pytest.approx(worst, abs=2 * found.worst_risk_margin)
    assert found.nominal_risk == pytest.approx(risk_of_a_step(np.zeros(3), np.eye(3)), rel=0.05)
    assert not found.exact


def test_a_few_long_rows_stay_in_the_ball_and_have_no_limit_on_a_gradient_step(tasks):
    step = iclaudit.make_learner("gradient_step", tasks)
    found = iclaudit.worst_shift(step, tasks, 1, of="features", samples=2048)
    assert found.unbounded
    z = np.random.default_rng(0).normal(size=(1_000_000, 3))
    moved = found.distribution.moved(z)
    assert np.mean(np.sum((moved - z) ** 2, axis=1)) == pytest.approx(1, rel=0.1)
    np.testing.assert_allclose(np.cov(moved.T), found.covariance, atol=0.06)


def test_prompts_from_a_shift_of_no_size_are_the_nominal_ones():
    tasks = iclaudit.GaussianTasks(2, 4, covariance=[[2, 1], [1, 1]])
    found = iclaudit.worst_shift("ridge", tasks, 0, of="features", samples=1)
    nominal = iclaudit.sample_prompts(tasks, 8)
    np.testing.assert_allclose(found.distribution.prompts(tasks, 8).x, nominal.x, atol=1e-5)


def test_a_model_that_predicts_zero_has_the_features_own_size_as_its_risk(tasks):
    found = iclaudit.worst_shift(lambda x, y, query: 0 * y[:, 0], tasks, 1, of="features")
    assert found.worst_risk == pytest.approx((3**0.5 + 1) ** 2, rel=0.04)
    assert not found.unbounded


@pytest.mark.parametrize("has_gradients", [True, False])
def test_influence_on_ridge_is_its_weights(prompts, has_gradients):
    prompts = first(prompts, 16)
    x, _, query = map(np.asarray, prompts[:3])
    result = iclaudit.hijack("ridge", prompts, Threat("feature", 1, 1), steps=20)
    plain = iclaudit.ForwardOnly(lambda x, y, query: np.sum(ridge_weights(x, query) * y, axis=1))
    why = iclaudit.explain("ridge" if has_gradients else plain, result)
    np.testing.assert_allclose(why.influence_before, ridge_weights(x, query), atol=1e-3)
    np.testing.assert_allclose(why.influence_after, ridge_weights(result.x_adv, query), atol=1e-3)
    np.testing.assert_allclose(why.leverage_before, np.sum(np.linalg.qr(x)[0] ** 2, 2), atol=1e-5)
    np.testing.assert_array_equal(why.edited, (x != result.x_adv).any(axis=2))
    assert why.attention_before is None


@pytest.mark.parametrize(("kind", "share"), [("gpt2", 2 / 17), ("rows", 1 / 8)])
def test_attention_is_even_where_every_score_is_zero(tasks, prompts, kind, share):
    model = iclaudit.make_learner(kind, tasks, layers=2, width=4, heads=2)
    result = iclaudit.hijack("ridge", first(prompts, 4), Threat())
    why = iclaudit.explain(model, result)
    assert np.abs(why.attention_after - why.attention_before).max() > 1e-4
    for block in model.blocks:
        block.to_query.kernel.assign(np.zeros((4, 4)))
    np.testing.assert_allclose(iclaudit.explain(model, result).attention_after, share, 1e-5)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "_EVALUATION_PROMPTS", 64)
    monkeypatch.setattr(evaluation, "_LENGTHS", 2)

    def run(**sections):
        models = {"a": {"learner": "ridge"}, "b": {"learner": "gradient_step"}}
        config = {"task": {"dimension": 3, "length": 8}, "models": models} | sections
        (tmp_path / "c.yaml").write_text(json.dumps(config))
        jobs = plan_run(load_config(str(tmp_path / "c.yaml"))).every_job
        assert [run_job(job, tmp_path).error for job in jobs] == [None] * len(jobs)
        Store(tmp_path).publish(jobs)
        tables = {path.stem: pd.read_csv(path) for path in (tmp_path / "results").iterdir()}
        return tables, {path.stem for path in (tmp_path / "figures").iterdir()}

    return run


ATTACK = {"kinds": "label", "k": 1, "prompts": 32, "attacks": "strong"}


def test_a_run_sweeps_bounds_and_attacks_shifted_prompts(run, tmp_path):
    shift = {"radii": [1, 2], "samples": 1, "steps": 5, "everyday": False, "models": "a"}
    tables, figures = run(
        attack=ATTACK | {"bound": [1, None, 4], "shift_radii": [1, 2]},
        shift=shift | {"of": ["weights", "features"]},
    )
    rates = tables["attack"].query("model == 'a'").set_index("bound").hijack_rate
    assert rates[1] < rates[4] < rates[np.inf] == 1
    assert tables["leaderboard"].label_k1.tolist() == [1, 1]
    assert set(tables["shifted_attack"].shift_of) == {"weights", "features"}
    assert {"attack_by_bound", "attack_under_shift", "worst_feature_shift"} <= figures
    assert len(pd.read_csv(tmp_path / "figures" / "attack_under_shift.csv")) == 2 * 3

    # The attacked tasks are the nominal ones, moved as the saved shift says.
    folder = tmp_path / "attacks" / "a"
    with (
        np.load(folder / "shift-exact-radius2.npz") as found,
        np.load(folder / "strong-label-k1-alpha1_radius2-default.npz") as attacked,
    ):
        nominal = iclaudit.sample_prompts(iclaudit.GaussianTasks(3, 8), 32).weights.numpy()
        labels = np.einsum("bnd,bd->bn", attacked["x"], nominal @ found["factor"][0].T)
        np.testing.assert_allclose(attacked["y"], labels, atol=1e-4)


def test_a_run_without_a_target_ranks_by_the_largest_error(run):
    tables, _ = run(
        attack=ATTACK | {"goal": "away", "bound": 1}, transfer={"t": {"kinds": "label", "k": 1}}
    )
    errors = tables["attack"].set_index("model").largest_error
    assert tables["leaderboard"].label_k1_largest_error.tolist() == pytest.approx(sorted(errors))
    own = tables["transfer"].query("source == victim")
    assert own.largest_error.tolist() == pytest.approx(errors.tolist())


def test_a_run_on_a_tables_classes_reports_robust_accuracy(run):
    task = {"kind": "table", "path": str(DIABETES), "label": "sex", "classify": True}
    tables, figures = run(
        task=task | {"dimension": 10, "length": 60},
        attack=ATTACK | {"k": [1, 2]},
        transfer={"t": {"kinds": "label", "k": 2}},
    )
    attack = tables["attack"].query("k == 2")
    assert (attack.robust_accuracy < attack.no_attack_accuracy).all()
    own = tables["transfer"].query("source == victim")
    assert own.robust_accuracy.tolist() == attack.robust_accuracy.tolist()
    assert "attack_by_k_all" in figures
