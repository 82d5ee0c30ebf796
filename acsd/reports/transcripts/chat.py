"""Parser for Chat Completions messages: a request body, a JSON array, or one message per line.

A request body may also contain `times`, a timestamp in seconds for each message.
"""

from dataclasses import dataclass
from typing import Any

from acsd.reports.transcripts.recording import Node, Recording, Turn
from acsd.wire import DIALECTS, codec
from acsd.wire.codec import get_text, get_value

ROLES = ("system", "developer", "user", "assistant", "tool", "function")


@dataclass
class ChatLog(Recording):
    agent = "Chat Completions"
    has_dates = False

    _last_node: Node | None = None

    @staticmethod
    def matches_record(record: Any) -> bool:
        return isinstance(get_value(record, "messages"), list) or bool(
            get_text(record, "role") or get_text(record, 0, "role")
        )

    def add_record(self, record: Any) -> None:
        if get_text(record, "role"):
            self._add_message(record, "the message", None, "")
            return
        if self._last_node:
            raise ValueError("a second conversation begins here; use a separate file for each conversation")
        messages = record if isinstance(record, list) else record["messages"]
        times = get_value(record, "times") or [None] * len(messages)
        if len(times) != len(messages) or any(type(timestamp) not in (int, float, type(None)) for timestamp in times):
            raise ValueError(f"`times` must contain one number of seconds for each of the {len(messages)} messages")
        self.tools = list(get_value(record, "tools") or [])
        for index, (message, timestamp) in enumerate(zip(messages, times, strict=True)):
            self._add_message(message, f"`messages[{index}]`", timestamp, get_text(record, "model"))

    def _add_message(self, message: Any, label: str, timestamp: float | None, model: str) -> None:
        try:
            DIALECTS["chat"].read_message(codec.dumps(message), message)
        except ValueError as error:
            raise ValueError(f"{label} {error}") from None
        if message["role"] not in ROLES:
            raise ValueError(f"{label} has the role {message['role']!r}; expected one of {', '.join(ROLES)}")
        parts = message["content"] if isinstance(message.get("content"), list) else []
        if any(get_text(part, "type") in ("tool_use", "tool_result") for part in parts):
            raise ValueError(f"{label} is in Anthropic's Messages API format; expected Chat Completions")
        self._last_node = Node(message, self._last_node, timestamp)
        if message["role"] == "assistant":
            self.turns.append(Turn(self._last_node, model))
