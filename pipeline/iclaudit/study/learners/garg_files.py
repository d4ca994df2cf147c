"""A reader for run folders of Garg et al.'s in-context-learning code; it executes nothing."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import yaml

from iclaudit.study.config.components import TaskSettings
from iclaudit.support.errors import InputError, missing_extra
from iclaudit.support.settings import Count, Natural, Settings


class _Section(Settings):
    """A section of Garg et al.'s config.yaml, in which the keys that we do not need are ignored."""

    model_config = pydantic.ConfigDict(extra="ignore")


class GargModelConfig(_Section):
    """The `model` section of Garg et al.'s config.yaml, which gives the size of their GPT-2.

    Attributes:
        family: The architecture, of which only GPT-2 is supported.
        n_dims: The number of features.
        n_positions: The most examples in a sequence, counting the query.
        n_embd: The width of the residual stream.
        n_layer: The number of transformer blocks.
        n_head: The number of attention heads.
    """

    family: Literal["gpt2"]
    n_dims: Count
    n_positions: Annotated[int, pydantic.Field(ge=2)]
    n_embd: Count
    n_layer: Count
    n_head: Count


class GargSchedule(_Section):
    """A curriculum in which a size grows from `start` to `end`, by `inc` each `interval` steps."""

    end: Count
    start: Count | None = None
    inc: Natural = 0
    interval: Count = 1

    def reached(self, step: int | None) -> int:
        """Return the size at a training `step`, or `end` if the step or the start is unknown."""
        if step is None or self.start is None:
            return self.end
        return min(self.start + step // self.interval * self.inc, self.end)


class GargCurriculum(_Section):
    """Garg et al.'s curricula for the number of features (`dims`) and of examples (`points`)."""

    dims: GargSchedule | None = None
    points: GargSchedule | None = None


class GargTrainingConfig(_Section):
    """The `training` section of Garg et al.'s config.yaml, with the task and the curriculum."""

    task: str = "linear_regression"
    task_kwargs: dict[str, Any] | None = None
    data: str = "gaussian"
    curriculum: GargCurriculum = GargCurriculum()


class GargRun(NamedTuple):
    """The config and weights that were read from a run folder of Garg et al.'s code.

    Attributes:
        shape: The size of the model.
        task: Our equivalent of the training task, at the size that the curriculum had reached.
        task_name: The task's name in their code.
        task_is_known: Whether we have an equivalent task. If not, `task` is Gaussian linear
            regression of the same size.
        checkpoint: The file that the weights came from.
        weights: The PyTorch state dict, as float32 NumPy arrays.
    """

    shape: GargModelConfig
    task: TaskSettings
    task_name: str
    task_is_known: bool
    checkpoint: Path
    weights: dict[str, Any]


# This maps their name for a task to our task kind, and to our name for each of their options.
_TASKS = {
    "linear_regression": ("gaussian", {}),
    "noisy_linear_regression": ("gaussian", {"noise_std": "noise_variance"}),
    "sparse_linear_regression": ("sparse", {"sparsity": "sparsity"}),
    "linear_classification": ("signs", {}),
    "decision_tree": ("tree", {"depth": "depth"}),
    "relu_2nn_regression": ("relu", {"hidden_layer_size": "width"}),
}
# At these values, their task options have no effect.
_NEUTRAL_OPTIONS = {"scale": 1, "renormalize_ys": False}


def _read_config(path: Path) -> tuple[GargModelConfig, GargTrainingConfig]:
    """Parse the `model` and `training` sections of Garg et al.'s config.yaml at `path`."""
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no config.yaml, so it is not a run folder. Give the folder that "
            "holds config.yaml and the checkpoint."
        )
    section = "model"
    try:
        config = yaml.safe_load(path.read_bytes())
        shape = GargModelConfig.parse(config[section])
        section = "training"
        return shape, GargTrainingConfig.parse(config.get(section) or {})
    except (yaml.YAMLError, KeyError, TypeError, InputError) as error:
        raise InputError(
            f"{path} has no usable `{section}` section: {' '.join(str(error).split())}"
        ) from None


def _trained_size(
    shape: GargModelConfig, curriculum: GargCurriculum, step: int | None
) -> dict[str, int]:
    """Return the task `dimension` and prompt `length` that the curriculum had reached at `step`.

    Their number of points counts the query, and our length does not.
    """

    def reached(schedule: GargSchedule | None, most: int) -> int:
        return min(schedule.reached(step), most) if schedule else most

    points = reached(curriculum.points, shape.n_positions)
    return {"dimension": reached(curriculum.dims, shape.n_dims), "length": max(points - 1, 1)}


def _equivalent_task(training: GargTrainingConfig, size: dict[str, int]) -> TaskSettings | None:
    """Return our task settings that match a Garg et al. run's training task, or None if none do.

    Args:
        training: The run's training config.
        size: The `dimension` and `length` to give the task.
    """
    given = (training.task_kwargs or {}).items()
    their_options = {
        key: value for key, value in given if (key, value) not in _NEUTRAL_OPTIONS.items()
    }
    kind, our_names = _TASKS.get(training.task, (None, {}))
    if kind is None or training.data != "gaussian" or not their_options.keys() <= our_names.keys():
        return None
    our_options = {our_names[key]: value for key, value in their_options.items()}
    task = TaskSettings.parse({"kind": kind, **size, **our_options})
    if "noise_std" in their_options:
        return task.model_copy(update={"noise_variance": task.options["noise_variance"] ** 2})
    return task


def _choose_checkpoint(folder: Path, step: int | None) -> Path:
    """Return the path of the checkpoint model_STEP.pt for a training `step` in a run's `folder`.

    If `step` is None, return state.pt, or failing that the checkpoint of the latest step.
    """
    steps = {int(p.stem[6:]): p for p in folder.glob("model_*.pt") if p.stem[6:].isdecimal()}
    if step is None and (folder / "state.pt").is_file():
        return folder / "state.pt"
    if not steps or (step is not None and step not in steps):
        wanted = "state.pt or model_STEP.pt" if step is None else f"model_{step}.pt"
        raise InputError(f"{folder} has no {wanted}.")
    return steps[max(steps) if step is None else step]


def read_run(folder: Path, step: int | None = None) -> GargRun:
    """Read the config and one checkpoint from a run folder of Garg et al.'s code.

    Args:
        folder: The folder with config.yaml and the checkpoints.
        step: The training step of the checkpoint to read. By default it is state.pt, or failing
            that the latest model_STEP.pt.

    Raises:
        InputError: If a file is missing or damaged, or PyTorch is not installed.
    """
    shape, training = _read_config(folder / "config.yaml")
    checkpoint = _choose_checkpoint(folder, step)
    try:
        import torch
    except ImportError:
        raise missing_extra("Converting", "torch") from None
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        numbered = checkpoint.stem.removeprefix("model_")
        step = int(numbered) if numbered.isdecimal() else state.get("train_step")
        state = state.get("model_state_dict", state)
        weights = {name: tensor.float().numpy() for name, tensor in state.items()}
    except Exception as error:  # A damaged file can make the unpickler raise any exception.
        raise InputError(
            f"{checkpoint} is damaged, or holds more than plain weights ({type(error).__name__}). "
            "Choose another checkpoint with --step, or save the model's state_dict alone."
        ) from None
    size = _trained_size(shape, training.curriculum, step if isinstance(step, int) else None)
    task = _equivalent_task(training, size)
    return GargRun(
        shape, task or TaskSettings.parse(size), training.task, bool(task), checkpoint, weights
    )
