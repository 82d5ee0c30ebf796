"""Helpers for the tests of recall, search and deletion."""

import json
import re

from tests.support.messages import make_session, make_tool_call, make_tool_result, make_tool_turns

LOW_WATERLINE = """[waterline]
policy = "fixed"
trim_trigger_tokens = 12000
trim_target_tokens = 11000
recent_full_tokens = 3000
archive_qa_tokens = 6000
"""
FILLER = "".join(f"checked unit {number} and found it sound\n" for number in range(150))


def make_session_with_old_output(text, tag="a"):
    """Return a conversation that exceeds `LOW_WATERLINE` and whose first tool result is `text`."""
    return [
        *make_session("Mend the build.", tag, 0),
        make_tool_call(f"{tag}old"),
        make_tool_result(f"{tag}old", text),
        *make_tool_turns(tag, 24, 500),
    ]


def get_first_stub_id(upstream_request):
    return re.search(r"\b[0-9a-f]{10}\b", next(m["content"] for m in upstream_request.messages if m["role"] == "tool"))[
        0
    ]


async def run_operation(agent, operation, status=200, **arguments):
    """Run a history `operation` through the admin route, which is faster than starting the CLI.

    Assert that the response has `status`. Return its JSON body for status 200, and its error message otherwise.
    """
    url, query = f"{agent.daemon.url}/admin/history/{operation}", {"with": json.dumps(arguments)}
    async with agent.http_client.post(url, params=query, headers=agent.daemon.admin_headers) as response:
        body = await response.json()
    assert response.status == status, body
    return body if status == 200 else body["error"]["message"]


async def search_snippets(agent, text, operation="search", **arguments):
    return [hit["snippet"] for hit in (await run_operation(agent, operation, text=text, most=10, **arguments))["hits"]]


def find_files_containing(daemon, text, pattern="*"):
    """Return the names of the files in the state directory that match `pattern` and contain `text`."""
    return [
        path.name
        for path in daemon.state_directory.path.rglob(pattern)
        if path.is_file() and text.encode() in path.read_bytes()
    ]
