"""External names are pinned, so that renaming a Python function cannot change them."""

import json

import pytest

from acsd.cli.main import main
from acsd.cli.mcp_server import create_server

COMMANDS = """budget cache completion config connect dashboard demo disconnect doctor explain forget hook logs mcp
recall reload replay reset restart run search service sessions show start state status statusline stop usage watch"""
SUBCOMMANDS = {
    "budget": {"reset", "add"},
    "cache": {"stats", "clear"},
    "config": {"init", "check", "show"},
    "service": {"install", "uninstall", "start"},
}
TOOL_PARAMETERS = {
    "recall": ["id", "lines", "grep", "offset"],
    "search": ["query", "limit", "stub_id"],
    "session_state": ["stub_id"],
    "budget_status": [],
    "spending_audit": ["by", "days"],
    "cache_stats": [],
    "cache_clear": [],
}
OPERATION_ARGUMENTS = {
    "state": {"session": "one"},
    "own_state": {"run_id": "", "session": "one", "stub_id": ""},
    "reset": {"session": "one", "everything": False},
    "recall": {"recall_id": "STORED_ID", "lines": "", "grep": "", "with_message": True},
    "search": {"text": "linker", "most": 3, "session": "one", "everything": False},
    "own_search": {"text": "linker", "most": 3, "run_id": "", "session": "one", "stub_id": ""},
    "forget": {"session": "one", "idle_seconds": None, "dry_run": True},
}


def test_command_names_are_stable():
    assert set(main.commands) == set(COMMANDS.split())
    assert {name: set(main.commands[name].commands) for name in SUBCOMMANDS} == SUBCOMMANDS


async def test_mcp_tool_names_and_parameters_are_stable():
    schemas = {tool.name: tool.input_schema for tool in await create_server("", None).list_tools()}
    assert {name: list(schema["properties"]) for name, schema in schemas.items()} == TOOL_PARAMETERS


@pytest.mark.parametrize("operation", OPERATION_ARGUMENTS)
async def test_history_operation_names_and_arguments_are_stable(chat, daemon, http_client, operation):
    await chat.send_request([{"role": "user", "content": "What is a linker?"}])
    stored_id = daemon.query_rows("SELECT id FROM messages")[0]["id"].hex()
    arguments = json.dumps(OPERATION_ARGUMENTS[operation]).replace("STORED_ID", stored_id)
    url = f"{daemon.url}/admin/history/{operation}"
    async with http_client.post(url, params={"with": arguments}, headers=daemon.admin_headers) as response:
        assert response.status == 200, await response.text()
