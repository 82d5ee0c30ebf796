"""Send one session to the simulated provider twice: directly, and through a daemon in this process."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import aiohttp
from aiohttp import web

from acsd.demo.agent import Agent, ScriptedCall
from acsd.demo.provider import MODEL, RATES, WINDOW_TOKENS, Provider
from acsd.proxy.keep_alive import KeepAlive

CLOCK_STEP_SECONDS = 15
# The session ends with this pause, so that the refreshes after its last call are billed too.
FINAL_PAUSE_SECONDS = 6 * 3600


def render_config(provider_socket: socket.socket) -> str:
    """Return TOML configuration with the simulated provider's URL and prices, a free port, and other defaults."""
    return f"""port = 0
[upstream]
base_url = "{get_socket_url(provider_socket)}/v1"
behaves_like = "anthropic"
[prices.{MODEL}]
input = {RATES.input}
output = {RATES.output}
cache_read = {RATES.cache_read}
cache_write = {RATES.cache_write}
context_window = {WINDOW_TOKENS}
"""


def get_socket_url(listening_socket: socket.socket) -> str:
    return f"http://127.0.0.1:{listening_socket.getsockname()[1]}"


async def play_session(
    calls: list[ScriptedCall],
    provider_socket: socket.socket,
    daemon_url: str,
    keep_alive: KeepAlive,
    on_progress: Callable[[], None],
) -> dict[str, Any]:
    """Send `calls` on each route, and return usage and cost under the keys "direct" and "acsd".

    Serves the simulated provider on `provider_socket`, and calls `on_progress` after each of `calls`.
    """
    provider = Provider()
    routes = {"direct": (Agent(), get_socket_url(provider_socket)), "acsd": (Agent(), daemon_url)}
    runner = web.AppRunner(provider.app, access_log=None)
    await runner.setup()
    try:
        await web.SockSite(runner, provider_socket).start()
        async with aiohttp.ClientSession(raise_for_status=True) as http_client:
            with _rewind_clock(sum(call.pause_seconds for call in calls) + FINAL_PAUSE_SECONDS) as advance_clock:

                async def skip_pause(seconds: float) -> None:
                    for elapsed in range(0, int(seconds), CLOCK_STEP_SECONDS):
                        advance_clock(min(CLOCK_STEP_SECONDS, seconds - elapsed))
                        await keep_alive.send_due_refreshes()

                for call in calls:
                    await skip_pause(call.pause_seconds)
                    provider.reply_blocks = call.reply_blocks
                    for key, (agent, url) in routes.items():
                        body = aiohttp.BytesPayload(
                            agent.build_request(call.input_blocks), content_type="application/json"
                        )
                        async with http_client.post(
                            f"{url}/v1/messages", data=body, headers={"x-api-key": key}
                        ) as reply:
                            agent.add_reply((await reply.json())["content"])
                    on_progress()
                await skip_pause(FINAL_PAUSE_SECONDS)
            async with http_client.get(f"{daemon_url}/state") as response:
                trim_counts = {"direct": 0, "acsd": (await response.json())["state"]["trimCount"]}
    finally:
        await runner.cleanup()
    return {
        key: {
            "billUsd": account.bill_usd,
            "inputTokens": account.input_tokens,
            "cacheHitShare": account.cached_tokens / account.input_tokens,
            "lastPromptTokens": account.last_prompt_tokens,
            "trims": trim_counts[key],
            "refreshes": account.refresh_count,
        }
        for key, account in provider.accounts.items()
    }


@contextmanager
def _rewind_clock(seconds: float) -> Iterator[Callable[[float], None]]:
    """Set this process's `time.time` back by `seconds`, and yield a function that advances it."""
    read_real_time, offset = time.time, -seconds

    def advance_clock(step_seconds: float) -> None:
        nonlocal offset
        offset += step_seconds

    time.time = lambda: read_real_time() + offset
    try:
        yield advance_clock
    finally:
        time.time = read_real_time
