import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acsd.shaping.conversation import MessageState, Preamble, Prompt, sum_tokens
from acsd.shaping.trimming import staleness
from acsd.shaping.trimming.identifiers import get_visible_text
from acsd.shaping.trimming.policy import TrimRange, compute_limits
from acsd.shaping.trimming.stubs import get_recall_id
from acsd.shaping.trimming.trim import trim_stale, trim_to_limits
from acsd.wire import codec
from tests.support.daemon import PRICES
from tests.support.messages import (
    get_message_text,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_output,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import find_pairing_error
from tests.support.work import (
    make_command_turns,
    make_context,
    make_sent_messages,
    make_source_code,
    make_tool_turn,
    make_waterline_config,
)

both_policies = pytest.mark.parametrize("policy", ["priced", "fixed"])
HUGE = f"HEAD {make_tool_output('huge', 0, 36_000)} TAIL"
RULE, SKILL = "Never touch vendor/. " + make_tool_output("rule", 0, 300), make_tool_output("skill", 0, 3_000)
EARLIER = [
    make_system_message(),
    make_user_message("Audit it."),
    *make_tool_turn("s", "Skill", SKILL),
    make_assistant_message("Right."),
    make_user_message(RULE),
]


def configure_trigger(agent, policy, tokens):
    agent.daemon.configure(
        make_waterline_config(policy=policy, trim_trigger_tokens=tokens, trim_target_tokens=tokens * 9 // 10)
    )


@both_policies
@pytest.mark.parametrize(
    ("tokens", "expected"),
    [(14_000, {"skill", "recent", "user"}), (8_000, {"recent", "user"}), (4_500, {"user"})],
)
async def test_trim_removes_old_output_then_instructions_then_recent_turns(chat, policy, tokens, expected):
    configure_trigger(chat, policy, tokens)
    history = [
        *EARLIER,
        *make_command_turns("a", 200, 400),
        make_assistant_message("Done."),
        make_user_message("Go on."),
        *make_command_turns("b", 10, 400),
    ]
    upstream_request = await chat.send_request(history)
    is_present = {
        "skill": upstream_request.contains_text(SKILL),
        "recent": upstream_request.messages[-20:] == history[-20:],
        "user": upstream_request.contains_text(RULE),
    }
    assert {name for name in is_present if is_present[name]} == expected
    assert upstream_request.messages[:2] == history[:2] and upstream_request.messages[-2:] == history[-2:]
    assert (await chat.get_state())["waterTotalTokens"] <= tokens


@both_policies
@pytest.mark.parametrize(
    "ending",
    [
        make_tool_turn("h", "bash", HUGE),
        make_tool_turn("h", "write", "Done.", content=HUGE),
        [*make_tool_turn("h", "bash", "Done."), make_system_message(HUGE)],
    ],
    ids=["result", "arguments", "system"],
)
async def test_message_over_window_is_truncated_and_history_is_kept(agent, policy, ending):
    if agent.api.name == "gemini" and ending[-1]["role"] == "system":
        pytest.skip("Gemini has no system message in the history")
    agent.daemon.configure(make_waterline_config(policy=policy), PRICES.replace("1000000", "32000"))
    agent.provider.window = 32_000
    history = [*EARLIER, *make_command_turns("a", 8), *ending]
    upstream_request = await agent.send_request(history)
    assert (
        upstream_request.contains_text("HEAD")
        and upstream_request.contains_text("TAIL")
        and upstream_request.contains_text("; intact via `acsd recall")
    )
    assert (
        upstream_request.contains_text(RULE)
        and upstream_request.contains_text(SKILL)
        and upstream_request.contains_text(make_tool_output("a", 0))
    )
    assert (await agent.send_request(history + make_command_turns("b", 1))).messages[
        : len(upstream_request.messages)
    ] == upstream_request.messages


@pytest.mark.parametrize("earlier", [[], [*EARLIER, *make_command_turns("a", 30), make_assistant_message("Paste it.")]])
async def test_user_message_over_window_gets_provider_error_and_leaves_no_trace(agent, earlier):
    agent.daemon.configure("", PRICES.replace("1000000", "32000"))
    agent.provider.window = 32_000
    async with agent.post([*earlier, make_user_message(HUGE)], "s") as response:
        assert response.status == 400
    assert all(upstream_request.contains_text(HUGE) for upstream_request in agent.provider.received)
    assert not (await agent.send_request([*earlier, make_user_message("Never mind.")], "s")).contains_text("acsd")


async def test_undoing_large_message_restores_history_that_it_displaced(agent):
    agent.daemon.configure("", PRICES.replace("1000000", "64000"))
    earlier = [*EARLIER, *make_command_turns("a", 40, 400), make_assistant_message("Paste it.")]
    upstream_request = await agent.send_request([*earlier, make_user_message(HUGE)])
    assert upstream_request.contains_text(HUGE) and upstream_request.contains_text("acsd archived")
    agent.daemon.configure(make_waterline_config(policy="fixed"), PRICES.replace("1000000", "64000"))
    assert not (await agent.send_request([*earlier, make_user_message("Never mind.")])).contains_text("acsd")


@both_policies
async def test_new_message_over_trigger_but_within_window_is_sent_intact(agent, policy):
    configure_trigger(agent, policy, 14_000)
    history = [
        *EARLIER,
        *make_command_turns("a", 12),
        make_assistant_message("Done."),
        make_user_message("Go on."),
        *make_tool_turn("h", "bash", HUGE),
    ]
    upstream_request = await agent.send_request(history)
    assert (
        upstream_request.contains_text(HUGE)
        and upstream_request.contains_text(RULE)
        and upstream_request.contains_text(make_tool_output("a", 11))
    )
    upstream_request = await agent.send_request(history + make_command_turns("b", 1))
    assert not upstream_request.contains_text(HUGE) and upstream_request.contains_text(RULE)


@both_policies
async def test_chat_without_tools_is_trimmed_only_at_trigger_and_still_alternates(agent, policy):
    chat = [
        m
        for n in range(80)
        for m in (make_assistant_message(f"Run step {n}."), make_user_message(make_tool_output("step", n, 300)))
    ]
    history = [make_system_message(), make_user_message("Fix the bug."), *chat]
    agent.daemon.configure(make_waterline_config(policy=policy, trim_floor_tokens=1_000))
    assert (await agent.send_request(history)).messages == history
    configure_trigger(agent, policy, 7_000)
    history += [make_assistant_message("And?"), make_user_message("That is all.")]
    upstream_request = await agent.send_request(history)
    assert (
        upstream_request.messages[:2] == history[:2]
        and upstream_request.messages[-20:] == history[-20:]
        and upstream_request.tokens < 7_500
    )
    assert [m["role"] for m in upstream_request.messages[1:]] == ["user", "assistant"] * (
        len(upstream_request.messages) // 2 - 1
    ) + ["user"]


@both_policies
async def test_trim_drops_client_reminders_before_recent_turns(agent, policy):
    configure_trigger(agent, policy, 12_000)
    turns = make_command_turns("a", 90)
    reminders = [
        make_system_message(f"<system-reminder>{make_tool_output('tip' + 'x' * n, 0, 50)}</system-reminder>")
        for n in range(90)
    ]
    upstream_request = await agent.send_request(
        [*EARLIER, *(m for n in range(90) for m in (*turns[2 * n : 2 * n + 2], reminders[n]))]
    )
    assert upstream_request.contains_text(RULE) and all(
        upstream_request.contains_text(get_message_text(m)) for m in turns[-20:] + reminders[-10:]
    )
    assert (await agent.get_state())["waterTotalTokens"] <= 12_000


def make_turn(kind, n, tokens):
    text, path = make_tool_output(kind, n, tokens), f"src/f{n % 3}.py"
    return {
        "command": lambda: make_tool_turn(f"c{n}", "bash", text, command=f"make {n % 5}"),
        "failure": lambda: make_tool_turn(f"c{n}", "bash", text + "Exit code 1", command="pytest"),
        "read": lambda: make_tool_turn(f"c{n}", "read", make_source_code(path, tokens // 10), path=path),
        "edit": lambda: make_tool_turn(
            f"c{n}",
            "edit",
            "Success.",
            path=path,
            old=make_source_code(n - 1, 5),
            new=make_source_code(n, tokens // 10),
        ),
        "parallel": lambda: [
            make_tool_call(f"c{n}", f"d{n}"),
            make_tool_result(f"d{n}", text),
            make_tool_result(f"c{n}", "\ud83d é\n" * tokens),
        ],
        "malformed": lambda: [
            make_tool_call(f"c{n}", name="", arguments=json.dumps([text, None])),
            make_tool_result(f"c{n}", ""),
        ],
        "skill": lambda: make_tool_turn(f"c{n}", "Skill", make_tool_output("skill", n % 2, tokens)),
        "chat": lambda: [make_assistant_message(f"Is {n} right?"), make_user_message(text)],
        "notice": lambda: [
            *make_tool_turn(f"c{n}", "bash", text),
            make_system_message(f"<system-reminder>{n} left</system-reminder>"),
        ],
    }[kind]()


TURNS = st.tuples(
    st.sampled_from(["command", "failure", "read", "edit", "parallel", "malformed", "skill", "chat", "notice"]),
    st.sampled_from([10, 100, 600]),
)
# Each round appends turns, then trims: early from that share of the prompt on, or to the target if None.
ROUNDS = st.lists(
    st.tuples(st.lists(TURNS, min_size=8, max_size=25), st.none() | st.floats(0, 1)), min_size=1, max_size=4
)


@settings(max_examples=40)
@given(ROUNDS, st.sampled_from(["priced", "fixed"]), st.sampled_from([3_000, 8_000, 30_000]))
def test_repeated_trims_keep_prompt_valid_within_window_and_recallable(rounds, policy, window):
    context = make_context(policy=policy)._replace(window_tokens=window)
    sent_messages = make_sent_messages([make_user_message("The task.")])
    originals, turns = [sent_messages[0].entry], 0
    for added, share in rounds:
        new_messages = make_sent_messages(
            [m for n, (kind, tokens) in enumerate(added, turns) for m in make_turn(kind, n, tokens)]
        )
        before, originals, turns = (
            sent_messages + new_messages,
            originals + [message.entry for message in new_messages],
            turns + len(added),
        )
        if share is None:
            sent_messages = trim_to_limits(before, 0, compute_limits(Prompt(Preamble(), before), context), context)
            assert sum_tokens(sent_messages) <= window
        else:
            trim_range = TrimRange(int(share * len(before)), staleness.find_protected_start(before))
            sent_messages = trim_stale(before, trim_range, context)
            assert (
                sent_messages[: trim_range.start] == before[: trim_range.start]
                and sent_messages[trim_range.end - len(before) :] == before[trim_range.end :]
            )
        assert find_pairing_error([codec.loads(message.entry.raw) for message in sent_messages]) is None
        assert sent_messages[0] is before[0] and staleness.analyze_staleness(sent_messages).turn_count == turns
        assert collect_recallable_ids(sent_messages) == set(map(get_recall_id, originals))


def collect_recallable_ids(sent_messages):
    """Return the recall ids of the messages that are sent in full, or that a stub or an index refers to."""
    recall_ids = set()
    for message in sent_messages:
        if message.state in (MessageState.ARCHIVED, MessageState.CONDENSED):
            assert f"acsd recall {get_recall_id(message.source)}" in get_visible_text(message.entry)
        if message.state is MessageState.CONDENSED:
            recall_ids.update(re.findall(r"^\w+", message.source.text, re.MULTILINE))
        elif message.source:
            recall_ids.add(get_recall_id(message.source))
    return recall_ids
