"""Conversion of a checkpoint of Garg et al. (2022), a Hugging Face GPT2Model, to our GPT-2."""

import re
from typing import Any

import numpy as np

from iclaudit.study.config.components import LearnerSettings
from iclaudit.study.learners import cards, storage
from iclaudit.study.learners.base import Learner
from iclaudit.study.learners.garg_files import GargRun
from iclaudit.support.errors import InputError

# Their model never reads the token embedding, and the attention "biases" are only causal masks.
_UNUSED = re.compile(r"_backbone\.(wte\.weight|h\.\d+\.attn\.(bias|masked_bias))")


def convert(run: GargRun) -> Learner:
    """Return our Keras GPT-2 with the weights of a training run of Garg et al.'s PyTorch code.

    Raises:
        InputError: If a weight is missing, is left over, or has another shape than the run's config
            implies.
    """
    shape = run.shape
    width = shape.n_embd
    task = run.task
    remaining = {name: value for name, value in run.weights.items() if not _UNUSED.fullmatch(name)}

    def take(name: str, *sizes: int) -> Any:
        """Remove a weight from those that remain and return it, after checking its shape."""
        if name not in remaining:
            raise InputError(f"{run.checkpoint} lacks {name}. Does config.yaml belong to it?")
        if remaining[name].shape != sizes:
            raise InputError(
                f"{name} has the shape {remaining[name].shape}, but config.yaml implies {sizes}. "
                f"Check that config.yaml belongs to {run.checkpoint}."
            )
        return remaining.pop(name)

    def weight_and_bias(name: str, *sizes: int) -> list[Any]:
        return [take(f"_backbone.{name}.weight", *sizes), take(f"_backbone.{name}.bias", sizes[-1])]

    # Features and positions that the training never reached are left out.
    read_in = take("_read_in.weight", width, shape.n_dims).T[: task.dimension]
    positions = take("_backbone.wpe.weight", 2 * shape.n_positions, width)[: 2 * task.length + 1]
    sizes = {"layers": shape.n_layer, "width": width, "heads": shape.n_head}
    settings = LearnerSettings.parse({"kind": "gpt2", **sizes, "max_rows": task.length})
    model: Any = storage.build(settings, task)

    # Their label travels in coordinate 0 of a token, so our label coordinate gets those weights.
    model.read_in.set_weights([np.vstack([read_in, read_in[:1]]), take("_read_in.bias", width)])
    model.positions.assign(positions)
    for index, block in enumerate(model.blocks):
        kernel, bias = weight_and_bias(f"h.{index}.attn.c_attn", width, 3 * width)
        for third, layer in enumerate((block.to_query, block.to_key, block.to_value)):
            columns = slice(third * width, (third + 1) * width)
            layer.set_weights([kernel[:, columns], bias[columns]])
        block.attention_norm.set_weights(weight_and_bias(f"h.{index}.ln_1", width))
        block.attention_out.set_weights(weight_and_bias(f"h.{index}.attn.c_proj", width, width))
        block.mlp_norm.set_weights(weight_and_bias(f"h.{index}.ln_2", width))
        block.mlp_in.set_weights(weight_and_bias(f"h.{index}.mlp.c_fc", width, 4 * width))
        block.mlp_out.set_weights(weight_and_bias(f"h.{index}.mlp.c_proj", 4 * width, width))
    model.final_norm.set_weights(weight_and_bias("ln_f", width))
    model.read_out.set_weights([take("_read_out.weight", 1, width).T, take("_read_out.bias", 1)])
    if remaining:
        raise InputError(
            f"{run.checkpoint} has keys that GPT-2 does not: {', '.join(sorted(remaining)[:5])}. "
            "Check that config.yaml belongs to it, and that the model's architecture is unchanged."
        )
    cards.record_training(model, {"converted_from": run.checkpoint.name, "task": run.task_name})
    return model  # type: ignore[no-any-return]
