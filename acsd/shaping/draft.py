"""Builds and edits drafts. No function here commits a step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

from propcache.api import cached_property

from acsd.shaping import prefix
from acsd.shaping.album import Album, Branch, Event, Match, Step, is_identifying_prefix
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import (
    Conversation,
    Preamble,
    Prompt,
    SentMessage,
    count_common_prefix,
    identifies_conversation,
    sum_tokens,
    wrap_entries,
)
from acsd.shaping.entry import Entry, MessageEditor, Role
from acsd.shaping.identity import Lane
from acsd.shaping.repair import repair_tool_calls

ResultRestorer = Callable[[list[SentMessage], int, Conversation, ShapingContext], list[SentMessage]]


@dataclass(frozen=True)
class Draft:
    """The prompt for one request, with the uncommitted steps that would record it."""

    conversation: Conversation
    prompt: Prompt
    base: Branch | None  # the last prompt sent on this path
    matched_count: int  # number of the request's leading entries that `base` covers
    next_number: int
    steps: tuple[Step, ...] = ()
    repairs: tuple[str, ...] = ()
    compaction_tokens: int | None = None  # provider tokens at which the client has just compacted automatically

    @property
    def step(self) -> Step | None:
        """The step that records `prompt`."""
        return self.steps[-1] if self.steps else self.base.step if self.base else None

    def append_step(self, prompt: Prompt, anchor: int, context: ShapingContext, event: Event | None = None) -> "Draft":
        """Return a copy of this draft with `prompt` as its prompt and a new step that records it."""
        parent, entries = self.step, self.conversation.entries
        shared_entry_count = self.matched_count if self.is_unrecorded else len(entries)
        shared_message_count = count_common_prefix(self.prompt.sent_messages, prompt.sent_messages)
        step = Step(
            number=self.next_number,
            parent=parent,
            shared_entry_count=shared_entry_count,
            entries=entries[shared_entry_count:],
            shared_message_count=shared_message_count,
            sent_messages=prompt.sent_messages[shared_message_count:],
            preamble=prompt.preamble,
            anchor=anchor,
            model=context.model,
            created_at=context.now,
            event=event,
        )
        return replace(self, prompt=prompt, steps=(*self.steps, step), next_number=self.next_number + 1)

    @cached_property
    def max_tokens(self) -> int:
        """An upper bound on the prompt's tokens, computed without tokenizing the new messages."""
        shared_count = self.steps[-1].shared_message_count if self.steps else len(self.prompt.sent_messages)
        new_entries = [
            *(message.entry for message in self.prompt.sent_messages[shared_count:]),
            *self.conversation.transient_entries,
        ]
        return (
            self.prompt.preamble.tokens
            + sum_tokens(self.prompt.sent_messages[:shared_count])
            + sum(entry.max_tokens for entry in new_entries)
        )

    @property
    def is_append_only(self) -> bool:
        """Whether the steps add only unmodified client messages."""
        return not self.repairs and all(
            step.event is None
            and all(message.entry is message.source and not message.has_external_text for message in step.sent_messages)
            for step in self.steps
        )

    @property
    def depends_on_history(self) -> bool:
        """Whether earlier calls affect the prompt, so that one built from the request alone could differ."""
        return self.base is not None and not self.conversation.has_same_bytes(self.prompt)

    @property
    def has_edited_base(self) -> bool:
        """Whether the earlier prompt that this draft continues differs from the client's messages."""
        if self.base is None:
            return False
        sent_raws = [message.entry.raw for message in _get_messages_before(self.base, self.matched_count)]
        return sent_raws != [entry.raw for entry in self.base.entries[: self.matched_count]]

    @property
    def is_trimmed(self) -> bool:
        return any(step.event and step.event.is_trim for step in self.steps)

    @property
    def is_trimmed_at_limit(self) -> bool:
        return any(step.event in (Event.WATERLINE, Event.WINDOW) for step in self.steps)

    @property
    def is_unrecorded(self) -> bool:
        """Whether no step contains the request's new entries yet."""
        return not self.steps or self.steps[-1].event is Event.FORK


def start_draft(album: Album, match: Match, conversation: Conversation) -> Draft:
    """Return a draft with the sent prompt of `match.branch`, or with no messages if nothing matched."""
    prompt = match.branch.prompt if match.branch else Prompt(conversation.preamble, [])
    return Draft(conversation, prompt, match.branch, match.depth, len(album.steps))


def fork_draft(album: Album, source_album: Album, conversation: Conversation, context: ShapingContext) -> Draft | None:
    """Return a draft with the sent messages of the history that a fork or sub-agent copied from `source_album`.

    Return None if they share no model turn, or if the messages would add another session's text to the request.
    """
    match = source_album.match_prefix(conversation)
    if not match.branch or not match.shares_turn(conversation):
        return None
    entries = match.branch.entries[: match.depth]
    prompt = Prompt(match.branch.prompt.preamble, _get_messages_before(match.branch, match.depth))
    if not _is_same_session(album, source_album, conversation, match.depth):
        # Even item ids and attribution lines stay with their credential.
        is_same_credential = source_album.identity.credential == album.identity.credential
        get_key = attrgetter("match_key" if is_same_credential else "raw")
        if not _contains_all_text(conversation, entries, prompt.sent_messages, get_key):
            return None
        preamble = prefix.select_stable_preamble(match.branch.step, conversation.preamble, False)
        system = preamble.system if is_same_credential else conversation.preamble.system
        prompt = Prompt(Preamble(system, preamble.tools), prompt.sent_messages)
    anchor = max(position for position, entry in enumerate(entries) if entry.role is Role.MODEL)
    model, number = match.branch.step.model, len(album.steps)
    step = Step(
        number, None, 0, entries, 0, prompt.sent_messages, prompt.preamble, anchor, model, context.now, Event.FORK
    )
    return Draft(conversation, prompt, Branch(step, entries, prompt), match.depth, number + 1, (step,))


def build_fallback_prompt(album: Album, conversation: Conversation) -> Prompt:
    """Return the last committed prompt plus the new entries, skipping every stage that could fail."""
    match, client_preamble = album.match_prefix(conversation), conversation.preamble
    sent_preamble = match.branch.prompt.preamble if match.branch else client_preamble
    sent_messages = _get_messages_before(match.branch, match.depth) + wrap_entries(conversation.entries, match.depth)
    digests = [
        [entry.digest for entry in (*preamble.tools, *preamble.system)] for preamble in (sent_preamble, client_preamble)
    ]
    return Prompt(sent_preamble if digests[0] == digests[1] else client_preamble, sent_messages)


def extend_draft(
    draft: Draft, album: Album, match: Match, context: ShapingContext, restore_results: ResultRestorer
) -> Draft:
    """Return `draft` with the request's new entries appended and repaired, and no new step for a repeated request.

    `restore_results` appends the archived text that a new result only refers to.
    """
    conversation, base = draft.conversation, draft.base
    sent_messages = _get_messages_before(base, draft.matched_count)
    has_model_changed = base is not None and base.step.model != context.model
    # The client may have removed content because the new model cannot read it.
    if has_model_changed:
        sent_messages = apply_client_edits(sent_messages, conversation, context)
    repaired_count = 0 if has_model_changed else count_common_prefix(sent_messages, draft.prompt.sent_messages)

    def find_result(turn: SentMessage, call_id: str) -> Entry | None:
        is_matched = turn.position < match.depth and not turn.has_external_text
        # Without an id, another conversation may have made an equal call, unless the call itself is unique.
        is_own_call = album.identity.identifies_one_conversation or identifies_conversation(
            [conversation.entries[turn.position]], min_turn_count=2
        )
        return album.find_recorded_result(match.path[turn.position], call_id) if is_matched and is_own_call else None

    first_turn = conversation.first_turn_index
    # On a second call the album does not contain the first model turn yet, so only a unique id confirms the match.
    shares_turn = (
        first_turn is not None and draft.matched_count > first_turn - album.identity.identifies_one_conversation
    )
    preamble = prefix.select_stable_preamble(draft.step, conversation.preamble, shares_turn)
    unrepaired = Prompt(preamble, sent_messages + wrap_entries(conversation.entries, draft.matched_count))
    sent_messages, repairs = repair_tool_calls(
        unrepaired.sent_messages, context, repaired_count, find_result, None if draft.steps else album.call_ids
    )
    sent_messages = restore_results(sent_messages, draft.matched_count, conversation, context)
    if (
        context.recalled_text
        and sent_messages
        and sent_messages[-1].entry.role is Role.USER
        and sent_messages[-1].position >= draft.matched_count
    ):
        sent_messages[-1] = replace(
            sent_messages[-1],
            entry=context.editor.append_note(sent_messages[-1].entry, context.recalled_text),
            has_external_text=True,
        )
    prompt = prefix.append_current_values(Prompt(preamble, sent_messages), conversation.preamble, context.editor)
    prompt = strip_invalid_reasoning(prompt, unrepaired, context) if repairs else prompt
    draft = replace(draft, repairs=tuple(repairs)) if repairs else draft
    is_repeat = base and draft.matched_count == len(conversation.entries) == len(base.entries)
    if (
        is_repeat
        and prompt.sent_messages == draft.prompt.sent_messages
        and prompt.preamble.raw_entries == draft.prompt.preamble.raw_entries
    ):
        return draft
    return draft.append_step(prompt, max(0, min(draft.matched_count, len(conversation.entries) - 1)), context)


def detach_steps(draft: Draft) -> Draft:
    """Return `draft` with steps that cover no tree node, so that no later request continues them."""
    steps: list[Step] = []
    for step in draft.steps:
        steps.append(replace(step, parent=steps[-1] if steps else None, shared_entry_count=0, entries=[], anchor=0))
    return replace(draft, steps=tuple(steps))


def adopt_retry(album: Album, retry: Draft) -> Draft:
    """Return a draft whose one step attaches the detached `retry` to the tree, without changing its messages."""
    retry_step, conversation = retry.steps[-1], retry.conversation
    entries, message_count, anchor = (
        conversation.entries,
        len(retry.prompt.sent_messages),
        conversation.last_turn_index or 0,
    )
    step = Step(
        len(album.steps),
        retry_step,
        0,
        entries,
        message_count,
        [],
        retry_step.preamble,
        anchor,
        retry_step.model,
        retry_step.created_at,
    )
    return Draft(conversation, retry.prompt, album.get_branch(retry_step), 0, step.number + 1, (step,), retry.repairs)


def apply_client_edits(
    sent_messages: list[SentMessage], conversation: Conversation, context: ShapingContext, start: int = 0
) -> list[SentMessage]:
    """Return `sent_messages` with the client's removed decorations and cleared results applied from index `start`."""
    updated = sent_messages[:]
    for index, message in enumerate(sent_messages[start:], start):
        entry = conversation.entries[message.position]
        if (
            message.source
            and message.source.raw != entry.raw
            and not message.has_external_text
            and entry.is_variant_of(message.source)
        ):
            updated[index] = prefix.rebuild_message(message, entry, context.editor)
    return updated


def strip_invalid_reasoning(prompt: Prompt, original: Prompt, context: ShapingContext) -> Prompt:
    """Strip the signed reasoning after the first difference between `original` and `prompt`.

    A provider that binds reasoning would reject it. For any other provider, return `prompt` unchanged.
    """
    if not context.binds_reasoning:
        return prompt
    valid_count = 0
    if prompt.preamble.raw_entries == original.preamble.raw_entries:
        valid_count = count_common_prefix(
            [message.entry.raw for message in original.sent_messages],
            [message.entry.raw for message in prompt.sent_messages],
        )
        # Reasoning is bound to the messages before its turn, so it stays valid if only the turn itself is edited.
        edited_sources = [
            messages[valid_count].source
            for messages in (original.sent_messages, prompt.sent_messages)
            if valid_count < len(messages)
        ]
        valid_count += len(edited_sources) == 2 and edited_sources[0] is edited_sources[1]
    return Prompt(
        prompt.preamble,
        prompt.sent_messages[:valid_count]
        + [_strip_message_reasoning(message, context.editor) for message in prompt.sent_messages[valid_count:]],
    )


def strip_draft_reasoning(draft: Draft, context: ShapingContext) -> Draft:
    """Strip all signed reasoning after the provider rejected some. A history without any is always valid."""
    sent_messages = [_strip_message_reasoning(message, context.editor) for message in draft.prompt.sent_messages]
    if sent_messages == draft.prompt.sent_messages:
        return draft
    return draft.append_step(
        Prompt(draft.prompt.preamble, sent_messages),
        draft.conversation.last_turn_index or 0,
        context,
        Event.REASONING_STRIPPED,
    )


def strip_conversation_reasoning(conversation: Conversation, editor: MessageEditor) -> Prompt:
    """Return the client's own prompt without signed reasoning."""
    return Prompt(
        conversation.preamble,
        [_strip_message_reasoning(message, editor) for message in wrap_entries(conversation.entries)],
    )


def _strip_message_reasoning(message: SentMessage, editor: MessageEditor) -> SentMessage:
    if not message.entry.signed:
        return message
    return replace(message, entry=editor.strip_signed_reasoning(message.entry), is_reasoning_stripped=True)


def _get_messages_before(branch: Branch | None, position: int) -> list[SentMessage]:
    """Return the sent messages of `branch` for the client entries before index `position`."""
    if branch is None:
        return []
    if position >= len(branch.entries):
        return branch.prompt.sent_messages
    return [message for message in branch.prompt.sent_messages if message.position < position]


def _is_same_session(album: Album, source_album: Album, conversation: Conversation, depth: int) -> bool:
    """Return whether `album` continues the conversation of `source_album`, or belongs to one of its sub-agents."""
    identity, source = album.identity, source_album.identity
    if identity.lane is not Lane.MAIN:
        identity = replace(identity, session_id="")  # some clients give each sub-agent its own
    return (
        (identity.credential, identity.session_key) == (source.credential, source.session_key)
        and not identity.conflicts_with(source)
        and (source.identifies_one_conversation or is_identifying_prefix(conversation, depth))
    )


def _contains_all_text(
    conversation: Conversation,
    originals: list[Entry],
    sent_messages: list[SentMessage],
    get_key: Callable[[Entry], bytes],
) -> bool:
    """Return whether `sent_messages` derive only from `conversation`, whose entries `get_key` compares."""
    entries = conversation.entries
    return list(map(get_key, originals)) == list(map(get_key, entries[: len(originals)])) and not any(
        message.has_external_text
        or message.note
        or (message.is_turn and message.source and get_key(message.source) != get_key(entries[message.position]))
        for message in sent_messages
    )
