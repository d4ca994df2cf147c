"""What every command shares: the exit code of a crash, the help, and the console's encoding."""

import importlib
import os
import re
import subprocess
import sys
import typing

import pytest

from iclaudit import audit_table
from iclaudit.audit.registry import THREATS
from iclaudit.audit.settings import AuditSettings
from iclaudit.cli import convert, main, run, settings_flags
from iclaudit.study.stages import STAGES
from support import DIABETES, command

BUILT_IN_THREATS = list(THREATS)  # Other tests register threats of their own.
EXITING_MODEL = """
import sys

def predict(x, y, query):
    sys.exit({code})

def make():
    return predict
"""


def assert_crashed(code, output, cause):
    assert (code, output.out) == (4, "")
    assert "Traceback" in output.err
    assert cause in output.err
    assert "report it as a bug" in output.err.splitlines()[-1]


@pytest.mark.parametrize(
    "error", [ZeroDivisionError(), ValueError(), MemoryError(), SystemExit(0), GeneratorExit()]
)
def test_no_crash_has_the_exit_code_of_a_verdict(error, monkeypatch, capsys):
    def crash(*_):
        raise error

    monkeypatch.setattr(convert, "main", crash)
    assert_crashed(main.run(["convert", "."]), capsys.readouterr(), type(error).__name__)


@pytest.mark.parametrize("code", [0, 1, 3])
def test_a_model_cannot_choose_the_verdict_by_exiting(code, tmp_path, monkeypatch, capsys):
    (tmp_path / f"exits_with_{code}.py").write_text(EXITING_MODEL.format(code=code))
    monkeypatch.syspath_prepend(tmp_path)
    flags = ["--label=progression", f"--model=exits_with_{code}:make", "--min_rows=2"]
    assert_crashed(main.run(["audit", str(DIABETES), *flags]), capsys.readouterr(), "SystemExit")


def test_a_broken_installation_is_a_crash():
    program = "import sys; sys.modules['absl'] = None; import iclaudit.cli.main as m; m.main()"
    done = subprocess.run([sys.executable, "-c", program, "audit"], capture_output=True)
    assert done.returncode == 4


def test_help_puts_flags_under_their_headings(capsys):
    assert main.run(["serve", "--help"]) == 0
    addresses, others = capsys.readouterr().out.split("\nAddresses:\n")[1].split("\nModels:\n")
    assert "--port: The gRPC port; 0 picks a free one. Default: 8500." in addresses
    assert "--port:" not in others
    assert "--model_name:" in others


@pytest.mark.parametrize(
    "arguments",
    ["serve --port=65536", "query --seed=2147483648", "query --prompts=0", "query --timeout=0"],
)
def test_a_flag_keeps_the_limits_of_its_field(arguments, capsys):
    assert main.run(arguments.split()) == 2
    assert f"iclaudit: {arguments.split()[1]}: " in capsys.readouterr().err


def test_a_repeatable_flag_is_not_split_at_commas():
    values = settings_flags.defined(run.SETTINGS)
    values(["run", "--set=attack.k=[1,2]", "--set=seed=1", "--stages=train,attack"])
    assert values.set == ["attack.k=[1,2]", "seed=1"]
    assert values.stages == ["train", "attack"]


@pytest.mark.parametrize("name", main.COMMANDS)
def test_each_command_has_help(name, capsys):
    assert main.run([name, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: iclaudit {name}")


def help_by_flag(name, capsys):
    assert main.run([name, "--help"]) == 0
    entries = re.findall(r"^  --(\w+): (.*(?:\n      .*)*)", capsys.readouterr().out, re.M)
    return {flag: " ".join(text.split()) for flag, text in entries}


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for part in typing.get_args(annotation) for value in literals(part)]


@pytest.mark.parametrize("name", main.COMMANDS)
def test_help_names_every_permitted_value(name, capsys):
    # These two flags are checked against a registry, and not by their type.
    permitted = {"audit": {"kind": BUILT_IN_THREATS}, "run": {"stages": STAGES}}.get(name, {})
    for settings in importlib.import_module(f"iclaudit.cli.{name}").SETTINGS:
        for key, field in settings.model_fields.items():
            permitted.setdefault(field.alias or key, literals(field.annotation))
    entries = help_by_flag(name, capsys)
    for flag, values in permitted.items():
        words = re.findall(r"\w+|'[.,]'", entries[flag])
        assert all(value in words or repr(value) in words for value in values), flag


def test_help_gives_choices_and_defaults_as_they_are_typed(capsys):
    entries = help_by_flag("query", capsys)
    assert entries["kind"].endswith("One of: feature, label, joint. Default: label.")
    assert entries["decimal"].endswith("One of: '.', ','.")
    assert entries["radius"].endswith("Default: 0.5,1,2.")
    assert entries["seed"].endswith("Default: 0.")
    assert "Default" not in entries["json"]


def test_a_console_that_lacks_a_character_gets_its_escape(tmp_path):
    table = tmp_path / "table.csv"
    table.write_text(DIABETES.read_text().replace("progression", "ρ"), encoding="utf-8")
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    done = command("audit", table, "--label=ρ", "--holdout=1", env=environment, encoding="cp1252")
    assert "\\u03c1" in done.stdout


def test_every_option_of_an_audit_is_in_its_help_and_its_docstring(capsys):
    assert main.run(["audit", "--help"]) == 0
    printed = capsys.readouterr().out
    for name, field in AuditSettings.model_fields.items():
        assert f"  --{name}: {field.description[:30]}" in printed
        assert f"    {name}: {field.description[:30]}" in audit_table.__doc__
