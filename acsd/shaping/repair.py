"""Ensures that every tool call is directly followed by exactly one result. Repairs are deterministic.

What a provider accepts is left in place: asynchronous calls, further results, and items of unknown types.
"""

import hashlib
import json
import re
from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from itertools import count, takewhile

from propcache.api import cached_property

from acsd.shaping import clients
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import MessageState, SentMessage
from acsd.shaping.entry import INVALID_JSON, Entry, Role, ToolCall, normalize_call_id

NO_RESULT = "[No result was recorded for this call. Its outcome is unknown.]"
LATE_RESULT = "[The result of an earlier call has arrived. It stands above, directly after that call.]"
MAX_SEARCHED_MESSAGES = 200

ResultLookup = Callable[[SentMessage, str], Entry | None]


def repair_tool_calls(
    sent_messages: list[SentMessage],
    context: ShapingContext,
    repaired_count: int = 0,
    find_result: ResultLookup = lambda turn, call_id: None,
    sent_ids: Container[str] | None = None,
) -> tuple[list[SentMessage], list[str]]:
    """Return the repaired messages and a description of each repair.

    The first `repaired_count` messages are already valid. `find_result` returns the result that an earlier request
    contained for a turn and call id. `sent_ids` is a superset of the call ids in the valid messages, and avoids
    scanning them.
    """
    start = next(
        (index for index in reversed(range(repaired_count)) if sent_messages[index].entry.role is Role.MODEL), 0
    )
    new_ids = [call.id for message in sent_messages[repaired_count:] for call in message.entry.calls]
    may_have_duplicate_ids = sent_ids is None or any(call_id in sent_ids for call_id in new_ids)
    builder = _ChainBuilder(sent_messages, start, context, find_result, may_have_duplicate_ids)
    for index in range(start, len(sent_messages)):
        builder.add_input(index)
    builder.close_turn()
    return builder.messages, builder.repairs


def select_reasoning_field(sent_messages: Iterable[SentMessage], context: ShapingContext) -> str:
    """Return the reasoning field for a synthetic turn: that of the other turns, or else the provider's required one."""
    return next(
        (message.entry.reasoning_field for message in sent_messages if message.entry.reasoning_field),
        context.reasoning_field,
    )


def collect_call_ids(sent_messages: Iterable[SentMessage]) -> set[str]:
    return {call.id for message in sent_messages for call in message.entry.calls}


def generate_call_id(seed: str, used_ids: set[str]) -> str:
    """Derive an id that is not in `used_ids` from `seed`. Every provider accepts nine alphanumeric characters."""
    ids = (hashlib.sha256(f"{n} {seed!r}".encode()).hexdigest()[:9] for n in count())
    return next(call_id for call_id in ids if call_id not in used_ids)


class _ChainBuilder:
    """Builds a list of messages in which calls and results are paired, one message at a time."""

    def __init__(
        self,
        sent_messages: list[SentMessage],
        start: int,
        context: ShapingContext,
        find_result: ResultLookup,
        may_have_duplicate_ids: bool,
    ) -> None:
        self.messages = sent_messages[:start]
        self.repairs: list[str] = []
        self._input_messages, self._context, self._find_result = sent_messages, context, find_result
        self._used_ids = collect_call_ids(self.messages) if may_have_duplicate_ids else set()
        self._has_all_ids = may_have_duplicate_ids
        self._turn: SentMessage | None = None
        self._pending_calls: list[tuple[ToolCall, str]] = []

    def add_input(self, index: int) -> None:
        message = self._input_messages[index]
        if message.entry.role is Role.RESULT:
            self._add_result(message)
            return
        if self._pending_calls:
            self._release_answered_calls(index)
        self.close_turn()
        if message.entry.calls:
            calls = tuple(map(self._repair_call, message.entry.calls))
            if calls != message.entry.calls:
                message = replace(message, entry=self._context.editor.replace_calls(message.entry, calls))
            self._turn, self._pending_calls = message, _zip_client_ids(message)
        self.messages.append(message)

    def _release_answered_calls(self, index: int) -> None:
        """Stop waiting for the calls that the input from `index` answers in a way that the provider accepts."""
        end_roles = (Role.USER,) if self._context.editor.pairs_by_id else (Role.MODEL, Role.RESULT)
        entries = [message.entry for message in self._input_messages[index : index + MAX_SEARCHED_MESSAGES]]
        entries = list(takewhile(lambda entry: entry.role not in end_roles, entries))
        self._pending_calls = [pair for pair in self._pending_calls if not _contains_result(entries, pair[1])]

    def _add_result(self, message: SentMessage) -> None:
        if call_pair := _find_answered_call(self._pending_calls, message.entry.call_id):
            self._pending_calls.remove(call_pair)
            self.messages.append(self._bind_result(message, call_pair[0]))
        elif self._add_late_result(message):
            # Fill the original position of a moved result, or the prompt could end with a model turn.
            if self.messages[-1].entry.role is Role.MODEL and all(call.is_async for call, _ in self._pending_calls):
                notice = self._context.editor.make_user_message(LATE_RESULT)
                self.messages.append(SentMessage(notice, message.position, state=MessageState.SYNTHETIC))
        elif message.entry.has_unknown_type or any(
            _has_unknown_part(earlier.entry, message.entry.call_id)
            for earlier in self.messages[-MAX_SEARCHED_MESSAGES:]
        ):
            self.messages.append(message)
        else:
            self.repairs.append(f"tool result {message.entry.call_id} has no matching call")
            self.close_turn()
            self._load_all_ids()
            call = self._repair_call(
                ToolCall(message.entry.call_id, message.entry.name or "unknown_tool", "{}", message.entry.freeform)
            )
            turn = self._context.editor.make_turn("", [call], self._reasoning_field)
            self.messages += [
                SentMessage(turn, message.position, state=MessageState.SYNTHETIC),
                self._bind_result(message, call),
            ]

    def close_turn(self) -> None:
        """Add a recorded or placeholder result for each unanswered call of the current turn."""
        for call, client_id in self._pending_calls:
            assert self._turn
            if call.is_async:
                continue
            self.repairs.append(f"tool call {client_id} has no result")
            recorded_result = self._find_result(self._turn, client_id)
            entry = recorded_result or self._context.editor.make_result(call, NO_RESULT)
            placeholder = SentMessage(
                entry,
                self._turn.position,
                recorded_result,
                MessageState.PLACEHOLDER,
                has_external_text=recorded_result is not None,
            )
            # Insert a restored result at its original index, which follows the order of the calls.
            first_result_index = len(self.messages) - sum(1 for _ in takewhile(_is_result, reversed(self.messages)))
            result_index = (
                first_result_index + self._turn.entry.calls.index(call) if recorded_result else len(self.messages)
            )
            self.messages.insert(result_index, self._bind_result(placeholder, call))
        self._pending_calls = []

    def _add_late_result(self, late_result: SentMessage) -> bool:
        """Pair `late_result` with the nearest call that has its id, and return whether that was possible.

        It replaces a placeholder, stays in place if the provider accepts it there, or is dropped as a duplicate.
        """
        if normalize_call_id(late_result.entry.call_id) not in self._all_call_ids:
            return False
        result_indexes: dict[str, int] = {}
        is_last_turn = True
        for index in reversed(range(len(self.messages))):
            message = self.messages[index]
            if message.entry.role is Role.RESULT:
                result_indexes.setdefault(message.entry.call_id, index)
            elif call_pair := _find_answered_call(_zip_client_ids(message), late_result.entry.call_id):
                call, result_index = call_pair[0], result_indexes.get(call_pair[0].id)
                if result_index is None or call.is_async or self.messages[result_index].entry.is_interim:
                    self.messages.append(self._bind_result(late_result, call))
                    return True
                existing = self.messages[result_index]
                existing_text = (existing.source or existing.entry).text
                is_client_placeholder = (
                    is_last_turn
                    and clients.is_placeholder_result(existing_text)
                    and existing_text != late_result.entry.text
                )
                if existing.state is MessageState.PLACEHOLDER or is_client_placeholder:
                    self.repairs.append(f"tool result {late_result.entry.call_id} is out of order")
                    self.messages[result_index] = self._bind_result(late_result, call)
                    return True
                if self._context.editor.pairs_by_id:
                    self.messages.append(self._bind_result(late_result, call))
                    return True
                return (
                    existing_text == late_result.entry.text
                    and (existing.source or existing.entry).rest == late_result.entry.rest
                )
            is_last_turn = is_last_turn and not message.is_turn
        return False

    @cached_property
    def _all_call_ids(self) -> set[str]:
        """The normalized ids of all calls, both as sent and as the client wrote them."""
        entries = (entry for message in self._input_messages for entry in (message.entry, message.source) if entry)
        return {normalize_call_id(call.id) for entry in entries for call in entry.calls}

    @cached_property
    def _reasoning_field(self) -> str:
        return select_reasoning_field(self._input_messages, self._context)

    def _load_all_ids(self) -> None:
        if not self._has_all_ids:
            self._used_ids |= collect_call_ids(self.messages)
            self._has_all_ids = True

    def _bind_result(self, message: SentMessage, call: ToolCall) -> SentMessage:
        if message.entry.call_id == call.id:
            return message
        return replace(message, entry=self._context.editor.replace_call_id(message.entry, call.id))

    def _repair_call(self, call: ToolCall) -> ToolCall:
        """Return `call` with a unique, valid id and valid JSON arguments."""
        if call.id in self._used_ids or not re.fullmatch(self._context.call_id_pattern, call.id):
            self.repairs.append(
                f"tool call id {call.id!r} is {'a duplicate' if call.id in self._used_ids else 'invalid'}"
            )
            self._load_all_ids()
            call = replace(call, id=generate_call_id(f"{call.id} {len(self._used_ids)}", self._used_ids))
        if call.parsed is INVALID_JSON:
            self.repairs.append(f"arguments of tool call {call.id} are not valid JSON")
            wrapped = {"incomplete_arguments": call.arguments} if call.arguments.strip() else {}
            call = replace(call, arguments=json.dumps(wrapped, ensure_ascii=False))
        self._used_ids.add(call.id)
        return call


def _contains_result(entries: list[Entry], call_id: str) -> bool:
    """Return whether `entries` answer `call_id` before another call reuses it."""
    for entry in entries:
        if any(normalize_call_id(call.id) == normalize_call_id(call_id) for call in entry.calls):
            return False
        if (entry.role is Role.RESULT and entry.call_id == call_id) or _has_unknown_part(entry, call_id):
            return True
    return False


def _has_unknown_part(entry: Entry, call_id: str) -> bool:
    """Return whether `entry` refers to `call_id` in a part that is neither a known call nor a known result."""
    return (
        bool(entry.opaque_tokens and call_id)
        and entry.role is not Role.RESULT
        and all(call.id != call_id for call in entry.calls)
        and json.dumps(call_id).encode() in entry.raw
    )


def _is_result(message: SentMessage) -> bool:
    return message.entry.role is Role.RESULT


def _zip_client_ids(turn: SentMessage) -> list[tuple[ToolCall, str]]:
    """Return each call of `turn` as sent, paired with the client's id for it."""
    originals = turn.source.calls if turn.source and turn.state is not MessageState.CONDENSED else turn.entry.calls
    return [(call, original.id) for call, original in zip(turn.entry.calls, originals, strict=True)]


def _find_answered_call(calls: list[tuple[ToolCall, str]], call_id: str) -> tuple[ToolCall, str] | None:
    """Return the pair in `calls` that matches `call_id`, preferring an exact match to a normalized one."""
    for pair in calls:
        if call_id in (pair[0].id, pair[1]):
            return pair
    return next((pair for pair in calls if normalize_call_id(pair[1]) == normalize_call_id(call_id)), None)
