"""Usage: iclaudit serve [FLAGS]

Serves SavedModels as TF Serving does, until Ctrl-C or SIGTERM.
"""

import logging
import os
import signal
import threading
import time
from concurrent.futures import Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from iclaudit.cli.zoo_exports import ZooExports
from iclaudit.support import quiet
from iclaudit.support.errors import InputError
from iclaudit.support.hashing import file_hash
from iclaudit_serving import memory
from iclaudit_serving.options import ServerOptions

if TYPE_CHECKING:
    from iclaudit_serving.server import EmbeddedServer

SETTINGS = (ServerOptions,)
# Requests in flight get this share of the grace period. Ending the process takes the rest.
_DRAIN_SHARE = 0.7
_log = logging.getLogger(__name__)


def _serve(
    options: ServerOptions,
    exports: ZooExports,
    started: "Future[EmbeddedServer]",
    failed: "Future[None]",
) -> None:
    """Start the model server and run it until it is drained, as the body of a background thread.

    Args:
        options: The server's options.
        exports: What exports the models that are named as `zoo:NAME`.
        started: Receives the server once it accepts requests.
        failed: Receives any exception that ends the server.
    """
    try:
        memory.limit_malloc_arenas()
        # An export runs in another process, so it can start before TensorFlow is imported here.
        exports.start(options.model_base_path)
        quiet.import_tensorflow_without_keras()
        from iclaudit.study.common.graphs import keeping_compilations
        from iclaudit_serving import ServingError
        from iclaudit_serving.server import EmbeddedServer

        quiet.freeze_imported_objects()  # A long garbage collection would pause every request.

        def with_xla_cache(version: Path) -> AbstractContextManager[None]:
            return keeping_compilations(file_hash(version / "saved_model.pb"))

        try:
            server = EmbeddedServer(options, exports.locate, exports.wait, with_xla_cache)
        except ServingError as error:
            raise InputError(str(error)) from None
        rest = f" and REST on {server.rest_address}" if server.rest_address else ""

        def announce() -> None:
            started.set_result(server)
            print(f"Serving gRPC on {server.address}{rest}", flush=True)

        server.serve(on_ready=announce)
    except BaseException as error:
        failed.set_exception(error)


def main(values: flags.FlagValues) -> int:
    """Run `iclaudit serve` with the parsed flags `values`, until a signal ends the process."""
    options = ServerOptions(**values.flag_values_dict())
    if options.enable_batching:
        _log.warning("This server runs each request on its own, without batching.")
    signals: list[int] = []
    exports = ZooExports()

    def on_signal(number: int, _: object) -> None:
        if signals:  # A second Ctrl-C does not wait.
            exports.close()
            os._exit(0)
        signals.append(number)

    # Python runs signal handlers only in the main thread, and never during a native call. Loading a
    # model makes native calls of many seconds, so all other work happens in another thread.
    previous = {
        number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    started: Future[EmbeddedServer] = Future()
    failed: Future[None] = Future()
    threading.Thread(target=_serve, args=(options, exports, started, failed), daemon=True).start()
    try:
        while not signals and not failed.done():
            time.sleep(0.05)
        if started.done():
            started.result().drain(_DRAIN_SHARE * options.shutdown_grace_seconds)
        exports.close()
        if signals:
            os._exit(0)  # An ordinary exit would wait for a load or a request that is still going.
        failed.result()
        return 0
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
