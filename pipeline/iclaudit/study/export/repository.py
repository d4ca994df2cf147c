"""The model repository that TF Serving watches: numbered versions and config files.

Nothing here imports TensorFlow.
"""

import filecmp
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

BATCHING_CONFIG = """\
# For --enable_batching, which suits only clients whose prompts all have one length.
max_batch_size { value: 4096 }
# Larger requests are split, and merged ones stay within the 64 radii that `shift` takes.
enable_large_batch_splitting { value: true }
max_execution_batch_size { value: 64 }
batch_timeout_micros { value: 1000 }
max_enqueued_batches { value: 1024 }
num_batch_threads { value: 4 }
# Padding the rows of a prompt would change its answer.
pad_variable_length_inputs: false
"""
MONITORING_CONFIG = """\
prometheus_config { enable: true path: "/monitoring/prometheus/metrics" }
"""


def _versions(base: Path) -> dict[int, Path]:
    """Return the numbered version folders in the model's folder `base`, by their numbers."""
    return {int(path.name): path for path in base.glob("[0-9]*") if path.name.isdecimal()}


def is_latest(saved_model: Path, base: Path) -> bool:
    """Return whether the newest version under `base` has the graph and card of `saved_model`.

    The model card holds the hash of the weights, so those need no comparison.
    """
    versions = _versions(base)
    if not versions:
        return False
    names = ["saved_model.pb", "assets.extra/card.json"]
    matching, _, _ = filecmp.cmpfiles(saved_model, versions[max(versions)], names)
    return matching == names


def publish(saved_model: Path, base: Path) -> Path:
    """Copy the folder `saved_model` to the next version number under `base`; return its path.

    The copy is made under a name that servers ignore, and then renamed, so it appears atomically.
    """
    draft = base / f".draft-{uuid.uuid4().hex}"
    try:
        shutil.copytree(saved_model, draft)
        return draft.rename(base / str(max(_versions(base), default=0) + 1))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def models_config(names: Iterable[str]) -> str:
    """Return the text of a TF Serving model config file that lists the models with these `names`.

    Its paths are those inside the container, which mounts the repository at /models.
    """
    entries = (
        f'  config {{ name: "{name}" base_path: "/models/{name}" model_platform: "tensorflow" }}\n'
        for name in names
    )
    return f"model_config_list {{\n{''.join(entries)}}}\n"
