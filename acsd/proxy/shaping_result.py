"""The result of shaping, as the later stages of a call use it."""

from dataclasses import dataclass, field
from enum import Enum, auto

from propcache.api import cached_property

from acsd.history.draft_write import DraftWrite
from acsd.proxy.cache_plan import CachePlan
from acsd.shaping import sizes
from acsd.shaping.album import Album, AnsweredCall
from acsd.shaping.conversation import Prompt
from acsd.shaping.draft import Draft
from acsd.shaping.entry import Entry
from acsd.spending.savings import Size


class Retry(Enum):
    """How a prompt was built after an error. It affects later calls only if the provider accepts it."""

    FROM_REQUEST = auto()  # repaired and trimmed, but with no text retained from earlier calls
    VERBATIM = auto()  # the client's own prompt
    WITHOUT_FIELDS = auto()  # the rejected prompt, which was the client's own, without acsd's optional fields


@dataclass(frozen=True)
class ShapingResult:
    """The prompt to send. If `prompt` is None, the client's own is sent."""

    prompt: Prompt | None = None
    album: Album | None = None
    draft: Draft | None = None
    previous_call: AnsweredCall | None = None
    base_step_count: int | None = None  # of the album when `draft` was made; None if there is nothing to commit
    breakpoints: list[int] = field(default_factory=list)  # message indexes at which the next trim may start
    window_tokens: int | None = None  # the known window
    retry: Retry | None = None
    follows_transient_error: bool = False  # so its acceptance does not show that acsd caused the error
    is_observed: bool = False  # `draft` only records what would have been sent
    sends_client_bytes: bool = False  # not even an optional field is added to the client's body
    rejected_fields: frozenset[str] = frozenset()  # the optional fields that the provider has rejected
    cache_plan: CachePlan = field(default_factory=CachePlan)
    write: DraftWrite | None = None  # set by the commit; it may still be pending

    @property
    def step(self) -> int | None:
        return self.draft.step.number if self.draft and self.draft.step else None

    def precompute_values(self) -> None:
        """Do the work that need not precede the request. Called once it is sent, to overlap the provider's latency."""
        _ = self.shaped_size, self.direct_size, self.has_attachments
        if self.write:
            self.write.serialize_rows()

    @cached_property
    def shaped_size(self) -> Size | None:
        return Size(*sizes.measure_shaped_prompt(self.draft)) if self.draft else None

    @cached_property
    def direct_size(self) -> Size | None:
        return Size(*sizes.measure_direct_prompt(self.draft, self.previous_call)) if self.draft else None

    @cached_property
    def has_attachments(self) -> bool:
        return any(entry.attachments for entry in self.list_sent_entries())

    def list_sent_entries(self) -> list[Entry]:
        """Return the entries of the prompt that is sent, or an empty list if the call has no draft."""
        if self.draft is None:
            return []
        if self.prompt is None:
            preamble, entries = self.draft.conversation.preamble, self.draft.conversation.entries
        else:
            preamble, entries = self.prompt.preamble, [message.entry for message in self.prompt.sent_messages]
        return [*preamble.tools, *preamble.system, *entries]

    @property
    def sent_size(self) -> Size | None:
        return self.direct_size if self.is_observed else self.shaped_size
