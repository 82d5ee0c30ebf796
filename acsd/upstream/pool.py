"""A connection pool that does not send a request on a connection which the server is about to close.

Some servers close a connection shortly after a reply without announcing it. A request that is lost in that race looks
the same as one that was read and billed, so it cannot be resent. The pool avoids the race instead.
"""

import asyncio
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.client_reqrep import ConnectionKey
from aiohttp.connector import Connection

PROBE_SECONDS = 1.0

# Whether the current task's last connection had already carried a request.
is_connection_reused: ContextVar[bool] = ContextVar("is_connection_reused", default=False)


class ProbingConnector(aiohttp.TCPConnector):
    """Reuses connections to an origin only after one of them has stayed open for PROBE_SECONDS after a reply."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._persistent_origins: set[ConnectionKey] = set()
        self._probed_origins: set[ConnectionKey] = set()
        self._used_protocols: WeakSet[ResponseHandler] = WeakSet()

    async def connect(self, *arguments: Any, **options: Any) -> Connection:
        is_connection_reused.set(False)
        connection = await super().connect(*arguments, **options)
        is_connection_reused.set(connection.protocol in self._used_protocols)
        return connection

    def reset_probes(self) -> None:
        """Probe every origin again, because a pooled connection has failed."""
        self._persistent_origins.clear()

    def _release(self, key: ConnectionKey, protocol: ResponseHandler, *, should_close: bool = False) -> None:
        self._used_protocols.add(protocol)
        if should_close or protocol.should_close or key in self._persistent_origins:
            super()._release(key, protocol, should_close=should_close)
        elif key in self._probed_origins:
            super()._release(key, protocol, should_close=True)
        else:
            self._probed_origins.add(key)
            asyncio.get_running_loop().call_later(PROBE_SECONDS, self._finish_probe, key, protocol)

    def _finish_probe(self, key: ConnectionKey, protocol: ResponseHandler) -> None:
        self._probed_origins.discard(key)
        if protocol.is_connected():
            self._persistent_origins.add(key)
        super()._release(key, protocol)
