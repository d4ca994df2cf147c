"""Runs every example of the README with this Python's iclaudit, outside the checkout.

It needs nothing but iclaudit, so it can check an install that has no test tools. With --no_study,
it leaves out the examples that train and serve.
"""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from support import DIABETES, ICLAUDIT, ROOT, blocks, free_port, serving, wait_until

README = ROOT / "README.md"


class Example(NamedTuple):
    words: list[str]
    shown: list[str]


def of_command(start):
    """Return the README's commands that begin with `start`, each with the output that it shows."""
    text = "".join(blocks(README, "console"))
    parts = [part.splitlines() for part in re.split(r"^\$ ", text, flags=re.M)[1:]]
    return [Example(shlex.split(line), shown) for line, *shown in parts if line.startswith(start)]


def assert_shows(printed, shown, *, exactly=False):
    """Check that each line that is `shown` was `printed`, apart from a line of dots.

    Training rounds differently on each processor, so only `exactly` compares numbers too.
    """

    def shape(line):
        return line if exactly else re.sub(r"[\d.-]+", "#", line).split()

    printed_shapes = [shape(line) for line in printed.splitlines()]
    for line in shown:
        assert line == "..." or shape(line) in printed_shapes, f"{line}\nis not in\n{printed}"


def run(folder, *arguments):
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def check_audits(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    (audit,) = of_command("iclaudit audit")
    printed = run(folder, *ICLAUDIT, *audit.words[1:], "--out=audit").stdout
    assert_shows(printed, audit.shown, exactly=True)


def check_other_formats(folder):
    """Audit an Excel and a Parquet file, whose libraries are imported only when one is read."""
    import pandas as pd

    table = pd.read_csv(DIABETES)
    table.to_excel(folder / "table.xlsx", index=False)
    table.to_parquet(folder / "table.parquet")
    for name in ("table.xlsx", "table.parquet"):
        flags = ["--label=progression", "--model=sklearn.tree:DecisionTreeRegressor", "--budget=5"]
        assert "It takes" in run(folder, *ICLAUDIT, "audit", name, *flags).stdout


def check_zoo(folder):
    (program,) = blocks(README, "python")
    done = run(folder, sys.executable, "-c", program)
    assert int(done.stdout.split("%")[0]) >= 95
    assert not done.stderr, done.stderr
    (zoo,) = of_command("iclaudit zoo")
    assert_shows(run(folder, *ICLAUDIT, *zoo.words[1:]).stdout, zoo.shown, exactly=True)


def check_tensorboard(folder):
    (board,) = of_command("tensorboard")
    port = free_port()
    arguments = [sys.executable, "-m", "tensorboard.main", *board.words[1:], f"--port={port}"]

    def lists_the_runs():
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            contextlib.suppress(OSError),
            direct.open(f"http://localhost:{port}/data/runs") as page,
        ):
            return b"train/gpt2-hardened" in page.read()

    with subprocess.Popen(arguments, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(lists_the_runs)
        finally:
            process.terminate()


def check_pipeline(folder):
    for stage in of_command("iclaudit run"):
        done = run(folder, *ICLAUDIT, *stage.words[1:])
        assert_shows(done.stderr + done.stdout, stage.shown)
    assert (folder / "runs" / "tour" / "report.html").is_file()
    check_tensorboard(folder)
    (serve,), (query,) = of_command("iclaudit serve"), of_command("iclaudit query")
    with contextlib.chdir(folder), serving(*serve.words[2:]) as server:
        printed = run(folder, *ICLAUDIT, *query.words[1:], f"--server={server.address}").stdout
    assert_shows(printed, query.shown[:1])
    assert len(printed.splitlines()) == len(query.shown)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_audits(Path(scratch))
        check_zoo(Path(scratch))
        if "--no_study" not in sys.argv:
            check_other_formats(Path(scratch))
            check_pipeline(Path(scratch))
    print("The README's examples ran.")
