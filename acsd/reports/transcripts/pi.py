"""Parser for the logs of pi and OpenClaw. Entries form a tree, or a list in format version 1."""

from dataclasses import dataclass, field, replace
from typing import Any

from acsd.reports.transcripts.recording import (
    Node,
    Recording,
    build_usage,
    make_message,
    make_tool_result,
    parse_timestamp,
)
from acsd.shaping.clients import SUMMARY_PREFIXES
from acsd.wire.codec import Json, get_count, get_text

SUMMARY_PREFIX = next(prefix for prefix in SUMMARY_PREFIXES if prefix.startswith("The conversation history before"))
# pi omits replies with these stop reasons from later prompts.
FAILED_STOP_REASONS = ("error", "aborted")
# OpenClaw logs delivered and injected messages as replies of this provider. They are not calls.
LOCAL_PROVIDER = "openclaw"
LOCAL_MODELS = ("delivery-mirror", "gateway-injected")
USER_ROLES = ("user", "custom", "hookMessage")


@dataclass
class PiLog(Recording):
    agent = "pi"
    client_name = "pi"

    _last_node: Node | None = None
    _entry_count: int = 0
    # The last node before and after each entry, keyed by the entry's id, or by its index if it has no id.
    _node_before: dict[object, Node | None] = field(default_factory=dict)
    _node_after: dict[object, Node | None] = field(default_factory=dict)
    _originals: dict[Node, Node] = field(default_factory=dict)  # maps a node copied by a compaction to its original

    @staticmethod
    def matches_record(record: Any) -> bool:
        kind = get_text(record, "type")
        return (kind == "session" and "cwd" in record) or (kind == "message" and "parentId" in record)

    def add_record(self, record: Json) -> None:
        kind, timestamp = record["type"], parse_timestamp(record.get("timestamp"))
        key, self._entry_count = record.get("id", self._entry_count), self._entry_count + 1
        self.project = self.project or get_text(record, "cwd")
        if "parentId" in record:
            # An unknown parent was on a corrupt line, and is most likely the previous entry.
            self._last_node = self._node_after.get(record["parentId"], record["parentId"] and self._last_node) or None
        self._node_before[key] = self._last_node
        if kind == "message":
            self._add_message(record["message"], timestamp)
        elif kind == "compaction":
            self._add_compaction(record, timestamp)
        elif kind in ("branch_summary", "custom_message"):
            self._last_node = Node(
                make_message("user", record.get("summary") or record["content"]), self._last_node, timestamp
            )
        self._node_after[key] = self._last_node

    def _add_message(self, message: Json, timestamp: float | None) -> None:
        role = message["role"]
        if role == "toolResult":
            self._last_node = Node(
                make_tool_result(message["toolCallId"], message["content"]), self._last_node, timestamp
            )
        elif role == "assistant":
            if message.get("provider") != LOCAL_PROVIDER and message.get("model") not in LOCAL_MODELS:
                self._add_reply(message, timestamp)
        elif role == "bashExecution":
            if not message.get("excludeFromContext"):
                self._last_node = Node(
                    make_message("user", f"{message['command']}\n{message['output']}"), self._last_node, timestamp
                )
        elif role in USER_ROLES:
            self._last_node = Node(make_message("user", message["content"]), self._last_node, timestamp)
        elif role != "system":  # the size of the system text is inferred from the first call's usage
            self.report_unknown_kind(role)

    def _add_reply(self, message: Json, timestamp: float | None) -> None:
        counts = (get_count(message, "usage", name) for name in ("input", "output", "cacheRead", "cacheWrite"))
        usage, has_failed = build_usage(*counts), message.get("stopReason") in FAILED_STOP_REASONS
        if has_failed and not usage:
            return
        turn = self.begin_turn(self._last_node, timestamp, get_text(message, "model"))
        turn.id = f"{turn.model} {message['timestamp']}" if "timestamp" in message else ""
        if usage and (long_write_tokens := get_count(message, "usage", "cacheWrite1h")):
            usage, turn.has_1h_ttl = replace(usage, cache_write_1h=long_write_tokens), True
        turn.usage, turn.is_side_call = usage, has_failed
        self.is_subscription |= message.get("provider") == "openai-codex"
        if has_failed:
            return
        self._last_node = turn.reply
        for block in message["content"]:
            if block["type"] == "text":
                turn.add_text(block["text"])
            elif block["type"] == "toolCall":
                turn.add_tool_call(block["id"], block["name"], block["arguments"])
            elif block["type"] == "thinking":
                turn.add_reasoning(block["thinking"], is_signed=bool(block.get("thinkingSignature")))

    def _add_compaction(self, record: Json, timestamp: float | None) -> None:
        """Start a new history with the summary, followed by copies of the messages that the compaction retained."""
        first_retained_key = record.get("firstKeptEntryId", record.get("firstKeptEntryIndex"))
        boundary_node, retained_nodes, node = (
            self._node_before.get(first_retained_key, self._last_node),
            [],
            self._last_node,
        )
        while node and node.parent and boundary_node not in (node, self._originals.get(node)):
            retained_nodes.append(node)
            node = node.parent
        self._last_node = Node(make_message("user", f"{SUMMARY_PREFIX}\n\n{record['summary']}"), None, timestamp)
        for node in reversed(retained_nodes):
            self._last_node = replace(node, parent=self._last_node, timestamp=timestamp)
            self._originals[self._last_node] = self._originals.get(node, node)
