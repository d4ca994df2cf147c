"""A run's folder on disk: the cached outputs of its jobs, and the files published from them.

Finished jobs live under `jobs/`. Everything else, such as `results/` and `models/`, is a published
copy that can be made again.
"""

import contextlib
import csv
import filecmp
import itertools
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from iclaudit.study.runs.job import PROGRESS_FILE, STOP_FILE, Job, topological_order, write_rows
from iclaudit.study.runs.record import RECORD_FILE, damaged_files, files_in, read_record
from iclaudit.support.errors import InputError
from iclaudit.support.hashing import file_hash

# Folders whose entries are copied from a job's output to the same place in the run's folder.
_PUBLISHED_FOLDERS = ("models", "attacks", "figures", "tensorboard")
_WRITTEN_PATHS = ("config.yaml", "report.html", "results", *_PUBLISHED_FOLDERS, "export", "jobs")
_KEY_GLOB = "[0-9a-f]" * 16
_OUTPUT_GLOB = f"*/**/*.{_KEY_GLOB}"  # Matches STAGE/NAME.KEY.
_MARKER_FILE = "made-by-iclaudit"  # It is in jobs/, so that it goes when the run is deleted.


class Store:
    """A run's folder, which caches each job's output under the job's key and publishes results.

    Args:
        root: The folder, which need not exist yet.

    Attributes:
        root: The folder's absolute path.
        jobs: The subfolder that holds the jobs' outputs.
        stop_file: A file whose existence asks the running jobs to stop.
    """

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.jobs = self.root / "jobs"
        self.stop_file = self.jobs / STOP_FILE

    def output(self, job: Job) -> Path:
        """Return the folder that holds the output of `job` once the job has finished."""
        return self.jobs / f"{job.name}.{job.key}"

    def scratch(self, job: Job) -> Path:
        """Return the folder for the checkpoints and partial output of an unfinished `job`."""
        return self.jobs / "unfinished" / job.key

    def input_stamps(self, job: Job) -> dict[str, str | None]:
        """Return the stamp of each input of `job` by role, or None for an unfinished input.

        A stamp is a random id that a job gets each time it runs, so a new one shows that an input
        was redone.
        """
        return {
            role: read_record(self.output(needed)).get("stamp")
            for role, needed in job.inputs.items()
        }

    def is_done(self, job: Job) -> bool:
        """Return whether the output of `job` is undamaged and was made from its current inputs."""
        output = self.output(job)
        is_current = read_record(output).get("input_stamps") == self.input_stamps(job)
        return is_current and not damaged_files(output)

    def finished(self, jobs: Sequence[Job], redone: Sequence[Job] = ()) -> list[Job]:
        """Return the jobs that are done and whose inputs, direct or indirect, are all done too.

        Args:
            jobs: The jobs to choose from.
            redone: Jobs that are about to run again, and so count as not done.
        """
        done: set[str] = set()
        redone_keys = {job.key for job in redone}
        for job in topological_order(jobs):
            has_inputs = all(needed.key in done for needed in job.inputs.values())
            if has_inputs and job.key not in redone_keys and self.is_done(job):
                done.add(job.key)
        return [job for job in jobs if job.key in done]

    def repair(self, job: Job) -> None:
        """Restore the damaged output files of `job` from any intact published copies, and warn."""
        for name, digest in damaged_files(self.output(job)).items():
            remedy = "The job must run again"
            if file_hash(self.root / name) == digest:
                self._copy(self.root / name, self.output(job) / name, shallow=False)
                remedy = "It was restored from its published copy"
            logging.getLogger(__name__).warning("%s: %s is damaged. %s.", job.name, name, remedy)

    def progress(self, job: Job) -> float | None:
        """Return the share of a running `job` that is done, or None if it has reported none."""
        try:
            return float((self.scratch(job) / PROGRESS_FILE).read_text())
        except (OSError, ValueError):  # Not yet written, or being written.
            return None

    def invalidate(self, job: Job) -> None:
        """Mark `job` as not done and delete its checkpoints, so that it runs again from the start.

        The same is done to the job's counterpart from an earlier release.
        """
        (self.output(job) / RECORD_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.scratch(job), ignore_errors=True)
        if job.earlier:
            self.invalidate(job.earlier)

    def take_over_earlier(self, job: Job) -> Path | None:
        """Give `job` the checkpoints of its counterpart from an earlier release, if it has none.

        Returns:
            That earlier job's output folder if it finished, and otherwise None.
        """
        if job.earlier is None:
            return None
        old, new = self.scratch(job.earlier) / "checkpoints", self.scratch(job) / "checkpoints"
        if old.is_dir() and not new.exists():
            old.rename(new)
        return self.output(job.earlier) if read_record(self.output(job.earlier)) else None

    def is_a_run(self) -> bool:
        """Return whether the folder holds a run that was made by any release of iclaudit."""
        if (self.jobs / _MARKER_FILE).is_file():
            return True
        # The first two releases left no marker file, so their runs are known by their records.
        records = map(read_record, self.jobs.glob(_OUTPUT_GLOB))
        if any({"name", "settings", "inputs", "versions"} <= record.keys() for record in records):
            return True
        # A run that finished no job has only its resolved config, and the traces of a start.
        config = self.root / "config.yaml"
        started = (self.jobs / "lock").is_file() or any(self.jobs.glob(f"unfinished/{_KEY_GLOB}"))
        return started and config.is_file() and config.read_bytes().startswith(b"format_version: 1")

    def _claim(self) -> None:
        """Mark the folder as a run's, or raise an InputError if other files are in the way."""
        if not self.is_a_run():
            places = [self.root / name for name in _WRITTEN_PATHS]
            paths = (path for top in places for path in itertools.chain([top], top.rglob("*")))
            if other := next(filter(Path.is_file, paths), None):
                raise InputError(
                    f"{self.root} is not a run's folder, and its {other.relative_to(self.root)} "
                    "is in the way: it would be overwritten or mixed with the run's files. "
                    "Choose another --workdir."
                )
        self.jobs.mkdir(parents=True, exist_ok=True)
        (self.jobs / _MARKER_FILE).touch()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold an exclusive lock on the run's folder for the block, creating the folder if needed.

        Raises:
            InputError: If another run holds the lock, or the folder has other files in the way.
        """
        self._claim()
        lock = filelock.FileLock(self.jobs / "lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another run is using {self.root}. Wait for it, or choose another --workdir."
            ) from None
        try:
            self.stop_file.unlink(missing_ok=True)
            yield
        finally:
            lock.release()

    def write_text(self, name: str, text: str) -> None:
        """Write `text` atomically to the file `name`, relative to the run's folder."""
        with self._replacing(self.root / name) as draft:
            draft.write_text(text, encoding="utf-8")

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Yield a temporary file's path, then move it atomically onto `path` if the two differ."""
        draft = self.jobs / "draft"
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        filecmp.clear_cache()
        if path.is_file() and filecmp.cmp(draft, path, shallow=False):
            draft.unlink()
        else:
            draft.replace(path)

    def publish(self, finished: Sequence[Job], in_use: Collection[Path] = ()) -> None:
        """Copy finished jobs' results to the top of the run's folder, and remove outdated ones.

        The jobs' rows of each table are joined into one CSV file under `results/`.

        Args:
            finished: The jobs whose results are to be shown.
            in_use: Folders whose files stay even if they are outdated, since the config reads
                models from them.
        """
        outputs = [self.output(job) for job in finished]
        tables = gather_tables(outputs, [job.columns for job in finished])
        for table, rows in tables.items():
            with self._replacing(self.root / "results" / f"{table}.csv") as draft:
                write_rows(draft, rows)
        current = set()
        for output in outputs:
            for name in filter(_is_published, files_in(output)):
                current.add(name)
                if name.parts[0] != "results":
                    self._copy(output / name, self.root / name)
        # Only what a job made is withdrawn, so a user's own files stay.
        for name in self._ever_published(finished) - current:
            if self.root / name.parent not in in_use:
                (self.root / name).unlink(missing_ok=True)
            for folder in name.parents[:-2]:
                with contextlib.suppress(OSError):  # Not empty yet.
                    (self.root / folder).rmdir()

    def _ever_published(self, finished: Sequence[Job]) -> set[Path]:
        """Return the relative path of every file that any job, current or outdated, may publish.

        This includes the TensorBoard logs that the `finished` jobs left when they were stopped.
        """
        outputs = (path for path in self.jobs.glob(_OUTPUT_GLOB) if path.is_dir())
        shown = {name for output in outputs for name in files_in(output) if _is_published(name)}
        for logs in (Path("tensorboard", job.name) for job in finished):
            shown.update(logs / name for name in files_in(self.root / logs))
        return shown

    def _copy(self, source: Path, target: Path, shallow: bool = True) -> None:
        """Copy `source` atomically to `target`, unless `filecmp` finds the two equal."""
        if not (target.is_file() and filecmp.cmp(source, target, shallow)):
            with self._replacing(target) as draft:
                shutil.copy2(source, draft)


def _is_published(name: Path) -> bool:
    """Return whether the file `name` of a job's output is published in the run's folder."""
    return name.parts[0] in ("results", *_PUBLISHED_FOLDERS) or name.parts[0].endswith(".html")


def gather_tables(
    outputs: Iterable[Path], columns: Sequence[Mapping[str, Any]] = ()
) -> dict[str, list[dict[str, Any]]]:
    """Concatenate the CSV tables of several jobs, in the order of the jobs.

    Args:
        outputs: The jobs' output folders.
        columns: For each job, constant columns to add to its rows. By default, none.

    Returns:
        The rows of each table, by the table's name. Values from the files are strings.
    """
    tables: dict[str, list[dict[str, Any]]] = {}
    for output, added in zip(outputs, itertools.chain(columns, itertools.repeat({})), strict=False):
        for path in sorted(output.glob("results/*.csv")):
            with path.open(encoding="utf-8", newline="") as file:
                rows = ({**row, **added} for row in csv.DictReader(file))
                tables.setdefault(path.stem, []).extend(rows)
    return tables
