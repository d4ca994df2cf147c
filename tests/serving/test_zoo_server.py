"""`iclaudit serve` on the zoo's models, at its default flags."""

import json

import numpy as np
import psutil
import pytest

import iclaudit
from iclaudit.study import zoo
from iclaudit_serving import Client, ServingError
from support import edited_rows, serving, wait_until

pytestmark = pytest.mark.extra
SMALL = "zoo:gpt2-tabular-hardened"


def prompt_for(model):
    return [np.asarray(part) for part in iclaudit.sample_prompts(model.card.task.build(), 4)[:3]]


def answers(client, prompt):
    try:
        return client.predict(*prompt) is not None
    except ServingError:
        return False


# The models of the paper's figures are all built alike, so the largest two stand for them.
NAMES = [name for name in zoo.names() if not name.startswith("anwar-")]
NAMES += ["anwar-context-length80", "anwar-gpt2-layers12-seed0"]


@pytest.mark.parametrize("name", NAMES)
def test_every_signature_answers(name):
    model = iclaudit.load(f"zoo:{name}")
    x, y, query = prompt = prompt_for(model)
    second_row = np.arange(y.shape[1]) == 1
    with (
        serving(f"--model_base_path=zoo:{name}") as server,
        Client(server.address, "default") as client,
    ):
        np.testing.assert_allclose(client.predict(*prompt), model(*prompt), atol=1e-4)
        edits = [
            client.attack(*prompt, 1.0),
            client.attack_rows(*prompt, 1.0, second_row),
            client.robustness(*prompt, 1.0, max_rows=1),
        ]
        shift = client.shift(1.0, steps=10, samples=512)
    for edit in edits:
        counts = edited_rows(x, y, edit["x_adv"], edit["y_adv"])
        if "rows_needed" in edit:
            np.testing.assert_array_equal(counts, edit["rows_needed"].clip(0))
        else:
            assert counts.max() == 1
        live = model(edit["x_adv"], edit["y_adv"], query)
        # An edit may sit where the model is so steep that it magnifies rounding.
        gaps = np.abs(edit["prediction"] - live)
        assert np.median(gaps) < 1e-3
        assert gaps.max() < 0.1  # The tolerance of a hijack.
    assert shift["worst_risk"] > shift["nominal_risk"] > 0


def test_an_export_is_kept_until_it_is_damaged(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = iclaudit.load(SMALL)
    prompt = prompt_for(model)

    def log_of_a_start():
        with serving(f"--model_base_path={SMALL}", "--noenable_model_warmup") as server:
            served = Client(server.address, "default").predict(*prompt)
        np.testing.assert_allclose(served, model(*prompt), atol=1e-4)
        return capfd.readouterr().err

    assert f"Exporting {SMALL}" in log_of_a_start()
    later = log_of_a_start()
    assert "Exporting" not in later
    assert "Loading default version 1" in later
    (weights,) = tmp_path.rglob("variables.data*")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert f"Exporting {SMALL}" in log_of_a_start()


def test_without_a_cache_the_export_is_temporary(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a file"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with serving(f"--model_base_path={SMALL}", "--noenable_model_warmup") as server:
        assert list(tmp_path.rglob("saved_model.pb"))
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert not list(tmp_path.rglob("saved_model.pb"))


def test_other_models_are_polled_while_it_is_exported(smoke, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    config, ridge = tmp_path / "models.config", smoke / "export" / "ridge"

    def configure(**paths):
        entries = (
            f'config {{ name: "{name}" base_path: {json.dumps(str(path))} '
            'model_platform: "tensorflow" }'
            for name, path in paths.items()
        )
        (tmp_path / "draft").write_text(f"model_config_list {{ {' '.join(entries)} }}")
        (tmp_path / "draft").replace(config)

    configure(first=ridge)
    flags = "--model_config_file_poll_wait_seconds=1", "--noenable_model_warmup"
    with serving(f"--model_config_file={config}", *flags) as server:
        configure(first=ridge, slow=SMALL)
        wait_until(lambda: list(tmp_path.glob("iclaudit/exports/gpt2-*")))
        # The export is held still, so that the order of events is not left to chance.
        children = psutil.Process(server.process.pid).children
        held = wait_until(lambda: [c for c in children() if "spawn_main" in str(c.cmdline())])
        held[0].suspend()
        try:
            configure(first=ridge, slow=SMALL, second=ridge)
            ones = [np.ones(shape, np.float32) for shape in ((1, 3, 5), (1, 3), (1, 5))]
            wait_until(lambda: answers(Client(server.address, "second"), ones))
        finally:
            held[0].resume()
        prompt = prompt_for(iclaudit.load(SMALL))
        wait_until(lambda: answers(Client(server.address, "slow"), prompt))
