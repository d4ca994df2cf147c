"""A client for TF Serving's API, and an embedded server that answers as the stock one does."""

from iclaudit_serving.client import Client
from iclaudit_serving.errors import ServingError

__all__ = ["Client", "ServingError"]
