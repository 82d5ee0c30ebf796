"""The official SDKs through acsd: non-streaming and streaming calls, tool calls and errors."""

import anthropic
import openai
import pytest

from tests.support.messages import MODEL, make_assistant_message, make_tool_call, make_tool_definition, make_tool_output

LOW_TRIGGER_CONFIG = "[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 6000\n"
TURN_COUNT = 16


@pytest.fixture
async def openai_client(daemon):
    async with openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="sk-test", max_retries=0) as client:
        yield client


@pytest.fixture
async def anthropic_client(daemon):
    async with anthropic.AsyncAnthropic(base_url=daemon.url, api_key="sk-test", max_retries=0) as client:
        yield client


@pytest.fixture(autouse=True)
def scripted_replies(daemon, provider):
    """Configure a tool loop that is long enough to trigger a trim, followed by a text reply."""
    daemon.configure(LOW_TRIGGER_CONFIG)
    provider.reply = lambda upstream_request: (
        make_tool_call(f"c{upstream_request.number}")
        if upstream_request.number < TURN_COUNT
        else make_assistant_message("All built.")
    )


def assert_trimmed_and_metered(daemon, provider):
    assert provider.last.contains_text("acsd recall") and provider.last.contains_text("Build it.")
    rows = daemon.query_rows("SELECT input_tokens, output_tokens FROM calls ORDER BY id")
    assert [tuple(row.values()) for row in rows] == [
        (upstream_request.tokens, upstream_request.output) for upstream_request in provider.received
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_chat_completions_sdk_loop_is_trimmed_and_metered(openai_client, daemon, provider, stream):
    messages = [{"role": "user", "content": "Build it."}]
    while True:
        options = {"model": MODEL, "messages": messages}
        if stream:
            async with openai_client.chat.completions.stream(**options) as events:
                assert all([event.chunk.choices async for event in events if event.type == "chunk"])
                reply = (await events.get_final_completion()).choices[0].message
        else:
            reply = (
                (await openai_client.chat.completions.create(**options, tools=[make_tool_definition("bash")]))
                .choices[0]
                .message
            )
        if not reply.tool_calls:
            break
        messages += [
            reply,
            {
                "role": "tool",
                "tool_call_id": reply.tool_calls[0].id,
                "content": make_tool_output("a", len(messages), 500),
            },
        ]
    assert reply.content == "All built."
    assert_trimmed_and_metered(daemon, provider)


@pytest.mark.parametrize("stream", [False, True])
async def test_responses_sdk_loop_is_trimmed_and_metered(openai_client, daemon, provider, stream):
    items = [{"role": "user", "content": "Build it."}]
    while True:
        options = {"model": MODEL, "instructions": "Be brief.", "input": items, "store": False}
        if stream:
            async with openai_client.responses.stream(**options) as events:
                reply = await events.get_final_response()
        else:
            reply = await openai_client.responses.create(**options)
        if reply.output_text:
            break
        tool_result = {
            "type": "function_call_output",
            "call_id": reply.output[0].call_id,
            "output": make_tool_output("a", len(items), 500),
        }
        items += [*reply.output, tool_result]
    assert reply.output_text == "All built."
    assert_trimmed_and_metered(daemon, provider)


@pytest.mark.parametrize("stream", [False, True])
async def test_messages_sdk_loop_is_trimmed_and_metered(anthropic_client, daemon, provider, stream):
    messages = [{"role": "user", "content": "Build it."}]
    while True:
        options = {"model": MODEL, "system": "Be brief.", "messages": messages, "max_tokens": 100}
        if stream:
            async with anthropic_client.messages.stream(**options) as events:
                reply = await events.get_final_message()
        else:
            reply = await anthropic_client.messages.create(**options)
        if reply.stop_reason != "tool_use":
            break
        tool_result = {
            "type": "tool_result",
            "tool_use_id": reply.content[0].id,
            "content": make_tool_output("a", len(messages), 500),
        }
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [tool_result]}]
    assert reply.content[0].text == "All built."
    assert_trimmed_and_metered(daemon, provider)


async def test_both_sdks_parse_acsd_errors(openai_client, anthropic_client):
    with pytest.raises(openai.BadRequestError, match="at least one message"):
        await openai_client.chat.completions.create(model=MODEL, messages=[])
    with pytest.raises(anthropic.BadRequestError, match="at least one message"):
        await anthropic_client.messages.create(model=MODEL, messages=[], max_tokens=1)
