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
    """Return a cache key: the SHA-256 hash of the `parts`, written as JSON, in hexadecimal."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


class CacheFile:
    """A cache of one SQLite table, in a file in the --cache folder. With none, nothing is stored.

    If the default folder is full, read-only or damaged, the audit goes on without it.

    Args:
        settings: The audit's settings, which name the folder.
        name: The file's name.
        table: The table's name and columns, as SQL's CREATE TABLE takes them.
    """

    def __init__(self, settings: AuditSettings, name: str, table: str) -> None:
        folder = settings.cache_folder
        self._path = None if folder is None else folder / name
        self._is_users_folder = settings.cache is not None
        self._table = table

    def run(self, statement: str, *values: Sequence[Any]) -> list[Any]:
        """Execute an SQL statement once for each set of parameters, in a single transaction.

        Each call opens its own connection, so any thread may call it.

        Args:
            statement: The SQL, with placeholders.
            *values: The parameters of each execution.

        Returns:
            The rows of all the executions, or none if the cache is off or has failed.

        Raises:
            InputError: If the cache fails in a folder that the user chose.
        """
        path = self._path
        if path is None:
            return []
        with contextlib.suppress(OSError):  # If this fails, so does connecting, which reports it.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=60)) as database, database:
                database.text_factory = lambda stored: stored.decode(errors="replace")
                database.execute("PRAGMA synchronous = OFF")
                database.execute(f"CREATE TABLE IF NOT EXISTS {self._table}")
                return [row for each in values for row in database.execute(statement, each)]
        except (sqlite3.Error, ValueError, TypeError) as error:
            problem = f"The cache {path} cannot be used: {error}."
        if self._is_users_folder:
            raise InputError(
                f"{problem} Delete it, or give another folder as --cache, or --cache=none."
            )
        print(f"{problem} The audit goes on without it.", file=sys.stderr)
        self.close()
        return []

    def close(self) -> None:
        """Turn the cache off, so that later statements read and store nothing."""
        self._path = None
