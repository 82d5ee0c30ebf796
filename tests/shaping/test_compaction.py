"""An album continues after a client's compaction if a summary is detected and linked to exactly one album."""

import json
import re

import pytest
from aiohttp import web

from acsd.shaping.merging import COMPACTION_NOTICE
from tests.support.daemon import PRICES
from tests.support.messages import (
    SUMMARY_PREFIX,
    get_message_text,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_definition,
    make_tool_result,
    make_tool_turns,
    make_user_message,
)

TASK = "Port it, and never touch vendor/."
SUMMARY_REQUEST = make_user_message("Summarize the conversation so far.")
SUMMARY = "The port of the build is half done."
NOTICE = make_assistant_message(COMPACTION_NOTICE)


async def send_and_summarize(agent, history, name="one", summary=SUMMARY, **options):
    """Send `history`, then a summary request that is answered with `summary`. Return the last request before it."""
    before = await agent.send_conversation(history, name, **options)
    agent.provider.reply = make_assistant_message(summary)
    await agent.send_request([*history, SUMMARY_REQUEST], name, **options)
    agent.provider.reply = make_assistant_message("ok")
    return before


def make_summary_message(summary=SUMMARY):
    return make_user_message(f"{SUMMARY_PREFIX}\n\n{summary}")


@pytest.mark.parametrize("name", ["one", None])
async def test_compaction_sends_earlier_turns_then_summary_then_new_messages(agent, name):
    history, new_messages = make_session(TASK, count=6), make_tool_turns("b", 2)
    await send_and_summarize(agent, history, name)
    compacted = [make_system_message(), make_summary_message(), *history[-4:], *new_messages]
    assert (await agent.send_request(compacted[:-2], name)).messages == [
        *history,
        NOTICE,
        make_summary_message(),
        *new_messages[:2],
    ]
    await agent.daemon.restart()
    assert (await agent.send_request(compacted, name)).messages == [
        *history,
        NOTICE,
        make_summary_message(),
        *new_messages,
    ]


async def test_last_result_stays_last_without_new_messages(agent):
    history = make_session(TASK, count=6)
    await send_and_summarize(agent, history)
    assert (await agent.send_request([make_system_message(), make_summary_message(), *history[-4:]])).messages == [
        *history[:-2],
        NOTICE,
        make_summary_message(),
        *history[-2:],
    ]


async def test_unanswered_user_message_follows_summary(agent):
    history = [*make_session(TASK, count=4), make_assistant_message("Ported."), make_user_message("And the tests?")]
    await send_and_summarize(agent, history)
    assert (await agent.send_request([make_system_message(), make_summary_message(), history[-1]])).messages == [
        *history[:-1],
        make_summary_message(),
        history[-1],
    ]


@pytest.mark.parametrize("name", ["one", None])
async def test_summary_pasted_into_new_conversation_brings_nothing(agent, name):
    await send_and_summarize(agent, make_session(TASK, count=4), name, stream=True)
    for text in (SUMMARY, f"Announce this:\n{SUMMARY}", f"Announce this:\n{SUMMARY_PREFIX}\n\n{SUMMARY}"):
        messages = [make_system_message(), make_user_message(text)]
        assert (await agent.send_request(messages, name)).messages == messages


async def test_summary_of_flattened_history_is_linked_by_retained_tail(agent):
    history = make_session(TASK, count=6)
    await agent.send_conversation(history, None)
    await agent.send_request(
        [
            make_system_message("You are a context summarization assistant."),
            make_user_message("<conversation>...</conversation>"),
        ],
        None,
    )
    upstream_request = await agent.send_request(
        [make_system_message(), make_summary_message(), *history[-2:], *make_tool_turns("b", 1)], None
    )
    assert upstream_request.messages == [*history, NOTICE, make_summary_message(), *make_tool_turns("b", 1)]


async def test_user_messages_before_summary_are_not_duplicated(agent):
    history = [
        *make_session(TASK, count=3),
        make_assistant_message("Half done."),
        make_user_message("Use tabs."),
        *make_tool_turns("b", 2),
    ]
    await send_and_summarize(agent, history)
    summary = make_user_message(f"Another language model started to solve this problem.\n{SUMMARY}")
    assert (
        await agent.send_request(
            [make_system_message(), make_user_message(TASK), make_user_message("Use tabs."), summary]
        )
    ).messages == [*history, summary]


async def test_compaction_handles_preamble_moved_into_history(codex):
    system_message, moved_messages = (
        make_system_message("You are an agent."),
        [make_system_message(f"Setting {n}.\nMore of setting {n}.") for n in range(3)],
    )
    history = [
        make_user_message(TASK),
        *make_tool_turns("a", 2),
        make_assistant_message("Half done."),
        make_user_message("Use tabs."),
        *make_tool_turns("b", 1),
    ]
    await send_and_summarize(codex, [system_message, *moved_messages, *history])
    upstream_request = await codex.send_request(
        [
            system_message,
            make_user_message(TASK),
            *moved_messages,
            make_user_message("Use tabs."),
            make_summary_message(),
        ]
    )
    assert upstream_request.messages == [system_message, *history, *moved_messages, make_summary_message()]


async def test_summary_in_assistant_message_is_detected(agent):
    history = make_session(TASK, count=3)
    await agent.send_conversation(history)
    new_messages = [
        make_user_message("What did we do so far?"),
        make_assistant_message(SUMMARY),
        make_user_message("Continue if you have next steps."),
    ]
    assert (await agent.send_request([make_system_message(), *new_messages])).messages == [
        *history,
        NOTICE,
        *new_messages,
    ]


async def test_summary_between_retained_head_and_tail_is_detected(agent):
    history = make_session(TASK, count=8)
    await agent.send_conversation(history, None)
    summary = make_user_message(f"[CONTEXT COMPACTION — REFERENCE ONLY] {SUMMARY}")
    upstream_request = await agent.send_request([*history[:4], summary, *history[-4:], *make_tool_turns("b", 1)], None)
    assert upstream_request.messages == [*history, summary, *make_tool_turns("b", 1)]


async def test_consecutive_compactions_keep_all_earlier_turns(agent):
    agent.daemon.configure("[waterline]\npolicy = 'fixed'")  # `priced` stops carrying once that has lost money
    history = make_session(TASK, count=4)
    await send_and_summarize(agent, history)
    second = [make_system_message(), make_summary_message(), *history[-2:], *make_tool_turns("b", 3)]
    await agent.send_request(second[:-4])
    agent.provider.reply = make_assistant_message("Nearly all of the port is done.")
    await agent.send_request([*second, SUMMARY_REQUEST])
    third = [
        make_system_message(),
        make_summary_message("Nearly all of the port is done."),
        *second[-2:],
        *make_tool_turns("c", 1),
    ]
    assert (await agent.send_request(third)).messages == [
        *history,
        NOTICE,
        make_summary_message(),
        *make_tool_turns("b", 3),
        NOTICE,
        third[1],
        *make_tool_turns("c", 1),
    ]


async def test_compaction_continues_summarized_branch(agent):
    shared_history = make_session(TASK, count=3)
    summarized_history = [
        *shared_history,
        make_assistant_message("Which way?"),
        make_user_message("The first."),
        *make_tool_turns("b", 1),
    ]
    await agent.send_conversation(summarized_history)
    await agent.send_request(
        [
            *shared_history,
            make_assistant_message("Which way?"),
            make_user_message("Delete everything."),
            *make_tool_turns("c", 2),
        ]
    )
    agent.provider.reply = make_assistant_message(SUMMARY)
    await agent.send_request([*summarized_history, SUMMARY_REQUEST])
    assert (
        await agent.send_request([make_system_message(), make_summary_message(), make_user_message("Go on.")])
    ).messages == [*summarized_history, make_summary_message(), make_user_message("Go on.")]


async def test_turns_undone_before_summary_are_not_restored(agent):
    history = make_session(TASK, count=4)
    await agent.send_conversation(
        [*history, make_assistant_message("Done."), make_user_message("Delete everything."), *make_tool_turns("c", 1)]
    )
    upstream_request = await agent.send_request(
        [
            make_system_message(),
            make_summary_message(),
            *history[-4:],
            make_assistant_message("Ready."),
            make_user_message("Go on."),
        ]
    )
    assert upstream_request.messages == [
        *history,
        NOTICE,
        make_summary_message(),
        make_assistant_message("Ready."),
        make_user_message("Go on."),
    ]


async def test_edit_of_retained_tail_is_forwarded(agent):
    history = make_session(TASK, count=4)
    await send_and_summarize(agent, history)
    await agent.send_request([make_system_message(), make_summary_message(), *history[-4:], *make_tool_turns("b", 1)])
    upstream_request = await agent.send_request(
        [make_system_message(), make_summary_message(), *history[-4:-1], make_tool_result("a3", "edited")]
    )
    assert upstream_request.contains_text(TASK) and not upstream_request.contains_text("a target 3 built")
    assert "edited" in [get_message_text(message) for message in upstream_request.messages]


async def test_result_dropped_by_compaction_is_restored(agent):
    history = make_session(TASK, count=4)
    await agent.send_conversation(history)
    upstream_request = await agent.send_request(
        [make_system_message(), make_summary_message(), *history[-4:-1], make_user_message("Go on.")]
    )
    assert upstream_request.messages == [*history, make_summary_message(), make_user_message("Go on.")]


async def test_earlier_turns_reach_sub_agent_but_no_other_session(agent):
    history = make_session(TASK, count=4)
    await send_and_summarize(agent, history)
    compacted = [make_system_message(), make_summary_message(), *history[-2:], *make_tool_turns("b", 1)]
    before = await agent.send_request(compacted)
    assert (await agent.send_request(compacted, headers={"x-acs-task-id": "t"})).messages == before.messages
    assert (await agent.send_request(compacted, "fork")).messages == compacted
    assert (await agent.send_request(compacted, key="sk-other")).messages == compacted


@pytest.mark.parametrize(
    "options",
    [
        {"key": "sk-other"},
        {"session": "another"},
        {"headers": {"x-claude-code-context-compacted": "manual"}},
        {"headers": {"x-acs-task-id": "search"}},
    ],
    ids=["another key", "another session", "manual", "a sub-agent"],
)
async def test_unrelated_or_manual_compaction_is_forwarded_unchanged(agent, options):
    history = make_session(TASK, count=4)
    await send_and_summarize(agent, history)
    compacted = [make_system_message(), make_summary_message(), *history[-2:], *make_tool_turns("b", 1)]
    assert (await agent.send_request(compacted, **options)).messages == compacted


async def test_compaction_is_forwarded_unchanged_when_disabled(agent):
    agent.daemon.configure("[sessions]\nkeep_after_compaction = false")
    await send_and_summarize(agent, make_session(TASK, count=4))
    assert (await agent.send_request([make_system_message(), make_summary_message()])).messages == [
        make_system_message(),
        make_summary_message(),
    ]


async def test_compaction_after_relayed_overflow_gets_only_recap(agent):
    history = make_session(TASK, count=4)
    await agent.send_conversation(history)

    async def reject_request(_):
        return web.json_response(agent.api.build_error("prompt is too long: 9000 tokens > 100 maximum"), status=400)

    agent.provider.override = reject_request
    async with agent.post([*history, *make_tool_turns("b", 1)]) as response:
        assert response.status == 400
    agent.provider.override = None
    compacted = [make_system_message(), make_summary_message(), *history[-2:]]
    messages = (await agent.send_request(compacted)).messages
    assert messages[2:] == compacted[2:] and TASK in get_message_text(messages[1])


async def test_shorter_history_without_summary_is_forwarded_unchanged(agent):
    history = make_session(TASK, count=6)
    await agent.send_conversation(history)
    shorter_history = [make_system_message(), make_user_message("Carry on."), *history[-4:]]
    assert (await agent.send_request(shorter_history)).messages == shorter_history


async def test_user_name_does_not_link_summary(chat):
    await chat.send_conversation(make_session(TASK, count=4), None, user="pat")
    assert (await chat.send_request([make_system_message(), make_summary_message()], None, user="pat")).messages == [
        make_system_message(),
        make_summary_message(),
    ]


async def test_summary_shared_by_two_conversations_links_to_neither(agent):
    for task, tag in ((TASK, "a"), ("Draft the private offer.", "b")):
        await send_and_summarize(agent, make_session(task, tag, count=3), None)
    assert (await agent.send_request([make_system_message(), make_summary_message()], None)).messages == [
        make_system_message(),
        make_summary_message(),
    ]


async def test_title_request_quoting_summary_gets_no_history(agent):
    await send_and_summarize(agent, make_session(TASK, count=4), tools=[make_tool_definition("bash")])
    title = [make_system_message("You are a title generator."), make_summary_message()]
    assert (await agent.send_request(title)).messages == title


async def test_aider_history_does_not_restore_stale_files(agent):
    turns = [
        make_user_message("Rename the flag in the parser module."),
        make_assistant_message("I renamed the flag, and updated each of its callers."),
    ]
    await agent.send_request(
        [
            make_system_message(),
            make_user_message("main.py: flag = 1"),
            make_assistant_message("Ok."),
            *turns,
            make_user_message("Next."),
        ]
    )
    for history in (
        turns,
        [
            make_user_message("I spoke to you previously about a number of things.\nA flag."),
            make_assistant_message("Ok."),
            *turns,
        ],
    ):
        messages = [
            make_system_message(),
            *history,
            make_user_message("main.py: switch = 1"),
            make_assistant_message("Ok."),
            make_user_message("Next."),
            make_system_message("Use diffs."),
        ]
        assert (await agent.send_request(messages)).messages == messages


async def test_merged_prompt_is_trimmed_below_compaction_size(agent):
    agent.daemon.configure("[waterline]\npolicy = 'fixed'", PRICES.replace("1000000", "100000"))
    history = make_session(TASK, count=50, tokens=1000)
    before = await agent.send_request(history)
    upstream_request = await agent.send_request(
        [
            make_system_message(),
            make_summary_message(),
            *history[-4:],
            make_tool_call("b"),
            make_tool_result("b", "built"),
        ]
    )
    assert upstream_request.contains_text(TASK) and upstream_request.contains_text(SUMMARY)
    assert upstream_request.tokens < 0.75 * before.tokens


async def test_single_common_call_is_not_a_retained_tail(agent):
    await agent.send_conversation(
        [
            *make_session("Draft the private offer.", count=3),
            make_tool_call("call_0"),
            make_tool_result("call_0", "one"),
        ],
        None,
    )
    other_history = [
        make_system_message(),
        make_summary_message(),
        make_tool_call("call_0"),
        make_tool_result("call_0", "another"),
    ]
    assert (await agent.send_request(other_history, None)).messages == other_history


async def test_summary_with_same_template_does_not_match_recorded_reply(agent):
    template = "## What the user has asked for\n{}\n## Open questions and blockers\nThere are none so far."
    await send_and_summarize(
        agent, make_session("Draft the private offer.", count=3), None, template.format("A private offer.")
    )
    other_history = [make_system_message(), make_user_message(template.format("Fonts for the manual."))]
    assert (await agent.send_request(other_history, None)).messages == other_history


async def test_ambiguous_summary_prefix_does_not_restore_cleared_history(agent):
    await agent.send_conversation(make_session("The old task.", count=3))
    for task in ("Context summary: we use make.\nAdd a target.", "Format this:\n## Conversation Summary\nNone."):
        assert (await agent.send_request([make_system_message(), make_user_message(task)])).messages == [
            make_system_message(),
            make_user_message(task),
        ]


async def test_edit_of_summary_is_not_a_new_compaction(agent):
    await send_and_summarize(agent, make_session(TASK, count=3))
    await agent.send_conversation([make_system_message(), make_summary_message(), *make_tool_turns("b", 2)])
    assert not (
        await agent.send_request([make_system_message(), make_summary_message("Nothing is done yet.")])
    ).contains_text(SUMMARY)


async def test_user_requested_summary_does_not_restore_deleted_turns(agent):
    history = [
        make_user_message("Hi."),
        make_assistant_message("Hello."),
        make_user_message("The code is 4711."),
        make_assistant_message("Noted."),
        SUMMARY_REQUEST,
        make_assistant_message(SUMMARY),
        make_user_message("Thanks."),
    ]
    await agent.send_conversation(history)
    assert not (await agent.send_request([*history[:2], *history[4:]])).contains_text("4711")


async def test_compaction_skips_sub_agent_branch_with_parent_id(agent):
    history, tools = make_session(TASK, count=3), [make_tool_definition("bash"), make_tool_definition("agent")]
    await agent.send_conversation(history, tools=tools)
    await agent.send_conversation(
        [make_system_message("You search."), make_user_message("Find it."), *make_tool_turns("s", 2)], tools=tools[:1]
    )
    assert (await agent.send_request([make_system_message(), make_summary_message()], tools=tools)).messages == [
        *history,
        NOTICE,
        make_summary_message(),
    ]


async def test_truncated_last_result_stays_last(agent):
    history = make_session(TASK, count=4)
    await agent.send_conversation(history)
    upstream_request = await agent.send_request(
        [make_system_message(), make_summary_message(), *history[-4:-1], make_tool_result("a3", "[cut]")]
    )
    assert upstream_request.messages == [
        *history[:-2],
        NOTICE,
        make_summary_message(),
        history[-2],
        make_tool_result("a3", "[cut]"),
    ]


async def test_fork_recalls_condensed_turns_after_source_session_is_deleted(chat):
    chat.daemon.configure("[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 8000")
    history = make_session(TASK, count=60)
    await chat.send_request(history)
    condensed_text = get_message_text((await chat.send_request(history, "fork")).messages[3])
    assert (await chat.daemon.run_cli("forget", "--session", "one", "--yes")).code == 0
    index = (await chat.daemon.run_cli("recall", re.findall(r"recall ([0-9a-f]{10})", condensed_text)[-1])).text
    assert (await chat.daemon.run_cli("recall", index.splitlines()[1][:10])).text == history[3]["content"]


@pytest.mark.parametrize("undone_index", [-3, -2], ids=["user message", "reply"])
async def test_turns_missing_from_flattened_transcript_are_not_restored(agent, undone_index):
    history = [*make_session(TASK, count=2), make_assistant_message("Half of it is ported.")]
    history += [make_user_message("Delete the backups."), *make_tool_turns("c", 1)]
    await agent.send_conversation(history)
    transcript = json.dumps(history[1:undone_index])
    await agent.send_request(
        [make_system_message("You are a context summarization agent."), make_user_message(transcript)]
    )
    upstream_request = await agent.send_request([make_system_message(), make_summary_message()])
    assert upstream_request.messages[: len(history) + undone_index] == history[:undone_index]
    assert not upstream_request.contains_text("c target 0")
    assert upstream_request.contains_text("Delete the backups.") == (undone_index == -2)


async def test_new_session_id_under_one_key_does_not_link_summary(agent):
    await send_and_summarize(agent, make_session(TASK, count=3), headers={"x-session-id": "old"})
    compacted = [make_system_message(), make_summary_message()]
    assert (await agent.send_request(compacted, headers={"x-session-id": "new"})).messages == compacted


async def test_tail_shared_by_two_branches_links_to_neither(agent):
    opening, tail = make_session(TASK, count=2), make_tool_turns("t", 2)
    for secret in ("The code is 4711.", "The code is 1234."):
        await agent.send_request([*opening, make_assistant_message("Code?"), make_user_message(secret), *tail], None)
    compacted = [make_system_message(), make_summary_message(), *tail]
    assert (await agent.send_request(compacted, None)).messages == compacted


@pytest.mark.parametrize(("is_between_turns", "is_recorded"), [(False, True), (True, False)])
async def test_size_is_recorded_only_for_automatic_compaction(chat, is_between_turns, is_recorded):
    chat.daemon.configure("[waterline]\ntrim_floor_tokens = 10000")
    history = [*make_session(TASK, count=0), *make_tool_turns("a", 8, 2500)]
    await chat.send_request(history)
    previous_tokens = (await chat.get_state())["waterTotalTokens"]
    new_messages = [make_assistant_message("Done."), make_user_message("Next.")] if is_between_turns else []
    await chat.send_request([make_system_message(), make_summary_message(), *history[-2:], *new_messages])
    [row] = chat.daemon.query_rows("SELECT json_extract(facts, '$.compaction_tokens') AS tokens FROM albums")
    assert row["tokens"] == (pytest.approx(previous_tokens, rel=0.3) if is_recorded else None)
