"""Search results as plain text. The MCP `search` tool sends the same text to the model."""

from typing import Any

from acsd.cli.output import format_timestamp
from acsd.escaping import escape_unprintable


def format_search_results(result: dict[str, Any]) -> str:
    """Format each hit in `result` as a heading and a snippet, and add a note if the index is incomplete."""
    lines = []
    for hit in result["hits"]:
        heading = f"{hit['id']}  line {hit['line']}  {hit['role']}  {format_timestamp(hit['time'])}  {hit['session']}"
        lines += [heading, f"    {hit['snippet']}"]
    lines = lines or ["Nothing matches. Every word must be there, so fewer may find more."]
    if not result["complete"]:
        lines.append("The index is still being built, so some matches may be missing.")
    return "\n".join(map(escape_unprintable, lines))
