"""Parser for Codex's logs in ~/.codex/sessions, which list Responses API items in order."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acsd.reports.transcripts.recording import Node, Recording, Turn, make_message, make_tool_result, parse_timestamp
from acsd.shaping.clients import SUMMARY_PREFIXES
from acsd.spending.prices import Usage
from acsd.wire import codec
from acsd.wire.codec import Json, get_count, get_text, get_value

SUMMARY_PREFIX = next(prefix for prefix in SUMMARY_PREFIXES if prefix.startswith("Another language model"))
ARGUMENT_KEYS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "local_shell_call": "action",
    "tool_search_call": "arguments",
}
COMPACTION_ITEMS = ("compaction", "compaction_summary", "context_compaction")
# These are never sent, or hold no text. The size of additional_tools is inferred from the first call's usage.
SKIPPED_ITEMS = ("ghost_snapshot", "additional_tools", "configuration_update", "compaction_trigger", "other")
PROXY_PROVIDER = "acsd"


@dataclass
class CodexLog(Recording):
    agent = "Codex"
    client_name = "codex"

    _instructions: Node | None = None
    _last_node: Node | None = None
    _turn: Turn | None = None  # the turn whose items are being read
    _model: str = ""
    _subagent_start_ordinal: int | None = None  # the first record not copied from the parent agent
    _last_total_usage: object = None
    _rollback_nodes: list[Node | None] = field(default_factory=list)

    @staticmethod
    def matches_record(record: Any) -> bool:
        return get_text(record, "type") in ("session_meta", "response_item", "turn_context") and "payload" in record

    def add_record(self, record: Json) -> None:
        kind, payload = record["type"], record.get("payload")
        if self._subagent_start_ordinal is not None and record.get("ordinal") == self._subagent_start_ordinal:
            self.turns, self._turn = [], None  # the preceding turns are the parent agent's calls
        if kind == "session_meta":
            self._add_session_metadata(payload)
        elif kind == "turn_context":
            self._set_model(get_text(payload, "model"))
            self.project = self.project or get_text(payload, "cwd")
        elif kind == "response_item":
            self._add_item(record["payload"], parse_timestamp(record.get("timestamp")))
        elif kind == "compacted":
            self._add_compaction(record["payload"], parse_timestamp(record.get("timestamp")))
        elif get_text(payload, "type") == "token_count":
            self._add_usage(get_value(payload, "info"), parse_timestamp(record.get("timestamp")))
            self.is_subscription |= bool(get_value(payload, "rate_limits", "primary"))
        elif get_text(payload, "type") == "thread_rolled_back":
            for _ in range(min(get_count(payload, "num_turns") or 0, len(self._rollback_nodes))):
                self._last_node, self._turn = self._rollback_nodes.pop(), None

    def finish(self, path: Path) -> None:
        """Identify each turn by its content. A fork's log repeats its parent's turns with other timestamps."""
        for index, turn in enumerate(self.turns):
            content = codec.dumps(turn.reply.message) + repr(turn.usage or index).encode()
            turn.id = hashlib.sha256(content).hexdigest()
        self.lineage = self.lineage - {""} or {str(path)}

    def _set_model(self, model: str) -> None:
        """A log that starts midway names the model only after its first calls."""
        for turn in self.turns if not self._model else ():
            turn.model = model
        self._model = model or self._model

    def _add_session_metadata(self, session: object) -> None:
        """Read a session_meta payload. A fork's log has two: its own, then a copy of its parent's."""
        if not self.lineage:
            self.project = get_text(session, "cwd")
            self.is_proxied = get_text(session, "model_provider") == PROXY_PROVIDER
        parent_id = get_text(session, "source", "subagent", "thread_spawn", "parent_thread_id")
        self.lineage |= {get_text(session, "id"), get_text(session, "forked_from_id"), parent_id}
        if self._subagent_start_ordinal is None:
            self._subagent_start_ordinal = get_count(session, "subagent_history_start_ordinal")
        text = get_text(session, "base_instructions", "text") or get_text(session, "instructions")
        if text and self._last_node is None:
            self._last_node = self._instructions = Node(make_message("system", text), None)

    def _add_item(self, item: Json, timestamp: float | None) -> None:
        kind = item["type"]
        if kind == "message" and item["role"] != "assistant":
            if item["role"] == "user":
                self._rollback_nodes.append(self._last_node)
            self._append_message(make_message(item["role"], item["content"]), timestamp)
        elif kind == "agent_message":
            self._append_message(make_message("user", item["content"]), timestamp)
        elif kind == "tool_search_output":
            tools = codec.dumps(item.get("tools")).decode()
            self._append_message(make_tool_result(get_text(item, "call_id"), tools), timestamp)
        elif kind.endswith("_call_output"):
            output = item["output"]
            self._append_message(
                make_tool_result(item["call_id"], output.get("content") if isinstance(output, dict) else output),
                timestamp,
            )
        elif kind in COMPACTION_ITEMS:
            # The provider's summary is encrypted, so only the prefix is added.
            self._append_message(make_message("user", SUMMARY_PREFIX), timestamp)
        elif kind == "message":
            self._open_turn(timestamp).add_text("\n".join(get_text(part, "text") for part in item["content"]))
        elif kind == "reasoning":
            self._open_turn(timestamp).add_reasoning("", is_signed=bool(item.get("encrypted_content")))
        elif kind in ARGUMENT_KEYS:
            arguments = item[ARGUMENT_KEYS[kind]]
            call_arguments = {"input": arguments} if kind == "custom_tool_call" else arguments
            name = item.get("name") or ("shell" if kind == "local_shell_call" else kind.removesuffix("_call"))
            self._open_turn(timestamp).add_tool_call(get_text(item, "call_id"), name, call_arguments)
        elif kind.endswith("_call"):
            self._open_turn(timestamp)  # a tool that ran on the provider's server
        elif kind not in SKIPPED_ITEMS:
            self.report_unknown_kind(kind)

    def _add_compaction(self, payload: Json, timestamp: float | None) -> None:
        self._last_node, self._turn, self._rollback_nodes = self._instructions, None, []
        turn_count = len(self.turns)
        for item in payload.get("replacement_history") or []:
            self._add_item(item, timestamp)
        del self.turns[turn_count:]  # turns retained by the compaction are not new calls
        if self._last_node is self._instructions:
            summary = get_text(payload, "message")
            self._append_message(
                make_message("user", summary if summary.startswith(SUMMARY_PREFIX) else f"{SUMMARY_PREFIX}\n{summary}"),
                timestamp,
            )
        self._turn = None

    def _add_usage(self, info: object, timestamp: float | None) -> None:
        """End the current turn and record its usage. Ignore the repeats that Codex logs when rate limits change."""
        total_usage, counts = get_value(info, "total_token_usage"), get_value(info, "last_token_usage")
        if not info or (total_usage is not None and total_usage == self._last_total_usage):
            return
        self._last_total_usage, self._turn = total_usage, None
        if not (input_tokens := get_count(counts, "input_tokens")):
            return
        read, written = get_count(counts, "cached_input_tokens"), get_count(counts, "cache_write_input_tokens")
        usage = Usage(input_tokens, get_count(counts, "output_tokens") or 0, read, written)
        if self.turns and self.turns[-1].usage is None:
            self.turns[-1].usage = usage
        elif self.turns and usage != self.turns[-1].usage:
            turn = self.begin_turn(None, timestamp, self._model)  # a summary, whose items are not logged
            turn.usage, turn.is_side_call = usage, True

    def _append_message(self, message: Json, timestamp: float | None) -> None:
        self._last_node, self._turn = Node(message, self._last_node, timestamp), None

    def _open_turn(self, timestamp: float | None) -> Turn:
        if self._turn is None:
            self._turn = self.begin_turn(self._last_node, timestamp, self._model)
            self._last_node = self._turn.reply
        return self._turn
