"""Detects repeated tool calls with identical results in a call's history."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from acsd.proxy.call import ModelCall
from acsd.shaping import clients
from acsd.shaping.entry import Entry, Role
from acsd.spending import loops
from acsd.spending.alerts import Alert, make_loop_alert

log = logging.getLogger(__name__)

# The text that differs between equivalent results: durations, and the chunk id that Codex adds to each output.
_VOLATILE_TEXT = re.compile(r"\b\d{1,6}\.\d{1,9} ?(?:ms|s|secs?|seconds)\b|^Chunk ID: \w+", re.MULTILINE)
MAX_MASKED_CHARS = 40_000


@dataclass(eq=False)
class _ToolTurn:
    """The tool calls of one turn and their results. Equality ignores call ids and the model's text."""

    calls: list[tuple[str, str]]
    results: list[Entry]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _ToolTurn)
            and self.calls == other.calls
            and self.normalized_results == other.normalized_results
            # Cleared results have identical text even if the originals differed.
            and not any(clients.is_cleared_result(result.text) for result in self.results)
        )

    @cached_property
    def normalized_results(self) -> list[tuple[str, bytes]]:
        return list(map(_normalize_result, self.results))


def detect_loop(call: ModelCall) -> Alert | None:
    """Return a blocking alert at `stop_after` repeats, a warning at `warn_after` repeats, and otherwise None."""
    settings, entries = call.config.loop_breaker, call.request.conversation.entries
    limit = max(settings.warn_after + 1, settings.stop_after or 0)
    repeat_count = loops.count_repeats(_iter_tool_turns(entries), limit)
    if repeat_count < min(settings.warn_after, settings.stop_after or settings.warn_after):
        return None
    tool_name = ascii(next(_iter_tool_turns(entries)).calls[0][0][:60])
    if settings.stop_after and repeat_count >= settings.stop_after:
        return make_loop_alert(tool_name, repeat_count, is_blocking=True)
    alert = make_loop_alert(tool_name, settings.warn_after, is_blocking=False)
    if repeat_count == settings.warn_after:
        log.warning("%s/%a: %s", call.identity.lane, call.identity.session_key or "-", alert.message)
    return alert


def _iter_tool_turns(entries: list[Entry]) -> Iterator[_ToolTurn]:
    """Yield the tool turns of `entries`, newest first, until a turn has no tool call."""
    index = len(entries) - 1
    while index >= 0:
        calls, results = [], []
        while index >= 0 and entries[index].role is not Role.MODEL:
            results.append(entries[index])
            index -= 1
        while index >= 0 and entries[index].role is Role.MODEL:
            calls += [(call.name, call.arguments) for call in entries[index].calls]
            index -= 1
        if not calls:
            return
        yield _ToolTurn(calls, results)


def _normalize_result(result: Entry) -> tuple[str, bytes]:
    text = clients.strip_decorations(result.text).strip()
    text = text if len(text) > MAX_MASKED_CHARS else _VOLATILE_TEXT.sub("", text)
    return text, result.rest if result.attachments else b""
