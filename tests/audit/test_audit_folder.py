"""`iclaudit audit --out` replaces only its own files, and they are there together or not at all."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from iclaudit.audit.output import data as output
from iclaudit.cli.audit_folder import FILES, AuditFolder
from iclaudit.cli.main import run
from support import DIABETES, STORED, command

AUDIT = ["audit", str(DIABETES), "--label=progression", "--holdout=2"]
# Each line that it reads starts an audit in a fork, so that the imports are paid for once. The
# audit is killed that many seconds after it starts, or after it starts to publish.
KILLER = """
import os, signal, sys, threading, time
import iclaudit.audit.api, iclaudit.audit.output.page
from iclaudit.cli import audit_folder, main

def timed(method, seconds):
    def start(*arguments):
        threading.Timer(seconds, os.kill, [os.getpid(), signal.SIGKILL]).start()
        return method(*arguments)
    return start

for line in sys.stdin:
    step, seconds = line.split()
    started = time.monotonic()
    if os.fork() == 0:
        sys.stdout = sys.stderr
        method = getattr(audit_folder.AuditFolder, step)
        setattr(audit_folder.AuditFolder, step, timed(method, float(seconds)))
        os._exit(main.run(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.wait()[1]), time.monotonic() - started, flush=True)
"""


def shown(folder):
    """Return the content of each of an audit's files that the `folder` has, by name."""
    return {name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()}


def audit(folder, *flags):
    return run([*AUDIT, f"--out={folder}", *flags])


def publish(folder, text):
    with (out := AuditFolder(folder)).claimed():
        out.publish(dict.fromkeys(FILES, text))


@pytest.fixture
def out(tmp_path, capsys):
    assert audit(tmp_path / "out", "--min_rows=3") == 0
    capsys.readouterr()
    return tmp_path / "out"


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("is_link", [False, True])
def test_a_file_in_the_way_is_named_before_any_work(tmp_path, capsys, name, is_link):
    if is_link:
        (tmp_path / name).symlink_to("elsewhere")
    else:
        (tmp_path / name).write_text("mine")
    assert audit(tmp_path, "--label=nothing") == 2
    assert f"{name} is in the way" in capsys.readouterr().err
    assert os.listdir(tmp_path) == [name]


def test_an_audit_replaces_its_own_files_and_no_others(out):
    before = shown(out)
    (out / "notes.txt").write_text("mine")
    assert audit(out, "--seed=1") == 0
    assert all(shown(out)[name] != before[name] for name in FILES)
    assert not any(path.is_symlink() or path.is_dir() for path in out.iterdir())
    assert (out / "notes.txt").read_text() == "mine"


def test_a_file_that_was_edited_since_stays_and_the_verdict_goes(out, capsys):
    edited = shown(out)["edits.csv"] + b"my remark\n"
    (out / "edits.csv").write_bytes(edited)
    assert audit(out) == 2
    assert "edits.csv is in the way" in capsys.readouterr().err
    assert shown(out) == {"edits.csv": edited}


@pytest.mark.parametrize("flags", [[], ["--move=far"]])
def test_an_earlier_output_that_is_an_input_now_stays(out, flags):
    assert audit(out, f"--queries={out / 'queries.csv'}", *flags) == 2
    assert list(shown(out)) == ["queries.csv"]


def test_a_file_that_arrives_during_the_audit_stays(tmp_path):
    with (out := AuditFolder(tmp_path)).claimed():
        (tmp_path / "edits.csv").write_text("mine")
        with pytest.raises(ValueError, match="in the way"):
            out.publish(dict.fromkeys(FILES, "ours"))
    assert shown(tmp_path) == {"edits.csv": b"mine"}


@pytest.mark.parametrize("release", ["v1", "v2", "v3"])
def test_a_folder_of_an_earlier_release_is_ours(tmp_path, release):
    shutil.unpack_archive(STORED / release / "audit-folder.tar.xz", tmp_path, filter="data")
    before = shown(tmp_path)
    assert audit(tmp_path, "--seed=1") == 0
    assert all(shown(tmp_path)[name] != before[name] for name in FILES)


@pytest.mark.parametrize(
    "flag",
    ["--min_rows=three", "--min_row=3", "stray", "--label=", "--label=no", "--flagfile=no"],
)
def test_a_failed_audit_leaves_no_earlier_verdict(out, flag):
    assert run([*AUDIT, flag, "--out", str(out)]) == 2
    assert shown(out) == {}
    assert audit(out) == 0


def test_bad_flags_in_a_flagfile_leave_no_earlier_verdict(out, tmp_path):
    (tmp_path / "flags").write_text(f"--min_rows=three\n--out={out}\n")
    assert run([*AUDIT, f"--flagfile={tmp_path / 'flags'}"]) == 2
    assert shown(out) == {}


def test_an_audit_that_cannot_write_leaves_no_earlier_verdict(out):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    done = command(*AUDIT, "--min_rows=300", f"--out={out}", code=2, preexec_fn=limit)
    assert f"Cannot write to {out}" in done.stderr
    assert shown(out) == {}


def test_a_second_audit_of_one_folder_is_refused(tmp_path, capsys):
    with (first := AuditFolder(tmp_path)).claimed():
        first.publish(dict.fromkeys(FILES, "first"))
        assert audit(tmp_path) == audit(tmp_path, "--move=far") == 2
    assert "Another audit is using" in capsys.readouterr().err
    assert shown(tmp_path) == dict.fromkeys(FILES, b"first")


def test_a_file_system_without_links_will_do(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", refuse)
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    for text in ("old", "new"):
        publish(tmp_path, text)
    assert shown(tmp_path) == dict.fromkeys(FILES, b"new")


def test_the_files_are_together_at_every_step_and_the_next_audit_recovers(tmp_path, monkeypatch):
    """Copy the folder after each file operation, to see what a kill at that step would leave."""
    publish(tmp_path / "out", "old")
    copies, numbers = [], itertools.count()

    def copying(change):
        def step(*arguments, **options):
            change(*arguments, **options)
            copies.append(tmp_path / str(next(numbers)))
            subprocess.run(["cp", "-a", tmp_path / "out", copies[-1]], check=True)

        return step

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "link", "symlink", "unlink", "mkdir", "rmdir"):
            patch.setattr(os, name, copying(getattr(os, name)))
        publish(tmp_path / "out", "new")
    states = [state for state, _ in itertools.groupby(map(shown, copies))]
    assert states == [dict.fromkeys(FILES, b"old"), {}, dict.fromkeys(FILES, b"new")]
    for copy in copies:
        publish(copy, "next")
        assert shown(copy) == dict.fromkeys(FILES, b"next")


def test_an_audit_killed_at_20_random_moments_leaves_a_whole_output_or_none(out, tmp_path):
    old, moments = shown(out), random.Random(0)
    folder = tmp_path / "killed"
    arguments = [sys.executable, "-c", KILLER, *AUDIT, "--seed=1", f"--out={folder}"]
    with subprocess.Popen(arguments, stdin=-1, stdout=-1, text=True, bufsize=1) as killer:

        def kill_after(step, seconds):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(out, folder)
            print(step, seconds, file=killer.stdin)
            return map(float, killer.stdout.readline().split())

        code, whole_seconds = kill_after("claimed", 600)
        new, kills = shown(folder), 0
        assert (code, list(new)) == (0, list(FILES))
        # Most moments of an audit change no file, so two in three fall where files do change.
        spans = itertools.cycle([("claimed", whole_seconds), ("claimed", 0.005), ("publish", 0.02)])
        for step, span in itertools.islice(spans, 200):
            code, _ = kill_after(step, moments.uniform(0, span))
            assert shown(folder) in (old, new, {})
            publish(folder, "next")
            kills += code == -signal.SIGKILL
            if kills == 20:
                break
    assert kills == 20


def test_an_added_row_is_numbered_after_the_files_last_row(tmp_path):
    (tmp_path / "t.csv").write_text(DIABETES.read_text() + "," * 10 + "5\n")
    flags = [*AUDIT[2:], "--kind=add", "--drop_missing", f"--out={tmp_path}"]
    assert run(["audit", str(tmp_path / "t.csv"), *flags]) == 0
    assert pd.read_csv(tmp_path / "edits.csv").row.min() == 444


@pytest.mark.parametrize("kind", ["label", "add", "drop"])
def test_with_every_row_as_a_query_only_the_weakest_edits_are_listed(
    tmp_path, monkeypatch, capsys, kind
):
    monkeypatch.setattr(output, "MAX_EDIT_LINES", 15)
    pd.read_csv(DIABETES)[["bmi", "progression"]][:24].to_csv(tmp_path / "t.csv", index=False)
    flags = ["--label=progression", "--holdout=all", "--move=15", f"--kind={kind}", "--json"]
    assert run(["audit", str(tmp_path / "t.csv"), *flags, f"--out={tmp_path}"]) == 0
    said = capsys.readouterr()
    needed = {q["row"]: q["at_most"] for q in json.loads(said.out)["queries"] if q["at_most"]}
    edits = pd.read_csv(tmp_path / "edits.csv")
    listed = edits.groupby("query_row").row.nunique().to_dict()
    assert len(edits) <= 15
    assert listed.items() < needed.items()
    assert max(listed.values()) <= min(needed[row] for row in needed.keys() - listed.keys())
    assert len(pd.read_csv(tmp_path / "queries.csv")) == 24
    for text in (said.err, (tmp_path / "audit.html").read_text()):
        assert f"weakest {len(listed)} of {len(needed)} queries" in text
