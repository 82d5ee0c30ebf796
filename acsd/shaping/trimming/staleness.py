"""Compute when each part of a prompt goes stale. Age alone predicts that poorly, so each tool kind has a TTL.

Time is counted in model turns, including condensed ones. The analysis depends only on the sent messages, so a restart
or an undo changes no decision.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from acsd.shaping.conversation import MessageState, SentMessage
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming import markup
from acsd.shaping.trimming.tool_kinds import (
    LOOKUP_KINDS,
    CallInfo,
    ToolKind,
    classify_call,
    has_failed,
    has_user_feedback,
    is_launch_notice,
    is_reference,
    select_referenced,
)
from acsd.shaping.trimming.user_messages import is_reminder

PROTECTED_TURNS = 10
NEVER = 1 << 30

# In model turns.
TTL_TURNS = {
    ToolKind.INSTRUCTION: NEVER,
    ToolKind.CHECKLIST: NEVER,
    ToolKind.RECALL: 60,
    ToolKind.DATA: 30,
    ToolKind.READ: 12,
    ToolKind.SEARCH: PROTECTED_TURNS,
    ToolKind.COMMAND: PROTECTED_TURNS,
    ToolKind.EDIT: PROTECTED_TURNS,  # the confirmation; a condensed message keeps the written text
}
FAILURE_TTL_TURNS = 30  # for a failed command, unless it is run again
CONDENSED_TTL_TURNS = 800
# Each refetch per 100 turns extends the TTL of lookups by this many turns, up to the maximum.
EXTRA_TURNS_PER_REFETCH, MAX_EXTRA_TURNS = 3, 60

# Estimates of the size of a trimmed message. They only price a trim; the trim itself counts tokens.
STUB_TOKENS, STUB_SHARE, MAX_STUB_TOKENS = 35, 0.08, 500
EDIT_SHARE = 0.6
CONDENSED_CALL_SAVING_TOKENS = 10
IDENTIFIERS_ONLY_TOKENS = 400
MIN_SAVING_TOKENS = 30

_UNKNOWN_CALL = CallInfo(ToolKind.DATA, (), "")
_PINNED_KINDS = (ToolKind.INSTRUCTION, ToolKind.CHECKLIST, ToolKind.RECALL)
_DIGITS = re.compile(r"\d+")


@dataclass(slots=True)
class ToolOutput:
    """The result of one tool call. `stale_at` is the turn number at which it goes stale."""

    index: int
    kind: ToolKind
    call_info: CallInfo
    saving_tokens: int  # estimated saving if a stub replaces it
    is_failure: bool
    stale_at: int = NEVER
    is_repeated: bool = False  # the same call is made again later
    is_file_edited: bool = False  # it reads a file that the model also edits
    is_refetch: bool = False  # its call requests archived content again
    referenced_at: int = 0  # the last turn number at which another result referred to it


@dataclass(slots=True)
class Turn:
    """A model message with tool calls and their results, or a condensed message, at indexes `start` to `end`."""

    start: int
    end: int
    number: int
    saving_tokens: int  # estimated saving if condensed, in addition to the savings of its outputs
    outputs: list[ToolOutput]
    stale_at: int
    is_condensed: bool = False


class StalenessAnalysis(NamedTuple):
    """The turns of a prompt with their expiry. `turn_count` includes condensed turns and turns without calls."""

    turns: list[Turn]
    turn_count: int
    refetch_count: int

    def is_active_instruction(self, output: ToolOutput) -> bool:
        return output.kind in _PINNED_KINDS and output.stale_at > self.turn_count


class _TurnInfo(NamedTuple):
    call_infos: dict[str, CallInfo]  # keyed by the call id that was sent
    saving_tokens: int


class _ResultInfo(NamedTuple):
    saving_tokens: int
    is_failure: bool
    is_pinned: bool  # regardless of tool kind: it has user feedback or opaque parts, or more results follow
    is_archived_lookup: bool  # it was archived before any later call repeated it
    is_reference: bool  # it only refers to an earlier result
    is_launch_notice: bool  # of a background sub-agent, so it expires like a command's output


# Inspecting an entry dominates the cost of an analysis, and entries are immutable.
_turn_cache: WeakKeyDictionary[Entry, _TurnInfo] = WeakKeyDictionary()
_result_cache: WeakKeyDictionary[Entry, _ResultInfo] = WeakKeyDictionary()
_condensed_cache: WeakKeyDictionary[Entry, markup.IndexSummary] = WeakKeyDictionary()


def find_protected_start(sent_messages: list[SentMessage], turn_count: int = PROTECTED_TURNS) -> int:
    """Return the index at which the last `turn_count` model turns start."""
    start = len(sent_messages)
    for index in reversed(range(len(sent_messages))):
        if sent_messages[index].is_turn:
            start, turn_count = index, turn_count - 1
            if not turn_count:
                break
    return start


def count_refetches(sent_messages: list[SentMessage]) -> int:
    """Count the recalls, and the repeats of a read or search whose result had been archived.

    Rereading a file after editing it does not count, and neither does rerunning a command.
    """
    return analyze_staleness(sent_messages).refetch_count


def analyze_staleness(sent_messages: list[SentMessage]) -> StalenessAnalysis:
    """Group `sent_messages` into turns, and compute the turn number at which each turn and output goes stale."""
    analyzer = _Analyzer()
    for index, message in enumerate(sent_messages):
        role = message.entry.role
        if message.state is MessageState.CONDENSED:
            analyzer.add_condensed(index, message)
        elif role is Role.MODEL:
            analyzer.add_turn(index, message)
        elif role is Role.RESULT and analyzer.turns:
            analyzer.add_result(index, message)
        elif analyzer.turns and analyzer.turns[-1].end == index:
            analyzer.add_reminder(index, message.entry)
    analyzer.assign_expiry()
    return StalenessAnalysis(analyzer.turns, analyzer.turn_count, analyzer.refetch_count)


def list_stale_outputs(sent_messages: list[SentMessage], indexes: range) -> list[ToolOutput]:
    """Return the stale outputs at `indexes` that are larger than a stub."""
    turns, turn_count, _ = analyze_staleness(sent_messages)
    outputs = (output for turn in turns for output in turn.outputs)
    return [
        output
        for output in outputs
        if output.index in indexes and output.stale_at <= turn_count and output.saving_tokens
    ]


def find_trim_breakpoints(sent_messages: list[SentMessage]) -> list[int]:
    """Return a list with the index of the oldest turn that will be condensed, or an empty list.

    The next trim is likely to start there, and the index is stable until that trim.
    """
    start = None
    for index, message in enumerate(sent_messages):
        if message.entry.calls:
            start = index if message.is_turn and not message.entry.opaque_tokens else None
        elif start is not None and message.entry.role is Role.RESULT:
            call_infos = (_turn_cache.get(sent_messages[start].entry) or _inspect_turn(sent_messages[start])).call_infos
            kind = call_infos.get(message.entry.call_id, _UNKNOWN_CALL).kind
            info = _result_cache.get(message.entry) or _inspect_result(message, kind)
            if not info.is_launch_notice and any(call_info.kind in _PINNED_KINDS for call_info in call_infos.values()):
                start = None
            elif not info.is_pinned:
                return [start]
    return []


class _Analyzer:
    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.turn_count = self.refetch_count = 0
        self._call_infos: dict[str, CallInfo] = {}
        self._edited_at: dict[str, int] = {}
        self._archived_at: dict[str, int] = {}
        self._latest_outputs: dict[Hashable, ToolOutput] = {}
        self._latest_reminders: dict[str, tuple[Turn, int]] = {}

    def add_turn(self, index: int, message: SentMessage) -> None:
        self.turn_count += message.source is not None
        if message.entry.calls:
            self._call_infos, saving = _turn_cache.get(message.entry) or _inspect_turn(message)
            is_pinned = message.entry.opaque_tokens or any(call.is_async for call in message.entry.calls)
            self.turns.append(Turn(index, index + 1, self.turn_count, saving, [], NEVER if is_pinned else 0))

    def add_result(self, index: int, message: SentMessage) -> None:
        """Add a result to the last turn. A late one, which follows other messages, never expires."""
        if self.turns[-1].end != index or self.turns[-1].is_condensed:
            self.turns[-1].stale_at = NEVER
            return
        call_info = self._call_infos.get(message.entry.call_id, _UNKNOWN_CALL)
        info = _result_cache.get(message.entry) or _inspect_result(message, call_info.kind)
        saving, is_failure, is_pinned, is_archived_lookup, *_ = info
        is_late = message.entry.call_id not in self._call_infos
        kind = ToolKind.COMMAND if info.is_launch_notice else call_info.kind
        kind = ToolKind.INSTRUCTION if is_pinned or is_late else kind
        output = ToolOutput(index, kind, call_info, saving, is_failure)
        turn = self.turns[-1]
        turn.end = index + 1
        turn.outputs.append(output)
        if kind is ToolKind.EDIT:
            self._edited_at.update(dict.fromkeys(call_info.files, self.turn_count))
        elif info.is_reference:
            self._detect_refetch(output)
            earlier = [(other.call_info, other) for other in self._latest_outputs.values()]
            if referenced := select_referenced(call_info, earlier):
                referenced.referenced_at = self.turn_count
        elif kind is ToolKind.INSTRUCTION:
            # Calls that wait for different reports have equal arguments, so the result is part of the key.
            self._replace_previous((call_info.signature, message.entry.text, message.entry.rest), output)
        else:
            self._detect_refetch(output)
            self._replace_previous(kind if kind is ToolKind.CHECKLIST else call_info.signature, output)
            if is_archived_lookup:
                self._archived_at[call_info.signature] = self.turn_count

    def add_reminder(self, index: int, entry: Entry) -> None:
        """Attach the previous copy of a reminder to its turn. Some clients repeat one after every result."""
        if not is_reminder(entry) or self.turns[-1].is_condensed:
            return
        key = _DIGITS.sub("", entry.text) if entry.role is Role.SYSTEM else entry.text
        if key in self._latest_reminders:
            turn, tokens = self._latest_reminders[key]
            turn.end += 1
            turn.saving_tokens += tokens
        self._latest_reminders[key] = self.turns[-1], entry.tokens

    def add_condensed(self, index: int, message: SentMessage) -> None:
        summary = _condensed_cache.get(message.entry) or _inspect_condensed(message)
        self.turn_count += summary.turn_count
        self.refetch_count += summary.refetch_count
        self._edited_at.update(dict.fromkeys(summary.edited_files, self.turn_count))
        self._archived_at.update(dict.fromkeys(summary.archived_lookups, self.turn_count))
        saving = message.entry.tokens - IDENTIFIERS_ONLY_TOKENS
        stale_at = self.turn_count + CONDENSED_TTL_TURNS if saving > IDENTIFIERS_ONLY_TOKENS else NEVER
        # A condensed tool result starts at its synthetic call.
        start = self.turns.pop().start if message.entry.role is Role.RESULT else index
        self.turns.append(Turn(start, index + 1, self.turn_count, saving, [], stale_at, is_condensed=True))

    def assign_expiry(self) -> None:
        """Set `stale_at` on every output and turn. Call this after all messages are added."""
        extra_turns = min(
            MAX_EXTRA_TURNS, EXTRA_TURNS_PER_REFETCH * 100 * self.refetch_count // max(self.turn_count, 100)
        )
        ttl_turns = TTL_TURNS | {kind: TTL_TURNS[kind] + extra_turns for kind in LOOKUP_KINDS}
        for turn in self.turns:
            for output in turn.outputs:
                turn_number = max(turn.number, output.referenced_at)
                stale_at = turn_number + (FAILURE_TTL_TURNS if output.is_failure else ttl_turns[output.kind])
                if (
                    output.kind is ToolKind.READ
                    and len(files := output.call_info.files) == 1
                    and files[0] in self._edited_at
                ):
                    output.is_file_edited = True
                if output.stale_at < stale_at:
                    stale_at = max(output.stale_at, turn_number + PROTECTED_TURNS)
                output.stale_at = stale_at
                turn.stale_at = max(turn.stale_at, stale_at)

    def _detect_refetch(self, output: ToolOutput) -> None:
        kind, files, signature = output.call_info
        if signature in self._archived_at:
            archived_at = self._archived_at.pop(signature)
            output.is_refetch = all(self._edited_at.get(file, -1) < archived_at for file in files)
        output.is_refetch |= kind is ToolKind.RECALL
        self.refetch_count += output.is_refetch

    def _replace_previous(self, key: Hashable, output: ToolOutput) -> None:
        """Mark the previous output with the same `key` as repeated, and as stale if `output` supersedes it."""
        if previous := self._latest_outputs.get(key):
            previous.is_repeated = True
            # A much shorter result, such as an error, does not supersede the first.
            if output.kind not in LOOKUP_KINDS or 2 * output.saving_tokens >= previous.saving_tokens:
                previous.stale_at = self.turn_count
        self._latest_outputs[key] = output


def _inspect_turn(message: SentMessage) -> _TurnInfo:
    entry = message.entry
    originals = message.source.calls if message.source else entry.calls
    call_infos = {call.id: classify_call(original) for call, original in zip(entry.calls, originals, strict=True)}
    retained_chars = len(entry.text) + sum(
        len(call.arguments) * EDIT_SHARE if call_info.kind is ToolKind.EDIT else len(call_info.signature)
        for call, call_info in zip(entry.calls, call_infos.values(), strict=False)
    )
    saving = entry.tokens - int(retained_chars / 4) + CONDENSED_CALL_SAVING_TOKENS * len(call_infos)
    _turn_cache[entry] = turn_info = _TurnInfo(call_infos, max(0, saving))
    return turn_info


def _inspect_result(message: SentMessage, kind: ToolKind) -> _ResultInfo:
    entry, original = message.entry, message.source or message.entry
    stub = markup.parse_stub(entry.text) if message.state is MessageState.ARCHIVED else None
    saving = entry.tokens - STUB_TOKENS - min(int(STUB_SHARE * original.tokens), MAX_STUB_TOKENS)
    is_pinned = (
        bool(original.opaque_tokens)
        or original.is_interim
        or original.has_unknown_type
        or has_user_feedback(original.text)
    )
    _result_cache[entry] = result_info = _ResultInfo(
        saving if saving >= MIN_SAVING_TOKENS and stub is None and message.state is not MessageState.PLACEHOLDER else 0,
        kind is ToolKind.COMMAND and not is_pinned and has_failed(original.text),
        is_pinned,
        stub is not None and kind in LOOKUP_KINDS and not stub.is_repeated,
        is_reference(original) and len(entry.text) < 2 * len(original.text),  # otherwise the result was appended
        kind is ToolKind.INSTRUCTION and is_launch_notice(original.text),
    )
    return result_info


def _inspect_condensed(message: SentMessage) -> markup.IndexSummary:
    _condensed_cache[message.entry] = summary = markup.parse_index((message.source or message.entry).text)
    return summary
