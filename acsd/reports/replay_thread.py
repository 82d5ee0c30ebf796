"""Rebuilds the requests of one agent in a recording, incrementally: a call costs time only for what it adds."""

from dataclasses import dataclass

from acsd.reports.transcripts.recording import Node, Turn
from acsd.shaping.conversation import Conversation, Preamble
from acsd.shaping.entry import Entry, Role
from acsd.spending.savings import Size
from acsd.wire import DIALECTS, codec

CHAT = DIALECTS["chat"]
# A reported prompt that falls by this share and this many tokens, while its history only grows, has been shortened.
MIN_DROP_SHARE, MIN_DROP_TOKENS = 0.1, 4000


@dataclass(frozen=True)
class RecordedRequest:
    """What the client sent for one turn."""

    conversation: Conversation
    size: Size
    is_extension: bool  # it contains the whole previous request
    is_manual: bool  # it follows a compaction that the user requested


class RequestBuilder:
    """Holds the path of the previous request, so that only the difference is parsed and counted."""

    def __init__(self, tools: tuple[Entry, ...], entry_cache: dict[int, Entry]) -> None:
        self._entry_cache, self._preamble = entry_cache, Preamble((), tools)
        self._unlogged_tokens = 0
        self._depths: dict[Node, int] = {}  # of the nodes of the path, in order
        self._entries: list[Entry] = []
        self._token_sums = [0]  # of the first 0, 1, 2... entries

    def get_entry(self, node: Node) -> Entry:
        """Return the Entry for `node`, cached so that each message is parsed and counted once, as in the daemon."""
        if (entry := self._entry_cache.get(id(node.message))) is None:
            entry = self._entry_cache[id(node.message)] = CHAT.read_message(codec.dumps(node.message), node.message)[0]
        return entry

    def build_request(self, turn: Turn) -> RecordedRequest:
        previous_count, previous_preamble = len(self._entries), self._preamble
        new_nodes, node = [], turn.reply.parent
        while node and node not in self._depths:
            new_nodes.append(node)
            node = node.parent
        shared_count = self._depths[node] if node else 0
        while len(self._depths) > shared_count:
            self._depths.popitem()
        del self._entries[shared_count:], self._token_sums[shared_count + 1 :]
        for node in reversed(new_nodes):
            self._entries.append(entry := self.get_entry(node))
            self._depths[node] = len(self._entries)
            self._token_sums.append(self._token_sums[-1] + entry.tokens)

        entries = self._entries
        start = next((index for index, entry in enumerate(entries) if entry.role is not Role.SYSTEM), len(entries))
        if shared_count <= start:
            self._update_preamble(turn, entries[:start], is_first=not previous_count)
        outside_tokens = self._preamble.tokens - self._token_sums[start]
        is_same_preamble = previous_count and self._preamble is previous_preamble
        prefix_tokens = outside_tokens + self._token_sums[max(start, shared_count)] if is_same_preamble else 0
        conversation = Conversation(self._preamble, entries[start:])
        return RecordedRequest(
            conversation,
            Size(outside_tokens + self._token_sums[-1] or 1, prefix_tokens),
            is_extension=0 < previous_count == shared_count,
            is_manual=conversation.first_turn_index is None and any(node.is_manual_summary for node in self._depths),
        )

    def _update_preamble(self, turn: Turn, system: list[Entry], is_first: bool) -> None:
        """Infer from the usage the size of what the log omits: the tools, often the system text, and any earlier part.

        That is done again when the history restarts, since a compaction removes the earlier part.
        """
        logged_tokens = self._token_sums[-1] + sum(tool.tokens for tool in self._preamble.tools)
        missing_tokens = max(0, turn.usage.prompt_tokens - logged_tokens) if turn.usage else self._unlogged_tokens
        if is_first or 2 * missing_tokens < self._unlogged_tokens:
            self._unlogged_tokens = missing_tokens
        elif [entry.raw for entry in self._preamble.system[bool(self._unlogged_tokens) :]] == [e.raw for e in system]:
            return
        unlogged_entry = Entry(Role.SYSTEM, b"{}", "(not logged)", precomputed_tokens=self._unlogged_tokens)
        self._preamble = Preamble((*[unlogged_entry] * bool(self._unlogged_tokens), *system), self._preamble.tools)


class ShorteningDetector:
    """Detects that the prompts which the provider counted lack part of the logged history."""

    def __init__(self) -> None:
        self._sizes: list[int] = []  # reported for the last two calls
        self._reasoning_tokens = 0  # an upper bound on the reasoning that a provider may drop at a user message

    def is_shortened(self, turn: Turn, request: RecordedRequest, is_same_model: bool) -> bool:
        if not (turn.usage and request.is_extension and is_same_model) or turn.usage.has_server_passes:
            self._sizes = []
        if turn.usage is None or turn.usage.has_server_passes:
            return False
        tokens, previous_tokens = turn.usage.prompt_tokens, min(self._sizes, default=0)
        drop = previous_tokens - tokens - self._reasoning_tokens
        history_tokens = request.size.tokens - request.conversation.preamble.tokens
        if tokens < previous_tokens:
            self._reasoning_tokens = 0
        self._sizes = [*self._sizes[-1:], tokens]
        self._reasoning_tokens += turn.usage.output if "reasoning_content" in turn.reply.message else 0
        return max(MIN_DROP_TOKENS, MIN_DROP_SHARE * previous_tokens) <= drop <= 2 * history_tokens
