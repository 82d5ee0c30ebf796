"""Builds the upstream request of a shaped call."""

from dataclasses import dataclass, field

from acsd.proxy.call import ModelCall
from acsd.proxy.shaping_result import ShapingResult
from acsd.shaping import clients
from acsd.shaping.conversation import Preamble, Prompt
from acsd.upstream import cache_markers
from acsd.wire import markers, refresh
from acsd.wire.codec import Json

# The optional fields that acsd may add to a request, by the name under which a provider would reject them.
OPTIONAL_FIELDS = ("stream_options", "prompt_cache_key", *markers.FIELDS, *refresh.TTL_FIELDS)


@dataclass(frozen=True)
class UpstreamRequest:
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)  # added to the client's, or overriding them
    hides_usage: bool = False  # acsd requested a usage event, which the client does not expect


def build_upstream_request(call: ModelCall, shaping_result: ShapingResult) -> UpstreamRequest:
    request, route, prompt = call.request, call.route, shaping_result.prompt
    changes: Json = {} if route.model == request.options.model else {"model": route.model}
    if shaping_result.sends_client_bytes or shaping_result.is_observed or call.is_observed:
        return UpstreamRequest(request.render_body(None, changes))

    rejected_fields = shaping_result.rejected_fields
    needs_usage_fields = not route.traits.streams_usage_by_default and "stream_options" not in rejected_fields
    usage_fields = request.options.usage_fields if needs_usage_fields else {}
    changes |= usage_fields
    if prompt is None:
        return UpstreamRequest(request.render_body(None, changes), hides_usage=bool(usage_fields))

    if route.traits.is_anthropic:
        prompt = _update_attribution(prompt, request.conversation.preamble)
    if "prompt_cache_key" not in rejected_fields:
        changes |= cache_markers.build_cache_key_fields(request, prompt, route)
    plan, breakpoints = shaping_result.cache_plan, shaping_result.breakpoints
    ttl = plan.ttl if plan.is_upgraded else None
    if ttl and plan.cache_api:
        request = plan.cache_api.set_ttl(request, ttl)
        changes["model"] = route.model  # without a change, `render_body` would return the client's bytes
    if not rejected_fields.isdisjoint(markers.FIELDS) or (plan.markers and not plan.markers.marks_preamble):
        marked_entries = {}
    elif plan.markers:
        marked_entries = cache_markers.select_default_markers(
            request, prompt, breakpoints, plan.markers.marks_history, ttl.name if ttl else None
        )
    else:
        marked_entries = cache_markers.select_breakpoint_markers(request, prompt, breakpoints, route)
    return UpstreamRequest(request.render_body(prompt, changes, marked_entries), hides_usage=bool(usage_fields))


def _update_attribution(prompt: Prompt, client_preamble: Preamble) -> Prompt:
    """Return `prompt` with the client's current attribution line, which Anthropic's API reads but does not cache."""
    if not client_preamble.system or clients.strip_attribution(client_preamble.system[0].text).strip():
        return prompt
    system = (client_preamble.system[0], *prompt.preamble.system[1:])
    return Prompt(Preamble(system, prompt.preamble.tools), prompt.sent_messages)
