"""The tools of `acsd mcp`. Their docstrings are sent to the model in every prompt, so they are kept short.

No tool changes a budget, deletes history or lets the agent widen its search scope.
"""

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ImageContent, TextContent, ToolAnnotations
from pydantic import Field

from acsd import __version__
from acsd.cli.daemon_client import run_operation
from acsd.cli.options import get_working_directory
from acsd.cli.views.search import format_search_results
from acsd.errors import UserError

MAX_AUDIT_ROWS = 50
# About 10,000 tokens. Clients truncate or reject a tool result that is much longer.
MAX_ANSWER_BYTES = 40_000
MAX_MATCHING_LINE_CHARS = 1000
MAX_IMAGE_CHARS = 5 << 20  # of base64, for all images of one answer

_DATA_URL = re.compile(r"data:(image/[\w.+-]+);base64,(.*)", re.DOTALL)

P = ParamSpec("P")
T = TypeVar("T")


def create_server(run_id: str, session: str | None) -> MCPServer:
    """Return an MCP server scoped to `session`, or else to the conversation that is calling in run `run_id`."""
    scope = {"run_id": run_id, "session": session, "directory": get_working_directory()}

    def search_history(query: str, limit: Annotated[int, Field(ge=1, le=50)] = 8, stub_id: str = "") -> str:
        """Search this conversation's whole history, archived parts included, for words, "phrases" or prefixes*.
        Each result has an id and a line for recall. Give stub_id only if asked to."""
        result = run_operation("own_search", text=query, most=limit, stub_id=stub_id, **scope)
        return _format_answer(format_search_results(result), "search")

    def get_session_state(stub_id: str = "") -> str:
        """This conversation's size in tokens, how much of it is archived, and its trims."""
        return _format_answer(json.dumps(run_operation("own_state", stub_id=stub_id, **scope)["state"]), "state")

    server = MCPServer("acsd", version=__version__, log_level="WARNING")
    tools: dict[str, Callable[..., Any]] = {
        "recall": recall_message,
        "search": search_history,
        "session_state": get_session_state,
        "budget_status": get_budget_status,
        "spending_audit": get_spending_audit,
        "cache_stats": get_cache_stats,
        "cache_clear": clear_cache,
    }
    for name, tool in tools.items():
        server.tool(
            name=name,
            description=" ".join(str(tool.__doc__).split()),
            annotations=ToolAnnotations(read_only_hint=tool is not clear_cache, open_world_hint=False),
            # Claude Code defers loading MCP tools, and a stub can only refer to a tool that is in the request.
            meta={"anthropic/alwaysLoad": True} if tool is recall_message else None,
            structured_output=False,
        )(_convert_user_errors(tool))
    return server


def recall_message(
    id: str, lines: str = "", grep: str = "", offset: Annotated[int, Field(ge=0)] = 0
) -> list[TextContent | ImageContent]:
    """Get back the exact original that an acsd stub or search result names by its id. For a long one,
    give lines ("10:40") or grep (plain text, any case). offset skips characters of the answer."""
    result = run_operation(
        "recall", recall_id=id, lines=lines, grep=grep, with_message=not offset, max_line_chars=MAX_MATCHING_LINE_CHARS
    )
    total_chars = len(result["text"])
    if offset and offset >= total_chars:
        raise UserError(f"offset is {offset}, but the answer has only {total_chars} characters")
    text = _cut_to_answer_size(result["text"][offset:])
    notes = []
    if (end := offset + len(text)) < total_chars:
        notes.append(f"[Cut at character {end} of {total_chars}. For the rest, repeat this call with offset={end}.]")
    images, remaining_chars = [], MAX_IMAGE_CHARS
    for image in _extract_images(result.get("message")):
        if (remaining_chars := remaining_chars - len(image.data)) < 0:
            notes.append(f"[Images are left out for their size. `acsd recall {result['id']} --json` prints them.]")
            break
        images.append(image)
    texts = [text.encode(errors="backslashreplace").decode(), *notes]
    return [*(TextContent(type="text", text=text) for text in texts), *images]


def get_budget_status() -> str:
    """The user's spending limits, and how much of each is used."""
    return _format_answer(json.dumps(run_operation("budget")), "budget --json")


def get_spending_audit(
    by: Literal["day", "model", "session", "lane", "task"] = "model", days: Annotated[float, Field(gt=0)] = 1
) -> str:
    """Calls, tokens, cost and savings of the last days."""
    usage = run_operation("usage", by=by, since=max(0, time.time() - 86_400 * days))
    rows = sorted(usage["rows"], key=lambda row: -(row["costUsd"] or 0))
    audit = usage | {"rows": rows[:MAX_AUDIT_ROWS], "rowsLeftOut": len(rows[MAX_AUDIT_ROWS:])}
    command = f"usage --by {by} --json"
    return _format_answer(json.dumps(audit | ({"allRows": f"acsd {command}"} if audit["rowsLeftOut"] else {})), command)


def get_cache_stats() -> str:
    """What acsd's reply cache holds, its hit rate and its savings."""
    return json.dumps(run_operation("cache_stats"))


def clear_cache() -> str:
    """Empty acsd's reply cache, so that repeated requests reach the model again."""
    return json.dumps(run_operation("cache_clear"))


def _cut_to_answer_size(text: str) -> str:
    """Return the longest prefix of `text` that has at most MAX_ANSWER_BYTES."""
    prefix = text[:MAX_ANSWER_BYTES].encode(errors="replace")[:MAX_ANSWER_BYTES]
    return text[: len(prefix.decode(errors="ignore"))]


def _format_answer(text: str, command: str) -> str:
    """Return `text`, or its start and the `command` that prints all of it."""
    prefix = _cut_to_answer_size(text)
    return text if prefix == text else f"{prefix}\n[Cut for its size. `acsd {command}` prints all of it.]"


def _extract_images(value: object) -> Iterator[ImageContent]:
    """Yield the inline images in `value`. Every API encodes them as a data URL, or as `data` with `media_type`."""
    if isinstance(value, list):
        for item in value:
            yield from _extract_images(item)
    elif isinstance(value, dict):
        if str(value.get("media_type")).startswith("image/") and isinstance(value.get("data"), str):
            yield ImageContent(type="image", data=value["data"], mime_type=value["media_type"])
        for key, item in value.items():
            if key in ("url", "image_url") and isinstance(item, str) and (match := _DATA_URL.fullmatch(item)):
                yield ImageContent(type="image", data=match[2], mime_type=match[1])
            yield from _extract_images(item)


def _convert_user_errors(tool: Callable[P, T]) -> Callable[P, T]:
    """Wrap `tool` to reraise UserError as ToolError, the only exception whose message the SDK sends to the model."""

    @wraps(tool)
    def call_tool(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return tool(*args, **kwargs)
        except UserError as error:
            raise ToolError(str(error)) from None

    return call_tool
