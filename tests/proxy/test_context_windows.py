"""Only the user or the provider sets a limit on a prompt."""

import json

import pytest
from aiohttp import web

from acsd.proxy import shaper
from tests.support.archiving import LOW_WATERLINE
from tests.support.messages import (
    make_assistant_message,
    make_session,
    make_tool_call,
    make_tool_output,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)
from tests.support.rejections import reject_requests

OVERFLOW = "The prompt is longer than the model's context."


def make_image(tag, size=40):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + tag * (size // len(tag))}}


async def test_history_is_whole_after_oversized_attachment_is_withdrawn(agent):
    history = [*make_session("Build.", count=30, tokens=500), make_assistant_message("Built.")]
    await agent.send_request([*history, make_user_message("Wait.")])
    reject_requests(agent, OVERFLOW, lambda received: b"HUGE" in received.raw)
    message = make_user_message([{"type": "text", "text": "Read this."}, make_image("HUGE")])
    async with agent.post([*history, message]) as response:
        assert (response.status, await response.json()) == (400, agent.api.build_error(OVERFLOW))
    history.append(make_user_message("Never mind."))
    assert (await agent.send_request(history)).messages == history
    assert (await agent.get_state())["trimCount"] == 0


async def test_overflow_inside_successful_stream_is_trimmed_and_retried(agent):
    async def handle_request(_):
        if len(agent.provider.last.raw) > 50_000:
            error = json.dumps({"type": "error", "error": {"message": OVERFLOW}})
            return web.Response(text=f"event: error\ndata: {error}\n\n", content_type="text/event-stream")
        return None

    agent.provider.override = handle_request
    received = await agent.send_request(make_session("Build.", count=30, tokens=500), stream=True)
    assert received.contains_text("acsd recall")
    assert OVERFLOW.encode() not in agent.response_body


@pytest.mark.parametrize(
    ("status", "message", "exceeds_limit"),
    [
        (413, "Request Entity Too Large", lambda received: len(received.raw) > 100_000),
        (400, "Too many images in request.", lambda received: received.raw.count(b"image/png") > 10),
    ],
)
async def test_old_images_are_archived_at_provider_limit(agent, status, message, exceeds_limit):
    reject_requests(agent, message, exceeds_limit, status=status)
    history = make_session("Check each page.", count=0)
    for number in range(24):
        image = make_image(f"IM{number:02}", 9000)
        history += [make_assistant_message("Next."), make_user_message([{"type": "text", "text": "Page."}, image])]
        assert f"IM{number:02}".encode() in (await agent.send_request(history)).raw
    assert sum(map(exceeds_limit, agent.provider.received)) <= 2


async def test_window_learned_without_long_context_beta_does_not_limit_calls_with_it(claude):
    history = make_session("Build.", count=30, tokens=500)
    claude.provider.window = 12_000
    assert (await claude.send_request(history)).contains_text("acsd recall")
    claude.provider.window = 1_000_000
    history = make_session("Test.", "b", count=30, tokens=500)
    headers = {"anthropic-beta": "context-1m-2025-08-07"}
    assert (await claude.send_request(history, "two", headers=headers)).messages == history


@pytest.mark.parametrize("source", ["server tool", "attachment"])
async def test_uncounted_tokens_do_not_shrink_window(claude, source):
    claude.daemon.configure('[prices."test-model"]\ncontext_window = 40000')
    options = {"mcp_servers": [{"type": "url", "name": "docs"}]} if source == "server tool" else {}
    attachments = [make_image("PAGE")] if source == "attachment" else []
    history = [make_user_message([{"type": "text", "text": "Build."}, *attachments]), *make_tool_turns("a", 30, 500)]

    async def report_extra_tokens(_):
        usage = {"input_tokens": 50_000, "output_tokens": 1}
        return web.json_response({"type": "message", "content": [], "stop_reason": "end_turn", "usage": usage})

    claude.provider.override = report_extra_tokens
    await claude.send_request(history, **options)
    received = await claude.send_request([*history, *make_tool_turns("b", 1)], **options)
    assert received.contains_text(make_tool_output("a", 0, 500))


async def test_client_history_near_body_limit_gets_provider_error_and_can_be_summarized(chat, monkeypatch):
    chat.daemon.configure(LOW_WATERLINE)
    chat.provider.window = 14_000
    history = make_session("Build.", count=30, tokens=500)
    await chat.send_request(history)
    monkeypatch.setattr(shaper, "MAX_SHAPED_BODY_BYTES", 50_000)
    history += [make_tool_call("x"), make_tool_result("x", "done")]
    async with chat.post(history) as response:
        assert (response.status, chat.provider.last.messages) == (400, history)
    request = make_user_message("CRITICAL: Respond with TEXT ONLY. Summarize the conversation.")
    assert (await chat.send_request([*history, request])).contains_text("acsd recall")
