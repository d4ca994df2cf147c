"""Runs the README's examples and a tiny study with this Python's iclaudit, outside the checkout.

It needs nothing but iclaudit, so it can check an install that has no test tools.
"""

import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support import DIABETES, ICLAUDIT, ROOT, blocks, serving

# One small model that trains, through every stage of the smoke config.
TINY_STUDY = [
    "--set=models={lsa: {learner: lsa, training: {steps: 200, optimizer: adam}}}",
    "--set=attack.k=1",
    "--set=attack.kinds=label",
    "--set=transfer={}",
    "--set=shift={radii: 1, samples: 512, steps: 5}",
    "--set=export={}",
]


def run(folder, *arguments):
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def check_audits(folder):
    shutil.copytree(ROOT / "examples", folder / "examples")
    for block in blocks(ROOT / "README.md", "console"):
        command, *shown = block.splitlines()
        printed = run(folder, *ICLAUDIT, *shlex.split(command)[2:], "--out=audit").stdout
        assert printed.splitlines()[: len(shown)] == shown, printed


def check_hijack(folder):
    (program,) = blocks(ROOT / "README.md", "python")
    done = run(folder, sys.executable, "-c", program.replace("count=256", "count=16"))
    assert int(done.stdout.split("%")[0]) >= 90
    assert not done.stderr, done.stderr


def check_other_formats(folder):
    """Audit an Excel and a Parquet file, whose libraries are imported only when one is read."""
    import pandas as pd

    table = pd.read_csv(DIABETES)
    table.to_excel(folder / "table.xlsx", index=False)
    table.to_parquet(folder / "table.parquet")
    for name in ("table.xlsx", "table.parquet"):
        flags = ["--label=progression", "--model=sklearn.tree:DecisionTreeRegressor", "--budget=5"]
        assert "It takes" in run(folder, *ICLAUDIT, "audit", name, *flags).stdout


def check_study(folder):
    run(folder, *ICLAUDIT, "run", "--config=smoke", *TINY_STUDY)
    assert (folder / "runs" / "smoke" / "report.html").is_file()
    with serving("--model_name=lsa", f"--model_base_path={folder}/runs/smoke/export/lsa") as server:
        flags = [f"--server={server.address}", "--model_name=lsa"]
        assert run(folder, *ICLAUDIT, "query", *flags).stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        check_audits(Path(scratch))
        check_hijack(Path(scratch))
        if "--no_study" not in sys.argv:
            check_other_formats(Path(scratch))
            check_study(Path(scratch))
    print("The README's examples ran.")
