"""The body of a Claude sign-in is sent unchanged."""

import json

from tests.support.archiving import LOW_WATERLINE
from tests.support.messages import make_session, make_tool_result, make_tool_turns

SIGN_IN = {"key": "sk-ant-oat01-dummy"}
SHAPING_ENABLED = LOW_WATERLINE + "[sessions]\nshape_claude_subscriptions = true"
HISTORY = make_session("Build.", count=30, tokens=500)


async def test_sign_in_body_is_sent_unchanged(claude):
    claude.daemon.configure(LOW_WATERLINE)
    for session, count in (("one", 0), ("one", 1), ("fork", 2)):
        body = json.dumps(claude.api.build_request([*HISTORY, *make_tool_turns("b", count)]), indent=1).encode()
        assert (await claude.send_request(body, session, **SIGN_IN)).raw == body
        await claude.daemon.restart()


async def test_sign_in_error_is_relayed_without_repair_or_retry(claude):
    async with claude.post([*HISTORY, make_tool_result("gone", "42 files")], **SIGN_IN) as response:
        assert (response.status, len(claude.provider.received)) == (400, 1)


async def test_shaped_sign_in_continues_as_sent_without_new_trims(claude):
    claude.daemon.configure(SHAPING_ENABLED)
    shaped = await claude.send_request(HISTORY, **SIGN_IN)
    assert shaped.contains_text("acsd recall")
    claude.daemon.configure(LOW_WATERLINE)
    new_turns = make_tool_turns("b", 30, 500)
    assert (await claude.send_request([*HISTORY, *new_turns], **SIGN_IN)).messages == [*shaped.messages, *new_turns]
