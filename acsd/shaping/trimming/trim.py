"""Reduce a prompt to its token limits, removing the least useful content first.

The system prompt, the task and the user's newest message are kept, and a call is never separated from its result.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum
from itertools import pairwise

from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import MessageState, SentMessage, sum_tokens
from acsd.shaping.entry import Role
from acsd.shaping.trimming import condensing, markup, staleness, stubs, user_messages
from acsd.shaping.trimming.condensing import CONDENSED_OVERHEAD_TOKENS
from acsd.shaping.trimming.identifiers import IdentifierTracker
from acsd.shaping.trimming.policy import (
    TrimLimits,
    TrimRange,
    find_recent_start,
    find_stale_end,
    find_task_end,
)
from acsd.shaping.trimming.staleness import Turn

MAX_MERGED_CONDENSED_TOKENS = 1_000
MIN_TRUNCATED_TOKENS = 200
# Leaves space for the calls that follow a truncated message.
TRUNCATED_SHARE_OF_WINDOW = 0.7
# At the trigger, content that would go stale within this many turns is trimmed at once.
LOOKAHEAD_TURNS = 40
# A deep trim keeps this many tokens of the newest instructions, even above its target.
RETAINED_INSTRUCTION_TOKENS = 6_000

# A trim that stops closer to the trigger would be followed by another on the next call.
BUDGET_SHARE_OF_MAX_TARGET = 0.85


class _DropLevel(IntEnum):
    """What may be dropped. Each level includes the lower ones."""

    TOOL_OUTPUT = 0
    INSTRUCTIONS = 1  # tool results that are instructions, and the client's reminders
    USER_MESSAGES = 2
    EVERYTHING = 3  # also the system messages within the history


def trim_stale(sent_messages: list[SentMessage], trim_range: TrimRange, context: ShapingContext) -> list[SentMessage]:
    """Archive the stale outputs in `trim_range`, and condense each turn whose outputs are all stale."""
    mutable_range = range(trim_range.start, trim_range.end)
    if trim_range.is_output_only:
        indexes = [output.index for output in staleness.list_stale_outputs(sent_messages, mutable_range)]
        return condensing.archive_messages(sent_messages, indexes, context)
    analysis = staleness.analyze_staleness(sent_messages)
    turn_number = analysis.turn_count + trim_range.turns_ahead
    in_range = [turn for turn in analysis.turns if trim_range.start <= turn.start and turn.end <= trim_range.end]
    expired = [turn for turn in in_range if turn.is_condensed and turn.stale_at <= turn_number]
    to_condense = _add_adjacent_condensed(
        [turn for turn in in_range if turn.stale_at <= turn_number], in_range, sent_messages
    )
    removed = set(_iter_indexes(to_condense))
    outputs = [output for turn in analysis.turns for output in turn.outputs if output.index not in removed]
    stale_outputs = {
        output.index: output for output in outputs if output.index in mutable_range and output.stale_at <= turn_number
    }

    sent_messages = stubs.remove_repeated_lines(
        sent_messages, [output for output in outputs if output.index not in stale_outputs], mutable_range, context
    )
    tracker = IdentifierTracker(
        message.entry
        for index, message in enumerate(sent_messages)
        if index not in removed and index not in stale_outputs
    )
    for index, output in reversed(stale_outputs.items()):
        if output.saving_tokens:
            sent_messages[index] = stubs.archive_message(sent_messages[index], tracker, context, output)
    expired_entries = {sent_messages[index].entry for index in _iter_indexes(expired)}
    existing_condensed = [turn for turn in analysis.turns if turn.is_condensed and turn.stale_at > turn_number]
    sent_messages = condensing.condense_turns(sent_messages, to_condense, existing_condensed, tracker, context)
    return condensing.drop_messages(
        sent_messages,
        [index for index, message in enumerate(sent_messages) if message.entry in expired_entries],
        context,
    )


def trim_to_limits(
    sent_messages: list[SentMessage], preamble_tokens: int, limits: TrimLimits, context: ShapingContext
) -> list[SentMessage]:
    """Return `sent_messages` trimmed to `limits.target` if possible, and otherwise to `limits.window`."""
    trimmer = _Trimmer(sent_messages, limits.target - preamble_tokens, context)
    max_target = limits.max_target - preamble_tokens
    window = limits.window - preamble_tokens if limits.window else staleness.NEVER
    before_protected, before_last_turn = trimmer.find_protected_start, trimmer.find_last_turn_start

    # Dropping history does not help if the required messages are too large by themselves.
    if (required := trimmer.required_tokens) > window:
        removable = sum_tokens(sent_messages) - required
        trimmer.truncate_largest(required - max(trimmer.budget_tokens // 2, trimmer.budget_tokens - removable))
    elif required > max_target:
        trimmer.budget_tokens, max_target = min(window, required + trimmer.budget_tokens // 2), window

    if context.waterline.policy == "priced":
        trimmer.remove_stale(limits, max_target)
    if context.waterline.policy == "fixed" or trimmer.excess_tokens > 0:
        trimmer.keep_recent(limits.recent, limits.archive)
    trimmer.archive_tool_content(before_protected)
    trimmer.drop_turns(before_protected, _DropLevel.TOOL_OUTPUT)
    if limits.is_deep:
        trimmer.archive_old_instructions()
    if sum_tokens(trimmer.sent_messages) > max_target:
        trimmer.archive_tool_content(before_protected, include_instructions=True)
        trimmer.drop_turns(before_protected, _DropLevel.INSTRUCTIONS)
    if sum_tokens(trimmer.sent_messages) > max_target:
        # User messages are removed last, unless archiving the recent output would not save enough.
        if (
            sum(saving for _, saving in trimmer.list_archivable(before_last_turn(), include_instructions=True))
            >= trimmer.excess_tokens
        ):
            trimmer.archive_tool_content(before_last_turn, include_instructions=True)
        if not limits.keeps_user_messages:
            trimmer.archive_user_messages(before_protected)
            trimmer.drop_turns(before_protected, _DropLevel.USER_MESSAGES)
        trimmer.archive_tool_content(before_last_turn, include_instructions=True)
    if sum_tokens(trimmer.sent_messages) > window:
        trimmer.budget_tokens = int(TRUNCATED_SHARE_OF_WINDOW * window)
        trimmer.drop_turns(before_protected, _DropLevel.EVERYTHING)
        trimmer.truncate_largest(trimmer.excess_tokens)
        trimmer.drop_turns(before_last_turn, _DropLevel.INSTRUCTIONS)
        trimmer.drop_turns(before_last_turn, _DropLevel.EVERYTHING)
    return trimmer.sent_messages


def _add_adjacent_condensed(stale_turns: list[Turn], turns: list[Turn], sent_messages: list[SentMessage]) -> list[Turn]:
    """Return `stale_turns` and the small condensed messages adjacent to them, so that they are merged into one."""
    starts = {turn.start for turn in stale_turns if not turn.is_condensed}
    ends = {turn.end for turn in stale_turns if not turn.is_condensed}

    def should_merge(condensed: Turn) -> bool:
        entry = sent_messages[condensed.end - 1].entry
        is_small = entry.tokens < MAX_MERGED_CONDENSED_TOKENS and markup.has_summary(entry.text)
        return is_small and (condensed.start in ends or condensed.end in starts)

    return [turn for turn in turns if turn.start in starts or (turn.is_condensed and should_merge(turn))]


def _iter_indexes(turns: list[Turn]) -> Iterator[int]:
    return (index for turn in turns for index in range(turn.start, turn.end))


class _Trimmer:
    """Each step removes only enough to fit `sent_messages` into `budget_tokens`, and nothing once they fit."""

    def __init__(self, sent_messages: list[SentMessage], budget_tokens: int, context: ShapingContext) -> None:
        self.sent_messages, self.budget_tokens, self._context = sent_messages, budget_tokens, context

    @property
    def excess_tokens(self) -> int:
        return sum_tokens(self.sent_messages) - self.budget_tokens

    @property
    def required_tokens(self) -> int:
        """The token count of the task, the last model turn and the messages after it."""
        task_end = find_task_end(self.sent_messages)
        return sum_tokens(self.sent_messages[:task_end]) + sum_tokens(
            self.sent_messages[max(task_end, self.find_last_turn_start()) :]
        )

    def find_protected_start(self) -> int:
        return staleness.find_protected_start(self.sent_messages)

    def find_last_turn_start(self) -> int:
        return staleness.find_protected_start(self.sent_messages, 1)

    def remove_stale(self, limits: TrimLimits, max_target: int) -> None:
        """Trim the stale content and then, if that is not enough, the content that will soon be stale."""
        # Unusually large protected turns will soon expire, so raise the budget rather than drop all older turns.
        preferred_budget = sum_tokens(self.sent_messages[self.find_protected_start() :]) + self.budget_tokens // 2
        if not limits.is_deep:
            self.budget_tokens = max(
                self.budget_tokens, min(preferred_budget, int(BUDGET_SHARE_OF_MAX_TARGET * max_target))
            )
        for turns_ahead in (0, LOOKAHEAD_TURNS):
            if self.excess_tokens > 0:
                end = find_stale_end(self.sent_messages, limits, self._context)
                trim_range = TrimRange(0, end, turns_ahead=turns_ahead)
                self.sent_messages = trim_stale(self.sent_messages, trim_range, self._context)

    def keep_recent(self, recent_tokens: int, archive_tokens: int) -> None:
        """Archive everything before the recent turns, then drop the oldest turns beyond `archive_tokens`."""
        start = find_recent_start(self.sent_messages, min(recent_tokens, self.budget_tokens))
        recent_count = len(self.sent_messages) - start
        self.sent_messages = condensing.archive_messages(
            self.sent_messages, [index for index, _ in self.list_archivable(start)], self._context
        )

        def get_end() -> int:
            return len(self.sent_messages) - recent_count

        def get_excess() -> int:
            older = [
                message
                for message in self.sent_messages[find_task_end(self.sent_messages) : get_end()]
                if _is_model_or_result(message)
            ]
            return max(self.excess_tokens, sum_tokens(older) - archive_tokens)

        self._drop_oldest(get_end, get_excess, _DropLevel.TOOL_OUTPUT)

    def list_archivable(self, end: int, include_instructions: bool = False) -> list[tuple[int, int]]:
        """Return the index and estimated saving of each archivable result or call before `end`, oldest first."""
        analysis = staleness.analyze_staleness(self.sent_messages)
        candidates = []
        for turn in analysis.turns:
            outputs = [
                output for output in turn.outputs if include_instructions or not analysis.is_active_instruction(output)
            ]
            if len(outputs) == len(turn.outputs) and turn.end <= end and self._can_condense(turn):
                candidates.append((turn.start, condensing.estimate_argument_saving(self.sent_messages[turn.start])))
            candidates += [(output.index, output.saving_tokens) for output in outputs]
        return [(index, saving) for index, saving in candidates if index < end and saving]

    def archive_tool_content(self, get_end: Callable[[], int], include_instructions: bool = False) -> None:
        if self.excess_tokens > 0:
            self._archive_candidates(self.list_archivable(get_end(), include_instructions))

    def archive_old_instructions(self) -> None:
        """Archive the instructions in tool results, except the newest `RETAINED_INSTRUCTION_TOKENS`."""
        candidates = self.list_archivable(self.find_protected_start(), include_instructions=True)
        retained_count = _count_to_reach([saving for _, saving in reversed(candidates)], RETAINED_INSTRUCTION_TOKENS)
        self._archive_candidates(candidates[: len(candidates) - retained_count])

    def archive_user_messages(self, get_end: Callable[[], int]) -> None:
        """Archive long user messages: pasted text, or the output of agents that do not use tool calls."""
        user_indexes = [
            index
            for index in self._list_removable_user_messages(get_end())
            if self.sent_messages[index].state is MessageState.FULL
        ]
        sizes = [(index, self.sent_messages[index].entry.tokens) for index in user_indexes]
        self._archive_candidates([(index, size * 4 // 5) for index, size in sizes if size > MIN_TRUNCATED_TOKENS])

    def drop_turns(self, get_end: Callable[[], int], level: _DropLevel) -> None:
        self._drop_oldest(get_end, lambda: self.excess_tokens, level)

    def truncate_largest(self, excess: int) -> None:
        """Truncate the largest messages to one common size that saves `excess` tokens."""
        if excess <= 0:
            return
        newest_indexes = user_messages.find_newest_user_indexes(self.sent_messages)
        indexes = [
            index
            for index, message in enumerate(self.sent_messages)
            if message.entry.role is not Role.OTHER and index not in newest_indexes
        ]
        sizes = sorted((self.sent_messages[index].entry.tokens for index in indexes), reverse=True)
        total_tokens, size = 0, 0
        for count, (larger, smaller) in enumerate(pairwise([*sizes, 0]), 1):
            total_tokens += larger
            size = (total_tokens - excess) // count
            if size >= smaller:
                break
        size = max(size, MIN_TRUNCATED_TOKENS)
        self.sent_messages = self.sent_messages[:]
        for index in indexes:
            if (
                self.sent_messages[index].entry.tokens > size
                and self.sent_messages[index].state is not MessageState.CONDENSED
            ):
                self.sent_messages[index] = stubs.truncate_message(self.sent_messages[index], size, self._context)
        large_turn_starts = [
            turn.start
            for turn in staleness.analyze_staleness(self.sent_messages).turns
            if self._can_condense(turn) and condensing.estimate_argument_saving(self.sent_messages[turn.start]) > size
        ]
        self.sent_messages = condensing.archive_messages(self.sent_messages, large_turn_starts, self._context)

    def _can_condense(self, turn: Turn) -> bool:
        messages = self.sent_messages[turn.start : turn.end]
        return bool(turn.outputs) and not any(message.entry.opaque_tokens for message in messages)

    def _archive_candidates(self, candidates: list[tuple[int, int]]) -> None:
        """Archive `candidates`, pairs of index and estimated saving, in order until the budget is met."""
        # Condensing a turn shifts the later indexes, so messages are tracked by identity.
        pending = [(self.sent_messages[index], saving) for index, saving in candidates]
        while pending and (excess := self.excess_tokens) > 0:
            count = _count_to_reach([saving for _, saving in pending], excess)
            selected = {id(message) for message, _ in pending[:count]}
            indexes = [index for index, message in enumerate(self.sent_messages) if id(message) in selected]
            self.sent_messages = condensing.archive_messages(self.sent_messages, indexes, self._context)
            pending = pending[count:]

    def _drop_oldest(self, get_end: Callable[[], int], get_excess: Callable[[], int], level: _DropLevel) -> None:
        """Drop the oldest turns before `get_end()` that `level` allows, until `get_excess()` is no longer positive."""
        slack = 0
        while (excess := get_excess()) > 0:
            turns = self._list_droppable_turns(get_end(), level)
            sizes = [sum(self.sent_messages[index].entry.tokens for index in turn) for turn in turns]
            count = _count_to_reach(sizes, excess + slack + CONDENSED_OVERHEAD_TOKENS)
            indexes = [index for turn in turns[:count] for index in turn]
            self.sent_messages = condensing.drop_messages(self.sent_messages, indexes, self._context)
            if count == len(turns):
                break
            slack = 2 * slack + excess // 8 + CONDENSED_OVERHEAD_TOKENS

    def _list_droppable_turns(self, end: int, level: _DropLevel) -> list[list[int]]:
        """Return the indexes of each turn before `end` that `level` allows to be dropped, oldest first.

        A user message is grouped with its reply, so that the roles still alternate.
        """
        analysis = staleness.analyze_staleness(self.sent_messages)
        turn_indexes = set(_iter_indexes(analysis.turns))
        user_indexes = (
            set(self._list_removable_user_messages(end)) - turn_indexes if level >= _DropLevel.USER_MESSAGES else set()
        )
        turns: list[list[int]] = []
        is_answered = True
        for index, message in enumerate(self.sent_messages[:end]):
            role, is_adjacent = message.entry.role, bool(turns) and turns[-1][-1] == index - 1
            is_reminder = (
                level >= _DropLevel.INSTRUCTIONS
                and role is not Role.RESULT
                and user_messages.is_reminder(message.entry)
            )
            if role is Role.MODEL or (index in user_indexes and not is_reminder):
                if is_adjacent and not is_answered:
                    turns[-1].append(index)
                else:
                    turns.append([index])
                is_answered = role is Role.MODEL
            elif is_adjacent and (
                index in turn_indexes or is_reminder or (role is Role.SYSTEM and level is _DropLevel.EVERYTHING)
            ):
                turns[-1].append(index)
        pinned_starts = {
            turn.start for turn in analysis.turns if any(map(analysis.is_active_instruction, turn.outputs))
        }
        return [
            turn
            for turn in turns
            if (level >= _DropLevel.INSTRUCTIONS or pinned_starts.isdisjoint(turn))
            and any(_is_model_or_result(self.sent_messages[i]) for i in turn)
        ]

    def _list_removable_user_messages(self, end: int) -> list[int]:
        """Return the indexes of the user messages before `end`, except the task and the newest one."""
        newest_indexes = user_messages.find_newest_user_indexes(self.sent_messages)
        return [
            index
            for index in range(find_task_end(self.sent_messages), end)
            if self.sent_messages[index].entry.role is Role.USER and index not in newest_indexes
        ]


def _is_model_or_result(message: SentMessage) -> bool:
    return message.entry.role in (Role.MODEL, Role.RESULT)


def _count_to_reach(sizes: list[int], target: int) -> int:
    """Return how many leading `sizes` add up to `target`, or the length of `sizes` if they fall short."""
    for count, size in enumerate(sizes, 1):
        target -= size
        if target <= 0:
            return count
    return len(sizes)
