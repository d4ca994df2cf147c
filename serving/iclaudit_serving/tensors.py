"""TensorProto to NumPy and back."""

import math
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.tensor_pb2 import TensorProto

from iclaudit_serving.errors import Code, ServingError, invalid

Array = NDArray[Any]

_FIELDS = {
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


def decode(name: str, proto: TensorProto, max_bytes: int = 2**31) -> Array:
    shape = [dim.size for dim in proto.tensor_shape.dim]
    try:
        if min(shape, default=0) < 0:
            raise ValueError("its shape has a negative size")
        # One value may stand for a whole tensor, so a small message can ask for a vast one.
        if math.prod(shape) * tf.as_dtype(proto.dtype).size > max_bytes:
            raise ServingError(
                Code.RESOURCE_EXHAUSTED, f"Input {name} is over the limit of {max_bytes} bytes."
            )
        array: Array = tf.make_ndarray(proto)
    except (ValueError, TypeError) as error:
        raise invalid(f"Tensor parsing error: {name}: {error}") from None
    return array


def encode_into(proto: TensorProto, value: Array, dtype: tf.DType) -> None:
    """Uses the typed fields, as the stock server does, and never `tensor_content`."""
    proto.dtype = dtype.as_datatype_enum
    proto.tensor_shape.SetInParent()
    for size in np.shape(value):
        proto.tensor_shape.dim.add(size=size)
    flat = np.asarray(value, dtype.as_numpy_dtype).ravel()
    field = _FIELDS.get(dtype, "int_val")
    if dtype.is_complex:
        flat = flat.view(dtype.real_dtype.as_numpy_dtype)
    elif field == "half_val":
        flat = flat.view(np.uint16)
    getattr(proto, field).extend(flat.tolist())
