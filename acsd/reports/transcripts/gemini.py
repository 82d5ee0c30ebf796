"""Parser for Gemini CLI's logs in ~/.gemini/tmp/*/chats: a JSON document, or JSON Lines that update messages by id."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acsd.reports.transcripts.recording import Node, Recording, Turn, make_message, make_tool_result, parse_timestamp
from acsd.spending.prices import Usage
from acsd.wire import codec
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value

PROJECT_FILE = ".project_root"
MASKED_OUTPUT_TAG = b"<tool_output_masked>"
MESSAGE_TYPES = ("user", "gemini")


@dataclass(eq=False)
class _Message:
    """The latest version of a message, and the message before it."""

    record: Json
    previous: "_Message | None"
    original: "_Message | None" = None  # set for a copy, which an edit of the history made
    nodes: list[Node] = field(default_factory=list)  # its own; the last is the parent of the next message's
    last_node: Node | None = None


@dataclass
class GeminiLog(Recording):
    agent = "Gemini CLI"
    client_name = "gemini-cli"

    _messages: list[_Message] = field(default_factory=list)
    _originals: dict[str, _Message] = field(default_factory=dict)  # by id
    _history: dict[str, _Message] = field(default_factory=dict)  # the current branch, by id

    @staticmethod
    def matches_record(record: Any) -> bool:
        if kind := get_text(record, "type"):
            return kind == "gemini"
        return bool(get_text(record, "sessionId")) and ("projectHash" in record or "messages" in record)

    def add_record(self, record: Json) -> None:
        if "$rewindTo" in record:
            ids = list(self._history)
            self._set_history(ids[: ids.index(record["$rewindTo"])] if record["$rewindTo"] in ids else [])
        elif patch := record.get("$patch"):
            removed_ids, ordered_ids = set(get_list(patch, "removeIds")), dict.fromkeys(get_list(patch, "orderIds"))
            if removed_ids or ordered_ids:
                ids = [*(key for key in self._history if key not in ordered_ids), *ordered_ids]
                self._set_history([key for key in ids if key in self._history and key not in removed_ids])
            self.has_client_edits |= MASKED_OUTPUT_TAG in codec.dumps(patch)
        elif (messages := record.get("$set", record).get("messages")) is not None:
            for message in messages:
                self._add_message(message)
            self._set_history([message["id"] for message in messages if message.get("id") in self._originals])
        else:
            self._add_message(record)

    def finish(self, path: Path) -> None:
        answered_ids: set[str] = set()
        for message in self._messages:
            parent = message.previous.last_node if message.previous else None
            if message.original:
                for node in message.original.nodes:
                    parent = Node(node.message, parent, node.timestamp)
            else:
                message.nodes = self._build_nodes(message.record, parent, answered_ids)
            message.last_node = message.nodes[-1] if message.nodes else parent
        for directory in path.absolute().parents[:3]:
            with suppress(OSError):
                self.project = self.project or (directory / PROJECT_FILE).read_text(errors="replace").strip()

    def _add_message(self, record: Json) -> None:
        if record.get("type") not in MESSAGE_TYPES:
            return
        parse_timestamp(record.get("timestamp"))  # an invalid one must fail here, where the line can be skipped
        if original := self._originals.get(record["id"]):
            original.record = original.record | {key: value for key, value in record.items() if value}
            return
        message = _Message(record, next(reversed(self._history.values()), None))
        self._originals[record["id"]] = self._history[record["id"]] = message
        self._messages.append(message)

    def _set_history(self, ids: list[str]) -> None:
        """Make `ids` the current branch. The messages after the first difference are copied."""
        old_history, previous = self._history, None
        self._history = {}
        for key in ids:
            message = old_history.get(key)
            if message is None or message.previous is not previous:
                self._messages.append(message := _Message({}, previous, self._originals[key]))
            self._history[key] = previous = message

    def _build_nodes(self, record: Json, parent: Node | None, answered_ids: set[str]) -> list[Node]:
        """Return the nodes of `record`. A tool result may be logged both with its call and as a user message."""
        timestamp, content, nodes = parse_timestamp(record.get("timestamp")), record.get("content"), list[Node]()
        parts = content if isinstance(content, list) else [content]
        text = "\n".join(filter(None, (part if isinstance(part, str) else get_text(part, "text") for part in parts)))
        if record["type"] == "gemini":
            nodes.append(self._add_turn(record, text, parent, timestamp).reply)
            parts = [part for call in get_list(record, "toolCalls") for part in _list_result_parts(call)]
        for response in filter(None, (get_value(part, "functionResponse") for part in parts)):
            if (call_id := get_text(response, "id")) not in answered_ids or not call_id:
                answered_ids.add(call_id)
                output = (
                    get_text(response, "response", "output") or codec.dumps(get_value(response, "response")).decode()
                )
                nodes.append(Node(make_tool_result(call_id, output), nodes[-1] if nodes else parent, timestamp))
        if record["type"] == "user" and text:
            nodes.append(Node(make_message("user", text), nodes[-1] if nodes else parent, timestamp))
        return nodes

    def _add_turn(self, record: Json, text: str, parent: Node | None, timestamp: float | None) -> Turn:
        turn, tokens = self.begin_turn(parent, timestamp, get_text(record, "model")), record.get("tokens")
        turn.id = f"{record['id']} {timestamp}" if timestamp else ""
        turn.add_text(text)
        for call in get_list(record, "toolCalls"):
            turn.add_tool_call(get_text(call, "id"), get_text(call, "name"), get_value(call, "args") or {})
        if input_tokens := get_count(tokens, "input"):
            output_tokens = (get_count(tokens, "output") or 0) + (get_count(tokens, "thoughts") or 0)
            turn.usage = Usage(
                input_tokens + (get_count(tokens, "tool") or 0), output_tokens, get_count(tokens, "cached")
            )
        return turn


def _list_result_parts(call: object) -> list[Json]:
    """Return the result of the tool `call` as one `functionResponse` part with the call's id, if it has a result."""
    result = get_value(call, "result")
    response = get_value(result, 0, "functionResponse", "response") or {"output": result}
    return [{"functionResponse": {"id": get_text(call, "id"), "response": response}}] if result else []
