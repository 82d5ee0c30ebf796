"""Detects that a client replaced its history with a summary, and links the request to the summarized branch.

Detection requires a known client's marker or header. A link requires a session id or a retained tail. The text of a
recorded summary is neither, since a user can paste it into a new conversation; it only selects among branches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from propcache.api import cached_property

from acsd.shaping import clients, coverage, prefix
from acsd.shaping.album import Album, Branch, Event, Step
from acsd.shaping.conversation import Conversation, Preamble, identifies_conversation
from acsd.shaping.entry import Entry, Role
from acsd.shaping.identity import Identity

# Some clients keep the first few turns before the summary.
MAX_TURNS_BEFORE_SUMMARY = 4
MIN_SUMMARY_CHARS = 16
MIN_DISTINCTIVE_CHARS = 60
MAX_TAIL_CANDIDATES = 50
MAX_TAIL_BRANCHES = 4
MIN_QUOTED_FRACTION = 0.9


@dataclass(frozen=True)
class Summary:
    """The recorded reply to a summary request."""

    credential: str
    album_id: str
    step: int
    text: str
    manual: bool = False

    @cached_property
    def body(self) -> str:
        """`text` without the analysis block and summary tags, which clients remove."""
        return self.text.rpartition("</analysis>")[2].replace("<summary>", "").replace("</summary>", "").strip()


@dataclass(frozen=True)
class SummaryMatch:
    """A summary detected in a request."""

    position: int  # index of the entry that contains the summary
    replies: tuple[Summary, ...]  # the recorded replies that the entry quotes, newest first
    is_ambiguous: bool = False  # a user might have written it, so a session id alone is not a sufficient link
    is_opaque: bool = False  # the provider wrote and encrypted it


@dataclass(frozen=True)
class RetainedTail:
    """Consecutive entries after the summary that are also in the summarized branch."""

    request_start: int = 0  # index in the request's entries
    branch_start: int = 0  # index in the branch's entries
    length: int = 0


@dataclass(frozen=True)
class CompactionLink:
    """The branch that a request's summary replaces, and the entries retained from it."""

    branch: Branch
    tail: RetainedTail
    end: int  # number of the branch's leading entries that the summary and the tail cover


def is_summary_request(conversation: Conversation) -> bool:
    """Return whether `conversation` asks the model to summarize the history."""
    user_entry = conversation.final_user_entry
    if user_entry is None or user_entry.text.startswith(clients.SUMMARY_PREFIXES):
        return False
    if any(
        clients.has_phrase_near_start(entry.text, clients.SUMMARIZER_PHRASES)
        for entry in (*conversation.preamble.system, user_entry)
    ):
        return True
    # A summary can itself contain the phrases of a summary request.
    return clients.is_summary_request_text(user_entry.text) and not (
        conversation.first_turn_index is None and has_summary_prefix(user_entry.text)
    )


def is_title_request(conversation: Conversation) -> bool:
    """Return whether `conversation` asks the model for a session title."""
    system = conversation.preamble.system
    return conversation.first_turn_index is None and any(
        clients.has_phrase_near_start(entry.text, clients.TITLE_PHRASES) for entry in system
    )


def find_summary(
    conversation: Conversation, matched_count: int, identity: Identity, summaries: Sequence[Summary]
) -> SummaryMatch | None:
    """Return the summary near the start of `conversation`, after its first `matched_count` entries, or None.

    `summaries` are the recorded replies that an entry may quote.
    """
    entries, turn_count, first_new_position = conversation.entries, 0, None
    if is_summary_request(conversation):
        return None
    for position, entry in enumerate(entries):
        turn_count += entry.role is Role.MODEL
        if turn_count > MAX_TURNS_BEFORE_SUMMARY:
            break
        if position < matched_count or entry.role is Role.RESULT:
            continue
        if entry.text.startswith(clients.STANDALONE_SUMMARY_PREFIXES):
            return None
        first_new_position = position if first_new_position is None else first_new_position
        quoted_replies = _find_quoted_replies(
            entry, [reply for reply in summaries if reply.credential == identity.credential]
        )
        is_reply_to_summary_prompt = (
            entry.role is Role.MODEL and entries[position - 1].text.strip() in clients.SUMMARY_PROMPTS
        )
        if position and entry.role is Role.MODEL and clients.is_summary_request_text(entries[position - 1].text):
            continue  # a normal reply to the user's request for a summary
        if entry.role is Role.OTHER and entry.name in clients.SUMMARY_ITEM_TYPES:
            return SummaryMatch(position, (), is_opaque=True)
        if is_reply_to_summary_prompt or (quoted_replies and identity.has_compacted):
            return SummaryMatch(position, quoted_replies)
        if has_summary_prefix(entry.text):
            is_quoted = entry.role is Role.USER and not is_summary_text(clients.extract_user_text(entry.text))
            return SummaryMatch(position, quoted_replies, is_ambiguous=is_quoted and not identity.has_compacted)
        if entry.text.startswith(clients.AMBIGUOUS_SUMMARY_PREFIXES):
            return SummaryMatch(position, (), is_ambiguous=True)
    return SummaryMatch(first_new_position, ()) if identity.has_compacted and first_new_position is not None else None


def find_link(
    album: Album, conversation: Conversation, summary_match: SummaryMatch, has_unique_id: bool
) -> CompactionLink | None:
    """Return a link to the branch of `album` that was summarized, or None if nothing ties the request to one.

    `has_unique_id` is whether the request's id identifies a single conversation.
    """
    request_branch, transcript = _find_summary_request(album, summary_match, has_unique_id), None
    if request_branch and not any(entry.role is Role.MODEL for entry in request_branch.entries):
        transcript, request_branch = request_branch.entries, None  # the history was flattened into one message
    tail_branches = [
        album.get_branch(step)
        for turn in select_tail_turns(conversation, summary_match)
        for step in album.find_steps_with_turn(turn)[:MAX_TAIL_BRANCHES]
    ]
    links = [
        CompactionLink(branch, _find_tail(branch, conversation, summary_match), len(branch.entries))
        for branch in (request_branch, _find_agent_head(album, conversation), *tail_branches[:MAX_TAIL_BRANCHES])
        if branch
    ]
    head_preamble = album.head.prompt.preamble if album.head else Preamble()

    def is_same_agent(link: CompactionLink) -> bool:
        preambles = [link.branch.prompt.preamble, *([head_preamble] if link.branch is request_branch else [])]
        is_certain = has_unique_id and link.tail.length >= 2
        return is_certain or any(prefix.is_same_agent(preamble, conversation.preamble) for preamble in preambles)

    links = list(filter(is_same_agent, links))
    link = max(links, key=lambda link: link.tail.length, default=None)
    if link is None or _is_summary_edit(link, summary_match) or not _replaces_turns(link.branch, conversation):
        return None
    if not has_unique_id or summary_match.is_ambiguous:
        rivals = [] if link.branch is request_branch else links
        if not _is_tail_conclusive(link, rivals, conversation, summary_match, link.branch is request_branch):
            return None
    end = _find_branch_end(link, conversation)
    if not link.tail.length and link.branch is not request_branch:
        # The client may have undone turns since the branch was sent, so keep only what the summary demonstrably covers.
        if summary_match.is_opaque:
            retained_entries = conversation.entries[: summary_match.position]
            end = coverage.count_before_missing_message(link.branch.entries[:end], retained_entries)
        elif transcript:
            end = coverage.count_transcribed_entries(link.branch.entries[:end], transcript)
        elif summary_match.replies:
            return None  # the summary was written for another album
    return replace(link, end=end) if end else None


def _find_summary_request(album: Album, summary_match: SummaryMatch, has_unique_id: bool) -> Branch | None:
    """Return the branch of the request that the summary answers: by its recorded reply, or else the latest one."""
    for reply in summary_match.replies:
        if reply.album_id == album.id and reply.step < len(album.steps):
            return album.get_branch(album.steps[reply.step])
    return find_pending_summary_request(album) if has_unique_id else None


def find_pending_summary_request(album: Album) -> Branch | None:
    """Return the branch of the latest summary request after the head of `album`, or None."""
    later_steps = album.steps[(album.metadata.head or 0) + 1 :][-prefix.MAX_STEPS_SEARCHED :]
    return next(filter(_ends_with_summary_request, map(album.get_branch, reversed(later_steps))), None)


def is_manual_summary(album: Album, summaries: Sequence[Summary], quoted_replies: Sequence[Summary] = ()) -> bool:
    """Return whether the user requested the newest summary that is quoted or was written after the album's head."""
    head = album.metadata.head or 0
    replies = (reply for reply in summaries if reply.album_id == album.id)
    return next((reply.manual for reply in replies if reply in quoted_replies or reply.step > head), False)


def _find_agent_head(album: Album, conversation: Conversation) -> Branch | None:
    """Return the newest branch with the request's instructions, skipping later sub-agent and side calls.

    Fall back to the album's head.
    """
    head = [] if album.metadata.head is None else [album.steps[album.metadata.head]]
    for step in (*head, *reversed(album.steps[-prefix.MAX_STEPS_SEARCHED :])):
        is_live = step.anchor < step.entry_count
        if is_live and prefix.has_same_instructions(
            step.preamble.system, conversation.preamble.system, ignore_volatile=True
        ):
            return album.get_branch(step)
    return album.head


def _ends_with_summary_request(branch: Branch) -> bool:
    return is_summary_request(Conversation(branch.prompt.preamble, branch.entries))


def select_tail_turns(conversation: Conversation, summary_match: SummaryMatch) -> list[Entry]:
    """Return the model turns to look up a retained tail by: the last three (the last may be new) and the first."""
    turns = [entry for entry in conversation.entries[summary_match.position + 1 :] if entry.role is Role.MODEL]
    return [*turns[:-4:-1], *turns[:1]] if len(turns) > 3 else turns[::-1]


def _find_branch_end(link: CompactionLink, conversation: Conversation) -> int:
    """Return how many of the branch's entries to keep, excluding undone turns and the summary request."""
    branch_entries, tail = link.branch.entries, link.tail
    end = tail.branch_start + tail.length if tail.length else len(branch_entries)
    if _ends_with_summary_request(link.branch):
        end = min(end, max(position for position, entry in enumerate(branch_entries) if entry.role is Role.USER))
    while end < len(branch_entries) and branch_entries[end].role is Role.RESULT:
        end += 1
    unanswered = {
        entry.digest for entry in conversation.entries[conversation.answered_count :] if entry.role is Role.USER
    }
    while end and branch_entries[end - 1].digest in unanswered:
        end -= 1
    return end


def _find_tail(branch: Branch, conversation: Conversation, summary_match: SummaryMatch) -> RetainedTail:
    """Return the first distinctive run of entries after the summary that `branch` contains, or an empty tail."""
    entries, branch_entries = conversation.entries, branch.entries
    positions_by_digest: dict[bytes, list[int]] = {}
    for position, entry in enumerate(branch_entries):
        for digest in {entry.digest, *entry.variant_digests}:
            positions_by_digest.setdefault(digest, []).append(position)

    def match_run(request_start: int, branch_start: int) -> RetainedTail:
        pairs = zip(entries[request_start:], branch_entries[branch_start:], strict=False)
        return RetainedTail(
            request_start, branch_start, len(list(takewhile(lambda pair: pair[0].is_variant_of(pair[1]), pairs)))
        )

    for request_start in range(summary_match.position + 1, len(entries)):
        runs = [
            match_run(request_start, position)
            for position in positions_by_digest.get(entries[request_start].digest, [])[-MAX_TAIL_CANDIDATES:][::-1]
        ]
        longest = max(runs, key=lambda tail: tail.length, default=RetainedTail())
        if _is_distinctive(entries[request_start : request_start + longest.length]):
            return longest
    return RetainedTail()


def _is_distinctive(run: list[Entry]) -> bool:
    """Return whether `run` can identify a conversation. Short text such as "Done." occurs in many."""
    has_turn = any(entry.role is Role.MODEL for entry in run)
    return has_turn and (
        any(entry.calls for entry in run) or sum(len(entry.text) for entry in run) >= MIN_DISTINCTIVE_CHARS
    )


def _is_tail_conclusive(
    link: CompactionLink,
    rivals: list[CompactionLink],
    conversation: Conversation,
    summary_match: SummaryMatch,
    is_reply_quoted: bool,
) -> bool:
    """Return whether the tail links the request to the branch without an id.

    A generic exchange does not, nor does a tail that one of `rivals` has after a different history.
    """
    tail = link.tail
    if is_reply_quoted:
        return tail.length >= 2
    earlier_keys = [entry.match_key for entry in link.branch.entries[: tail.branch_start]]
    if not identifies_conversation(conversation.entries[tail.request_start :][: tail.length], min_turn_count=1) or any(
        rival.tail.length == tail.length
        and not _is_compacted_from(link.branch.step, rival.branch.step)
        and [entry.match_key for entry in rival.branch.entries[: rival.tail.branch_start]] != earlier_keys
        for rival in rivals
    ):
        return False
    entries_before_tail = conversation.entries[summary_match.position + 1 : tail.request_start]
    is_aligned = not any(entry.calls for entry in entries_before_tail) or tail.branch_start + tail.length == len(
        link.branch.entries
    )
    return tail.length >= 2 and is_aligned


def _is_compacted_from(step: Step | None, ancestor: Step) -> bool:
    """Return whether `step` descends from `ancestor` through a compaction."""
    has_compaction = False
    while step and step.number > ancestor.number:
        has_compaction = has_compaction or step.event is Event.COMPACTION
        step = step.parent
    return has_compaction and step is ancestor


def _is_summary_edit(link: CompactionLink, summary_match: SummaryMatch) -> bool:
    """Return whether the branch has a summary at the same position, and nothing indicates a newer compaction."""
    previous_entries = link.branch.entries[summary_match.position : summary_match.position + 1]
    had_summary = any(has_summary_prefix(entry.text) or is_summary_text(entry.text) for entry in previous_entries)
    is_newer = _ends_with_summary_request(link.branch) or link.tail.branch_start > link.tail.request_start
    return (
        had_summary
        and not is_newer
        and _find_quoted_replies(previous_entries[0], summary_match.replies) == summary_match.replies
    )


def _replaces_turns(branch: Branch, conversation: Conversation) -> bool:
    """Return whether `conversation` omits a model turn of `branch`. If not, the summary replaced nothing."""
    request_digests = {entry.digest for entry in conversation.entries}
    return any(entry.role is Role.MODEL and entry.digest not in request_digests for entry in branch.entries)


def is_summary_text(text: str) -> bool:
    return text.startswith(clients.SUMMARY_PREFIXES + clients.AMBIGUOUS_SUMMARY_PREFIXES)


def has_summary_prefix(text: str) -> bool:
    return any(
        text.startswith(summary_prefix) or f"\n{summary_prefix}" in text for summary_prefix in clients.SUMMARY_PREFIXES
    )


def _find_quoted_replies(entry: Entry, replies: Sequence[Summary]) -> tuple[Summary, ...]:
    """Return the `replies` that `entry` quotes most completely. Summaries from one template share many lines."""
    fractions = [_compute_quoted_fraction(entry, reply) for reply in replies]
    max_fraction = max([MIN_QUOTED_FRACTION, *fractions])
    return tuple(reply for reply, fraction in zip(replies, fractions, strict=True) if fraction >= max_fraction)


def _compute_quoted_fraction(entry: Entry, reply: Summary) -> float:
    """Return the fraction of `reply.body` that `entry` contains. Only a verbatim copy scores 1.0."""
    if 2 * len(entry.text) < len(reply.body) or len(reply.body) < MIN_SUMMARY_CHARS:
        return 0.0
    if reply.body in entry.text:
        return 1.0
    lines = [line for line in map(str.strip, reply.body.splitlines()) if line]
    return 0.99 * sum(len(line) for line in lines if line in entry.text) / sum(map(len, lines))
