"""Conversion between NumPy arrays and the JSON of TF Serving's REST predict API.

A body has one of two formats: `instances` lists the batch entry by entry (the row format), and
`inputs` gives each input tensor whole (the columnar format).
"""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from iclaudit_serving.errors import invalid_argument
from iclaudit_serving.servable import check_input_names
from iclaudit_serving.tensors import Array


def _is_named(value: Any) -> bool:
    """Return whether a JSON `value` maps input names to values, unlike a {"b64": ...} string."""
    return isinstance(value, dict) and set(value) != {"b64"}


def _decode_string(value: Any) -> bytes:
    """Return the bytes of a JSON string, or of a base64 string given as {"b64": ...}."""
    if isinstance(value, str):
        return value.encode()
    return base64.b64decode(value["b64"], validate=True)


def _json_types(dtype: tf.DType) -> set[type]:
    """Return the Python types of the JSON values that a tensor of `dtype` may be made from."""
    if dtype == tf.string:
        return {str, dict}
    if dtype.is_bool:
        return {bool}
    if dtype.is_integer:
        return {int}
    return {int, float}


def _to_array(name: str, value: Any, dtype: tf.DType) -> Array:
    """Convert the nested JSON lists of the input `name` to an array, refusing wrong types."""
    allowed = _json_types(dtype)
    try:
        leaves = np.array(value, object)
        if wrong := set(map(type, leaves.ravel())) - allowed:
            cause = "it is ragged" if list in wrong else f"it holds a {wrong.pop().__name__}"
            raise ValueError(cause)
        if dtype == tf.string:
            return np.array([_decode_string(leaf) for leaf in leaves.ravel()], object).reshape(
                leaves.shape
            )
        with np.errstate(over="ignore"):
            return leaves.astype(dtype.as_numpy_dtype)
    except (ValueError, TypeError, KeyError, OverflowError) as error:
        raise invalid_argument(f"Input {name} is not a tensor of {dtype.name}: {error}") from None


def read_inputs(body: Mapping[str, Any], signature: SignatureDef) -> dict[str, Array]:
    """Return the input arrays of `signature`, by name, from the parsed JSON `body` of a request.

    As in TF Serving, an unknown name is ignored in `inputs`, and refused in `instances`.

    Raises:
        ServingError: If the body is malformed, or an input is missing or has the wrong type.
    """
    if not signature.inputs:
        raise invalid_argument("This signature has no inputs, so REST cannot call it.")
    if ("instances" in body) == ("inputs" in body):
        raise invalid_argument("The body needs exactly one of `instances` and `inputs`.")
    values = body.get("inputs", body.get("instances"))
    if "instances" in body:
        if not isinstance(values, list) or not values:
            raise invalid_argument("`instances` must be a list that is not empty.")
        if _is_named(values[0]):
            for instance in values:
                check_input_names(signature, instance if isinstance(instance, dict) else {})
            values = {name: [instance[name] for instance in values] for name in signature.inputs}
    if not _is_named(values):
        if len(signature.inputs) != 1:
            raise invalid_argument(
                "The signature has several inputs, so give each under its name: "
                f"{', '.join(sorted(signature.inputs))}."
            )
        values = dict.fromkeys(signature.inputs, values)
    values = {name: value for name, value in values.items() if name in signature.inputs}
    check_input_names(signature, values)
    return {
        name: _to_array(name, value, tf.as_dtype(signature.inputs[name].dtype))
        for name, value in values.items()
    }


def _to_json_value(name: str, value: Array) -> Any:
    """Convert an output to nested lists, with strings in base64 if `name` ends in "_bytes"."""
    array = np.asarray(value)
    if array.dtype != object:
        return array.tolist()

    def text(item: bytes) -> Any:
        if name.endswith("_bytes"):
            return {"b64": base64.b64encode(item).decode()}
        return item.decode(errors="replace")

    return np.array([text(item) for item in array.ravel()], object).reshape(array.shape).tolist()


def write_outputs(outputs: Mapping[str, Array], as_rows: bool) -> dict[str, Any]:
    """Return the JSON body of the response to a REST predict request.

    Args:
        outputs: The model's outputs by name.
        as_rows: Whether to list `predictions` entry by entry, as a request with `instances`
            expects. Otherwise each tensor is given whole under `outputs`.

    Raises:
        ServingError: If `as_rows` is set and the outputs do not share a batch dimension.
    """
    plain = {name: _to_json_value(name, value) for name, value in outputs.items()}
    # A single output is returned bare, without its name.
    sole = next(iter(plain.values())) if len(plain) == 1 else None
    if not as_rows:
        return {"outputs": plain if sole is None else sole}
    sizes = {np.shape(value)[:1] for value in outputs.values()}
    if len(sizes) != 1 or () in sizes:
        raise invalid_argument("The outputs do not share a batch dimension. Send `inputs` instead.")
    rows = [dict(zip(plain, row, strict=True)) for row in zip(*plain.values(), strict=True)]
    return {"predictions": rows if sole is None else sole}
