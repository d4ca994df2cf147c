"""One version of a model, loaded in a Session as the stock server loads it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef, SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from iclaudit_serving import tensors
from iclaudit_serving.errors import Code, ServingError, invalid
from iclaudit_serving.tensors import Array

DEFAULT_SIGNATURE = "serving_default"
WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_MAX_WARMUP_RECORDS = 1000
_CODES = {code.value[0]: code for code in Code}
# An export is data. These would let one run Python or change files when it is loaded or asked.
_REFUSED_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc", "WriteFile"})


def _nodes(graph: MetaGraphDef) -> Iterator[Any]:
    yield from graph.graph_def.node
    for function in graph.graph_def.library.function:
        yield from function.node_def


def _unshaped_inputs(stored: SavedModel) -> dict[str, tf.Tensor]:
    """Stand-ins for the inputs, whose shapes a Session would check and the stock server not."""
    inputs: dict[str, int] = {}
    for graph in stored.meta_graphs:
        if set(graph.meta_info_def.tags) == {"serve"}:
            placeholders = {f"{n.name}:0" for n in graph.graph_def.node if n.op == "Placeholder"}
            for signature in graph.signature_def.values():
                inputs |= {
                    i.name: i.dtype for i in signature.inputs.values() if i.name in placeholders
                }
    return {
        name: tf.compat.v1.placeholder(dtype, name=f"unshaped/{index}")
        for index, (name, dtype) in enumerate(inputs.items())
    }


def _cause(error: tf.errors.OpError) -> str:
    """TensorFlow's message, without the Python stack of whoever loaded the graph."""
    text = str(error.message).split("Original stack trace")[0].split("\n\n")
    lines = next((part for part in reversed(text) if part.strip()), "")
    return re.sub(r"\{\{function_node \S+\}\} ?", "", " ".join(lines.split()))


class Servable:
    def __init__(self, path: Path, *, allow_xla: bool = False) -> None:
        self.path = path
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
        stored = SavedModel.FromString((path / "saved_model.pb").read_bytes())
        self.ops = {node.op for graph in stored.meta_graphs for node in _nodes(graph)}
        if refused := self.ops & _REFUSED_OPS:
            raise invalid(f"The model uses {', '.join(sorted(refused))}, which is not served.")
        with tf.Graph().as_default():
            self._session = tf.compat.v1.Session(config=config)
            self._unshaped = _unshaped_inputs(stored)
            graph = tf.compat.v1.saved_model.load(
                self._session, ["serve"], str(path), input_map=self._unshaped
            )
        self.signatures: dict[str, SignatureDef] = {
            name: SignatureDef.FromString(signature.SerializeToString())
            for name, signature in graph.signature_def.items()
        }
        self.needs_xla = any(
            "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
            for node in _nodes(graph)
        )
        self._allow_xla = allow_xla

    def _tensor(self, info: TensorInfo) -> Any:
        return self._unshaped.get(info.name, info.name)

    def signature(self, name: str) -> SignatureDef:
        if name not in self.signatures:
            raise ServingError(
                Code.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.'
            )
        return self.signatures[name]

    def decode(self, request: PredictRequest, max_bytes: int = 2**31) -> dict[str, Array]:
        """The request's inputs, with defaults for those left out. Types are never cast."""
        signature = self.signature(request.model_spec.signature_name or DEFAULT_SIGNATURE)
        given = {**signature.defaults, **request.inputs}
        check_input_names(signature, given)
        for name, proto in given.items():
            if proto.dtype != signature.inputs[name].dtype:
                expected = tf.as_dtype(signature.inputs[name].dtype).name
                raise invalid(f"Input {name} must have the dtype {expected}; it is never cast.")
        return {name: tensors.decode(name, proto, max_bytes) for name, proto in given.items()}

    def run(
        self,
        signature_name: str,
        inputs: Mapping[str, Array],
        output_filter: Sequence[str] = (),
        timeout: float | None = None,
    ) -> dict[str, Array]:
        signature = self.signature(signature_name)
        for position, name in enumerate(output_filter):
            if name not in signature.outputs:
                raise invalid(f"Output tensor alias not found in signature: {name}")
            if name in output_filter[:position]:
                raise invalid(f"Duplicate output tensor alias: {name}")
        if self.needs_xla and not self._allow_xla:
            raise ServingError(
                Code.INTERNAL, "XLA compilation is disabled. Pass --xla_cpu_compilation_enabled."
            )
        names = list(output_filter or signature.outputs)
        feeds = {self._tensor(signature.inputs[name]): inputs[name] for name in inputs}
        fetches = [self._tensor(signature.outputs[name]) for name in names]
        options = tf.compat.v1.RunOptions()
        if timeout is not None:
            options.timeout_in_ms = max(1, min(int(timeout * 1000), 2**31))
        try:
            values = self._session.run(fetches, feeds, options)
        except tf.errors.OpError as error:
            raise ServingError(_CODES[error.error_code], _cause(error)) from None
        return dict(zip(names, values, strict=True))

    def warm_up(self) -> None:
        """Replays the version's stored Predict requests. One that fails, fails the load."""
        path = self.path / WARMUP_FILE
        records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator() if path.exists() else ()
        for count, record in enumerate(records, 1):
            if count > _MAX_WARMUP_RECORDS:
                raise invalid(f"There are more than {_MAX_WARMUP_RECORDS} warm-up records.")
            log = PredictionLog.FromString(record)
            if log.HasField("predict_log"):
                request = log.predict_log.request
                name = request.model_spec.signature_name or DEFAULT_SIGNATURE
                self.run(name, self.decode(request), list(request.output_filter))


def check_input_names(signature: SignatureDef, given: Mapping[str, Any]) -> None:
    if extra := sorted(set(given) - set(signature.inputs)):
        raise invalid(
            f"Unknown input {', '.join(extra)}. Inputs: {', '.join(sorted(signature.inputs))}."
        )
    if missing := sorted(set(signature.inputs) - set(given)):
        raise invalid(f"Missing input {', '.join(missing)}.")
