"""An estimate of the memory that a learner needs for each prompt, from its traced graphs.

An export stores the estimate for the server. The built-in transformers are slow to trace, so the
server works out their needs from their model cards instead.
"""

import collections
import math
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.optimize import nnls

from iclaudit.study.learners.base import Learner, WorksInChunks, row_limit
from iclaudit.study.learners.traced import TracedLearner

# The batch size to trace with. It is prime, so a tensor whose size it divides almost surely grows
# with the batch, even if a reshape has merged the batch axis with another.
_TRACED_BATCH = 997
# The result of each of these ops shares the memory of its input.
_ALIASING_OPS = ("Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "EnsureShape")


def _bytes_per_prompt(tensor: tf.Tensor) -> int:
    """Return a traced tensor's bytes divided by the batch size, or 0 if it has no batch axis."""
    if not tensor.shape.rank:
        return 0
    count = math.prod(size or 1 for size in tensor.shape)  # An unknown size counts as 1.
    if count % _TRACED_BATCH:
        return 0
    return int(count // _TRACED_BATCH * tensor.dtype.size)


def _peak_bytes(graph: Any) -> int:
    """Return the peak memory of a traced `graph`, in bytes for each prompt of the batch.

    The ops are taken to run in the order of their creation, and a tensor to be freed after its last
    use. An op that calls other graphs adds their peaks while it runs.
    """
    ops = graph.get_operations()
    last_use = {tensor.name: position for position, op in enumerate(ops) for tensor in op.inputs}
    for op in reversed(ops):  # An alias keeps the memory of its source alive.
        if op.type in _ALIASING_OPS:
            source, result = op.inputs[0].name, op.outputs[0].name
            last_use[source] = max(last_use[source], last_use.get(result, 0))
    freed: collections.Counter[int] = collections.Counter()
    alive = peak = 0
    for position, op in enumerate(ops):
        if op.type not in _ALIASING_OPS:
            for tensor in op.outputs:
                alive += _bytes_per_prompt(tensor)
                freed[last_use.get(tensor.name, position)] += _bytes_per_prompt(tensor)
        peak = max(peak, alive + sum(map(_peak_bytes, _graphs_called_by(op))))
        alive -= freed[position]
    return peak


def _graphs_called_by(op: tf.Operation) -> list[Any]:
    """Return the graphs that `op` calls: the bodies of a loop, a branch or a `tf.function`."""
    attributes = op.node_def.attr.values()
    names = [value.func.name for value in attributes if value.HasField("func")]
    names += [branch.name for value in attributes for branch in value.list.func]
    # TensorFlow has no public way from a function's name to its graph, and its own control flow
    # uses this private method. The public `as_graph_def` gives function bodies only as NodeDefs,
    # whose outputs' dtypes and names can be resolved only through the private registry of ops.
    functions = (op.graph._get_function(name) for name in names)
    return [function.graph for function in functions if function is not None]


def estimate_footprint(learner: Learner, length: int, features: int) -> dict[str, list[float]]:
    """Estimate a learner's peak bytes for one prompt, as a quadratic in the number of rows.

    The learner is traced at up to four lengths, and non-negative coefficients are fitted to the
    peaks. The fit is quadratic because the memory of attention is.

    Args:
        learner: A model made of TensorFlow ops.
        length: The number of rows that the learner was made for.
        features: The number of features.

    Returns:
        The three coefficients, the constant first, for a "prediction" and for its "gradients". A
        learner that works in chunks also has those of its "workspace", which a batch needs once.
    """
    longest = row_limit(learner) or 16 * length
    divisor = 4 if longest > 4 * length else 2
    middle = max(longest // divisor, 1)
    peaks: dict[str, dict[int, int]] = {"prediction": {}, "gradients": {}}
    for rows in {length, middle, longest, 1}:
        shapes = [_TRACED_BATCH, rows, features], [_TRACED_BATCH, rows], [_TRACED_BATCH, features]
        graphs: Any = TracedLearner.of(learner)
        for name, function in zip(peaks, (graphs.predict, graphs.with_gradients), strict=True):
            try:
                peaks[name][rows] = _peak_bytes(
                    function.get_concrete_function(*map(tf.TensorSpec, shapes)).graph
                )
            except (ValueError, TypeError):  # The learner may accept only its own length.
                if rows == length:
                    raise
    if isinstance(learner, WorksInChunks):
        # The size of a chunk is decided as the graph runs, so no traced shape shows it.
        lengths = peaks["prediction"]
        peaks["workspace"] = {rows: learner.workspace_bytes(rows, features) for rows in lengths}

    def fit_quadratic(points: dict[int, int]) -> list[float]:
        # Dividing each equation by its peak makes the least-squares errors relative ones.
        relative = [np.array([1, rows, rows**2]) / max(peak, 1) for rows, peak in points.items()]
        return list(nnls(np.array(relative), np.ones(len(points)))[0].tolist())

    return {name: fit_quadratic(points) for name, points in peaks.items()}
