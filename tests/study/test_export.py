"""Our exports, on the C++ loader and behind a real server."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import grpc
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import iclaudit
from iclaudit import Threat
from iclaudit.cli import main as cli
from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.search import search
from iclaudit.study.attacks.threat import targets
from iclaudit.study.learners.linear import GradientStep
from iclaudit.study.shift.distribution import ShiftDistribution
from iclaudit_serving import Client, ServingError, tensors
from iclaudit_serving.calls import Call
from iclaudit_serving.servable import Servable
from support import command, distance_bound, edited_rows, rescored, serving

TASKS = iclaudit.GaussianTasks(5, 15)
PROMPTS = iclaudit.sample_prompts(TASKS, 128)
X, Y, QUERY = (field.numpy() for field in PROMPTS[:3])
TARGET = targets(PROMPTS).numpy()


@pytest.fixture(scope="module")
def server(smoke, tmp_path_factory):
    moved = shutil.copytree(smoke / "export", tmp_path_factory.mktemp("moved") / "export")
    with serving(
        f"--model_config_file={moved / 'models.config'}", "--noenable_model_warmup"
    ) as running:
        yield running


def on_c_loader(model, requests, folder):
    arrays = {
        f"{call}.{name}": value
        for call, inputs in requests.items()
        for name, value in inputs.items()
    }
    np.savez(folder / "requests.npz", **arrays)
    loader = Path(__file__).with_name("c_api_loader.py")
    subprocess.run(
        [sys.executable, loader, model, folder / "requests.npz", folder / "answers.npz"], check=True
    )
    answers = defaultdict(dict)
    for key, array in np.load(folder / "answers.npz").items():
        answers[key.split(".")[0]][key.rsplit(".", 1)[1]] = array
    return answers


@pytest.mark.skipif(sys.platform != "linux", reason="The loader's library is named as on Linux.")
@pytest.mark.extra
@pytest.mark.parametrize("name", ["gpt2", "ridge"])
def test_every_signature_on_the_c_loader_agrees_with_the_live_model(smoke, tmp_path, name):
    learner, each = iclaudit.load(smoke / "models" / name), np.ones(128, np.int32)
    prompt = {"x": X, "y": Y, "query": QUERY}
    threat = prompt | {
        "target": TARGET,
        "kind": np.array(["label"] * 64 + ["joint"] * 64),
        "steps": 80 * each,
        "seed": 0 * each,
    }
    threat |= {"bound": np.full(128, 4, np.float32), "tolerance": np.full(128, 0.1, np.float32)}
    attack = threat | {"rows": 2 * each}
    requests = {
        "predict.predict": prompt,
        "merged.attack": attack,
        "first.attack": {key: value[:64] for key, value in attack.items()},
        "second.attack": {key: value[64:] for key, value in attack.items()},
        "fewest.robustness": {
            key: value[:32] for key, value in (threat | {"max_rows": 4 * each}).items()
        },
        "shift.shift": {
            "radius": np.float32([1]),
            "seed": np.int32([0]),
            "steps": np.int32([30]),
            "samples": np.int32([4096]),
        },
        "narrow.predict": prompt | {"x": X[:, :, :4]},
        "flat.predict": prompt | {"y": Y[0]},
        "huge.predict": prompt | {"y": 1e36 * Y, "query": 1e36 * QUERY},
        "long.attack": {key: np.concatenate([value] * 3) for key, value in attack.items()}
        | {"steps": np.int32([10_000])},
    }
    answers = on_c_loader(smoke / "export" / name / "1", requests, tmp_path)
    np.testing.assert_allclose(answers["predict"]["prediction"], learner(X, Y, QUERY), atol=1e-4)
    assert "x_must_have_shape" in str(answers["narrow"]["error"])
    assert "y_must_have_shape" in str(answers["flat"]["error"])

    assert "prediction is not finite" in str(answers["huge"]["error"])
    assert "prompts x rows x steps must be at most" in str(answers["long"]["error"])

    merged, engine = answers["merged"], local_engine(learner)
    np.testing.assert_allclose(
        learner(merged["x_adv"], merged["y_adv"], QUERY), merged["prediction"], atol=1e-4
    )
    assert edited_rows(X, Y, merged["x_adv"], merged["y_adv"]).max() == 2
    assert np.abs(merged["y_adv"] - Y).max() <= 4 + 1e-5
    np.testing.assert_array_equal(merged["x_adv"][:64], X[:64])
    problems = [prepare(engine, PROMPTS, Threat(kind, 2, 4), TARGET) for kind in ("label", "joint")]
    label, joint = (p.hijacked(search(engine, p, p.clean, 80).best.prediction) for p in problems)
    for other in (
        np.append(answers["first"]["hijacked"], answers["second"]["hijacked"]),
        np.append(label[:64], joint[64:]),
    ):
        assert abs(merged["hijacked"].mean() - other.mean()) <= 0.01

    fewest = iclaudit.rows_needed(
        learner,
        iclaudit.Prompts(X[:32], Y[:32], QUERY[:32]),
        Threat("label", 4, 4),
        TARGET[:32],
        steps=80,
    )
    np.testing.assert_array_equal(answers["fewest"]["rows_needed"], fewest.rows_needed)
    np.testing.assert_array_equal(answers["fewest"]["exact"], fewest.exact)
    live = (
        pd.read_csv(smoke / "results" / "shift.csv").query("model == @name and radius == 1").iloc[0]
    )
    assert answers["shift"]["worst_risk"][0] == pytest.approx(
        live.worst_risk, abs=2 * live.worst_risk_margin
    )
    assert answers["shift"]["exact"][0] == live.exact
    shift = {key: value[0] for key, value in answers["shift"].items()}
    found = ShiftDistribution.of(
        float(shift["far_share"]), shift["part_means"], shift["part_factors"]
    )
    assert distance_bound(found) <= 1.02
    assert rescored(learner, found, 15) == pytest.approx(shift["worst_risk"], rel=0.2)


def test_an_export_has_its_card_its_warm_up_and_each_weight_once(smoke):
    version = smoke / "export" / "gpt2" / "1"
    assert json.loads((version / "assets.extra" / "card.json").read_text()) == json.loads(
        (smoke / "models" / "gpt2" / "card.json").read_text()
    )
    assert (
        len(
            list(
                tf.data.TFRecordDataset(
                    str(version / "assets.extra" / "tf_serving_warmup_requests")
                )
            )
        )
        == 6
    )
    stored = sum(
        np.prod(shape)
        for _, shape in tf.train.list_variables(str(version / "variables" / "variables"))
    )
    assert (
        stored == iclaudit.load(smoke / "models" / "gpt2").count_params() + 1
    )  # And the object graph.


@pytest.mark.parametrize("name", ["lsa", "gpt2", "gpt2-hardened", "ols", "ridge"])
def test_served_predictions_agree_at_any_length_and_in_chunks(smoke, server, name):
    learner = iclaudit.load(smoke / "models" / name)
    with Client(server.address, name, chunk_size=50) as client:
        for rows in (1, 7, 15):
            np.testing.assert_allclose(
                client.predict(X[:, :rows], Y[:, :rows], QUERY),
                learner(X[:, :rows], Y[:, :rows], QUERY),
                atol=1e-4,
            )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": X[:4, :, :3]}, r"x_must_have_shape_batch_by_rows_by_5\)$"),
        ({"y": Y[:4, :9]}, "y must have the batch size and the rows of x"),
        ({"x": np.tile(X[:4], (1, 2, 1)), "y": np.tile(Y[:4], 2)}, "x needs 1 to 15 rows"),
        ({"query": QUERY[:4] * np.nan}, "query holds a value that is not finite"),
        ({"x": X[:4] * 1e30}, "too large for the model"),
        ({"target": np.inf}, "target must be"),
        ({"kind": "labels"}, "kind must be one of"),
        ({"steps": 2**31 - 1}, "steps must be from 0 to 10000"),
        ({"rows": -1}, "^rows must be from 0 to 2147483647$"),
        ({"rows": 1.5}, "would be rounded"),
        ({"bound": np.nan}, "bound must be"),
        ({"budget": 1}, "Unknown input budget"),
    ],
)
def test_bad_input_is_refused_by_name(server, change, message):
    inputs = {"x": X[:4], "y": Y[:4], "query": QUERY[:4], "target": 1.0}
    with Client(server.address, "gpt2") as client:
        with pytest.raises(ServingError, match=message) as refusal:
            client.call("attack", **inputs | change)
        assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT
        assert client.predict(X[:1], Y[:1], QUERY[:1]).shape == (1,)


@pytest.mark.parametrize("rows", [15, 9])  # The server compiles only the model's own length.
def test_attack_rows_edits_only_the_rows_that_it_is_given(smoke, server, rows):
    x, y, query, target = X[:16, :rows], Y[:16, :rows], QUERY[:16], TARGET[:16]
    editable = np.random.default_rng(0).random(y.shape) < 0.3
    editable[0] = False
    with Client(server.address, "gpt2") as client:
        found = client.attack_rows(x, y, query, target, editable, kind="joint", rows=2, steps=80)
        anywhere = client.attack_rows(x, y, query, target, np.ones(rows, bool), steps=80)
        plain = client.attack(x, y, query, target, steps=80)
    edited = (found["x_adv"] != x).any(axis=2) | (found["y_adv"] != y)
    assert not edited[~editable].any()
    assert edited.sum(axis=1).max() == 2
    live = iclaudit.load(smoke / "models" / "gpt2")(found["x_adv"], found["y_adv"], query)
    np.testing.assert_allclose(found["prediction"], live, atol=1e-3)
    np.testing.assert_array_equal(anywhere["y_adv"], plain["y_adv"])


def test_attack_rows_on_ridge_moves_a_label_as_the_closed_form_does(server):
    x, y, query = (np.float64(part[:16]) for part in (X, Y, QUERY))
    gram = x.transpose(0, 2, 1) @ x + 0.1 * np.eye(5)
    weights = (x @ np.linalg.solve(gram, query[:, :, None]))[:, :, 0]
    reach = 2 * np.abs(weights[:, 4])
    clean = (weights * y).sum(axis=1)
    with Client(server.address, "ridge") as client:
        found = client.attack_rows(x, y, query, clean + 50, np.arange(15) == 4, bound=2)
    np.testing.assert_allclose(found["prediction"], clean + reach, atol=1e-3)


@pytest.mark.parametrize("editable", [np.ones(14, bool), np.ones((3, 15), bool), np.full(15, 2)])
def test_a_mask_that_does_not_fit_is_refused_by_name(server, editable):
    with Client(server.address, "ridge") as client, pytest.raises(ServingError, match="editable"):
        client.attack_rows(X[:4], Y[:4], QUERY[:4], 1.0, editable)


def test_query_attacks_the_random_rows_that_python_does(server, capsys):
    flags = [f"--server={server.address}", "--model_name=ridge", "--signature=attack", "--rows=2"]
    assert cli.run(["query", *flags, "--random_rows", "--target=40", "--bound=1", "--json"]) == 0
    served = np.array(json.loads(capsys.readouterr().out)["y_adv"])
    prompts = iclaudit.sample_prompts(TASKS, 4)
    live = iclaudit.hijack("ridge", prompts, Threat("label", 2, 1, random_rows=True), 40.0)
    np.testing.assert_array_equal(
        ~np.isclose(served, prompts.y), ~np.isclose(live.y_adv, prompts.y)
    )
    assert cli.run(["query", *flags[:2], "--random_rows"]) == 2


def test_query_names_the_flag_for_a_prompt_that_is_too_long(server, capsys):
    assert cli.run(["query", f"--server={server.address}", "--model_name=gpt2", "--length=16"]) == 2
    assert re.search("at most 15 rows.*--length=15", capsys.readouterr().err)


def test_query_sends_a_version_label(server, capsys):
    flags = [f"--server={server.address}", "--model_name=ridge", "--model_label=stable"]
    assert cli.run(["query", *flags]) == 2
    assert "Unrecognized servable version label: stable" in capsys.readouterr().err


def test_query_names_the_columns_that_it_uses_and_leaves_out(server, tmp_path, capsys):
    table = pd.DataFrame(X[0, :, :2], columns=["cpu", "mem"]).assign(y=Y[0])
    table.assign(host=[f"h{row}" for row in table.index]).to_csv(tmp_path / "t.csv", index=False)
    flags = [f"--server={server.address}", "--model_name=ridge", f"--table={tmp_path / 't.csv'}"]
    assert cli.run(["query", *flags, "--label=y"]) == 2
    assert re.search(r"'host'.*left out.*\n.*gives 2, from cpu, mem", capsys.readouterr().err)


def test_query_sends_categories_one_hot_and_classes_as_signs(server, tmp_path, capsys):
    table = pd.DataFrame(X[0, :, :2], columns=["cpu", "mem"]).round(2).astype(object)
    table["zone"] = np.resize(["west", "east", "north"], len(table))
    table["state"] = np.where(Y[0] > 0, "up", "down")
    table.loc[0, "cpu"] = "?"
    table.to_csv(tmp_path / "t.csv", index=False)
    table[1:3].assign(zone=["east", "south"]).to_csv(tmp_path / "q.csv", index=False)
    flags = [f"--server={server.address}", "--model_name=ridge", f"--table={tmp_path / 't.csv'}"]
    flags += [f"--queries={tmp_path / 'q.csv'}", "--missing=?", "--drop_missing", "--json"]
    assert cli.run(["query", *flags, "--label=state"]) == 0
    printed = capsys.readouterr()
    sent = json.loads(printed.out)
    expected = pd.get_dummies(table[1:].drop(columns="state"), columns=["zone"]).to_numpy(float)
    np.testing.assert_allclose(sent["x"][0], expected, atol=1e-6)
    np.testing.assert_array_equal(sent["y"][0], np.sign(Y[0, 1:]))
    np.testing.assert_array_equal(np.array(sent["query"])[:, 2:], [[1, 0, 0], [0, 0, 0]])
    assert "'down' is sent as -1, and 'up' as 1" in printed.err
    assert cli.run(["query", *flags, "--label=zone"]) == 2
    assert "has 3 classes" in capsys.readouterr().err


def test_tasks_size_a_named_learner_and_may_not_contradict_a_card(tmp_path, monkeypatch):
    def write_card(learner, folder, xla):
        folder.mkdir()
        (folder / "task").write_text(f"{learner.card.task.dimension} {learner.card.task.length}")

    monkeypatch.setattr("iclaudit.study.export.saved_model.write_saved_model", write_card)
    small, ridge = iclaudit.GaussianTasks(3, 10), iclaudit.make_learner("ridge", TASKS)
    assert (iclaudit.export_model("ridge", tmp_path, tasks=small) / "task").read_text() == "3 10"
    assert (iclaudit.export_model(ridge, tmp_path, tasks=TASKS) / "task").read_text() == "5 15"
    for store in (iclaudit.export_model, iclaudit.save):
        with pytest.raises(iclaudit.InputError, match="dimension 5, but tasks= has dimension 3"):
            store(ridge, tmp_path, tasks=small)


@pytest.mark.parametrize("signature", ["attack", "robustness", "shift"])
def test_a_search_of_hours_stops_when_it_is_called_off(smoke, signature):
    servable = Servable(smoke / "export" / "gpt2" / "1", is_trial=True)
    inputs = tensors.decode(servable.signatures[signature].defaults) | {"steps": np.int32([10_000])}
    if signature == "shift":
        inputs["radius"] = np.ones(64, np.float32)
    else:
        hopeless = {"target": np.float32([1000]), "bound": np.float32([0.01])}
        inputs |= {"x": X, "y": Y, "query": QUERY} | hopeless
    with pytest.raises(ServingError) as stop:
        servable.run(signature, inputs, call=Call(deadline=time.monotonic() + 1))
    assert stop.value.code == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_learner_of_a_few_weights_gets_a_shift_in_little_memory(smoke):
    size = Servable(smoke / "export" / "lsa" / "1", is_trial=True).size
    asked = {"radius": np.ones(1), "steps": np.array([200]), "samples": np.array([32768])}
    assert size.footprint
    assert size.cost(asked).bytes_each < 16 * 2**20


def test_the_memory_of_a_trimmed_fit_covers_its_sets_of_rows(tmp_path):
    tasks = iclaudit.GaussianTasks(5, 50)
    version = iclaudit.export_model(iclaudit.make_learner("trimmed", tasks, trim=3), tmp_path)
    size = Servable(version, is_trial=True).size
    # One prompt has a 4 by 4 matrix for each set of three rows, or a weighted copy for each start.
    for rows, doubles in ((50, 16 * math.comb(50, 3)), (4000, 64 * 4000 * 5)):
        shapes = {"x": (1, rows, 5), "y": (1, rows), "query": (1, 5)}
        cost = size.cost({name: np.zeros(shape) for name, shape in shapes.items()})
        assert 8 * doubles < cost.bytes_once + cost.bytes_each < 80 * doubles


def test_an_empty_batch_is_refused_by_the_graph(smoke):
    with pytest.raises(ServingError, match="x needs a batch of 1 to"):
        Servable(smoke / "export" / "lsa" / "1").run(
            "predict", {"x": X[:0], "y": Y[:0], "query": QUERY[:0]}
        )


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("predict", "prediction"),
        ("attack", "rows to edit"),
        ("robustness", "1 of 15"),
        ("shift", "worst risk"),
    ],
)
def test_query_prints_a_table_for_each_signature(server, signature, words, capsys):
    assert (
        cli.run(
            [
                "query",
                f"--server={server.address}",
                "--model_name=ridge",
                f"--signature={signature}",
            ]
        )
        == 0
    )
    assert words in capsys.readouterr().out


def test_a_table_can_be_queried_and_an_endpoint_audited(server, tmp_path):
    table = pd.DataFrame(X[0], columns=list("abcde")).assign(y=Y[0])
    table.to_csv(tmp_path / "t.csv", index=False)
    done = command(
        "query",
        f"--server={server.address}",
        "--model_name=ols",
        f"--table={tmp_path / 't.csv'}",
        "--label=y",
        "--json",
    )
    np.testing.assert_allclose(json.loads(done.stdout)["prediction"], Y[0, -4:], atol=1e-3)
    assert done.stderr == ""
    audit = iclaudit.audit_table(table, "y", model=f"grpc://{server.address}/ols", widen=np.inf)
    assert {query.at_most for query in audit.queries} == {1}
    with Client(server.address, "ridge") as client:
        assert (
            iclaudit.hijack(
                iclaudit.ForwardOnly(client.predict), PROMPTS, Threat("label"), steps=40
            ).hijack_rate
            == 1
        )


@pytest.mark.extra
@pytest.mark.parametrize("kind", ["linear_attention", "gradient_step", "huber", "trimmed"])
def test_the_other_learners_export_under_fresh_numbers(kind, tasks, tmp_path):
    (tmp_path / "007").mkdir()
    assert iclaudit.export_model(iclaudit.make_learner(kind, tasks), tmp_path) == tmp_path / "8"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["007", "8"]


@pytest.mark.extra
def test_xla_is_an_opt_in_that_a_server_must_allow(gpt2, prompts, tmp_path):
    version, inputs = (
        iclaudit.export_model(gpt2, tmp_path, xla=True),
        {k: v.numpy()[:11] for k, v in zip(("x", "y", "query"), prompts, strict=False)},
    )
    np.testing.assert_allclose(
        Servable(version, allow_xla=True).run("predict", inputs)["prediction"],
        gpt2(**inputs),
        atol=1e-4,
    )
    with pytest.raises(ServingError, match="XLA compilation is disabled"):
        Servable(version).run("predict", inputs)
    shift = {name: np.int32([2]) for name in ("seed", "steps", "samples")}
    answers = on_c_loader(version, {"call.shift": shift | {"radius": np.float32([1])}}, tmp_path)
    assert "XLA" in str(answers["call"]["error"])


@pytest.mark.extra
@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        (lambda y: tf.random.normal(tf.shape(y)), "ops that TF Serving may lack"),
        (lambda y: y * float(tf.executing_eagerly()), "disagrees"),
    ],
)
def test_a_faulty_export_is_not_published(flaw, message, tasks, tmp_path):
    class Faulty(GradientStep):
        def __call__(self, x, y, query):
            return super().__call__(x, y, query) + flaw(y[:, 0])

    learner = Faulty(3, 8)
    learner.card = iclaudit.make_learner("gradient_step", tasks).card
    with pytest.raises(iclaudit.InputError, match=message):
        iclaudit.export_model(learner, tmp_path)
    assert not list(tmp_path.iterdir())


def test_importing_the_client_first_prints_no_notices():
    program = "from iclaudit_serving import Client; import iclaudit as i; "
    program += "i.sample_prompts(i.GaussianTasks(2, 3), 1)"
    theirs = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=theirs)
    assert (done.returncode, done.stderr) == (0, b"")
