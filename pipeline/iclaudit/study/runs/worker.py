"""Execution of one job inside a worker process, with locking and an atomic commit of its output."""

import dataclasses
import errno
import json
import logging
import logging.handlers
import os
import shutil
import time
import traceback
import uuid
from pathlib import Path
from typing import Any

import filelock
import psutil

from iclaudit.study.common.versions import versions
from iclaudit.study.runs.job import UNCHANGED, Job, Workspace
from iclaudit.study.runs.record import write_record
from iclaudit.study.runs.store import Store
from iclaudit.support import plugins, quiet
from iclaudit.support.errors import InputError
from iclaudit_serving import memory, notices


@dataclasses.dataclass(frozen=True)
class JobOutcome:
    """What a worker reports to the scheduler when a job ends.

    Attributes:
        error: The error message, or None if the job succeeded.
        is_user_error: Whether the error is one that the user can fix, such as bad input.
        notes: The messages that the job logged.
        resident_bytes: The memory that the worker holds after the job.
    """

    error: str | None = None
    is_user_error: bool = False
    notes: tuple[str, ...] = ()
    resident_bytes: int = 0


def environment(threads: int) -> dict[str, str]:
    """Return the environment variables that quieten TensorFlow and limit it to `threads` threads.

    They must be set before TensorFlow loads.
    """
    return notices.TENSORFLOW_ENVIRONMENT | {
        "TF_NUM_INTRAOP_THREADS": str(threads),
        "TF_NUM_INTEROP_THREADS": "1",
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": str(threads),
    }


def unshared_folder_outcome(root: Path) -> JobOutcome:
    """Return the failure of a job whose worker does not see the scheduler's run folder `root`."""
    return JobOutcome(
        f"The worker does not share the folder {root}. Choose a --workdir that every node sees at "
        "that path. On NFS, mount it with lookupcache=positive, or new files show late.",
        is_user_error=True,
    )


def run_job(job: Job, root: Path, token: Path | None = None) -> JobOutcome:
    """Run one job in this process unless it is done, and return any failure as an outcome.

    Args:
        job: The job, whose inputs must be finished.
        root: The run's folder.
        token: A file that the scheduler made in that folder. If this process cannot see it, the
            folder is not shared, and the job is refused.
    """
    if token and not token.exists():
        return unshared_folder_outcome(root)
    store = Store(root)
    notes = logging.handlers.BufferingHandler(capacity=1000)
    logging.getLogger("iclaudit").addHandler(notes)
    try:
        store.scratch(job).mkdir(parents=True, exist_ok=True)
        # A worker that was cut off from its scheduler may still be running this job.
        with filelock.FileLock(store.scratch(job) / "lock"):
            if job.always_runs or not store.is_done(job):
                _run(job, store)
        shutil.rmtree(store.scratch(job), ignore_errors=True)
        outcome = JobOutcome()
    except KeyboardInterrupt:
        outcome = JobOutcome("stopped")
    except Exception as error:
        outcome = _failure(error, store.scratch(job))
    finally:
        logging.getLogger("iclaudit").removeHandler(notes)
        memory.return_to_system()
    return dataclasses.replace(
        outcome,
        notes=tuple(note.getMessage() for note in notes.buffer),
        resident_bytes=psutil.Process().memory_info().rss,
    )


def _drop_outdated_work(scratch: Path, input_stamps: dict[str, str | None]) -> None:
    """Delete a job's checkpoints in `scratch` if any of its inputs has been redone since."""
    stamps_file = scratch / "inputs.json"
    stamps = json.dumps(input_stamps)
    if not stamps_file.is_file() or stamps_file.read_text() != stamps:
        for folder in filter(Path.is_dir, scratch.iterdir()):
            shutil.rmtree(folder)
        stamps_file.write_text(stamps)


def _run(job: Job, store: Store) -> None:
    """Call a job's function, write its record, and commit its output to the store by one rename."""
    logs = Path("tensorboard", job.name)
    input_stamps = store.input_stamps(job)
    _drop_outdated_work(store.scratch(job), input_stamps)
    space = Workspace(
        settings=job.settings,
        inputs={role: store.output(needed) for role, needed in job.inputs.items()},
        output=store.scratch(job) / "output",
        scratch=store.scratch(job),
        logs=store.root / logs,
        stop_file=store.stop_file,
        earlier=store.take_over_earlier(job),
        previous=store.output(job) if store.is_done(job) else None,
    )
    for leftover in (space.output, space.logs):
        shutil.rmtree(leftover, ignore_errors=True)
    space.output.mkdir()
    started = time.monotonic()
    cpu_started = time.process_time()
    work = plugins.resolve(job.work.function)
    quiet.freeze_imported_objects()
    returned: dict[str, Any] = work(space) or {}
    if returned == UNCHANGED:
        return  # The job keeps its stamp, so the jobs that depend on it stay done.
    if space.logs.is_dir():
        shutil.copytree(space.logs, space.output / logs)
    record = {
        "name": job.name,
        "settings": job.settings,
        "inputs": {role: needed.key for role, needed in job.inputs.items()},
        "stamp": uuid.uuid4().hex,
        "input_stamps": input_stamps,
        "versions": versions(),
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(time.process_time() - cpu_started, 1),
    }
    write_record(space.output, record | returned)
    # The files reach the disk before the rename, or a power cut could leave them empty.
    for path in filter(Path.is_file, space.output.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    store.output(job).parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(store.output(job), ignore_errors=True)
    space.output.rename(store.output(job))


def _failure(error: Exception, scratch: Path) -> JobOutcome:
    """Turn a job's exception into an outcome, saving an unexpected one's traceback in `scratch`."""
    # TensorFlow and HDF5 report a full disk in their own exception types, and not always with an
    # errno. The operating system's text for it is the one thing that their errors share.
    if os.strerror(errno.ENOSPC) in str(error):
        message = "The disk is full. Free some space and run again: finished work is kept."
        return JobOutcome(message, is_user_error=True)
    if isinstance(error, InputError | PermissionError):
        return JobOutcome(str(error), is_user_error=True)
    message = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
    try:
        (scratch / "error.log").write_text(traceback.format_exc())
    except OSError:
        return JobOutcome(message)
    return JobOutcome(f"{message} (details in {scratch / 'error.log'})")
