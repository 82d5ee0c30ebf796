"""An album's prompts as message ids. Steps are read without their text, so inspecting a long album is cheap."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import add
from sqlite3 import Row
from typing import NamedTuple

from acsd.lru import Lru
from acsd.shaping.album import Event
from acsd.shaping.entry import Entry
from acsd.shaping.trimming import markup
from acsd.store.connection import Connection
from acsd.store.step_format import Change, SentRecord, decode_change
from acsd.store.steps import restore_entry

OUTLINE_CACHE_SIZE = 16


@dataclass(frozen=True)
class Outline:
    """The complete prompts at one step. `sent_ids`, `original_ids` and `states` are parallel lists."""

    tools: list[str] = field(default_factory=list)
    system: list[str] = field(default_factory=list)
    entries: list[str] = field(default_factory=list)  # the client's own history
    sent_records: list[SentRecord] = field(default_factory=list)

    @cached_property
    def sent_ids(self) -> list[str]:
        return [record.id for record in self.sent_records]

    @cached_property
    def original_ids(self) -> list[str]:
        return [record.source_id or record.id for record in self.sent_records]

    @property
    def states(self) -> list[str]:
        return [record.state for record in self.sent_records]

    @cached_property
    def all_ids(self) -> set[str]:
        """The ids of all messages in the client's prompt and in the sent prompt."""
        return {*self.tools, *self.system, *self.entries, *self.sent_ids}

    @property
    def note(self) -> str:
        """The latest note: volatile values that were appended instead of changing the system prompt."""
        return next((record.note for record in reversed(self.sent_records) if record.note), "")


class TrimStep(NamedTuple):
    """A step that is a trim, and the step that it trimmed."""

    step: int
    parent: int | None
    event: Event
    created_at: float


class _StepSize(NamedTuple):
    """The counts needed to size a child step that only appends."""

    entry_count: int = 0
    sent_count: int = 0
    client_tokens: int = 0
    sent_tokens: int = 0


class Outlines:
    """The steps of one album, from which outlines and prompt sizes are computed on demand."""

    def __init__(self, steps: Iterable[Row], messages: Iterable[Row]) -> None:
        self._steps = {row["number"]: row for row in steps}
        self._cache: Lru[int, Outline] = Lru(OUTLINE_CACHE_SIZE)
        self._tokens = {message_id.hex(): tokens for message_id, tokens in messages}

    def __contains__(self, step: int | None) -> bool:
        return step in self._steps

    def count_tokens(self, message_ids: Iterable[str]) -> int:
        return sum(map(self._tokens.__getitem__, message_ids))

    def resolve_index_ids(self, index: Entry) -> dict[str, str]:
        """Map the recall id on each line of a condensed message's `index` to its full message id."""
        recall_ids = markup.list_index_ids(index.text)
        return {recall_id: self._by_recall_id[recall_id] for recall_id in recall_ids if recall_id in self._by_recall_id}

    @cached_property
    def _by_recall_id(self) -> dict[str, str]:
        return {message_id[: markup.RECALL_ID_CHARS]: message_id for message_id in self._tokens}

    def list_events(self, step: int, after: int) -> list[Event]:
        """Return the events of `step` and its ancestors numbered above `after`, newest first."""
        events = []
        for row in self._iter_lineage(step):
            if row["number"] <= after:
                break
            events += [Event(row["event"])] if row["event"] else []
        return events

    def list_trims(self, step: int, after: int = -1) -> list[TrimStep]:
        """Return the trims among `step` and its ancestors numbered above `after`, newest first."""
        trims = []
        for row in self._iter_lineage(step):
            if row["number"] <= after:
                break
            if row["event"] and Event(row["event"]).is_trim:
                trims.append(TrimStep(row["number"], row["parent"], Event(row["event"]), row["made_at"]))
        return trims

    def get_outline(self, step: int) -> Outline:
        """Return the outline of `step`, built from its nearest cached ancestor."""
        rows, cached = [], None
        for row in self._iter_lineage(step):
            if cached := self._cache.get(row["number"]):
                break
            rows.append(row)
        if cached and not rows:
            return cached
        outline = _apply_changes(cached or Outline(), (decode_change(row["change"]) for row in reversed(rows)))
        self._cache.put(step, outline)
        return outline

    def compute_sizes(self, steps: Iterable[int]) -> dict[int, tuple[int, int]]:
        """Return the token counts of the client's prompt and of the sent prompt for each of `steps`."""
        sizes: dict[int, _StepSize] = {}
        for step in sorted(steps):
            parent = sizes.get(self._steps[step]["parent"])
            sizes[step] = self._measure_appended_step(parent, step) or self._measure_outline(self.get_outline(step))
        return {step: (size.client_tokens, size.sent_tokens) for step, size in sizes.items()}

    def _measure_appended_step(self, parent: _StepSize | None, step: int) -> _StepSize | None:
        """Return the size of `step` if it only appends to a parent of known size, otherwise None."""
        change = decode_change(self._steps[step]["change"])
        if not parent or change.preamble or change.copied_range:
            return None
        if (change.shared_entry_count, change.shared_message_count) != parent[:2]:
            return None
        appended = self._measure_outline(Outline(entries=change.entry_ids, sent_records=change.sent_records))
        return _StepSize(*map(add, parent, appended))

    def _measure_outline(self, outline: Outline) -> _StepSize:
        preamble = self.count_tokens([*outline.tools, *outline.system])
        tokens = (preamble + self.count_tokens(history) for history in (outline.entries, outline.sent_ids))
        return _StepSize(len(outline.entries), len(outline.sent_ids), *tokens)

    def _iter_lineage(self, step: int | None) -> Iterator[Row]:
        while step is not None:
            yield self._steps[step]
            step = self._steps[step]["parent"]


def load_outlines(db: Connection, album_id: str) -> Outlines:
    # Read the steps first: a step refers only to messages committed with it or earlier.
    query = "SELECT number, parent, made_at, event, change FROM steps WHERE album = ?"
    steps = db.execute(query, (album_id,)).fetchall()
    query = "SELECT id, tokens FROM album_messages JOIN messages ON id = message WHERE album = ?"
    return Outlines(steps, db.execute(query, (album_id,)))


def load_entries(db: Connection, message_ids: Iterable[str]) -> list[Entry]:
    """Return the entries for `message_ids`, omitting those that are not stored."""
    query = "SELECT api, role, tokens, raw FROM messages WHERE id = ?"
    rows = (db.execute(query, (bytes.fromhex(message_id),)).fetchone() for message_id in message_ids)
    return [restore_entry(row, row["api"]) for row in rows if row]


def load_entries_by_id(db: Connection, message_ids: Iterable[str]) -> dict[str, Entry]:
    """Return the stored entries among `message_ids`, by id."""
    return {message_id: entry for message_id in message_ids for entry in load_entries(db, [message_id])}


def list_first_changes(db: Connection, album_id: str, limit: int) -> list[Change]:
    """Return the changes of the album's first `limit` steps, without the history that a fork copied."""
    query = "SELECT change FROM steps WHERE album = ? AND event IS NOT ? ORDER BY number LIMIT ?"
    return [decode_change(row["change"]) for row in db.execute(query, (album_id, Event.FORK, limit))]


def _apply_changes(start: Outline, changes: Iterable[Change]) -> Outline:
    system, tools, entries, sent_records = start.system, start.tools, start.entries[:], start.sent_records[:]
    for stored_change in changes:
        change = stored_change.expand_copied_range(entries)
        system, tools = change.preamble or (system, tools)
        entries[change.shared_entry_count :] = change.entry_ids
        sent_records[change.shared_message_count :] = change.sent_records
    return Outline(tools, system, entries, sent_records)
