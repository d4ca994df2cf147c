"""The cache on disk: one SQLite file for each model, in the folder that --cache names."""

import contextlib
import hashlib
import json
import sqlite3
import sys
from collections.abc import Sequence
from typing import Any

from iclaudit.audit.settings import AuditSettings
from iclaudit.support.errors import InputError


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class CacheFile:
    """One SQLite file in the folder of --cache. Without a folder it keeps nothing.

    If the default folder is full, read-only or damaged, the audit goes on without it.

    Args:
        settings: They name the folder.
        name: The file's name.
        table: Its one table, as after CREATE TABLE.
    """

    def __init__(self, settings: AuditSettings, name: str, table: str) -> None:
        self._path = settings.cache_folder and settings.cache_folder / name
        self._is_named = settings.cache is not None
        self._table = table

    def run(self, statement: str, *values: Sequence[Any]) -> list[Any]:
        """Runs the statement once for each of `values`, in one transaction of this thread's."""
        if not (path := self._path):
            return []
        with contextlib.suppress(OSError):  # Connecting says what is wrong.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.text_factory = lambda stored: stored.decode(errors="replace")
                database.execute("PRAGMA synchronous = OFF")
                database.execute(f"CREATE TABLE IF NOT EXISTS {self._table}")
                return [row for each in values for row in database.execute(statement, each)]
        except (sqlite3.Error, ValueError, TypeError) as error:
            problem = f"The cache {path} cannot be used: {error}."
        if self._is_named:
            raise InputError(f"{problem} Delete it, or give another folder or none as --cache.")
        print(f"{problem} The audit goes on without it.", file=sys.stderr)
        self.close()
        return []

    def close(self) -> None:
        """Makes it keep nothing more."""
        self._path = None
