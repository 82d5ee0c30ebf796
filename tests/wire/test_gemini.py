"""What is specific to Gemini's API: optional call ids, thought signatures, and the model in the path."""

import json

import pytest
from google import genai
from google.genai import errors, types

from acsd.shaping.repair import NO_RESULT
from acsd.spending.prices import Usage
from acsd.wire import DIALECTS
from acsd.wire.reader import Reader
from tests.support.agent import KEY, Agent
from tests.support.apis import GEMINI, Gemini
from tests.support.calls import ALL_PRICES, FALLBACK_MODEL, read_ledger, try_request
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    MODEL,
    make_assistant_message,
    make_session,
    make_tool_call,
    make_tool_definition,
    make_tool_output,
    make_tool_result,
    make_user_message,
)
from tests.support.rejections import reject_requests

HELLO = [make_user_message("Hello.")]
SIGNING_MODEL = "gemini-3-pro"


@pytest.fixture
def gemini(daemon, provider, http_client):
    """Return an agent whose calls and results have no ids."""
    return Agent(Gemini(has_call_ids=False), daemon, provider, http_client)


@pytest.fixture
async def sdk(daemon):
    async with genai.Client(api_key=KEY, http_options={"base_url": daemon.url, "api_version": "v1beta"}).aio as client:
        yield client


def sign_calls(messages):
    for message in messages:
        for call in message.get("tool_calls", [])[:1]:
            call["extra_content"] = {"google": {"thought_signature": f"c2ln{call['id']:x<4}"}}
    return messages


def list_parts(body, key):
    return [part for turn in body["contents"] for part in turn["parts"] if key in part]


async def test_history_without_call_ids_is_sent_unchanged(gemini):
    history = [*make_session("Build.", count=3), make_tool_call("x", "y")]
    history += [make_tool_result("x", "first"), make_tool_result("y", "second")]
    for end in (4, 6, 8, len(history)):
        body = gemini.api.build_request(history[:end])
        for number, part in enumerate(list_parts(body, "functionResponse")):
            part["functionResponse"]["id"] = f"bash-{number}"  # as Gemini CLI does, although the call has no id
        raw = json.dumps(body, indent=1).encode()
        assert (await gemini.send_request(raw)).raw == raw


async def test_resumed_session_with_prefixed_ids_continues_as_sent(daemon, provider, http_client):
    agent, history = Agent(GEMINI, daemon, provider, http_client), make_session("Build.", count=3)
    first = await agent.send_conversation(history, session=None)
    resumed = json.dumps(GEMINI.build_request([*history, make_assistant_message("ok"), *HELLO]))
    received = await agent.send_request(resumed.replace('"id": "', '"id": "bash__').encode(), session=None)
    assert received.messages[:-2] == first.messages and len(daemon.query_rows("SELECT id FROM albums")) == 1


async def test_trim_keeps_signatures_and_adds_no_ids(gemini, daemon):
    daemon.configure(LOW_TRIGGER_CONFIG)
    history = sign_calls(make_session("Build.", count=30, tokens=400))
    trimmed = await gemini.send_conversation(history, model=SIGNING_MODEL)
    assert trimmed.contains_text("acsd recall") and b"acsd0" not in trimmed.raw
    client_calls = list_parts(gemini.api.build_request(history), "functionCall")
    assert list_parts(trimmed.body, "functionCall")[-10:] == client_calls[-10:]
    await daemon.restart()
    continued = await gemini.send_request([*history, make_assistant_message("ok"), *HELLO], model=SIGNING_MODEL)
    assert continued.body["contents"][:-2] == trimmed.body["contents"]


async def test_missing_and_orphan_results_are_repaired_by_name(gemini):
    turn = make_tool_call("a", "b")
    turn["tool_calls"][0]["function"]["name"] = "read"
    history = [*HELLO, *sign_calls([turn]), make_tool_result("b", "built"), *HELLO, make_tool_result("z", "orphan")]
    received = await gemini.send_request(history, model=SIGNING_MODEL)
    responses = [part["functionResponse"] for part in list_parts(received.body, "functionResponse")]
    assert sorted((response["name"], response["response"]["output"]) for response in responses) == [
        ("bash", "built"),
        ("bash", "orphan"),
        ("read", NO_RESULT),
    ]


async def test_unusual_contents_survive_a_trim_of_other_messages(gemini, daemon):
    daemon.configure(LOW_TRIGGER_CONFIG)
    body = gemini.api.build_request(make_session("Build.", count=30, tokens=400), tools=[make_tool_definition("bash")])
    body["tools"].append({"googleSearch": {}})
    call = {"functionCall": {"name": "look", "args": {}}}
    response = {"functionResponse": {"name": "look", "response": {"rows": [1, 2]}}}
    image = {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}
    tail = [
        {"role": "model", "parts": [{"executableCode": {"code": "1"}}, {"futurePart": {}}, call, call]},
        {"parts": [response, image, response, image, {"text": "And then?"}], "role": "user"},
    ]
    body["contents"] += tail
    received = await gemini.send_request(body)
    assert received.contains_text("acsd recall") and received.body["contents"][-2:] == tail
    assert received.body | {"contents": []} == body | {"contents": []}


async def test_reordered_declarations_keep_their_first_order(gemini):
    history, tools = make_session("Build.", count=2), list(map(make_tool_definition, ("a", "b", "c")))
    first = await gemini.send_request(history[:-2], tools=tools)
    assert (await gemini.send_request(history, tools=tools[::-1])).body["tools"] == first.body["tools"]


def test_snake_case_and_single_objects_are_parsed():
    body = {"system_instruction": {"parts": {"text": "Be brief."}}, "contents": {"parts": {"text": "Hello."}}}
    body["generation_config"] = {"max_output_tokens": 7, "candidate_count": 2}
    request = Reader(DIALECTS["gemini"]).read_request(json.dumps(body).encode())
    entries = [*request.conversation.preamble.system, *request.conversation.entries]
    assert [entry.text for entry in entries] == ["Be brief.", "Hello."]
    assert (request.options.max_output_tokens, request.options.reply_count) == (7, 2)


def test_usage_includes_thoughts_and_tool_prompts():
    counts = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "toolUsePromptTokenCount": 30}
    counts |= {"candidatesTokenCount": 5, "thoughtsTokenCount": 20, "trafficType": "ON_DEMAND_PRIORITY"}
    candidates = [{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}]
    usage = DIALECTS["gemini"].read_usage({"usageMetadata": counts, "candidates": candidates})
    assert (usage.input, usage.prompt_tokens, usage.cache_read, usage.output) == (130, 100, 60, 25)
    assert (usage.service_tier, usage.tool_uses, usage.extra_passes) == (
        "priority",
        (("web_search", 2),),
        (Usage(30, 0),),
    )


async def test_stream_without_sse_is_relayed_and_metered(gemini, daemon):
    received = await gemini.send_request(HELLO, path=f"/models/{MODEL}:streamGenerateContent")
    assert len(json.loads(gemini.response_body)) == 3
    rows = [(row["model"], row["output_tokens"], row["estimated"]) for row in read_ledger(daemon)]
    assert rows == [(MODEL, received.output, 0)]


async def test_fallback_changes_only_the_path(gemini, daemon):
    daemon.configure(f'[fallback.models]\n"{MODEL}" = ["{FALLBACK_MODEL}"]\n', ALL_PRICES)
    reject_requests(gemini, "Overloaded.", lambda received: received.model == MODEL, 503)
    received = await gemini.send_request(HELLO, stream=True)
    assert received.path == f"/v1/models/{FALLBACK_MODEL}:streamGenerateContent?alt=sse"
    assert received.raw == gemini.provider.received[0].raw


async def test_count_tokens_is_not_metered_and_relays_a_wrapped_request(gemini, daemon, provider):
    path = f"/models/{MODEL}:countTokens"
    assert (await gemini.send_request(HELLO, path=path)).tokens == json.loads(gemini.response_body)["totalTokens"]
    wrapped = {"generateContentRequest": GEMINI.build_request(HELLO)}
    assert (await gemini.send_request(wrapped, path=path)).body == wrapped
    assert read_ledger(daemon) == []


async def test_own_errors_have_googles_format(gemini):
    error = json.loads((await try_request(gemini, {"contents": []})).body)["error"]
    assert (error["code"], error["status"]) == (400, "INVALID_ARGUMENT") and "`contents`" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
async def test_sdk_loop_is_trimmed_and_metered(sdk, daemon, provider, stream):
    daemon.configure(LOW_TRIGGER_CONFIG)
    provider.reply = lambda received: (
        sign_calls([make_tool_call(f"c{received.number}")])[0]
        if received.number < 18
        else make_assistant_message("All built.")
    )
    tool = types.Tool(function_declarations=[types.FunctionDeclaration(name="bash")])
    chat = sdk.chats.create(model=SIGNING_MODEL, config={"system_instruction": "Be brief.", "tools": [tool]})
    message = "Build it."
    while True:
        replies = (
            [r async for r in await chat.send_message_stream(message)] if stream else [await chat.send_message(message)]
        )
        if not any(reply.function_calls for reply in replies):
            break
        output = make_tool_output("a", len(provider.received), 500)
        message = types.Part.from_function_response(name="bash", response={"result": output})
    assert "".join(reply.text or "" for reply in replies) == "All built."
    assert provider.last.contains_text("acsd recall") and provider.last.path.startswith("/v1beta/models/")
    rows = [(row["api"], row["model"], row["input_tokens"], row["output_tokens"]) for row in read_ledger(daemon)]
    assert rows == [("gemini", SIGNING_MODEL, received.tokens, received.output) for received in provider.received]


async def test_sdk_reads_token_count_and_budget_error(sdk, daemon, provider):
    daemon.configure("[budget.total]\ntokens = 1\n")
    assert (await sdk.models.count_tokens(model=MODEL, contents="Hello.")).total_tokens == provider.last.tokens
    for call in (sdk.models.generate_content, sdk.models.embed_content):
        with pytest.raises(errors.ClientError, match="total budget"):
            await call(model=MODEL, contents="Hello, world.")
