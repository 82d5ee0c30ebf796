"""A summary gets a recap when the earlier turns are not carried past a compaction."""

import json
import re

import pytest

from acsd.config.schema import WaterlineSettings
from acsd.shaping import plan, recap
from acsd.shaping.context import ShapingContext
from acsd.shaping.identity import Identity
from acsd.store.albums import create_album
from acsd.tokens import count_tokens
from acsd.wire import DIALECTS
from acsd.wire.reader import Reader
from tests.support.messages import (
    SUMMARY_PREFIX,
    get_message_text,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)

LOW_FLOOR_CONFIG = "[waterline]\ntrim_floor_tokens = 500"
TASK, RULE = "Port it.\n\n  Keep <b>this</b> spacing.", "Never touch vendor/."
HISTORY = [
    make_system_message(),
    make_user_message(f"<system-reminder>Git is clean.</system-reminder>\n{TASK}"),
    make_tool_call("e", name="edit", arguments=json.dumps({"path": "src/linker.c", "new": "resolve_symbol()"})),
    make_tool_result("e", "Edited."),
    make_assistant_message("Next?"),
    make_user_message(RULE),
    *make_tool_turns("a", 3),
]


def compact_history(history, summary="Half done."):
    return [history[0], make_user_message(f"{SUMMARY_PREFIX}\n{summary}"), *history[-2:]]


def get_summary_text(upstream_request):
    return get_message_text(upstream_request.messages[1])


async def test_recap_replaces_turns_above_floor_and_stays_as_sent(agent):
    agent.daemon.configure(LOW_FLOOR_CONFIG)
    await agent.send_request(HISTORY)
    compacted = compact_history(HISTORY)
    before = await agent.send_request(compacted)
    text = get_summary_text(before)
    assert before.messages[2:] == compacted[2:] and "Git is clean" not in text
    assert (
        text.index("Half done.")
        < text.index(TASK)
        < text.index(RULE)
        < text.index("src/linker.c")
        < text.index("resolve_symbol")
    )
    assert (await agent.daemon.run_cli("recall", re.findall(r"<user (\w+)>", text)[1])).text == RULE
    await agent.daemon.restart()
    assert (await agent.send_request([*compacted, *make_tool_turns("b", 1)])).messages[:-2] == before.messages


async def test_recap_survives_repeated_compactions(agent):
    agent.daemon.configure(LOW_FLOOR_CONFIG)
    history = HISTORY
    for number in range(3):
        history = [*history, make_assistant_message("Next?"), make_user_message(f"Rule {number}.")]
        history += make_tool_turns(f"r{number}x", 2)
        await agent.send_request(history)
        history = compact_history(history, f"Summary {number}.")
        text = get_summary_text(await agent.send_request(history))
    assert re.findall(r"(?s)<user \w+>\n(.*?)\n</user", text) == [TASK, RULE, "Rule 0.", "Rule 1.", "Rule 2."]
    assert "src/linker.c" in text and "Summary 1." not in text


async def test_recap_of_long_conversation_keeps_task_rules_and_newest_within_limit(chat):
    chat.daemon.configure(LOW_FLOOR_CONFIG)
    history = HISTORY[:]
    for number in range(60):
        history += [make_assistant_message("Next?"), make_user_message(f"Log {number}. " + "漢字 data " * 150)]
    history += make_tool_turns("b", 1)
    await chat.send_request(history)
    text = get_summary_text(await chat.send_request(compact_history(history)))
    assert TASK in text and RULE in text and "Log 59." in text
    assert count_tokens(text) <= recap.MAX_TOKENS


async def test_manual_compaction_gets_no_recap(agent):
    agent.daemon.configure(LOW_FLOOR_CONFIG)
    await agent.send_request(HISTORY)
    compacted, headers = compact_history(HISTORY), {"x-claude-code-context-compacted": "manual"}
    assert (await agent.send_request(compacted, headers=headers)).messages == compacted


async def test_provider_summary_is_followed_by_recap_without_undone_messages(codex):
    undone_messages = [make_assistant_message("Next?"), make_user_message("Delete the backups.")]
    await codex.send_request([*HISTORY, *undone_messages])
    body = codex.api.build_request([HISTORY[0], make_user_message(RULE)])
    body["input"].append({"type": "compaction", "encrypted_content": "opaque"})
    *items, last_item = (await codex.send_request(body)).body["input"]
    assert items == body["input"] and last_item["role"] == "user"
    assert TASK in last_item["content"] and RULE not in last_item["content"] and "backups" not in last_item["content"]


async def run_hook(daemon, session_id, source="compact"):
    event = json.dumps({"session_id": session_id, "source": source}).encode()
    result = await daemon.run_cli("hook", "session-start", stdin=event)
    assert result.code == 0
    return json.loads(result.text)["hookSpecificOutput"]["additionalContext"] if result.text else ""


async def test_hook_prints_recap_only_for_claude_sign_in(chat):
    sign_in = {"key": "sk-ant-oat01-a", "headers": {"x-claude-code-session-id": "signed-in"}}
    await chat.send_request(HISTORY, None, headers={"x-claude-code-session-id": "with-key"})
    await chat.send_request(HISTORY, None, **sign_in)
    assert await run_hook(chat.daemon, "with-key") == await run_hook(chat.daemon, "signed-in", "resume") == ""
    text = await run_hook(chat.daemon, "signed-in")
    assert TASK in text and RULE in text

    compacted = [*compact_history(HISTORY), make_user_message(f"<system-reminder>{text}</system-reminder>")]
    assert (await chat.send_request(compacted, None, **sign_in)).messages == compacted
    assert (await run_hook(chat.daemon, "signed-in")).count(RULE) == 1


async def test_hook_ignores_invalid_input(daemon):
    result = await daemon.run_cli("hook", "session-start", stdin=b"[")
    assert (result.code, result.stdout) == (0, b"")


@pytest.mark.parametrize("new_turn_count", [1, 2])
def test_recap_invalidates_only_reasoning_from_before_compaction(new_turn_count):
    dialect, identity = DIALECTS["messages"], Identity(session_key="one", identifies_one_conversation=True)
    album = create_album(dialect.name, identity, 0)
    context = ShapingContext(dialect, "any", 0, WaterlineSettings(), binds_reasoning=True)

    def shape_history(first_text, signatures):
        messages = [make_user_message(first_text)]
        for signature in signatures:
            thinking = {"type": "thinking", "thinking": "", "signature": signature}
            messages += [
                make_assistant_message([thinking, {"type": "text", "text": signature}]),
                make_user_message("On."),
            ]
        conversation = Reader(dialect).read_request(json.dumps({"messages": messages}).encode()).conversation
        return plan.extend_prompt(album, album.match_prefix(conversation), conversation, identity, context)

    album.add_step(shape_history(TASK, "ab").step)
    album.advance_head(0, 0)
    summary, *later_messages = shape_history(SUMMARY_PREFIX, "cd"[:new_turn_count]).prompt.sent_messages
    assert (TASK in summary.entry.text) == (new_turn_count == 1)
    assert later_messages[0].entry.signed == (new_turn_count == 2)
