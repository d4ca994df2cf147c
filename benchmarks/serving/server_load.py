"""The embedded server under expensive requests, on loopback. It needs Linux.

RUN_DIR is a finished `quick` run. The default parts take under three minutes.
"""

import argparse
import select
import shutil
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np

from served import (
    connection,
    hopeless,
    launch,
    mebibytes,
    peak_mebibytes,
    prompts,
    request,
    serving,
)
from server_soak import soak

CLIENTS, LOAD_SECONDS = 16, 25
UPLOADS = 64
ONE_PROMPT = request("predict", **prompts(1))


def milliseconds(server, seconds):
    times, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        started = time.perf_counter()
        server.ask(ONE_PROMPT, timeout=60)
        times.append(1e3 * (time.perf_counter() - started))
        time.sleep(0.01)
    return times


def latency(server):
    """Half the clients see their attacks through. The others cancel theirs within 3 s."""
    idle, done = np.median(milliseconds(server, 4)), threading.Event()

    def attacker(index):
        random, cancels, ends = np.random.default_rng(index), index % 2, []
        message = hopeless(256, 10_000) if cancels else hopeless(32, 600)
        with connection(server.address) as ask:
            while not done.is_set():
                call = ask.future(message, timeout=2 * LOAD_SECONDS)
                patience = time.monotonic() + (random.uniform(0.1, 3) if cancels else np.inf)
                while not (call.done() or time.monotonic() > patience or done.wait(0.05)):
                    pass
                call.cancel()
                ends.append(call.code().name)
        return ends

    with ThreadPoolExecutor(CLIENTS) as pool:
        attackers = pool.map(attacker, range(CLIENTS))
        try:
            times = milliseconds(server, LOAD_SECONDS)
        finally:
            done.set()
        names, counts = np.unique(np.concatenate(list(attackers)), return_counts=True)
    median, tail = np.percentile(times, [50, 99])
    print(f"latency: predict takes {idle:.1f} ms at the median when idle")
    print(f"  beside {CLIENTS} attacking clients: median {median:.1f} ms, p99 {tail:.1f} ms,")
    print(f"  longest {max(times):.1f} ms, of {len(times)}")
    print("  the attacks ended", ", ".join(f"{n}: {c}" for n, c in zip(names, counts, strict=True)))


def uploads(server):
    """Each slow client sends a byte every 0.2 s, of a body that it never completes."""
    idle, done = milliseconds(server, 10), threading.Event()
    head = b"POST /v1/models/default:predict HTTP/1.1\r\nHost: a\r\nContent-Length: 9999\r\n\r\n"
    clients = [socket.create_connection(("127.0.0.1", server.rest_port)) for _ in range(UPLOADS)]

    def trickle():
        piece = head
        while not done.is_set():
            for client in clients:
                client.sendall(piece)
                time.sleep(0.2 / UPLOADS)
            piece = b" "

    with ThreadPoolExecutor(1) as pool:
        trickling = pool.submit(trickle)
        try:
            time.sleep(1)
            times = milliseconds(server, 15)
        finally:
            done.set()
        trickling.result()
    assert not select.select(clients, [], [], 0)[0], "An upload ended before the measurement did."
    for client in clients:
        client.close()
    for name, each in (("alone", idle), (f"beside {UPLOADS} slow uploads", times)):
        median, tail = np.percentile(each, [50, 99])
        print(f"uploads: predict {name}: median {median:.1f} ms, p99 {tail:.1f} ms, of {len(each)}")


def seconds_until_idle(process):
    """Until the start of the first 0.3 s in which the server uses a tenth of a core or less."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < 30:
        before = sum(process.cpu_times()[:2])
        time.sleep(0.3)
        if sum(process.cpu_times()[:2]) - before <= 0.03:
            break
    return waited


def cancel(server):
    long_requests = {
        "attack": hopeless(256, 10_000),
        "robustness": hopeless(256, 10_000, "robustness"),
        "shift": request("shift", radius=[1.0], steps=[10_000]),
    }
    for name, message in long_requests.items():
        call = server.ask.future(message, timeout=60)
        time.sleep(1.5)
        assert call.cancel()
        print(f"cancel: idle within {seconds_until_idle(server.process):.1f} s of one {name}")
    with connection(server.address) as ask:
        calls = [ask.future(long_requests["attack"], timeout=60) for _ in range(64)]
        time.sleep(1.5)
        server.ask(ONE_PROMPT, timeout=60)
        assert not any(call.done() for call in calls)
    print(f"  and {seconds_until_idle(server.process):.1f} s of a client that left 64 attacks")


def memory(server):
    before = mebibytes(server.process)
    largest = [hopeless(4096, 20), hopeless(4096, 20), request("predict", **prompts(4096))]
    for call in [server.ask.future(message, timeout=600) for message in largest]:
        call.result()
    print(f"memory: {before} MiB before two attacks and a predict on 4,096 prompts each,")
    print(f"  {peak_mebibytes(server.process)} at the peak, {mebibytes(server.process)} after")
    too_much, started = hopeless(4096, 10_000), time.perf_counter()
    assert server.ask.future(too_much, timeout=60).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    print(f"  one beyond the limit is refused in {1e3 * (time.perf_counter() - started):.0f} ms")


def terminate(process, moment):
    started = time.monotonic()
    process.send_signal(signal.SIGTERM)
    code = process.wait(60)
    print(f"sigterm: {moment}, exit code {code} after {time.monotonic() - started:.1f} s")


def sigterm(server, base):
    """Ends the server, in the middle of attacks and of a rollout. Then ends some that start."""
    calls = [server.ask.future(hopeless(256, 10_000), timeout=60) for _ in range(CLIENTS)]
    shutil.copytree(base / "1", base / "draft").rename(base / "2")
    time.sleep(2)
    terminate(server.process, "busy and loading a version")
    assert all(call.code() != grpc.StatusCode.OK for call in calls)
    for seconds in (1, 4, 8):
        with launch(base) as process:
            time.sleep(seconds)
            terminate(process, f"{seconds} s after the start")


def main():
    parts = {part.__name__: part for part in (latency, uploads, cancel, memory, sigterm)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN_DIR")
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--soak_seconds", type=int, default=0, help="Then a mixed soak, this long.")
    arguments = parser.parse_args()
    if arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            base = shutil.copytree(arguments.run / "export/gpt2/1", Path(folder, "1")).parent
            with serving(base) as server:
                for name, part in parts.items():
                    if name in arguments.parts:
                        part(server, base) if part is sigterm else part(server)
    if arguments.soak_seconds:
        soak(arguments.run, arguments.soak_seconds)


if __name__ == "__main__":
    main()
