"""Usage: iclaudit convert RUN_DIR --out=MODEL_DIR [FLAGS]

Converts a run folder of Garg et al.'s in-context-learning code into a model folder.
"""

import json
import sys
from pathlib import Path

from absl import flags

from iclaudit.support import quiet
from iclaudit.support.errors import InputError, would_overwrite_error
from iclaudit.support.options import group
from iclaudit.support.settings import Natural, Settings

ARGUMENTS = ("RUN_DIR",)
_flag = group("What to convert")


class _ConvertFlags(Settings):
    """The flags of `iclaudit convert`."""

    out: str | None = _flag(None, "The model folder to write. It must not hold a model yet.")
    step: Natural | None = _flag(
        None, "Convert the checkpoint model_STEP.pt. Default: state.pt, or the last step."
    )


SETTINGS = (_ConvertFlags,)


def main(values: flags.FlagValues, run_dir: str) -> int:
    """Run `iclaudit convert`: turn a PyTorch checkpoint into a model folder, and return 0.

    Args:
        values: The parsed flags.
        run_dir: A run folder of Garg et al.'s code, with its config and checkpoints.
    """
    from iclaudit.study.config.card import CARD_FILE
    from iclaudit.study.learners.garg_files import read_run

    if not values.out:
        raise InputError("Say where to write the model, with --out=MODEL_DIR.")
    if Path(values.out, CARD_FILE).exists():
        raise InputError(f"{values.out} holds a model already. Remove it, or choose another --out.")
    run = read_run(Path(run_dir), values.step)
    quiet.import_tensorflow()
    from iclaudit.study.learners import garg, storage

    weights = Path(values.out, storage.WEIGHTS_FILE)
    if weights.exists():
        raise would_overwrite_error(weights, "--out")
    storage.save(garg.convert(run), values.out)
    task = run.task
    print(
        f"Wrote {values.out} from {run.checkpoint.name}: GPT-2 with {run.shape.n_layer} layers of "
        f"width {run.shape.n_embd}, for {task.dimension} features and up to {task.length} rows."
    )
    if run.task_is_known:
        print(f"In a config, its task is {json.dumps(task.plain())}")
    else:
        print(
            f"Warning: no task kind draws the prompts that this model was trained on "
            f"({run.task_name}, with the data and task_kwargs of its config). "
            "Its model card names the task kind "
            "gaussian instead. To study it on its training distribution, write a task family of "
            "your own.",
            file=sys.stderr,
        )
    return 0
