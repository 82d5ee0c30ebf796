"""An album is a prefix tree of client messages, plus an append-only log of the prompts sent for them.

Each step in the log is one prompt, stored as a diff against its parent step. Each tree node references the step that
covers it, so a request that diverges at that node gets the sent messages as of that step.
"""

import hashlib
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import islice
from typing import NamedTuple

from acsd.lru import Lru
from acsd.shaping.conversation import (
    Conversation,
    Preamble,
    Prompt,
    SentMessage,
    count_common_prefix,
    identifies_conversation,
)
from acsd.shaping.entry import ENTRY_OVERHEAD_BYTES, Entry, Role, normalize_call_id
from acsd.shaping.identity import Identity

BRANCH_CACHE_SIZE = 4
NODE_BYTES = 700  # memory per tree node and sent message whose entry the album already holds


class Event(StrEnum):
    """The reason that a step does more than append messages."""

    FORK = "fork"
    COMPACTION = "compaction"
    REASONING_STRIPPED = "shed"
    PRICED = "priced"
    COLD = "cold"
    WATERLINE = "waterline"
    WINDOW = "window"

    @property
    def is_trim(self) -> bool:
        return self not in (Event.FORK, Event.COMPACTION, Event.REASONING_STRIPPED)

    @property
    def description(self) -> str:
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Event.FORK: "forked from another album's history",
    Event.COMPACTION: "resumed after the client's compaction",
    Event.REASONING_STRIPPED: "stripped the reasoning that the provider rejected",
    Event.PRICED: "trimmed because the carrying cost of stale tokens reached the cost of a trim",
    Event.COLD: "trimmed at no extra cost because the cache was cold",
    Event.WATERLINE: "trimmed at the waterline",
    Event.WINDOW: "trimmed to fit the window",
}


class CopiedRange(NamedTuple):
    """Consecutive entries of a step that its parent has at another index, and that were sent unmodified."""

    entry_index: int  # in `Step.entries`
    message_index: int  # in `Step.sent_messages`
    parent_index: int  # in the complete entries of the parent's branch
    length: int


@dataclass(eq=False)
class Step:
    """One sent prompt and its client entries, stored as a diff against `parent`."""

    number: int
    parent: "Step | None"
    shared_entry_count: int  # leading client entries shared with the parent
    entries: list[Entry]  # client entries after the shared ones
    shared_message_count: int  # leading sent messages shared with the parent
    sent_messages: list[SentMessage]  # sent messages after the shared ones
    preamble: Preamble
    anchor: int  # index of the first client entry that this step covers; it covers all later ones too
    model: str
    created_at: float
    event: Event | None = None
    copied_range: CopiedRange | None = None  # stored as a reference to the parent
    generation: int = field(init=False)
    trim_count: int = field(init=False)
    trimmed_at: float | None = field(init=False)

    def __post_init__(self) -> None:
        is_trim = self.event is not None and self.event.is_trim
        self.generation = self.parent.generation + 1 if self.parent else 0
        self.trim_count = (self.parent.trim_count if self.parent else 0) + is_trim
        self.trimmed_at = self.created_at if is_trim else self.parent.trimmed_at if self.parent else None

    @property
    def entry_count(self) -> int:
        return self.shared_entry_count + len(self.entries)

    @property
    def uncopied_entries(self) -> list[Entry]:
        index, _, _, length = self.copied_range or (0, 0, 0, 0)
        return self.entries[:index] + self.entries[index + length :]

    @property
    def uncopied_messages(self) -> list[SentMessage]:
        _, index, _, length = self.copied_range or (0, 0, 0, 0)
        return self.sent_messages[:index] + self.sent_messages[index + length :]

    @property
    def is_revertible_trim(self) -> bool:
        """Whether this is a trim of its parent's prompt that a compaction did not require."""
        return bool(self.event and self.event.is_trim and self.parent and self.parent.event is not Event.COMPACTION)


@dataclass(eq=False, slots=True)
class TreeNode:
    """One client entry in the prefix tree, with the step that a request ending at this node continues."""

    entry: Entry | None
    step: Step | None = None
    children: dict[bytes, "TreeNode"] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Branch:
    """A step with its complete client entries and prompt, rebuilt from its ancestors."""

    step: Step
    entries: list[Entry]
    prompt: Prompt


@dataclass(frozen=True)
class Match:
    """The longest path in the tree that is a prefix of a request."""

    path: list[TreeNode]
    branch: Branch | None

    @property
    def depth(self) -> int:
        return len(self.path)

    def shares_turn(self, conversation: Conversation) -> bool:
        """Return whether the matched prefix includes a model turn of `conversation`."""
        return conversation.first_turn_index is not None and self.depth > conversation.first_turn_index


class AlbumMetadata(NamedTuple):
    """Album state derived from its calls. The field names are stored as JSON keys."""

    head: int | None = None  # step number of the latest call, excluding side calls
    created_at: float = 0.0
    used_at: float = 0.0
    tokens_per_count: float = 1.0
    overflowed: bool = False  # a context overflow error was relayed to the client
    is_bound: bool = False  # the provider was observed to bind reasoning to the preceding history
    has_void_reasoning: bool = False  # the provider rejected reasoning on the last call
    inherits: bool = True  # False after a reset
    compaction_tokens: int | None = None  # prompt size, in provider tokens, at which the client compacts
    project: str = ""  # the working directory that the client reported
    subscription: str = ""  # `Identity.subscription` of its calls
    is_observed: bool = False  # its latest steps record prompts that were never sent


class AnsweredCall(NamedTuple):
    """A call that the provider answered, and that therefore refreshed its cache."""

    step: int
    started_at: float
    model: str
    cache_ttl_seconds: float = 0  # 0 if unknown
    conversation: Conversation | None = None  # as the client sent it; None after loading from the ledger


class Album:
    """The steps of one conversation, indexed by a prefix tree of its client entries.

    Only its own methods assign `identity`, `metadata` and `last_call`.
    """

    def __init__(self, album_id: str, api: str, identity: Identity, metadata: AlbumMetadata) -> None:
        self.id, self.api, self.identity, self.metadata = album_id, api, identity, metadata
        self.steps: list[Step] = []
        self.last_call: AnsweredCall | None = None
        self.size_bytes = 0
        self.call_ids: set[str] = set()  # tool call ids as sent, on all branches
        self._root = TreeNode(None)
        self._nodes_by_variant: dict[tuple[TreeNode, bytes], list[TreeNode]] = {}
        self._turn_nodes: dict[bytes, list[TreeNode]] = {}
        self._branches: Lru[int, tuple[Branch, list[TreeNode]]] = Lru(BRANCH_CACHE_SIZE)
        self._last_lookup: tuple[list[Entry], list[TreeNode]] = [], []

    @property
    def head(self) -> Branch | None:
        return None if self.metadata.head is None else self.get_branch(self.steps[self.metadata.head])

    def complete_identity(self, identity: Identity) -> None:
        """Adopt the session id and the project of `identity` where the album has none yet."""
        if identity.subscription != self.metadata.subscription:
            self.metadata = self.metadata._replace(subscription=identity.subscription)
        if identity.session_id and not self.identity.session_id:
            self.identity = replace(self.identity, session_id=identity.session_id)
        if identity.project and not self.metadata.project:
            self.identity = replace(self.identity, project=identity.project)
            self.metadata = self.metadata._replace(project=identity.project)

    def continue_metadata(self, previous: AlbumMetadata) -> None:
        """Adopt what was learned about the client and the provider in the album that this one replaces."""
        self.metadata = self.metadata._replace(
            tokens_per_count=previous.tokens_per_count,
            is_bound=previous.is_bound,
            compaction_tokens=previous.compaction_tokens,
        )

    def record_compaction_size(self, tokens: int) -> None:
        """Keep the largest size: a client that counts its own history also compacts when the sent prompt is small."""
        self.metadata = self.metadata._replace(compaction_tokens=max(tokens, self.metadata.compaction_tokens or 0))

    def build_next_metadata(self, head: int | None, now: float) -> AlbumMetadata:
        """Return the metadata as it will be after `advance_head`, so that it can be stored first."""
        return self.metadata._replace(head=head, used_at=now, has_void_reasoning=False)

    def advance_head(self, head: int | None, now: float) -> None:
        self.metadata = self.build_next_metadata(head, now)

    def record_call(self, call: AnsweredCall) -> None:
        if self.last_call is None or call.started_at >= self.last_call.started_at:
            self.last_call = call

    def record_invalid_reasoning(self, is_bound: bool) -> None:
        """Record that the provider rejected reasoning; with `is_bound`, because the history before it had changed."""
        self.metadata = self.metadata._replace(is_bound=self.metadata.is_bound or is_bound, has_void_reasoning=True)

    def set_tokens_per_count(self, ratio: float) -> None:
        self.metadata = self.metadata._replace(tokens_per_count=ratio)

    def set_observed(self, is_observed: bool) -> None:
        if is_observed != self.metadata.is_observed:
            self.metadata = self.metadata._replace(is_observed=is_observed)

    def set_overflowed(self, overflowed: bool) -> bool:
        """Return whether the value changed."""
        has_changed = overflowed != self.metadata.overflowed
        if has_changed:
            self.metadata = self.metadata._replace(overflowed=overflowed)
        return has_changed

    def match_prefix(self, conversation: Conversation) -> Match:
        """Return the longest prefix of `conversation` that a step covers, and that step's branch.

        An entry matches a message that had more content only if an id or the prefix identifies the conversation.
        """
        path = self._find_path(conversation, allows_variants=True)
        if not self.identity.identifies_one_conversation and not is_identifying_prefix(conversation, len(path)):
            path = self._find_path(conversation, allows_variants=False)
        self._last_lookup = conversation.entries, path
        depth = len(path)
        while depth and path[depth - 1].step is None:
            depth -= 1
        step = path[depth - 1].step if depth else None
        # A trim is undone with the messages that it was made for, unless the request has the model's reply to it.
        while step and step.is_revertible_trim and conversation.answered_count <= depth < step.entry_count:
            step = step.parent
        return Match(path[:depth], self.get_branch(step) if step else None)

    def get_branch(self, step: Step) -> Branch:
        return self._build_branch(step)[0]

    def add_step(self, step: Step) -> None:
        """Append the committed `step` and index it in the tree."""
        self.steps.append(step)
        branch, path = self._build_branch(step)
        for node in path[step.anchor :]:
            node.step = step
        if step.parent:
            self._branches.discard(step.parent.number)
        if not step.shared_entry_count:
            self._last_lookup = [], []  # the same entries may now match a different path
        self.call_ids.update(call.id for message in step.sent_messages for call in message.entry.calls)
        generated_entries = [message.entry for message in step.sent_messages if message.entry is not message.source]
        if step.parent is None or step.parent.preamble is not step.preamble:
            generated_entries += [*branch.prompt.preamble.system, *branch.prompt.preamble.tools]
        self.size_bytes += estimate_memory_bytes([*step.uncopied_entries, *generated_entries])
        self.size_bytes += NODE_BYTES * step.copied_range.length if step.copied_range else 0

    def find_recorded_result(self, turn: TreeNode, call_id: str) -> Entry | None:
        """Return the result recorded for `call_id` of `turn`, or None unless there is exactly one."""
        results: dict[bytes, Entry] = {}
        stack = [turn]
        while stack:
            for key, node in stack.pop().children.items():
                if node.entry and node.entry.role is Role.RESULT:
                    if normalize_call_id(node.entry.call_id) == normalize_call_id(call_id):
                        results[key] = node.entry
                    else:
                        stack.append(node)
        return next(iter(results.values())) if len(results) == 1 else None

    def find_steps_with_turn(self, turn: Entry) -> list[Step]:
        """Return the steps that cover the model turn `turn`, newest first."""
        steps = [node.step for node in self._turn_nodes.get(turn.digest, []) if node.step]
        return sorted(steps, key=lambda step: -step.number)

    def _find_path(self, conversation: Conversation, allows_variants: bool) -> list[TreeNode]:
        """Return the nodes that match the leading entries of `conversation`.

        An entry can be a variant of several nodes. If later entries leave more than one candidate, follow the exact
        match, or else stop before the ambiguous entry.
        """
        entries, variant_end = conversation.entries, conversation.answered_count if allows_variants else 0
        cached_entries, cached_path = self._last_lookup
        path = cached_path[: min(count_common_prefix(entries, cached_entries), variant_end)]
        candidates: list[tuple[list[TreeNode], bool]] = [([path[-1] if path else self._root], True)]
        for position in range(len(path), len(entries)):
            entry, extensions = entries[position], []
            for candidate, is_exact in candidates:
                exact_node = candidate[-1].children.get(entry.match_key)
                variant_nodes = self._find_variant_nodes(candidate[-1], entry) if position < variant_end else []
                for node in [exact_node, *variant_nodes] if exact_node else variant_nodes:
                    extensions.append((candidate, node, is_exact and node is exact_node))
            # The last turn may be the reply to a candidate that has no child yet, however well another one matches.
            if not extensions or (
                position == variant_end - 1
                and not any(is_exact for _, _, is_exact in extensions)
                and not all(candidate[-1].children for candidate, _ in candidates)
            ):
                break
            if len(extensions) == 1:
                candidate, node, _ = extensions[0]
                path += [*candidate[1:], node]
                candidates = [([node], True)]
            else:
                candidates = [([*candidate, node], is_exact) for candidate, node, is_exact in extensions]
        return path + next((candidate[1:] for candidate, is_exact in candidates if is_exact), [])

    def _find_variant_nodes(self, parent: TreeNode, entry: Entry) -> list[TreeNode]:
        """Return the children of `parent` of which `entry` is a reduced or retruncated copy."""
        nodes = self._nodes_by_variant.get((parent, entry.match_key), [])
        if nodes or entry.role is not Role.RESULT or entry.match_key in parent.children:
            return nodes
        results = self._nodes_by_variant.get((parent, entry.normalized_digest), [])
        return [node for node in results if node.entry and entry.is_retruncation_of(node.entry)][-1:]

    def _build_branch(self, step: Step) -> tuple[Branch, list[TreeNode]]:
        """Return the branch and tree path of `step`, by applying diffs from its nearest cached ancestor."""
        uncached_steps: list[Step] = []
        cached, ancestor = None, step
        while not (cached := self._branches.get(ancestor.number)):
            uncached_steps.append(ancestor)
            if ancestor.parent is None:
                break
            ancestor = ancestor.parent
        if cached and not uncached_steps:
            return cached
        entries, sent_messages, path = (
            (cached[0].entries[:], cached[0].prompt.sent_messages[:], cached[1][:]) if cached else ([], [], [])
        )
        for ancestor in reversed(uncached_steps):
            entries[ancestor.shared_entry_count :] = ancestor.entries
            sent_messages[ancestor.shared_message_count :] = ancestor.sent_messages
            del path[ancestor.shared_entry_count :]
            for entry in ancestor.entries:
                path.append(self._ensure_child(path[-1] if path else self._root, entry))
        result = Branch(step, entries, Prompt(step.preamble, sent_messages)), path
        self._branches.put(step.number, result)
        return result

    def _ensure_child(self, parent: TreeNode, entry: Entry) -> TreeNode:
        if entry.match_key not in parent.children:
            node = parent.children[entry.match_key] = TreeNode(entry)
            for key in entry.variant_keys:
                self._nodes_by_variant.setdefault((parent, key), []).append(node)
            if entry.role is Role.MODEL:
                self._turn_nodes.setdefault(entry.digest, []).append(node)
        return parent.children[entry.match_key]


def is_identifying_prefix(conversation: Conversation, entry_count: int) -> bool:
    """Return whether the first `entry_count` entries tell `conversation` from others that start alike."""
    return identifies_conversation(islice(conversation.entries, entry_count), min_turn_count=2)


def estimate_memory_bytes(entries: list[Entry]) -> int:
    """Return the approximate memory that an album uses to hold `entries`."""
    return 2 * (sum([len(entry.raw) for entry in entries]) + ENTRY_OVERHEAD_BYTES * len(entries))


def compute_task_hash(conversation: Conversation) -> bytes:
    """Hash the entries before the first model turn, so that a second call can find the album of the first."""
    return _hash_entries(conversation.entries[: conversation.first_turn_index])


def compute_first_turn_hash(conversation: Conversation) -> bytes | None:
    """Hash the entries through the first model turn, to find albums that share it. Return None if there is no turn."""
    return (
        None
        if conversation.first_turn_index is None
        else _hash_entries(conversation.entries[: conversation.first_turn_index + 1])
    )


def _hash_entries(entries: list[Entry]) -> bytes:
    return hashlib.sha256(b"".join(entry.normalized_digest for entry in entries)).digest()[:16]
