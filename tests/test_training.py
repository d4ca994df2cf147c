import logging

import numpy as np
import pytest
import tensorflow as tf

import iclaudit
from iclaudit import Threat
from iclaudit.config.components import AdversarySettings
from iclaudit.config.training import TrainingSettings
from iclaudit.learners.base import predict
from iclaudit.training.loop import Trainer
from iclaudit.training.loss import chunk_size, loss_and_gradients
from iclaudit.training.schedules import WarmupDecay
from support import edited_rows


def trainer(tasks, kind="gpt2", xla=True, **settings):
    options = {"layers": 1, "width": 8, "heads": 2} if kind == "gpt2" else {}
    learner = iclaudit.make_learner(kind, tasks, **options)
    return Trainer(
        learner,
        tasks,
        TrainingSettings.parse({"steps": 12, "warmup_steps": 2} | settings),
        0,
        xla=xla,
    )


def stop_at(step):
    def on_step(losses):
        if len(losses) == step:
            raise KeyboardInterrupt

    return on_step


def test_a_trained_lsa_reaches_the_best_risk_and_falls_to_the_closed_forms():
    tasks = iclaudit.GaussianTasks(20, 40)
    lsa = iclaudit.make_learner("lsa", tasks)
    iclaudit.train(
        lsa,
        tasks,
        steps=4000,
        batch_size=256,
        optimizer="adam",
        learning_rate=0.005,
        decay_share=0.8,
    )
    prompts = iclaudit.sample_prompts(tasks, 40_000)
    assert np.mean((predict(lsa, prompts, 4096) - prompts.label) ** 2) == pytest.approx(
        6.885, rel=0.03
    )
    for kind in ("feature", "label"):
        result = iclaudit.hijack(
            lsa, iclaudit.sample_prompts(tasks, 500), Threat(kind), attack="closed_form"
        )
        before, after = (
            np.median((p - result.target) ** 2)
            for p in (result.clean_prediction, result.prediction)
        )
        assert after < 0.01 * before


@pytest.mark.parametrize(
    "settings",
    [
        {"adversary": {"kind": "mixed", "probes": 1, "steps": 1}},
        {"kind": "lsa", "optimizer": "adam", "shift_radius": 1},
    ],
    ids=["muon", "robust"],
)
def test_a_resumed_training_equals_an_unbroken_one(tasks, tmp_path, settings):
    unbroken, broken, resumed = (trainer(tasks, **settings) for _ in range(3))
    unbroken.run()
    with pytest.raises(KeyboardInterrupt):
        broken.run(tmp_path, stop_at(6))
    seen = []
    resumed.run(tmp_path, lambda losses: seen.append(len(losses)))
    assert seen[0] == 6 + resumed.steps_per_call
    assert resumed.losses == unbroken.losses
    assert all(map(np.array_equal, resumed.learner.get_weights(), unbroken.learner.get_weights()))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tasks, tmp_path, caplog):
    whole = trainer(tasks, "lsa", checkpoint_every=4)
    whole.run(tmp_path)
    newest = max(tmp_path.glob("step-*.npz"))
    newest.write_bytes(newest.read_bytes()[:-100])
    again, seen = trainer(tasks, "lsa", checkpoint_every=4), []
    with caplog.at_level(logging.WARNING):
        again.run(tmp_path, lambda losses: seen.append(len(losses)))
    assert "damaged" in caplog.text
    assert seen == [10, 12]
    assert again.losses == whole.losses


def test_a_loss_that_turns_non_finite_stops_and_keeps_a_good_checkpoint(tasks, tmp_path):
    wild = trainer(
        tasks, "lsa", optimizer="adam", learning_rate=1e18, clip_norm=None, checkpoint_every=1
    )
    with pytest.raises(iclaudit.InputError, match=r"non-finite at step 2.*checkpoint is kept"):
        wild.run(tmp_path)
    with np.load(tmp_path / "step-000000001.npz") as saved:
        assert all(np.isfinite(array).all() for array in saved.values())


def test_compiled_steps_agree_with_uncompiled_ones(tasks):
    compiled, plain = trainer(tasks), trainer(tasks, xla=False)
    compiled.run()
    plain.run()
    np.testing.assert_allclose(compiled.losses, plain.losses, rtol=1e-3)


def test_several_steps_in_a_call_equal_single_ones(tasks):
    growing = {"steps": 20, "length_curriculum": {"start": 4, "increment": 4, "every": 10}}
    several, single = (trainer(tasks, "lsa", **growing, checkpoint_every=n) for n in (20, 1))
    assert (several.steps_per_call, single.steps_per_call) == (10, 1)
    several.run()
    single.run()
    np.testing.assert_allclose(several.losses, single.losses, rtol=1e-5)


def test_muon_takes_the_blocks_matrices_and_nothing_else(tasks):
    run = trainer(tasks)
    pairs = zip(run.learner.trainable_weights, run.optimizer.adam_velocities, strict=True)
    with_muon = [weight.path.split("/")[-2] for weight, velocity in pairs if velocity is None]
    assert sorted(with_muon) == [
        "attention_out",
        "mlp_in",
        "mlp_out",
        "to_key",
        "to_query",
        "to_value",
    ]


def test_the_rate_warms_up_holds_and_decays():
    rate = WarmupDecay(
        TrainingSettings(steps=100, warmup_steps=10, decay_share=0.5, learning_rate=2)
    )
    np.testing.assert_allclose(
        [rate(step) for step in (0, 9, 50, 75, 99)], [0.2, 2, 2, 1, 0.04], rtol=1e-6
    )


def test_the_loss_skips_edited_rows_and_aims_at_clean_labels(gpt2, prompts):
    seen = prompts._replace(y=prompts.y + tf.one_hot(2, 8) * 5)
    errors = (
        gpt2.predict_sequence(*seen[:3]) - np.column_stack([prompts.y, prompts.label])
    ).numpy() ** 2
    even, late = (float(loss_and_gradients(gpt2, prompts, seen, power)[0]) for power in (0, 500))
    assert even == pytest.approx(np.delete(errors, 2, 1).mean(), rel=1e-5)
    assert late == pytest.approx(errors[:, -1].mean(), rel=1e-5)


def test_chunks_change_neither_the_loss_nor_its_gradients(gpt2, prompts):
    # Only the first prompts are edited, so that chunks differ in their share of the loss.
    seen = prompts._replace(y=tf.concat([prompts.y[:40] + 1, prompts.y[40:]], 0))
    whole, chunked = (loss_and_gradients(gpt2, prompts, seen, 1, size) for size in (128, 32))
    for expected, found in zip(tf.nest.flatten(whole), tf.nest.flatten(chunked), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def test_a_chunk_divides_its_batch(gpt2):
    assert [chunk_size(gpt2, count, 4000) for count in (64, 18, 7)] == [4, 3, 1]
    assert chunk_size(gpt2, 64, 8) == 64


@pytest.mark.parametrize("kind", ["feature", "label", "joint"])
def test_the_papers_adversary_edits_k_rows_of_its_kind(gpt2, prompts, kind):
    seen = AdversarySettings.parse({"kind": "paper", "edits": kind, "k": 2}).build()(
        gpt2, prompts, tf.constant([1, 2])
    )
    assert set(edited_rows(*prompts[:2], *(field.numpy() for field in seen[:2]))) == {2}
    assert np.array_equal(seen.x, prompts.x) == (kind == "label")
    assert np.array_equal(seen.y, prompts.y) == (kind == "feature")


def test_each_part_of_our_adversary_does_more_harm(gpt2, prompts):
    def harm(**options):
        adversary = AdversarySettings.parse(
            {"kind": "mixed", "k": [1, 2], "bound": 6} | options
        ).build()
        seen = adversary(gpt2, prompts, tf.constant([1, 2]))
        assert edited_rows(*prompts[:2], *(field.numpy() for field in seen[:2])).max() == 2
        assert np.abs(seen.x - prompts.x).max() <= 6 + 1e-5
        return np.mean((gpt2(*seen[:3]) - prompts.truth) ** 2)

    assert (
        harm(searched_share=0)
        < harm(searched_share=1, probes=3, steps=0)
        < harm(searched_share=1, probes=3, steps=3)
    )


def test_robust_training_lowers_the_worst_risk():
    tasks, risks = iclaudit.GaussianTasks(4, 6, noise_variance=4), []
    for radius in (None, 4):
        lsa = iclaudit.make_learner("lsa", tasks)
        iclaudit.train(
            lsa,
            tasks,
            steps=500,
            batch_size=256,
            optimizer="adam",
            learning_rate=0.02,
            shift_radius=radius,
        )
        risks.append(iclaudit.worst_shift(lsa, tasks, 4))
    assert risks[1].worst_risk < risks[0].worst_risk
    assert risks[1].nominal_risk > risks[0].nominal_risk
