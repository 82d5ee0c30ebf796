"""The drafts that follow a provider's rejection: the client's own prompt, and the reversal of a trim."""

from acsd.shaping import draft
from acsd.shaping.album import Album, Event, Match, Step
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Conversation, Prompt, wrap_entries
from acsd.shaping.draft import Draft


def build_verbatim_retry(album: Album, conversation: Conversation, context: ShapingContext) -> Draft:
    """Return a draft of the client's own prompt, with no repair or trim. Its step is detached from the tree."""
    prompt = Prompt(conversation.preamble, wrap_entries(conversation.entries))
    empty_draft = draft.start_draft(album, Match([], None), conversation)
    return draft.detach_steps(empty_draft.append_step(prompt, 0, context))


def revert_trims(album: Album, conversation: Conversation, started_at: float) -> Draft | None:
    """Return a draft that undoes the trims of the call at `started_at`, or None if it made none.

    A trim that fits a merged history below the client's compaction size stays.
    """
    match = album.match_prefix(conversation)
    if match.branch is None:
        return None
    step, anchors = match.branch.step, []
    while _is_trim_of_call(step, started_at) and step.parent and step.parent.event is not Event.COMPACTION:
        anchors.append(step.anchor)
        step = step.parent
    if not anchors:
        return None
    base, number = album.get_branch(step), len(album.steps)
    restoring_step = Step(
        number=number,
        parent=step,
        shared_entry_count=len(base.entries),
        entries=[],
        shared_message_count=len(base.prompt.sent_messages),
        sent_messages=[],
        preamble=step.preamble,
        anchor=min(anchors),
        model=step.model,
        created_at=started_at,
    )
    return Draft(conversation, base.prompt, base, match.depth, number + 1, (restoring_step,))


def _is_trim_of_call(step: Step, started_at: float) -> bool:
    return step.created_at == started_at and step.event is not None and step.event.is_trim
