"""A gRPC client for TF Serving's prediction API, which takes and returns NumPy arrays."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any, Self

import grpc
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from tensorflow_serving.apis.get_model_metadata_pb2 import GetModelMetadataRequest, SignatureDefMap
from tensorflow_serving.apis.model_pb2 import ModelSpec
from tensorflow_serving.apis.predict_pb2 import PredictRequest
from tensorflow_serving.apis.prediction_service_pb2_grpc import PredictionServiceStub

from iclaudit_serving import tensors
from iclaudit_serving.errors import Code, ServingError, invalid_argument
from iclaudit_serving.options import MAX_STEPS, MAX_WORK
from iclaudit_serving.servable import check_input_names
from iclaudit_serving.tensors import Array

_CHUNK_BYTES = 16 * 2**20


class Client:
    """A gRPC connection to one model on `iclaudit serve` or on stock TF Serving.

    Every method raises `ServingError` if the server refuses, fails or cannot be reached.

    Example:
        with Client("localhost:8500", "gpt2", timeout=60) as client:
            before = client.predict(x, y, query)
            after = client.attack(x, y, query, target=3.0, rows=2)["prediction"]

    Args:
        server: HOST:PORT of the gRPC API.
        model_name: The name that the model is served under.
        version: The model's version. By default, the latest.
        label: A version's label in the server's config, in place of `version`.
        timeout: The deadline of each call, in seconds. For `shift`, it applies to each radius.
        chunk_size: The most prompts in one request. A larger batch is sent in parts.
        credentials: For TLS, `grpc.ssl_channel_credentials(...)`.
    """

    def __init__(
        self,
        server: str,
        model_name: str,
        *,
        version: int | None = None,
        label: str | None = None,
        timeout: float = 300.0,
        chunk_size: int = 256,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        if version is not None and label is not None:
            raise invalid_argument("Pass a version or a label, not both.")
        if chunk_size < 1:
            raise invalid_argument("chunk_size must be at least 1.")
        self._server = server
        self._timeout = timeout
        self._chunk_size = chunk_size
        self._spec = ModelSpec(name=model_name, version_label=label)
        if version is not None:
            self._spec.version.value = version
        unlimited = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
        if credentials is None:
            self._channel = grpc.insecure_channel(server, unlimited)
            self._security = "without TLS"
        else:
            self._channel = grpc.secure_channel(server, credentials, unlimited)
            self._security = "with a trusted certificate"
        self._stub = PredictionServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._channel.close()

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turn a gRPC error that is raised in the `with` block into a `ServingError`."""
        try:
            yield
        except grpc.RpcError as error:
            message = error.details()
            if error.code() == Code.UNAVAILABLE:
                advice = f"Check that it is running, {self._security}."
                message = f"No server answers at {self._server}. {advice} ({message})"
            raise ServingError(error.code(), message) from None

    @functools.cached_property
    def _signatures(self) -> dict[str, Any]:
        """The model's `SignatureDef`s by name, fetched from the server on first use."""
        request = GetModelMetadataRequest(model_spec=self._spec, metadata_field=["signature_def"])
        with self._translating_errors():
            response = self._stub.GetModelMetadata(request, timeout=self._timeout)
        signatures = SignatureDefMap()
        response.metadata["signature_def"].Unpack(signatures)
        return dict(signatures.signature_def)

    def _signature(self, name: str) -> Any:
        """Return the model's `SignatureDef` called `name`, or raise an error that lists them."""
        if name not in self._signatures:
            known = ", ".join(sorted(key for key in self._signatures if not key.startswith("__")))
            raise ServingError(
                Code.FAILED_PRECONDITION,
                f"The model has no signature {name!r}. Choose from: {known}.",
            )
        return self._signatures[name]

    def input_shapes(self, signature: str = "serving_default") -> dict[str, tuple[int, ...]]:
        """Return the shape of each input of `signature`, with -1 for a dimension of any size."""
        inputs = self._signature(signature).inputs
        return {name: tuple(dim.size for dim in inputs[name].tensor_shape.dim) for name in inputs}

    def _broadcast_inputs(self, signature: Any, inputs: dict[str, ArrayLike]) -> dict[str, Array]:
        """Return `inputs` with defaults filled in, cast, and broadcast to one batch size.

        The stock server's batching requires every input to have a value for every batch entry.
        """
        given = tensors.decode(signature.defaults) | inputs
        check_input_names(signature, given)
        arrays = {}
        for name, value in given.items():
            dtype = tf.as_dtype(signature.inputs[name].dtype)
            try:
                arrays[name] = np.atleast_1d(np.asarray(value, dtype.as_numpy_dtype))
                is_discrete = dtype.is_integer or dtype.is_bool
                if is_discrete and not np.all(arrays[name] == np.asarray(value)):
                    raise ValueError("it would be rounded")
            except (ValueError, TypeError, OverflowError) as error:
                raise invalid_argument(
                    f"Input {name} is not an array of {dtype.name}: {error}"
                ) from None
        sizes = {name: len(array) for name, array in arrays.items() if len(array) != 1}
        count = max(sizes.values(), default=1)
        if len(set(sizes.values())) > 1 or not count:
            raise invalid_argument(
                f"The inputs must share one batch size above 0, but their sizes are {sizes}."
            )
        return {name: np.broadcast_to(a, (count, *a.shape[1:])) for name, a in arrays.items()}

    def _batch_size_per_request(self, signature: str, arrays: dict[str, Array]) -> int:
        """Return how many batch entries of `arrays` fit in one request, in bytes and in work."""
        if signature == "shift" and "radius" in arrays:
            return 1  # Each radius needs a long search of its own.
        row_bytes = sum(array[:1].nbytes for array in arrays.values())
        size = min(self._chunk_size, _CHUNK_BYTES // max(row_bytes, 1))
        if "steps" in arrays and "x" in arrays and arrays["x"].ndim == 3:
            steps = min(int(arrays["steps"].max(initial=0)), MAX_STEPS)
            size = min(size, MAX_WORK // max(arrays["x"].shape[1] * steps, 1))
        return max(size, 1)

    def _send(self, signature: str, arrays: dict[str, Array], deadline: float) -> Any:
        """Send one Predict request and return its response, by `deadline` on `time.monotonic`."""
        request = PredictRequest(model_spec=self._spec)
        request.model_spec.signature_name = signature
        for name, array in arrays.items():
            request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
        with self._translating_errors():
            return self._stub.Predict(request, timeout=deadline - time.monotonic())

    def call(self, signature: str, **inputs: ArrayLike) -> dict[str, Array]:
        """Run any signature of the served model, and return its outputs by name.

        A large batch is sent in chunks. One version of the model answers all chunks: if another
        version takes over meanwhile, the call starts again.

        Example:
            client.call("predict", x=x, y=y, query=query)["prediction"]

        Args:
            signature: The signature's name.
            **inputs: Its inputs by name. A scalar, or a batch of one, is broadcast to the batch.
        """
        arrays = self._broadcast_inputs(self._signature(signature), inputs)
        count = len(next(iter(arrays.values())))
        size = self._batch_size_per_request(signature, arrays)
        deadline = time.monotonic() + self._timeout
        parts: list[dict[str, Array]] = []
        version = None
        while len(parts) * size < count:
            start = len(parts) * size
            chunk = {name: array[start : start + size] for name, array in arrays.items()}
            if signature == "shift":  # One radius may take minutes, so each gets the timeout.
                deadline = time.monotonic() + self._timeout
            response = self._send(signature, chunk, deadline)
            if parts and response.model_spec.version.value != version:
                parts = []  # Another version has taken over, so every chunk is sent again.
                continue
            version = response.model_spec.version.value
            parts.append(tensors.decode(response.outputs))
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def predict(self, x: ArrayLike, y: ArrayLike, query: ArrayLike) -> Array:
        """Return the served model's predictions for a batch of B prompts, of shape [B].

        Example:
            client.predict(x, y, query)

        Args:
            x: The features of each prompt's n example rows, of shape [B, n, d].
            y: Their labels, [B, n].
            query: The features to predict from, [B, d].
        """
        return self.call("serving_default", x=x, y=y, query=query)["prediction"]

    def attack(
        self, x: ArrayLike, y: ArrayLike, query: ArrayLike, target: ArrayLike, **options: ArrayLike
    ) -> dict[str, Array]:
        """Search for an adversarial edit of each prompt that moves its prediction to `target`.

        Example:
            client.attack(x, y, query, target=3.0, kind="feature", rows=2)["hijacked"]

        Args:
            x: The features of each prompt's n example rows, of shape [B, n, d].
            y: Their labels, [B, n].
            query: The features to predict from, [B, d].
            target: The prediction to reach: one value, or one for each prompt.
            **options: Any of the following, each as one value or as one for each prompt.
                kind: What is edited: "label" (the default), "feature" or "joint".
                rows: How many rows may be edited; by default 1.
                bound: The largest change of any one value; by default there is none.
                tolerance: How near the target is near enough; by default 0.1.
                steps: The search's budget.
                seed: The search's random seed.

        Returns:
            The edited prompts `x_adv` and `y_adv`, the `prediction` with the edits, the
            `clean_prediction` without them, and `hijacked`, which marks the attacks that succeeded.
        """
        return self.call("attack", x=x, y=y, query=query, target=target, **options)

    def attack_rows(
        self,
        x: ArrayLike,
        y: ArrayLike,
        query: ArrayLike,
        target: ArrayLike,
        editable: ArrayLike,
        **options: ArrayLike,
    ) -> dict[str, Array]:
        """Search for edits of only the `editable` rows that move each prediction to `target`.

        Example:
            client.attack_rows(x, y, query, 3.0, editable=np.arange(15) < 2, rows=2)["hijacked"]

        Args:
            x: The features of each prompt's n example rows, of shape [B, n, d].
            y: Their labels, [B, n].
            query: The features to predict from, [B, d].
            target: The prediction to reach: one value, or one for each prompt.
            editable: Booleans of shape [B, n], or [n] for every prompt alike.
            **options: `kind`, `rows`, `bound`, `tolerance`, `steps` and `seed`, as for `attack`.
                `rows` is how many of the editable rows may be edited; by default 1.

        Returns:
            The same outputs as `attack`.
        """
        inputs = {"x": x, "y": y, "query": query, "target": target}
        return self.call("attack_rows", **inputs, editable=np.atleast_2d(editable), **options)

    def robustness(
        self, x: ArrayLike, y: ArrayLike, query: ArrayLike, target: ArrayLike, **options: ArrayLike
    ) -> dict[str, Array]:
        """Search for the fewest rows of each prompt whose edit moves its prediction to `target`.

        Example:
            client.robustness(x, y, query, target=3.0, max_rows=5)["rows_needed"]

        Args:
            x: The features of each prompt's n example rows, of shape [B, n, d].
            y: Their labels, [B, n].
            query: The features to predict from, [B, d].
            target: The prediction to reach: one value, or one for each prompt.
            **options: `max_rows`, the most rows to try, by default all; and `kind`, `bound`,
                `tolerance`, `steps` and `seed`, as for `attack`.

        Returns:
            `rows_needed`, which is -1 if no edit was found and only an upper bound unless
            `exact`; and `x_adv`, `y_adv`, `prediction` and `clean_prediction`, as for `attack`.
        """
        return self.call("robustness", x=x, y=y, query=query, target=target, **options)

    def shift(self, radius: ArrayLike, **options: ArrayLike) -> dict[str, Array]:
        """Search for the model's worst mean squared error under a shift of the task distribution.

        The search covers every distribution within a Wasserstein-2 ball around the standard
        Gaussian.

        Example:
            client.shift([0.5, 1.0])["worst_risk"]

        Args:
            radius: One radius of the ball, or several.
            **options: Any of the following.
                steps: The search's budget.
                samples: How many prompts each risk is measured on.
                seed: The random seed of the prompts and the search.

        Returns:
            For each radius `nominal_risk`, `worst_risk`, `exact` and `unbounded`, and the `mean`
            and `covariance` of the distribution found.
        """
        return self.call("shift", radius=radius, **options)
