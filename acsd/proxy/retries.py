"""The prompts that one call tries after a provider's errors. The last one is the client's own bytes."""

from collections.abc import Callable
from dataclasses import replace

from acsd.proxy.call import ModelCall
from acsd.proxy.request_builder import UpstreamRequest
from acsd.proxy.shaper import Shaper
from acsd.proxy.shaping_result import Retry, ShapingResult
from acsd.upstream import errors

MAX_CORRECTED_PROMPTS = 4


class Retries:
    """Selects the next prompt of one call."""

    def __init__(self, shaper: Shaper, build_request: Callable[[ModelCall, ShapingResult], UpstreamRequest]) -> None:
        self._shaper, self._build_request = shaper, build_request
        self._corrections_left = MAX_CORRECTED_PROMPTS
        self._exhausted_models: set[str] = set()  # those that have had their last try

    async def select_retry(
        self, call: ModelCall, rejected: ShapingResult, sent_request: UpstreamRequest, status: int, error_body: bytes
    ) -> ShapingResult | None:
        """Return the prompt to try after `rejected`, or None if the error goes to the client."""
        if rejected.sends_client_bytes or call.model_key in self._exhausted_models:
            return None
        if self._corrections_left:
            self._corrections_left -= 1
            corrected = await self._shaper.shape_correction(call, rejected, status, error_body)
            if corrected and self._build_request(call, corrected) != sent_request:
                return corrected
        client_request = self._build_request(call, ShapingResult(sends_client_bytes=True))
        if client_request == sent_request or errors.is_unrelated_to_body(status, error_body):
            return None
        if errors.is_size_dependent(status, error_body) and not _has_added_text(rejected):
            return None
        is_transient = errors.is_outage(status, error_body)
        # A transient error must not become an overflow, on which the client would compact or stop.
        if is_transient and _exceeds_window(call, rejected):
            return None
        self._exhausted_models.add(call.model_key)
        if rejected.prompt and not call.request.conversation.has_same_bytes(rejected.prompt):
            result = await self._shaper.shape_prompt(call, Retry.VERBATIM)
        else:
            result = replace(rejected, retry=Retry.WITHOUT_FIELDS)
        return replace(
            result,
            prompt=None,
            sends_client_bytes=True,
            follows_transient_error=is_transient,
            cache_plan=result.cache_plan.remove_edits(),
        )


def _has_added_text(result: ShapingResult) -> bool:
    return bool(result.shaped_size and result.direct_size and result.shaped_size.tokens > result.direct_size.tokens)


def _exceeds_window(call: ModelCall, result: ShapingResult) -> bool:
    """Return whether `result` is a shortened form of a client prompt that is larger than the model's window."""
    window, shaped, direct = (
        result.window_tokens or call.model_info.window_tokens,
        result.shaped_size,
        result.direct_size,
    )
    ratio = result.album.metadata.tokens_per_count if result.album else 1
    return bool(window and shaped and direct and shaped.tokens < direct.tokens and direct.tokens * ratio > window)
