"""Errors in optional work: each is logged and counted, and the model call continues."""

import logging
from collections import Counter

log = logging.getLogger(__name__)


class Faults(Counter[str]):
    """The number of faults of each kind since the daemon started. The kinds are public: see `/metrics`."""

    def record_error(self, kind: str, error: BaseException, consequence: str = "calls continue") -> None:
        """Count `error` under `kind` and log it with its traceback."""
        self[kind] += 1
        log.error("%s fault; %s", kind, consequence, exc_info=error)

    def suppress_errors(self, kind: str) -> "_ErrorSuppressor":
        """Return a context manager that records an exception of its block under `kind` instead of raising it."""
        return _ErrorSuppressor(self, kind)


class _ErrorSuppressor:
    """Every call enters several of these, so it is a class rather than a slower `contextmanager`."""

    def __init__(self, faults: Faults, kind: str) -> None:
        self._faults, self._kind = faults, kind

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self._faults.record_error(self._kind, error)
        return True
