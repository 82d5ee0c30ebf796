import asyncio
import json
import sqlite3
import statistics
import time
from contextlib import closing

from aiohttp import web

from acsd.daemon.jobs import apply_retention
from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.daemon import InProcessDaemon
from tests.support.messages import make_assistant_message, make_session, make_user_message
from tests.support.survival import SMALL_WATERLINE, count_open_files, get_memory_megabytes, linux_only, scale_count

AGENT_COUNT, CALLS_PER_SESSION, ROUND_COUNT = 10, 50, 10
MAX_MEMORY_MEGABYTES = 400


@linux_only
async def test_memory_and_open_files_stay_bounded_in_long_run(daemon_process, provider, http_client):
    daemon_process.configure(SMALL_WATERLINE)
    await daemon_process.start()
    agent, sessions_per_round = Agent(CHAT, daemon_process, provider, http_client), scale_count(2, 200)
    reply = json.dumps(
        CHAT.build_reply(make_assistant_message("ok"), await agent.send_request([make_user_message("hello")]))
    )

    async def handle_request(request):
        provider.received.clear()
        return web.json_response(text=reply)

    async def run_sessions(keys, latencies):
        for key in keys:
            history = make_session(f"Task {key}.", key, CALLS_PER_SESSION, 150)
            for turn in range(CALLS_PER_SESSION):
                started_at = time.perf_counter()
                async with agent.post(history[: 2 + 2 * turn], key) as response:
                    assert (response.status, await response.text()) == (200, reply)
                latencies.append(time.perf_counter() - started_at)

    provider.override, megabytes, file_counts = handle_request, [], []
    for number in range(ROUND_COUNT):
        keys, latencies = iter([f"r{number}s{n}x" for n in range(sessions_per_round)]), []
        await asyncio.gather(*(run_sessions(keys, latencies) for _ in range(AGENT_COUNT)))
        megabytes.append(get_memory_megabytes(daemon_process))
        file_counts.append(count_open_files(daemon_process))
        median_ms = 1000 * statistics.median(latencies)
        print(
            f"\n{(number + 1) * len(latencies)} calls: {megabytes[-1]} MB, {file_counts[-1]} files,"
            f" median {median_ms:.0f} ms",
            flush=True,
        )

    assert daemon_process.query_rows("SELECT count(*) AS n FROM calls") == [
        {"n": 1 + ROUND_COUNT * sessions_per_round * CALLS_PER_SESSION}
    ]
    assert megabytes[-1] <= min(1.15 * megabytes[-3], MAX_MEMORY_MEGABYTES)
    assert file_counts[-1] <= file_counts[-3] + AGENT_COUNT
    assert not (await daemon_process.run_cli("status", "--json")).json()["faults"]

    await daemon_process.run_cli("stop")
    await assert_retention_deletes_old_albums(
        InProcessDaemon(daemon_process.config.parent, provider.url), 2 * sessions_per_round
    )


async def assert_retention_deletes_old_albums(daemon, recent_count):
    """Backdate all but the last two rounds by a year, and assert that retention deletes only their albums."""
    is_recent_sql = f"session_key GLOB 'r[{ROUND_COUNT - 2}{ROUND_COUNT - 1}]s*'"
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as db, db:
        db.execute(f"UPDATE albums SET used_at = used_at - 365 * 86400 WHERE NOT {is_recent_sql}")
    (before,), calls = (
        daemon.query_rows("SELECT count(*) AS n FROM messages"),
        daemon.query_rows("SELECT count(*) FROM calls"),
    )
    await daemon.start()
    await apply_retention(daemon.services)
    await daemon.stop()
    assert daemon.query_rows(f"SELECT {is_recent_sql} AS live, count(*) AS n FROM albums") == [
        {"live": 1, "n": recent_count}
    ]
    assert daemon.query_rows("SELECT count(*) AS n FROM messages")[0]["n"] < before["n"] / 4
    assert daemon.query_rows("SELECT count(*) FROM calls") == calls
