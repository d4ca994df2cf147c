"""Times each feature through Python, gRPC and the command, on a small and a large input.

Python's first call traces and compiles, and the second does not. For a question, the command is
`iclaudit query` to the same server. Usage: python benchmarks/serving/interfaces.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import iclaudit
import served
from iclaudit import GaussianTasks, Threat
from iclaudit_serving import Client

# A learner, its tasks, and the number of prompts. No default was tuned on these sizes.
CASES = {
    "small": ("huber", GaussianTasks(4, 11), 3),
    "large": ("zoo:gpt2-d20-hardened", GaussianTasks(20, 33), 24),
}
TARGET, SHIFT = 2.5, {"samples": 2048}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def questions(learner, prompts, client):
    """Yields each signature, its call in Python and over gRPC, and the command's flags."""
    arrays = [np.asarray(part) for part in prompts[:3]]
    yield "predict", lambda: learner(*prompts[:3]), lambda: client.predict(*arrays), []
    yield (
        "attack",
        lambda: iclaudit.hijack(learner, prompts, Threat("label", 2), TARGET),
        lambda: client.attack(*arrays, TARGET, rows=2),
        [f"--target={TARGET}", "--rows=2"],
    )
    yield (
        "robustness",
        lambda: iclaudit.rows_needed(learner, prompts, Threat("label", 3), TARGET, steps=200),
        lambda: client.robustness(*arrays, TARGET, max_rows=3, steps=200),
        [f"--target={TARGET}", "--max_rows=3", "--steps=200"],
    )
    yield (
        "shift",
        lambda: iclaudit.worst_shift(learner, learner.card.task.build(), 1.0, **SHIFT),
        lambda: client.shift(1.0, **SHIFT),
        None,  # The command has no flag for the samples.
    )


def time_case(size, name, tasks, count):
    is_stored = name.startswith("zoo:")
    learner = iclaudit.load(name) if is_stored else iclaudit.make_learner(name, tasks)
    prompts = iclaudit.sample_prompts(tasks, count)
    with tempfile.TemporaryDirectory() as base:
        print(f"{size:6}{'export':11}{seconds(lambda: iclaudit.export_model(learner, base)):8.2f}")
        with served.serving(base) as server, Client(server.address, "default") as client:
            query = [sys.executable, "-m", "iclaudit", "query", f"--server={server.address}"]
            query += [f"--prompts={count}", f"--length={tasks.length}"]
            for signature, in_python, over_grpc, flags in questions(learner, prompts, client):
                times = [seconds(work) for work in (in_python, in_python, over_grpc)]
                if flags is not None:
                    command = [*query, f"--signature={signature}", *flags]
                    options = {"check": True, "stdout": subprocess.DEVNULL}
                    times.append(seconds(lambda c=command, o=options: subprocess.run(c, **o)))
                print(f"{size:6}{signature:10}", *(f"{each:8.2f}" for each in times), flush=True)


def time_locally(size, name, in_python, arguments):
    """Times what has no gRPC form. The command runs in an empty folder."""
    times = [f"{seconds(in_python):8.2f}" for _ in range(2)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "iclaudit", *arguments]
        options = {"check": True, "capture_output": True, "cwd": folder}
        whole = seconds(lambda: subprocess.run(command, **options))
    print(f"{size:6}{name:10}", *times, f"{'':8}", f"{whole:8.2f}", flush=True)


def time_training(size, learner, tasks, steps):
    def in_python():
        model = iclaudit.make_learner(learner["kind"], tasks, **learner["options"])
        iclaudit.train(model, tasks, steps=steps)

    model = {
        "learner": {"kind": learner["kind"], **learner["options"]},
        "training": {"steps": steps},
    }
    config = {
        "task": {"dimension": tasks.dimension, "length": tasks.length},
        "models": {"m": model},
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(json.dumps(config))
        time_locally(size, "train", in_python, ["run", f"--config={path}", "--stages=train"])


def time_audit(size, rows, columns, model):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, columns))).add_prefix("x")
    table["label"] = np.where(table.sum(axis=1) + random.normal(size=rows) > 0, "yes", "no")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        table.to_csv(path, index=False)
        arguments = ["audit", str(path), "--label=label", f"--model={model}"]
        time_locally(
            size, "audit", lambda: iclaudit.audit_table(path, "label", model=model), arguments
        )


if __name__ == "__main__":
    print(f"{'':16}", *(f"{name:>8}" for name in ("Python", "again", "gRPC", "command")))
    for size, case in CASES.items():
        time_case(size, *case)
    time_training("small", {"kind": "lsa", "options": {}}, GaussianTasks(4, 11), 700)
    rows = {"kind": "rows", "options": {"layers": 5, "width": 48}}
    time_training("large", rows, GaussianTasks(14, 33), 500)
    time_audit("small", 130, 4, "ridge")
    time_audit("large", 2700, 17, "sklearn.linear_model:LogisticRegression")
