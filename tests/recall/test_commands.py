import asyncio
import os
import re
import sys
from io import FileIO

import pytest
from mcp import Client, StdioServerParameters

from tests.support.agent import Agent
from tests.support.apis import CHAT
from tests.support.archiving import (
    FILLER,
    LOW_WATERLINE,
    find_files_containing,
    get_first_stub_id,
    make_session_with_old_output,
    run_operation,
)
from tests.support.messages import make_user_message

ORIGINAL = f"\ufeff  first\r\n\x1b[31mheron \x1b]0;title\x07\u202e\ttab \0 数据 🙂\n{FILLER}\n\nno line end  "


@pytest.fixture(params=["running", "stopped"])
async def populated_daemon(request, chat):
    """A running or stopped daemon with two sessions, of which the first has archived `ORIGINAL`."""
    daemon = chat.daemon
    daemon.configure(LOW_WATERLINE)
    daemon.stub_id = get_first_stub_id(await chat.send_request(make_session_with_old_output(ORIGINAL), "first & 一"))
    await chat.send_request([make_user_message("Hello.")], "second")
    if request.param == "stopped":
        await daemon.stop()
    return daemon


async def test_recall_returns_exact_original_in_every_api(agent):
    agent.daemon.configure(LOW_WATERLINE)
    stub_id = get_first_stub_id(await agent.send_request(make_session_with_old_output(f"{ORIGINAL}\ud83d")))
    await agent.daemon.restart()
    assert (await run_operation(agent, "recall", recall_id=stub_id.upper()))["text"] == f"{ORIGINAL}\ud83d"


async def test_state_and_reset(populated_daemon):
    assert "second" in (await populated_daemon.run_cli("state")).text
    before = (await populated_daemon.run_cli("state", "--session", "first & 一", "--json")).json()["state"]
    assert before["trimCount"] == 1 and before["archiveTokens"] > 0
    reset_result = await populated_daemon.run_cli("reset", "--session", "third")
    assert (reset_result.code, reset_result.stderr) == (1, "Error: There is no session 'third'.\n")
    after = (await populated_daemon.run_cli("reset", "--session", "first & 一", "--json")).json()["state"]
    assert (after["messages"], after["trimCount"]) == (0, 0) and after["album"] != before["album"]
    assert (await populated_daemon.run_cli("state", "--json")).json()["state"]["messages"] == 1
    assert (await populated_daemon.run_cli("reset", "--all", "--json")).json()["state"]["messages"] == 0
    assert (await populated_daemon.run_cli("recall", populated_daemon.stub_id)).stdout == ORIGINAL.encode()


async def test_recall_search_and_forget(populated_daemon):
    assert (await populated_daemon.run_cli("recall", populated_daemon.stub_id, "--json")).json()["message"][
        "content"
    ] == ORIGINAL
    excerpt = await populated_daemon.run_cli("recall", populated_daemon.stub_id, "--lines", "3:12", "--grep", "UNIT 1")
    assert excerpt.stdout == b"4:checked unit 1 and found it sound\n"
    assert "Nothing matches" in (await populated_daemon.run_cli("search", "heron")).text
    search_output = (await populated_daemon.run_cli("search", "heron", "数据", "--all")).text
    assert (
        search_output.startswith(f"{populated_daemon.stub_id}  line 2  result")
        and "\x1b" not in search_output
        and "\u202e" not in search_output
    )
    assert (
        "Deleted 51 message(s) in 1 album(s)"
        in (await populated_daemon.run_cli("forget", "--session", "first & 一")).text
    )
    assert not find_files_containing(populated_daemon, "heron")
    recall_result = await populated_daemon.run_cli("recall", populated_daemon.stub_id)
    assert recall_result.code == 1 and "nothing is stored" in recall_result.stderr


async def test_commands_create_nothing_before_the_first_start(daemon_process):
    assert "No conversation" in (await daemon_process.run_cli("state")).text
    assert (await daemon_process.run_cli("search", "word", "--json")).json()["hits"] == []
    assert (
        await daemon_process.run_cli("forget", "--session", "typo")
    ).stderr == "Error: There is no session 'typo'.\n"
    assert not daemon_process.state_directory.path.exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ("forget",),
        ("forget", "--session", ""),
        ("forget", "--older-than", "30"),
        ("forget", "--older-than", "1d", "--session", "one"),
        ("reset", "--session", ""),
    ],
)
async def test_forget_and_reset_reject_ambiguous_options(daemon_process, arguments):
    assert (await daemon_process.run_cli(*arguments)).code == 2


def create_mcp_client(daemon, **environ):
    return Client(
        StdioServerParameters(command=sys.executable, args=["-m", "acsd", "mcp"], env=daemon.environ | environ)
    )


async def call_text_tool(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.content[0].text


async def test_mcp_client_recalls_exact_bytes_after_daemon_is_killed(daemon_process, provider, http_client):
    daemon_process.configure(f"[budget.daily]\nusd = 7\n{LOW_WATERLINE}")
    await daemon_process.start()
    sent = await Agent(CHAT, daemon_process, provider, http_client).send_request(make_session_with_old_output(ORIGINAL))
    assert not sent.contains_text("no line end")
    await daemon_process.kill()
    async with create_mcp_client(daemon_process) as client:
        for is_restarted in (False, True):
            if is_restarted:
                await daemon_process.start()
            assert (await call_text_tool(client, "recall", id=get_first_stub_id(sent))).encode() == ORIGINAL.encode()
            assert await call_text_tool(client, "recall", id=get_first_stub_id(sent), lines="1") == "\ufeff  first\r\n"
            assert (await call_text_tool(client, "search", query="heron")).startswith(get_first_stub_id(sent))
            assert '"trimCount": 1' in await call_text_tool(client, "session_state")
            assert '"limitUsd": 7' in await call_text_tool(client, "budget_status")
            assert '"calls": 1' in await call_text_tool(client, "spending_audit")
            error_result = await client.call_tool("recall", {"id": "0000000000"})
            assert error_result.is_error and "nothing is stored" in error_result.content[0].text


async def test_mcp_returns_images_and_only_cache_clear_writes(chat):
    chat.daemon.configure("[cache]\nenabled = true")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGVyb24="}}
    await chat.send_request([make_user_message([{"type": "text", "text": "a cut heron \ud83d"}, image])], temperature=0)
    async with create_mcp_client(chat.daemon) as client:
        search_output = await call_text_tool(client, "search", query="heron")
        text, image_content = (await client.call_tool("recall", {"id": search_output[:10]})).content
        assert (text.text, image_content.mime_type, image_content.data) == (
            "a cut heron \\ud83d",
            "image/png",
            "aGVyb24=",
        )
        assert '"entries": 1' in await call_text_tool(client, "cache_stats")
        assert '"cleared": 1' in await call_text_tool(client, "cache_clear")
        tools = (await client.list_tools()).tools
    assert [tool.name for tool in tools if not tool.annotations.read_only_hint] == ["cache_clear"]
    assert [tool.name for tool in tools if tool.meta] == ["recall"]


async def run_in_terminal(daemon, *arguments, stdin=b""):
    master_fd, slave_fd = os.openpty()
    with FileIO(master_fd, "r+") as terminal, FileIO(slave_fd, "r+"):
        terminal.write(stdin)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave_fd)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "acsd", *arguments, env=daemon.environ, **streams
        )
        await process.wait()
        os.write(slave_fd, b"<end>")
        output = b""
        while b"<end>" not in output:
            output += terminal.read(4096)
    return output.decode()


async def test_terminal_output_is_escaped_and_forget_asks_for_confirmation(chat):
    await chat.send_request([make_user_message("heron \x1b]0;title\x07\nnext")])
    [hit] = (await run_operation(chat, "search", text="heron", most=1))["hits"]
    assert "heron \\x1b]0;title\\x07\r\nnext" in await run_in_terminal(chat.daemon, "recall", hit["id"])
    assert "would delete 1 message" in await run_in_terminal(chat.daemon, "forget", "--session", "one", stdin=b"n\n")
    assert find_files_containing(chat.daemon, "heron")


async def test_mcp_recall_bounds_answer_and_pages_through_rest(chat):
    line = f"{'数据 ' * 10_000}heron{' x' * 10_000} HERON"
    await chat.send_request([make_user_message(f"egret\n{line}")])
    [hit] = (await run_operation(chat, "search", text="egret", most=1))["hits"]
    async with create_mcp_client(chat.daemon) as client:
        excerpts = (await call_text_tool(client, "recall", id=hit["id"], grep="heron")).splitlines()
        assert [len(excerpt) < 1100 and "heron" in excerpt.lower() for excerpt in excerpts] == [True, True]
        assert excerpts[0].startswith(f"2:[offset 29500 of {len(line)}]")
        pages, arguments = [], {"id": hit["id"], "lines": "2"}
        while len(content := (await client.call_tool("recall", arguments)).content) == 2:
            pages.append(content[0].text)
            arguments["offset"] = int(re.search(r"offset=(\d+)", content[1].text)[1])
    assert "".join([*pages, content[0].text]) == line and max(len(page.encode()) for page in pages) <= 40_000
