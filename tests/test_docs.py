"""The manual's examples run, at small size: the smoke run stands in for the longer ones."""

import re
import shlex
import shutil

import nbclient
import nbformat
import pandas as pd
import pytest

import iclaudit
import readme_examples
from iclaudit.cli.main import run
from iclaudit.study.config.loading import load_config
from iclaudit.study.stages.pipeline import plan_run
from mock_server import mock_server
from support import DIABETES, ROOT, blocks, serving
from surface import config_keys

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "examples" / "tutorial.ipynb"


def shrunk(program):
    return re.sub(r"\bcount=\d+", "count=8", re.sub(r"\bsteps=\d+", "steps=20", program))


@pytest.fixture(scope="module")
def address(smoke):
    with serving(
        "--model_name=gpt2", f"--model_base_path={smoke}/export/gpt2", "--noenable_model_warmup"
    ) as server:
        yield server.address


@pytest.fixture(scope="module")
def zoo_address():
    with serving(
        "--model_name=gpt2", "--model_base_path=zoo:gpt2-d20", "--noenable_model_warmup"
    ) as server:
        yield server.address


@pytest.fixture(scope="module")
def language_url():
    with mock_server(["billing", "technical"]) as mock:
        yield mock.url


@pytest.mark.extra
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, smoke, language_url, tmp_path, monkeypatch, request):
    serves_the_zoo = page.name == "serving-tutorial.md"
    address = request.getfixturevalue("zoo_address" if serves_the_zoo else "address")
    shutil.copytree(smoke / "models", tmp_path / "runs" / "quick" / "models")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(DIABETES, tmp_path / "train.tsv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    namespace = {}
    for program in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", program):
            (tmp_path / named[1]).write_text(program)
        exec(shrunk(program).replace("localhost:8500", address), namespace)
    for config in blocks(page, "yaml"):
        (tmp_path / "study.yaml").write_text(config)
        assert plan_run(load_config("study.yaml")).every_job
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        # Serving and converting are run by their own tests; here their flags must parse.
        endings = {
            "run": ["--dry_run"],
            "query": [f"--server={address}"],
            "audit": ["--holdout=1", "--budget=4"],
        }
        if "--signature" in line:
            endings["query"].append("--steps=20")
        if "--base_url" in line:
            endings["audit"] = [f"--base_url={language_url}", "--cache=none"]
        if words[:1] == ["iclaudit"] and words[1] in endings:
            assert run([*words[1:], *endings[words[1]]]) in (0, 1, 3), line
        elif words[:1] == ["iclaudit"]:
            with monkeypatch.context() as patch:
                patch.setattr(f"iclaudit.cli.{words[1]}.main", lambda *_: 0)
                assert run(words[1:]) == 0, line


@pytest.mark.extra
def test_the_python_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(
        shrunk((ROOT / "examples" / "harden.py").read_text()).replace(
            '"gpt2", tasks', '"gpt2", tasks, layers=1'
        ),
        {},
    )
    assert "Hardened: at least" in capsys.readouterr().out


def test_the_tutorial_is_stored_with_its_outputs():
    cells = nbformat.read(TUTORIAL, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert sum("image/png" in each.get("data", {}) for cell in code for each in cell.outputs) >= 2
    for target in re.findall(
        r"\]\((.*?)\)", "".join(cell.source for cell in cells if cell not in code)
    ):
        assert (TUTORIAL.parent / target).exists(), target


@pytest.mark.extra
def test_the_tutorial_runs_in_a_jupyter_kernel_and_shows_progress(tmp_path):
    notebook, frames = nbformat.read(TUTORIAL, 4), []

    class Watching(nbclient.NotebookClient):
        def process_message(self, message, *arguments):
            frames.append(message["content"].get("data", {}).get("text/html", ""))
            return super().process_message(message, *arguments)

    notebook.cells.append(
        nbformat.v4.new_code_cell(
            "assert results['hardened'].hijack_rate < results['plain'].hijack_rate - 0.3\n"
            "assert abs(answers['k = 7'] - 10).min() < 0.2"
        )
    )
    Watching(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any(re.match('<progress value=".*Training', frame) for frame in frames)
    assert any("The hijack rate is at least" in frame for frame in frames)
    assert "<progress" not in nbformat.writes(notebook)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_headings_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (name or page.name)).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("example", readme_examples.of_command("iclaudit audit"), ids=["table"])
def test_the_readme_shows_what_its_audit_prints(example, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert run(example.words[1:]) == 0
    assert capsys.readouterr().out.splitlines() == example.shown


def test_the_readme_shows_the_zoos_leaderboard(capsys):
    (example,) = readme_examples.of_command("iclaudit zoo")
    assert run(["zoo"]) == 0
    readme_examples.assert_shows(capsys.readouterr().out, example.shown, exactly=True)


def test_langchains_selector_picks_the_rows_that_the_audit_shows():
    recipe = {}
    exec(blocks(ROOT / "docs" / "stores.md", "python")[-1], recipe)
    store, asked = (
        pd.read_csv(ROOT / "examples" / f"{name}.csv") for name in ("store", "questions")
    )
    options = {"queries": asked, "exclude": "added_by", "retriever": recipe["retrieve"]}
    result = iclaudit.audit_table(store, "intent", model="neighbours", **options)
    for query, text in zip(result.queries, asked.text, strict=True):
        chosen = recipe["selector_of"](tuple(store.text)).select_examples({"text": text})
        rows = [example["position"] for example in chosen]
        assert query.retrieved == [row + 1 for row in rows]
        assert query.prediction == store.intent[rows].mode()[0]
        assert query.exact
        assert result.edited(query).intent[rows].mode()[0] != query.prediction


def test_every_config_key_is_documented():
    text = "".join((ROOT / "docs" / name).read_text() for name in ("configs.md", "learners.md"))
    documented = set(re.findall(r"`(\w+)", text))
    assert {key.split(".")[-1] for key in config_keys()} <= documented
