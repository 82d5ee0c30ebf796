"""The latest calls that acsd itself rejected. They cost nothing, so they are kept in memory and not in the ledger."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from acsd.errors import ProxyError
from acsd.proxy.call import ModelCall

MAX_REJECTIONS = 50
MAX_MESSAGE_CHARS = 600


class Rejection(NamedTuple):
    """A rejected call. Its other fields are empty if it could not be parsed or routed."""

    at: float
    status: int
    code: str
    message: str
    model: str = ""
    session_key: str = ""
    budget_session: str = ""


class Rejections:
    """Counts the rejected calls by error code, and keeps the latest."""

    def __init__(self) -> None:
        self.latest: deque[Rejection] = deque(maxlen=MAX_REJECTIONS)  # newest first
        self.counts: Counter[str] = Counter()

    @contextmanager
    def record_errors(self, call: ModelCall | None = None) -> Iterator[None]:
        """Record a ProxyError that the block raises, unless it is an upstream failure, which has a ledger row."""
        try:
            yield
        except ProxyError as error:
            if call is None or error.status < 500:
                labels = (call.model_label, call.identity.session_key, call.budget_session) if call else ()
                message = error.message[:MAX_MESSAGE_CHARS]
                self.latest.appendleft(Rejection(time.time(), error.status, error.code, message, *labels))
                self.counts[error.code] += 1
            raise
