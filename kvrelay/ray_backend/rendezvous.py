"""Lets the ranks of one worker find each other, through Ray's head."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import msgpack

from kvrelay.ray_backend import store
from kvrelay.ray_backend.processes import own_address

_POLL_SECONDS = 0.05


class StoreRendezvous:
    """A `Rendezvous`. The controller ends the worker if one of its ranks never comes."""

    def __init__(self, incarnation: str) -> None:
        self.host, self._incarnation = own_address(), incarnation

    @contextmanager
    def announcing(self, name: str, port: int) -> Iterator[None]:
        store.write(self._key(name), msgpack.encode((self.host, port)))
        try:
            yield
        finally:
            store.delete(self._key(name))

    def find(self, name: str) -> tuple[str, int]:
        while (address := store.read(self._key(name))) is None:
            time.sleep(_POLL_SECONDS)
        return msgpack.decode(address, type=tuple[str, int])

    def _key(self, name: str) -> str:
        return f"ranks/{self._incarnation}/{name}/"
