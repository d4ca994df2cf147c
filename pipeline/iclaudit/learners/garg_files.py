"""Reads a run folder of Garg et al.'s in-context-learning code, without running anything in it."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import yaml

from iclaudit.config.base import Count, Settings
from iclaudit.support.errors import InputError


class Shape(Settings):
    model_config = pydantic.ConfigDict(extra="ignore")

    family: Literal["gpt2"]
    n_dims: Count
    n_positions: Annotated[int, pydantic.Field(ge=2)]
    n_embd: Count
    n_layer: Count
    n_head: Count


class Run(NamedTuple):
    shape: Shape
    trained_rows: int
    checkpoint: Path
    weights: dict[str, Any]


def _read_config(path: Path) -> tuple[Shape, int]:
    if not path.is_file():
        raise InputError(f"{path.parent} has no config.yaml, so it is not a run folder.")
    try:
        config = yaml.safe_load(path.read_bytes())
        shape = Shape.parse(config["model"])
    except (yaml.YAMLError, KeyError, TypeError, InputError) as error:
        raise InputError(
            f"{path} has no usable `model` section: {' '.join(str(error).split())}"
        ) from None
    try:
        points = min(int(config["training"]["curriculum"]["points"]["end"]), shape.n_positions)
    except (KeyError, TypeError, ValueError):
        points = shape.n_positions
    return shape, max(points - 1, 1)


def _choose_checkpoint(folder: Path, step: int | None) -> Path:
    steps = {int(p.stem[6:]): p for p in folder.glob("model_*.pt") if p.stem[6:].isdecimal()}
    if step is None and (folder / "state.pt").is_file():
        return folder / "state.pt"
    if not steps or (step is not None and step not in steps):
        wanted = "state.pt or model_STEP.pt" if step is None else f"model_{step}.pt"
        raise InputError(f"{folder} has no {wanted}.")
    return steps[max(steps) if step is None else step]


def read_run(folder: Path, step: int | None = None) -> Run:
    shape, trained_rows = _read_config(folder / "config.yaml")
    checkpoint = _choose_checkpoint(folder, step)
    try:
        import torch
    except ImportError:
        raise InputError(
            'Converting needs the `torch` extra. In a clone: pip install ".[torch]"'
        ) from None
    try:
        state = torch.load(checkpoint, map_location="cpu", weights_only=True)
        state = state.get("model_state_dict", state)
        weights = {name: tensor.float().numpy() for name, tensor in state.items()}
    except Exception as error:  # The unpickler raises whatever the damage leads it to.
        raise InputError(
            f"{checkpoint} is damaged, or holds more than plain weights ({type(error).__name__})."
        ) from None
    return Run(shape, trained_rows, checkpoint, weights)
