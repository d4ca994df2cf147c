"""TensorProto to NumPy and back."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.core.framework.tensor_pb2 import TensorProto

from iclaudit_serving.errors import invalid, too_much

Array = NDArray[Any]

_VALUES_A_PIECE = 2**16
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


def check_size(protos: Mapping[str, TensorProto], max_bytes: int) -> None:
    """One value may stand for a whole tensor, so a small message can ask for a vast one."""
    total = 0
    for name, proto in protos.items():
        count = math.prod(max(dim.size, 0) for dim in proto.tensor_shape.dim)
        total += count * tf.as_dtype(proto.dtype).size
        if len(proto.string_val) < count and proto.string_val:
            total += count * max(map(len, proto.string_val))
        if total > max_bytes:
            raise too_much(f"With {name}, the inputs are over the limit of {max_bytes} bytes.")


def decode(protos: Mapping[str, TensorProto]) -> dict[str, Array]:
    arrays = {}
    for name, proto in protos.items():
        try:
            if any(dim.size < 0 for dim in proto.tensor_shape.dim):
                raise ValueError("its shape has a negative size")
            arrays[name] = tf.make_ndarray(proto)
        except (ValueError, TypeError) as error:
            raise invalid(f"Tensor parsing error: {name}: {error}") from None
    return arrays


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
    # In pieces: a list of floats takes eight times their size, and other threads wait for it.
    for start in range(0, len(flat), _VALUES_A_PIECE):
        getattr(proto, field).extend(flat[start : start + _VALUES_A_PIECE].tolist())
