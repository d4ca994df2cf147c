"""TensorFlow's environment variables, and the suppression of its start-up log messages."""

import contextlib
import os
import sys
from collections.abc import Iterator

TENSORFLOW_ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "KERAS_BACKEND": "tensorflow",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",  # Several workers may share one GPU.
    "NVIDIA_TF32_OVERRIDE": "0",  # TensorFloat-32 would round products to three digits.
}


def prepare_environment() -> None:
    """Set the environment variables that TensorFlow reads on import, unless the user has."""
    for name, value in TENSORFLOW_ENVIRONMENT.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Discard standard error during a `with` block that imports TensorFlow for the first time.

    This also sets TensorFlow's environment variables. It does nothing if TensorFlow has been
    imported already. The file descriptor itself is redirected, because some of TensorFlow's C++
    writes to it before any log level applies.
    """
    if "tensorflow" in sys.modules:
        yield
        return
    prepare_environment()
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)
