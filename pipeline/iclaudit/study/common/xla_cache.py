"""A disk cache of the native code that XLA compiles for the CPU, shared between processes.

TensorFlow has a persistent cache, but it trusts whatever file it finds there, fails if it cannot
write one, and never deletes any. So each process gives it a private staging folder. An entry is
copied in just before it is needed, if its checksum holds, and what TensorFlow writes is moved out
to the shared folder.

TensorFlow finds an entry by a hash of the computation itself, so an entry is never stale.
"""

import atexit
import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import tempfile
import threading
from pathlib import Path

import tensorflow as tf

from iclaudit.study.common.content_names import NAME_PREFIX
from iclaudit.support import user_cache

MAX_BYTES = 512 * 2**20
_FLAG = "--tf_xla_persistent_cache_directory"
_PROCESSOR_FACTS = r"^(?:model name|flags|Features|CPU part)\s*:.*"


def _checksum(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _machine_hash() -> str:
    """Hash what native code depends on besides its graph: TensorFlow, the CPU and XLA's flags."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        processor = sorted(set(re.findall(_PROCESSOR_FACTS, cpuinfo.read_text(), re.M)))
    else:
        processor = [platform.node(), platform.processor()]
    flags = [os.environ.get(name, "") for name in ("XLA_FLAGS", "TF_XLA_FLAGS")]
    facts = [tf.version.VERSION, tf.version.GIT_VERSION, platform.machine(), *processor, *flags]
    return _checksum(*(fact.encode() for fact in facts))


class XlaCache:
    """A shared folder of XLA compilations, which TensorFlow reaches through a staging folder.

    An entry is named `GRAPH.MACHINE.CHECKSUM.FILE`, where FILE is TensorFlow's name for it.

    Args:
        folder: The shared folder.

    Attributes:
        staging: This process's private folder, which TensorFlow uses as its persistent cache.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.staging = Path(tempfile.mkdtemp(prefix=".staging-", dir=folder))
        self._lock = threading.Lock()
        self._staged_by: dict[str, int] = {}  # For each staged file, the id of its thread.
        atexit.register(shutil.rmtree, self.staging, ignore_errors=True)

    @functools.cached_property
    def _machine(self) -> str:
        return _machine_hash()

    def stage(self, graph: str) -> None:
        """Copy the cached compilations of the graph named `graph` to where TensorFlow reads them.

        An entry whose checksum is wrong is deleted instead.
        """
        for entry in self._folder.glob(f"{graph}.{self._machine}.*.*"):
            *_, checksum, name = entry.name.split(".", 3)
            with self._lock, contextlib.suppress(OSError):
                content = entry.read_bytes()
                if checksum != _checksum(name.encode(), content):
                    user_cache.remove(entry)
                    continue
                entry.touch()
                self.staging.mkdir(0o700, exist_ok=True)
                (self.staging / "draft").write_bytes(content)
                (self.staging / "draft").replace(self.staging / name)
                self._staged_by[name] = threading.get_ident()

    def collect(self, owner: str | None = None) -> None:
        """Move new compilations into the shared folder, and delete the files this thread staged.

        Args:
            owner: The name under which to store a graph that is not named after its content.
        """
        with self._lock, contextlib.suppress(OSError):
            for file in self.staging.glob("*.pb"):
                if file.name not in self._staged_by:
                    self._store(file, owner)
                elif self._staged_by[file.name] == threading.get_ident():
                    del self._staged_by[file.name]
                    file.unlink()

    def _store(self, file: Path, owner: str | None) -> None:
        """Move a new compilation into the shared cache, or delete it if its graph is not ours."""
        content = file.read_bytes()
        named = re.search(f"{NAME_PREFIX}[0-9a-f]{{32}}".encode(), content)
        graph = named[0].decode() if named else owner
        if not graph:
            file.unlink()  # The user's program has compiled something of its own.
            return
        checksum = _checksum(file.name.encode(), content)
        file.replace(self._folder / f"{graph}.{self._machine}.{checksum}.{file.name}")
        user_cache.trim(self._folder, MAX_BYTES)


def start() -> XlaCache | None:
    """Turn on the disk cache of XLA compilations for this process.

    TensorFlow reads its flags once, when it first looks for devices. If it has done so already, it
    never writes to the staging folder, and every graph is compiled.

    Returns:
        The cache, or None if there is no place for it or the user has set up their own.
    """
    given = os.environ.get("TF_XLA_FLAGS")
    # A value that does not start with a dash names a file of flags, to which none can be added.
    if _FLAG in (given or "") or (given and not given.lstrip().startswith("-")):
        return None
    if (folder := user_cache.private_folder("xla", free_bytes=MAX_BYTES)) is None:
        return None
    try:
        cache = XlaCache(folder)
    except OSError:
        return None
    quoted = str(cache.staging).replace("\\", "\\\\").replace('"', '\\"')
    flags = f'{_FLAG}="{quoted}" --tf_xla_persistent_cache_device_types=CPU'
    os.environ["TF_XLA_FLAGS"] = f"{given or ''} {flags}"
    try:
        tf.config.list_physical_devices()
    finally:  # A child process must not take over the staging folder.
        del os.environ["TF_XLA_FLAGS"]
        if given is not None:
            os.environ["TF_XLA_FLAGS"] = given
    return cache
