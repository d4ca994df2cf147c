"""A job, which is one cached unit of a run's work, and the workspace that it runs in."""

import csv
import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

STOP_FILE = "stop"
PROGRESS_FILE = "progress"
_REPORT_SECONDS = 0.25
# What a job that always runs returns if its previous output still holds.
UNCHANGED = {"unchanged": True}


class Work(NamedTuple):
    """A kind of job: its stable id, its version, and the function that does the work.

    Attributes:
        id: A name that never changes, and is part of each job's cache key.
        version: Also part of the key. Raise it when the function's results change.
        function: The function, as `module:function`. It stays out of the key, so the code is free
            to move.
    """

    id: str
    version: int
    function: str


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One unit of a run's work, whose result is cached under a hash of all that decides it.

    Attributes:
        name: A path such as `attack/gpt2/label-k1-alpha1`, whose first part is the stage.
        work: The kind of job, which names the function to run.
        settings: The function's settings, as JSON values.
        inputs: The jobs whose outputs it reads, by role.
        sources: Hashes of the plug-ins and files that it reads.
        earlier: The same job in an earlier release, whose output or checkpoints it may take over.
        columns: Columns that are added to its rows of `results/`. They are not in the key.
        always_runs: Whether it runs even if it is done, because it looks at something that no key
            can cover.
    """

    name: str
    work: Work
    settings: Mapping[str, Any]
    inputs: Mapping[str, "Job"] = dataclasses.field(default_factory=dict)
    sources: Sequence[str] = ()
    earlier: "Job | None" = None
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    always_runs: bool = False

    @functools.cached_property
    def key(self) -> str:
        """The cache key: a hash of the job's kind, version, settings, inputs and sources."""
        inputs = {role: job.key for role, job in self.inputs.items()}
        parts = [self.work.id, self.work.version, self.settings, inputs, list(self.sources)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    @functools.cached_property
    def graph_key(self) -> str:
        """A key that is equal for jobs that can reuse each other's traced graphs in one process."""
        return json.dumps([self.work.id, self.settings.get("architecture")], sort_keys=True)

    @property
    def stage(self) -> str:
        """The stage that the job belongs to, such as "train"."""
        return self.name.split("/")[0]


def topological_order(jobs: Iterable[Job]) -> list[Job]:
    """Return `jobs` and all jobs that they depend on, once each, with inputs first."""
    ordered: dict[str, Job] = {}

    def visit(job: Job) -> None:
        if job.key not in ordered:
            for needed in job.inputs.values():
                visit(needed)
            ordered[job.key] = job

    for job in jobs:
        visit(job)
    return list(ordered.values())


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` to a CSV file at `path`, with a column for each key that any row has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


@dataclasses.dataclass
class Workspace:
    """The settings, input folders and output folder that a job's function is called with.

    Attributes:
        settings: The job's settings, as JSON values.
        inputs: The output folder of each input job, by role.
        output: Where the function writes its results, laid out as in the run's folder.
        scratch: A folder that survives a crash, and so holds the checkpoints.
        logs: A folder that TensorBoard watches while the job runs.
        stop_file: A file that the scheduler creates to ask jobs to stop.
        earlier: The output of the same job in an earlier release, if that finished.
        previous: The last output of a job that always runs.
    """

    settings: Mapping[str, Any]
    inputs: Mapping[str, Path]
    output: Path
    scratch: Path
    logs: Path
    stop_file: Path
    earlier: Path | None = None
    previous: Path | None = None
    _reported: float = 0.0

    def table(self, name: str, rows: Sequence[Mapping[Any, Any]]) -> None:
        """Write this job's `rows` of the table `results/{name}.csv`, with floats to 7 digits."""
        if rows:
            rounded = [
                {key: f"{v:.7g}" if isinstance(v, float) else v for key, v in row.items()}
                for row in rows
            ]
            write_rows(self.output / "results" / f"{name}.csv", rounded)

    def progress(self, share: float | None = None) -> None:
        """Report the `share` of the job that is done, and check whether the run is being stopped.

        Raises:
            KeyboardInterrupt: If the scheduler has asked jobs to stop.
        """
        if time.monotonic() - self._reported < _REPORT_SECONDS:
            return
        self._reported = time.monotonic()
        if self.stop_file.exists():
            raise KeyboardInterrupt
        if share is not None:
            (self.scratch / PROGRESS_FILE).write_text(f"{share:.4f}")
