"""Scheduling of predict requests, so that none delays the cheap ones or takes too much memory.

A search is a long request: an attack, a robustness query, or a search for the worst distribution
shift.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from iclaudit_serving import memory, work
from iclaudit_serving.admission import FifoSemaphore, QueueLimit
from iclaudit_serving.calls import Call
from iclaudit_serving.errors import invalid_argument, resource_exhausted
from iclaudit_serving.metrics import Metrics
from iclaudit_serving.options import MAX_BATCH, ServerOptions
from iclaudit_serving.servable import Servable
from iclaudit_serving.tensors import Array

# A large batch runs in parts of about this much memory. The sizes are fixed, so that the rounding
# in an answer does not depend on the server's flags.
_SEARCH_PART_BYTES = 192 * 2**20
_PREDICTION_PART_BYTES = 48 * 2**20
_RUNNING_PREDICTIONS_BYTES = 128 * 2**20
_MAY_BE_INFINITE = ("nominal_risk", "worst_risk")  # The risk of least squares can be infinite.


def _check_finite(outputs: Mapping[str, Array]) -> None:
    """Raise a `ServingError` if an output is NaN, or is infinite and not a risk.

    Models that iclaudit's first release exported lack this check in their graph.
    """
    for name, value in outputs.items():
        wrong = np.isnan(value) if name in _MAY_BE_INFINITE else ~np.isfinite(value)
        if wrong.any():
            raise invalid_argument(f"The inputs are too large for the model: {name} is not finite.")


class Admission(NamedTuple):
    """A request that has been admitted to the server's queue.

    Attributes:
        model_name: The model that the request is for.
        call: The request's deadline and cancellation state.
        place: What holds the request's place in a queue. Closing it frees the place.
    """

    model_name: str
    call: Call
    place: contextlib.ExitStack


class Runner:
    """A scheduler that queues requests, enforces the server's limits, and runs the model.

    Searches (attack, robustness and shift requests) have their own queue and their own limit on
    concurrency, so a prediction never waits for one.

    Args:
        options: The server's options, which give the limits.
        metrics: Where the duration of each run is recorded.
    """

    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self._options = options
        self._metrics = metrics
        self._request_queue = QueueLimit(options.max_queue_length, "requests")
        self._search_queue = QueueLimit(
            options.max_queue_length, "searches", options.max_message_bytes
        )
        self._running_predictions = FifoSemaphore(
            options.max_queue_length, _RUNNING_PREDICTIONS_BYTES
        )
        self._running_searches = FifoSemaphore(options.running_searches, options.max_search_bytes)

    @contextlib.contextmanager
    def admitted(self, model_name: str, call: Call) -> Iterator[Admission]:
        """Hold a place in the queue for a request to `model_name` with the deadline of `call`.

        Yields:
            The admission to pass to `run`, which lasts until the `with` block ends.

        Raises:
            ServingError: RESOURCE_EXHAUSTED, if the queue is full.
        """
        with contextlib.ExitStack() as place:
            place.enter_context(self._request_queue.reserve())
            yield Admission(model_name, call, place)

    def _check_limits(self, inputs: Mapping[str, Array], cost: work.RequestCost | None) -> None:
        """Raise a `ServingError` if a request exceeds the limit on batch size, work or memory."""
        options = self._options
        for name, value in inputs.items():
            if np.ndim(value) and len(value) > options.max_batch_size:
                raise resource_exhausted(
                    f"Input {name} has a batch of {len(value)}, and the limit is "
                    f"{options.max_batch_size}. Send it in parts."
                )
        if cost is None:
            return
        if cost.work > options.max_work:
            raise resource_exhausted(
                f"The request's work (prompts x rows x steps) is {cost.work:,}, and the limit is "
                f"{options.max_work:,}. Send it in parts, or ask for fewer steps."
            )
        least = cost.bytes_once + cost.bytes_each
        if least > options.max_search_bytes:
            raise resource_exhausted(
                f"One prompt or radius of this request may take {least:,} bytes on this "
                f"model, and the server's --max_search_bytes is {options.max_search_bytes:,}. "
                "Raise that limit, or send shorter prompts."
            )

    def run(
        self,
        admission: Admission,
        servable: Servable,
        signature: str,
        inputs: Mapping[str, Array],
        output_filter: Sequence[str] = (),
    ) -> dict[str, Array]:
        """Run an admitted request when its turn comes, and return its outputs by name.

        If the request's memory can be estimated, a large batch runs in parts.

        Args:
            admission: The result of `admitted`.
            servable: The model version to run.
            signature: The name of the signature to run.
            inputs: All of its inputs by name.
            output_filter: The outputs to return. If it is empty, all are returned.

        Raises:
            ServingError: If the request is over a limit, is invalid, times out or is cancelled.
        """
        model_name, call, place = admission
        names = servable.output_names(signature, output_filter)
        cost = servable.size.cost(inputs) if servable.size else None
        self._check_limits(inputs, cost)
        if cost is None:
            # The model is not an iclaudit export, or its graph will refuse these inputs at once.
            fetched = () if servable.size else names
            with self._metrics.runtime(model_name):
                return servable.run(signature, inputs, fetched, call)

        semaphore = self._running_predictions
        part_bytes = _PREDICTION_PART_BYTES
        if work.is_search(inputs):
            semaphore = self._running_searches
            part_bytes = _SEARCH_PART_BYTES
            # The request moves to the queue of searches, which frees its place for a prediction.
            place.close()
            input_bytes = sum(value.nbytes for value in inputs.values())
            place.enter_context(self._search_queue.reserve(input_bytes))
        part_size = max(1, min(part_bytes // cost.bytes_each, cost.most_at_once, MAX_BATCH))
        answers = []
        try:
            for start in range(0, cost.items, part_size):
                rows = slice(start, start + part_size)
                part = {name: v[rows] if len(v) == cost.items else v for name, v in inputs.items()}
                part_memory = cost.bytes_once + min(part_size, cost.items - start) * cost.bytes_each
                with semaphore.acquire(call, part_memory), self._metrics.runtime(model_name):
                    # All outputs are computed, since a Session prepares and keeps a new plan for
                    # each set of outputs that it is asked for.
                    answers.append(servable.run(signature, part, (), call))
                _check_finite(answers[-1])
        finally:
            if min(part_size, cost.items) * cost.bytes_each > memory.TRIM_THRESHOLD_BYTES:
                memory.return_to_system()
        return {name: np.concatenate([answer[name] for answer in answers]) for name in names}
