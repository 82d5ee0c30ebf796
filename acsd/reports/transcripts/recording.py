"""A recorded session as a tree of Chat Completions messages. Each model turn represents one call."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from acsd.spending.prices import Usage
from acsd.wire import codec
from acsd.wire.codec import Json

# A placeholder is sufficient, because all attachments have the same token count.
ATTACHMENT = {"type": "image_url", "image_url": {"url": ""}}


@dataclass(eq=False)
class Node:
    """A message in the tree. The path from the root to a node is a conversation history."""

    message: Json
    parent: "Node | None"
    timestamp: float | None = None
    is_manual_summary: bool = False  # the summary of a compaction that the user requested


@dataclass(eq=False)
class Turn:
    """One model call. Its prompt is the path from the root to `reply.parent`."""

    reply: Node
    model: str = ""
    thread: str = ""  # empty for the main agent, unique for each sub-agent
    id: str = ""  # the provider's id, used to detect duplicates in other files
    usage: Usage | None = None  # as reported by the provider
    is_side_call: bool = False  # billed, but not part of the history: a summary, or a reply that was aborted
    has_1h_ttl: bool = False

    def add_text(self, text: str) -> None:
        message = self.reply.message
        message["content"] = "\n".join(filter(None, [message["content"], _require_string(text)])) or None

    def add_reasoning(self, text: str, is_signed: bool) -> None:
        message = self.reply.message
        message["reasoning_content"] = message.get("reasoning_content", "") + _require_string(text)
        if is_signed:
            message["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "signed"}]

    def add_tool_call(self, call_id: str, name: str, arguments: object) -> None:
        text = arguments if isinstance(arguments, str) else codec.dumps(arguments).decode()
        tool_call = {
            "id": _require_string(call_id),
            "type": "function",
            "function": {"name": _require_string(name), "arguments": text},
        }
        self.reply.message.setdefault("tool_calls", []).append(tool_call)


@dataclass
class Recording:
    """A parsed session log. Each subclass parses one log format."""

    agent: ClassVar[str]
    client_name: ClassVar[str] = ""  # a `Client.name`
    has_dates: ClassVar[bool] = True  # False if its timestamps are only relative to each other

    turns: list[Turn] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    project: str = ""  # the agent's working directory
    lineage: set[str] = field(default_factory=set)  # if not empty, a turn's id is unique only among these sessions
    is_subscription: bool = False  # the log shows a sign-in, on which acsd neither refreshes nor changes the TTL
    is_proxied: bool = False  # the log names acsd as its provider
    has_client_edits: bool = False  # the log shows that the agent cleared old tool output

    @staticmethod
    def matches_record(record: Any) -> bool:
        """Return whether `record` occurs only in this log format."""
        raise NotImplementedError

    def add_record(self, record: Any) -> None:
        """Parse `record`. Raise ValueError if it is invalid.

        A missing or mistyped field may raise LookupError, TypeError or AttributeError instead.
        """
        raise NotImplementedError

    def finish(self, path: Path) -> None:
        """Complete the recording after the last record of the file `path`."""

    def report_unknown_kind(self, kind: str) -> None:
        """Note, once per `kind`, that such messages are skipped. A newer agent release may add kinds."""
        if (note := f"Messages of the unknown kind {kind!r} were skipped.") not in self.notes:
            self.notes.append(note)

    def begin_turn(self, parent: Node | None, timestamp: float | None, model: str, thread: str = "") -> Turn:
        turn = Turn(Node({"role": "assistant", "content": None}, parent, timestamp), _require_string(model), thread)
        self.turns.append(turn)
        return turn


def make_message(role: str, content: Any) -> Json:
    return {"role": role, "content": _convert_content(content)}


def make_tool_result(call_id: str, content: Any) -> Json:
    return {"role": "tool", "tool_call_id": _require_string(call_id), "content": _convert_content(content)}


def parse_timestamp(timestamp: str | None) -> float | None:
    """Convert an ISO 8601 `timestamp` to Unix time, assuming UTC if it has no offset. Return None if it is empty."""
    if not timestamp:
        return None
    parsed = datetime.fromisoformat(timestamp)
    return max(0, parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp())


def build_usage(uncached: int | None, output: int | None, read: int | None, written: int | None) -> Usage | None:
    """Return the usage with these token counts, or None if its input is zero."""
    input_tokens = (uncached or 0) + (read or 0) + (written or 0)
    return Usage(input_tokens, output or 0, read, written) if input_tokens else None


def _convert_content(content: Any) -> str | list[Json]:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [_convert_block(block) for block in content]
    return parts if ATTACHMENT in parts else "\n".join(part["text"] for part in parts)


def _convert_block(block: Json) -> Json:
    if "image" in block["type"] or block["type"] in ("document", "input_file"):
        return ATTACHMENT
    return {"type": "text", "text": _require_string(block["text"]) if "text" in block else codec.dumps(block).decode()}


def _require_string(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
