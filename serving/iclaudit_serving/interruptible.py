"""A TensorFlow Session whose runs can be cancelled one by one, from another thread.

A Session can cancel all of its runs, by closing, but not a single one. It does end a run as soon as
any op of that run fails. So each run also dequeues one boolean from a queue of its own, and asserts
that it is true. The run itself enqueues True once its outputs are ready. To cancel the run, another
thread enqueues False first, which fails the assertion.
"""

import queue
import threading
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from iclaudit_serving.calls import Call, CancellationWatcher
from iclaudit_serving.tensors import Array

_DELAY_OPS = 8  # This exceeds the number of ops between a run's start and its dequeue.


def delay_function_calls(graph: MetaGraphDef) -> None:
    """Change `graph` in place, so that a run listens for cancellation before it calls a function.

    A run's ops take turns on one thread, breadth first, and a function that is not inlined holds
    that thread until it ends. So the dequeue that listens for cancellation must begin first. An op
    cannot depend on another op having begun, so a chain of no-ops puts the calls further from the
    start of the run than the dequeue is.
    """
    calls = [node for node in graph.graph_def.node if node.op.endswith("PartitionedCall")]
    previous: list[str] = []
    for index in range(_DELAY_OPS):
        link = graph.graph_def.node.add(name=f"head_start/{index}", op="NoOp", input=previous)
        previous = [f"^{link.name}"]
    for call in calls:
        call.input.extend(previous)


class InterruptibleSession:
    """A wrapper of a TensorFlow Session that stops a run when its request is cancelled or late.

    Args:
        session: A Session that holds a loaded model. Ops are added to its graph.
        outputs: For each signature, the names of the tensors that a run may fetch.
        capacity: How many runs may be in progress at once. Further ones wait.
    """

    def __init__(
        self, session: tf.compat.v1.Session, outputs: Mapping[str, Sequence[str]], capacity: int
    ) -> None:
        self._session = session
        self._outputs = outputs
        with session.graph.as_default(), tf.device("CPU:0"), tf.name_scope("interruption"):
            self._slot = tf.compat.v1.placeholder(tf.int32, [])  # Which queue is this run's.
            queues = [tf.queue.FIFOQueue(2, tf.bool, [[]]) for _ in range(capacity)]
            own_queue = tf.queue.QueueBase.from_list(self._slot, queues)
            self._listen = tf.raw_ops.Assert(condition=own_queue.dequeue(), data=["interrupted"])
            self._ready_markers = {
                name: self._ready_marker(name) for names in outputs.values() for name in names
            }
            self._report_done = {}
            for signature, names in outputs.items():
                with tf.control_dependencies([self._ready_markers[name] for name in names]):
                    self._report_done[signature] = own_queue.enqueue(True)
            # With `_stops` at 1 this op enqueues False, and at 0 it empties the queue. One op does
            # both, since a Session is slow to prepare each new target.
            self._stops = tf.compat.v1.placeholder(tf.int32, [])
            self._stop_or_empty = tf.group(
                own_queue.enqueue_many(tf.fill([self._stops], False)),
                own_queue.dequeue_many(own_queue.size() * (1 - self._stops)),
            )
        # This prepares the op, and hands the new ops to the C++ Session, which `_run` does not do.
        session.run(self._stop_or_empty, {self._slot: 0, self._stops: 0})
        self._watcher = CancellationWatcher()
        self._free_slots: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(capacity):
            self._free_slots.put(slot)

    def _tensor(self, name: str) -> tf.Tensor:
        """Return the graph's tensor `name`. As in C++, an op's bare name means its first output."""
        return self._session.graph.get_tensor_by_name(name if ":" in name else f"{name}:0")

    def _ready_marker(self, name: str) -> tf.Tensor:
        """Return a scalar tensor that is computed only after the tensor `name` has been."""
        with tf.control_dependencies([tf.identity(self._tensor(name))]):
            return tf.identity(self._slot)

    def _run(
        self, feeds: Mapping[str, Array], fetches: Sequence[str], ops: Sequence[tf.Operation]
    ) -> list[Array]:
        """Run `ops` and return the tensors named in `fetches`, with no check of feeds' shapes."""
        # This private method is the C++ call that TF Serving makes, and no public one will do.
        # `Session.run` refuses a feed whose shape differs from the declared one, which TF Serving
        # accepts, and it adds the graph's Python source locations to errors that go to clients.
        # `Session.make_callable` calls `Session.run` whenever there are feeds.
        values: list[Array] = self._session._call_tf_sessionrun(
            None,
            {self._tensor(name)._as_tf_output(): value for name, value in feeds.items()},
            [self._tensor(name)._as_tf_output() for name in fetches],
            [op._c_op for op in ops],
            None,
        )
        return values

    def run(
        self, call: Call, signature: str, feeds: Mapping[str, Array], fetches: Sequence[str]
    ) -> list[Array]:
        """Run the model's graph, and stop early if the request times out or is cancelled.

        Args:
            call: The request's deadline and cancellation state.
            signature: The name of the signature that the fetches belong to.
            feeds: The input values, by tensor name.
            fetches: The names of the tensors to compute.

        Returns:
            The values of `fetches`, in their order.

        Raises:
            ServingError: If the request times out or is cancelled.
            tf.errors.OpError: If an op of the model fails.
        """
        call.check()
        slot = np.array(self._free_slots.get(), np.int32)
        stopped = threading.Event()

        def stop_or_empty(stops: int) -> None:
            given = {self._slot.name: slot, self._stops.name: np.array(stops, np.int32)}
            self._run(given, [], [self._stop_or_empty])

        def stop() -> None:
            stopped.set()
            stop_or_empty(stops=1)

        # `_report_done` waits for the markers of all outputs. Feeding the marker of an output that
        # is not fetched cuts that dependency, so the output is not computed.
        unwanted = set(self._outputs[signature]) - set(fetches)
        markers = [self._slot, *(self._ready_markers[name] for name in unwanted)]
        feeds = {**feeds, **{marker.name: slot for marker in markers}}
        failed = True
        try:
            with self._watcher.watching(call, stop):
                values = self._run(feeds, fetches, [self._listen, self._report_done[signature]])
            failed = False
            return values
        except tf.errors.OpError as error:
            call.check()
            if isinstance(error, tf.errors.CancelledError):
                # A function that fails cancels the dequeue, whose error then hides the function's
                # own. A run without the dequeue fails at the same place, and names the cause.
                return self._run(feeds, fetches, [])
            raise
        finally:
            if failed or stopped.is_set():
                stop_or_empty(stops=0)  # A boolean that is left over would reach the next run.
            self._free_slots.put(int(slot))
