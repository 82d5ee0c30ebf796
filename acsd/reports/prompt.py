"""An album's latest prompt, its stubs, and the messages that each trim removed."""

from collections.abc import Iterable, Mapping

from acsd.reports.records import ReportSource
from acsd.shaping.conversation import MessageState, SentMessage
from acsd.shaping.entry import Entry, Role, ToolCall
from acsd.shaping.trimming.staleness import count_refetches
from acsd.shaping.trimming.stubs import get_original_text, get_recall_id
from acsd.shaping.trimming.tool_kinds import list_arguments
from acsd.store import activity, outlines
from acsd.store.activity import AlbumRow, Stats
from acsd.store.outlines import Outline, Outlines
from acsd.store.sessions import Selection

STUB_STATES = (MessageState.ARCHIVED, MessageState.CONDENSED)
MAX_EXCERPT_CHARS = 140
MAX_MESSAGE_CHARS = 200_000


class PromptReader:
    """Reads the prompts of one album. Each message is loaded once."""

    def __init__(self, source: ReportSource, album: AlbumRow) -> None:
        self._source, self._album = source, album
        self._outlines: Outlines = source.query_albums(outlines.load_outlines, album.id)
        self._entries: dict[str, Entry] = {}
        self._head = album.head if album.head in self._outlines else None

    def describe_prompt(self) -> Stats:
        """Return the latest prompt as it was sent upstream."""
        outline = self._get_outline(self._head)
        if self._is_observed(self._head):
            entries = self._load_entries(outline.entries)
            sent_messages = [SentMessage(entry, position, entry) for position, entry in enumerate(entries)]
        else:
            sent_messages = self._load_sent_messages(outline)
        return {
            "observed": self._is_observed(self._head),
            "tools": [tool.name for tool in self._load_entries(outline.tools)],
            "system": [entry.text for entry in self._load_entries(outline.system)],
            "messages": [
                {
                    "position": position,
                    "role": message.entry.role.value,
                    "state": message.state.name.lower(),
                    "recallId": get_recall_id(message.source)
                    if message.state in STUB_STATES and message.source
                    else None,
                    "tokens": message.entry.tokens,
                    "attachments": message.entry.attachments,
                    "text": get_original_text(message.entry),
                }
                for position, message in enumerate(sent_messages, 1)
            ],
        }

    def list_stubs(self) -> Stats:
        """Return the stubs in the latest prompt, oldest first.

        For a condensed message, "members" holds the messages that it replaces, and "original" is their index.
        """
        outline = self._get_outline(self._head)
        is_trimmed = any(state in STUB_STATES for state in outline.states)
        sent_messages = self._load_sent_messages(outline) if is_trimmed else []
        tool_calls = _index_tool_calls(sent_messages)
        stubs = [
            self._describe_stub(position, message, message.source, tool_calls)
            for position, message in enumerate(sent_messages, 1)
            if message.state in STUB_STATES and message.source
        ]
        return {
            "stubs": stubs,
            "regrets": count_refetches(sent_messages),
            "observed": self._is_observed(self._head),
        }

    def list_trims(self) -> list[Stats]:
        """Return the trims that led to the latest prompt, oldest first."""
        trims = [] if self._head is None else self._outlines.list_trims(self._head)
        return [self._describe_trim(trim) for trim in reversed(trims)]

    def find_trim(self, step: int) -> Stats | None:
        """Return the trim that is step number `step`, or None if that is not a trim."""
        trims = self._outlines.list_trims(step) if step in self._outlines else []
        return self._describe_trim(trims[0]) if trims and trims[0].step == step else None

    def _describe_trim(self, trim: outlines.TrimStep) -> Stats:
        """List each message that `trim` shortened or dropped. "text" is its stub, or None if it was dropped."""
        before, after = self._get_outline(trim.parent), self._get_outline(trim.step)
        old_messages, new_messages = self._load_sent_messages(before), self._load_sent_messages(after)
        new_by_original = {message.source.id: message for message in new_messages if message.source}
        tool_calls, removed = _index_tool_calls(old_messages), []
        for position, old in enumerate(old_messages, 1):
            if old.source is None or old.state not in (MessageState.FULL, MessageState.ARCHIVED):
                continue
            new = new_by_original.get(old.source.id)
            if new is None or (new.state in STUB_STATES and new.entry.id != old.entry.id):
                row = self._describe_stub(position, new or old, old.source, tool_calls)
                removed.append(row if new else row | {"text": None, "stubTokens": 0})
        return {
            "step": trim.step,
            "at": trim.created_at,
            "reason": trim.event.description,
            "observed": self._is_observed(trim.step),
            "tokensBefore": self._count_prompt_tokens(before),
            "tokensAfter": self._count_prompt_tokens(after),
            "removed": removed,
        }

    def _describe_stub(
        self, position: int, message: SentMessage, original: Entry, tool_calls: Mapping[str, ToolCall]
    ) -> Stats:
        members = self._outlines.resolve_index_ids(original) if message.state is MessageState.CONDENSED else {}
        return {
            "position": position,
            "text": get_original_text(message.entry),
            "original": original.id.hex(),
            "recallId": get_recall_id(original),
            "members": members,
            "stubTokens": message.entry.tokens,
            "originalTokens": self._outlines.count_tokens(members.values()) or original.tokens,
            **(_label_condensed_message(original, members) if members else _label_message(message.entry, tool_calls)),
        }

    def _count_prompt_tokens(self, outline: Outline) -> int:
        """Return the size of the sent prompt, calibrated to the provider's count."""
        count = self._outlines.count_tokens([*outline.tools, *outline.system, *outline.sent_ids])
        return round(count * self._album.tokens_per_count)

    def _is_observed(self, step: int | None) -> bool:
        """Return whether `step` was shaped and stored in observe mode, so that the client's own prompt was sent."""
        is_observed = (
            None if step is None else self._source.query_ledger(activity.is_step_observed, self._album.id, step)
        )
        return bool(self._album.is_observed if is_observed is None else is_observed)

    def _get_outline(self, step: int | None) -> Outline:
        return Outline() if step is None else self._outlines.get_outline(step)

    def _load_entries(self, message_ids: list[str]) -> list[Entry]:
        """Return the entries for `message_ids`, omitting those that have since been deleted."""
        missing_ids = set(message_ids) - self._entries.keys()
        self._entries |= self._source.query_albums(outlines.load_entries_by_id, missing_ids)
        return [self._entries[message_id] for message_id in message_ids if message_id in self._entries]

    def _load_sent_messages(self, outline: Outline) -> list[SentMessage]:
        """Return the sent prompt of `outline`, or an empty list if any message has since been deleted."""
        message_ids = [*outline.sent_ids, *outline.original_ids]
        if len(self._load_entries(message_ids)) < len(message_ids):
            return []
        return [record.resolve_entries(self._entries) for record in outline.sent_records]


def open_album(source: ReportSource, album_id: str) -> PromptReader | None:
    album = source.query_albums(activity.get_albums_by_id, [album_id]).get(album_id)
    return PromptReader(source, album) if album else None


def list_stubs(source: ReportSource, album_id: str) -> Stats | None:
    reader = open_album(source, album_id)
    return reader.list_stubs() if reader else None


def get_trim(source: ReportSource, album_id: str, step: int) -> Stats | None:
    reader = open_album(source, album_id)
    return reader.find_trim(step) if reader else None


def describe_session_prompt(source: ReportSource, selection: Selection, with_trims: bool) -> Stats | None:
    """Return the latest prompt of `selection` or, if `with_trims`, its trims. Return None if no text is stored."""
    albums = source.query_albums(activity.list_selected_albums, selection)
    if not albums:
        return None
    # After a reset the active album is empty until the next call, and the retired one holds the last prompt.
    album = next((album for album in albums if album.head is not None), albums[0])
    reader = PromptReader(source, album)
    details = {"trims": reader.list_trims()} if with_trims else reader.describe_prompt()
    return {"session": selection.name, "album": album.id, "retired": bool(album.retired), **details}


def get_message(source: ReportSource, message_id: str) -> Stats | None:
    """Return the original text of `message_id`, truncated to MAX_MESSAGE_CHARS, or None if it does not exist."""
    for entry in source.query_albums(outlines.load_entries, [message_id]):
        text = get_original_text(entry)
        return {
            "recallId": get_recall_id(entry),
            "text": text[:MAX_MESSAGE_CHARS],
            "isCut": len(text) > MAX_MESSAGE_CHARS,
            "attachments": entry.attachments,
        }
    return None


def _index_tool_calls(sent_messages: Iterable[SentMessage]) -> dict[str, ToolCall]:
    return {call.id: call for message in sent_messages for call in message.entry.calls}


def _label_condensed_message(index_entry: Entry, members: dict[str, str]) -> Stats:
    """Return the label of a condensed message. The excerpt skips model turns, which are less informative."""
    lines = [line.partition(": ") for line in index_entry.text.split("\n")]
    excerpts = [excerpt for label, _, excerpt in lines if not label.endswith(Role.MODEL)] or [
        excerpt for _, _, excerpt in lines
    ]
    return {
        "kind": f"{len(members):,} messages",
        "tool": "",
        "gist": ", ".join(dict.fromkeys(excerpts))[:MAX_EXCERPT_CHARS],
    }


def _label_message(entry: Entry, tool_calls: Mapping[str, ToolCall]) -> Stats:
    """Return the label of `entry`. A tool result is labeled with the name and first argument of its call."""
    call = entry.calls[0] if entry.calls else tool_calls.get(entry.call_id)
    excerpt = next((text for _, text in list_arguments(call)), "") if call else entry.text
    kind = "arguments" if entry.calls else "output" if call else entry.role.value
    return {"kind": kind, "tool": call.name if call else "", "gist": " ".join(excerpt[:MAX_EXCERPT_CHARS].split())}
