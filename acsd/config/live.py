"""Automatic reloading of files that change."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from acsd.config.schema import Config
from acsd.errors import UserError

T = TypeVar("T")
log = logging.getLogger(__name__)

# How long a file that removes a limit must be unchanged. A partly written file can be valid without it.
REMOVAL_DELAY_SECONDS = 5.0


class _Signature(NamedTuple):
    """The values of `stat` that change when a file is written or replaced. They are zero if it is missing."""

    inode: int = 0
    size: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0


class LiveFile(Generic[T]):
    """The parsed content of a file. If a reload fails or is deferred, `current` is unchanged and `error` is set."""

    def __init__(self, path: Path, read: Callable[[], T], fallback: T | None = None) -> None:
        """Call `read` now and propagate its errors, or, if `fallback` is given, defer it to the first `get`."""
        self.path = path
        self.error: str | None = None
        self._read = read
        self._signature = self._read_signature() if fallback is None else None
        self._retry_at: float | None = None  # when a deferred version is read again
        self.current = read() if fallback is None else fallback

    def get(self) -> T:
        """Return the current value, reloading first if the file has changed."""
        signature = self._read_signature()
        is_due = signature == self._signature and self._retry_at is not None and time.monotonic() >= self._retry_at
        if is_due or signature != self._signature:
            age_seconds = time.time() - max(signature.mtime_ns, signature.ctime_ns) / 1e9
            self._load(signature, is_stable=is_due or age_seconds >= REMOVAL_DELAY_SECONDS)
        return self.current

    def reload(self) -> None:
        """Adopt the file now, even if it is empty or removes a limit."""
        self._load(self._read_signature(), is_stable=True, is_forced=True)

    def _load(self, signature: _Signature, is_stable: bool, is_forced: bool = False) -> None:
        self._signature, self._retry_at = signature, None
        try:
            value = self._read()
        except UserError as error:
            self.error = str(error)
            log.error("%s (keeping the last valid version)", error)
            return
        removed_keys = "" if is_forced else ", ".join(_list_removed_keys(self.current, value))
        if removed_keys and not signature.size:
            self.error = f"{self.path} is empty or missing; `acsd reload` removes {removed_keys}"
            log.warning("%s (keeping the last valid version)", self.error)
        elif removed_keys and not (is_stable and self._read_signature() == signature):
            self._retry_at = time.monotonic() + REMOVAL_DELAY_SECONDS
            self.error = f"{self.path} removes {removed_keys}, so it applies after {REMOVAL_DELAY_SECONDS:g} seconds"
            log.info("%s", self.error)
        else:
            self.current, self.error = value, None
            log.debug("read %s", self.path)

    def _read_signature(self) -> _Signature:
        try:
            status = self.path.stat()
        except OSError:
            return _Signature()
        return _Signature(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def _list_removed_keys(old: object, new: object) -> list[str]:
    """Return the settings of `old` that spending limits depend on, and that `new` lacks."""
    if not (isinstance(old, Config) and isinstance(new, Config) and (limit_keys := old.list_limit_keys())):
        return []
    price_keys = [f"prices.{model!a}" for model in old.prices if model not in new.prices]
    return sorted(limit_keys - new.list_limit_keys()) or price_keys
