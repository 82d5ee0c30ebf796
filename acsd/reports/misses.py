"""Detect calls that missed the provider's prompt cache, and diagnose the cause.

Detection uses only the usage that the provider reported. The stored prompts are used only for the diagnosis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from acsd.reports import diff
from acsd.reports.diff import Span
from acsd.shaping import clients
from acsd.shaping.album import Event
from acsd.shaping.conversation import MessageState, count_common_prefix
from acsd.shaping.entry import Entry
from acsd.store.activity import CallRow
from acsd.store.outlines import Outline, Outlines
from acsd.upstream.providers import MIN_CACHE_TTL_SECONDS

# Providers round cache reads down to a multiple of their block size, which is at most 2,048 tokens.
MIN_MISS_TOKENS = 2_500
MIN_MISS_FRACTION = 0.02
# Title and summary calls can occur between two consecutive calls of a conversation.
MAX_LOOKBACK_CALLS = 8
MIN_FLAT_RUN_LENGTH = 3
MAX_LISTED_NAMES = 6

FetchEntries = Callable[[Sequence[str]], list[Entry]]


class Cause(StrEnum):
    """The cause of a cache miss. The values are public: `acsd explain --json` prints them."""

    MODEL = "model"
    IDLE = "idle"
    TOOLS = "tools"
    SYSTEM = "system"
    HISTORY = "history"
    COMPACTION = "compaction"
    TRIM = "trim"
    REASONING_STRIPPED = "shed"
    CLEARED = "cleared"
    FLAT = "flat"
    PROVIDER = "provider"


@dataclass(frozen=True)
class Diagnosis:
    """The cause of a miss, a description for the user, and the changed text, if any."""

    cause: Cause
    detail: str
    span: Span | None = None


@dataclass(frozen=True)
class Miss:
    """A call that read `lost_tokens` fewer tokens from the cache than expected."""

    call: CallRow
    previous: CallRow  # the call whose prompt should have been cached
    lost_tokens: int
    diagnosis: Diagnosis


def find_misses(calls: Sequence[CallRow], outlines: Outlines, fetch_entries: FetchEntries) -> list[Miss]:
    """Return the cache misses among `calls`, which must belong to one album and be sorted oldest first."""
    billed_calls = [call for call in calls if call.input_tokens and call.step in outlines and not call.purpose]
    refresh_times = [call.started_at for call in calls if call.purpose and call.cache_read_tokens]
    misses = []
    for index, call in enumerate(billed_calls):
        if not index or call.estimated or call.cache_read_tokens is None:
            continue
        earlier_calls = billed_calls[max(0, index - MAX_LOOKBACK_CALLS) : index]
        max_cacheable_tokens = min(call.input_tokens, max(other.input_tokens for other in earlier_calls))
        if not _is_significant(max_cacheable_tokens - call.cache_read_tokens, call):
            continue
        if (previous := _find_previous_call(call, earlier_calls, outlines)) is None:
            continue
        pair = _CallPair(previous, call, outlines, fetch_entries)
        if _is_significant(lost_tokens := pair.expected_tokens - call.cache_read_tokens, call):
            renewed_at = max([previous.started_at, *(at for at in refresh_times if at < call.started_at)])
            misses.append(Miss(call, previous, lost_tokens, pair.diagnose_miss(renewed_at)))
    return _mark_flat_runs(misses)


def _is_significant(tokens: int, call: CallRow) -> bool:
    return tokens >= max(MIN_MISS_TOKENS, MIN_MISS_FRACTION * call.input_tokens)


def _find_previous_call(call: CallRow, earlier_calls: Sequence[CallRow], outlines: Outlines) -> CallRow | None:
    """Return the latest of `earlier_calls` that shares the most messages with `call`, or None if none shares any."""
    outline = outlines.get_outline(call.step)
    best_call, max_shared_count = None, 0
    for other in reversed(earlier_calls):
        other_outline = outlines.get_outline(other.step)
        is_extended = outline.entries[: len(other_outline.entries)] == other_outline.entries and 2 * len(
            other_outline.entries
        ) > len(outline.entries)
        if (
            best_call is None
            and is_extended
            and (outline.tools, outline.system) == (other_outline.tools, other_outline.system)
        ):
            return other
        if (shared_count := len(outline.all_ids & other_outline.all_ids)) > max_shared_count:
            best_call, max_shared_count = other, shared_count
    return best_call


class _CallPair:
    """Compares the prompt of `call` with that of `previous`, the call that it continues."""

    def __init__(self, previous: CallRow, call: CallRow, outlines: Outlines, fetch_entries: FetchEntries) -> None:
        self._previous, self._call, self._outlines, self._fetch_entries = previous, call, outlines, fetch_entries
        self._old, self._new = outlines.get_outline(previous.step), outlines.get_outline(call.step)
        self._old_history, self._new_history = _get_sent_ids(previous, self._old), _get_sent_ids(call, self._new)
        self._events = [] if call.observed else outlines.list_events(call.step, after=previous.step)
        self._divergence_index = count_common_prefix(self._old_history, self._new_history)

        tokens = outlines.count_tokens([*self._new.tools, *self._new.system, *self._new_history])
        self._scale = call.input_tokens / max(1, tokens)
        original_ids = self._new_history if call.observed else self._new.original_ids
        end, previous_ids = (
            len(original_ids),
            {*self._old.entries[self._divergence_index :], *self._old.original_ids[self._divergence_index :]},
        )
        while end > self._divergence_index and original_ids[end - 1] not in previous_ids:
            end -= 1
        # Messages that this call sent for the first time cannot have been cached.
        repeated_tokens = round((tokens - outlines.count_tokens(self._new_history[end:])) * self._scale)
        self.expected_tokens = min(previous.input_tokens, repeated_tokens)

    def diagnose_miss(self, renewed_at: float) -> Diagnosis:
        """`renewed_at` is the time of the previous call, or of a later refresh."""
        previous, call = self._previous, self._call
        if previous.model != call.model:
            return Diagnosis(Cause.MODEL, f"The model changed from {previous.model} to {call.model}.")
        if previous.upstream != call.upstream:
            return Diagnosis(Cause.MODEL, f"The call went to {call.upstream}, and the last to {previous.upstream}.")
        change, unchanged_tokens = self._find_first_change()
        has_unexplained_loss = change is None or _is_significant(unchanged_tokens - (call.cache_read_tokens or 0), call)
        idle_seconds = call.started_at - previous.started_at
        may_have_expired = call.started_at - renewed_at >= (previous.cache_ttl_seconds or MIN_CACHE_TTL_SECONDS)
        if may_have_expired and (has_unexplained_loss or Event.COLD in self._events):
            trim_note = " acsd trimmed the prompt, at no cost since the cache had expired." * (
                Event.COLD in self._events
            )
            return Diagnosis(Cause.IDLE, f"{_format_duration(idle_seconds)} passed since the last call.{trim_note}")
        if change:
            return change
        is_extended = self._divergence_index == len(self._old_history)
        if is_extended and _is_significant(previous.input_tokens - call.input_tokens, call):
            sizes = f"from {previous.input_tokens:,} to {call.input_tokens:,} tokens"
            return Diagnosis(Cause.CLEARED, f"The prompt only grew, yet the provider's count of it fell {sizes}.")
        if call.observed:
            detail = "acsd only observed, so it did not record reordered tools or text that the client removed."
            return Diagnosis(Cause.PROVIDER, f"No change was recorded. {detail}")
        prefix_text = (
            "The prompt began with all" if is_extended else f"The prompt began with {self._divergence_index:,} messages"
        )
        return Diagnosis(Cause.PROVIDER, f"{prefix_text} of the last one, unchanged.")

    def _find_first_change(self) -> tuple[Diagnosis | None, int]:
        """Return the first change to the prompt (None if there is none) and the number of tokens that precede it."""
        old, new = self._old, self._new
        trim = next((event for event in self._events if event.is_trim), None)
        if old.tools != new.tools:
            return self._diagnose_tool_change(), 0
        # A trim also updates the timestamp in the system text.
        if old.system != new.system and not (trim and old.note):
            span = diff.compare_entries(self._fetch_entries(old.system), self._fetch_entries(new.system))
            return Diagnosis(Cause.SYSTEM, "The system text changed.", span), 0
        if self._call.observed and old.note != new.note:
            detail = 'A timestamp or an id in the system text changed. With mode = "active", acsd keeps it constant.'
            return Diagnosis(Cause.SYSTEM, detail, diff.compare_texts(old.note, new.note)), 0
        prefix_ids = (
            [*new.tools, *new.system, *self._new_history[: self._divergence_index]] if old.system == new.system else []
        )
        unchanged_tokens = round(self._outlines.count_tokens(prefix_ids) * self._scale)
        if Event.COMPACTION in self._events:
            detail = "The client compacted its history, and acsd trimmed to keep the earlier turns."
            return Diagnosis(Cause.COMPACTION, detail), unchanged_tokens
        if trim:
            sizes = f"from {self._previous.input_tokens:,} to {self._call.input_tokens:,} tokens"
            return Diagnosis(Cause.TRIM, f"acsd {trim.description}: {sizes}."), unchanged_tokens
        if Event.REASONING_STRIPPED in self._events:
            return Diagnosis(
                Cause.REASONING_STRIPPED, f"acsd {Event.REASONING_STRIPPED.description}."
            ), unchanged_tokens
        has_diverged = self._divergence_index < min(len(self._old_history), len(self._new_history))
        if has_diverged and _is_significant(self.expected_tokens - unchanged_tokens, self._call):
            return self._diagnose_message_change(), unchanged_tokens
        return None, unchanged_tokens

    def _diagnose_tool_change(self) -> Diagnosis:
        old_ids, new_ids = self._old.tools, self._new.tools
        old, new = (
            {tool.name: tool for tool in self._fetch_entries([tool_id for tool_id in ids if tool_id not in other_ids])}
            for ids, other_ids in ((old_ids, set(new_ids)), (new_ids, set(old_ids)))
        )
        edited = sorted(old.keys() & new.keys())
        changes = {
            "added": sorted(new.keys() - old.keys()),
            "removed": sorted(old.keys() - new.keys()),
            "edited": edited,
        }
        change_text = "; ".join(f"{verb} {_format_names(names)}" for verb, names in changes.items() if names)
        span = diff.compare_entries([old[edited[0]]], [new[edited[0]]]) if edited else None
        return Diagnosis(Cause.TOOLS, f"The tools changed: {change_text or 'their order'}.", span)

    def _diagnose_message_change(self) -> Diagnosis:
        old, new = (
            self._fetch_entries([history[self._divergence_index]]) for history in (self._old_history, self._new_history)
        )
        if any(entry.text.startswith(clients.SUMMARY_PREFIXES) for entry in new):
            return Diagnosis(Cause.COMPACTION, "The client replaced its history with a summary.")
        is_stub = not self._previous.observed and self._old.states[self._divergence_index] != MessageState.FULL
        if (
            is_stub
            and self._old.entries[: self._divergence_index + 1] == self._new.entries[: self._divergence_index + 1]
        ):
            return Diagnosis(
                Cause.HISTORY, "The client went back to before a trim, and got the messages as they were then."
            )
        detail = f"Message {self._divergence_index + 1} of {len(self._old_history)} changed after it was sent."
        return Diagnosis(Cause.HISTORY, detail, diff.compare_entries(old, new))


def _get_sent_ids(call: CallRow, outline: Outline) -> list[str]:
    """Return the ids of the messages sent upstream. In observe mode, these are the client's messages."""
    return outline.entries if call.observed else outline.sent_ids


def _mark_flat_runs(misses: list[Miss]) -> list[Miss]:
    """Return `misses` with each run of consecutive PROVIDER misses that have equal cache reads changed to FLAT.

    A run of at least MIN_FLAT_RUN_LENGTH indicates that the history is never written to the cache.
    """
    runs: dict[int, list[Miss]] = {}  # keyed by the id of the run's last call
    for miss in misses:
        if miss.diagnosis.cause is Cause.PROVIDER:
            has_equal_reads = miss.call.cache_read_tokens == miss.previous.cache_read_tokens
            runs[miss.call.id] = run = runs.pop(miss.previous.id, []) if has_equal_reads else []
            run.append(miss)
    flat_call_ids = {miss.call.id for run in runs.values() if len(run) >= MIN_FLAT_RUN_LENGTH for miss in run}
    return [
        replace(miss, diagnosis=_make_flat_diagnosis(miss.call)) if miss.call.id in flat_call_ids else miss
        for miss in misses
    ]


def _make_flat_diagnosis(call: CallRow) -> Diagnosis:
    return Diagnosis(Cause.FLAT, f"Cache reads stayed at {call.cache_read_tokens:,} tokens while the prompt only grew.")


def _format_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED_NAMES]) + f" and {len(names) - MAX_LISTED_NAMES} more" * (
        len(names) > MAX_LISTED_NAMES
    )


def _format_duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
