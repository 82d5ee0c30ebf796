"""Estimates a call's usage with acsd's tokenizer: before the call is sent, or when the provider reports none."""

import math
from dataclasses import replace

from acsd import tokens
from acsd.proxy.call import ModelCall
from acsd.proxy.shaping_result import ShapingResult
from acsd.spending.budgets import Amount, CostBound, build_worst_case_usage
from acsd.spending.prices import Usage, compute_list_price_usd
from acsd.wire import billing
from acsd.wire.reply import Reply

# The maximum assumed ratio of the provider's token count to acsd's, before and after calibration.
UNCALIBRATED_MARGIN, CALIBRATED_MARGIN = 1.5, 1.1
ASSUMED_WINDOW_TOKENS = 200_000
# Reserved beyond the prompt's estimate.
IMAGE_ALLOWANCE_TOKENS = 4_000
SERVER_TOOL_ALLOWANCE_TOKENS = 100_000
# The assumed speed of output that a stream does not show, such as reasoning.
OUTPUT_TOKENS_PER_SECOND = 100


def estimate_prompt_usage(call: ModelCall, shaping_result: ShapingResult) -> Usage:
    """Return the estimated input usage. The prefix that is unchanged since the previous call counts as cached."""
    if shaping_result.album and (size := shaping_result.sent_size):
        ratio = shaping_result.album.metadata.tokens_per_count
        return Usage(round(size.tokens * ratio), 0, round(size.prefix_tokens * ratio), estimated=True)
    prompt = shaping_result.prompt or call.request.conversation.to_prompt()
    return Usage(prompt.tokens, 0, 0, estimated=True)


def estimate_total_usage(call: ModelCall, shaping_result: ShapingResult, reply: Reply) -> Usage:
    """Return the estimated usage of a billed call whose `reply` reports none."""
    return add_estimated_output(estimate_prompt_usage(call, shaping_result), reply)


def add_estimated_output(usage: Usage, reply: Reply) -> Usage:
    """Return `usage` with at least the output tokens in `reply`, a stream that may lack its final usage event."""
    output = sum(map(tokens.count_tokens, reply.read_text()))
    return replace(usage, output=max(usage.output, output), estimated=True)


def add_unseen_output(call: ModelCall, usage: Usage, seconds: float = math.inf) -> Usage:
    """Return `usage` with at least the output that `call` can generate in `seconds`, up to its output limit."""
    output = min(_get_output_allowance(call), seconds * OUTPUT_TOKENS_PER_SECOND)
    return replace(usage, output=max(usage.output, int(output)), estimated=True)


def apply_requested_options(call: ModelCall, usage: Usage) -> Usage:
    """Return `usage` with the request's service tier and region, where the reply reports none."""
    service_tier = usage.service_tier or billing.read_service_tier(call.request)
    region = usage.region or billing.read_region(call.request)
    is_unchanged = (service_tier, region) == (usage.service_tier, usage.region)
    return usage if is_unchanged else replace(usage, service_tier=service_tier, region=region)


def compute_cost_bound(call: ModelCall, shaping_result: ShapingResult, prompt_tokens: int) -> CostBound:
    """Return the upper bounds on the cost of `call`, whose prompt has an estimated `prompt_tokens`."""
    options, factors = call.request.options, billing.read_cost_factors(call.request)
    has_long_ttl = billing.has_long_ttl(call.request) or shaping_result.cache_plan.has_long_ttl
    is_calibrated = (
        shaping_result.album is not None
        and shaping_result.album.metadata.tokens_per_count != 1
        and not call.swapped_from
    )
    input_tokens = math.ceil(prompt_tokens * (CALIBRATED_MARGIN if is_calibrated else UNCALIBRATED_MARGIN))
    max_output_tokens = _get_output_allowance(call)
    required = build_worst_case_usage(input_tokens, max_output_tokens if options.max_output_tokens else 0, has_long_ttl)

    max_input_tokens = max(input_tokens, call.model_info.window_tokens or ASSUMED_WINDOW_TOKENS)
    if not (options.is_stateful or factors.has_documents):
        max_input_tokens = min(max_input_tokens, input_tokens + IMAGE_ALLOWANCE_TOKENS * factors.attachment_count)
    tool_passes = [
        Usage(input_tokens, call.config.budget.reply_allowance_tokens, model=model) for model in factors.tool_models
    ]
    tool_passes += [Usage(SERVER_TOOL_ALLOWANCE_TOKENS, 0)] * factors.has_server_tools
    reserved = build_worst_case_usage(max_input_tokens, max_output_tokens, has_long_ttl)
    return CostBound(_price_usage(call, required), _price_usage(call, reserved.add_passes(tuple(tool_passes))))


def _get_output_allowance(call: ModelCall) -> int:
    max_output_tokens = call.request.options.max_output_tokens or call.config.budget.reply_allowance_tokens
    return call.request.options.reply_count * max_output_tokens


def _price_usage(call: ModelCall, usage: Usage) -> Amount:
    """Return the cost of `usage`, at the input rate if that exceeds the cache write rate."""
    price_tiers, usage = call.model_info.price_tiers, apply_requested_options(call, usage)
    variants = (usage, replace(usage, cache_write=0, cache_write_1h=0))
    usd = max(compute_list_price_usd(variant, price_tiers) for variant in variants) if price_tiers else 0
    return Amount(usd, usage.input + usage.output)
