"""A model behind TF Serving's gRPC API, named as grpc://HOST:PORT/NAME."""

from typing import Any

import numpy as np

from iclaudit.audit.core.model import Model, RefitError
from iclaudit.audit.core.traits import Traits
from iclaudit.audit.families.estimators.function import BatchFunctionModel
from iclaudit.audit.settings import AuditSettings
from iclaudit.support import quiet
from iclaudit.support.errors import InputError
from iclaudit.support.plugins import ADDRESS


class ServedModel(BatchFunctionModel):
    traits = Traits(takes_rounding=True)

    def call(self, x: Any, y: Any, queries: Any) -> Any:
        from iclaudit_serving import ServingError

        try:
            return self._function(np.asarray(x)[None], np.asarray(y)[None], queries)
        except ServingError as error:
            # A refused context costs one edit. A server that has gone ends the audit.
            failure = RefitError if "INVALID_ARGUMENT" in str(error.code) else InputError
            raise failure(f"The model {self.name} raised ServingError: {error}") from error


def adapt(model: Any, name: str, settings: AuditSettings) -> Model | None:
    if not (isinstance(model, str) and (address := ADDRESS.fullmatch(model))):
        return None
    quiet.import_tensorflow()
    from iclaudit_serving import Client

    return ServedModel(name, Client(address["server"], address["name"]).predict, settings.rounding)
