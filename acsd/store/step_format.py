"""The stored format of `steps.change`: a JSON object that describes a step relative to its parent.

Existing databases depend on the JSON keys and on the order of a sent message's fields. Message ids are hexadecimal.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import orjson

from acsd.shaping.album import CopiedRange, Step
from acsd.shaping.conversation import MessageState, SentMessage
from acsd.shaping.entry import Entry
from acsd.wire import codec

# A table expression on `steps` whose `value` column holds `Change.entry_ids`.
ENTRY_IDS_SQL = "json_each(CAST(change AS TEXT), '$.entries')"


class SentRecord(NamedTuple):
    """A SentMessage with ids instead of entries. It is stored as an array of its fields, in this order.

    A message that is its own source and has all the defaults is stored as `[id, position]`.
    """

    id: str
    position: int
    source_id: str | None
    state: str = MessageState.FULL
    has_external_text: bool = False
    is_reasoning_stripped: bool = False
    note: str = ""

    def resolve_entries(self, entries: Mapping[str, Entry]) -> SentMessage:
        """Return the SentMessage, looking up its ids in `entries`."""
        return SentMessage(
            entry=entries[self.id],
            position=self.position,
            source=entries[self.source_id] if self.source_id else None,
            state=MessageState(self.state),
            has_external_text=self.has_external_text,
            is_reasoning_stripped=self.is_reasoning_stripped,
            note=self.note,
        )


class PreambleIds(NamedTuple):
    """The message ids of a Preamble."""

    system: list[str]
    tools: list[str]


class Change(NamedTuple):
    """A decoded `steps.change`. Each list follows the prefix that the step shares with its parent."""

    shared_entry_count: int
    entry_ids: list[str]
    shared_message_count: int
    sent_records: list[SentRecord]
    anchor: int
    preamble: PreambleIds | None  # None if it is the parent's
    copied_range: CopiedRange | None = None  # if set, both lists lack these entries until `expand_copied_range`

    def expand_copied_range(self, parent_entry_ids: Sequence[str]) -> "Change":
        """Return this change with complete lists. `parent_entry_ids` are all entries of the parent's branch."""
        if self.copied_range is None:
            return self
        entry_index, message_index, parent_index, length = self.copied_range
        ids = parent_entry_ids[parent_index : parent_index + length]
        records = [
            SentRecord(key, position, key) for position, key in enumerate(ids, self.shared_entry_count + entry_index)
        ]
        return self._replace(
            entry_ids=[*self.entry_ids[:entry_index], *ids, *self.entry_ids[entry_index:]],
            sent_records=[*self.sent_records[:message_index], *records, *self.sent_records[message_index:]],
            copied_range=None,
        )


def has_new_preamble(step: Step) -> bool:
    """Return whether `step` stores a preamble instead of inheriting its parent's."""
    return step.parent is None or step.parent.preamble is not step.preamble


def encode_change(step: Step) -> bytes:
    """Return the value of `steps.change` for `step`."""
    change = {
        "kept_entries": step.shared_entry_count,
        "entries": _encode_ids(step.uncopied_entries),
        "kept_forms": step.shared_message_count,
        "forms": list(map(_encode_sent_message, step.uncopied_messages)),
        "anchor": step.anchor,
    }
    if step.copied_range:
        change["copied"] = list(step.copied_range)
    if has_new_preamble(step):
        change |= {"system": _encode_ids(step.preamble.system), "tools": _encode_ids(step.preamble.tools)}
    return codec.dumps(change)


def decode_change(raw: bytes) -> Change:
    """Parse a value of `steps.change`."""
    try:
        change = orjson.loads(raw)  # `codec.loads` is slower: it mistakes digit runs in ids for big integers
    except orjson.JSONDecodeError:
        change = codec.loads(raw)  # a note contains a lone surrogate
    return Change(
        change["kept_entries"],
        change["entries"],
        change["kept_forms"],
        [
            SentRecord(*fields) if fields[2:] else SentRecord(fields[0], fields[1], fields[0])
            for fields in change["forms"]
        ],
        change["anchor"],
        PreambleIds(change["system"], change["tools"]) if "system" in change else None,
        CopiedRange(*change["copied"]) if "copied" in change else None,
    )


def _encode_ids(entries: Iterable[Entry]) -> list[str]:
    return [entry.id.hex() for entry in entries]


def _encode_sent_message(message: SentMessage) -> list[object]:
    message_id = message.entry.id.hex()
    if message.is_original:
        return [message_id, message.position]
    record = SentRecord(
        id=message_id,
        position=message.position,
        source_id=message.source.id.hex() if message.source else None,
        state=message.state,
        has_external_text=message.has_external_text,
        is_reasoning_stripped=message.is_reasoning_stripped,
        note=message.note,
    )
    return list(record)
