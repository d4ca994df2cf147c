"""The environment in which all tests run, and the fixtures that several test folders share."""

import atexit
import os
import shutil
import tempfile

# The tests start with an empty cache, which all their processes share, and leave the user's alone.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _users_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    os.environ.setdefault("HF_HOME", os.path.join(_users_cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="iclaudit-tests-")
    atexit.register(shutil.rmtree, os.environ["XDG_CACHE_HOME"], ignore_errors=True)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tests run in two processes, whose idle OpenMP and BLAS threads would spin on each other's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import filelock
import pytest

import iclaudit
from iclaudit.support import quiet
from support import STORED, command

quiet.collect_garbage_seldom()


@pytest.fixture(scope="session")
def tasks():
    """Linear regression tasks with 3 features and 8 rows in each prompt."""
    return iclaudit.GaussianTasks(3, 8)


@pytest.fixture(scope="session")
def prompts(tasks):
    """A fixed sample of 128 prompts from `tasks`."""
    return iclaudit.sample_prompts(tasks, 128)


@pytest.fixture(scope="session")
def gpt2():
    """A tiny trained GPT-2 for `tasks`. Tests must not train it."""
    return iclaudit.load(STORED / "v1" / "model")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A function `(name, make)` that returns the path of a folder shared by all test processes.

    Only the first process to ask for a name calls `make(path)` to create that folder.
    """
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def once(name, make):
        with filelock.FileLock(root / f"{name}.lock"):
            if not (root / f"{name}.made").exists():
                make(root / name)
                (root / f"{name}.made").touch()
        return root / name

    return once


@pytest.fixture(scope="session")
def smoke(shared):
    """The folder of a finished run of the smoke config. Tests must not change it."""
    return shared("smoke", lambda folder: command("run", "--config=smoke", f"--workdir={folder}"))


@pytest.fixture
def any_reply(monkeypatch):
    """Let an `hf:` model get proofs even if its greedy reply is not its likeliest class.

    A network with random weights replies with noise, which would withhold the proofs under test.
    """
    monkeypatch.setattr(
        "iclaudit.audit.families.language.local.LocalLanguageModel.withheld", lambda *_: {}
    )
