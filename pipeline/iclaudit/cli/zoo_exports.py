"""SavedModel exports of iclaudit's pretrained models, made in the background and then cached."""

import importlib.metadata
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from hashlib import sha256
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import iclaudit_serving
from iclaudit.study import zoo
from iclaudit.support import quiet, user_cache
from iclaudit.support.errors import InputError
from iclaudit.support.hashing import folder_hash

_MAX_BYTES = 256 * 2**20
_VERSION, _CHECKSUM = "1", "checksum"
_log = logging.getLogger(__name__)


def _cache_key(model: Path) -> str:
    """Return a hash of an export's inputs: the `model`'s files, our code and library versions."""
    code = [zoo.HOME.parent, Path(iclaudit_serving.__file__).parent]
    libraries = importlib.metadata.distributions()
    versions = sorted(f"{each.name} {each.version}" for each in libraries)
    versions = [each for each in versions if each.startswith(("tensorflow", "tf", "keras"))]
    parts = [folder_hash(model), *(folder_hash(folder, "*.py") for folder in code), *versions]
    return sha256("\n".join(parts).encode()).hexdigest()[:32]


def _is_intact(base: Path) -> bool:
    """Return whether the folder `base` holds a finished export that matches its checksum."""
    checksum = base / _CHECKSUM
    return checksum.is_file() and checksum.read_bytes() == folder_hash(base / _VERSION).encode()


def _export(model: Path, base: Path, errors: Connection) -> None:
    """Export a model as a SavedModel, as the body of a child process, and then end the process.

    In a process of its own, the export neither blocks the server nor adds to its memory.

    Args:
        model: The model's folder.
        base: The base path to export to, as version 1.
        errors: The pipe on which the message of any failure is sent.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the server kills this process.
    quiet.collect_garbage_seldom()
    try:
        quiet.import_tensorflow()
        from iclaudit.study.export.saved_model import export_model

        with tempfile.TemporaryDirectory(prefix=".draft-", dir=base.parent) as draft:
            version = export_model(model, draft)
            if not _is_intact(base):  # Another server may have been quicker.
                (base / _CHECKSUM).write_text(folder_hash(version), "ascii")
                version.rename(base / _VERSION)
    except Exception as error:
        errors.send(f"{error}")
    os._exit(0)  # TensorFlow takes seconds to exit by itself.


class ZooExports:
    """A manager of the SavedModel exports that let the server serve pretrained `zoo:NAME` models.

    Each model gets a base path in the user's cache at once. A child process makes the export, which
    then appears in that folder, where the server's polling finds it.
    """

    def __init__(self) -> None:
        self._base_paths: dict[Path, Path] = {}
        self._processes: list[BaseProcess] = []
        self._watchers: list[threading.Thread] = []
        self._failures: list[str] = []
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def _exports_folder(self) -> Path:
        """Return the cache's folder for exports, trimmed to size, or else a temporary folder."""
        folder = user_cache.private_folder("exports", free_bytes=_MAX_BYTES)
        if folder:
            user_cache.trim(folder, _MAX_BYTES)
            return folder
        if self._temporary is None:
            self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        return Path(self._temporary.name)

    def start(self, base_path: str) -> str:
        """Return the folder that `base_path` stands for, and start its export if one is needed.

        A path other than `zoo:NAME` is returned as it is.

        Raises:
            InputError: If the zoo has no model of that name.
        """
        if not zoo.is_in_zoo(base_path):
            return base_path
        model = zoo.model_folder(base_path)
        if model not in self._base_paths:
            base = self._base_paths[model] = (
                self._exports_folder() / f"{model.name}-{_cache_key(model)}"
            )
            base.mkdir(exist_ok=True)
            base.touch()  # The cache evicts the entries that were touched longest ago.
            if not _is_intact(base):
                user_cache.remove(base / _VERSION)
                self._start_export(base_path, model, base)
        return str(self._base_paths[model])

    def locate(self, base_path: str) -> str:
        """Return the folder that `base_path` stands for, and start its export if one is needed.

        Raises:
            ServingError: If the zoo has no model of that name. The server handles this type of
                error, and not the `InputError` of `start`.
        """
        from iclaudit_serving.errors import invalid_argument

        try:
            return self.start(base_path)
        except InputError as error:
            raise invalid_argument(str(error)) from None

    def _start_export(self, name: str, model: Path, base: Path) -> None:
        """Start a process that exports `model` into `base`, and a thread that logs its failure."""
        _log.info("Exporting %s. Later starts will find it in %s.", name, base.parent)
        context = multiprocessing.get_context("spawn")
        errors, sender = context.Pipe(duplex=False)
        process = context.Process(target=_export, args=(model, base, sender), daemon=True)
        process.start()

        def watch() -> None:
            process.join()
            if not _is_intact(base) and process in self._processes:
                cause = errors.recv() if errors.poll() else "Its process ended early."
                self._failures.append(f"Cannot export {name}. {cause}")
                _log.warning(self._failures[-1])

        self._processes.append(process)
        self._watchers.append(threading.Thread(target=watch, daemon=True))
        self._watchers[-1].start()

    def wait(self) -> None:
        """Wait for all exports that have started, and raise a `ServingError` if any has failed."""
        from iclaudit_serving.errors import invalid_argument

        for watcher in self._watchers:
            watcher.join()
        if self._failures:
            raise invalid_argument(
                "A model of the zoo could not be exported. The cause is given above."
            )

    def close(self) -> None:
        """Kill the exports that are still running, and delete those in a temporary folder."""
        processes, self._processes = self._processes, []
        for process in processes:
            process.kill()
        if self._temporary:
            self._temporary.cleanup()
