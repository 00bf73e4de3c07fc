"""A typed client for a dppserve server. It can be installed on its own, and loads neither Numba nor the server."""

from dppserve_client.clients import AsyncClient, Client
from dppserve_client.errors import (
    AccessError,
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    OverloadedError,
    ServiceError,
    TooLargeError,
)

__all__ = [
    "AccessError",
    "AsyncClient",
    "Client",
    "ConflictError",
    "InvalidRequestError",
    "NotFoundError",
    "OverloadedError",
    "ServiceError",
    "TooLargeError",
]
