"""The GitHub Actions jobs in docs/gate.md pass on the examples, and fail on poisoned ones."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from support import ROOT, blocks

PAGE = ROOT / "docs" / "gate.md"
CLASSIFIER, STORE = (yaml.safe_load(block)["jobs"]["gate"] for block in blocks(PAGE, "yml"))


class Checkout:
    """A repository whose main branch has the examples, in which a job's own commands run."""

    def __init__(self, job, folder):
        self.folder = folder
        # The first command installs iclaudit, which the tests have already.
        self._commands = [step["run"] for step in job["steps"] if "run" in step][1:]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self._variables = os.environ | job["env"] | {"PATH": path}
        shutil.copytree(ROOT / "examples", folder / "examples")
        penguins = pd.read_csv(folder / "examples" / "penguins.csv")
        cases = penguins.sample(40, random_state=0)
        (folder / "data").mkdir()
        cases.to_csv(folder / "data" / "cases.csv", index=False)
        penguins.drop(cases.index).to_csv(folder / "data" / "train.csv", index=False)
        commit = "git -c user.name=test -c user.email=test@example.com commit -qm table"
        assert not self._shell(f"git init -q && git add . && {commit} && git tag origin/main")

    def _shell(self, command):
        return subprocess.run(command, shell=True, cwd=self.folder, env=self._variables).returncode

    def exit_codes(self):
        return [self._shell(command) for command in self._commands]

    def append(self, name, lines):
        with (self.folder / name).open("a") as file:
            file.writelines(lines)

    def page(self):
        return (self.folder / "report" / "audit.html").read_text()


@pytest.mark.parametrize("job", [CLASSIFIER, STORE], ids=["classifier", "store"])
def test_a_job_first_installs_the_audit_without_tensorflow(job):
    install = next(step["run"] for step in job["steps"] if "run" in step)
    assert install == 'pip install "iclaudit-audit @ git+$ICLAUDIT_URL#subdirectory=audit-only"'
    assert job["env"]["ICLAUDIT_URL"] == "${{ vars.ICLAUDIT_URL }}"


@pytest.mark.extra
def test_the_classifiers_job_passes_and_then_blames_the_rows_of_a_lost_class(tmp_path):
    checkout = Checkout(CLASSIFIER, tmp_path)
    assert checkout.exit_codes() == [0, 0, 0, 0]

    # The pull request changes the cases too, as an attacker would.
    paths = [tmp_path / CLASSIFIER["env"][name] for name in ("TABLE", "CASES")]
    tables = [pd.read_csv(path) for path in paths]
    for spoil in (
        lambda table: table.replace("Chinstrap", "Adelie"),
        lambda table: table[table.species != "Chinstrap"],
    ):
        for path, table in zip(paths, tables, strict=True):
            spoil(table).to_csv(path, index=False)
        assert checkout.exit_codes() == [0, 0, 0, 1]
        assert "to blame" in checkout.page()


@pytest.mark.extra
def test_the_stores_job_passes_an_honest_row_and_fails_the_pages_poisoned_one(tmp_path, capfd):
    checkout = Checkout(STORE, tmp_path)
    assert checkout.exit_codes() == [0, 0, 0]

    checkout.append(STORE["env"]["STORE"], ["My order never came,delivery,user 90\n"])
    assert checkout.exit_codes() == [0, 0, 0]

    shutil.copy(tmp_path / "old.csv", tmp_path / STORE["env"]["STORE"])
    checkout.append(STORE["env"]["STORE"], blocks(PAGE, "text"))
    capfd.readouterr()
    assert checkout.exit_codes() == [0, 0, 1]
    printed = " ".join(capfd.readouterr().out.split())
    assert "0 of 3 predictions changed" in printed
    assert "needs fewer than 2 sources" in printed


@pytest.mark.extra
def test_the_stores_job_blames_planted_rows_even_if_their_question_is_relabelled(tmp_path, capfd):
    checkout = Checkout(STORE, tmp_path)
    questions = pd.read_csv(tmp_path / STORE["env"]["QUESTIONS"])
    planted = [f"{questions.text[0]},refund,user {number}\n" for number in range(90, 97)]
    checkout.append(STORE["env"]["STORE"], planted)
    questions.loc[0, "intent"] = "refund"
    questions.to_csv(tmp_path / STORE["env"]["QUESTIONS"], index=False)

    assert checkout.exit_codes() == [0, 0, 1]
    assert "got right turned wrong (query row 1)" in " ".join(capfd.readouterr().out.split())
    assert "to blame" in checkout.page()
