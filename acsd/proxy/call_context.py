"""Builds the shaping context of a call, from its request and from what the provider has shown about its model."""

import re

from acsd.proxy.call import ModelCall
from acsd.proxy.feedback import ProviderFeedback
from acsd.shaping.album import Album
from acsd.shaping.context import ShapingContext
from acsd.shaping.trimming.ceilings import get_client_compaction_tokens, get_known_compaction_tokens
from acsd.upstream.shaping_context import build_shaping_context

# Each client has its own way to prefix a tool with the name of its MCP server.
RECALL_TOOL = re.compile(r"(?:\w*_)?acsd[_.:-]+recall")


def build_call_context(call: ModelCall, album: Album, feedback: ProviderFeedback) -> ShapingContext:
    request, route = call.request, call.route
    context = build_shaping_context(
        request.dialect,
        route.model,
        route.traits,
        call.model_info,
        call.config,
        call.started_at,
        album,
        request.has_1h_ttl,
    )
    tool_names = (name for name in request.tool_names if "acsd" in name)
    repeated_call = album.last_call if request.options.repeats_previous_prompt else None
    # A sign-in that was shaped earlier returns to the client's own prompt at its next compaction.
    ends_shaping = call.is_protected_sign_in and not album.metadata.is_observed
    context = feedback.windows.apply_limits(call, album, context)
    window_tokens = context.window_tokens or context.window_hint_tokens
    return context._replace(
        client_compaction_tokens=get_client_compaction_tokens(call.identity.agent, window_tokens),
        known_compaction_tokens=get_known_compaction_tokens(
            call.identity.agent, context.window_tokens, album.metadata.compaction_tokens
        ),
        model=repeated_call.model if repeated_call else context.model,  # a change of model would edit the prompt
        keep_after_compaction=context.keep_after_compaction and not ends_shaping,
        binds_reasoning=context.binds_reasoning or feedback.is_reasoning_bound(call),
        reply_tokens=request.options.max_output_tokens or 0,
        recall_tool=next(filter(RECALL_TOOL.fullmatch, tool_names), ""),
    )
