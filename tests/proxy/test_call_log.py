"""Tests of the call log and of each [logging] setting."""

import asyncio
import logging
import re

import pytest

from acsd.daemon.log_setup import MAX_LOG_BYTES
from tests.support.agent import KEY, Agent
from tests.support.apis import CHAT
from tests.support.daemon import wait_until
from tests.support.messages import make_session, make_tool_call, make_user_message


@pytest.fixture(autouse=True)
def info_log_level(caplog):
    caplog.set_level(logging.INFO, "acsd")


def get_fingerprints(caplog):
    return [message.split()[1:] for message in caplog.messages if message.startswith("fingerprint")]


async def test_call_logs_one_summary_line_by_default(agent, caplog):
    received = await agent.send_request(make_session("The launch code is tangerine."))
    (line,) = await wait_until(lambda: caplog.messages)
    assert re.fullmatch(
        rf"200 test-model main/one in={received.tokens} cached=0% out={received.output} cost=\$0\.\d+ saved=.*s",
        line,
    )


async def test_client_supplied_names_cannot_inject_log_lines(chat, caplog):
    await chat.send_request([make_user_message("Hello.")], None, model="a\nERROR b", user="c\nERROR d\x1b[2J")
    await wait_until(lambda: caplog.messages)
    assert all(message.isprintable() for message in caplog.messages)


async def test_log_upstream_route_names_model_and_host(chat, daemon, caplog):
    daemon.configure("[logging]\nlog_upstream_route = true")
    await chat.send_request([make_user_message("Hello.")])
    assert "'test-model' goes to the default upstream at 127.0.0.1" in caplog.messages


@pytest.mark.parametrize("is_enabled", [False, True])
async def test_log_tool_chain_repair_details_adds_call_ids(chat, daemon, caplog, is_enabled):
    daemon.configure(f"[logging]\nlog_tool_chain_repair_details = {str(is_enabled).lower()}")
    await chat.send_request([make_user_message("Build."), make_tool_call("unanswered7"), make_user_message("Go on.")])
    assert "repairs" in caplog.text and ("unanswered7" in caplog.text) is is_enabled


async def test_fingerprints_show_where_prompts_diverge(agent, daemon, caplog):
    daemon.configure("[logging]\nfingerprint_on_every_request = true")
    await agent.send_request(make_session("Build.", "a"))
    await agent.send_request(make_session("Build.", "b"))
    await wait_until(lambda: len(get_fingerprints(caplog)) == 2)
    first, second = get_fingerprints(caplog)
    assert [a.partition("=")[0] for a, b in zip(first, second, strict=True) if a != b] == ["first4", "first16"]


async def test_fingerprint_is_logged_below_cache_rate_threshold(chat, daemon, caplog):
    daemon.configure("[logging]\nfingerprint_on_cache_rate_below = 50")
    await chat.send_request(make_session("Build.", count=5))
    await chat.send_request(make_session("Build.", count=6))
    await wait_until(lambda: caplog.text.count("200 test-model") == 2)
    assert len(get_fingerprints(caplog)) == 1


async def test_debug_dump_next_dumps_one_request_per_config_save(agent, daemon):
    dumped_bodies = []
    for number in range(2):
        daemon.configure("[logging]\ndebug_dump_next = true")
        dumped_bodies.append((await agent.send_request([make_user_message(f"Dumped {number}.")])).raw)
        await agent.send_request([make_user_message("Not dumped.")])
    assert [path.read_bytes() for path in sorted(daemon.state_directory.path.glob("request-*.json"))] == dumped_bodies


async def test_log_file_contains_no_key_or_conversation_text(daemon_process, provider, http_client):
    logging_settings = (
        "log_upstream_route = true\nlog_tool_chain_repair_details = true\nfingerprint_on_every_request = true"
    )
    daemon_process.configure(
        f'[upstream]\napi_key = "sk-of-the-upstream"\n[logging]\n{logging_settings}\ndebug_dump_next = true'
    )
    await daemon_process.start()
    await Agent(CHAT, daemon_process, provider, http_client).send_request(
        make_session("Say tangerine."), path=f"{CHAT.path}?key={KEY}"
    )
    address = daemon_process.state_directory.read_address()
    reader, writer = await asyncio.open_connection(address.host, address.port)
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\nAuthorization Bearer {KEY}\r\n\r\n".encode())
    assert b" 400 " in await reader.read()
    writer.close()
    await daemon_process.run_cli("stop")
    log = (daemon_process.state_directory.path / "acsd.log").read_text()
    assert "200 test-model" in log and "tangerine" not in log
    for path in daemon_process.state_directory.path.rglob("*"):
        assert path.is_dir() or not re.search(rb"sk-of-the|sk-key-of", path.read_bytes()), path


async def test_full_log_is_rotated(daemon_process):
    daemon_process.state_directory.ensure_exists()
    (daemon_process.state_directory.path / "acsd.log").write_bytes(b"x" * MAX_LOG_BYTES)
    await daemon_process.start()
    await daemon_process.run_cli("stop")
    assert (daemon_process.state_directory.path / "acsd.log.1").stat().st_size == MAX_LOG_BYTES
    assert "is listening" in (daemon_process.state_directory.path / "acsd.log").read_text()
