"""The exception that the client and the server raise for a refused or failed request."""

import grpc

Code = grpc.StatusCode
_MAX_MESSAGE_BYTES = 1024


class ServingError(Exception):
    """A request that was refused or that failed.

    Args:
        code: The gRPC status code, which is kept in the attribute `code`.
        message: The cause. It is truncated to 1,024 bytes.
    """

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        # A message may quote JSON input, which can hold a lone surrogate that UTF-8 cannot encode.
        encoded = message.encode(errors="backslashreplace")
        super().__init__(encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore"))
        self.code = code


def invalid_argument(message: str) -> ServingError:
    """Return an error with `message` and the gRPC status INVALID_ARGUMENT, for malformed input."""
    return ServingError(Code.INVALID_ARGUMENT, message)


def resource_exhausted(message: str) -> ServingError:
    """Return an error with `message` and the gRPC status RESOURCE_EXHAUSTED, for an overload."""
    return ServingError(Code.RESOURCE_EXHAUSTED, message)
