"""The embedded server on loopback: its overhead, then two minutes of load while versions appear.

Usage: server_load.py RUN_DIR, for a finished `quick` or `smoke` run.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import iclaudit
from iclaudit_serving import Client
from iclaudit_serving.servable import Servable

SECONDS, CLIENTS = 120, 16
PROMPTS = iclaudit.sample_prompts(iclaudit.GaussianTasks(5, 15), 64)
X, Y, QUERY = (field.numpy() for field in PROMPTS[:3])


def medians(calls, repeats):
    """Times the calls in turn, so that a drifting machine treats them alike."""
    seconds = np.zeros((repeats + 1, len(calls)))
    for turn, index in np.ndindex(seconds.shape):
        started = time.perf_counter()
        calls[index]()
        seconds[turn, index] = time.perf_counter() - started
    return np.median(seconds[1:], axis=0)


def overhead(client, version):
    local, one = Servable(version), {"x": X[:1], "y": Y[:1], "query": QUERY[:1]}
    inside, served = medians(
        [lambda: local.run("predict", one), lambda: client.predict(**one)], 500
    )
    print(f"predict: {1e3 * inside:.2f} ms in process, {1e3 * served:.2f} ms served")
    many = {"x": X, "y": Y, "query": QUERY, "target": np.float32([3]), "steps": np.int32([100])}
    every = many | {
        "kind": np.array([b"label"], object),
        "rows": np.int32([1]),
        "seed": np.int32([0]),
    }
    every |= {"bound": np.float32([np.inf]), "tolerance": np.float32([0.1])}
    inside, served = medians([lambda: local.run("attack", every), lambda: client.attack(**many)], 7)
    print(f"attack: served at {inside / served:.0%} of the throughput in process", flush=True)


def load(address, process, base, learner):
    expected = {rows: learner(X[:, :rows], Y[:, :rows], QUERY).numpy() for rows in range(1, 16)}
    end = time.monotonic() + SECONDS

    def ask(seed):
        generator, count = np.random.default_rng(seed), 0
        with Client(address, "default") as client:
            while time.monotonic() < end:
                batch, rows = generator.integers(1, 65), generator.integers(1, 16)
                answer = client.predict(X[:batch, :rows], Y[:batch, :rows], QUERY[:batch])
                np.testing.assert_allclose(answer, expected[rows][:batch], atol=1e-4)
                count += 1
        return count

    flaws = {
        2: lambda folder: None,
        3: lambda folder: shutil.rmtree(folder / "variables"),
        4: lambda folder: (folder / "saved_model.pb").write_bytes(b"corrupt"),
    }
    with ThreadPoolExecutor(CLIENTS) as pool:
        counts, memory = pool.map(ask, range(CLIENTS)), []
        for tick in range(12):
            if tick in flaws:
                flaws[tick](shutil.copytree(base / "1", base / "draft"))
                (base / "draft").rename(base / str(tick))
            time.sleep(SECONDS / 12)
            memory.append(process.memory_info().rss // 2**20)
        print(f"{sum(counts):,} requests, all answered rightly. MiB every 10 s: {memory}")


def main(run):
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder)
        shutil.copytree(Path(run, "export", "gpt2", "1"), base / "1")
        command = [
            sys.executable,
            "-m",
            "iclaudit",
            "serve",
            "--port=0",
            f"--model_base_path={base}",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                address = server.stdout.readline().split()[-1]
                with Client(address, "default") as client:
                    overhead(client, base / "1")
                load(
                    address,
                    psutil.Process(server.pid),
                    base,
                    iclaudit.load(Path(run, "models", "gpt2")),
                )
            finally:
                server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
