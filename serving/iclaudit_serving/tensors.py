"""Conversion between `TensorProto` messages and NumPy arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.tensor_pb2 import TensorProto

from iclaudit_serving.errors import invalid_argument, resource_exhausted

Array = NDArray[Any]

_VALUES_PER_CHUNK = 2**16
_TYPED_FIELDS = {
    tf.float32: "float_val",
    tf.float64: "double_val",
    tf.int64: "int64_val",
    tf.uint32: "uint32_val",
    tf.uint64: "uint64_val",
    tf.bool: "bool_val",
    tf.string: "string_val",
    tf.complex64: "scomplex_val",
    tf.complex128: "dcomplex_val",
    tf.float16: "half_val",
    tf.bfloat16: "half_val",
}


def check_size(protos: Mapping[str, TensorProto], max_bytes: int) -> None:
    """Raise a `ServingError` if `protos` would take more than `max_bytes` once decoded.

    A `TensorProto` may give one value to fill a whole shape, so a small message can stand for a
    huge tensor.
    """
    total = 0
    for name, proto in protos.items():
        count = math.prod(max(dim.size, 0) for dim in proto.tensor_shape.dim)
        total += count * tf.as_dtype(proto.dtype).size
        if len(proto.string_val) < count and proto.string_val:
            total += count * max(map(len, proto.string_val))
        if total > max_bytes:
            raise resource_exhausted(
                f"With {name}, the inputs are over the limit of {max_bytes} bytes. Send them in "
                "parts, or raise the server's --max_message_bytes."
            )


def decode(protos: Mapping[str, TensorProto]) -> dict[str, Array]:
    """Return `protos` as NumPy arrays by name, or raise a `ServingError` if one is malformed."""
    arrays = {}
    for name, proto in protos.items():
        try:
            if any(dim.size < 0 for dim in proto.tensor_shape.dim):
                raise ValueError("its shape has a negative size")
            arrays[name] = tf.make_ndarray(proto)
        except (ValueError, TypeError) as error:
            raise invalid_argument(f"Tensor parsing error: {name}: {error}") from None
    return arrays


def encode_into(proto: TensorProto, value: Array, dtype: tf.DType) -> None:
    """Write an array into a `TensorProto`, in typed fields such as `float_val`.

    TF Serving answers in those fields too, and never in `tensor_content`.

    Args:
        proto: The empty message to fill.
        value: The array, of any shape.
        dtype: The type that the message declares.
    """
    proto.dtype = dtype.as_datatype_enum
    proto.tensor_shape.SetInParent()
    for size in np.shape(value):
        proto.tensor_shape.dim.add(size=size)
    flat = np.asarray(value, dtype.as_numpy_dtype).ravel()
    field = _TYPED_FIELDS.get(dtype, "int_val")
    if dtype.is_complex:
        flat = flat.view(dtype.real_dtype.as_numpy_dtype)
    elif field == "half_val":
        flat = flat.view(np.uint16)
    # The values go in chunks, since a Python list of floats takes eight times their size, and other
    # threads wait for the interpreter while it is built.
    for start in range(0, len(flat), _VALUES_PER_CHUNK):
        getattr(proto, field).extend(flat[start : start + _VALUES_PER_CHUNK].tolist())
