"""Writes the three files of `iclaudit audit --out`, so that all appear or vanish at once.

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
# The manifest has the hash of each file that we wrote, as sha256sum lists them.
_MANIFEST = ".iclaudit-audit"
_LINKED = f"{_MANIFEST}.linked"
# The first two releases left no manifest, so their files are known by how they begin.
_OPENINGS_WITHOUT_MANIFEST = {
    PAGE: rb"(?s)<!doctype html>.*\"default-src 'none';[^>]*>\s*<title>Audit of ",
    "queries.csv": rb"query_row,prediction,rows_needed,exact,moved_prediction,context_rows"
    rb"(,at_least,at_most(,id)?)?\r?\n",
    "edits.csv": rb"query_row,row,column,old,new(,action(,id)?)?\r?\n",
}


class AuditFolder:
    """An audit's output folder, in which only the files of an earlier audit are ever replaced.

    Args:
        path: The folder, which need not exist yet.
        inputs: The files that the audit reads, which stay even if an earlier audit wrote them.
    """

    def __init__(self, path: Path, inputs: Collection[str] = ()) -> None:
        self.path = path
        self._inputs = {os.path.realpath(each) for each in inputs}
        self._draft = path / f"{_MANIFEST}.draft"
        self._linked = path / _LINKED

    def _is_input(self, name: str) -> bool:
        return os.path.realpath(self.path / name) in self._inputs

    def _begins_as_ours(self, name: str) -> bool:
        """Return whether the file `name` begins like one from a release without a manifest."""
        if not (self.path / name).is_file():
            return False
        with (self.path / name).open("rb") as file:
            return bool(re.match(_OPENINGS_WITHOUT_MANIFEST[name], file.read(1000).lstrip()))

    def _may_replace(self, name: str) -> bool:
        """Return whether the file `name` is an earlier audit's, unedited, and not an input now."""
        file = self.path / name
        manifest = self.path / _MANIFEST
        if self._is_input(name):
            return False
        if file.is_symlink():
            return file.readlink() == Path(_LINKED, name)
        if manifest.is_file():
            return f"{file_hash(file)}  {name}".encode() in manifest.read_bytes().splitlines()
        return self._begins_as_ours(PAGE) and self._begins_as_ours(name)

    def _check_nothing_in_the_way(self) -> None:
        """Check that the folder has no file by the name of one of the audit's outputs."""
        for name in FILES:
            if self._is_input(name):
                raise InputError(f"--out would overwrite {self.path / name}. Choose another.")
            if os.path.lexists(self.path / name):
                raise would_overwrite_error(self.path / name, "--out")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other audits, and delete the previous audit's files at once.

        They are deleted first, so that no old verdict remains if this audit then fails.

        Raises:
            InputError: If another audit has the lock, or a user's file would be overwritten.
        """
        lock = filelock.FileLock(self.path / f"{_MANIFEST}.lock", blocking=False)
        if not os.path.exists(lock.lock_file) and not self.holds_an_audit():
            # This comes first, so that not even a lock is left in a folder that is refused.
            self._check_nothing_in_the_way()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f"Another audit is using {self.path}. Wait for it, or choose another --out."
            ) from None
        try:
            self._delete_previous_audit()
            self._check_nothing_in_the_way()
            self._draft.mkdir()  # This shows before the search whether we can write here.
            yield
        finally:
            shutil.rmtree(self._draft, ignore_errors=True)
            lock.release()

    def holds_an_audit(self) -> bool:
        """Return whether the folder has any file that an earlier audit wrote."""
        return any(map(self._may_replace, FILES))

    def _delete_previous_audit(self) -> None:
        """Delete the previous audit's files, all in one step if the file system has links."""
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
        """Write the audit's files into the claimed folder, so that all of them appear at once.

        Args:
            texts: The content of each of `FILES`, by name.

        Raises:
            InputError: If they cannot be written, or a user's file has appeared in their way.
        """
        try:
            for name in FILES:
                self._write_draft(name, texts[name])
            hashes = (f"{file_hash(self._draft / name)}  {name}\n" for name in FILES)
            self._write_draft(_MANIFEST, "".join(hashes))
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from None
        self._check_nothing_in_the_way()
        (self._draft / _MANIFEST).replace(self.path / _MANIFEST)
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
