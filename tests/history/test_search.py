import asyncio
import json
import sqlite3
import stat
from contextlib import closing

import pytest

from acsd.daemon import jobs
from acsd.store import search_index
from tests.support.archiving import FILLER, find_files_containing, run_operation, search_snippets
from tests.support.daemon import wait_until
from tests.support.messages import (
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)
from tests.support.runs import start_run


def make_history(*outputs):
    """Return a conversation with one tool turn for each of `outputs`."""
    return [
        make_user_message("Go."),
        *(m for n, text in enumerate(outputs) for m in (make_tool_call(f"c{n}"), make_tool_result(f"c{n}", text))),
    ]


async def test_search_hit_identifies_message_and_line(agent):
    await agent.send_request(make_history(f"{FILLER}linker failed: undefined symbol frob_widget\n{FILLER}"))
    [hit] = (await run_operation(agent, "search", text="frob_widget", most=10))["hits"]
    assert (hit["role"], hit["line"], hit["session"]) == ("result", 151, "one")
    assert hit["snippet"].startswith("linker failed: undefined symbol frob_widget") and len(hit["snippet"]) <= 200
    recalled = await run_operation(agent, "recall", recall_id=hit["id"], lines="151")
    assert recalled["text"] == "linker failed: undefined symbol frob_widget\n"


async def test_search_supports_cjk_stemming_phrases_and_prefixes(chat):
    texts = {
        "数据库连接池已经耗尽了": ["连接池", "池", "数据库 耗尽"],
        "設定ファイルを読み込めませんでした": ["ファイル", "設定"],
        "서버에서 오류가 발생했습니다": ["오류"],
        "调用parse_config失败": ["parse_config", "parse_config失败"],
        "Deploying the Café failed in src/app/main.py": [
            "deployed",
            "cafe",
            "app/main.py",
            "fails DEPLOY",
            '"the café"',
        ],
        "commit 3f786850e387550f": ["3f7868*"],
        "near OR not: C++ (x)": ["OR", "NEAR(", "not:", '"near', "c++ -"],
    }
    await chat.send_request(make_history(*texts))
    for text, queries in texts.items():
        for query in queries:
            assert await search_snippets(chat, query) == [text], query
    for unmatched_query in ("池接连", '"failed deploying"', "deploying zebra", "3f7868", "owners:x", "\ud83d zebra\0"):
        assert await search_snippets(chat, unmatched_query) == []
    assert "at least one word" in await run_operation(chat, "search", 400, text='* "" -', most=10)


async def test_search_matches_after_escapes_and_in_long_lines(agent):
    write_call = make_tool_call("w", name="write", arguments=json.dumps({"content": "first\nquokka 袋鼠"}))
    long_line = "".join(f"第{number}号记录" for number in range(1500))
    await agent.send_request(
        [*make_history("\x1b[31mwombat\x1b[0m \ud83d\0", long_line), write_call, make_tool_result("w", "done")]
    )
    for query in ("wombat", "quokka", "袋鼠", *(f"第{number}号记录第" for number in range(295, 305))):
        assert query in (await search_snippets(agent, query))[0]


async def test_search_ranks_adjacent_words_then_recency_and_deduplicates(chat):
    await chat.send_conversation(
        make_history("disk full", "full of old disk images", "the disk is full", "the disk is full")
    )
    assert await search_snippets(chat, "disk full") == ["disk full", "the disk is full", "full of old disk images"]


async def test_search_defaults_to_latest_album(chat):
    await chat.send_request(make_history("otter of the first"), "first")
    await chat.send_request(make_history("otter of its helper"), "first", headers={"x-task-id": "helper"})
    await chat.send_request(make_history("otter of the second"), "second")
    assert await search_snippets(chat, "otter") == ["otter of the second"]
    assert await search_snippets(chat, "otter", session="first") == ["otter of its helper", "otter of the first"]
    assert len(await search_snippets(chat, "otter", everything=True)) == 3
    assert "no session" in await run_operation(chat, "search", 400, text="otter", most=10, session="third")


async def test_own_search_uses_caller_album_and_rejects_ambiguous_caller(chat):
    assert "no conversation" in await run_operation(chat, "own_search", 400, text="otter", most=10)
    await chat.send_request(make_history("otter of the first"), "first")
    [hit] = (await run_operation(chat, "own_search", text="otter", most=10))["hits"]
    await chat.send_request(make_history("otter of the second"), "second")
    await chat.send_request(make_history("otter of a stranger"), "third", key="sk-another")
    assert "cannot tell" in await run_operation(chat, "own_search", 400, text="otter", most=10)
    assert "no conversation" in await run_operation(chat, "own_search", 400, text="otter", most=10, run_id="unheard")
    assert await search_snippets(chat, "otter", "own_search", stub_id=hit["id"]) == ["otter of the first"]
    assert await search_snippets(chat, "otter", "own_search", session="second") == ["otter of the second"]
    chat.daemon.configure('[recall]\nscope = "credential"')
    widened = await search_snippets(chat, "otter", "own_search", session="first")
    assert widened == ["otter of the second", "otter of the first"]


async def test_own_search_selects_album_by_run_id(chat):
    daemon = chat.daemon
    for run in ("first", "second"):
        params = {"upstream": chat.provider.url}
        async with chat.http_client.post(
            f"{daemon.url}/admin/runs/{run}", params=params, headers=daemon.admin_headers
        ) as registration:
            url = f"{daemon.url}{(await registration.json())['path']}/v1/chat/completions"
        body = chat.api.build_request(make_history(f"otter of the {run}"))
        async with chat.http_client.post(url, json=body, headers={"x-session-key": run}) as response:
            assert response.status == 200
    assert await search_snippets(chat, "otter", "own_search", run_id="second") == ["otter of the second"]
    daemon.environ["ACS_RUN_ID"] = "first"
    assert [hit["session"] for hit in (await daemon.run_cli("search", "otter", "--json")).json()["hits"]] == ["first"]


async def test_own_search_rejects_caller_without_album(chat):
    chat.daemon.configure('[sessions]\nsub_agent_mode = "passthrough"')
    await chat.send_request(make_history("otter of the first"), "first")
    await chat.send_request([make_user_message("Go.")], "agent:other:subagent:1")
    assert "cannot tell" in await run_operation(chat, "own_search", 400, text="otter", most=10)


async def test_secret_is_not_indexed_but_can_be_recalled(agent):
    secret = "zq7lm2xv9rt4kb8wn3yc6hd1"
    login_call = make_tool_call("l", name="login", arguments=json.dumps({"host": "heron", "password": secret}))
    await agent.send_request([*make_history(f"egret key: sk-{secret}"), login_call, make_tool_result("l", "done")])
    [hit] = (await run_operation(agent, "search", text="egret", most=10))["hits"]
    assert hit["snippet"] == "egret key: [redacted]"
    assert await search_snippets(agent, secret) == []
    assert find_files_containing(agent.daemon, "heron", "*.index.db*")
    assert not find_files_containing(agent.daemon, secret[4:], "*.index.db*")
    assert stat.S_IMODE((agent.daemon.state_directory.path / "acsd.index.db").stat().st_mode) == 0o600
    assert secret in (await run_operation(agent, "recall", recall_id=hit["id"]))["text"]


async def test_indexing_runs_in_background(chat, monkeypatch):
    await chat.send_request(make_history("a lone ibis"))
    assert not find_files_containing(chat.daemon, "ibis", "*.index.db*")
    monkeypatch.setattr(jobs, "INDEX_INTERVAL_SECONDS", 0.01)
    await chat.daemon.restart()
    await wait_until(lambda: find_files_containing(chat.daemon, "ibis", "*.index.db*"))


async def test_background_indexing_pauses_for_calls_without_blocking_search(chat, monkeypatch):
    monkeypatch.setattr(jobs, "INDEX_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(jobs, "INDEX_THROTTLE_SECONDS", 3600)
    await chat.daemon.restart()
    release_event = chat.provider.block_responses()
    call = asyncio.create_task(chat.send_request(make_history("a lone ibis")))
    await wait_until((chat.daemon.state_directory.path / "acsd.index.db").exists)
    await asyncio.sleep(0.1)
    assert not find_files_containing(chat.daemon, "ibis", "*.index.db*")
    assert await search_snippets(chat, "ibis")
    release_event.set()
    await call


async def test_throttled_update_does_not_repeat_the_work_of_a_search(chat, monkeypatch):
    monkeypatch.setattr(jobs, "INDEX_INTERVAL_SECONDS", 3600)
    await chat.daemon.restart()
    await chat.send_request(make_session("Go.", "bulk", 160, 400))
    indexer = chat.daemon.services.indexer

    async def overtake_update():
        assert await indexer.update_index()
        monkeypatch.setattr(search_index, "add_messages", lambda *_: pytest.fail("a batch was indexed again"))

    assert await indexer.update_index(throttle=overtake_update)


async def test_index_covers_every_message_of_long_album(chat):
    await chat.send_conversation(
        [make_system_message("Hi."), make_user_message("Go."), *make_tool_turns("slow", 105, 10)]
    )
    await chat.send_request(make_session("Go.", "bulk", 160, 400))
    for tag, count in (("slow", 105), ("bulk", 160)):
        assert len((await run_operation(chat, "search", text=f"{tag} built", most=200))["hits"]) == count


async def test_search_reports_incomplete_after_index_timeout(chat, monkeypatch):
    monkeypatch.setattr("acsd.server.services.SEARCH_INDEX_TIMEOUT_SECONDS", 0)
    await chat.daemon.restart()
    await chat.send_request(make_history("a lone ibis"))
    assert not (await run_operation(chat, "search", text="ibis", most=10))["complete"]


@pytest.mark.parametrize("content", [b"", b"not a database" * 100])
async def test_empty_or_corrupt_index_is_rebuilt(chat, content):
    await chat.send_request(
        [make_user_message("a lone ibis"), make_assistant_message("Yes."), make_user_message("Go.")]
    )
    assert await search_snippets(chat, "ibis")
    await chat.daemon.stop()
    (chat.daemon.state_directory.path / "acsd.index.db").write_bytes(content)
    await chat.daemon.start()
    assert await search_snippets(chat, "ibis")


async def test_in_memory_albums_are_searched_without_disk_writes(chat):
    chat.daemon.configure("[state]\nenabled = false")
    await chat.daemon.restart()
    await chat.send_request(make_history("a lone ibis"))
    assert await search_snippets(chat, "ibis", "own_search") == ["a lone ibis"]
    assert not find_files_containing(chat.daemon, "ibis")


async def test_history_routes_require_admin_token(daemon, http_client):
    async with http_client.post(f"{daemon.url}/admin/history/search") as response:
        assert response.status == 401


async def test_own_search_does_not_guess_between_conversations_that_share_user(chat):
    await chat.send_request([make_user_message("First."), *make_history("otter of the first")], None, user="ann")
    [hit] = (await run_operation(chat, "own_search", text="otter", most=10))["hits"]
    await chat.send_request([make_user_message("Second."), *make_history("otter of the second")], None, user="ann")
    assert "cannot tell" in await run_operation(chat, "own_search", 400, text="otter", most=10)
    assert await search_snippets(chat, "otter", "own_search", stub_id=hit["id"]) == ["otter of the first"]


async def test_own_search_serves_only_project_of_its_directory(chat, tmp_path):
    for name in ("first", "second", "direct"):
        (tmp_path / name).mkdir()
    for name in ("first", "second"):
        run = await start_run(chat, name, project=str(tmp_path / name))
        await run.send_request(make_history(f"otter of the {name}"), name)
        directory = str(tmp_path / "direct")
        assert "no conversation" in await run_operation(chat, "own_search", 400, text="a", most=1, directory=directory)
    directory = str(tmp_path / "first" / "src")
    assert await search_snippets(chat, "otter", "own_search", directory=directory) == ["otter of the first"]


async def test_index_of_earlier_format_is_deleted_with_its_secrets(chat):
    await chat.send_request(make_history("a lone ibis"))
    await chat.daemon.stop()
    with closing(sqlite3.connect(chat.daemon.state_directory.path / "acsd.index.db")) as db:
        db.executescript("CREATE TABLE old AS SELECT 'pwd=horsebattery'; PRAGMA user_version = 1")
    await chat.daemon.start()
    await jobs.update_index(chat.daemon.services)
    assert not find_files_containing(chat.daemon, "horsebattery") and await search_snippets(chat, "ibis")
