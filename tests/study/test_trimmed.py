"""Least trimmed squares, against a refit for every set of rows."""

import itertools

import numpy as np
import pytest

import iclaudit
from iclaudit.study.learners import deletion, trimmed

NOISY = iclaudit.GaussianTasks(3, 10, noise_variance=0.3)


def by_refitting(x, y, query, trim):
    fits = []
    for kept in map(list, itertools.combinations(range(len(y)), len(y) - trim)):
        weights = np.linalg.lstsq(x[kept], y[kept])[0]
        fits.append((np.sum((x[kept] @ weights - y[kept]) ** 2), query @ weights))
    return min(fits)[1]


@pytest.mark.parametrize(("count", "size"), [(5, 0), (5, 1), (6, 3), (7, 6), (4, 4)])
def test_subsets_are_those_of_itertools(count, size):
    listed = deletion.subsets(count, size).numpy().T
    assert list(map(tuple, listed)) == list(itertools.combinations(range(count), size))


@pytest.mark.parametrize("trim", [1, 2, 3])
@pytest.mark.parametrize("size", [1, 10, 1e6])
@pytest.mark.parametrize("part", ["features", "label", "both"])
def test_it_is_exact_where_it_lists_its_subsets(trim, size, part):
    x, y, query = (np.array(each) for each in iclaudit.sample_prompts(NOISY, 12)[:3])
    x[:, 4] *= 1 if part == "label" else size
    y[:, 4] *= 1 if part == "features" else -size
    learner = iclaudit.make_learner("trimmed", NOISY, trim=trim)
    prompts = zip(*(each.astype(float) for each in (x, y, query)), strict=True)
    expected = [by_refitting(*prompt, trim) for prompt in prompts]
    assert learner.is_exact(10, 3)
    np.testing.assert_allclose(learner(x, y, query), expected, atol=5e-3)


@pytest.mark.parametrize("rows", [1, 3, 4])
def test_it_keeps_as_many_rows_as_there_are_features(rows):
    tasks = iclaudit.GaussianTasks(3, rows)
    prompt = iclaudit.sample_prompts(tasks, 8)[:3]
    expected = iclaudit.make_learner("ols", tasks)(*prompt)
    np.testing.assert_allclose(
        iclaudit.make_learner("trimmed", tasks)(*prompt), expected, atol=1e-2
    )


@pytest.mark.parametrize(
    ("rows", "features", "trim", "safe"), [(40, 20, 7, 5), (40, 20, 4, 4), (24, 3, 6, 6)]
)
def test_no_few_rows_spoil_every_start_of_the_heuristic(rows, features, trim, safe):
    starts = trimmed.starting_masks(rows, features, trim).numpy()
    assert starts.sum(axis=1).min() >= features
    sets = np.array(list(itertools.combinations(range(rows), safe)))
    spoilt = np.packbits(starts, axis=0).T
    clean_starts = ~np.bitwise_or.reduce(spoilt[sets], axis=1) & np.packbits(starts.any(axis=1))
    assert clean_starts.any(axis=1).all()


def test_the_heuristic_withstands_five_rows_and_says_what_it_is():
    tasks = iclaudit.GaussianTasks(20, 40)
    learner = iclaudit.make_learner("trimmed", tasks, trim=7)
    prompts = iclaudit.sample_prompts(tasks, 8)
    y = np.array(prompts.y)
    y[:, [10, 35, 39, 2, 23]] += 1000
    np.testing.assert_allclose(learner(prompts.x, y, prompts.query), prompts.truth, atol=1e-2)
    result = iclaudit.hijack(learner, prompts, iclaudit.Threat(), attack="gradient_free", steps=1)
    assert "heuristic" in result.warnings
    assert result.hijack_rate_bound is None
