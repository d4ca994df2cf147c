"""How long a newcomer waits: whole commands, each in a new process and an empty folder.

Usage: python benchmarks/speed/commands.py [--repeats=3] [demo quick smoke hijack export serve]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from iclaudit_serving import Client

PYTHON, ICLAUDIT = [sys.executable, "-c"], [sys.executable, "-m", "iclaudit"]
MODEL = "zoo:gpt2-d20-hardened"
HIJACK = """
import iclaudit
prompts = iclaudit.sample_prompts(iclaudit.GaussianTasks(dimension=20, length=40), count=256)
print(iclaudit.hijack("zoo:gpt2-d20", prompts, iclaudit.Threat("feature", k=1)).hijack_rate)
"""
COMMANDS = {
    "demo": [sys.executable, Path(__file__).resolve().parents[2] / "examples" / "demo.py"],
    "quick": [*ICLAUDIT, "run", "--config=quick"],
    "smoke": [*ICLAUDIT, "run", "--config=smoke"],
    "hijack": [*PYTHON, HIJACK],
    "export": [*PYTHON, f"import iclaudit; iclaudit.export_model('{MODEL}', 'export')"],
    "serve": [*ICLAUDIT, "serve", "--port=0", f"--model_base_path={MODEL}"],
}
ALSO_WARM = ("hijack", "serve")


def resident_bytes(process):
    """Sums over a process and its descendants, so a library that they share counts for each."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def first_answer(log):
    """Asks for an attack once the server has said where it listens. Returns whether it has."""
    ready = [line for line in log.read_text().splitlines() if line.startswith("Serving gRPC")]
    if ready:
        x = np.random.default_rng(0).normal(size=(1, 41, 20))
        with Client(ready[0].split()[-1], "default", timeout=600) as client:
            client.attack(x[:, :40], x[:, :40].sum(axis=2), x[:, 40], target=1.0)
    return bool(ready)


def measure(name, folder):
    """Returns the seconds and the most gigabytes that a command takes."""
    log, started, peak = folder / "log", time.perf_counter(), 0
    options = {"cwd": folder, "env": os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}}
    with log.open("w") as output:
        process = psutil.Popen(COMMANDS[name], stdout=output, stderr=subprocess.STDOUT, **options)
    while process.poll() is None and not (name == "serve" and first_answer(log)):
        peak = max(peak, resident_bytes(process))
        time.sleep(0.2)
    seconds = time.perf_counter() - started
    if process.poll() is None:
        process.terminate()
    if process.wait():
        sys.exit(log.read_text())
    return seconds, peak / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(COMMANDS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names * arguments.repeats:
        with tempfile.TemporaryDirectory() as folder:
            for cache in ("empty", "warm") if name in ALSO_WARM else ("empty",):
                seconds, gigabytes = measure(name, Path(folder))
                print(f"{name:8}{cache:6}cache {seconds:6.1f} s {gigabytes:5.2f} GB", flush=True)
