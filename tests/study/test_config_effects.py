"""Each config key changes what a run produces. Jobs run in this process, on tiny models."""

import json
import zlib

import numpy as np
import pytest

from iclaudit.study.config.loading import load_config
from iclaudit.study.runs.executors import LocalExecutor
from iclaudit.study.runs.store import Store, gather_tables
from iclaudit.study.runs.worker import environment, run_job
from iclaudit.study.stages.pipeline import plan_run
from iclaudit.study.tasks import sentences
from support import DIABETES, STORED
from surface import config_keys

BRIEF = {"steps": 6, "warmup_steps": 2, "batch_size": 8}
TASK = {"dimension": 3, "length": 8}
GPT2 = {"kind": "gpt2", "layers": 1, "width": 4, "heads": 1}
CURRICULUM = {"start": 1, "every": 2}
QUESTION = {"models": "m", "radii": 0.5, "limit": 4, "baseline_length": 1}
TEXT = {
    "path": "a.tsv",
    "sentences": 40,
    "length": 2,
    "dimension": 3,
    "widths": 4,
    "seeds": 0,
    "epochs": 1,
    "radii": 0,
}


def model(learner="lsa", **training):
    return {
        "models": {"m": {"learner": learner} | ({"training": BRIEF | training} if training else {})}
    }


def two(**sections):
    return {"models": {"m": {"learner": "gradient_step"}, "n": {"learner": "ridge"}}, **sections}


ATTACK = {
    "models": "m",
    "kinds": "feature",
    "k": 1,
    "prompts": 8,
    "steps": 20,
    "attacks": "paper",
    "paper_step_scales": 1,
}
SHIFT = {"models": "m", "radii": 1, "samples": 1, "steps": 2, "everyday": False}
SWEEP = {"models": "n", "kinds": "label", "k": 2, "alpha": 0.5}
# A base config, the section in question, and another value for each of its keys.
CASES = [
    (model(), "", {"seed": 1}),
    (model(), "models.m", {"rescale": True}),
    (two(attack=ATTACK), "", {"preset": "anwar"}),
    (
        two(attack=ATTACK | {"models": "n", "kinds": "label", "paper_step_scales": 999}),
        "attack",
        {"measure": "tae"},
    ),
    (
        model(),
        "task",
        {
            "kind": "tabular",
            "dimension": 2,
            "length": 7,
            "noise_variance": 1,
            "covariance": [1, 2, 3],
        },
    ),
    (
        model("linear_attention"),
        "models.m",
        {
            "seed": 1,
            "task": {"length": 5},
            "grid": {"seed": [0, 1]},
            "training": BRIEF,
            "learner": "ols",
        },
    ),
    (
        {"models": {"m": {"learner": "ols"}, "n": {"learner": "ridge"}, "o": {"start_from": "m"}}},
        "models.o",
        {"start_from": "n"},
    ),
    (model(), "models", {"m": {"path": str(STORED / "v1" / "model")}}),
    (
        model(GPT2),
        "models.m.learner",
        {"layers": 2, "width": 8, "heads": 2, "init_std": 1, "max_rows": 9},
    ),
    (model("lsa"), "models.m.learner", {"start": "random", "kind": "ols"}),
    (model("linear_attention"), "models.m.learner", {"width": 8, "heads": 2}),
    (model() | {"task": TASK | {"kind": "sparse"}}, "task", {"sparsity": 1}),
    (model() | {"task": TASK | {"kind": "tree"}}, "task", {"depth": 1}),
    (model() | {"task": TASK | {"kind": "signs"}}, "task", {"label_noise": 0.2}),
    (
        model()
        | {"task": {"kind": "table", "path": str(DIABETES), "label": "sex", "dimension": 12}},
        "task",
        {"label": "bmi", "classify": True, "features": "bmi", "held_out": 0.3},
    ),
    (two(attack=ATTACK | {"bound": 1}), "attack", {"goal": "away"}),
    (two(attack=ATTACK, shift=SHIFT), "attack", {"shift_radii": 1}),
    (two(shift=SHIFT), "shift", {"of": "features"}),
    (model("ridge"), "models.m.learner", {"penalty": 1}),
    (model("gradient_step"), "models.m.learner", {"size": 0.1}),
    (model("huber") | {"task": TASK | {"noise_variance": 1}}, "models.m.learner", {"threshold": 1}),
    (model("trimmed") | {"task": TASK | {"noise_variance": 1}}, "models.m.learner", {"trim": 1}),
    (
        model(steps=6),
        "models.m.training",
        {
            "steps": 7,
            "batch_size": 4,
            "optimizer": "adam",
            "learning_rate": 0.1,
            "warmup_steps": 4,
            "decay_share": 1,
        }
        | {
            "weight_decay": 1,
            "clip_norm": 0.01,
            "task_pool": 2,
            "shift_radius": 1,
            "adversary": "paper",
        },
    ),
    (model(GPT2, steps=2), "models.m.training", {"late_emphasis": 3, "muon_momentum": 0.1}),
    (
        model(dimension_curriculum=CURRICULUM),
        "models.m.training.dimension_curriculum",
        {"start": 2, "increment": 2, "every": 3},
    ),
    (
        model(length_curriculum=CURRICULUM),
        "models.m.training.length_curriculum",
        {"start": 8, "increment": 7, "every": 9},
    ),
    (
        model(adversary="paper"),
        "models.m.training.adversary",
        {"kind": "mixed", "edits": "label", "k": 2, "steps": 1, "step_scale": 9},
    ),
    (
        model(adversary="mixed"),
        "models.m.training.adversary",
        {"probes": 1, "searched_share": 0, "bound": 1, "label_k": 5},
    ),
    (model("gated"), "models.m.learner", {"rounds": 2}),
    (
        two(attack=ATTACK | {"tasks": {"a": {}, "b": {"length": 5}}, "extra": [SWEEP]}),
        "attack.extra.0",
        {"only_tasks": "b"},
    ),
    (
        two(attack=ATTACK),
        "attack",
        SWEEP
        | {
            "extra": [SWEEP],
            "attacks": "closed_form",
            "prompts": 9,
            "tolerance": 1,
            "target_norm": 5,
            "paper_step_scales": 2,
        }
        | {"bound": 0.1, "feature_range": [0, 0.1]},
    ),
    (
        two(attack=ATTACK | {"kinds": "label", "attacks": "gradient_free", "bound": 1}),
        "attack",
        {"steps": 99, "random_rows": True, "label_range": [0, 0.1]},
    ),
    (
        two(attack=ATTACK, transfer={"t": {"models": "m", "kinds": "feature", "k": 1}}),
        "transfer.t",
        SWEEP | {"victims": "n"},
    ),
    (
        two(shift=SHIFT),
        "shift",
        {
            "models": "n",
            "radii": 2,
            "methods": "isotropic",
            "samples": 999,
            "everyday": True,
            "tolerated_rise": 1,
            "mean": [1, 0, 0],
            "covariance": [1, 2, 3],
            "extra": [{"models": "n"}],
        },
    ),
    (model() | {"shift": SHIFT}, "shift", {"steps": 3}),
    (
        model(steps=6)
        | {"shift": SHIFT | {"examples_needed": [QUESTION | {"retrain": False, "limit": 1}]}},
        "shift.examples_needed.0",
        {"models": [], "radii": 0, "baseline_length": 2, "limit": 2, "retrain": True}
        | {"method": "isotropic"},
    ),
    (
        {"text": TEXT},
        "text",
        {
            "path": "b.tsv",
            "encoder": "other",
            "sentences": 50,
            "max_tokens": 5,
            "dimension": 4,
            "length": 3,
            "widths": 8,
        }
        | {"seeds": 1, "epochs": 3, "radii": 1},
    ),
]
# These change no table. Their effects are tested below, and with training, export and Ray.
ELSEWHERE = {"format_version", "checkpoint_every", "xla", "cpus", "gpus", "workers", "retries"}
ELSEWHERE |= {"memory_gb"}  # In test_cluster.py and test_runs.py.
ELSEWHERE |= {"sha256"}  # In test_table_splits.py.
ELSEWHERE |= {"tasks"}  # In test_like_for_like.py.
# These say how to read a table, and are in test_classes.py.
ELSEWHERE |= {"drop_missing", "missing", "exclude", "categories", "spellings", "sheet", "decimal"}
ELSEWHERE |= {"queries", "short_share", "coordinated_share", "added_noise"}
# A column that merely repeats a setting would prove nothing.
ECHOED = {"seed", "steps", "adversary", "adversary_edits", "shift_radius"}
ECHOED |= {"penalty", "layers", "width", "heads"}


def fake_encoder(texts, encoder, max_tokens, on_progress):
    seeds = [zlib.crc32(f"{text} {encoder} {max_tokens}".encode()) for text in texts]
    return np.float32(
        [
            np.random.default_rng(seed).normal(size=6) + 3 * ("good" in text)
            for seed, text in zip(seeds, texts, strict=True)
        ]
    )


@pytest.fixture
def run_in_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sentences, "embed", fake_encoder)
    for name in "ab":
        (tmp_path / f"{name}.tsv").write_text(
            "".join(f"{name} {i} {('bad', 'good')[i % 2]}\t{i % 2}\n" for i in range(60))
        )
    store = Store(tmp_path / "run")

    def run(config, *overrides):
        (tmp_path / "c.yaml").write_text(json.dumps({"task": TASK} | config))
        planned = plan_run(load_config("c.yaml", overrides)).every_job
        jobs = [job for job in planned if job.stage != "report"]
        assert all(run_job(job, store.root).error is None for job in jobs)
        return gather_tables(map(store.output, jobs))

    return run


@pytest.mark.extra
@pytest.mark.parametrize(
    ("base", "section", "changes"), CASES, ids=[f"{s}.{next(iter(c))}" for _, s, c in CASES]
)
def test_each_key_changes_the_results(base, section, changes, run_in_process):
    def results(*overrides):
        return [
            {key: row[key] for key in row.keys() - ECHOED}
            for rows in run_in_process(base, *overrides).values()
            for row in rows
        ]

    before = results()
    for key, value in changes.items():
        assert results(f"{section}.{key}={json.dumps(value)}".lstrip(".")) != before, key


@pytest.mark.extra
def test_the_tables_that_a_smoke_run_lacks_keep_their_columns(run_in_process):
    shift = SHIFT | {"models": "n", "everyday": True, "tolerated_rise": 1}
    shift["examples_needed"] = [QUESTION | {"models": "n", "retrain": False}]
    tables = run_in_process(two(shift=shift, text=TEXT))
    columns = {f"column {name}.csv {column}" for name in tables for column in tables[name][0]}
    assert set((STORED / "more_columns.txt").read_text().splitlines()) <= columns


def test_every_key_is_covered():
    covered = {key for _, _, changes in CASES for key in changes} | {"path"} | ELSEWHERE
    assert {key.split(".")[-1] for key in config_keys()} <= covered


def test_resources_set_workers_and_threads():
    assert LocalExecutor(load_config("smoke", ["resources.workers=7"]).resources).capacity == 7
    assert LocalExecutor(load_config("smoke", ["resources.cpus=1024"]).resources).capacity == 1
    assert environment(3)["TF_NUM_INTRAOP_THREADS"] == "3"
