"""The one error of this package."""

import grpc

Code = grpc.StatusCode
_MAX_MESSAGE_BYTES = 1024


class ServingError(Exception):
    """A refused or failed request, with its gRPC status in `code`."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        encoded = message.encode(errors="backslashreplace")  # JSON can spell a lone surrogate.
        super().__init__(encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))
        self.code = code


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


def too_much(message: str) -> ServingError:
    return ServingError(Code.RESOURCE_EXHAUSTED, message)
