"""The models that one call tries, in order, and the response headers that report a swap."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from acsd.errors import ProxyError
from acsd.proxy.call import ModelCall, sanitize_label
from acsd.proxy.call_log import CallLog
from acsd.proxy.limiter import BudgetCheck
from acsd.proxy.reply_stream import ReplyStream
from acsd.shaping import compaction
from acsd.spending import alerts, models
from acsd.spending.models import OutageTracker
from acsd.upstream.model_resolver import ModelResolver

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelChainFactory:
    """The state that all model chains share."""

    resolver: ModelResolver
    call_log: CallLog
    outages: OutageTracker = field(default_factory=OutageTracker)

    @contextmanager
    def open_chain(self, call: ModelCall) -> Iterator["ModelChain"]:
        """Yield the chain of `call`. A ProxyError from the block is logged and gets the chain's headers."""
        chain = ModelChain(self, call)
        try:
            yield chain
        except ProxyError as error:
            self.call_log.log_throttled_warning(call.budget_session, error.code, error.message)
            error.headers |= chain.headers
            raise
        finally:
            chain.record_late_outage()


class ModelChain:
    """Selects the model for each attempt of one call. `call` is that call, routed to the selected model."""

    def __init__(self, factory: ModelChainFactory, requested_call: ModelCall) -> None:
        self._factory, self._requested_call, self._config = factory, requested_call, requested_call.config
        self._requested_model = self._preferred_model = self._model = requested_call.request.options.model
        self._swap_reason = ""
        self._remaining_models: list[str] = []
        self._warnings: list[str] = []
        self._is_downgraded = False
        self._relayed_stream: ReplyStream | None = None
        self.call = requested_call
        config, has_conversation = self._config, requested_call.request.dialect.has_conversation
        if (config.cheaper.models or config.fallback.models) and has_conversation and not requested_call.is_observed:
            reason = _get_downgrade_reason(requested_call) if config.cheaper.models else ""
            cheaper_model = models.find_cheaper_model(config.cheaper, self._requested_model) if reason else None
            self._set_preferred_model(cheaper_model or self._requested_model, reason)

    @property
    def has_fallback(self) -> bool:
        """Whether an error from the selected model may lead to an attempt on another."""
        return bool(self._remaining_models) or self._model != self._last_resort_model

    @property
    def headers(self) -> dict[str, str]:
        headers = {"x-acs-warning": "; ".join(dict.fromkeys(self._warnings))} if self._warnings else {}
        if self._model != self._requested_model:
            reason = self._swap_reason if self._model == self._preferred_model else "fallback"
            headers |= {"x-acs-model": sanitize_label(self._model), "x-acs-model-reason": reason}
        return headers

    def add_warning(self, warning: str | None) -> None:
        if warning:
            self._warnings.append(warning)

    def apply_budget_check(self, check: BudgetCheck) -> bool:
        """Return True if the call may be sent, or False after selecting a cheaper model. Else raise `check.error`."""
        if check.error:
            if check.can_downgrade and self.select_cheaper_model():
                return False
            raise check.error
        for decision in check.exceeded:
            self.add_warning(warning := alerts.describe_spending(decision))
            self._log_warning(f"{decision.account.scope} budget", warning)
        return True

    def select_cheaper_model(self) -> bool:
        """Apply a budget's `downgrade` action. Return False if no cheaper model is configured.

        In observe mode the model stays, and the result is True.
        """
        cheaper_model = models.find_cheaper_model(self._config.cheaper, self._requested_model)
        if not self.call.request.dialect.has_conversation:
            cheaper_model = None  # another model's embeddings are not comparable, and a pattern may name a chat model
        self._is_downgraded = bool(cheaper_model) or self._requested_call.is_observed
        if cheaper_model and not self._requested_call.is_observed:
            self._set_preferred_model(cheaper_model, "budget")
        else:
            self._select_model(self._model)
        return self._is_downgraded

    def select_fallback_model(self, status: int, retry_after_seconds: float = 0) -> bool:
        """Record the failure with HTTP `status` and select the next model. Return False if none is left."""
        if not self._config.fallback.models:
            return False
        self._record_failure(retry_after_seconds)
        return self._advance_chain(status)

    def skip_rejecting_substitute(self, status: int) -> bool:
        """Select the next model if the one that rejected the request with HTTP `status` was acsd's choice.

        A substitute may lack a feature that the request uses, so the chain then ends with the client's own model.
        Return False if the rejection is final.
        """
        if self._model == self._last_resort_model:
            return False
        if self._last_resort_model not in self._remaining_models:
            self._remaining_models.append(self._last_resort_model)
        return self._advance_chain(status)

    def record_success(self, stream: ReplyStream | None = None) -> None:
        """Record that the selected model accepted the call. `stream` is checked for an outage when the call ends."""
        if self._config.fallback.models:
            self._relayed_stream = stream
            self._factory.outages.record_success(
                self._preferred_model, self._model, self.call.identity.credential, self._cache_key, time.monotonic()
            )

    def record_late_outage(self) -> None:
        """Start a cooldown if the relayed reply ended in an outage, so that the client's retry gets a fallback."""
        if self._relayed_stream and self._relayed_stream.has_late_outage:
            self._record_failure(0)

    @property
    def _last_resort_model(self) -> str:
        """The requested model, unless a budget forbids it."""
        return self._preferred_model if self._is_downgraded else self._requested_model

    @property
    def _cache_key(self) -> tuple[object, ...]:
        """Distinguishes the provider caches of conversations before their albums are known."""
        identity, entries = self.call.identity, self.call.request.conversation.entries
        first_digest = entries[0].normalized_digest if entries and not identity.identifies_one_conversation else b""
        return identity.credential, identity.session_key, identity.task_id, first_digest

    def _record_failure(self, retry_after_seconds: float) -> None:
        self._factory.outages.record_failure(
            self._config.fallback, self._model, self.call.identity.credential, retry_after_seconds, time.monotonic()
        )

    def _advance_chain(self, status: int) -> bool:
        failed_model = self.call.model_label
        if has_next_model := self._select_next_model():
            log.warning("%s failed with %d; trying %s", failed_model, status, self.call.model_label)
        return has_next_model

    def _set_preferred_model(self, model: str, reason: str) -> None:
        """Restart the chain from `model`. Raise ProxyError if neither it nor a fallback has an upstream."""
        self._preferred_model, self._swap_reason = model, reason
        self._remaining_models = self._factory.outages.rank_models(
            self._config.fallback, model, self.call.identity.credential, self._cache_key, time.monotonic()
        )
        if not self._select_next_model():
            self._select_model(model)

    def _select_next_model(self) -> bool:
        while self._remaining_models:
            try:
                self._select_model(self._remaining_models.pop(0))
                return True
            except ProxyError as error:
                self._log_warning(error.code, f"a model is skipped: {error.message}")
        return False

    def _select_model(self, model: str) -> None:
        """Route and price the call as if the client had requested `model`. Raise ProxyError if it has no upstream."""
        call = self._requested_call
        if model != self._requested_model:
            route, model_info = self._factory.resolver.resolve_model(self._config, model, call.started_at)
            call = replace(call, route=route, model_info=model_info, swapped_from=sanitize_label(self._requested_model))
        self.call, self._model = replace(call, is_downgraded=True) if self._is_downgraded else call, model

    def _log_warning(self, topic: str, message: str) -> None:
        self._factory.call_log.log_throttled_warning(self.call.budget_session, topic, message)


def _get_downgrade_reason(call: ModelCall) -> str:
    """Return the `x-acs-model-reason` for sending `call` to a cheaper model, or an empty string."""
    settings, conversation = call.config.cheaper, call.request.conversation
    if call.headers.get("x-acs-priority", "").strip().lower() == "low":
        return "priority"
    if call.identity.lane in settings.lanes:
        return "lane"
    if "titles" in settings.work and compaction.is_title_request(conversation):
        return "title"
    return "summary" if "summaries" in settings.work and compaction.is_summary_request(conversation) else ""
