"""An adapter that makes a learner of a `torch.nn.Module`, with PyTorch's own gradients.

The module runs on its own device and in its own dtype, in eval mode, and is left as it was found.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch
from numpy.typing import NDArray

from iclaudit.study.common.graphs import call_python
from iclaudit.support.errors import InputError, model_errors_as_input_errors

Array = NDArray[Any]

# This counts the rows of all prompts in a pass. More would overflow the CPU's cache, and cost
# memory too.
_CPU_ROWS_PER_PASS = 1024


def to_numpy(values: Any) -> Array:
    """Convert a PyTorch tensor on any device, or any array-like, to a float32 NumPy array."""
    if isinstance(values, torch.Tensor):
        values = values.detach().to("cpu", torch.float32).numpy()
    return np.asarray(values, np.float32)


@dataclasses.dataclass(frozen=True)
class TorchLearner:
    """A wrapper that lets TensorFlow call and differentiate a PyTorch module of `(x, y, query)`.

    Wrappers of the same module compare equal, so they share their traced graphs.

    Attributes:
        module: The `torch.nn.Module`, which gives one prediction for each prompt.
        always_differentiated: Whether to compute input gradients during every forward pass. If not,
            a backward pass runs the module a second time.
    """

    module: Any
    always_differentiated: bool = False

    exportable = False
    runs_outside_graphs = True  # A graph only calls back into Python, so it cannot go stale.

    @property
    def name(self) -> str:
        """The name of the PyTorch module's class, for messages."""
        return type(self.module).__name__

    def __getattr__(self, name: str) -> Any:
        if name in ("dimension", "max_rows"):
            return getattr(self.module, name)
        raise AttributeError(name)

    def _tensors(self) -> Iterator[Any]:
        return itertools.chain(self.module.parameters(), self.module.buffers())

    @property
    def weights(self) -> list[Array]:
        """The PyTorch module's parameters and buffers, as float32 NumPy arrays."""
        return [to_numpy(tensor) for tensor in self._tensors()]

    def reference_tensor(self) -> Any:
        """Return a tensor that has the module's device and floating-point dtype.

        It is the first floating-point parameter or buffer, or an empty tensor if there is none.
        """
        return next((each for each in self._tensors() if each.is_floating_point()), torch.empty(0))

    def from_numpy(self, values: Array) -> Any:
        """Convert an array to a tensor of the module's device and dtype; booleans stay boolean."""
        like = self.reference_tensor()
        dtype = torch.bool if values.dtype == bool else like.dtype
        return torch.tensor(values, dtype=dtype, device=like.device)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Put the module in eval mode for a block, and then restore each submodule's mode."""
        modes = {part: part.training for part in self.module.modules()}
        if not any(modes.values()):
            yield
            return
        self.module.eval()
        try:
            yield
        finally:
            # Parents come first, and `train` sets their children too.
            for part, mode in modes.items():
                if part.training != mode:
                    part.train(mode)

    def expecting_gradients(self) -> "TorchLearner":
        """Return an equivalent learner that is faster when every call is differentiated."""
        return TorchLearner(self.module, always_differentiated=True)

    def __call__(self, x: tf.Tensor, y: tf.Tensor, query: tf.Tensor) -> tf.Tensor:
        """Return the PyTorch module's predictions [B], which TensorFlow can differentiate."""

        def forward(*prompt: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            def run(gradients: bool) -> list[tf.Tensor]:
                # The outputs are the predictions [B], and then any gradients by the three inputs.
                like = [prompt[1][:, 0]]
                if gradients:
                    like.extend(prompt)
                return call_python(lambda *arrays: self._run(arrays, gradients), prompt, like)

            prediction, *early_gradients = run(self.always_differentiated)

            def backward(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
                if self.always_differentiated:
                    by_x, by_y, by_query = early_gradients
                else:
                    _, by_x, by_y, by_query = run(gradients=True)
                # Prompts do not mix, so the gradient of their sum holds that of each.
                column = upstream[:, None]
                return by_x * column[:, None], by_y * column, by_query * column

            return prediction, backward

        return tf.custom_gradient(forward)(*(tf.cast(part, tf.float32) for part in (x, y, query)))

    def _run(self, prompt: tuple[Array, ...], gradients: bool) -> list[Array]:
        """Run the PyTorch module in eval mode on NumPy prompts, a chunk at a time on a CPU.

        Args:
            prompt: The arrays x [B, n, d], y [B, n] and query [B, d].
            gradients: Whether to differentiate the predictions with respect to those arrays.

        Returns:
            The predictions [B], followed by the three gradients if they were asked for.
        """
        count, rows = prompt[1].shape
        size = (
            max(_CPU_ROWS_PER_PASS // rows, 1)
            if self.reference_tensor().device.type == "cpu"
            else count
        )
        with self.evaluating(), torch.inference_mode(False), torch.set_grad_enabled(gradients):
            passes = [
                self._one_pass([part[start : start + size] for part in prompt], gradients)
                for start in range(0, count, size)
            ]
        return [np.concatenate(parts) for parts in zip(*passes, strict=True)]

    def _one_pass(self, prompt: list[Array], gradients: bool) -> list[Array]:
        """Call the PyTorch module once; return its predictions and, if asked, input gradients.

        Raises:
            InputError: If the module raises, or does not give one prediction for each prompt.
        """
        inputs = [self.from_numpy(part).requires_grad_(gradients) for part in prompt]
        count = len(prompt[0])
        with model_errors_as_input_errors(self.name):
            # The inputs are copied, since a model may scale them in place.
            output = self.module(*(part.clone() for part in inputs))
            if not isinstance(output, torch.Tensor) or output.shape not in ((count,), (count, 1)):
                given = getattr(output, "shape", type(output).__name__)
                raise InputError(
                    f"The model {self.name} must give one prediction for each prompt, but gave "
                    f"{given} for {count} prompts."
                )
            if not gradients:
                input_gradients = []
            elif output.requires_grad:
                input_gradients = torch.autograd.grad(output.sum(), inputs, materialize_grads=True)
            else:
                input_gradients = [torch.zeros_like(part) for part in inputs]
        return [to_numpy(output).reshape(count), *map(to_numpy, input_gradients)]
