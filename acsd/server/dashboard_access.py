"""The dashboard's credentials.

A link appears in the process list and the browser's history, so it holds a single-use ticket. The page exchanges that
for a token. Unlike the admin token, it survives a restart, so it is accepted only by the dashboard's read-only routes.
"""

import hashlib
import json
import secrets
import time
from pathlib import Path

TICKET_TTL_SECONDS = 600
TOKEN_TTL_SECONDS = 7 * 86_400
TOKEN_FILE_NAME = "dashboard-tokens"


class DashboardAccess:
    """Issues tickets and tokens. The token file holds each token's hash and expiry; deleting it revokes them all."""

    def __init__(self, state_directory: Path) -> None:
        self._path = state_directory / TOKEN_FILE_NAME
        self._ticket_deadlines: dict[str, float] = {}

    def issue_ticket(self) -> str:
        now, ticket = time.monotonic(), secrets.token_urlsafe(24)
        self._ticket_deadlines = {key: deadline for key, deadline in self._ticket_deadlines.items() if deadline > now}
        self._ticket_deadlines[ticket] = now + TICKET_TTL_SECONDS
        return ticket

    def redeem_ticket(self, ticket: str) -> str | None:
        """Return a new token, or None if `ticket` is unknown, used or expired."""
        if self._ticket_deadlines.pop(ticket, 0) <= time.monotonic():
            return None
        token, temporary_path = secrets.token_urlsafe(32), self._path.with_suffix(".new")
        temporary_path.touch(mode=0o600)
        expiries = self._read_expiries() | {_hash_token(token): time.time() + TOKEN_TTL_SECONDS}
        temporary_path.write_text(json.dumps(expiries))
        temporary_path.replace(self._path)
        return token

    def is_valid_token(self, token: str) -> bool:
        return _hash_token(token) in self._read_expiries()

    def _read_expiries(self) -> dict[str, float]:
        """Return the unexpired tokens. A missing or corrupt file has none."""
        try:
            return {key: expiry for key, expiry in json.loads(self._path.read_bytes()).items() if expiry > time.time()}
        except (OSError, ValueError, AttributeError, TypeError):
            return {}


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()
