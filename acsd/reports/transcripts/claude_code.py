"""Parser for Claude Code's logs in ~/.claude/projects. Each content block of a reply is a separate record."""

from dataclasses import dataclass, field, replace
from typing import Any

from acsd.reports.transcripts.recording import (
    Node,
    Recording,
    Turn,
    make_message,
    make_tool_result,
    parse_timestamp,
)
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value
from acsd.wire.usage import read_messages_usage

# The model name on messages that Claude Code generates locally, such as errors.
SYNTHETIC_MODEL = "<synthetic>"
IDENTIFYING_FIELDS = ("parentUuid", "leafUuid", "sessionId")


@dataclass
class _Thread:
    name: str
    last_node: Node | None = None
    turn: Turn | None = None
    is_manually_compacted: bool = False


@dataclass(frozen=True)
class _ThreadSnapshot:
    """The state of a thread after a record."""

    thread: _Thread
    last_node: Node | None
    turn: Turn | None


@dataclass
class ClaudeCodeLog(Recording):
    agent = "Claude Code"
    client_name = "claude-code"

    _main_thread: _Thread = field(default_factory=lambda: _Thread(""))
    _sub_agent_threads: dict[str, _Thread] = field(default_factory=dict)  # the latest of each agent id
    _snapshots: dict[str, _ThreadSnapshot] = field(default_factory=dict)

    @staticmethod
    def matches_record(record: Any) -> bool:
        return isinstance(record, dict) and "type" in record and not record.keys().isdisjoint(IDENTIFYING_FIELDS)

    def add_record(self, record: Json) -> None:
        uuid, kind = record.get("uuid"), record["type"]
        self.project = self.project or get_text(record, "cwd")
        self.has_client_edits |= record.get("subtype") == "microcompact_boundary" or bool(
            get_list(record, "message", "context_management", "applied_edits")
        )
        if uuid in self._snapshots or not (uuid or kind in ("user", "assistant")):
            return
        parent = self._snapshots.get(record.get("parentUuid") or record.get("logicalParentUuid") or "")
        thread = self._main_thread
        if record.get("isSidechain"):
            thread = self._find_sub_agent_thread(record, parent)
        if record.get("subtype") == "compact_boundary":
            thread.last_node, thread.is_manually_compacted = (
                None,
                get_text(record, "compactMetadata", "trigger") == "manual",
            )
        elif kind == "assistant" and record["message"].get("model") != SYNTHETIC_MODEL:
            self._add_reply(record, thread)
        elif kind == "user" and parent and parent.thread is thread and _is_rewind(record, parent):
            thread.last_node, thread.turn = parent.last_node, parent.turn
        elif kind == "user" and record.get("parentUuid", "") is None:
            thread.last_node = thread.turn = None
        if kind == "user":
            self._add_user_record(record, thread)
        is_metadata = kind not in ("user", "assistant") and record.get("subtype") != "compact_boundary"
        self._snapshots[record["uuid"]] = (
            parent if parent and is_metadata else _ThreadSnapshot(thread, thread.last_node, thread.turn)
        )

    def _find_sub_agent_thread(self, record: Json, parent: _ThreadSnapshot | None) -> _Thread:
        agent_id = get_text(record, "agentId")
        if parent and parent.thread is not self._main_thread:
            self._sub_agent_threads[agent_id] = parent.thread
        elif parent or not record.get("parentUuid") or agent_id not in self._sub_agent_threads:
            self._sub_agent_threads[agent_id] = _Thread(record["uuid"])
        return self._sub_agent_threads[agent_id]  # also for a record whose parent was on a corrupt line

    def _add_user_record(self, record: Json, thread: _Thread) -> None:
        content, timestamp = record["message"]["content"], parse_timestamp(record.get("timestamp"))
        results = _get_tool_results(record)
        for block in results:
            thread.last_node = Node(
                make_tool_result(block["tool_use_id"], block.get("content")), thread.last_node, timestamp
            )
        if user_content := [block for block in content if block not in results] if results else content:
            is_manual = thread.is_manually_compacted and bool(record.get("isCompactSummary"))
            thread.last_node = Node(make_message("user", user_content), thread.last_node, timestamp, is_manual)

    def _add_reply(self, record: Json, thread: _Thread) -> None:
        message, turn = record["message"], thread.turn
        if turn is None or not turn.id or turn.id != message.get("id"):
            turn = self.begin_turn(
                thread.last_node, parse_timestamp(record.get("timestamp")), get_text(message, "model"), thread.name
            )
            turn.id, thread.turn, thread.last_node = get_text(message, "id"), turn, turn.reply
        usage = message.get("usage")
        if (reported := read_messages_usage(message)) and reported.input:
            turn.usage = replace(reported, model="")  # priced as `turn.model`, or as the model that the user chose
        turn.has_1h_ttl = bool(get_count(usage, "cache_creation", "ephemeral_1h_input_tokens"))
        content = message["content"]
        for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if block["type"] == "text":
                turn.add_text(block["text"])
            elif block["type"] == "tool_use":
                turn.add_tool_call(block["id"], block["name"], block["input"])
            elif block["type"] in ("thinking", "redacted_thinking"):
                turn.add_reasoning(block.get("thinking", ""), is_signed=True)


def _get_tool_results(record: Json) -> list[Json]:
    content = get_value(record, "message", "content")
    return [block for block in content if block["type"] == "tool_result"] if isinstance(content, list) else []


def _is_rewind(record: Json, parent: _ThreadSnapshot) -> bool:
    """Return whether `record` is a user message whose parent is in an earlier turn, which indicates a rewind.

    Within one turn, parent links do not reflect message order.
    """
    return parent.turn is not parent.thread.turn and not _get_tool_results(record)
