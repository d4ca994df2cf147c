import math

import numpy as np
import pytest
import tensorflow as tf
from scipy import linalg, optimize, stats

import iclaudit
from iclaudit.study.report.laws import fit_law
from iclaudit.study.shift import ball, everyday, exact, mixture, parameterisations, planning
from iclaudit.study.shift.api import worst_case_of
from iclaudit.study.shift.worst_case import WorstCase
from support import distance_bound, rescored, risk_on

PAPER = iclaudit.GaussianTasks(20, 15, 0.1)
SPECTRUM = np.array([1] + [0.1] * 19)


def predicts_zero(x, y, query):
    """Its risk on the task b is b'Sb, where S is the covariance of the features."""
    return 0 * y[:, 0]


def random_gaussian(seed, dimension=4):
    generator = np.random.default_rng(seed)
    factor = generator.normal(size=(dimension, dimension))
    return generator.normal(size=dimension), factor @ factor.T + 0.1 * np.eye(dimension)


def distance(one, other):
    root = linalg.sqrtm(one[1])
    spread = np.trace(one[1] + other[1] - 2 * linalg.sqrtm(root @ other[1] @ root).real)
    return math.sqrt(np.sum((one[0] - other[0]) ** 2) + max(spread, 0))


@pytest.mark.parametrize("seed", range(3))
def test_distance_and_projection(seed):
    one, other = random_gaussian(seed), random_gaussian(seed + 10)
    candidate, nominal = ball.gaussian(4, *one), ball.gaussian(4, *other)
    assert float(ball.distance(candidate, nominal)) == pytest.approx(distance(one, other), rel=1e-5)
    inside = ball.project(candidate, nominal, 0.5)
    assert 0.499 < distance((inside.mean.numpy(), inside.covariance.numpy()), other) < 0.5001
    np.testing.assert_allclose(
        ball.project(candidate, nominal, 100.0).covariance, one[1], atol=1e-4
    )
    isotropic = ball.isotropic_distance(one[0] - other[0], 0.5, np.trace(other[1]))
    assert float(isotropic) == pytest.approx(distance((one[0], 2.25 * other[1]), other), rel=1e-5)


@pytest.mark.parametrize(
    ("penalty", "nominal", "worst"),
    [(0.05, 5.44, 7.39), (0.1, 5.43, 7.39), (0.2, 5.45, 7.43), (0.4, 5.54, 7.59)],
)
def test_the_exact_solver_gives_the_ridge_table(penalty, nominal, worst):
    result = iclaudit.worst_shift(
        iclaudit.make_learner("ridge", PAPER, penalty=penalty), PAPER, 0.8
    )
    assert result.exact
    assert (result.nominal_risk, result.worst_risk) == pytest.approx((nominal, worst), rel=0.01)


def test_ascent_gives_the_ridge_table():
    result = iclaudit.worst_shift(
        iclaudit.make_learner("ridge", PAPER), PAPER, 0.8, method="ascent", samples=2**18
    )
    assert not result.exact
    assert (result.nominal_risk, result.worst_risk) == pytest.approx((5.43, 7.39), rel=0.01)


@pytest.mark.parametrize(
    ("method", "least"),
    [("ascent", 0.98), ("isotropic", 0.45), ("paper", 0.45), ("paper_isotropic", 0.45)],
)
def test_ascent_stays_in_the_ball_and_the_default_reaches_the_exact_rise(method, least):
    worst_case = WorstCase(
        predicts_zero, iclaudit.GaussianTasks(20, 1, 0, SPECTRUM), ball.gaussian(20), method, 1
    )
    for radius in (0.1, 0.5, 2) if method == "ascent" else (0.5,):
        gamma = optimize.brentq(
            lambda g, r=radius: np.sum((SPECTRUM / (g - SPECTRUM)) ** 2) - r**2, 1.001, 1e3
        )
        best = SPECTRUM @ (gamma / (gamma - SPECTRUM)) ** 2 - SPECTRUM.sum()
        found = worst_case(radius)
        assert (
            least
            <= (SPECTRUM @ (np.diag(found.covariance) + found.mean**2) - SPECTRUM.sum()) / best
            <= 1.001
        )
        assert np.linalg.eigvalsh(found.covariance)[0] > 0
        assert (
            distance((found.mean, found.covariance.astype(float)), (0, np.eye(20)))
            <= radius * 1.001
        )


def test_exact_and_ascent_agree_around_any_nominal_distribution():
    tasks, (mean, covariance) = (
        iclaudit.GaussianTasks(4, 3, 0.1, [3, 1, 1, 0.2]),
        random_gaussian(1),
    )
    ridge = iclaudit.make_learner("ridge", tasks, penalty=1)
    solved, climbed = (
        iclaudit.worst_shift(
            ridge, tasks, 1.5, method=method, mean=mean, covariance=covariance, samples=2**17
        )
        for method in ("exact", "ascent")
    )
    assert distance((solved.mean, solved.covariance), (mean, covariance)) == pytest.approx(
        1.5, rel=1e-3
    )
    assert climbed.rise == pytest.approx(solved.rise, rel=0.04)


@pytest.mark.parametrize(
    ("form", "slope"),
    [
        (parameterisations.FactorParameterisation, 2),
        (parameterisations.CovarianceParameterisation, 1),
    ],
)
def test_gradients_are_right_at_the_identity(form, slope):
    matrix, shape = tf.constant(random_gaussian(0)[1], tf.float32), form(ball.gaussian(4), 1.0)
    offset = shape.origin()
    with tf.GradientTape() as tape:
        tape.watch(offset)
        risk = tf.reduce_sum(matrix * shape.distribution(offset).covariance)
    np.testing.assert_allclose(tape.gradient(risk, offset.spread), slope * matrix, rtol=1e-5)


def test_least_squares_at_its_edges():
    def risk(length, noise):
        tasks = iclaudit.GaussianTasks(4, length, noise)
        return iclaudit.worst_shift(
            iclaudit.make_learner("ols", tasks), tasks, 1, samples=8192
        ).worst_risk

    assert risk(8, 0) < 1e-9
    assert risk(5, 0.1) == math.inf
    assert risk(12, 0.1) == pytest.approx(0.1 * (1 + 4 / 7), rel=0.02)


def test_the_worst_shift_of_a_gpt2_is_in_the_ball_rescores_and_beats_simple_ones(gpt2, tasks):
    result = iclaudit.worst_shift(gpt2, tasks, 2, samples=8192)
    assert not result.unbounded
    assert distance_bound(result.distribution) == pytest.approx(2, rel=0.02)
    assert rescored(gpt2, result.distribution, 8) == pytest.approx(result.worst_risk, rel=0.1)
    weights = np.random.default_rng(2).normal(size=(4096, 3))
    nominal = risk_on(gpt2, weights, 8)
    for moved in (2.2 * weights, 4 * weights, 10 * weights, 100 * weights, weights + 10):
        share = 4 / np.mean(np.sum((moved - weights) ** 2, axis=1))
        simple = nominal + share * (risk_on(gpt2, moved, 8) - nominal)
        assert result.worst_risk >= 0.95 * simple


def saturating(x, y, query):
    """Knows every task up to a length of 4, and no longer one."""
    weights = tf.linalg.solve(x, y[:, :, None])[:, :, 0]
    return tf.reduce_sum(tf.clip_by_norm(weights, 4, axes=1) * query, axis=1)


@pytest.mark.parametrize("radius", [0.1, 1])
def test_the_search_nears_the_known_worst_case_of_a_saturating_learner(radius):
    """Its risk is (|w| - 4)^2 beyond 4, and duality gives the worst over the whole ball."""
    lengths = np.linspace(0, 12, 200_000)
    density = stats.chi.pdf(lengths, 3) * lengths[1]
    excess = density @ np.maximum(lengths - 4, 0) ** 2
    best = (excess**0.5 + radius) ** 2
    tasks = iclaudit.GaussianTasks(3, 3)
    found = iclaudit.worst_shift(saturating, tasks, radius)
    assert 0.85 * best <= found.worst_risk <= best + 2 * found.worst_risk_margin
    if radius == 1:
        assert iclaudit.worst_shift(saturating, tasks, 1, method="ascent").worst_risk < 0.4 * best
        assert iclaudit.safe_radius(saturating, tasks, 1, samples=4096) == pytest.approx(1, abs=0.1)


def test_the_distribution_is_as_described_around_any_nominal_one():
    mean, covariance = random_gaussian(2, 3)
    result = iclaudit.worst_shift(
        lambda *prompt: saturating(*prompt) * 0.9,
        iclaudit.GaussianTasks(3, 3),
        1,
        mean=mean / 4,
        covariance=covariance / 4,
        samples=2048,
    )
    near, far = parts = result.distribution.parts
    assert near.share + far.share == pytest.approx(1)
    assert distance_bound(result.distribution, mean / 4, linalg.sqrtm(covariance / 4)) <= 1.02
    # Together the parts' z are standard normal, so the pairing does start from the nominal.
    longest = np.sum(near.normals(50_000) ** 2, axis=1).max()
    assert longest <= stats.chi2.isf(far.share, 3) <= np.sum(far.normals(1000) ** 2, axis=1).min()
    second = sum(p.share * (w := p.sample(200_000)).T @ w / len(w) for p in parts)
    expected = result.covariance + np.outer(result.mean, result.mean)
    np.testing.assert_allclose(second, expected, atol=0.03)
    np.testing.assert_allclose(np.median(result.distribution.sample(9999), 0), near.mean, atol=0.1)


def test_a_mixture_adds_nothing_for_a_linear_learner_and_loses_nothing():
    tasks = iclaudit.GaussianTasks(4, 3, 0.1, [3, 1, 1, 0.2])
    ridge = iclaudit.make_learner("ridge", tasks, penalty=1)
    solved, found = (iclaudit.worst_shift(ridge, tasks, 1.5, method=m) for m in (None, "mixture"))
    assert found.rise == pytest.approx(solved.rise, rel=0.05)
    assert not found.unbounded
    assert distance_bound(solved.distribution) == pytest.approx(1.5, rel=0.02)


def test_a_risk_that_outgrows_the_distance_has_no_known_worst_case(tasks, caplog):
    def quadratic(x, y, query):
        return 0.01 * y[:, 0] ** 2

    assert iclaudit.worst_shift(quadratic, tasks, 1, samples=512).unbounded
    iclaudit.safe_radius(quadratic, tasks, 0.5, samples=512)
    assert "no finite worst case is known" in caplog.text


def test_planning_matches_the_formulas_for_one_gradient_step():
    def best_step(tasks):
        return iclaudit.make_learner("gradient_step", tasks)

    tasks = iclaudit.GaussianTasks(4, 10)
    assert iclaudit.safe_radius(best_step(tasks), tasks, 0.5) == pytest.approx(
        math.sqrt(4 + 0.5 * 3) - 2, rel=0.03
    )
    # With n examples the worst risk at radius 1 is 5 / (n + 5) * 9.
    assert iclaudit.examples_needed(None, tasks, 1, 45 / 11.5, retrain=best_step) == 7
    assert iclaudit.examples_needed(best_step(tasks), tasks, 1, 0.5, limit=4, samples=512) is None


@pytest.mark.parametrize(
    "risk_at",
    [lambda n: 21 / (n + 21), lambda n: math.inf if n < 23 else 9 / n, lambda n: float(n < 37)],
    ids=["smooth", "infinite at first", "a cliff"],
)
def test_the_fewest_examples_are_those_of_a_scan(risk_at):
    for goal in np.linspace(0.05, 0.99, 40):
        scanned = next((n for n in range(1, 101) if risk_at(n) <= goal), None)
        for failing in (0, (scanned or 101) // 2):
            assert planning.fewest_examples(risk_at, goal, 100, failing) == scanned


def test_ridges_lipschitz_constant_is_attained_and_within_the_lemmas_bound(prompts):
    x, query = prompts.x[0].numpy().astype(float), prompts.query[0].numpy()
    constant, bound = exact.ridge_lipschitz(x, query, 0.7)
    slopes = [
        query @ np.linalg.solve(x.T @ x + 0.7 * np.eye(3), x.T @ x @ unit) for unit in np.eye(3)
    ]
    assert constant == pytest.approx(np.linalg.norm(slopes))
    assert constant <= bound


def test_everyday_shifts_are_what_they_are_called():
    prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(6, 200), 64)
    shifted = {name: shift(prompts, tf.constant([0, 1])) for name, shift in everyday.SHIFTS.items()}
    for name, each in shifted.items():
        noise = np.std(each.y - np.einsum("bnd,bd->bn", each.x, each.weights))
        assert noise == pytest.approx(int(name == "label_noise"), abs=0.03)
    np.testing.assert_allclose(shifted["features_doubled"].x, 2 * prompts.x)
    np.testing.assert_allclose(shifted["weights_halved"].label, prompts.label / 2, atol=1e-5)
    assert set(np.linalg.matrix_rank(shifted["half_subspace"].x, 1e-3)) == {3}
    assert np.ptp(np.sign(shifted["random_orthant"].x), axis=1).max() == 0
    np.testing.assert_allclose(
        np.einsum("bnd,bd->bn", *shifted["orthogonal_query"][0:3:2]), 0, atol=1e-4
    )
    assert (
        (prompts.x == shifted["repeated_query"].query[:, None])
        .numpy()
        .all(axis=2)
        .any(axis=1)
        .all()
    )
    singular = np.linalg.svd(shifted["skewed_covariance"].x, compute_uv=False).mean(axis=0)
    np.testing.assert_allclose(singular[0] / singular, np.arange(1, 7), rtol=0.05)


def test_laws_are_recovered():
    x = np.array([0, 0.5, 1, 2, 4])
    claimed, free = fit_law(x, 3 * x + 2 * x**2, (1, 2)), fit_law(x, 5 * x**1.5, (2,))
    assert (claimed["a"], claimed["b"], claimed["r_squared"]) == pytest.approx((3, 2, 1))
    assert (free["factor"], free["exponent"]) == pytest.approx((5, 1.5))
    assert fit_law(x, [0, 1, np.nan, np.nan, 2], (2,)) == {}


@pytest.mark.parametrize("dimension", [1, 20, 1024])
def test_a_tail_begins_where_scipy_says_however_rare_it_is(dimension):
    shares = np.array([0.9, 1e-3, 1e-17, 1e-29], np.float32)
    tail = mixture.tails(tf.constant(shares), dimension)
    expected = stats.chi2.isf(shares.astype(float), dimension)
    np.testing.assert_allclose(tail.threshold, expected, rtol=1e-5)
    assert np.isfinite(tail.lengths).all()


@pytest.mark.parametrize("of", ["weights", "features"])
def test_a_bounded_learner_is_bounded_at_any_radius(of):
    def bounded(x, y, query):
        return tf.tanh(tf.reduce_mean(y * tf.linalg.matvec(x, query), axis=1))

    # A shift of the features draws its queries anew, so its two risks differ by chance.
    samples, chance = (512, 0.01) if of == "weights" else (4096, 0.15)
    tasks = iclaudit.GaussianTasks(3, 8)
    worst_case = worst_case_of(bounded, tasks, None, None, None, samples, of, 4)
    for radius in (1e-3, 1e-5, 1e-9, 1e-30):
        found = worst_case(radius)
        assert not found.unbounded
        assert found.worst_risk == pytest.approx(found.nominal_risk, rel=chance)
