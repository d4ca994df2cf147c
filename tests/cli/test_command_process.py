"""The command as a process: its streams, its exit code, and how it stops."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from iclaudit.cli.main import run
from support import DIABETES, ICLAUDIT, command, wait_until

AUDIT = ["audit", str(DIABETES), "--label=progression", "--holdout=1", "--budget=4"]
MODELS = """
import atexit, ctypes, hashlib, multiprocessing, os, pathlib, signal, sys
import joblib

def mean(x, y, query):
    return y.mean(axis=-1)

def noisy():
    ctypes.CDLL(None).printf(b"from C")  # This stays in C's buffer until the exit.
    os.system("echo from a child")
    print("from Python", file=sys.__stdout__)
    atexit.register(print, "at the exit")
    with multiprocessing.get_context("fork").Pool(1) as pool:  # It ends its worker with SIGTERM.
        pool.apply_async(hashlib.pbkdf2_hmac, ["sha256", b"", b"", 2**31 - 1]).wait(0.2)
    return mean

def impatient():
    asked = set()

    def predict(x, y, query):
        asked.add(query.flat[2].item())
        if len(asked) == 3:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
            signal.raise_signal(signal.SIGINT)
        return mean(x, y, query)

    return predict

def busy(**_):
    joblib.Parallel(2)(joblib.delayed(abs)(number) for number in range(4))
    pathlib.Path("ready").touch()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # Native code, for many minutes.
"""


@pytest.fixture
def home(tmp_path):
    (tmp_path / "mine.py").write_text(MODELS)
    return tmp_path


def in_shell(arguments, redirections):
    words = ["sh", "-c", f'"$@" {redirections}', "sh", *ICLAUDIT, *arguments]
    return subprocess.run(words, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("flag", "redirections", "code"),
    [
        ("--min_rows=3", "2>/dev/full", 0),
        ("--min_rows=3", "2>&-", 0),
        ("--min_rows=three", "2>/dev/full", 2),
        ("--min_rows=300", ">/dev/full 2>/dev/full", 2),
    ],
)
def test_a_stream_that_fails_never_looks_like_a_verdict(tmp_path, flag, redirections, code):
    done = in_shell([*AUDIT, flag, "--json", f"--out={tmp_path}"], redirections)
    assert done.returncode == code
    if code == 0:
        assert json.loads(done.stdout)["verdict"] == "proved"


def test_nothing_that_a_model_prints_is_in_the_json(home):
    done = command(*AUDIT, "--model=mine:noisy", "--json", cwd=home)
    assert len(json.loads(done.stdout)["queries"]) == 1
    for words in ("from C", "from a child", "from Python", "at the exit"):
        assert words in done.stderr


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextlib.contextmanager
def busy(arguments, home):
    """The command, once its model has started workers. Afterwards all of them must have ended."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*ICLAUDIT, *arguments], cwd=home, **pipes) as process:
        family = [psutil.Process(process.pid)]
        try:
            wait_until((home / "ready").exists)
            family += family[0].children(recursive=True)
            assert len(family) > 3
            yield process
            said, _ = process.communicate(timeout=30)  # It returns once nobody holds the pipe.
            assert b"Warning" not in said
            wait_until(lambda: all(map(has_ended, family)), 30)
        finally:
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
    assert process.returncode == 128 + signal.SIGTERM


def test_sigterm_ends_an_audit_in_native_code_and_its_workers(home):
    with busy([*AUDIT, "--model=mine:busy"], home) as process:
        process.terminate()


@pytest.mark.extra
def test_sigterm_ends_a_studys_workers_and_theirs(home):
    (home / "c.yaml").write_text("models: {a: {learner: {kind: 'mine:busy'}}}")
    with busy(["run", "--config=c.yaml"], home) as process:
        process.terminate()
        wait_until((home / "runs" / "c" / "jobs" / "stop").exists)
        process.terminate()  # Or it would wait a minute for a checkpoint.


def test_ctrl_c_gives_the_bounds_so_far_and_no_verdict(home):
    flags = [*AUDIT, "--model=mine:impatient", "--holdout=all", "--min_rows=2"]
    values = json.loads(command(*flags, "--json", "--out=.", cwd=home, code=130).stdout)
    assert (values["unfinished"], values["verdict"], values["unanswered"]) == (True, None, [])
    assert 0 < len(values["queries"]) < 442
    assert "There is no verdict" in (home / "audit.html").read_text()
    assert "UNFINISHED" in command(*flags, cwd=home, code=130).stdout


LONG = "long words " * 4000


@pytest.mark.parametrize(
    ("last_row", "flags", "words"),
    [
        (f"{LONG},a", [], "is not a number"),
        (f"1,{LONG}", ["--to=c"], "is no class"),
        ("1,a", [f"--features={LONG}"], "has no column"),
        ("1,a", [f"--queries={LONG}"], "long words"),
    ],
    ids=["cell", "class", "column", "file"],
)
def test_a_long_cell_does_not_flood_an_error(tmp_path, capsys, last_row, flags, words):
    rows = "".join(f"{number}.5,{'ab'[number % 2]}\n" for number in range(40))
    (tmp_path / "t.csv").write_text(f"x,y\n{rows}{last_row}\n")
    assert run(["audit", str(tmp_path / "t.csv"), "--label=y", *flags]) == 2
    message = capsys.readouterr().err
    assert words in message
    assert len(message) < 2100


def test_nor_a_result(tmp_path, capsys):
    rows = "".join(f"{n}{LONG},{n}.5,{('a', LONG)[n % 2]}\n" for n in range(12))
    (tmp_path / "t.csv").write_text(f"name,x,y\n{rows}")
    assert run(["audit", str(tmp_path / "t.csv"), "--label=y", "--id=name"]) == 0
    assert len("".join(capsys.readouterr())) < 5000


def test_a_file_name_that_is_no_text_still_gives_a_page(tmp_path):
    table = tmp_path / os.fsdecode(b"caf\xe9.csv")
    table.write_bytes(DIABETES.read_bytes())
    assert run(["audit", str(table), *AUDIT[2:], f"--out={tmp_path}"]) == 0
    assert "caf\\udce9.csv" in (tmp_path / "audit.html").read_text()
