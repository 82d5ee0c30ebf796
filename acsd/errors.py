"""User-facing errors. Each message states a remedy."""

from collections.abc import Mapping

# The official SDKs obey this header.
NO_RETRY_HEADERS = {"x-should-retry": "false"}


class UserError(Exception):
    """A command cannot continue, for example because of invalid configuration or a port in use."""


class SessionNotFoundError(UserError):
    """A `--session` value matches nothing."""

    def __init__(self, name: str | None, noun: str = "session") -> None:
        super().__init__(f"There is no {noun} {name!r}.")


class ProxyError(Exception):
    """An HTTP error that acsd itself returns, in the error format of the API that was called."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message = status, code, message
        self.headers = dict(headers or {})


def make_bad_request_error(message: str) -> ProxyError:
    return ProxyError(400, "invalid_request", message)
