"""Loading and unloading of model versions, as their folders appear and disappear on disk."""

import dataclasses
import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

from iclaudit_serving import memory
from iclaudit_serving.errors import Code, ServingError, invalid_argument
from iclaudit_serving.options import ServerOptions
from iclaudit_serving.servable import Servable

_log = logging.getLogger(__name__)
LoadingContext = Callable[[Path], AbstractContextManager[Any]]
"""A function from a version's folder to the context manager in which it loads and warms up."""
FolderListing = list[tuple[Path, int, int]]


@dataclasses.dataclass(frozen=True)
class VersionRecord:
    """The loading state of one version of a served model.

    Attributes:
        state: A state of TF Serving's `ModelVersionStatus`, such as AVAILABLE.
        servable: The loaded model, while the version is available.
        error: Why the last attempt to load the version failed.
        failures: How many attempts in a row have failed.
        failed_at: The value of `time.monotonic()` at the last failure.
        contents: The files in the version's folder at the last failure, to notice a repair.
    """

    state: int
    servable: Servable | None = None
    error: str = ""
    failures: int = 0
    failed_at: float = 0.0
    contents: FolderListing | None = None


def _list_folder(folder: Path) -> FolderListing:
    """Return the path, size and modification time of everything under `folder`."""
    files = ((path, path.stat()) for path in sorted(folder.rglob("*")))
    return [(path, stat.st_size, stat.st_mtime_ns) for path, stat in files]


def _version_folders(model: ModelConfig) -> dict[int, Path]:
    """Return the folder of each version under the base path of `model`, by version number."""
    return {
        int(folder.name): folder
        for folder in Path(model.base_path).iterdir()
        if folder.name.isascii() and folder.name.isdigit() and folder.is_dir()
    }


def _in_words(versions: Collection[int]) -> str:
    """Return version numbers as text for the log: "no version", "version 1" or "versions 1, 2"."""
    noun = "version" if len(versions) == 1 else "versions"
    return f"{noun} {', '.join(map(str, sorted(versions)))}" if versions else "no version"


class Repository:
    """The versions of all served models, kept in step with their folders on disk.

    One thread calls `configure` and `poll`, while many threads read. Each dict is replaced whole
    and never changed in place, so the readers need no lock.

    Args:
        options: The server's options.
        loading_context: Maps a version's folder to the context manager in which it is loaded.
    """

    def __init__(self, options: ServerOptions, loading_context: LoadingContext) -> None:
        self._options = options
        self._loading_context = loading_context
        self._models: dict[str, ModelConfig] = {}
        self._versions: dict[str, dict[int, VersionRecord]] = {}
        self._warnings: dict[str, str] = {}  # What was wrong with each model at the last poll.
        # A graph is full of reference cycles, so only a garbage collection frees it. It outlives
        # its unloading while requests use it, so a finalizer sets this once it can be collected.
        self._has_garbage = threading.Event()

    def configure(self, models: dict[str, ModelConfig]) -> None:
        """Set the `models` to serve, by name. The next `poll` loads and unloads accordingly.

        Raises:
            ServingError: If a new version label names a version that is not loaded, and the
                server's options do not allow that.
        """
        if not self._options.allow_version_labels_for_unavailable_models:
            for name, model in models.items():
                known = self._models[name].version_labels if name in self._models else {}
                for label, number in model.version_labels.items():
                    if known.get(label) != number and number not in self._loaded(name):
                        raise invalid_argument(
                            f"The label {label} names version {number} of {name}, which is not "
                            "loaded. Pass --allow_version_labels_for_unavailable_models."
                        )
        self._models = models

    def poll(self) -> None:
        """Load the versions that each model's policy asks for, and unload all others."""
        warnings = {}
        for name in dict.fromkeys([*self._models, *self._versions]):
            if name not in self._models:
                self._unload_all_but(name, set())
                continue
            model = self._models[name]
            try:
                folders = _version_folders(model)
                self._unload_all_but(name, self._load_wanted(model, folders))
                warnings[name] = self._missing_versions(model, folders)
            except OSError as error:
                warnings[name] = f"Cannot list the versions of {name}: {error}"
            if warnings[name] and warnings[name] != self._warnings.get(name):
                _log.warning("%s", warnings[name])
        self._warnings = warnings
        if self._has_garbage.is_set():
            self._has_garbage.clear()
            gc.collect()
            memory.return_to_system()

    def _unload_all_but(self, name: str, wanted: set[int]) -> None:
        """Unload every version of the model `name` whose number is not in `wanted`."""
        for number in self._loaded(name).keys() - wanted:
            self._record(name, number, VersionRecord(ModelVersionStatus.END))
            _log.info("Unloaded %s version %d", name, number)

    def _missing_versions(self, model: ModelConfig, folders: dict[int, Path]) -> str:
        """Return a warning if `folders` lacks a version that `model`'s policy needs, or else ""."""
        loaded = self._loaded(model.name)
        serving = f"Serving {_in_words(loaded)}."
        policy = model.model_version_policy
        pinned = set(policy.specific.versions)
        if policy.HasField("specific") and (not pinned or pinned - folders.keys()):
            return (
                f"The config pins {_in_words(pinned)} of {model.name}, but {model.base_path} has "
                f"{_in_words(folders)}. {serving}"
            )
        if folders:
            return ""
        if loaded:
            return f"No version of {model.name} is left in {model.base_path}. {serving}"
        return f"No version of {model.name} is in {model.base_path} yet. Waiting for one."

    def _load_wanted(self, model: ModelConfig, folders: dict[int, Path]) -> set[int]:
        """Load the `folders` that `model`'s policy asks for, and return the versions to keep.

        A version that fails to load is passed over for the next newest.
        """
        policy = model.model_version_policy
        max_versions = len(folders)
        candidates = sorted(folders, reverse=True)
        if policy.HasField("specific"):
            candidates = [number for number in candidates if number in policy.specific.versions]
        elif not policy.HasField("all"):
            max_versions = policy.latest.num_versions or 1
        wanted: set[int] = set()
        for number in candidates:
            if len(wanted) < max_versions and self._load(model.name, number, folders[number]):
                wanted.add(number)
        if not wanted:  # With no replacement ready, the old versions go on serving.
            return set(self._loaded(model.name))
        return wanted

    def _load(self, name: str, number: int, folder: Path) -> bool:
        """Load version `number` of the model `name` if need be, and return whether it is ready.

        After a failure, the version is tried again when its files change, or after the retry
        interval until the retries are used up.
        """
        options = self._options
        before = self._versions.get(name, {}).get(number, VersionRecord(ModelVersionStatus.START))
        if before.servable:
            return True
        contents = _list_folder(folder)
        waited = (time.monotonic() - before.failed_at) * 1e6 >= options.load_retry_interval_micros
        retry = waited and before.failures <= options.max_num_load_retries
        if before.failures and contents == before.contents and not retry:
            return False
        self._record(name, number, VersionRecord(ModelVersionStatus.LOADING))
        _log.info("Loading %s version %d.", name, number)
        try:
            with self._loading_context(folder):
                servable = Servable(
                    folder,
                    allow_xla=options.xla_cpu_compilation_enabled,
                    runs=options.max_queue_length + options.running_searches,
                    threads=options.tensorflow_intra_op_parallelism,
                )
                if options.enable_model_warmup:
                    _log.info("Warming up %s version %d.", name, number)
                    servable.warm_up(options.running_searches)
        except Exception as error:  # A damaged folder can fail anywhere in the loader.
            message = f"{' '.join(str(error).split()):.500}"
            failure = VersionRecord(
                ModelVersionStatus.END,
                error=message,
                failures=before.failures + 1,
                failed_at=time.monotonic(),
                contents=contents,
            )
            self._record(name, number, failure)
            self._has_garbage.set()
            _log.warning("Cannot load %s version %d: %s", name, number, message)
            return False
        weakref.finalize(servable, self._has_garbage.set)
        self._record(name, number, VersionRecord(ModelVersionStatus.AVAILABLE, servable))
        _log.info("Loaded %s version %d", name, number)
        return True

    def _record(self, name: str, number: int, version: VersionRecord) -> None:
        """Store the state of one version, in new dicts, so that readers never see a change."""
        self._versions = self._versions | {name: self._versions.get(name, {}) | {number: version}}

    def _loaded(self, name: str) -> dict[int, Servable]:
        """Return the loaded versions of the model `name`, by version number."""
        return {n: v.servable for n, v in self._versions.get(name, {}).items() if v.servable}

    def knows(self, name: str) -> bool:
        """Return whether the server has ever tried to load a version of the model `name`."""
        return name in self._versions

    def _requested(self, spec: ModelSpec) -> int | None:
        """Return the version that `spec` names by number or by label, or None for the latest."""
        if not spec.name:
            raise invalid_argument("The request needs a model_spec with a name.")
        if spec.HasField("version_label"):
            labels = self._models[spec.name].version_labels if spec.name in self._models else {}
            if spec.version_label not in labels:
                raise invalid_argument(f"Unrecognized servable version label: {spec.version_label}")
            return int(labels[spec.version_label])
        return int(spec.version.value) if spec.HasField("version") else None

    def find(self, spec: ModelSpec) -> tuple[int, Servable]:
        """Return the number and the loaded model of the version that `spec` asks for.

        Raises:
            ServingError: If the version is not loaded, or `spec` has no name or an unknown label.
        """
        requested = self._requested(spec)
        loaded = self._loaded(spec.name)
        number = max(loaded, default=-1) if requested is None else requested
        if number not in loaded:
            # The message is worded as TF Serving's is.
            name = spec.name
            which = f"Latest({name})" if requested is None else f"Specific({name}, {number})"
            raise ServingError(Code.NOT_FOUND, f"Servable not found for request: {which}")
        return number, loaded[number]

    def statuses(self, spec: ModelSpec) -> dict[int, VersionRecord]:
        """Return the loading state of the version that `spec` names, or of all, newest first.

        A version label in `spec` is ignored, known or not, as TF Serving ignores it for a status.

        Raises:
            ServingError: NOT_FOUND, if there is no such model or version.
        """
        requested = spec.version.value if spec.HasField("version") else None
        known = self._versions.get(spec.name, {})
        versions = {n: known[n] for n in sorted(known, reverse=True) if requested in (None, n)}
        if not versions:
            raise ServingError(
                Code.NOT_FOUND, f"Could not find such a version of model {spec.name}."
            )
        return versions
