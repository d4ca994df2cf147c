"""The folder of `iclaudit audit --out`. Its three files are there together, or not at all.

The folder may hold the user's files too, so it cannot be swapped for another, and no system call
moves three files. So for a moment each name is a link into one hidden folder, and renaming that
makes all of them appear or vanish. Where there are no links, the page comes last and goes first.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import filelock

from iclaudit.support.errors import InputError, would_overwrite_error
from iclaudit.support.hashing import file_hash

PAGE = "audit.html"
FILES = (PAGE, "queries.csv", "edits.csv")
_MARK = ".iclaudit-audit"  # The hash of each file that we wrote, as sha256sum lists them.
_LINKED = f"{_MARK}.linked"
# The first two releases left no mark, so their files are known by how they begin.
_UNMARKED_OPENINGS = {
    PAGE: rb"(?s)<!doctype html>.*\"default-src 'none';[^>]*>\s*<title>Audit of ",
    "queries.csv": rb"query_row,prediction,rows_needed,exact,moved_prediction,context_rows"
    rb"(,at_least,at_most(,id)?)?\r?\n",
    "edits.csv": rb"query_row,row,column,old,new(,action(,id)?)?\r?\n",
}


class AuditFolder:
    """`inputs` are files that the audit reads, which stay even if an earlier audit wrote them."""

    def __init__(self, path: Path, inputs: Collection[str] = ()) -> None:
        self.path = path
        self._inputs = {os.path.realpath(each) for each in inputs}
        self._draft = path / f"{_MARK}.draft"
        self._linked = path / _LINKED

    def _is_input(self, name: str) -> bool:
        return os.path.realpath(self.path / name) in self._inputs

    def _begins_as_ours(self, name: str) -> bool:
        if not (self.path / name).is_file():
            return False
        with (self.path / name).open("rb") as file:
            return bool(re.match(_UNMARKED_OPENINGS[name], file.read(1000).lstrip()))

    def _may_replace(self, name: str) -> bool:
        file = self.path / name
        mark = self.path / _MARK
        if self._is_input(name):
            return False
        if file.is_symlink():
            return file.readlink() == Path(_LINKED, name)
        if mark.is_file():
            return f"{file_hash(file)}  {name}".encode() in mark.read_bytes().splitlines()
        return self._begins_as_ours(PAGE) and self._begins_as_ours(name)

    def _refuse_what_remains(self) -> None:
        for name in FILES:
            if self._is_input(name):
                raise InputError(f"--out would overwrite {self.path / name}. Choose another.")
            if os.path.lexists(self.path / name):
                raise would_overwrite_error(self.path / name, "--out")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other audits out, and takes away the last one's files, whatever happens next."""
        lock = filelock.FileLock(self.path / f"{_MARK}.lock", blocking=False)
        if not os.path.exists(lock.lock_file) and not self.holds_an_audit():
            self._refuse_what_remains()  # Before anything is put in a folder that is not ours.
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another audit is using {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            self._withdraw()
            self._refuse_what_remains()
            self._draft.mkdir()  # Finds out before the search whether we can write here.
            yield
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)
            lock.release()

    def holds_an_audit(self) -> bool:
        return any(map(self._may_replace, FILES))

    def _withdraw(self) -> None:
        ours = list(filter(self._may_replace, FILES))
        shutil.rmtree(self._draft, ignore_errors=True)
        with contextlib.suppress(OSError):  # There are no links here, or there is no space.
            self._linked.mkdir(exist_ok=True)
            self._draft.mkdir()
            for name in ours:
                if not (self.path / name).is_symlink():
                    (self._linked / name).unlink(missing_ok=True)
                    (self._linked / name).hardlink_to(self.path / name)
                    (self._draft / name).symlink_to(Path(_LINKED, name))
                    (self._draft / name).replace(self.path / name)
            self._linked.replace(self._draft / _LINKED)
        for name in ours:
            (self.path / name).unlink()
        for leftover in (self._linked, self._draft):
            shutil.rmtree(leftover, ignore_errors=True)

    def publish(self, texts: Mapping[str, str]) -> None:
        """Writes the text of each of `FILES`. The folder must be claimed."""
        try:
            for name in FILES:
                self._write_draft(name, texts[name])
            hashes = (f"{file_hash(self._draft / name)}  {name}\n" for name in FILES)
            self._write_draft(_MARK, "".join(hashes))
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        self._refuse_what_remains()
        (self._draft / _MARK).replace(self.path / _MARK)
        with contextlib.suppress(OSError):  # There are no links here.
            for name in FILES:
                (self.path / name).symlink_to(Path(_LINKED, name))
        self._draft.replace(self._linked)
        for name in reversed(FILES):
            (self._linked / name).replace(self.path / name)
        self._linked.rmdir()

    def _write_draft(self, name: str, text: str) -> None:
        with (self._draft / name).open("wb") as file:
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(file.fileno())
