"""Decides how an album continues after a client's compaction: with its earlier turns, with a recap, or with neither."""

from collections.abc import Sequence
from dataclasses import replace

from acsd.shaping import clients, compaction, merging, prefix, recap
from acsd.shaping.album import Album, Event
from acsd.shaping.compaction import CompactionLink, Summary, SummaryMatch
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Conversation, MessageState, Prompt, SentMessage, sum_tokens, wrap_entries
from acsd.shaping.draft import Draft, strip_invalid_reasoning
from acsd.shaping.entry import Role
from acsd.shaping.identity import Identity
from acsd.shaping.repair import repair_tool_calls
from acsd.shaping.trimming import policy
from acsd.shaping.trimming.decisions import TrimReason, trim_prompt

# No agent compacts automatically below this size, so a smaller prompt cannot trigger another compaction.
MIN_AUTO_COMPACTION_TOKENS = 8_000
# A single compaction of a smaller history, not counting the preamble, is not taken as the client's limit.
MIN_COMPACTED_HISTORY_TOKENS = 16_000
# Between turns the user may have requested it, unless the prompt has this size or fills half the window.
MIN_BETWEEN_TURNS_COMPACTION_TOKENS = 100_000
# A second compaction within this many steps means that the merged prompt was too large for the client.
RECENT_COMPACTION_STEPS = 4
MAX_MERGED_SHARE_OF_COMPACTION_SIZE = 0.8
MAX_RECAP_SHARE_OF_WINDOW = 0.1
MANUAL_PHRASE_SEARCH_ENTRY_COUNT = 4


def resume_album(
    album: Album,
    conversation: Conversation,
    identity: Identity,
    summary_match: SummaryMatch,
    summaries: Sequence[Summary],
    context: ShapingContext,
) -> Draft | None:
    """Return the draft for the first request after a compaction, or None if the client's version stands alone."""
    if not context.keep_after_compaction or _is_manual(album, conversation, identity, summary_match, summaries):
        return None
    link = compaction.find_link(album, conversation, summary_match, identity.identifies_one_conversation)
    if link is None:
        return None
    has_overflowed = album.metadata.overflowed
    is_automatic = not has_overflowed and _is_automatic(link, conversation, context)
    compaction_tokens = round(link.branch.prompt.tokens * context.tokens_per_count) if is_automatic else None
    empty = Draft(
        conversation, link.branch.prompt, link.branch, 0, len(album.steps), compaction_tokens=compaction_tokens
    )
    is_bound = policy.has_bound_reasoning(link.branch.prompt.sent_messages, context)
    can_carry = not (has_overflowed or summary_match.is_opaque or is_bound)
    carried = _carry_turns(empty, link, summary_match, context) if can_carry else None
    return carried or _add_recap(empty, link, summary_match, context)


def _is_manual(
    album: Album,
    conversation: Conversation,
    identity: Identity,
    summary_match: SummaryMatch,
    summaries: Sequence[Summary],
) -> bool:
    """Return whether the client marks the compaction as requested by the user."""
    nearby_entries = conversation.entries[summary_match.position :][:MANUAL_PHRASE_SEARCH_ENTRY_COUNT]
    return (
        identity.is_manual
        or compaction.is_manual_summary(album, summaries, summary_match.replies)
        or any(
            phrase in entry.text
            for entry in nearby_entries
            if entry.role is Role.USER
            for phrase in clients.MANUAL_PHRASES
        )
    )


def _is_automatic(link: CompactionLink, conversation: Conversation, context: ShapingContext) -> bool:
    """Return whether the client compacted because of the prompt's size. Most clients do not report the cause."""
    prompt = link.branch.prompt
    if prompt.tokens < MIN_AUTO_COMPACTION_TOKENS:
        return False
    step = link.branch.step
    for _ in range(RECENT_COMPACTION_STEPS):
        if step.event is Event.COMPACTION:
            return True
        step = step.parent or step
    final_entry = next((entry for entry in reversed(conversation.entries) if entry.role is not Role.SYSTEM), None)
    # After a manual compaction, a client calls the model only when the user has written again.
    if final_entry and not recap.extract_words(final_entry):
        return sum_tokens(prompt.sent_messages) >= MIN_COMPACTED_HISTORY_TOKENS
    window_tokens = context.window_tokens or context.window_hint_tokens or 2 * MIN_BETWEEN_TURNS_COMPACTION_TOKENS
    return prompt.tokens * context.tokens_per_count >= min(MIN_BETWEEN_TURNS_COMPACTION_TOKENS, window_tokens / 2)


def _carry_turns(
    empty: Draft, link: CompactionLink, summary_match: SummaryMatch, context: ShapingContext
) -> Draft | None:
    """Return a draft with the earlier turns, or None if they cost too much or would trigger another compaction."""
    conversation, previous_tokens = empty.conversation, link.branch.prompt.tokens
    floor = policy.compute_limits(link.branch.prompt, context).floor
    # A direct connection pays only for the summary, so no cache hit can repay what is carried above the floor.
    is_priced = context.waterline.policy == "priced" and context.read_price is not None
    if is_priced and (previous_tokens > floor or context.is_carry_stopped):
        return None
    # Carried turns would bring the next compaction closer if this one was automatic, so assume that it was.
    if sum_tokens(link.branch.prompt.sent_messages) >= MIN_COMPACTED_HISTORY_TOKENS:
        empty = replace(empty, compaction_tokens=round(previous_tokens * context.tokens_per_count))
    sent_messages = merging.merge_histories(link, conversation, summary_match)
    merged = _append_step(
        empty, merging.restore_alternation(sent_messages, conversation, context), summary_match, context
    )
    if previous_tokens <= floor and not empty.compaction_tokens:
        return merged
    trimmed = trim_prompt(merged, TrimReason(Event.WATERLINE), context, ceiling=previous_tokens)
    return trimmed if trimmed.prompt.tokens <= MAX_MERGED_SHARE_OF_COMPACTION_SIZE * previous_tokens else None


def _add_recap(empty: Draft, link: CompactionLink, summary_match: SummaryMatch, context: ShapingContext) -> Draft:
    """Return a draft with the client's own history and, where it invalidates no new reasoning, a recap."""
    entries, position = empty.conversation.entries, summary_match.position
    sent_messages = wrap_entries(entries)
    if not summary_match.is_opaque:
        position = next((index for index in range(position, -1, -1) if entries[index].role is Role.USER), -1)
    later_turns = [entry for entry in entries[position + 1 :] if entry.role is Role.MODEL]
    if not summary_match.is_opaque:
        # The client's summary has already invalidated the retained turns: those of the branch, and the reply to it.
        tail_end = max(summary_match.position + 1, link.tail.request_start + link.tail.length)
        later_turns = [entry for entry in entries[tail_end:] if entry.role is Role.MODEL][1:]
    has_valid_reasoning = context.binds_reasoning and any(turn.signed for turn in later_turns)
    limits = (context.window_tokens, empty.compaction_tokens)
    max_tokens = min([recap.MAX_TOKENS, *(MAX_RECAP_SHARE_OF_WINDOW * tokens for tokens in limits if tokens)])
    max_tokens = int(max_tokens / max(1.0, context.tokens_per_count))
    if position < 0 or has_valid_reasoning or recap.has_recap(entries):
        return _append_step(empty, sent_messages, summary_match, context)
    text = recap.build_recap(link.branch, link.end, entries, context.recall_tool, max_tokens)
    if summary_match.is_opaque:
        message = SentMessage(context.editor.make_user_message(text), position, None, MessageState.SYNTHETIC, True)
        sent_messages.insert(position + 1, message)
    else:
        entry = context.editor.append_note(entries[position], text)
        sent_messages[position] = replace(sent_messages[position], entry=entry, has_external_text=True)
    prompt = Prompt(empty.conversation.preamble, sent_messages)
    prompt = strip_invalid_reasoning(prompt, empty.conversation.to_prompt(), context)
    return _append_step(empty, prompt.sent_messages, summary_match, context)


def _append_step(
    empty: Draft, sent_messages: list[SentMessage], summary_match: SummaryMatch, context: ShapingContext
) -> Draft:
    """Return `empty` with a compaction step for the repaired `sent_messages`."""
    client_preamble = empty.conversation.preamble
    preamble = prefix.select_stable_preamble(empty.step, client_preamble, shares_turn=not context.binds_reasoning)
    sent_messages, repairs = repair_tool_calls(sent_messages, context)
    prompt = prefix.append_current_values(Prompt(preamble, sent_messages), client_preamble, context.editor)
    return replace(empty, repairs=tuple(repairs)).append_step(prompt, summary_match.position, context, Event.COMPACTION)
