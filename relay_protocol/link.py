"""The gRPC stream between a worker and the router, which carries msgspec, not protobuf.

A worker sends its `Hello`, then lists of `Report`s and perhaps `Leaving`. An empty list is a
heartbeat. The router sends lists of commands.
"""

from msgspec import Struct

SERVICE = "kvrelay.internal.Link"
METHOD = "Attach"
SECRET_KEY = "kvrelay-secret"
BEAT_SECONDS = 0.25

# A peer is authenticated before any of its messages is read, and a snapshot of a large cache
# is over gRPC's default of 4 MiB. No proxy may sit on a link, whatever the environment says.
OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


class LinkAddress(Struct, frozen=True):
    target: str
    secret: str


class Pulse(Struct, frozen=True):
    """What the router tells the supervisor of its links, several times a second."""

    attached: dict[str, bool]  # for the latest incarnation of each worker to have joined
    draining: bool  # the whole cluster is
    drained: bool
