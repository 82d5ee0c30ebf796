import re

import pytest

from tests.support.messages import (
    INSTRUCTIONS,
    get_message_text,
    make_assistant_message,
    make_system_message,
    make_tool_definition,
    make_tool_output,
    make_user_message,
)
from tests.support.work import make_command_turns, make_source_code, make_tool_turn, make_waterline_config

PRICED = make_waterline_config(trim_floor_tokens=1000)
FIXED = make_waterline_config(
    policy="fixed", trim_trigger_tokens=20_000, trim_target_tokens=18_000, recent_full_tokens=0
)
both_policies = pytest.mark.parametrize("settings", [PRICED, FIXED], ids=["priced", "fixed"])


async def send_with_later_turns(agent, settings, messages, **fields):
    """Send `messages` followed by enough turns to make them stale, and return the upstream request."""
    agent.daemon.configure(settings)
    return await agent.send_request(
        [make_system_message(), make_user_message("Go."), *messages, *make_command_turns("later", 60, 400)], **fields
    )


def get_prompt_text(upstream_request):
    return "\n".join(map(get_message_text, upstream_request.messages))


async def run_recall(agent, recall_id):
    return (await agent.daemon.run_cli("recall", recall_id)).stdout.decode()


@both_policies
async def test_stub_states_size_identifiers_and_recall_command(chat, settings):
    text = make_tool_output("first", 0, 400) + "wrote artefact_7f3a and settleInvoice"
    upstream_request = await send_with_later_turns(
        chat, settings, make_tool_turn("c", "bash", text, command="make first")
    )
    assert (
        not upstream_request.contains_text("first target 0 built part 9")
        and upstream_request.contains_text("make first")
        and upstream_request.contains_text("intact")
    )
    stub = re.search(
        r"41 lines.*?`acsd recall (\w+)`\. Names: artefact_7f3a settleInvoice\]", get_prompt_text(upstream_request)
    )
    assert await run_recall(chat, stub[1]) == text


@both_policies
async def test_stub_names_recall_tool_only_if_request_has_it(agent, settings):
    without_tool = await send_with_later_turns(
        agent, settings, [], tools=[make_tool_definition("bash"), make_tool_definition("recall")]
    )
    assert without_tool.contains_text("`acsd recall ") and not without_tool.contains_text("recall(")
    with_tool = await send_with_later_turns(
        agent,
        settings,
        [make_assistant_message("Hm."), make_user_message("On.")],
        session="two",
        tools=[make_tool_definition("mcp__acsd__recall")],
    )
    assert with_tool.contains_text('mcp__acsd__recall(id="') and not with_tool.contains_text("`acsd recall ")


@both_policies
async def test_stub_of_failure_keeps_error_lines(agent, settings):
    failure = (
        make_tool_output("t", 0)
        + "FAILED test_cart.py::test_total - assert 3 == 4\n"
        + make_tool_output("t", 1)
        + "Exit code 1"
    )
    upstream_request = await send_with_later_turns(
        agent, settings, make_tool_turn("c", "bash", failure, command="pytest")
    )
    assert upstream_request.contains_text(
        "It failed: FAILED test_cart.py::test_total - assert 3 == 4"
    ) and not upstream_request.contains_text(failure)


@both_policies
async def test_instruction_results_are_not_archived(agent, settings):
    skill, answer = make_tool_output("skill", 0), make_tool_output("answer", 0)
    upstream_request = await send_with_later_turns(
        agent, settings, [*make_tool_turn("s", "Skill", skill), *make_tool_turn("q", "AskUserQuestion", answer)]
    )
    assert (
        upstream_request.contains_text(skill)
        and upstream_request.contains_text(answer)
        and not upstream_request.contains_text("later target 0 built part 9")
    )


@both_policies
async def test_stub_reports_attachment_count(chat, settings):
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    upstream_request = await send_with_later_turns(chat, settings, make_tool_turn("c", "screenshot", image))
    assert upstream_request.contains_text("1 attachment(s)") and b"image_url" not in upstream_request.raw


@pytest.mark.parametrize("tool", ["write", "bash", "deploy"])
async def test_archived_arguments_leave_no_stub_in_any_tool_call(agent, tool):
    upstream_request = await send_with_later_turns(
        agent, FIXED, make_tool_turn("c", tool, "Done.", path="a.py", content=make_source_code('"é', 200))
    )
    calls = [call["function"] for message in upstream_request.messages for call in message.get("tool_calls") or []]
    assert calls[0]["name"] == "archived_history" and not any("acsd" in call["arguments"] for call in calls)
    summary = get_message_text(upstream_request.messages[3])
    assert summary.startswith(f"> {tool} a.py") and "100) * the rate" not in summary
    recall_id = re.search(r"shortened; intact via `acsd recall (\w+)`", summary)[1]
    assert "100) * the rate" in await run_recall(agent, recall_id)


async def test_condensed_message_keeps_model_text_commands_and_edits(agent):
    edit = make_tool_turn(
        "e",
        "edit",
        "Success.",
        path="cart.py",
        old_string=make_source_code("before"),
        new_string=make_source_code("after"),
    )
    edit[0]["content"] = "The total ignores the rate. Let me fix that."
    upstream_request = await send_with_later_turns(
        agent, PRICED, [*edit, *make_tool_turn("c", "bash", "3 files changed", command="git diff --stat")]
    )
    condensed = get_message_text(upstream_request.messages[3])
    assert condensed.startswith(f"You said: The total ignores the rate.\n> edit cart.py \n{make_source_code('after')}")
    assert "> bash git diff --stat\n= 3 files changed" in condensed and "weigh('before'" not in condensed


async def test_condensed_message_deduplicates_lines_and_keeps_reads_of_edited_files(agent):
    numbered = "".join(f"{n}\t{line}\n" for n, line in enumerate(make_source_code("cart").splitlines(), 1))
    reads = [
        *make_tool_turn("r", "read", numbered, path="cart.py"),
        *make_tool_turn("o", "read", make_source_code("other"), path="other.py"),
    ]
    writes = [
        m
        for n in "12"
        for m in make_tool_turn(f"w{n}", "edit", "Success.", path="cart.py", new=make_source_code("new") + n)
    ]
    upstream_request = await send_with_later_turns(agent, PRICED, reads + writes)
    assert upstream_request.contains_text(make_source_code("cart").rstrip()) and not upstream_request.contains_text(
        "weigh('other', 9)"
    )
    assert get_prompt_text(upstream_request).count("weigh('new', 9)") == 1


async def test_excerpt_keeps_imports_and_lines_with_used_identifiers(chat):
    lines = [
        "import shop.rates",
        "# apply_discount is the only caller",
        "total = apply_discount(cart)",
        "other_total = unrelated_helper(cart)",
    ]
    read = make_tool_turn("r", "read", "\n".join([*lines, make_source_code("cart")]), path="cart.py")
    search = make_tool_turn("g", "grep", "No matches.", pattern="apply_discount")
    condensed = get_message_text((await send_with_later_turns(chat, PRICED, read + search)).messages[3])
    assert re.search(r"excerpt of \d+ lines, `acsd recall \w+`. Names: other_total unrelated_helper\]", condensed)
    assert "]\nimport shop.rates\n[…]\ntotal = apply_discount(cart)\n[…]\n> grep" in condensed


async def test_launch_notice_of_background_agent_expires_but_report_does_not(chat):
    notice = "Async agent launched successfully.\nagentId: a0166459873f3df0b\n" + "Wait for the notification. " * 20
    report = "The cart is rounded twice. " * 20
    turns = [
        *make_tool_turn("l", "Agent", notice, prompt="Audit."),
        *make_tool_turn("r", "Agent", report, prompt="Map."),
    ]
    upstream_request = await send_with_later_turns(chat, PRICED, turns)
    assert upstream_request.contains_text(report) and upstream_request.contains_text("a0166459873f3df0b")
    assert not upstream_request.contains_text("Wait for the notification.")


async def test_condensed_message_indexes_every_replaced_message(chat):
    upstream_request = await send_with_later_turns(chat, PRICED, [])
    count, index_id = re.search(
        r"archived (\d+) messages here.*`acsd recall (\w+)`", get_prompt_text(upstream_request)
    ).groups()
    index = (await run_recall(chat, index_id)).splitlines()
    assert int(count) == len(index) == 100 and index[1].endswith("command: bash make later0")
    assert await run_recall(chat, index[1].split()[0]) == make_tool_output("later", 0, 400)


async def test_expired_condensed_message_keeps_only_identifiers(chat):
    chat.daemon.configure(PRICED)
    history = [
        make_system_message(),
        make_user_message("Go."),
        *make_tool_turn("w", "write", "Success.", path="a.py", content=make_source_code("first_draft", 200)),
    ]
    history += [make_assistant_message("Written."), make_user_message("More."), *make_command_turns("a", 30, 1000)]
    assert (await chat.send_request(history)).contains_text(make_source_code("first_draft", 200))
    upstream_request = await chat.send_request(history + make_command_turns("b", 900, 30))
    assert (
        not upstream_request.contains_text("weigh(")
        and upstream_request.contains_text("first_draft")
        and upstream_request.contains_text("Written.")
    )


async def test_duplicate_report_is_kept_once(agent):
    report = make_tool_output("review", 0, 600)
    reports = [*make_tool_turn("a", "wait_agent", report), *make_tool_turn("b", "close_agent", f"Closed.\n{report}")]
    upstream_request = await send_with_later_turns(agent, PRICED, make_command_turns("first", 10, 2000) + reports)
    assert get_prompt_text(upstream_request).count(
        "review target 0 built part 9 "
    ) == 1 and upstream_request.contains_text(report)
    assert upstream_request.contains_text("[60 lines that another message repeats]")


async def test_condensing_removes_repeated_reminders_but_keeps_system_messages(chat):
    turns = make_command_turns("a", 30)
    reminders = [make_system_message(f"<system-reminder>{9000 - n} tokens left</system-reminder>") for n in range(30)]
    reminders[3:5] = make_system_message("Obey rule 3."), make_system_message("Obey rule 4.")
    upstream_request = await send_with_later_turns(
        chat, PRICED, [m for n in range(30) for m in (*turns[2 * n : 2 * n + 2], reminders[n])]
    )
    system_messages = [m for m in upstream_request.messages if m["role"] == "system"]
    assert system_messages == [make_system_message(INSTRUCTIONS), *reminders[3:5], reminders[-1]]


async def test_condensing_skips_opaque_results(claude):
    claude.daemon.configure(PRICED)
    body = claude.api.build_request(
        [
            make_system_message(),
            make_user_message("Go."),
            *make_tool_turn("t", "find_tools", "?"),
            *make_command_turns("later", 60, 400),
        ]
    )
    body["messages"][2]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "deploy"}]
    upstream_request = await claude.send_request(body)
    assert b"tool_reference" in upstream_request.raw and upstream_request.contains_text("acsd archived")
