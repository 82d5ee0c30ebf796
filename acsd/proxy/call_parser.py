"""The first stages of a model call: parse, identify, route."""

import json
from collections.abc import Mapping
from pathlib import Path

from acsd.config.live import LiveFile
from acsd.config.schema import IdentitySettings
from acsd.errors import UserError
from acsd.proxy.call import ClientRequest, ModelCall
from acsd.shaping import clients
from acsd.shaping.identity import Identity, Lane, identify_request, parse_session_store
from acsd.spending.sessions import RUN_PREFIX, BudgetSessions
from acsd.tasks import run_in_worker
from acsd.upstream.model_resolver import ModelResolver
from acsd.wire import DIALECTS
from acsd.wire.dialect import Dialect
from acsd.wire.reader import ParseLimitExceeded, Reader
from acsd.wire.request import Request

# Parsing more than this on the event loop would delay other sessions' streams.
MAX_INLINE_NEW_BYTES = 64 << 10
MAX_INLINE_BODY_BYTES = 16 << 20


class CallParser:
    """Turns a ClientRequest into a ModelCall."""

    def __init__(self, resolver: ModelResolver, budget_sessions: BudgetSessions) -> None:
        self._resolver, self._budget_sessions = resolver, budget_sessions
        self._readers = {dialect: Reader(dialect) for dialect in DIALECTS.values()}
        self._session_store: LiveFile[dict[str, str]] | None = None

    async def parse_call(self, dialect: Dialect, client_request: ClientRequest) -> ModelCall:
        """Parse, identify and route `client_request`. Raise ProxyError if it is invalid or no upstream matches."""
        config = client_request.config
        headers = {name.lower(): value for name, value in client_request.headers.items()}
        if key := client_request.url.query.get("key"):
            headers.setdefault("x-goog-api-key", key)  # Google's clients may send the key in the query
        request, needs_worker_thread = await _parse_body(self._readers[dialect], client_request.body, headers)
        request = request.apply_path(client_request.path)
        session_keys = self._get_session_keys(config.identity)
        identity = identify_request(headers, request.conversation, request.options.user, config.identity, session_keys)
        route, model_info = self._resolver.resolve_model(config, request.options.model, client_request.received_at)
        budget_session = self._resolve_budget_session(client_request, identity)
        return ModelCall(
            client_request, headers, request, needs_worker_thread, identity, budget_session, route, model_info
        )

    def _resolve_budget_session(self, client_request: ClientRequest, identity: Identity) -> str:
        if client_request.run_id:
            return RUN_PREFIX + client_request.run_id
        pattern, parent_prefix = client_request.config.identity.sub_agent_session_pattern, None
        has_own_id = identity.lane is not Lane.MAIN and identity.identifies_one_conversation and not identity.task_id
        if pattern and pattern in identity.session_key:
            parent_prefix = identity.session_key.partition(pattern)[0]
        elif pattern and has_own_id:
            parent_prefix = ""  # a sub-agent that is marked in its text and does not name its parent
        name = self._budget_sessions.resolve_session(
            identity.credential, identity.session_key, parent_prefix, client_request.received_at
        )
        if parent_id := identity.parent_session_id:
            # Some clients name only the direct parent, so the root is found through the parent's own calls.
            agent_ids = {identity.task_id, identity.session_id} - {"", parent_id, identity.session_key}
            if name == identity.task_id:
                agent_ids, name = {name}, parent_id
            name = self._budget_sessions.resolve_sub_agent(agent_ids, parent_id, name)
        return name

    def _get_session_keys(self, settings: IdentitySettings) -> dict[str, str]:
        """Return OpenClaw's session keys by session id."""
        if (path := settings.openclaw_session_store) is None:
            return {}
        if self._session_store is None or self._session_store.path != path:
            self._session_store = LiveFile(path, lambda: _read_session_store(path), fallback={})
        return self._session_store.get()


async def _parse_body(reader: Reader, body: bytes, headers: Mapping[str, str]) -> tuple[Request, bool]:
    """Return the parsed request, and whether it needed a worker thread."""
    hint = "".join([headers.get(name, "") for name in clients.ID_HEADERS])
    if len(body) <= MAX_INLINE_BODY_BYTES:
        try:
            return reader.read_request(body, hint, MAX_INLINE_NEW_BYTES), False
        except ParseLimitExceeded:
            pass

    def parse_and_count() -> Request:
        request = reader.read_request(body, hint)
        request.conversation.precompute_properties()
        return request

    return await run_in_worker(parse_and_count, len(body)), True


def _read_session_store(path: Path) -> dict[str, str]:
    try:
        return parse_session_store(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"cannot read the OpenClaw session store {path}: {error}") from None
