"""Tests of /health, /state and /reset, and of the paths that are relayed without shaping."""

import time

from yarl import URL

from tests.support.agent import KEY
from tests.support.messages import make_session


async def test_health_returns_ok_and_name(chat):
    async with chat.http_client.get(f"{chat.daemon.url}/health") as response:
        assert (await response.json()).items() >= {"ok": True, "name": "acsd"}.items()


async def test_state_returns_latest_or_named_album(agent):
    assert (await agent.get_state())["messages"] == 0
    agent.daemon.configure("[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 8000")
    started_at_ms = time.time() * 1000 - 1
    upstream_request = await agent.send_request(make_session("Long.", count=60), headers={"x-session-id": "id-1"})
    await agent.send_request(make_session("Short.", count=1), "two")
    first, latest = await agent.get_state("one"), await agent.get_state()
    assert (latest["sessionKey"], latest["messages"], latest["archiveTokens"], latest["lastTrimAt"]) == (
        "two",
        3,
        0,
        None,
    )
    expected = {
        "lane": "main",
        "sessionId": "id-1",
        "messages": len(upstream_request.messages) - 1,
        "stableSystemMessages": 1,
    }
    assert first.items() >= (expected | {"trimCount": 1}).items()
    assert 0 < first["archiveTokens"] < first["archiveTokens"] + first["recentTokens"] < first["waterTotalTokens"]
    assert all(
        started_at_ms <= first[name] <= time.time() * 1000 + 1
        for name in ("lastTrimAt", "createdAt", "lastRequestTime")
    )
    assert await agent.get_state("id-1") == first


async def test_reset_without_session_resets_only_latest_album(chat):
    for name in ("one", "two"):
        await chat.send_request(make_session(name, count=1), name)
    await chat.http_client.post(f"{chat.daemon.url}/reset")
    assert [(await chat.get_state(name))["messages"] for name in ("one", "two")] == [3, 0]
    await chat.http_client.post(f"{chat.daemon.url}/reset?all")
    assert (await chat.get_state("one"))["messages"] == 0


async def test_not_found_error_names_session_or_route(chat):
    for method, path in (
        ("GET", "/state?session=nobody"),
        ("POST", "/reset?session=nobody"),
        ("POST", "/chat/completions"),
    ):
        async with chat.http_client.request(method, chat.daemon.url + path) as response:
            assert response.status == 404
            assert path.split("=")[-1] in (await response.json())["error"]["message"]


async def test_other_paths_are_relayed_by_model_route(chat):
    chat.daemon.configure("[models.routes]\nsmall = { model = 'real' }")
    async with chat.http_client.get(
        f"{chat.daemon.url}/v1/models/a%2Fb?limit=1", headers={"authorization": KEY}
    ) as response:
        assert await response.json() == {"path": "/v1/models/a%2Fb?limit=1"}
    await chat.http_client.post(f"{chat.daemon.url}/v1/embeddings", json={"model": "small", "input": "a"})
    (models_request, _), (_, body) = chat.provider.relayed
    assert (models_request.headers["authorization"], body) == (KEY, b'{"model":"real","input":"a"}')


async def test_path_traversal_is_rejected(chat):
    async with chat.http_client.get(URL(f"{chat.daemon.url}/v1/%2e%2e/private", encoded=True)) as response:
        assert response.status == 400
    assert not chat.provider.relayed


async def test_extra_slash_does_not_bypass_meter(agent):
    for path in (f"/{agent.api.path}", f"{agent.api.path}/"):
        assert (await agent.send_request(make_session("Go.", count=1), path=path)).path == f"/v1{agent.api.path}"
    assert len(agent.daemon.query_rows("SELECT id FROM calls")) == 2
