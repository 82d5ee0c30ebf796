"""Helpers for the daemon lifecycle and survival tests."""

import asyncio
import os
import re
import socket
import sys
from pathlib import Path

import pytest
from aiohttp import web

from tests.support.messages import make_assistant_message, make_user_message

SMALL_WATERLINE = '[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 9000\ntrim_target_tokens = 6000\n'

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="measures or limits another process")


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class PausedStream:
    """A streaming call whose provider sends the first two events, and the rest only after `finish` is called."""

    def __init__(self, agent):
        self._agent, self._release_event = agent, asyncio.Event()

    async def __aenter__(self):
        self._agent.provider.override = self._handle_request
        self._response = await self._agent.post([make_user_message("Write at length.")], stream=True)
        self._first_chunk = await self._response.content.readany()
        return self

    async def __aexit__(self, *_):
        self._release_event.set()
        self._response.close()

    async def finish(self):
        """Resume the stream, and return whether its last event arrived."""
        self._release_event.set()
        return (self._first_chunk + await self._response.content.read()).endswith(self._last_event)

    async def _handle_request(self, request):
        provider = self._agent.provider
        provider.override = None
        *events, self._last_event = self._agent.api.build_events(make_assistant_message("A long reply."), provider.last)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"".join(events[:2]))
        await self._release_event.wait()
        await response.write(b"".join([*events[2:], self._last_event]))
        return response


def scale_count(quick_count, full_count):
    """Return `full_count` times SURVIVAL_SHARE, which `make survive` sets, but at least `quick_count`."""
    return max(quick_count, round(full_count * float(os.environ.get("SURVIVAL_SHARE", "0"))))


def find_dangling_stubs(daemon, received):
    """Return the stub ids in the `received` requests that match no stored message."""
    stub_ids = {
        stub_id
        for upstream_request in received
        for stub_id in re.findall(r"acsd recall ([0-9a-f]{6,})", upstream_request.raw.decode())
    }
    stored_ids = [row["id"] for row in daemon.query_rows("SELECT lower(hex(id)) AS id FROM messages")]
    return stub_ids - {stored_id[:length] for length in set(map(len, stub_ids)) for stored_id in stored_ids}


def get_memory_megabytes(daemon, field="VmRSS"):
    status = Path(f"/proc/{daemon.state_directory.read_address().pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) // 1024


def count_open_files(daemon):
    return len(list(Path(f"/proc/{daemon.state_directory.read_address().pid}/fd").iterdir()))
