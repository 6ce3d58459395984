"""The gRPC stream between a worker and the router, which carries msgspec, not protobuf.

A worker sends its `Hello`, then lists of `Report`s. The router sends lists of commands, and its
first list, which may be empty, says that the worker was accepted.
"""

from msgspec import Struct

SERVICE = "kvrelay.internal.Link"
METHOD = "Attach"
SECRET_KEY = "kvrelay-secret"

# A peer is authenticated before any of its messages is read, and a snapshot of a large cache
# is over gRPC's default of 4 MiB. No proxy may sit on a link, whatever the environment says.
OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


class LinkAddress(Struct, frozen=True):
    target: str
    secret: str
