"""The two JSON formats of a REST prediction: `instances` (rows) and `inputs` (columns)."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from iclaudit_serving.errors import invalid
from iclaudit_serving.servable import check_input_names
from iclaudit_serving.tensors import Array


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and set(value) != {"b64"}


def _bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode()
    return base64.b64decode(value["b64"], validate=True)


def _tensor(name: str, value: Any, dtype: tf.DType) -> Array:
    allowed: set[type] = {bool} if dtype.is_bool else {int} if dtype.is_integer else {int, float}
    if dtype == tf.string:
        allowed = {str, dict}
    try:
        leaves = np.array(value, object)
        if wrong := set(map(type, leaves.ravel())) - allowed:
            cause = "it is ragged" if list in wrong else f"it holds a {wrong.pop().__name__}"
            raise ValueError(cause)
        if dtype == tf.string:
            return np.array([_bytes(leaf) for leaf in leaves.ravel()], object).reshape(leaves.shape)
        with np.errstate(over="ignore"):
            return leaves.astype(dtype.as_numpy_dtype)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise invalid(f"Input {name} is not a tensor of {dtype.name}: {error}") from None


def read_inputs(body: Mapping[str, Any], signature: SignatureDef) -> dict[str, Array]:
    """As on the stock server, an extra name is ignored in `inputs` and refused in an instance."""
    if not signature.inputs:
        raise invalid("This signature has no inputs, so REST cannot call it.")
    if ("instances" in body) == ("inputs" in body):
        raise invalid("The body needs exactly one of `instances` and `inputs`.")
    values = body.get("inputs", body.get("instances"))
    if "instances" in body:
        if not isinstance(values, list) or not values:
            raise invalid("`instances` must be a list that is not empty.")
        if _is_named(values[0]):
            for instance in values:
                check_input_names(signature, instance if isinstance(instance, dict) else {})
            values = {name: [instance[name] for instance in values] for name in signature.inputs}
    if not _is_named(values):
        if len(signature.inputs) != 1:
            raise invalid(f"Name each input: {', '.join(sorted(signature.inputs))}.")
        values = dict.fromkeys(signature.inputs, values)
    values = {name: value for name, value in values.items() if name in signature.inputs}
    check_input_names(signature, values)
    return {
        name: _tensor(name, value, tf.as_dtype(signature.inputs[name].dtype))
        for name, value in values.items()
    }


def _plain(name: str, value: Array) -> Any:
    array = np.asarray(value)
    if array.dtype != object:
        return array.tolist()

    def text(item: bytes) -> Any:
        if name.endswith("_bytes"):
            return {"b64": base64.b64encode(item).decode()}
        return item.decode(errors="replace")

    return np.array([text(item) for item in array.ravel()], object).reshape(array.shape).tolist()


def write_outputs(outputs: Mapping[str, Array], as_rows: bool) -> dict[str, Any]:
    plain = {name: _plain(name, value) for name, value in outputs.items()}
    sole = next(iter(plain.values())) if len(plain) == 1 else None
    if not as_rows:
        return {"outputs": plain if sole is None else sole}
    sizes = {np.shape(value)[:1] for value in outputs.values()}
    if len(sizes) != 1 or () in sizes:
        raise invalid("The outputs do not share a batch dimension. Send `inputs` instead.")
    rows = [dict(zip(plain, row, strict=True)) for row in zip(*plain.values(), strict=True)]
    return {"predictions": rows if sole is None else sole}
