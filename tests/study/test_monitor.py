"""The curves that TensorBoard shows during a training."""

import numpy as np
import pytest
import tensorflow as tf
import yaml

import iclaudit
from iclaudit.study.config.components import AdversarySettings
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.training.monitor import Monitor, threat_of
from support import command

TASKS = iclaudit.GaussianTasks(3, 10)


def monitor(learner, file, **settings):
    prompts = iclaudit.sample_prompts(TASKS, 600)
    return Monitor(learner, prompts, TrainingSettings.parse({"steps": 200, **settings}), file)


@pytest.mark.parametrize(
    ("adversary", "threat"),
    [
        ({"kind": "paper", "k": 3}, iclaudit.Threat("feature", 3, random_rows=True)),
        ({"kind": "mixed", "edits": ["label", "joint"], "k": [0, 2, 5]}, iclaudit.Threat(k=2)),
        ({"kind": "mixed", "edits": "joint", "k": 0, "bound": 2}, iclaudit.Threat("joint", 1, 2)),
    ],
)
def test_the_threat_is_the_adversarys(adversary, threat):
    assert threat_of(AdversarySettings.parse(adversary)) == threat


def test_the_errors_are_those_of_least_squares(tmp_path):
    """OLS is exact on clean prompts, and one label takes it to any target."""
    adversary = {"kind": "mixed", "edits": "label", "k": 1}
    watcher = monitor(iclaudit.make_learner("ols", TASKS), tmp_path / "p", adversary=adversary)
    (point,) = watcher.points(1, 1)
    prompts = iclaudit.sample_prompts(TASKS, 64)
    targets = iclaudit.hijack("ols", prompts, iclaudit.Threat()).target
    expected = np.mean((targets - prompts.truth) ** 2) / np.mean(prompts.truth**2)
    assert point == pytest.approx((1, 0, expected), rel=0.02, abs=1e-6)


def test_a_resumed_training_gets_its_earlier_points_and_not_new_ones_in_their_place(tmp_path):
    ridge = iclaudit.make_learner("ridge", TASKS, penalty=100)
    first = monitor(ridge, tmp_path / "p")
    before = [point for step in range(1, 151) for point in first.points(step, 1)]
    ridge.penalty = 0.01
    resumed = monitor(ridge, tmp_path / "p")
    after = [point for step in range(121, 201) for point in resumed.points(step, 1)]
    assert [point.step for point in after] == [1, 100, 200]
    assert after[:2] == before
    assert after[2].clean_error < 0.01 < before[1].clean_error


@pytest.mark.extra
def test_a_run_logs_both_curves_and_watching_changes_no_weight(tmp_path):
    training = {"steps": 200, "optimizer": "adam", "adversary": {"kind": "mixed", "edits": "label"}}
    models = {"m": {"learner": "gated", "training": training}}
    config = {"task": {"dimension": 3, "length": 10}, "models": models}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    command("run", "--config=c.yaml", "--stages=train", cwd=tmp_path)
    curves = {}
    for path in (tmp_path / "runs" / "c" / "tensorboard").rglob("events.*"):
        for record in tf.data.TFRecordDataset(str(path)).as_numpy_iterator():
            event = tf.compat.v1.Event.FromString(record)
            for value in event.summary.value:
                curves.setdefault(value.tag, []).append(event.step)
    first, second, *_ = sorted(tag for tag in curves if not tag.startswith("_"))
    assert first == "during_training/clean_error"
    assert second == "during_training/error_under_attack, 1 chosen label row"
    assert curves[first] == curves[second] == [1, 100, 200]

    unwatched = iclaudit.make_learner("gated", TASKS)
    iclaudit.train(unwatched, TASKS, **training)
    watched = iclaudit.load_run(tmp_path / "runs" / "c").model("m")
    for one, other in zip(watched.weights, unwatched.weights, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-2, atol=1e-3)
