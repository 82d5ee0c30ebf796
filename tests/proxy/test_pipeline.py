"""The order of a call's stages: reserve before commit, and no dependence on an HTTP client."""

import asyncio
import json
import time

from yarl import URL

from acsd.proxy.call import ClientRequest
from acsd.wire import DIALECTS
from tests.support.calls import read_ledger, try_request
from tests.support.daemon import LOW_TRIGGER_CONFIG, wait_until
from tests.support.messages import make_session, make_tool_turns, make_user_message

HISTORY = make_session("Build.", count=40, tokens=2000)


async def test_pipeline_runs_and_meters_call_without_http_request(daemon, provider, api):
    for is_stream in (False, True):
        body = api.build_request([make_user_message(f"Stream: {is_stream}")], stream=is_stream)
        url = URL(api.get_path(body))
        config, headers = daemon.services.config.current, api.build_auth_headers("sk-dummy")
        request = ClientRequest(config, time.time(), url.raw_path, headers, json.dumps(body).encode(), url)
        async with daemon.services.pipeline.run_call(DIALECTS[api.name], request) as reply:
            content = b"".join([chunk async for chunk in reply.body]) if is_stream else reply.body
        assert reply.status == 200
        assert (
            api.extract_streamed_text(content) if is_stream else api.parse_reply(json.loads(content))["content"]
        ) == "ok"
        row = read_ledger(daemon)[-1]
        assert (row["input_tokens"], row["output_tokens"]) == (provider.last.tokens, provider.last.output)
        assert row["cost_usd"] > 0


async def test_call_rejected_by_budget_stores_no_step(agent, daemon):
    daemon.configure(f"{LOW_TRIGGER_CONFIG}[budget.total]\ntokens = 10")
    assert (await try_request(agent, HISTORY)).is_rejected
    await daemon.restart()
    assert daemon.query_rows("SELECT * FROM steps") == daemon.query_rows("SELECT * FROM messages") == []


async def test_unanswered_call_leaves_cache_cold(chat, daemon, monkeypatch):
    short_history, real_time = HISTORY[:2] + make_tool_turns("a", 1), time.time
    await chat.send_request(short_history)
    monkeypatch.setattr(time, "time", lambda: real_time() + 2 * 86_400)
    daemon.configure("[budget.total]\ntokens = 10")
    next_history = short_history + make_tool_turns("b", 40, 2000)
    assert (await try_request(chat, next_history)).is_rejected
    daemon.configure("")
    await daemon.restart()
    await chat.send_request(next_history)
    assert daemon.query_rows("SELECT event FROM steps WHERE event IS NOT NULL") == [{"event": "cold"}]


async def test_call_that_waited_for_budget_continues_the_step_committed_meanwhile(chat, daemon, provider):
    daemon.configure("[budget.total]\ntokens = 15000")
    release_event = provider.block_responses()
    histories = [HISTORY[:2] + make_tool_turns("a", count, 10) for count in (1, 2, 3)]
    calls = []
    for history in histories:
        calls.append(asyncio.create_task(chat.send_request(history)))
        await wait_until(lambda: len(daemon.services.calls) == len(calls))
    await wait_until(lambda: provider.received)
    assert len(provider.received) == 1
    release_event.set()
    await asyncio.gather(*calls)
    assert [request.messages for request in provider.received] == histories
    assert [row["parent"] for row in daemon.query_rows("SELECT parent FROM steps ORDER BY number")] == [None, 0, 1]
