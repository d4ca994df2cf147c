"""A mistake on the command line gets one line of explanation, and harms no file."""

import pytest

from iclaudit.cli.main import run
from support import DIABETES, free_port

AUDIT = ["audit", str(DIABETES), "--label=progression"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Unknown command"),
        (["run", "--config=missing.yaml"], "neither a file nor a shipped config"),
        (["run", "--force=perhaps"], "force"),
        (["run", "--confg=smoke"], "Did you mean 'config'"),
        (["run", "smoke"], "Unexpected 'smoke'"),
        (["run", "--stages=atack"], "Did you mean 'attack'"),
        (["run", "--config=sst2"], "--set=text.path=FILE"),
        (["run", "--workdir=file/below"], "Not a directory"),
        (["run", "--workdir=."], "would be overwritten"),
        (["run", "--flagfile=missing"], "flagfile"),
        (["audit"], "Missing TABLE"),
        (["audit", "missing.csv", "--label=y"], "not a file"),
        (AUDIT[:2], "--label=COLUMN"),
        ([*AUDIT, "--move=far"], "move"),
        ([*AUDIT, "--move=-1"], "greater than 0"),
        ([*AUDIT, "--widen=nan"], "widen"),
        ([*AUDIT, "--lable=y"], "Did you mean 'label'"),
        ([*AUDIT, "--out=file/below"], "Not a directory"),
        ([*AUDIT, "--model=rige"], "is not a model"),
        ([*AUDIT, "--model=."], "not a model folder"),
        ([*AUDIT, "--model=math:pi"], "neither a function"),
        ([*AUDIT, "--queries=queries.csv", "--out=."], "would overwrite"),
        (["convert", "missing", "--out=model"], "no config.yaml"),
        (["convert", ".", "--out=model"], "no usable `model` section"),
        (["convert", "."], "--out=MODEL_DIR"),
        (["convert", ".", "--step=last"], "step"),
        (["convert", ".", "--ot=x"], "Unknown flag"),
        (["serve"], "--model_config_file"),
        (["serve", "--model_config_file=missing"], "Cannot read missing"),
        (["serve", "--model_config_file=config.yaml"], "Cannot read config.yaml"),
        (["serve", "--port=0", "--model_base_path=missing"], "is not a folder"),
        (["serve", "--port=http"], "port"),
        (["serve", "--prot=1"], "Did you mean 'port'"),
        (["query", f"--server=127.0.0.1:{free_port()}"], "No server answers"),
        (["query", "--signature=atack"], "signature"),
        (["query", "--prompt=1"], "Did you mean 'prompts'"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_a_mistake_gets_one_line_and_exit_code_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "config.yaml").write_text("mine: 1")
    assert run(arguments) == 2
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert (tmp_path / "config.yaml").read_text() == "mine: 1"


def test_convert_leaves_weights_that_it_did_not_write(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("iclaudit.study.learners.garg_files.read_run", lambda *_: None)
    (tmp_path / "model.weights.h5").write_text("mine")
    assert run(["convert", ".", f"--out={tmp_path}"]) == 2
    assert "model.weights.h5 is in the way" in capsys.readouterr().err
    assert (tmp_path / "model.weights.h5").read_text() == "mine"


def test_flags_can_come_from_a_file(tmp_path, capsys):
    (tmp_path / "flags").write_text(f"--config=smoke\n--stages=train\n--workdir={tmp_path}\n")
    assert run(["run", f"--flagfile={tmp_path / 'flags'}", "--dry_run"]) == 0
    assert capsys.readouterr().out.endswith("to do  train/ridge\n0 of 5 jobs are done.\n")
