"""After an error that acsd may have caused, the last try is the client's own bytes."""

import json

import pytest

from tests.support.archiving import LOW_WATERLINE
from tests.support.messages import make_session, make_tool_turns, make_user_message
from tests.support.rejections import reject_requests

STUB_MARKER = b"acsd recall"


def has_stub(received):
    return STUB_MARKER in received.raw


@pytest.fixture
def history(daemon):
    daemon.configure(LOW_WATERLINE)
    return make_session("Build.", count=30, tokens=500)


@pytest.mark.parametrize("status", [400, 403, 404, 422, 429, 500, 502])
async def test_last_try_is_client_bytes_for_any_status(agent, history, status):
    body = json.dumps(agent.api.build_request(history), indent=1).encode()
    reject_requests(agent, "Blocked by policy.", has_stub, status=status)
    assert (await agent.send_request(body)).raw == body
    assert has_stub(agent.provider.received[0])


async def test_accepted_client_prompt_is_continued(agent, history):
    reject_requests(agent, "Blocked by policy.", has_stub, status=403)
    await agent.send_request(history)
    agent.daemon.configure("")
    await agent.daemon.restart()
    count, history = len(agent.provider.received), [*history, *make_tool_turns("b", 1)]
    assert (await agent.send_request(history)).messages == history
    assert len(agent.provider.received) == count + 1


async def test_transient_error_keeps_trim(agent, history):
    trimmed = await agent.send_request(history)
    reject_requests(agent, "Bad gateway.", lambda received: received.number == 1, status=502)
    await agent.send_request(history := [*history, *make_tool_turns("b", 1, 20)])
    assert (await agent.send_request([*history, *make_tool_turns("c", 1, 20)])).messages[:-4] == trimmed.messages


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "Unauthorized."), (429, "Rate limit reached."), (503, "Overloaded."), (504, "Gateway timeout.")],
)
async def test_error_that_acsd_did_not_cause_is_relayed_without_retry(agent, history, status, message):
    reject_requests(agent, message, status=status)
    async with agent.post(history) as response:
        assert (response.status, await response.json()) == (status, agent.api.build_error(message))
    assert len(agent.provider.received) == 1


async def test_transient_error_does_not_become_overflow(chat):
    chat.daemon.configure('[prices."test-model"]\ncontext_window = 12000')
    reject_requests(chat, "Bad gateway.", status=502)
    async with chat.post(make_session("Build.", count=30, tokens=500)) as response:
        assert (response.status, len(chat.provider.received)) == (502, 1)


async def test_field_that_error_does_not_name_is_not_added_again(chat):
    reject_requests(chat, "Unprocessable.", lambda received: "stream_options" in received.body, status=422)
    for count in (1, 2):
        await chat.send_request(make_session("Build.", count=count), stream=True)
    assert ["stream_options" in received.body for received in chat.provider.received] == [True, False, False]


async def test_trim_for_rejected_call_leaves_no_trace(agent):
    history = make_session("Build.", count=30, tokens=500)
    await agent.send_request(history)
    agent.daemon.configure(LOW_WATERLINE)
    reject_requests(agent, "The temperature is too high.")
    async with agent.post(history := [*history, make_user_message("Go on.")]) as response:
        assert response.status == 400
    assert any(map(has_stub, agent.provider.received))
    agent.provider.override = None
    agent.daemon.configure("")
    await agent.daemon.restart()
    assert (await agent.send_request(history)).messages == history
    assert (await agent.get_state())["trimCount"] == 0


async def test_fallback_credit_retry_repeats_refused_prompt(claude, history):
    claude.daemon.configure("")
    refused = await claude.send_request(history)
    claude.daemon.configure(LOW_WATERLINE)
    retried = await claude.send_request(history, model="other-model", fallback_credit_token="credit")
    assert retried.messages == refused.messages
