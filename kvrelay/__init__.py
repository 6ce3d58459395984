"""Serve language models on Ray, with prefill and decode disaggregated."""

from kvrelay.cluster import Cluster
from relay_protocol.client import AsyncClient, Client
from relay_protocol.errors import (
    InvalidRequestError,
    KvRelayError,
    NotFoundError,
    OverloadedError,
    SettingsError,
    UnavailableError,
)
from relay_protocol.options import Chat
from relay_protocol.outputs import Output
from relay_protocol.requests import FinishReason, Receipt
from relay_protocol.views import ClusterView, Route

__all__ = [
    "AsyncClient",
    "Chat",
    "Client",
    "Cluster",
    "ClusterView",
    "FinishReason",
    "InvalidRequestError",
    "KvRelayError",
    "NotFoundError",
    "Output",
    "OverloadedError",
    "Receipt",
    "Route",
    "SettingsError",
    "UnavailableError",
]
