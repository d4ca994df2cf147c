"""The audit of a model behind TensorFlow Serving's gRPC API, named as grpc://HOST:PORT/NAME."""

from typing import Any

import numpy as np
from typing_extensions import override

from iclaudit.audit.core.model import Model, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.estimators.function import BatchFunctionModel
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import quiet
from iclaudit.support.errors import InputError, require_tensorflow
from iclaudit.support.plugins import ADDRESS


class ServedModel(BatchFunctionModel):
    """An audited model that sends the context, once, and the queries to a gRPC model server."""

    traits = Traits(takes_rounding=True)

    @override
    def call(self, x: Any, y: Any, queries: Any) -> Any:
        import grpc

        from iclaudit_serving import ServingError

        try:
            return self._function(np.asarray(x)[None], np.asarray(y)[None], queries)
        except ServingError as error:
            message = f"The model {self.name} raised ServingError: {error}"
            # A context that the server refuses fails only this edit. Any other error, such as a
            # server that has gone, ends the audit.
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise RefitError(message) from error
            raise InputError(message) from error


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    """Return the `Model` for a grpc:// address, or None for any other kind of model.

    Args:
        model: What the user gave as the model.
        name: What the audit's output calls the model.
        settings: The audit's settings.
    """
    address = ADDRESS.fullmatch(model) if isinstance(model, str) else None
    if address is None:
        return None
    require_tensorflow(f"The served model {name}")
    quiet.import_tensorflow()
    from iclaudit_serving import Client

    return ServedModel(name, Client(address["server"], address["name"]).predict, settings.rounding)
