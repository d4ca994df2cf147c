"""One version of a SavedModel, loaded in a TensorFlow Session as TF Serving loads it."""

import itertools
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from iclaudit_serving import loading, rewriting, tensors
from iclaudit_serving.calls import Call
from iclaudit_serving.errors import Code, ServingError, invalid_argument
from iclaudit_serving.interruptible import InterruptibleSession, delay_function_calls
from iclaudit_serving.tensors import Array
from iclaudit_serving.work import ModelSize

DEFAULT_SIGNATURE = "serving_default"
WARMUP_FILE = Path("assets.extra", "tf_serving_warmup_requests")
_MAX_WARMUP_RECORDS = 1000
_NEVER_STOPPED = Call()
_STATUS_CODES_BY_NUMBER = {code.value[0]: code for code in Code}
# A model file is data. These ops would let it run Python or write files when it is loaded or run.
_REFUSED_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc", "WriteFile"})


def _clean_message(error: tf.errors.OpError) -> str:
    """Return a TensorFlow error's message on one line, without the graph's internal names.

    A failed assertion gives only its own text. Any other error keeps the failed op's name.
    """
    text = re.sub(r"\{\{function_node \S+\}\} ?", "", " ".join(str(error.message).split()))
    if assertion := re.search(r"assertion failed: \[([^\]]+)\] \[\[\{\{node ", text):
        return assertion[1]
    # The node that failed is followed by the nodes that called it, each in double brackets.
    return re.sub(r"\[\[\{\{node (?:\S*/)?(\S+?)\}\}\]\](?: \[\[\S+\]\])*", r"(in \1)", text)


class Servable:
    """One version of a SavedModel, loaded in a Session, which several threads may run at once.

    Args:
        path: The version's folder.
        allow_xla: Whether to run a model that requires XLA. Otherwise its requests are refused.
        runs: How many requests may run at once. Further ones wait.
        threads: The size of the thread pool that runs share for large ops, with 0 for every core.
            The first Session of a process decides it for all.
        is_trial: Whether the model will run only a few times, so that optional XLA compilation
            would not pay off.

    Attributes:
        ops: The types of all ops in the model's graph.
        needs_xla: Whether the model was exported with XLA, and cannot run without it.
        size: What estimates a request's work and memory, or None if iclaudit did not export the
            model.
        signatures: The model's `SignatureDef`s by name.

    Raises:
        ServingError: If the model is unreadable, or has an op that runs Python or writes files.
    """

    def __init__(
        self,
        path: Path,
        *,
        allow_xla: bool = False,
        runs: int = 1,
        threads: int = 0,
        is_trial: bool = False,
    ) -> None:
        self.path = path
        graph = loading.read_serving_graph(path)
        self.ops = {node.op for node in rewriting.nodes(graph)}
        if refused := self.ops & _REFUSED_OPS:
            raise invalid_argument(
                f"The model uses {', '.join(sorted(refused))}, and the server refuses ops that run "
                "Python or write files. Export the model without them."
            )
        # With -1 inter-op threads, each run stays on its caller's thread. In a shared pool, a few
        # long loops would hold every thread.
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True,
            inter_op_parallelism_threads=-1,
            intra_op_parallelism_threads=threads,
        )
        self.needs_xla = rewriting.needs_xla(graph)
        is_compiled = rewriting.has_marked_functions(graph) and not is_trial
        self.size = ModelSize.read(path, is_compiled=is_compiled)
        if is_compiled:
            rewriting.compile_marked_functions(graph)
        if self.size and not tf.config.list_physical_devices("GPU"):
            rewriting.keep_functions_whole(graph, config)
            delay_function_calls(graph)
        session = loading.start_session(graph, path, config)
        # The signatures are copied, since a view into the graph would keep all of it in memory.
        self.signatures: dict[str, SignatureDef] = {
            name: SignatureDef.FromString(signature.SerializeToString())
            for name, signature in graph.signature_def.items()
        }
        self._allow_xla = allow_xla
        self._outputs = {
            name: [info.name for info in signature.outputs.values()]
            for name, signature in self.signatures.items()
            # Signatures that set the model up, or have outputs that are not dense, cannot be run.
            if not name.startswith("__saved_model")
            and all(info.name for info in signature.outputs.values())
        }
        self._session = InterruptibleSession(session, self._outputs, runs)

    def signature(self, name: str) -> SignatureDef:
        """Return the model's signature called `name`, or raise a `ServingError` if it has none."""
        if name not in self.signatures:
            raise ServingError(
                Code.FAILED_PRECONDITION, f'Serving signature key "{name}" not found.'
            )
        return self.signatures[name]

    def decode(self, request: PredictRequest, max_bytes: int = 2**31) -> dict[str, Array]:
        """Return the inputs of a Predict request as arrays, with defaults for those left out.

        Args:
            request: The request. Its tensors must have the signature's dtypes, and are never cast.
            max_bytes: The limit on the decoded size of its tensors.

        Raises:
            ServingError: If an input is unknown, missing, malformed, too large or of a wrong dtype.
        """
        signature = self.signature(request.model_spec.signature_name or DEFAULT_SIGNATURE)
        given = {**signature.defaults, **request.inputs}
        check_input_names(signature, given)
        for name, proto in given.items():
            if proto.dtype != signature.inputs[name].dtype:
                expected = tf.as_dtype(signature.inputs[name].dtype).name
                raise invalid_argument(
                    f"Input {name} must have the dtype {expected}; it is never cast."
                )
        tensors.check_size(request.inputs, max_bytes)
        return tensors.decode(given)

    def output_names(self, signature_name: str, output_filter: Sequence[str]) -> list[str]:
        """Return the names in `output_filter`, or if it is empty all outputs of `signature_name`.

        Raises:
            ServingError: If the signature cannot be run, or a name is unknown or repeated.
        """
        signature = self.signature(signature_name)
        if signature_name not in self._outputs:
            raise invalid_argument(
                f"The signature {signature_name} has an output that is not a tensor."
            )
        for position, name in enumerate(output_filter):
            if name not in signature.outputs:
                raise invalid_argument(f"Output tensor alias not found in signature: {name}")
            if name in output_filter[:position]:
                raise invalid_argument(f"Duplicate output tensor alias: {name}")
        return list(output_filter or signature.outputs)

    def run(
        self,
        signature_name: str,
        inputs: Mapping[str, Array],
        output_filter: Sequence[str] = (),
        call: Call = _NEVER_STOPPED,
    ) -> dict[str, Array]:
        """Run one signature of the model, and return its outputs by name.

        Args:
            signature_name: The signature to run.
            inputs: All of its inputs by name, in the signature's dtypes.
            output_filter: The outputs to compute. If it is empty, all are computed.
            call: The request's deadline and cancellation state. By default there is no deadline.

        Raises:
            ServingError: If the model refuses the inputs or fails, or the request is stopped.
        """
        names = self.output_names(signature_name, output_filter)
        if self.needs_xla and not self._allow_xla:
            raise ServingError(
                Code.INTERNAL, "XLA compilation is disabled. Pass --xla_cpu_compilation_enabled."
            )
        signature = self.signatures[signature_name]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        fetches = [signature.outputs[name].name for name in names]
        try:
            values = self._session.run(call, signature_name, feeds, fetches)
        except tf.errors.OpError as error:
            raise ServingError(
                _STATUS_CODES_BY_NUMBER[error.error_code], _clean_message(error)
            ) from None
        return dict(zip(names, values, strict=True))

    def warm_up(self, threads: int = 1) -> None:
        """Replay the Predict requests that are stored with the model, if it has any.

        Args:
            threads: How many requests run at once. XLA compiles each function on one core.

        Raises:
            ServingError: If a request fails, or there are more than 1,000 records.
        """
        path = self.path / WARMUP_FILE
        if not path.exists():
            return
        records = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
        logs = list(
            map(PredictionLog.FromString, itertools.islice(records, _MAX_WARMUP_RECORDS + 1))
        )
        if len(logs) > _MAX_WARMUP_RECORDS:
            raise invalid_argument(f"There are more than {_MAX_WARMUP_RECORDS} warm-up records.")

        def replay(request: PredictRequest) -> None:
            name = request.model_spec.signature_name or DEFAULT_SIGNATURE
            self.run(name, self.decode(request), list(request.output_filter))

        requests = [log.predict_log.request for log in logs if log.HasField("predict_log")]
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(replay, requests))


def check_input_names(signature: SignatureDef, given: Mapping[str, Any]) -> None:
    """Raise a `ServingError` unless the keys of `given` are exactly the inputs of `signature`."""
    if extra := sorted(set(given) - set(signature.inputs)):
        raise invalid_argument(
            f"Unknown input {', '.join(extra)}. Inputs: {', '.join(sorted(signature.inputs))}."
        )
    if missing := sorted(set(signature.inputs) - set(given)):
        raise invalid_argument(f"Missing input {', '.join(missing)}.")
