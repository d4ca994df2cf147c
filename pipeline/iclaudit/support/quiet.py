"""A quiet import of TensorFlow, garbage-collector tuning, and reproducible GPU results."""

import contextlib
import gc
import importlib
import logging
import sys
from collections.abc import Iterator

from iclaudit_serving import notices


def collect_garbage_seldom() -> None:
    """Raise the garbage collector's threshold, for a process that iclaudit owns.

    Importing TensorFlow and tracing graphs make millions of long-lived objects, which frequent
    collections would scan in vain.
    """
    gc.set_threshold(100_000, 10, 10)


def freeze_imported_objects() -> None:
    """Exempt all existing objects from garbage collection, once TensorFlow has been imported.

    Later collections are then quick, and so is the exit. Only the first such call has an effect.
    Call it only in a process that iclaudit owns, before any of the user's code runs: a file that
    such code has left open might never be flushed.
    """
    if "tensorflow" in sys.modules and not gc.get_freeze_count():
        gc.freeze()


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Pause the garbage collector during a block, such as tracing, that frees few objects."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def make_gpus_exact() -> None:
    """Turn off TensorFloat-32 and turn on deterministic ops, if there is a GPU.

    TensorFloat-32 keeps only three digits of a product, and some kernels add in a varying order.
    """
    import tensorflow as tf

    if tf.config.list_physical_devices("GPU"):
        tf.config.experimental.enable_tensor_float_32_execution(False)
        tf.config.experimental.enable_op_determinism()


def import_tensorflow() -> None:
    """Import TensorFlow without its start-up messages, and set up XLA and any GPU.

    This does nothing if the program has imported TensorFlow already.
    """
    if "tensorflow" in sys.modules:
        return
    with notices.silenced(), without_garbage_collection():
        # This module imports TensorFlow and sets XLA's flags, which TensorFlow reads when it first
        # looks for devices.
        importlib.import_module("iclaudit.study.common.graphs")
        make_gpus_exact()
        if not gc.get_freeze_count():
            # This moves the new objects to the oldest generation, which saves two collections.
            gc.freeze()
            gc.unfreeze()
    logging.getLogger("tensorflow").setLevel(logging.ERROR)


def import_tensorflow_without_keras() -> None:
    """Import TensorFlow quietly and without Keras, for a command that builds no model.

    Keras accounts for two fifths of the time of the import.
    """
    # TensorFlow's `__init__` imports this private module of Keras, and ignores an ImportError. It
    # has no switch to skip that, so a None in `sys.modules` makes the import fail. If the name
    # changes, Keras is simply imported, and only time is lost.
    optional = "keras.src.optimizers"
    sys.modules.setdefault(optional, None)  # type: ignore[arg-type]
    try:
        import_tensorflow()
    finally:
        if sys.modules[optional] is None:
            del sys.modules[optional]
