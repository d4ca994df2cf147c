"""The scheduler, which hands jobs to an executor as their inputs finish, and shows progress."""

import collections
import contextlib
import dataclasses
import itertools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from rich.progress import TaskID

from iclaudit.study.runs.executors import Executor
from iclaudit.study.runs.job import Job
from iclaudit.study.runs.record import read_record
from iclaudit.study.runs.store import Store
from iclaudit.study.runs.worker import JobOutcome, unshared_folder_outcome
from iclaudit.support import cluster
from iclaudit.support.errors import InputError
from iclaudit.support.progress import progress_display

_GRACE_SECONDS = 60  # How long jobs get to save a checkpoint after a signal.
_LOG_SECONDS = 30  # The time between lines of progress, where no progress bars are shown.
_JOBS_CONSIDERED = 200  # The next job is chosen among this many that are ready.


@dataclasses.dataclass
class RunSummary:
    """What went wrong in a run of the scheduler. All fields are empty if every job succeeded.

    Attributes:
        failures: The outcome of each failed job, by the job's name.
        not_run: The names of the jobs that never started, after a failed input or a signal.
        signal: The number of the signal that stopped the run, if any.
    """

    failures: dict[str, JobOutcome] = dataclasses.field(default_factory=dict)
    not_run: list[str] = dataclasses.field(default_factory=list)
    signal: int | None = None


@dataclasses.dataclass
class _RunningJob:
    """A job in progress, with what is needed to show its progress bar and its remaining time.

    Attributes:
        job: The job itself.
        bar: The id of its progress bar.
        started: When it was submitted, on the monotonic clock.
        first_progress: When it first reported its progress, and the share that was done then.
    """

    job: Job
    bar: TaskID
    started: float
    first_progress: tuple[float, float] | None = None


@contextlib.contextmanager
def _catching_signals(handle: Callable[[int, Any], None]) -> Iterator[None]:
    """Call `handle` on SIGINT or SIGTERM within the block, in place of the usual handlers."""
    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Scheduler:
    """A scheduler that runs each job once its inputs have finished.

    A failed job holds back only the jobs that depend on it.

    Args:
        jobs: The jobs to run. Any input that is not among them must be finished already.
        store: The run's folder.
        executor: Where the jobs run.
        priority: A job's priority. Of the jobs that are ready, the lowest values go first.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        store: Store,
        executor: Executor,
        priority: Callable[[Job], int] = lambda _: 0,
    ) -> None:
        self._priority = priority
        # The worker that finished last is idle, and still holds the traced graphs of this key.
        self._last_graph_key: str | None = None
        self._store = store
        self._executor = executor
        self._waiting = sorted(jobs, key=priority)
        self._total = len(jobs)
        self._unfinished = {job.key for job in jobs}
        self._running: dict[Future[JobOutcome], _RunningJob] = {}
        self._deaths: collections.Counter[str] = collections.Counter()  # By the job's key.
        self._summary = RunSummary()
        self._deadline = float("inf")
        self._display = progress_display()
        self._logged = time.monotonic()

    def run(self) -> RunSummary:
        """Run the jobs until none is left that can run, or until a signal stops the run.

        Returns:
            The jobs that failed or did not run, and the signal, if there was one.
        """
        with _catching_signals(self._stop), self._display:
            while self._start_ready_jobs() and time.monotonic() < self._deadline:
                finished, _ = wait(self._running, timeout=0.5, return_when=FIRST_COMPLETED)
                for future in finished:
                    self._finish(future)
                self._show_progress()
        self._summary.not_run = [job.name for job in self._waiting]
        return self._summary

    def _stop(self, number: int, _: Any) -> None:
        """Handle a stop signal: the first lets jobs save a checkpoint, and a second does not."""
        self._deadline = 0 if self._summary.signal else time.monotonic() + _GRACE_SECONDS
        self._summary.signal = number
        self._store.stop_file.touch()

    def _next_job(self) -> Job | None:
        """Choose the next job among those whose inputs have finished, or None if there is none.

        Among jobs of equal priority, this keeps those that share their traced graphs on one worker,
        since tracing takes seconds.
        """
        in_use = {running.job.graph_key for running in self._running.values()}
        ready = (
            job
            for job in self._waiting
            if not any(needed.key in self._unfinished for needed in job.inputs.values())
        )

        def rank(job: Job) -> tuple[int, bool, bool]:
            return (
                self._priority(job),
                job.graph_key != self._last_graph_key,
                job.graph_key in in_use,
            )

        return min(itertools.islice(ready, _JOBS_CONSIDERED), key=rank, default=None)

    def _start_ready_jobs(self) -> bool:
        """Submit ready jobs until the executor is full, and return whether any job is running."""
        while not self._summary.signal and len(self._running) < self._executor.capacity:
            if (job := self._next_job()) is None:
                break
            self._waiting.remove(job)
            if not job.always_runs and self._store.is_done(job):
                self._unfinished.remove(job.key)
                self._total -= 1
                continue
            bar = self._display.add_task(job.name, total=None, visible=len(self._running) < 16)
            future = self._executor.submit(job, self._store.root)
            self._running[future] = _RunningJob(job, bar, time.monotonic())
        return bool(self._running)

    def _finish(self, future: "Future[JobOutcome]") -> None:
        """Record and print the outcome of an ended job, or requeue the job if its worker died."""
        running = self._running.pop(future)
        self._display.remove_task(running.bar)
        self._last_graph_key = running.job.graph_key
        died = future.exception()
        if isinstance(died, InputError):  # A node refused the job.
            outcome = JobOutcome(cluster.cause_of(died), is_user_error=True)
        elif died and self._deaths[running.job.key] < self._executor.retries:
            self._deaths[running.job.key] += 1
            self._waiting.insert(0, running.job)
            return
        elif died:
            outcome = JobOutcome(f"The job's worker died, perhaps out of memory: {died}")
        else:
            outcome = future.result()
        if outcome.error is None and not self._store.is_done(running.job):
            outcome = unshared_folder_outcome(self._store.root)
        name = running.job.name
        say = self._display.console.print
        for note in outcome.notes:
            say(f"{name}: {note}")
        if outcome.error is None:
            self._unfinished.remove(running.job.key)
            count = self._total - len(self._unfinished)
            say(f"[{count}/{self._total}] {name} ({time.monotonic() - running.started:.0f} s)")
            for line in read_record(self._store.output(running.job)).get("findings", ()):
                say(f"    {line}")
        elif not self._summary.signal:
            self._summary.failures[name] = outcome
            say(f"{name} failed: {outcome.error}" if self._waiting else f"{name} failed")

    def _show_progress(self) -> None:
        """Update the running jobs' progress bars or, without bars, log their progress at times."""
        now = time.monotonic()
        should_log = self._display.disable and now - self._logged > _LOG_SECONDS
        if should_log:
            self._logged = now
        for running in self._running.values():
            if (share := self._store.progress(running.job)) is None:
                continue
            self._display.update(running.bar, total=1, completed=share, visible=True)
            if running.first_progress is None:
                running.first_progress = (now, share)
            since, first_share = running.first_progress
            if should_log and share > first_share:
                left = (1 - share) * (now - since) / (share - first_share)
                self._display.console.print(f"{running.job.name}: {share:.0%}, {left:.0f} s left")
