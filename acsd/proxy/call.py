"""A model call: as received from a client, and after it has been parsed, identified and routed."""

from collections.abc import Mapping
from dataclasses import dataclass

from propcache.api import cached_property
from yarl import URL

from acsd.config.schema import Config
from acsd.errors import NO_RETRY_HEADERS, ProxyError
from acsd.shaping.identity import Identity, Lane
from acsd.upstream.catalog import ModelInfo
from acsd.upstream.routing import Route
from acsd.wire.request import Request


@dataclass(frozen=True)
class ClientRequest:
    """An admitted request, independent of the connection that it arrived on."""

    config: Config  # as it applies to the request's run
    received_at: float
    path: str  # after /v1, still escaped
    headers: Mapping[str, str]
    body: bytes
    url: URL  # relative; only its query is used
    method: str = "POST"
    run_id: str = ""  # of the `acsd run` that it belongs to
    is_ephemeral: bool = False  # its run's text is kept in memory only
    run_project: str = ""  # the working directory of its run
    access_token: str | None = None  # acsd's own token, which is never forwarded
    is_other_user: bool = False  # it has no token, and comes from another user of the machine

    def check_route_access(self, route: Route) -> None:
        """Raise ProxyError if `route` has configured credentials that this request may not use."""
        if self.is_other_user and (route.api_key or route.headers or route.base_url.raw_query_string):
            message = "acsd's keys belong to another user. Send the `token` file of its state directory in x-acs-token."
            raise ProxyError(401, "no_token", message, NO_RETRY_HEADERS)


@dataclass(frozen=True)
class ModelCall:
    """A parsed request with the model that it is routed to."""

    client_request: ClientRequest
    headers: Mapping[str, str]  # with lower-case names
    request: Request
    needs_worker_thread: bool  # so much of the body is new that processing it would block the event loop
    identity: Identity
    budget_session: str
    route: Route
    model_info: ModelInfo
    swapped_from: str = ""  # the label of the requested model, if acsd selected another
    is_downgraded: bool = False  # a budget's `downgrade` action has been applied

    @cached_property
    def config(self) -> Config:
        return self.client_request.config

    @cached_property
    def started_at(self) -> float:
        return self.client_request.received_at

    @cached_property
    def is_observed(self) -> bool:
        return self.config.mode == "observe"

    @cached_property
    def is_shaped(self) -> bool:
        """False for a call that is only metered."""
        options = self.request.options
        is_passed_through = self.identity.lane is not Lane.MAIN and self.config.sessions.sub_agent_mode == "passthrough"
        is_held_by_provider = options.is_stateful or options.is_provider_managed
        return self.request.dialect.has_conversation and not (is_passed_through or is_held_by_provider)

    @cached_property
    def is_protected_sign_in(self) -> bool:
        """Whether the call uses a Claude subscription, whose body is sent unchanged."""
        return self.identity.subscription == "claude" and not self.config.sessions.shape_claude_subscriptions

    @cached_property
    def is_provider_compaction(self) -> bool:
        """Such a call gets no new edit. It keeps the sent messages, since the client's full history may not fit."""
        return self.request.options.is_compaction or self.client_request.path.endswith("/compact")

    @cached_property
    def model_key(self) -> str:
        """The key under which facts about this model at this upstream are stored."""
        return f"{self.route.base_url.raw_authority} {self.model_label}"

    @cached_property
    def model_label(self) -> str:
        return sanitize_label(self.route.model)


def sanitize_label(name: str) -> str:
    """Escape and truncate a client-supplied `name` for a log line, a header or a column."""
    return name.encode("unicode_escape").decode()[:200]
