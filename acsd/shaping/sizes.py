"""Measures a prompt and its previously sent prefix, both as shaped and as the client wrote it."""

from collections import deque
from typing import NamedTuple

from acsd.shaping import clients
from acsd.shaping.album import AnsweredCall
from acsd.shaping.conversation import Conversation, Preamble, Prompt, count_common_prefix
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Entry

MAX_ANSWERED_PROMPTS = 6


class _AnsweredPrompt(NamedTuple):
    model: str
    step_number: int
    prompt: Prompt
    conversation: Conversation
    first_sizes: tuple[int, int]  # the shaped and the client's tokens of the first prompt that this one extends


class AnsweredPrompts:
    """The latest answered prompt of each recent branch and model of an album: what a provider's cache can hold.

    A draft's base differs from these after an undo, a change of model or a call that failed.
    """

    def __init__(self) -> None:
        self._answered: deque[_AnsweredPrompt] = deque(maxlen=MAX_ANSWERED_PROMPTS)

    def add_prompt(self, draft: Draft, model: str, sizes: tuple[int, int]) -> None:
        """Record that `model` answered `draft`. `sizes` has the tokens of the shaped prompt and of the client's."""
        if self._extends_latest(draft, model) and not draft.is_trimmed:
            sizes = self._answered.pop().first_sizes
        if draft.step:
            self._answered.append(_AnsweredPrompt(model, draft.step.number, draft.prompt, draft.conversation, sizes))

    def measure_cached_prefixes(self, draft: Draft, model: str, hits_only_at_ends: bool) -> tuple[int, int] | None:
        """Return the longest answered prefix, in tokens, of the shaped prompt and of the client's.

        Return None if the prefix shared with `draft.base` is the best estimate. With `hits_only_at_ends`, a prefix
        that no answered prompt has ended in counts only as far as the preamble.
        """
        candidates = [answered for answered in self._answered if answered.model == model]
        if self._extends_latest(draft, model) or not (candidates or (draft.base and draft.base.step.model != model)):
            return None
        current, longest = _split_versions(draft.prompt, draft.conversation), [0, 0]
        for answered in candidates:
            for index, earlier in enumerate(_split_versions(answered.prompt, answered.conversation)):
                tokens = _measure_prompt(draft, *current[index], earlier)[1]
                is_unreadable = hits_only_at_ends and tokens < answered.first_sizes[index] - _count_transient(answered)
                longest[index] = max(longest[index], min(tokens, earlier[0].tokens) if is_unreadable else tokens)
        return longest[0], longest[1]

    def _extends_latest(self, draft: Draft, model: str) -> bool:
        base = draft.base
        is_extension = base is not None and draft.matched_count >= len(base.entries)
        return bool(base and is_extension and self._answered and self._answered[-1][:2] == (model, base.step.number))


def measure_shaped_prompt(draft: Draft) -> tuple[int, int]:
    """Return the total tokens of the shaped prompt, and the tokens of the prefix that it shares with its base."""
    return _measure_prompt(
        draft, *_split_prompt(draft.prompt), _split_prompt(draft.base.prompt) if draft.base else None
    )


def measure_direct_prompt(draft: Draft, previous_call: AnsweredCall | None) -> tuple[int, int]:
    """Return the total tokens and shared prefix tokens that the request would have without shaping.

    If `previous_call` was on another branch, assume that the client only appended.
    """
    conversation = draft.conversation
    previous = (conversation.preamble, conversation.entries[: draft.matched_count]) if draft.base else None
    if previous_call and previous_call.conversation and draft.base and previous_call.step == draft.base.step.number:
        previous = previous_call.conversation.preamble, previous_call.conversation.entries
    return _measure_prompt(draft, conversation.preamble, conversation.entries, previous)


def _count_transient(answered: _AnsweredPrompt) -> int:
    return sum(entry.tokens for entry in answered.conversation.transient_entries)


def _split_versions(prompt: Prompt, conversation: Conversation) -> list[tuple[Preamble, list[Entry]]]:
    return [_split_prompt(prompt), (conversation.preamble, conversation.entries)]


def _split_prompt(prompt: Prompt) -> tuple[Preamble, list[Entry]]:
    return prompt.preamble, [message.entry for message in prompt.sent_messages]


def _measure_prompt(
    draft: Draft, preamble: Preamble, entries: list[Entry], previous: tuple[Preamble, list[Entry]] | None
) -> tuple[int, int]:
    all_entries = [*_list_cacheable_entries(preamble), *entries, *draft.conversation.transient_entries]
    token_counts = [entry.tokens for entry in all_entries]
    if previous is None:
        return sum(token_counts) or 1, 0
    previous_entries = [*_list_cacheable_entries(previous[0]), *previous[1]]
    shared_count = count_common_prefix(all_entries, previous_entries)
    if shared_count < len(previous_entries):
        shared_count += count_common_prefix(
            list(map(_get_cache_key, all_entries[shared_count:])),
            list(map(_get_cache_key, previous_entries[shared_count:])),
        )
    return sum(token_counts) or 1, sum(token_counts[:shared_count])


def _list_cacheable_entries(preamble: Preamble) -> list[Entry]:
    """Return the entries of `preamble`, excluding attribution lines.

    The vendor's API ignores those lines on a direct connection, so keeping them stable does not count as a saving.
    """
    return [*preamble.tools, *(entry for entry in preamble.system if clients.strip_attribution(entry.text))]


def _get_cache_key(entry: Entry) -> tuple[bytes, str]:
    """Return a key that ignores serialization: a provider's cache treats a string and one text block as equal."""
    return entry.digest, entry.reasoning
