"""Where jobs run: in local worker processes, or on a Ray cluster."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import uuid
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from iclaudit.study.config.stages import Resources
from iclaudit.study.runs.job import Job
from iclaudit.study.runs.worker import Outcome, environment, run_job
from iclaudit.support import cluster, quiet
from iclaudit.support.stopping import kill_descendants

# Each worker holds its own TensorFlow, of 1.5 GB or more.
_DEFAULT_MAX_WORKERS = 4
# TensorFlow never frees a compilation, so workers are renewed now and then.
_JOBS_PER_WORKER = 200


def _prepare_worker(threads: int, log: Path) -> None:
    os.environ.update(environment(threads))
    quiet.collect_garbage_seldom()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # The scheduler asks for a stop through a file, which gives training time for a checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def die_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        multiprocessing.connection.wait([parent.sentinel])
        kill_descendants()
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()


class LocalExecutor:
    """A pool for each worker, so that a crash takes down one job and not its neighbours."""

    def __init__(self, resources: Resources) -> None:
        import joblib  # Slow to import, and a run with nothing to do needs no executor.

        fitting = min(max(joblib.cpu_count() // resources.cpus, 1), _DEFAULT_MAX_WORKERS)
        self.capacity = resources.workers or fitting
        self._threads = resources.cpus
        self._pools: dict[ProcessPoolExecutor, Future[Outcome]] = {}
        self._others = set(multiprocessing.active_children())

    def submit(self, job: Job, root: Path) -> "Future[Outcome]":
        for pool, latest in list(self._pools.items()):
            if latest.done():
                try:
                    self._pools[pool] = pool.submit(run_job, job, root)
                    return self._pools[pool]
                except BrokenProcessPool:
                    del self._pools[pool]
        pool = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_prepare_worker,
            initargs=(self._threads, root / "jobs" / "workers.log"),
            max_tasks_per_child=_JOBS_PER_WORKER,
        )
        self._pools[pool] = pool.submit(run_job, job, root)
        return self._pools[pool]

    def close(self) -> None:
        # Whatever they finished is on disk, and TensorFlow takes seconds to exit by itself.
        for worker in set(multiprocessing.active_children()) - self._others:
            kill_descendants(worker.pid)  # A user's learner may have workers of its own.
            worker.kill()
        for pool in self._pools:
            pool.shutdown()


class RayExecutor:
    """Ray places and retries the jobs. Every node must see the run's folder at the same path."""

    capacity = 10_000

    def __init__(self, resources: Resources, address: str) -> None:
        ray = cluster.connect(address, environment(resources.cpus))
        has_gpus = ray.cluster_resources().get("GPU", 0) > 0
        gpus = float(has_gpus) if resources.gpus is None else resources.gpus
        if not any(
            node["Resources"].get("CPU", 0) >= resources.cpus
            and node["Resources"].get("GPU", 0) >= gpus
            for node in ray.nodes()
        ):
            logging.getLogger(__name__).warning(
                "No Ray node has %d CPUs and %g GPUs yet. Jobs wait until one does.",
                resources.cpus,
                gpus,
            )
        self._ray = ray
        self._token: Path | None = None
        self._remote = ray.remote(
            num_cpus=resources.cpus,
            num_gpus=gpus,
            max_retries=resources.retries,
            # TensorFlow holds a GPU's memory until its process ends.
            max_calls=1 if gpus else _JOBS_PER_WORKER,
        )(run_job)

    def submit(self, job: Job, root: Path) -> "Future[Outcome]":
        if self._token is None:
            self._token = root / "jobs" / f"shared-{uuid.uuid4().hex}"
            self._token.touch()
        future: Future[Outcome] = self._remote.remote(job, root, self._token).future()
        return future

    def close(self) -> None:
        self._ray.shutdown()
        if self._token:
            self._token.unlink(missing_ok=True)


Executor = LocalExecutor | RayExecutor
