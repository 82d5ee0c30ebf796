import asyncio
import itertools
import random
from collections import Counter

import aiohttp

from tests.support.agent import Agent
from tests.support.apis import APIS
from tests.support.daemon import wait_until
from tests.support.messages import make_session
from tests.support.survival import SMALL_WATERLINE, find_dangling_stubs, scale_count

SESSION_COUNT, TURN_COUNT, TOKENS_PER_TURN = 16, 40, 400


async def test_random_kills_lose_no_calls_or_originals(daemon_process, provider, http_client):
    daemon_process.configure(SMALL_WATERLINE)
    rng, daemon_ready, answered_counts = random.Random(7), asyncio.Event(), Counter()

    async def run_sessions(number, api):
        agent = Agent(api, daemon_process, provider, http_client)
        for round_number in itertools.count():
            key = f"s{number}r{round_number}"
            history, turn = make_session(f"Task {key}.", key, TURN_COUNT, TOKENS_PER_TURN), number
            while turn <= TURN_COUNT:
                await daemon_ready.wait()
                try:
                    async with agent.post(history[: 2 + 2 * turn], key, stream=turn % 2 == 0) as response:
                        await response.read()
                except aiohttp.ClientError:
                    continue
                assert response.status == 200
                answered_counts[key] += 1
                turn += 1

    async with asyncio.TaskGroup() as group:
        apis = itertools.cycle(APIS.values())
        workers = [group.create_task(run_sessions(number, next(apis))) for number in range(SESSION_COUNT)]
        for _ in range(scale_count(3, 200)):
            await daemon_process.start()
            daemon_ready.set()
            target_count = len(provider.received) + rng.randint(1, 80)
            await wait_until(lambda target_count=target_count: len(provider.received) >= target_count)
            await asyncio.sleep(rng.uniform(0, 0.02))
            daemon_ready.clear()
            await daemon_process.kill()
        for worker in workers:
            worker.cancel()

    assert daemon_process.query_rows("PRAGMA integrity_check") == [{"integrity_check": "ok"}]
    recorded_counts = Counter(
        row["session_key"] for row in daemon_process.query_rows("SELECT session_key FROM calls WHERE status = 200")
    )
    assert not answered_counts - recorded_counts
    assert any(b"acsd recall" in upstream_request.raw for upstream_request in provider.received)
    assert not find_dangling_stubs(daemon_process, provider.received)
    trims = daemon_process.query_rows(
        "SELECT session_key FROM steps JOIN albums ON album = albums.id WHERE event IS NOT NULL"
    )
    assert not count_prefix_changes(provider.received) - Counter(row["session_key"] for row in trims)
    print(f"\n{answered_counts.total()} calls answered, {len(trims)} trims")


def count_prefix_changes(received):
    """Return, per session, the number of requests that do not extend the previous request."""
    latest, change_counts = {}, Counter()
    for upstream_request in received:
        key = upstream_request.raw.partition(b"Task ")[2].partition(b".")[0].decode()
        previous, latest[key] = latest.get(key, []), upstream_request.messages
        change_counts[key] += upstream_request.messages[: len(previous)] != previous
    return change_counts
