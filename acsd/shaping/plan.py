"""Builds the draft of a request from its album: a continuation, a fork or a compaction."""

from collections.abc import Sequence

from acsd.shaping import compaction, draft, overlap, prefix, resuming
from acsd.shaping.album import Album, Event, Match
from acsd.shaping.compaction import Summary
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Conversation
from acsd.shaping.draft import Draft
from acsd.shaping.identity import Identity
from acsd.shaping.trimming.decisions import find_trim_reason, trim_prompt
from acsd.shaping.trimming.references import restore_referenced_results


def can_inherit(album: Album, match: Match, conversation: Conversation) -> bool:
    """Return whether the request's history may have been copied from another album."""
    return album.metadata.inherits and not match.shares_turn(conversation)


def extend_prompt(
    album: Album,
    match: Match,
    conversation: Conversation,
    identity: Identity,
    context: ShapingContext,
    fork_sources: Sequence[Album] = (),
    summaries: Sequence[Summary] = (),
) -> Draft:
    """Return a draft of the sent prompt that the request continues, with its new entries appended.

    `fork_sources` are the albums that the history may have been copied from. `summaries` are the recorded replies to
    summary requests, used to detect a compaction.
    """
    forks = [fork for source in fork_sources if (fork := draft.fork_draft(album, source, conversation, context))]
    initial = (
        max(forks, key=lambda fork: fork.matched_count) if forks else draft.start_draft(album, match, conversation)
    )
    summary_match = compaction.find_summary(conversation, initial.matched_count, identity, summaries)
    extended = summary_match and resuming.resume_album(album, conversation, identity, summary_match, summaries, context)
    if not extended:
        extended = draft.extend_draft(initial, album, match, context, restore_referenced_results)
        extended = overlap.reference_head(extended, album.head)
    return draft.strip_draft_reasoning(extended, context) if album.metadata.has_void_reasoning else extended


def build_uncommitted_retry(album: Album, conversation: Conversation, context: ShapingContext) -> Draft:
    """Return a draft built from the request alone, ignoring earlier prompts. Its steps are detached from the tree."""
    empty_match = Match([], None)
    empty_draft = draft.start_draft(album, empty_match, conversation)
    retry = draft.extend_draft(empty_draft, album, empty_match, context, restore_referenced_results)
    retry = draft.strip_draft_reasoning(retry, context) if album.metadata.has_void_reasoning else retry
    reason = find_trim_reason(retry, context, force_pricing=True)
    return draft.detach_steps(trim_prompt(retry, reason, context) if reason else retry)


def select_head(album: Album, sent_draft: Draft) -> int | None:
    """Return the step number of the album's head after `sent_draft`. A title or summary call does not advance it."""
    head, conversation = album.head, sent_draft.conversation
    is_side_call = head is not None and (
        compaction.is_summary_request(conversation)
        or (
            conversation.first_turn_index is None
            and len(head.entries) > len(conversation.entries)
            and not any(step.event is Event.COMPACTION for step in sent_draft.steps)
            and not prefix.is_same_agent(head.prompt.preamble, conversation.preamble)
        )
    )
    return album.metadata.head if is_side_call or sent_draft.step is None else sent_draft.step.number
