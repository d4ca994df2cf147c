"""Estimates of the computation and memory that a request to an exported model will take.

They come from the request's shapes and from the model card that iclaudit stores with each export,
so there is no estimate for any other SavedModel. The constants in the memory formulas are
empirical: `benchmarks/serving/server_memory.py` checks each estimate against the allocator's peak.
"""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from iclaudit_serving.errors import invalid_argument
from iclaudit_serving.options import (
    MAX_RADII,
    MAX_ROWS,
    MAX_SAMPLES,
    MAX_STEPS,
    MAX_WORK,
    SHIFT_CHUNK,
)
from iclaudit_serving.tensors import Array

CARD_FILE = Path("assets.extra", "card.json")
FOOTPRINT_FILE = Path("assets.extra", "footprint.json")
_TOKENS_PER_ROW = {"gpt2": 2, "rows": 1}
_KINDS_WITH_AN_EXACT_SHIFT = ("ols", "ridge", "gradient_step")
_FOOTPRINT_MARGIN = 1.55  # A Session may run the ops in another order than the traced one.
_SHIFT_BLOCK = 256  # The search for the worst shift scores this many prompts at a time.


class RequestCost(NamedTuple):
    """The estimated computation and memory of one request.

    Attributes:
        items: The number of prompts, or of radii for a shift. Each can be answered separately.
        work: The computation, as prompts × rows × search steps.
        bytes_each: The memory that each item takes, estimated on the high side.
        most_at_once: The most items that the model's graph accepts in one run.
        bytes_once: The further memory that a run takes, however many items it has.
    """

    items: int
    work: int
    bytes_each: int
    most_at_once: int
    bytes_once: int = 0


def is_search(inputs: Mapping[str, Any]) -> bool:
    """Return whether `inputs` are those of an attack, robustness or shift request."""
    return "steps" in inputs


def _option_values(inputs: Mapping[str, Array], name: str, count: int, most: int) -> Array:
    """Return the input `name`, or 1 if it is absent, as `count` integers clipped to [0, `most`]."""
    # A value out of range is only clipped here, since the graph refuses it with a better message.
    return np.broadcast_to(inputs.get(name, 1), count).clip(0, most).astype(np.int64)


def _check_option_shapes(inputs: Mapping[str, Array], count: int) -> None:
    """Raise a `ServingError` unless each input besides the prompts has 1 or `count` entries.

    The graph checks this too, but may start to work on the whole batch before it notices.
    """
    for name, value in inputs.items():
        shape = value.shape[:1] if name == "editable" else value.shape
        if name not in ("x", "y", "query") and shape not in ((1,), (count,)):
            raise invalid_argument(
                f"{name} needs one value, or one for each entry of the batch, but has the shape "
                f"{value.shape}."
            )


@dataclasses.dataclass(frozen=True)
class ModelSize:
    """The dimensions of an exported model, from which the cost of a request is estimated.

    Attributes:
        kind: The learner's kind, such as "gpt2", or `module:factory` for a plug-in.
        features: The number of features in a row.
        length: The number of rows in the prompts that the model was made for.
        max_rows: The most rows in a prompt that the model accepts.
        layers: The number of layers, or 0 if the learner has no such setting.
        width: The hidden width, or 0 likewise.
        heads: The number of attention heads, or 0 likewise.
        footprint: The bytes that one prompt takes, for a "prediction" and for "gradients", as the
            coefficients of a polynomial in its rows. A "workspace" is needed once for a batch. None
            if the export stores no footprint.
        is_compiled: Whether the server compiles the model with XLA. A search on prompts of `length`
            rows, and a shift, then run a few prompts at a time.
    """

    kind: str
    features: int
    length: int
    max_rows: int
    layers: int
    width: int
    heads: int
    footprint: Mapping[str, list[float]] | None = None
    is_compiled: bool = False

    @classmethod
    def from_card(cls, learner: Mapping[str, Any], task: Mapping[str, Any]) -> Self:
        """Return the dimensions given by a model card's `learner` (architecture) and `task`."""
        kind = str(learner["kind"])
        length = int(task["length"])
        max_rows = int(learner["max_rows"] or length) if kind in _TOKENS_PER_ROW else MAX_ROWS
        sizes = (learner.get(name) for name in ("layers", "width", "heads"))
        layers, width, heads = (size if isinstance(size, int) else 0 for size in sizes)
        return cls(kind, int(task["dimension"]), length, max_rows, layers, width, heads)

    @classmethod
    def read(cls, version: Path, *, is_compiled: bool) -> Self | None:
        """Read a SavedModel's dimensions, or return None if it has no valid iclaudit model card.

        Args:
            version: The SavedModel's folder.
            is_compiled: Whether the server compiles the model with XLA.
        """
        try:
            card = json.loads((version / CARD_FILE).read_bytes())
            size = cls.from_card(card["architecture"], card["task"])
            if (version / FOOTPRINT_FILE).exists():
                stored = json.loads((version / FOOTPRINT_FILE).read_bytes())
                stored = {"workspace": [0]} | stored
                keys = ("prediction", "gradients", "workspace")
                footprint = {key: list(map(float, stored[key])) for key in keys}
                size = dataclasses.replace(size, footprint=footprint)
            return dataclasses.replace(size, is_compiled=is_compiled)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None

    def _footprint_bytes(self, key: str, rows: int) -> int:
        """Return the stored footprint `key` for `rows` rows, with a margin, or 0 without one."""
        if not self.footprint:
            return 0
        return int(_FOOTPRINT_MARGIN * np.polynomial.polynomial.polyval(rows, self.footprint[key]))

    def _model_floats(self, rows: int, gradients: bool) -> int:
        """Estimate the floats of activations for one prompt of `rows` rows, at the model's peak."""
        columns = self.features + 1
        if self.footprint:
            return self._footprint_bytes("gradients" if gradients else "prediction", rows) // 4
        if self.kind == "solver":
            # Each head solves a linear system. Gradients keep most of every layer's activations.
            systems = columns**2 * self.heads * (2 * columns if gradients else 8)
            layer = systems + rows * (4 * columns**2 + self.heads * (4 * self.width + 16))
            return layer * self.layers * 9 // 10 if gradients else layer
        if self.layers:
            # This is a transformer, or a plug-in with layers, which is taken for one. Each token
            # has activations that grow with the width, and attention weights for every token.
            tokens = _TOKENS_PER_ROW.get(self.kind, 2) * rows + 1
            per_token = (18 if self.kind == "rows" else 36) * self.width
            layer = tokens * (per_token + 3 * max(self.heads, 1) * tokens)
            return layer * self.layers if gradients else layer * 2 // 3
        # The rest are exports of earlier releases, which have no footprint. A kind with a colon
        # is a plug-in, `module:factory`.
        if self.kind in ("trimmed", "logistic") or ":" in self.kind:
            return 4 * rows * rows + 1024 * (rows + columns**2)
        return 4 * rows * self.heads + 16 * self.width * (rows + columns)

    def _prompt_floats(self, rows: int, *, in_a_search: bool) -> int:
        """Estimate the floats in all live copies of one prompt's data and of its Gram matrix."""
        cells = (rows + 1) * (self.features + 1)
        gram = (self.features + 1) ** 2
        if in_a_search:
            return 40 * cells + 12 * gram
        if self.footprint or self.layers:
            return 3 * cells
        return 16 * cells + 8 * gram

    def prompt_bytes(self, rows: int, *, gradients: bool) -> int:
        """Estimate the peak bytes for one prompt of `rows` rows, with or without `gradients`."""
        return 4 * (
            self._prompt_floats(rows, in_a_search=gradients) + self._model_floats(rows, gradients)
        )

    def cost(self, inputs: Mapping[str, Array]) -> RequestCost | None:
        """Estimate the computation and memory of a request with these `inputs`.

        Returns:
            The estimate, or None if the shapes are so wrong that the graph will refuse the request
            before it does any work.

        Raises:
            ServingError: If an option has neither one value nor one for each entry of the batch.
        """
        if "radius" in inputs:
            return self._shift_cost(inputs)
        x, y, query = (np.shape(inputs.get(name, 0)) for name in ("x", "y", "query"))
        if len(x) != 3 or (x[2], y, query) != (self.features, x[:2], (x[0], self.features)):
            return None
        count, rows = x[:2]
        if not (count and 1 <= rows <= self.max_rows):
            return None
        _check_option_shapes(inputs, count)
        work = rows * _option_values(inputs, "steps", count, MAX_STEPS)
        bytes_each = self.prompt_bytes(rows, gradients=is_search(inputs))
        bytes_once = self._footprint_bytes("workspace", rows)
        if is_search(inputs) and self.is_compiled and rows == self.length:
            # A compiled search takes gradients of one prompt at a time, so their memory is needed
            # once, and not for each prompt.
            bytes_once += bytes_each
            floats = max(
                self._prompt_floats(rows, in_a_search=True), self._model_floats(rows, False)
            )
            bytes_each = 4 * floats
        most_at_once = MAX_WORK // max(int(work.max()), 1)
        return RequestCost(count, int(work.sum()), bytes_each, most_at_once, bytes_once)

    def _shift_cost(self, inputs: Mapping[str, Array]) -> RequestCost | None:
        """Estimate the cost of a search for the worst distribution shift, or None for bad radii."""
        count = inputs["radius"].size
        if inputs["radius"].ndim != 1 or not 1 <= count <= MAX_RADII:
            return None
        _check_option_shapes(inputs, count)
        steps = _option_values(inputs, "steps", count, MAX_STEPS)
        samples = _option_values(inputs, "samples", count, MAX_SAMPLES)
        ascent_batch = 64 if self.features <= 8 else 256  # Prompts in a step of gradient ascent.

        # The model is given this many prompts at once, with gradients and without them.
        if self.is_compiled:
            with_gradients = without_gradients = SHIFT_CHUNK
        else:
            with_gradients, without_gradients = ascent_batch, _SHIFT_BLOCK
        if self.kind in _KINDS_WITH_AN_EXACT_SHIFT:
            with_gradients = 0
        floats = max(
            with_gradients * self._model_floats(self.length, gradients=True),
            without_gradients * self._model_floats(self.length, gradients=False),
        )
        if self.kind == "solver" and self.is_compiled:
            # The compiled solver holds a matrix for each head and row.
            floats += with_gradients * self.heads * self.length * (self.features + 1) ** 2 * 3 // 2
        floats += _SHIFT_BLOCK * self._prompt_floats(self.length, in_a_search=False)
        peak_bytes = 4 * floats + self._footprint_bytes("workspace", self.length)
        if not (self.layers or ":" in self.kind):
            # The exact method keeps float64 matrices for each block of prompts.
            peak_bytes += 24 * (int(samples.max()) // _SHIFT_BLOCK) * self.features**2

        # The search makes two ascents, of which the second is half as long. It measures the risk
        # four times on all samples, and scores 28 candidate distributions on fewer samples.
        prompts = 3 * ascent_batch * steps // 2 + 4 * samples + 28 * np.maximum(samples // 16, 512)
        return RequestCost(count, self.length * int(prompts.sum()), peak_bytes, 1)
