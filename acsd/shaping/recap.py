"""Builds the recap that supplements a client's summary when the earlier turns are not carried past a compaction.

A recap quotes the user's earlier messages, lists the files and identifiers in use, and says how to recall the rest. The
next recap parses this one from the stored prompt, so its markup is part of the database format.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from acsd.shaping import clients, compaction
from acsd.shaping.album import Album, Branch
from acsd.shaping.compaction import Summary
from acsd.shaping.conversation import MessageState
from acsd.shaping.entry import Entry, Role
from acsd.shaping.trimming.identifiers import IdentifierTracker, get_visible_text
from acsd.shaping.trimming.stubs import get_recall_id
from acsd.shaping.trimming.tool_kinds import ToolKind, classify_call
from acsd.tokens import count_tokens

MAX_TOKENS = 6_000
# Claude Code replaces a hook's output with a preview above 10,000 characters.
MAX_HOOK_TOKENS = 2_700
# Other tokenizers count more than tiktoken does.
USABLE_SHARE = 0.9
# The share of the budget, in characters, for the list of files, and again for the list of identifiers.
LIST_SHARE = 0.07
CHARS_PER_TOKEN = 4
# If the quotes do not fit, each is shortened to the first of these lengths with which they do.
QUOTE_LENGTHS = 24_000, 12_000, 6_000, 3_000, 1_500, 800, 400
MAX_SCANNED_TURNS = 150
MAX_SCANNED_CHARS = 4_000

START_TAG, END_TAG = "<acsd-recap>", "</acsd-recap>"
_INTRODUCTION = "The user's messages from before the summary, verbatim and oldest first. Later ones prevail."
_FILES_LABEL = "Files in use: "
_QUOTE = re.compile(r"^<user (?P<id>[0-9a-f]{10})>\n(?P<text>.*?)\n</user (?P=id)>$", re.DOTALL | re.MULTILINE)
_FILES_LINE = re.compile(rf"^{_FILES_LABEL}(.*)$", re.MULTILINE)
_RULE = re.compile(
    r"\b(?:never|always|must|only|do not|don['\u2019]?t|avoid|without|instead|stop|make sure|from now on)\b",
    re.IGNORECASE,
)


class _Quote(NamedTuple):
    """A message from the user."""

    recall_id: str
    text: str

    def format_block(self, max_chars: int) -> str:
        text = self.text
        if len(text) > max_chars:
            text = f"{text[: max_chars // 2]}\n[… recall this message for the rest …]\n{text[-max_chars // 3 :]}"
        return f"<user {self.recall_id}>\n{text}\n</user {self.recall_id}>"


def build_recap(
    branch: Branch, end: int, visible_entries: Sequence[Entry], recall_tool: str = "", max_tokens: int = MAX_TOKENS
) -> str:
    """Return the recap of the first `end` entries of `branch`, in at most `max_tokens`.

    It omits what `visible_entries` contain. `recall_tool` is the name of acsd's recall tool, if the model has it.
    """
    entries = _list_earlier_entries(branch, end)
    # Only sent messages have the recaps that acsd added. A client's entry has those that a hook added.
    sent_entries = [message.entry for message in branch.prompt.sent_messages if message.has_external_text]
    earlier_recaps = [recap for entry in (*sent_entries, *entries) if (recap := _extract_recap(entry))]
    visible_texts = {extract_words(entry) for entry in visible_entries}
    quotes = [quote for quote in _collect_quotes(earlier_recaps, entries) if quote.text not in visible_texts]

    budget = int(USABLE_SHARE * max_tokens)
    max_list_chars = int(LIST_SHARE * budget * CHARS_PER_TOKEN)
    turns = [entry for entry in reversed(entries) if entry.role is Role.MODEL][:MAX_SCANNED_TURNS]
    files = _format_files(turns, earlier_recaps, max_list_chars)
    tracker = IdentifierTracker(visible_entries)
    tracker.mark_seen(files)
    model_text = "\n".join(get_visible_text(turn)[:MAX_SCANNED_CHARS] for turn in turns)
    names = tracker.format_unseen(model_text, max_list_chars).strip()
    header, footer = (
        [START_TAG, _INTRODUCTION if quotes else ""],
        [files, names, _format_recall_line(recall_tool), END_TAG],
    )
    blocks = _fit_quotes(quotes, budget - _measure_text("\n".join([*header, *footer])))
    return "\n".join(filter(None, [*header, *blocks, *footer]))


def build_hook_recap(album: Album, summaries: Sequence[Summary]) -> str:
    """Return the recap for the compaction that the client of `album` has just made, unless it was manual."""
    head, request_branch = album.head, compaction.find_pending_summary_request(album)
    if head is None or compaction.is_manual_summary(album, summaries):
        return ""
    branch = request_branch or head
    entries = branch.entries
    end = (
        max(index for index, entry in enumerate(entries) if entry.role is Role.USER) if request_branch else len(entries)
    )
    return build_recap(branch, end, (), max_tokens=MAX_HOOK_TOKENS)


def has_recap(entries: Iterable[Entry]) -> bool:
    return any(map(_extract_recap, entries))


def _list_earlier_entries(branch: Branch, end: int) -> list[Entry]:
    """Return the originals that `branch` carried past an earlier compaction, then its first `end` entries."""
    client_entries = {entry.id for entry in branch.entries}
    carried_entries = [
        message.source
        for message in branch.prompt.sent_messages
        if message.has_external_text
        and message.source
        and message.state is not MessageState.CONDENSED
        and message.source.id not in client_entries
    ]
    return [*carried_entries, *branch.entries[:end]]


def _extract_recap(entry: Entry) -> str:
    """Return the recap in a user or system message, or an empty string."""
    return entry.text.partition(START_TAG)[2].rpartition(END_TAG)[0] if entry.role in (Role.USER, Role.SYSTEM) else ""


def extract_words(entry: Entry) -> str:
    """Return what the user wrote in `entry`. A summary and a client's own prompts are not the user's words."""
    if entry.role is not Role.USER:
        return ""
    text = clients.extract_user_text(entry.text)
    is_generated = compaction.is_summary_text(text) or text in clients.SUMMARY_PROMPTS or text.startswith(START_TAG)
    return "" if is_generated else text


def _collect_quotes(earlier_recaps: list[str], entries: list[Entry]) -> list[_Quote]:
    """Return the user's messages, oldest first. One that was repeated appears at its last occurrence."""
    quotes = [_Quote(match["id"], match["text"]) for recap in earlier_recaps for match in _QUOTE.finditer(recap)]
    quotes += [_Quote(get_recall_id(entry), text) for entry in entries if (text := extract_words(entry))]
    return list({quote.text: quote for quote in reversed(quotes)}.values())[::-1]


def _fit_quotes(quotes: list[_Quote], budget: int) -> list[str]:
    """Return the formatted `quotes` within `budget` tokens. Long ones are shortened before any is omitted."""
    for max_chars in QUOTE_LENGTHS:
        blocks = [quote.format_block(max_chars) for quote in quotes]
        if sum(map(len, blocks)) <= budget * CHARS_PER_TOKEN and sum(map(_measure_text, blocks)) <= budget:
            return blocks
    # Keep the task, then the messages that state a rule, then the newest.
    selected = set()
    for index in sorted(range(len(blocks)), key=lambda index: (index > 0, not _RULE.search(blocks[index]), -index)):
        if len(blocks[index]) <= budget * CHARS_PER_TOKEN and (size := _measure_text(blocks[index])) <= budget:
            selected.add(index)
            budget -= size
    return [block for index, block in enumerate(blocks) if index in selected]


def _format_files(turns: list[Entry], earlier_recaps: list[str], max_chars: int) -> str:
    """Return the line that lists the edited files, then the files that were read, then those of earlier recaps."""
    infos = sorted(
        (classify_call(call) for turn in turns for call in turn.calls), key=lambda info: info.kind is not ToolKind.EDIT
    )
    earlier_files = [
        name for recap in earlier_recaps for line in _FILES_LINE.findall(recap)[-1:] for name in line.split(", ")
    ]
    names = []
    for name in dict.fromkeys(chain(*(info.files for info in infos), earlier_files)):
        if len(name) + 2 <= max_chars:
            names.append(name)
            max_chars -= len(name) + 2
    return _FILES_LABEL + ", ".join(names) if names else ""


def _format_recall_line(recall_tool: str) -> str:
    search, recall = "`acsd search WORDS`", "`acsd recall ID`"
    if recall_tool:
        search, recall = f'{recall_tool.removesuffix("recall")}search(query="WORDS")', f'{recall_tool}(id="ID")'
    return f"All earlier messages and tool results are stored intact. Find one with {search}; read it with {recall}."


def _measure_text(text: str) -> int:
    """Return the tokens of `text` and a line break, by tiktoken or by its length, whichever is more."""
    return max(count_tokens(text), len(text) // CHARS_PER_TOKEN) + 1
