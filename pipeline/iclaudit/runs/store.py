"""The run's folder. Finished jobs live under jobs/; all else is a view that can be made again."""

import contextlib
import csv
import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from iclaudit.runs.job import PROGRESS_FILE, STOP_FILE, Job, write_rows
from iclaudit.support.errors import InputError

RECORD_FILE = "record.json"
# Folders whose entries are copied from a job's output to the same place in the run's folder.
_VIEWS = ("models", "attacks", "figures", "tensorboard")


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.jobs = self.root / "jobs"
        self.stop_file = self.jobs / STOP_FILE

    def output(self, job: Job) -> Path:
        return self.jobs / f"{job.name}.{job.key}"

    def scratch(self, job: Job) -> Path:
        return self.jobs / "unfinished" / job.key

    def is_done(self, job: Job) -> bool:
        return (self.output(job) / RECORD_FILE).is_file()

    def share_done(self, job: Job) -> float | None:
        try:
            return float((self.scratch(job) / PROGRESS_FILE).read_text())
        except (OSError, ValueError):  # Not yet written, or being written.
            return None

    def forget(self, job: Job) -> None:
        (self.output(job) / RECORD_FILE).unlink(missing_ok=True)
        shutil.rmtree(self.scratch(job), ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        written = [
            name for name in ("config.yaml", "results", *_VIEWS) if (self.root / name).exists()
        ]
        if written and not self.jobs.is_dir():
            raise InputError(
                f"{self.root} is not a run's folder, and its {written[0]} would be overwritten. "
                "Choose another --workdir."
            )
        self.jobs.mkdir(parents=True, exist_ok=True)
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
        with self._replacing(self.root / name) as draft:
            draft.write_text(text, encoding="utf-8")

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Yields a draft that takes the place of `path`, unless the two are equal."""
        draft = self.jobs / "draft"
        yield draft
        path.parent.mkdir(parents=True, exist_ok=True)
        filecmp.clear_cache()
        if path.is_file() and filecmp.cmp(draft, path, shallow=False):
            draft.unlink()
        else:
            draft.replace(path)

    def publish(self, jobs: Sequence[Job]) -> None:
        """Makes the views show those of `jobs` that are finished."""
        outputs = [self.output(job) for job in jobs if self.is_done(job)]
        tables = gather_tables(outputs)
        for name, rows in tables.items():
            with self._replacing(self.root / "results" / f"{name}.csv") as draft:
                write_rows(draft, rows)
        # A table that an earlier config made would pass for a result of this one.
        for path in self.jobs.glob("*/**/results/*.csv"):
            if path.stem not in tables:
                (self.root / "results" / path.name).unlink(missing_ok=True)
        for output in outputs:
            for source in output.glob("*.html"):
                self._copy(source, self.root / source.name)
            for view in _VIEWS:
                self._mirror(output, view)

    def _mirror(self, output: Path, view: str) -> None:
        for folder, _, names in os.walk(output / view):
            target = self.root / Path(folder).relative_to(output)
            if names and view in ("tensorboard", "figures") and target.is_dir():
                for stale in target.iterdir():
                    if stale.is_file() and stale.name not in names:
                        stale.unlink()
            for name in names:
                self._copy(Path(folder, name), target / name)

    def _copy(self, source: Path, target: Path) -> None:
        if not (target.is_file() and filecmp.cmp(source, target)):
            with self._replacing(target) as draft:
                shutil.copy2(source, draft)


def gather_tables(outputs: Iterable[Path]) -> dict[str, list[dict[str, str]]]:
    """Joins the jobs' rows of each table, in the order of the jobs."""
    tables: dict[str, list[dict[str, str]]] = {}
    for output in outputs:
        for path in sorted(output.glob("results/*.csv")):
            with path.open(encoding="utf-8", newline="") as file:
                tables.setdefault(path.stem, []).extend(csv.DictReader(file))
    return tables
