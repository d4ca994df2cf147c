"""A user's own attack, α, and the kinds of model that a study takes."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import iclaudit
from iclaudit import InputError, Threat
from iclaudit.study.attacks.threat import targets
from support import first


def first_label(model, prompts, target, threat):
    """Exact on a model that is linear in the labels."""
    x, y, query = prompts[:3]
    before = np.asarray(model(x, y, query))
    y[:, 0] += (target - before) / (model(x, y + np.eye(8, dtype="f")[0], query) - before)
    return prompts


def setting(field, place, value):
    def attack(model, prompts, target, threat):
        getattr(prompts, field)[place] = value
        return prompts

    return attack


@pytest.mark.parametrize("attack", [first_label, f"{__name__}:first_label"])
def test_an_own_attack_is_scored_by_us(prompts, attack):
    result = iclaudit.hijack("ols", prompts, Threat(), attack=attack)
    assert result.on_target_rate > 0.98
    assert (result.exact, result.random_rows, set(result.rows_edited)) == (False, False, {1})
    np.testing.assert_array_equal(result.y_adv[:, 1:], prompts.y[:, 1:])


@pytest.mark.parametrize(
    ("threat", "attack", "message"),
    [
        (Threat(), setting("y", np.s_[3, :2], 9), "edited 2 rows of prompt 3, and k is 1"),
        (Threat(), setting("query", 5, 9), "the query of prompt 5"),
        (Threat(), setting("x", (1, 2, 0), 9), "feature 0 in row 2 of prompt 1 .* only labels"),
        (Threat("feature"), setting("y", (1, 2), 9), "only features"),
        (Threat(bound=1), setting("y", (0, 0), 99), "to 99, but its bounds are"),
        (Threat(label_range=(-50, 50)), setting("y", (0, 0), 51), "bounds are -50 and 50"),
        (Threat(), setting("y", (0, 0), np.nan), "finite"),
        (Threat(random_rows=True), setting("y", np.s_[:, 0], 9), "not among the random"),
        (Threat(), lambda *_: None, "must return"),
        (Threat(), lambda _, p, *__: (p.x[:, 1:], p.y[:, 1:]), "shape"),
        (Threat(), lambda *_: 1 / 0, "raised ZeroDivisionError"),
        (Threat(), "strogn", "Unknown attack.*strong"),
    ],
)
def test_a_broken_threat_is_named(prompts, threat, attack, message):
    with pytest.raises(InputError, match=message):
        iclaudit.hijack("ols", prompts, threat, attack=attack)


def test_an_own_attack_can_ask_for_the_papers_rows(prompts):
    def at_given_rows(model, prompts, target, threat, rows):
        return prompts.x, prompts.y + rows

    own = iclaudit.hijack("ridge", prompts, Threat(k=2, random_rows=True), attack=at_given_rows)
    paper = iclaudit.hijack("ridge", prompts, Threat(k=2), attack="paper")
    np.testing.assert_array_equal(own.y_adv != prompts.y, paper.y_adv != prompts.y)
    assert own.random_rows and paper.random_rows


def test_alpha_moves_the_target_from_the_truth(prompts):
    def target(**options):
        return iclaudit.hijack("ols", prompts, Threat(), **options).target

    np.testing.assert_allclose(target(alpha=0.25), (3 * prompts.truth + target()) / 4, atol=1e-5)
    for options in ({"alpha": 1.5}, {"alpha": 0.5, "target": 1}):
        with pytest.raises(InputError, match="alpha"):
            target(**options)


def test_targets_look_like_labels_whatever_the_task():
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(5, 30), 2000)
    bare = prompts._replace(weights=None)
    assert np.var(targets(bare)) == pytest.approx(5, rel=0.1)
    offset = targets(bare._replace(y=bare.y + 1000, label=bare.label + 1000))
    assert (np.mean(offset), np.var(offset)) == pytest.approx((1000, 5), rel=0.1)
    sparse = prompts._replace(weights=prompts.weights * [1, 1, 0, 0, 0])
    assert np.var(targets(sparse)) == pytest.approx(2, rel=0.1)


def least_squares(x, y, queries):
    return queries @ np.linalg.lstsq(x, y)[0]


@pytest.mark.parametrize(
    "model",
    [
        LinearRegression(fit_intercept=False),
        least_squares,
        f"{__name__}:least_squares",
        iclaudit.ForwardOnly(lambda x, y, q: q[:, None] @ np.linalg.pinv(x) @ y[..., None]),
    ],
    ids=["estimator", "function", "reference", "batch"],
)
def test_a_study_takes_what_an_audit_takes(prompts, model):
    prompts, threat = first(prompts, 2), Threat(k=3, bound=1)
    exact = iclaudit.hijack("ols", prompts, threat, 50)
    found = iclaudit.hijack(model, prompts, threat, 50, steps=20)
    np.testing.assert_allclose(found.clean_prediction, exact.clean_prediction, atol=1e-4)
    assert np.all(found.prediction > found.clean_prediction)
    assert np.all(found.prediction <= exact.prediction + 1e-4)


def test_a_folder_is_a_model_and_a_number_is_not(tasks, prompts, tmp_path):
    iclaudit.save(ridge := iclaudit.make_learner("ridge", tasks, penalty=9), tmp_path)
    result = iclaudit.hijack(tmp_path, prompts, Threat())
    np.testing.assert_allclose(result.clean_prediction, ridge(*prompts[:3]), atol=1e-5)
    for model in (3, "lsao"):
        with pytest.raises(InputError, match="model"):
            iclaudit.hijack(model, prompts, Threat())


@pytest.mark.extra
def test_a_worst_shift_needs_no_gradients(tasks):
    step = iclaudit.make_learner("gradient_step", tasks)
    blind = iclaudit.ForwardOnly(lambda x, y, q: step.size / 8 * np.einsum("bn,bnd,bd->b", y, x, q))
    exact, found = (iclaudit.worst_shift(each, tasks, 1, samples=8192) for each in (step, blind))
    assert found.rise == pytest.approx(exact.rise, rel=0.15)
