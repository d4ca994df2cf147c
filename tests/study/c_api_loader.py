"""Runs a SavedModel's signatures on TensorFlow's C++ loader with XLA off, as TF Serving does.

Usage: c_api_loader.py MODEL REQUESTS.npz ANSWERS.npz, with arrays named CALL.SIGNATURE.TENSOR.
"""

import ctypes
import sys
from collections import defaultdict
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

library = ctypes.CDLL(str(Path(tf.__file__).with_name("libtensorflow_cc.so.2")))


class Output(ctypes.Structure):
    _fields_ = [("operation", c_void_p), ("index", c_int)]


def call(name, *arguments, returns=c_void_p):
    function = getattr(library, name)
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


def check(status):
    if call("TF_GetCode", status, returns=c_int):
        sys.exit(call("TF_Message", status, returns=c_char_p).decode())


def to_tensor(array):
    is_text = array.dtype.kind == "U"
    content = array.tobytes()
    if is_text:  # A short tstring is 24 bytes: its length shifted by two, then its characters.
        content = b"".join(
            (bytes([len(text) << 2]) + text.encode()).ljust(24, b"\0") for text in array
        )
    dtype = (tf.string if is_text else tf.as_dtype(array.dtype)).as_datatype_enum
    tensor = call(
        "TF_AllocateTensor",
        dtype,
        (c_int64 * array.ndim)(*array.shape),
        array.ndim,
        c_size_t(len(content)),
    )
    ctypes.memmove(call("TF_TensorData", tensor), content, len(content))
    return tensor


def to_array(tensor):
    shape = [
        call("TF_Dim", tensor, axis, returns=c_int64)
        for axis in range(call("TF_NumDims", tensor, returns=c_int))
    ]
    content = ctypes.string_at(
        call("TF_TensorData", tensor), call("TF_TensorByteSize", tensor, returns=c_size_t)
    )
    return np.frombuffer(
        content, tf.as_dtype(call("TF_TensorType", tensor, returns=c_int)).as_numpy_dtype
    ).reshape(shape)


def main(model, requests_file, answers_file):
    call("_ZN10tensorflow21DisableXlaCompilationEv")
    signatures = (
        SavedModel.FromString(Path(model, "saved_model.pb").read_bytes())
        .meta_graphs[0]
        .signature_def
    )
    graph, status = call("TF_NewGraph"), call("TF_NewStatus")
    options, tags = call("TF_NewSessionOptions"), byref(c_char_p(b"serve"))
    session = call(
        "TF_LoadSessionFromSavedModel", options, None, model.encode(), tags, 1, graph, None, status
    )
    check(status)

    def ends(infos):
        places = (info.name.split(":") for info in infos)
        return (Output * len(infos))(
            *(
                Output(call("TF_GraphOperationByName", graph, op.encode()), int(i))
                for op, i in places
            )
        )

    requests, answers = defaultdict(dict), {}
    for key, array in np.load(requests_file).items():
        request, tensor = key.rsplit(".", 1)
        requests[request][tensor] = array
    for request, inputs in requests.items():
        signature = signatures[request.split(".")[1]]
        feeds, fetches = (
            ends([signature.inputs[name] for name in inputs]),
            ends(list(signature.outputs.values())),
        )
        values, results = (
            (c_void_p * len(inputs))(*map(to_tensor, inputs.values())),
            (c_void_p * len(fetches))(),
        )
        call(
            "TF_SessionRun",
            session,
            None,
            feeds,
            values,
            len(feeds),
            fetches,
            results,
            len(fetches),
            None,
            0,
            None,
            status,
        )
        try:
            check(status)
        except SystemExit as refusal:
            answers[f"{request}.error"] = str(refusal)
            continue
        answers |= {
            f"{request}.{name}": to_array(c_void_p(r))
            for name, r in zip(signature.outputs, results, strict=True)
        }
    np.savez(answers_file, **answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
