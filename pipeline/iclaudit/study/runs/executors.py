"""The executors that run jobs: in local worker processes, or on a Ray cluster."""

import contextlib
import dataclasses
import logging
import math
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
import uuid
from collections.abc import Collection, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from iclaudit.study.config.stages import Resources
from iclaudit.study.runs import gpus
from iclaudit.study.runs.job import Job
from iclaudit.study.runs.worker import JobOutcome, environment, run_job
from iclaudit.support import cluster, quiet
from iclaudit.support.stopping import kill_descendants
from iclaudit_serving import memory

# Each worker holds its own TensorFlow, of 1.5 GB or more.
_DEFAULT_MAX_WORKERS = 4
# TensorFlow never frees a compilation, so workers are renewed now and then.
_JOBS_PER_WORKER = 200
_MAX_THREADS = 8  # A training step gains nothing from more.
_MAX_JOBS_ON_RAY = 10_000
_DEFAULT_MEMORY_GB = 4  # What a worker grows to, as it compiles more shapes.


def _worker_environment(resources: Resources) -> dict[str, str]:
    """Return the environment variables that set a worker's threads and may hide the GPUs."""
    hidden = {gpus.VISIBLE_DEVICES: ""} if resources.gpus == 0 else {}
    return environment(resources.cpus) | hidden


def _prepare_worker(variables: Mapping[str, str], log: Path) -> None:
    """Set up a new worker process: its environment, its log file and its handling of signals.

    The worker also starts a thread that ends it, with its descendants, when its parent dies.
    """
    os.environ.update(variables)
    quiet.collect_garbage_seldom()
    memory.limit_malloc_arenas()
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


@dataclasses.dataclass
class _Worker:
    """A local worker process, which runs one job at a time.

    Attributes:
        pool: The process, as a pool of one.
        threads: The number of threads that TensorFlow uses in it.
        gpus: Its value of CUDA_VISIBLE_DEVICES.
        latest: The outcome of its latest job.
        finished_at: When that job ended, on the monotonic clock.
        graph_keys: The `graph_key` of each job that it has run, whose graphs it has traced.
    """

    pool: ProcessPoolExecutor
    threads: int
    gpus: str
    latest: "Future[JobOutcome]" = dataclasses.field(default_factory=Future)
    finished_at: float = 0.0
    graph_keys: set[str] = dataclasses.field(default_factory=set)

    def start(self, job: Job, root: Path) -> "Future[JobOutcome]":
        """Start `job` in this worker for the run folder `root`, and return its future outcome."""
        self.graph_keys.add(job.graph_key)
        self.latest = self.pool.submit(run_job, job, root)
        self.latest.add_done_callback(self._note_finish)
        return self.latest

    def _note_finish(self, _: "Future[JobOutcome]") -> None:
        self.finished_at = time.monotonic()

    def exceeds_memory(self, gigabytes: float | None) -> bool:
        """Return whether the worker is idle and holds more than `gigabytes` of memory.

        Only the worker's exit would free that memory.
        """
        if gigabytes is None or not self.latest.done() or self.latest.exception():
            return False
        return self.latest.result().resident_bytes > gigabytes * 10**9


class LocalExecutor:
    """An executor that runs jobs in worker processes on this machine.

    Each worker has a process pool of its own, so that a crash fails only one job.

    Args:
        resources: The cores, GPUs and memory of each job, and the number of workers.
        alone: The keys of the jobs that get up to eight cores, since no other long job runs beside
            them. It applies only if `resources` gives each job one core and no GPU.

    Attributes:
        capacity: The most jobs that run at once.
        retries: How often a job is run again after its worker has died.
    """

    retries = 0  # A job that has killed its worker here would do so again.

    def __init__(self, resources: Resources, alone: Collection[str] = ()) -> None:
        import joblib  # Slow to import, and a run with nothing to do needs no executor.

        default_workers = min(max(joblib.cpu_count() // resources.cpus, 1), _DEFAULT_MAX_WORKERS)
        self._gpu_assignments: list[str] = []
        if resources.gpus != 0 and (visible := gpus.visible_gpus()):
            self._gpu_assignments = gpus.assignments(visible, resources.gpus or 1)
            if resources.gpus or gpus.has_cudnn():
                default_workers = len(self._gpu_assignments)
        self.capacity = resources.workers or default_workers
        self._resources = resources
        self._alone = alone if resources.cpus == 1 and not self._gpu_assignments else ()
        self._threads_if_alone = min(joblib.cpu_count(), _MAX_THREADS)
        self._workers: list[_Worker] = []
        self._other_children = set(multiprocessing.active_children())

    def submit(self, job: Job, root: Path) -> "Future[JobOutcome]":
        """Start `job` for the run folder `root`, in an idle worker or a new one.

        The caller must keep fewer than `capacity` other jobs running.

        Returns:
            The job's future outcome.
        """
        threads = self._threads_if_alone if job.key in self._alone else self._resources.cpus
        for worker in list(self._workers):
            if worker.exceeds_memory(self._resources.memory_gb):
                self._dismiss(worker)
        idle = [worker for worker in self._workers if worker.latest.done()]
        # A worker that has already traced this job's graphs saves seconds, so it goes first.
        idle.sort(key=lambda worker: (job.graph_key not in worker.graph_keys, -worker.finished_at))
        for worker in idle:
            if worker.threads == threads:
                with contextlib.suppress(BrokenProcessPool):
                    return worker.start(job, root)
                self._workers.remove(worker)  # Its process has died.
        if len(self._workers) >= self.capacity:  # A process cannot change its number of threads.
            self._dismiss(next(worker for worker in self._workers if worker.latest.done()))
        self._workers.append(self._new_worker(threads, root))
        return self._workers[-1].start(job, root)

    def _dismiss(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.pool.shutdown(wait=False)

    def _new_worker(self, threads: int, root: Path) -> _Worker:
        """Create a worker with `threads` threads, on the GPUs that the fewest workers use."""
        variables = _worker_environment(self._resources) | environment(threads)
        if self._gpu_assignments:
            taken = [worker.gpus for worker in self._workers]
            variables[gpus.VISIBLE_DEVICES] = min(self._gpu_assignments, key=taken.count)
        pool = ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=_prepare_worker,
            initargs=(variables, root / "jobs" / "workers.log"),
            max_tasks_per_child=_JOBS_PER_WORKER,
        )
        return _Worker(pool, threads, variables.get(gpus.VISIBLE_DEVICES, ""))

    def close(self) -> None:
        """Kill the workers and any processes that they have started."""
        # Whatever they finished is on disk, and TensorFlow takes seconds to exit by itself.
        for process in set(multiprocessing.active_children()) - self._other_children:
            kill_descendants(process.pid)  # A user's learner may have workers of its own.
            process.kill()
        for worker in self._workers:
            worker.pool.shutdown()


class RayExecutor:
    """An executor that runs jobs on a Ray cluster.

    Every node must see the run's folder at the same path.

    Args:
        resources: The cores, GPUs and memory of each job, and the limits on workers and retries.
        address: The address of a running cluster.

    Attributes:
        capacity: The most jobs that run at once.
        retries: How often a job is run again after its worker has died.
    """

    def __init__(self, resources: Resources, address: str) -> None:
        ray = cluster.connect(address, _worker_environment(resources))
        self.capacity = resources.workers or _MAX_JOBS_ON_RAY
        self.retries = resources.retries
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        has_gpus = any(node.get("GPU") for node in nodes)
        num_gpus = float(has_gpus) if resources.gpus is None else resources.gpus
        # By default a job never asks for more than the largest node has, or it would never start.
        largest = max((node.get("memory", 0) for node in nodes if node.get("CPU")), default=0)
        default_bytes = min(_DEFAULT_MEMORY_GB * 10**9, largest or math.inf)
        memory_bytes = int(resources.memory_gb * 10**9 if resources.memory_gb else default_bytes)
        needs = {"CPU": resources.cpus, "GPU": num_gpus, "memory": memory_bytes}
        if not any(all(node.get(key, 0) >= needs[key] for key in needs) for node in nodes):
            logging.getLogger(__name__).warning(
                "No Ray node has %d CPUs, %g GPUs and %.3g GB yet. Jobs wait until one does.",
                resources.cpus,
                num_gpus,
                memory_bytes / 10**9,
            )
        self._ray = ray
        self._token: Path | None = None
        self._remote = ray.remote(
            num_cpus=resources.cpus,
            num_gpus=num_gpus,
            memory=memory_bytes,
            max_retries=cluster.NO_RETRIES,
            # TensorFlow holds a GPU's memory until its process ends.
            max_calls=1 if num_gpus else _JOBS_PER_WORKER,
        )(cluster.on_the_same_code(run_job))

    def submit(self, job: Job, root: Path) -> "Future[JobOutcome]":
        """Submit `job` to Ray for the run folder `root`, and return its future outcome."""
        # A node that cannot see this file does not share the run's folder, and refuses the job.
        if self._token is None:
            self._token = root / "jobs" / f"shared-{uuid.uuid4().hex}"
            self._token.touch()
        future: Future[JobOutcome] = self._remote.remote(job, root, self._token).future()
        return future

    def close(self) -> None:
        """Disconnect from the cluster, and delete the file that tests for a shared folder."""
        self._ray.shutdown()
        if self._token:
            self._token.unlink(missing_ok=True)


Executor = LocalExecutor | RayExecutor
