"""Cache markers and cache keys: the client's are preserved, and acsd adds its own only where they are supported."""

import json
from itertools import pairwise

import pytest

from tests.support.calls import compute_billed_usd, make_unique_prompt, read_ledger
from tests.support.messages import (
    INSTRUCTIONS,
    MODEL,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_definition,
    make_tool_output,
    make_tool_turns,
    make_user_message,
)

CLAUDE = "claude-sonnet-4-6"
MARKER_5M, MARKER_1H = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
LOW_FLOOR_CONFIG = "[waterline]\ntrim_floor_tokens = 4000\n"


def add_markers(body, marker, system_markers=1):
    """Return `body` with `marker` on the system blocks and the last history block, as Claude Code sends it."""
    body = json.loads(json.dumps(body))
    body["system"] = [{"type": "text", "text": f"Part {n}.", "cache_control": marker} for n in range(system_markers)]
    last = body["messages"][-1]
    last["content"] = (
        [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
    )
    last["content"][-1]["cache_control"] = marker
    return body


async def send_turns(agent, history, prepare=lambda body: body, **fields):
    for end in range(2, len(history) + 1, 2):
        await agent.send_request(prepare(agent.api.build_request(history[:end], **fields)))
    return agent.provider.received


async def test_client_marker_keeps_ttl_and_is_never_stored(claude):
    for upstream_request in (
        await send_turns(claude, make_session("Build.", count=8), lambda body: add_markers(body, MARKER_1H))
    )[1:]:
        assert [marker for _, marker in upstream_request.markers] == [MARKER_1H, MARKER_1H]
        assert (
            upstream_request.cached > 0
            and upstream_request.cached + upstream_request.written == upstream_request.tokens
        )
    assert not [row for row in claude.daemon.query_rows("SELECT raw FROM messages") if b"cache_control" in row["raw"]]


async def test_markers_are_added_for_claude_when_client_sends_none(claude):
    received = await send_turns(
        claude, make_session("Build.", count=8), model=CLAUDE, tools=[make_tool_definition("bash")]
    )
    assert all(later.cached == earlier.tokens for earlier, later in pairwise(received))


async def test_single_turn_request_marks_only_system_text(claude):
    assert not (await claude.send_request([make_user_message(INSTRUCTIONS)], model=CLAUDE)).markers
    assert [
        index
        for index, _ in (
            await claude.send_request([make_system_message(), make_user_message("Hi.")], model=CLAUDE)
        ).markers
    ] == [0]


@pytest.mark.parametrize(
    ("behaves_like", "model", "count"), [("openrouter", CLAUDE, 2), ("openrouter", MODEL, 0), ("openai", CLAUDE, 0)]
)
async def test_chat_markers_are_added_only_for_claude_on_openrouter(chat, behaves_like, model, count):
    chat.daemon.configure(f"[upstream]\nbehaves_like = '{behaves_like}'")
    assert (await chat.send_request(make_session("Build.", count=3), model=model)).raw.count(b"cache_control") == count


@pytest.mark.parametrize("marker", [MARKER_5M, MARKER_1H], ids=["5m", "1h"])
async def test_trim_reads_cache_up_to_archive_breakpoint(claude, marker):
    claude.daemon.configure(LOW_FLOOR_CONFIG)
    history = [make_system_message(), make_user_message(INSTRUCTIONS * 3), *make_tool_turns("a", 70, tokens=600)]
    received = await send_turns(claude, history, lambda body: add_markers(body, marker, system_markers=2))
    trims = [later for earlier, later in pairwise(received) if later.tokens < earlier.tokens]
    assert trims and all(upstream_request.cached >= received[0].tokens for upstream_request in trims)
    assert {len(upstream_request.markers) for upstream_request in trims} == {4}
    # Each trim writes the end of its archive, which the next one reads.
    assert len(trims) > 1 and all(later.cached > earlier.cached for earlier, later in pairwise(trims))


async def test_marker_count_never_exceeds_four(claude):
    claude.daemon.configure(LOW_FLOOR_CONFIG)

    def add_four_markers(body):
        body = add_markers(body, MARKER_5M, system_markers=2)
        body["tools"][-1]["cache_control"] = MARKER_5M
        return body

    received = await send_turns(
        claude, make_session("Build.", count=50, tokens=600), add_four_markers, tools=[make_tool_definition("bash")]
    )
    assert received[-1].contains_text("acsd recall")
    assert {len(upstream_request.markers) for upstream_request in received} == {4}


@pytest.mark.parametrize("name", ["chat", "codex"])
async def test_cache_key_or_breakpoint_is_added_only_for_openai_by_model(name, chat, codex):
    agent, history = {"chat": chat, "codex": codex}[name], make_session("Build.", count=12, tokens=600)
    for behaves_like, model, key_count, has_breakpoint in (
        ("openai", "gpt-5.4", 1, False),
        ("openai", "gpt-5.6-sol", 0, True),
        ("ollama", "gpt-5.6-sol", 0, False),
    ):
        agent.daemon.configure(f"{LOW_FLOOR_CONFIG}[upstream]\nbehaves_like = '{behaves_like}'")
        upstream_requests = [
            await agent.send_request(history[:end], f"{behaves_like} {model}", model=model) for end in (-2, None)
        ]
        assert (
            len(
                {
                    upstream_request.body["prompt_cache_key"]
                    for upstream_request in upstream_requests
                    if "prompt_cache_key" in upstream_request.body
                }
            )
            == key_count
        )
        assert (b"prompt_cache_breakpoint" in upstream_requests[-1].raw) == has_breakpoint
    agent.daemon.configure("[upstream]\nbehaves_like = 'openai'")
    assert (await agent.send_request(history, model="gpt-5.4", prompt_cache_key="own")).body[
        "prompt_cache_key"
    ] == "own"


@pytest.mark.parametrize(
    ("settings", "expected_text"), [("", "cch=0"), ("[upstream]\nbehaves_like = 'anthropic'", "cch=2")]
)
async def test_attribution_line_is_pinned_except_for_anthropic(claude, settings, expected_text):
    claude.daemon.configure(settings)
    for n in range(3):
        line = make_system_message(f"x-anthropic-billing-header: cc_version=1; cch={n};")
        upstream_request = await claude.send_request([line, *make_session("Build.", count=n)])
    assert expected_text in upstream_request.messages[0]["content"]
    assert upstream_request.messages[1:] == make_session("Build.", count=2)


def make_sliding_chat(number):
    makers = make_user_message, make_assistant_message
    return [makers[n % 2](make_tool_output("chat", n)) for n in range(2 * number, 2 * number + 11)]


UNREPEATED_REQUESTS = {
    "sliding window": (make_sliding_chat, {}),
    "extraction": (make_unique_prompt, {"tools": [make_tool_definition("record")]}),
    "retrieved system text": (
        lambda n: [make_system_message(make_tool_output("doc", n, 1000)), make_user_message("?")],
        {},
    ),
}


@pytest.mark.parametrize("session", [None, "one"])
@pytest.mark.parametrize("kind", UNREPEATED_REQUESTS)
async def test_markers_stop_when_no_prefix_is_repeated(claude, kind, session):
    make_messages, fields = UNREPEATED_REQUESTS[kind]
    received = [await claude.send_request(make_messages(n), session, model=CLAUDE, **fields) for n in range(8)]
    assert [bool(upstream_request.markers) for upstream_request in received] == [True] + 7 * [False]
    assert sum(row["saved_usd"] for row in read_ledger(claude.daemon)) < 0


async def test_only_shared_system_text_is_marked_when_history_slides(claude):
    for number in range(4):
        last = await claude.send_request([make_system_message(), *make_sliding_chat(number)], None, model=CLAUDE)
    assert [index for index, _ in last.markers] == [0] and last.cached and not last.written


async def test_markers_resume_when_a_conversation_grows(claude):
    tools = [make_tool_definition("bash")]
    for number in range(5):
        await claude.send_request(make_unique_prompt(number), f"s{number}", model=CLAUDE, tools=tools)
    received = await send_turns(claude, make_session("Build.", count=10, tokens=600), model=CLAUDE, tools=tools)
    assert received[-1].cached == received[-2].tokens


async def test_markers_stop_when_provider_never_reads_them(claude, monkeypatch):
    def write_everything(received, _):
        received.written = received.tokens if received.markers else 0

    monkeypatch.setattr(claude.provider, "_update_cache", write_everything)
    received = await send_turns(
        claude, make_session("Build.", count=8), model=CLAUDE, tools=[make_tool_definition("bash")]
    )
    assert [bool(upstream_request.markers) for upstream_request in received] == [True, True] + 7 * [False]


async def test_markers_are_credited_on_host_that_needs_them(claude):
    claude.daemon.configure("[upstream]\nbehaves_like = 'anthropic'")
    received = await send_turns(claude, make_session("Build.", count=8), tools=[make_tool_definition("bash")])
    saved_usd = sum((call.tokens + 5 * call.output) / 1e6 - compute_billed_usd(call) for call in received)
    assert sum(row["saved_markers_usd"] for row in read_ledger(claude.daemon)) == pytest.approx(saved_usd)


async def test_no_marker_is_added_to_transient_message_or_deferred_tool(claude):
    tools = [make_tool_definition("bash"), make_tool_definition(INSTRUCTIONS)]
    body = claude.api.build_request(make_session("Build.", count=2)[1:], model=CLAUDE, tools=tools)
    body["tools"][-1]["defer_loading"] = True
    body["messages"].append({"role": "system", "clear_at": "next_user_message", "content": "Be brief."})
    sent = (await claude.send_request(body)).body
    assert (sent["tools"][-1], sent["messages"][-1]) == (body["tools"][-1], body["messages"][-1])
    assert "cache_control" in sent["tools"][0] and "cache_control" in sent["messages"][-2]["content"][-1]


async def test_no_marker_is_added_after_last_marker_of_client(claude):
    claude.daemon.configure(LOW_FLOOR_CONFIG)

    def mark_system_text(body):
        return body | {"system": [{"type": "text", "text": INSTRUCTIONS, "cache_control": MARKER_5M}]}

    received = await send_turns(claude, make_session("Build.", count=20, tokens=600), mark_system_text)
    assert {len(upstream_request.markers) for upstream_request in received} == {1}
