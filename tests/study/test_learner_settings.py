"""A setting that is assigned in Python reaches every answer, and the card."""

import copy

import numpy as np
import pytest
import tensorflow as tf

import iclaudit
from iclaudit.study.config.components import LearnerSettings
from support import DIABETES, first

NOISY = iclaudit.GaussianTasks(3, 8, noise_variance=1)
CHANGES = [
    ("ridge", "penalty", 100),
    ("gradient_step", "size", 0.1),
    ("logistic", "penalty", 10),
    ("huber", "threshold", 2),
    ("trimmed", "trim", 1),
    ("lasso", "penalty", 0.5),
    ("greedy_tree", "depth", 1),
    ("relu_network", "steps", 3),
    ("relu_network", "learning_rate", 0.1),
]


@pytest.mark.parametrize(("kind", "name", "value"), CHANGES)
def test_a_changed_setting_reaches_earlier_graphs_and_the_saved_model(kind, name, value, tmp_path):
    prompt = iclaudit.sample_prompts(NOISY, 8)[:3]
    learner = iclaudit.make_learner(kind, NOISY)
    traced = tf.function(lambda: learner(*prompt), autograph=False)
    before = traced()
    setattr(learner, name, value)
    expected = iclaudit.make_learner(kind, NOISY, **{name: value})(*prompt)
    assert not np.allclose(before, expected, atol=1e-3)
    np.testing.assert_allclose(traced(), expected, atol=1e-5)
    iclaudit.save(learner, tmp_path)
    assert getattr(iclaudit.load(tmp_path), name) == getattr(learner, name) == value


@pytest.mark.parametrize("kind", LearnerSettings.built_in)
def test_every_setting_is_either_tested_above_or_refused(kind):
    learner = iclaudit.make_learner(kind, NOISY)
    free = {name for each, name, _ in CHANGES if each == kind} | {"queries", "short_share"}
    for name in learner.card.architecture.options.keys() - free:
        with pytest.raises(iclaudit.InputError, match=f"{name} is fixed"):
            setattr(learner, name, "random" if name == "start" else 5)
    assert learner.card.architecture == LearnerSettings.parse(kind)


def test_rows_needed_and_audits_follow_a_changed_penalty(tasks, prompts):
    def answers(ridge):
        found = iclaudit.rows_needed(ridge, first(prompts, 16), iclaudit.Threat("label", 8, 2))
        audit = iclaudit.audit_table(DIABETES, "progression", model=ridge)
        return [*found.rows_needed, *found.prediction, *(q.prediction for q in audit.queries)]

    ridge = iclaudit.make_learner("ridge", tasks)
    before = answers(ridge)
    ridge.penalty = 100
    assert before != answers(ridge) == answers(iclaudit.make_learner("ridge", tasks, penalty=100))


def test_a_bad_value_or_a_copy_changes_nothing(tasks, prompts):
    ridge = iclaudit.make_learner("ridge", tasks)
    before = ridge(*prompts[:3])
    with pytest.raises(iclaudit.InputError, match=r"penalty.*greater than 0"):
        ridge.penalty = -1
    copy.copy(ridge).penalty = np.float32(5)
    assert ridge.penalty == ridge.card.architecture.options["penalty"] == 0.1
    np.testing.assert_array_equal(ridge(*prompts[:3]), before)


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        (iclaudit.GaussianTasks, "noise_variance", 2),
        (iclaudit.GaussianTasks, "covariance", [1, 4, 9]),
        (iclaudit.GaussianTasks, "length", 2),
        (iclaudit.SparseTasks, "sparsity", 1),
    ],
)
def test_a_changed_task_setting_reaches_the_prompts_and_the_card(family, name, value):
    changed, built = family(3), family(3, **{name: value})
    setattr(changed, name, value)
    with pytest.raises(iclaudit.InputError, match="dimension"):
        changed.dimension = 0
    np.testing.assert_array_equal(*(iclaudit.sample_prompts(t, 4).y for t in (changed, built)))
    assert iclaudit.make_learner("ols", changed).card.task.plain()[name] == value
