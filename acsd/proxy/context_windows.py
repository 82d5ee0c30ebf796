"""The known limits of a model's prompt, in tokens, bytes and images, as its provider has shown them."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from acsd.proxy.call import ModelCall
from acsd.shaping.album import Album
from acsd.shaping.context import ShapingContext
from acsd.store import windows
from acsd.store.database import Database
from acsd.store.windows import Window
from acsd.upstream.errors import Unit

# A local server may restart with a larger window. Detecting that costs one rejected call a day.
LEARNED_LIMIT_TTL_SECONDS = 24 * 3600
# The key suffix for the size of an accepted prompt that was larger than the price table's window.
_ACCEPTED = "accepted"


class Rejection(NamedTuple):
    """The limit that one overflow error implies."""

    unit: Unit
    limit: int
    is_model_limit: bool  # False if an attachment, whose size acsd cannot count, may be the cause
    tokens_per_count: float | None = None  # the ratio that explains the error


class _PendingLimit(NamedTuple):
    rejection: Rejection
    key: str
    learned_at: float
    entry_count: int  # of the rejected request
    last_digest: bytes  # of its last entry

    def applies_to(self, call: ModelCall) -> bool:
        """Return whether `call` goes to the same model, and still contains the rejected request's last entry."""
        entries = call.request.conversation.entries
        return (
            self.key == _build_key(call, self.rejection.unit)
            and call.started_at - self.learned_at <= LEARNED_LIMIT_TTL_SECONDS
            and len(entries) >= self.entry_count
            and entries[self.entry_count - 1].normalized_digest == self.last_digest
        )


class ContextWindows:
    """A rejection limits only its own conversation, until an accepted shorter prompt confirms it for the model."""

    def __init__(self, database: Database, confirmed: dict[str, Window]) -> None:
        self._database, self._confirmed = database, confirmed
        self._pending: WeakKeyDictionary[Album, dict[Unit, _PendingLimit]] = WeakKeyDictionary()

    @classmethod
    async def open(cls, database: Database) -> "ContextWindows":
        return cls(database, await database.run(windows.load_windows))

    def apply_limits(self, call: ModelCall, album: Album, context: ShapingContext) -> ShapingContext:
        """Return `context`, which has the configured or listed window, with the learned limits for `call`."""
        if not self._confirmed and album not in self._pending:
            return context
        rejections = self._list_rejections(call, album)

        def find_limit(unit: Unit, configured_limit: int | None = None) -> int | None:
            pending_limits = [rejection.limit for rejection in rejections if rejection.unit is unit]
            return min(filter(None, [*pending_limits, self._get_confirmed(call, unit), configured_limit]), default=None)

        accepted = self._confirmed.get(_build_key(call, _ACCEPTED))
        is_hint_wrong = accepted and accepted.tokens > (context.window_hint_tokens or 0)
        return context._replace(
            window_tokens=find_limit(Unit.TOKENS, context.window_tokens),
            window_hint_tokens=None if is_hint_wrong else context.window_hint_tokens,
            max_prompt_bytes=find_limit(Unit.BYTES),
            max_image_count=find_limit(Unit.IMAGES),
            tokens_per_count=max([context.tokens_per_count, *(item.tokens_per_count or 0 for item in rejections)]),
        )

    def record_rejection(self, call: ModelCall, album: Album, rejection: Rejection) -> None:
        if entries := call.request.conversation.entries:
            self._pending.setdefault(album, {})[rejection.unit] = _PendingLimit(
                rejection,
                _build_key(call, rejection.unit),
                call.started_at,
                len(entries),
                entries[-1].normalized_digest,
            )

    async def record_acceptance(self, call: ModelCall, album: Album, prompt_tokens: int) -> None:
        """Confirm the album's pending limits, and correct any window that `prompt_tokens`, if not 0, exceeds."""
        for rejection in self._list_rejections(call, album):
            if rejection.is_model_limit:
                del self._pending[album][rejection.unit]
                await self._save_limit(call, rejection.unit, rejection.limit)
        if self._confirmed and prompt_tokens > (self._get_confirmed(call, Unit.TOKENS) or prompt_tokens):
            await self._save_limit(call, Unit.TOKENS, 0)
        is_above_hint = prompt_tokens > (call.model_info.window_tokens or prompt_tokens)
        if is_above_hint and _build_key(call, _ACCEPTED) not in self._confirmed:
            await self._save_limit(call, _ACCEPTED, prompt_tokens)

    def _list_rejections(self, call: ModelCall, album: Album) -> list[Rejection]:
        return [pending.rejection for pending in self._pending.get(album, {}).values() if pending.applies_to(call)]

    def _get_confirmed(self, call: ModelCall, unit: Unit) -> int | None:
        window = self._confirmed.get(_build_key(call, unit))
        return window.tokens if window and call.started_at - window.learned_at <= LEARNED_LIMIT_TTL_SECONDS else None

    async def _save_limit(self, call: ModelCall, kind: str, limit: int) -> None:
        """Store `limit`, which is 0 for none."""
        key = _build_key(call, kind)
        self._confirmed[key] = Window(limit, call.started_at)
        await self._database.run(windows.save_window, key, self._confirmed[key])


def _build_key(call: ModelCall, kind: str) -> str:
    """Limits differ by model, upstream, account and long-context beta."""
    beta = " 1m" if "context-1m" in call.headers.get("anthropic-beta", "") else ""
    return f"{call.model_key} {call.identity.credential}{beta} {kind}"
