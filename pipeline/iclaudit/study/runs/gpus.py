"""Assignment of this machine's NVIDIA GPUs to local workers, without loading TensorFlow."""

import ctypes.util
import importlib.util
import math
import os
import shutil
import subprocess

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> list[str]:
    """Return the GPUs that this process may use, as entries of CUDA_VISIBLE_DEVICES."""
    if VISIBLE_DEVICES in os.environ:
        names = [name.strip() for name in os.environ[VISIBLE_DEVICES].split(",")]
        return [name for name in names if name and not name.startswith("-")]
    if not (program := shutil.which("nvidia-smi")):
        return []
    listing = subprocess.run([program, "-L"], capture_output=True, text=True).stdout
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    return [str(number) for number in range(count)]


def has_cudnn() -> bool:
    """Return whether cuDNN is installed, without which TensorFlow leaves a GPU unused."""
    from_pip = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cudnn")
    return bool(from_pip or ctypes.util.find_library("cudnn"))


def assignments(gpus: list[str], per_worker: float) -> list[str]:
    """Divide GPUs among as many workers as fit, and return each worker's CUDA_VISIBLE_DEVICES.

    Args:
        gpus: The ids of the available GPUs.
        per_worker: The number of GPUs for each worker. Below 1, several workers share a GPU.
    """
    if per_worker < 1:
        return gpus * int(1 / per_worker)
    size = min(math.ceil(per_worker), len(gpus))
    return [",".join(gpus[start : start + size]) for start in range(0, len(gpus) - size + 1, size)]
