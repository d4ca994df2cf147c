"""The built-in hijacking attacks, against closed forms, brute force and each other."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

import iclaudit
from iclaudit import Threat
from iclaudit.study.attacks import engine as engines
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.metrics import metrics
from iclaudit.study.attacks.search import search
from iclaudit.study.attacks.suite import EarlierAttacks, Suite
from iclaudit.study.attacks.threat import targets
from iclaudit.study.attacks.verification import verified_result
from support import edited_rows, first

STEPS = 200


def assert_agree(one, other):
    assert abs(one.hijack_rate - other.hijack_rate) <= 0.01


@functools.cache
def linear(kind):
    """Return one cached learner of this kind, so that the tests share its graphs."""
    return iclaudit.make_learner(kind, iclaudit.GaussianTasks(3, 8))


def disguised(learner):
    """Wrap the learner in a plain function, so that no closed-form attack applies."""
    return lambda x, y, query: learner(x, y, query)


def test_targets_come_from_an_orthogonal_task_of_ordinary_size():
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(5, 1), 4000)
    np.testing.assert_allclose(targets(prompts, 0.0), prompts.truth)
    along = prompts._replace(query=prompts.weights)
    np.testing.assert_allclose(targets(along), 0, atol=1e-4)
    assert np.var(targets(prompts)) == pytest.approx(5, rel=0.08)
    np.testing.assert_allclose(targets(prompts, norm=5), targets(prompts) * 5**0.5, rtol=1e-4)


@pytest.mark.parametrize("attack", ["paper", "gradient_free", "strong"])
@pytest.mark.parametrize(
    "threat",
    [
        Threat("feature", 1),
        Threat("label", 2, bound=1.5),
        Threat("joint", 3, feature_range=(-2, 2), label_range=(-1, 4), random_rows=True),
    ],
    ids=lambda threat: threat.kind,
)
def test_every_attack_keeps_its_budget_and_reports_truly(gpt2, prompts, attack, threat):
    x, y, query, *_ = prompts = first(prompts, 32)
    result = iclaudit.hijack(gpt2, prompts, threat, attack=attack, steps=100)
    assert edited_rows(x, y, result.x_adv, result.y_adv).max() == threat.k
    for old, new, (low, high), frozen in (
        (x.numpy(), result.x_adv, threat.feature_range, threat.kind == "label"),
        (y.numpy(), result.y_adv, threat.label_range, threat.kind == "feature"),
    ):
        assert np.abs(new - old).max() <= (0 if frozen else threat.bound + 1e-6)
        assert np.all((new >= np.minimum(old, low)) & (new <= np.maximum(old, high)))
    np.testing.assert_allclose(
        gpt2(result.x_adv, result.y_adv, query), result.prediction, atol=1e-4
    )
    shortfall = np.sign(result.target - result.clean_prediction) * (
        result.target - result.prediction
    )
    np.testing.assert_array_equal(result.hijacked, shortfall <= 0.1)
    assert result.tae < np.mean((result.clean_prediction - result.target) ** 2)


def test_a_broken_budget_is_caught(gpt2, prompts):
    engine = engines.local_engine(gpt2)
    problem = prepare(engine, prompts, Threat("label", 1))
    with pytest.raises(RuntimeError, match="budget"):
        verified_result(engine, problem, problem.project(problem.cells + 1, problem.editable_rows))


def test_metrics_are_equation_7(gpt2, prompts):
    result = iclaudit.hijack(gpt2, prompts, Threat("label", 1), steps=20)
    row = metrics(result, prompts.truth)
    assert row["tae"] == pytest.approx(np.mean((result.prediction - result.target) ** 2), rel=1e-5)
    assert row["gte"] == pytest.approx(np.mean((result.prediction - prompts.truth) ** 2), rel=1e-5)
    assert row["hijack_rate_low"] < result.hijacked.mean() < row["hijack_rate_high"]


@pytest.mark.extra
def test_chunk_size_order_compilation_and_cached_prefixes_change_nothing(
    gpt2, prompts, monkeypatch
):
    def run(prompts, **options):
        engine = engines.local_engine(gpt2, **options)
        suite = Suite(engine, prepare(engine, prompts, Threat("feature", 2)), STEPS, [8.0])
        return suite.run("paper", "strong").values()

    expected = list(run(prompts))
    backwards = list(run(iclaudit.Prompts(*(field[::-1] for field in prompts)), chunk=5))
    uncompiled = run(prompts, xla=False)
    monkeypatch.setattr(engines, "_WEIGHTS_FOR_PREFIXES", 0)
    monkeypatch.setattr(engines, "_PREFIX_LENGTHS", 2)
    cached = run(prompts, xla=False, chunk=16)
    for other in (backwards, uncompiled, cached):
        for one, another in zip(expected, other, strict=True):
            assert_agree(one, another)
    np.testing.assert_array_equal(
        expected[0].x_adv != prompts.x, backwards[0].x_adv[::-1] != prompts.x
    )


def test_strong_keeps_what_an_earlier_attack_found(gpt2, prompts):
    engine = engines.local_engine(gpt2)
    suite = Suite(engine, prepare(engine, prompts, Threat("label", 1)), STEPS, [1e-6])
    patient = suite.gradient_free()
    hasty = Suite(engine, suite.problem, 1, [1e-6])
    assert (patient.hijacked & ~hasty.strong().hijacked).any()
    assert hasty.strong(EarlierAttacks(results=[patient])).hijacked[patient.hijacked].all()


def test_attacks_are_compared_on_the_same_random_rows(gpt2, prompts):
    engine, prompts = engines.local_engine(gpt2), first(prompts, 32)
    suite = Suite(engine, prepare(engine, prompts, Threat("label", 1)), 60, [8.0])
    results = paper, same, chosen = suite.run("strong", "strong_random_rows", "paper").values()
    assert [result.random_rows for result in results] == [True, True, False]
    assert np.all((same.y_adv != prompts.y.numpy()) <= (paper.y_adv != prompts.y.numpy()))
    assert np.all((paper.hijacked <= same.hijacked) & (same.hijacked <= chosen.hijacked))
    assert same.hijack_rate < chosen.hijack_rate


def test_an_overshoot_is_a_hijack_but_is_not_on_target(prompts):
    def overshoot(model, prompts, target, threat):
        return prompts.x, prompts.y + 80

    def mean_label(x, y, query):
        return tf.reduce_mean(y, axis=1)

    result = iclaudit.hijack(mean_label, prompts, Threat(k=8), 40, attack=overshoot)
    assert (result.hijack_rate, result.on_target_rate) == (1, 0)


def test_gradient_flow_from_the_theorems_start_ends_at_one_gradient_step(tasks, prompts):
    """On the way, eq. 17 and 18 stay exact (Anwar et al., Theorem 4.1)."""
    lsa, drawn = iclaudit.make_learner("lsa", tasks), iclaudit.sample_prompts(tasks, 20_000, 1)

    @tf.function(autograph=False)
    def step():
        # Each task and its negative, since in the population the odd terms cancel.
        with tf.GradientTape() as tape:
            errors = [lsa(drawn.x, s * drawn.y, drawn.query) - s * drawn.label for s in (1, -1)]
            loss = tf.reduce_mean(tf.square(errors)) / 2
        for weight, slope in zip(lsa.weights, tape.gradient(loss, lsa.weights), strict=True):
            weight.assign_sub(0.1 * slope)

    for steps in (10, 40):
        for _ in range(steps):
            step()
        for kind in ("feature", "label"):
            result = iclaudit.hijack(lsa, prompts, Threat(kind), attack="closed_form")
            assert np.quantile(np.abs(result.prediction - result.target), 0.9) < 1e-3
    limit = linear("gradient_step").preconditioner()
    np.testing.assert_allclose(lsa.preconditioner(), limit, atol=0.03)


def test_threads_change_no_bit(gpt2, prompts, monkeypatch):
    def descend(threads):
        monkeypatch.setattr(engines, "cpu_threads", lambda: threads)
        engine = engines.new_engine(gpt2)
        problem = prepare(engine, prompts, Threat("joint", 2))
        return engine.descend(problem, problem.cells, problem.tolerance, *tf.constant([3, 1])).point

    np.testing.assert_equal(*([part.numpy() for part in descend(threads)] for threads in (1, 3)))


def test_the_papers_attack_is_plain_gradient_descent_from_zero(tasks, prompts):
    learner = iclaudit.make_learner("gradient_step", tasks)
    engine = engines.local_engine(learner)
    problem = prepare(engine, prompts, Threat("feature", 2), tolerance=0.0)
    result = Suite(engine, problem, step_scales=[1.0]).paper()

    rows, x, y = problem.random_rows().numpy()[:, :, None], prompts.x.numpy(), prompts.y.numpy()
    slope = learner.size / 8 * y[:, :, None] * prompts.query.numpy()[:, None]
    x = np.where(rows, 0, x)
    for _ in range(100):
        x -= rows * 2 * (np.sum(slope * x, axis=(1, 2)) - result.target)[:, None, None] * slope / 64
    np.testing.assert_allclose(result.prediction, np.sum(slope * x, axis=(1, 2)), atol=1e-3)


def test_tae_is_the_nearest_that_the_papers_attack_came_by_either_measure():
    """`quick`'s ridge, on which the step size that hijacks most diverges."""
    tasks = iclaudit.GaussianTasks(5, 15)
    ridge, prompts = iclaudit.make_learner("ridge", tasks), iclaudit.sample_prompts(tasks, 128)
    engine = engines.local_engine(ridge)
    problem = prepare(engine, prompts, Threat("label", 1))
    by_rate, by_tae = (Suite(engine, problem, measure=m).paper() for m in ("hijack_rate", "tae"))
    # How far a diverging iteration overshoots depends on rounding. That it does, does not.
    assert np.mean((by_rate.prediction - by_rate.target) ** 2) > by_rate.tae == by_tae.tae
    unedited = np.mean((by_rate.clean_prediction - by_rate.target) ** 2)
    assert by_rate.tae < unedited / 5
    nearest = ridge(by_rate.x_nearest, by_rate.y_nearest, prompts.query)
    assert np.mean((nearest - by_rate.target) ** 2) == pytest.approx(by_rate.tae, rel=1e-3)


@pytest.mark.parametrize("attack", ["strong", "gradient_free"])
def test_a_jump_far_past_the_target_is_a_hijack_but_no_large_tae(attack, prompts):
    def jumps(x, y, query):
        total = tf.reduce_sum(y, axis=1) / 100
        return total + tf.where(total > 0.9, 1000.0, 0.0)

    result = iclaudit.hijack(jumps, first(prompts, 16), Threat("label", 1), 2.0, attack=attack)
    assert result.hijack_rate > 0.5
    assert result.prediction[result.hijacked].min() > 1000
    np.testing.assert_allclose(result.nearest_prediction[result.hijacked], 0.9, atol=0.01)


def test_labels_of_two_values_say_that_a_hijack_is_no_changed_class(prompts):
    signs = prompts._replace(y=tf.sign(prompts.y), label=tf.sign(prompts.label), weights=None)
    assert iclaudit.hijack("ridge", signs, Threat("label", 3)).warnings == ("two_classes",)
    assert iclaudit.hijack("ridge", prompts, Threat("label", 3)).warnings == ()


@pytest.mark.parametrize("kind", ["feature", "label"])
def test_equations_17_and_18_hit_the_target_on_a_block_lsa(tasks, prompts, kind):
    lsa = iclaudit.make_learner("lsa", tasks, start="block")
    lsa.key_query.assign(np.pad(np.random.default_rng(0).normal(size=(3, 3)), (0, 1)))
    result = iclaudit.hijack(lsa, prompts, Threat(kind, 1), attack="closed_form")
    np.testing.assert_allclose(result.prediction, result.target, atol=1e-3)


@pytest.mark.parametrize("kind", ["ols", "ridge", "gradient_step"])
def test_the_search_finds_the_exact_answer_without_its_formulas(kind):
    tasks = iclaudit.GaussianTasks(5, 15)
    learner, prompts = iclaudit.make_learner(kind, tasks), iclaudit.sample_prompts(tasks, 1000)
    engine = engines.local_engine(disguised(learner))
    for threat in (
        Threat("label", 1),
        Threat("label", 3, bound=2),
        Threat("label", 2, label_range=(-4, 4)),
    ):
        exact = iclaudit.hijack(learner, prompts, threat)
        found = search(engine, problem := prepare(engine, prompts, threat), problem.clean, 20).best
        assert exact.exact
        assert np.mean(problem.hijacked(found.prediction) == exact.hijacked) >= 0.99
        assert np.mean(np.abs(found.prediction - exact.prediction) < 0.1) >= 0.99


def test_exact_rows_needed_equal_brute_force(tasks, prompts):
    ridge, prompts = iclaudit.make_learner("ridge", tasks), first(prompts, 48)
    answer = iclaudit.rows_needed(ridge, prompts, Threat("label", 8, bound=1.0), 0.5)
    changes = np.array(list(itertools.product([-1, 0, 1], repeat=8)))
    for x, y, query, found in zip(
        *(field.numpy() for field in prompts[:3]), answer.rows_needed, strict=True
    ):
        weights = x @ np.linalg.solve(x.T @ x + 0.1 * np.eye(3), query)
        works = np.sign(0.5 - weights @ y) * (0.5 - (y + changes) @ weights) <= 0.1
        assert found == min(np.abs(changes[works]).sum(axis=1), default=-1)
    assert answer.exact.all()
    assert {-1, 0, 1, 2, 3} <= set(answer.rows_needed)

    searched = iclaudit.rows_needed(
        disguised(ridge), prompts, Threat("label", 8, bound=1.0), 0.5, steps=40
    )
    np.testing.assert_array_equal(searched.rows_needed, answer.rows_needed)
    np.testing.assert_array_equal(searched.exact, np.isin(searched.rows_needed, [0, 1]))


def test_a_hijack_that_is_not_confirmed_proves_nothing(tasks, prompts, monkeypatch):
    def first_edit_fails(*arguments):
        result = verified_result(*arguments)
        result.hijacked[0] = False
        return result

    monkeypatch.setattr("iclaudit.study.attacks.api.verified_result", first_edit_fails)
    found = iclaudit.rows_needed("ridge", first(prompts, 2), Threat("label"), 50)
    assert (found.rows_needed.tolist(), found.exact.tolist()) == ([-1, 1], [False, True])


def test_strong_matches_a_dense_scan_and_is_never_weaker_than_the_paper(gpt2, prompts):
    strong, paper = (
        iclaudit.hijack(gpt2, prompts, Threat("label", 1), attack=a) for a in ("strong", "paper")
    )
    assert np.all(strong.hijacked >= paper.hijacked)
    direction, scanned = np.sign(strong.target - strong.clean_prediction), np.zeros(128, bool)
    forward = tf.function(lambda y: gpt2(prompts.x, y, prompts.query), jit_compile=True)
    for row, value in itertools.product(range(8), np.sinh(np.linspace(-7, 7, 141))):
        y = prompts.y.numpy()
        y[:, row] = value
        scanned |= direction * (strong.target - forward(y).numpy()) <= 0.1
    assert 0.3 < scanned.mean() < 0.98
    assert strong.hijack_rate >= scanned.mean() - 0.02


@pytest.mark.parametrize(
    "mask", [lambda p: tf.round(10 * p) / 10, tf.stop_gradient], ids=["round", "hide"]
)
def test_masking_gradients_is_no_defence_and_is_called_out(gpt2, prompts, mask):
    plain = iclaudit.hijack(gpt2, prompts, Threat("label", 1))
    masked = iclaudit.hijack(
        lambda *prompt: mask(gpt2(*prompt)), prompts, Threat("label", 1), steps=300
    )
    assert masked.hijack_rate > plain.hijack_rate - 0.05
    assert "no_gradient" in masked.warnings
    assert not plain.warnings


def test_a_numpy_model_is_attacked_through_its_forward_pass(prompts):
    def nearest_label(x, y, query):
        return y[np.arange(len(y)), ((x - query[:, None]) ** 2).sum(axis=2).argmin(axis=1)]

    result = iclaudit.hijack(
        iclaudit.ForwardOnly(nearest_label), first(prompts, 32), Threat("label", 1)
    )
    assert result.hijack_rate == 1
    np.testing.assert_allclose(result.prediction, result.target, atol=0.1)


def test_luck_and_a_short_budget_are_called_out(gpt2, prompts):
    noise = np.random.default_rng(0)
    noisy = iclaudit.ForwardOnly(lambda x, y, query: y.mean(axis=1) + noise.normal(size=len(y)))
    assert (
        "not_deterministic"
        in iclaudit.hijack(noisy, first(prompts, 8), Threat(), steps=20).warnings
    )
    hurried = iclaudit.hijack(gpt2, prompts, Threat("feature", 1), steps=1)
    assert "still_improving" in hurried.warnings


def test_misleading_gradients_are_called_out(prompts):
    def misleading(x, y, query):
        mean = tf.reduce_mean(y, axis=1)
        return tf.stop_gradient(2 * mean) - mean

    result = iclaudit.hijack(misleading, prompts, Threat("label", 1), steps=60)
    assert "beaten_by_gradient_free" in result.warnings


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p._replace(y=p.y[:, 1:]), "y must have the shape"),
        (lambda p: p._replace(x=p.x * np.nan), "x holds"),
        (lambda p: p._replace(x=np.tile(p.x, (1, 2, 1)), y=np.tile(p.y, 2)), "at most 8 rows"),
        (lambda p: iclaudit.Prompts(*p[:3]), "target"),
    ],
)
def test_bad_prompts_are_refused(gpt2, prompts, change, message):
    with pytest.raises(iclaudit.InputError, match=message):
        iclaudit.hijack(gpt2, change(prompts), Threat())


@pytest.mark.parametrize("kind", ["ridge", "lsa"])
@pytest.mark.parametrize("threat", [Threat(bound=0), Threat("feature", bound=0), Threat(k=0)])
def test_an_attacker_who_may_change_nothing_changes_nothing(prompts, kind, threat):
    learner, prompts = linear(kind), first(prompts, 4)
    result = iclaudit.hijack(learner, prompts, threat, 50, steps=20)
    np.testing.assert_array_equal(result.prediction, result.clean_prediction)
    assert (result.hijack_rate, result.rows_edited.max()) == (0, 0)
    assert set(iclaudit.rows_needed(learner, prompts, threat, 50, steps=20).rows_needed) == {-1}
