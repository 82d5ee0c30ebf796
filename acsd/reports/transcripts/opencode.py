"""Parser for a session of opencode 1 or 2, from `opencode export` or from its database."""

from dataclasses import dataclass
from typing import Any

from acsd.reports.transcripts.recording import Node, Recording, build_usage, make_message, make_tool_result
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value

SUMMARY_PROMPT = "What did we do so far?"
IMAGE_PART = {"type": "image"}


@dataclass
class OpencodeLog(Recording):
    agent = "opencode"
    client_name = "opencode"

    _last_node: Node | None = None

    @staticmethod
    def matches_record(record: Any) -> bool:
        return bool(get_text(record, "info", "id")) and isinstance(get_value(record, "messages"), list)

    def add_record(self, record: Json) -> None:
        self.project = get_text(record, "info", "directory") or get_text(record, "info", "location", "directory")
        self._last_node = None
        for message in record["messages"]:
            # Version 1 has `info` and `parts`. Version 2 has the fields and `content` in one object.
            info = get_value(message, "info") or message
            parts = get_list(message, "parts") or get_list(message, "content")
            milliseconds, kind = get_count(info, "time", "created"), get_text(info, "role") or get_text(info, "type")
            timestamp = None if milliseconds is None else milliseconds / 1000
            if kind == "assistant":
                self._add_reply(info, parts, timestamp)
            elif kind == "compaction" and (summary := get_text(info, "summary")):
                self._restart_history(f"{summary}\n{get_text(info, 'recent')}", timestamp)
            elif blocks := _list_user_blocks(info, parts):
                self._last_node = Node(make_message("user", blocks), self._last_node, timestamp)

    def _add_reply(self, info: Json, parts: list[Any], timestamp: float | None) -> None:
        """Add one turn for each step of a message. Early releases kept a whole tool loop in one message."""
        model, steps = get_text(info, "modelID") or get_text(info, "model", "id"), _split_steps(parts)
        for index, step in enumerate(steps):
            tokens = get_value(step[-1] if len(steps) > 1 else info, "tokens")
            turn = self.begin_turn(self._last_node, timestamp, model)
            turn.usage = build_usage(
                get_count(tokens, "input"),
                (get_count(tokens, "output") or 0) + (get_count(tokens, "reasoning") or 0),
                get_count(tokens, "cache", "read"),
                get_count(tokens, "cache", "write"),
            )
            # A fork copies messages under new ids.
            turn.id, self._last_node = f"{timestamp} {index} {turn.usage}" if timestamp else "", turn.reply
            for part in step:
                kind = get_text(part, "type")
                if kind == "text":
                    turn.add_text(get_text(part, "text"))
                elif kind == "reasoning":
                    turn.add_reasoning(
                        get_text(part, "text"), is_signed=bool(part.get("metadata") or part.get("state"))
                    )
                elif kind == "tool":
                    call_id, state = get_text(part, "callID") or get_text(part, "id"), part.get("state")
                    name = get_text(part, "tool") or get_text(part, "name")
                    turn.add_tool_call(call_id, name, get_value(state, "input") or {})
                    self._last_node = Node(make_tool_result(call_id, _get_tool_output(state)), self._last_node)
                    self.has_client_edits |= bool(
                        get_value(state, "time", "compacted") or get_value(part, "time", "pruned")
                    )
            if info.get("summary") is True and turn.reply.message["content"]:
                turn.is_side_call = True
                self._restart_history(turn.reply.message["content"], timestamp)

    def _restart_history(self, summary: str, timestamp: float | None) -> None:
        prompt_node = Node(make_message("user", SUMMARY_PROMPT), None, timestamp)
        self._last_node = Node(make_message("assistant", summary), prompt_node, timestamp)


def _split_steps(parts: list[Any]) -> list[list[Any]]:
    steps: list[list[Any]] = [[]]
    for part in parts:
        steps[-1].append(part)
        if get_text(part, "type") == "step-finish":
            steps.append([])
    return steps[:-1] if len(steps) > 2 else [parts]


def _list_user_blocks(info: Json, parts: list[Any]) -> list[Json]:
    texts = [get_text(info, "text"), *(get_text(part, "text") for part in parts if not get_value(part, "ignored"))]
    files = [part for part in (*parts, *get_list(info, "files")) if get_text(part, "mime").startswith("image/")]
    return [*({"type": "text", "text": text} for text in texts if text), *[IMAGE_PART] * len(files)]


def _get_tool_output(state: object) -> str:
    content = "\n".join(get_text(part, "text") for part in get_list(state, "content"))
    return get_text(state, "output") or content or get_text(state, "error") or get_text(state, "error", "message")
