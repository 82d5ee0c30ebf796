import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from aiohttp import web
from click.testing import CliRunner

from acsd.cli.main import main
from tests.support.agent import Agent
from tests.support.apis import APIS, GEMINI
from tests.support.messages import make_user_message


@pytest.fixture
def agents(daemon, provider, http_client):
    """An Agent for each API."""
    return [Agent(api, daemon, provider, http_client) for api in (*APIS.values(), GEMINI)]


@pytest.fixture
def run_command(daemon):
    """A function that runs a command in this process, asserts its exit `code`, and returns its output or its JSON."""

    async def invoke_cli(*arguments, code=0, stdin=None):
        environ = daemon.environ | {"ACS_RUN_ID": None}
        result = await asyncio.to_thread(CliRunner().invoke, main, arguments, input=stdin, env=environ)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in arguments and not code else result.output

    return invoke_cli


@pytest.fixture
def report_quota(claude, provider):
    """A function that makes a call whose reply reports `fraction` of a five-hour quota window as used."""

    async def send_call(fraction, resets_at):
        prefix = "anthropic-ratelimit-unified-5h"
        headers = {f"{prefix}-utilization": str(fraction), f"{prefix}-reset": str(resets_at)}

        async def reply_with_quota(_):
            usage = {"input_tokens": 10, "output_tokens": 1}
            return web.json_response({"type": "message", "content": [], "usage": usage}, headers=headers)

        provider.override = reply_with_quota
        await claude.send_request([make_user_message("Check the plan.")], "plan", key="sk-ant-oat01-dummy")
        provider.override = None

    return send_call


@pytest.fixture
def get_admin_json(daemon, http_client):
    """A function that requests `path` under /admin/, asserts the HTTP `status`, and returns the JSON body."""

    async def get_json(path, status=200, **query):
        async with http_client.get(
            f"{daemon.url}/admin/{path}", params=query, headers=daemon.admin_headers
        ) as response:
            assert response.status == status, await response.text()
            return await response.json()

    return get_json


@pytest.fixture
def backdate_calls(daemon):
    """A function that subtracts `seconds` from the start time of every recorded call."""

    def subtract_seconds(seconds):
        with closing(sqlite3.connect(daemon.state_directory.path / "acsd.db")) as db, db:
            db.execute("UPDATE calls SET started_at = started_at - ?", (seconds,))

    return subtract_seconds
