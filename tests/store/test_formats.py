"""A database from an earlier release loads completely, and its conversations continue with identical prompts.

`formats/` holds a database for each released format, with the last prompts that it sent. To add the current one:

    pytest tests/store/test_formats.py -o python_functions=record_
"""

import gzip
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from acsd.store.connection import list_migrations
from tests.support.agent import Agent
from tests.support.apis import APIS
from tests.support.messages import (
    INSTRUCTIONS,
    make_session,
    make_system_message,
    make_tool_output,
    make_tool_turns,
    make_user_message,
)

FORMATS_DIRECTORY = Path(__file__).parent / "formats"
SETTINGS = """
[waterline]
trim_trigger_tokens = 8000
[budget.total]
usd = 100
[cache]
ttl_minutes = 1e9
"""
QUESTION = [make_user_message("What is a linker?")]


def make_history(minute):
    return [make_system_message(f"{INSTRUCTIONS}Current time: 10:{minute:02}"), *make_session("Build.", count=30)[1:]]


@pytest.fixture
def agents(daemon, provider, http_client):
    daemon.configure(SETTINGS)
    return {name: Agent(api, daemon, provider, http_client) for name, api in APIS.items()}


async def record_current_format(agents, daemon, tmp_path):
    sent = {}
    for name, agent in agents.items():
        await agent.send_conversation(make_history(0), name)
        sent[name] = (await agent.send_request([*make_history(1), *make_tool_turns("b", 1)], name)).messages
    await agents["chat"].send_request(QUESTION, None, temperature=0)
    spent = (await daemon.run_cli("usage", "--json")).json()["total"]
    with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as db:
        db.execute("VACUUM INTO ?", (str(tmp_path / "copy.db"),))
    files = {"db": (tmp_path / "copy.db").read_bytes(), "json": json.dumps({"sent": sent, "spent": spent}).encode()}
    for kind, content in files.items():
        (FORMATS_DIRECTORY / f"{len(list_migrations())}.{kind}.gz").write_bytes(gzip.compress(content, mtime=0))


@pytest.mark.parametrize("version", range(5, len(list_migrations()) + 1))
async def test_released_format_loads_and_reproduces_sent_prompts(agents, daemon, provider, version):
    database_bytes, expected_json = (
        gzip.decompress((FORMATS_DIRECTORY / f"{version}.{kind}.gz").read_bytes()) for kind in ("db", "json")
    )
    expected = json.loads(expected_json)
    await daemon.stop()
    (daemon.state_directory.path / "acsd.db").write_bytes(database_bytes)
    await daemon.start()

    assert expected["spent"].items() <= (await daemon.run_cli("usage", "--json")).json()["total"].items()
    assert (await daemon.run_cli("cache", "stats", "--json")).json()["entries"] == 1
    for name, agent in agents.items():
        assert (await agent.send_request([*make_history(1), *make_tool_turns("b", 1)], name)).messages == expected[
            "sent"
        ][name]
        assert (await agent.get_state(name))["trimCount"] >= 1
        recall_id = re.search(r"acsd recall (\w+)", provider.last.raw.decode())[1]
        assert (await daemon.run_cli("recall", recall_id)).text in [
            make_tool_output("a", number) for number in range(30)
        ]
