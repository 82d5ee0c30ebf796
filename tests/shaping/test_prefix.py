"""The sent preamble stays stable when only a timestamp or message id changes, and the model gets the new value."""

import pytest

from acsd.shaping import prefix
from acsd.shaping.entry import Entry, Role
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    INSTRUCTIONS,
    get_message_text,
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_turns,
    make_user_message,
)


def make_clock_message(minute):
    return make_system_message(f"Current time: 2027-01-02T09:{minute:02}:00Z\n{INSTRUCTIONS}")


def strip_volatile_values(text):
    return prefix._split_volatile_values(Entry(Role.SYSTEM, b"", text))[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Current time: 2027-01-02T09:00:31Z", "Current time: 2027-01-02T09:01:31.25+01:00"),
        ("Today's date: Sat Jan 02 2027", "Today's date: Sun Jan 03 2027"),
        ("Today is Saturday, January 2nd, 2027. Be brief.", "Today is Sunday, January 3rd, 2027. Be brief."),
        ("**Current date and time:** 1/2/2027, 9:59 AM PST", "**Current date and time:** 1/2/2027, 12:00 PM PST"),
        ("Now: Sat Jan  2 15:47:01 UTC 2027", "Now: Mon Feb 15 01:00:00 UTC 2027"),
        ("Current timestamp: 1798880431", "Current timestamp: 1798880439"),
        ("It is now 9:00 am on a weekday.", "It is now 9:01 am on a weekday."),
        ("The time is now 09:00", "The time is now 09:01"),
        ("## Current Date & Time\n2027-01-02 09:00", "## Current Date & Time\n2027-01-02 09:01"),
        ("Local time: 02-Jan-2027 09:00:00,123", "Local time: 03-Jan-2027 09:00:01,456"),
        ("The current time in UTC is 9:03 AM (UTC) / 09:03", "The current time in UTC is 9:04 AM (UTC) / 09:04"),
        ("channel=chat message_id=41", "channel=chat message_id=42"),
        ("<current_date>2027-01-02</current_date>", "<current_date>2027-01-03</current_date>"),
        ("The current time is 09:00.", "The current time is 09:01."),
        ('{"message_id": "om_1a", "chat": 7}', '{"message_id": "om_2b", "chat": 7}'),
        ("Be kind. Request ID: 4f-1", "Be kind. Request ID: 90-c"),
        ("当前时间：2027年1月2日 09:00", "当前时间：2027年1月2日 09:01"),  # noqa: RUF001
    ],
)
def test_volatile_values_are_ignored(before, after):
    assert strip_volatile_values(before) == strip_volatile_values(after)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Deadline: 2027-01-02", "Deadline: 2027-01-03"),
        ("Due date: 2027-01-02", "Due date: 2027-01-03"),
        ("Current time: 09:00. Stop at 10:00", "Current time: 09:00. Stop at 11:00"),
        ("Current time: 09:00, 5 retries left", "Current time: 09:00, 4 retries left"),
        ("Current time limit: 30", "Current time limit: 60"),
        ("Calls allowed today: 50", "Calls allowed today: 5"),
        ("Your budget for now: 100", "Your budget for now: 10"),
        ("Must ship by today: 17:00", "Must ship by today: 15:00"),
        ("Stop when the time is 13:00.", "Stop when the time is 14:00."),
        ("Stop once the current time is 13:00.", "Stop once the current time is 14:00."),
        ("Office hours, today: 9:00", "Office hours, today: 8:00"),
        ("customer.request_id = 3", "customer.request_id = 4"),
        ("Customer id: 17", "Customer id: 18"),
        ("Refund request id: 17", "Refund request id: 18"),
        ('{"reply_to_message_id": 17}', '{"reply_to_message_id": 18}'),
    ],
)
def test_values_in_instructions_are_not_volatile(before, after):
    assert strip_volatile_values(before) != strip_volatile_values(after)


@pytest.mark.parametrize("name", ["one", None])
async def test_timestamp_change_keeps_prefix_and_is_appended(agent, name):
    history, previous_messages = make_session("Watch.", count=6)[1:], []
    for minute in range(7):
        upstream_request = await agent.send_request([make_clock_message(minute), *history[: 1 + 2 * minute]], name)
        assert upstream_request.contains_text(f"09:{minute:02}:00Z")
        if minute > 1:
            assert upstream_request.messages[: len(previous_messages)] == previous_messages
            assert f"09:{minute:02}:00Z" in get_message_text(upstream_request.messages[-1])
        previous_messages = upstream_request.messages


async def test_unchanged_value_is_not_appended_again(agent):
    history = make_session("Watch.", count=4)[1:]
    await agent.send_conversation([make_clock_message(0), *history[:-4]])
    await agent.send_request([make_clock_message(1), *history[:-2]])
    assert (await agent.send_request([make_clock_message(1), *history])).messages[-1] == history[-1]


async def test_reverted_value_is_appended(agent):
    history = make_session("Watch.", count=4)[1:]
    await agent.send_conversation([make_clock_message(0), *history[:-4]])
    await agent.send_request([make_clock_message(1), *history[:-2]])
    assert "09:00:00Z" in get_message_text((await agent.send_request([make_clock_message(0), *history])).messages[-1])


async def test_retry_replaces_appended_value(agent):
    history = make_session("Watch.", count=2)[1:]
    await agent.send_conversation([make_clock_message(0), *history])
    await agent.send_request([make_clock_message(1), *history])
    upstream_request = await agent.send_request([make_clock_message(2), *history])
    assert upstream_request.contains_text("09:02:00Z") and not upstream_request.contains_text("09:01:00Z")


async def test_new_conversation_uses_its_own_timestamp(agent):
    await agent.send_conversation([make_clock_message(0), *make_session("Watch.", count=2)[1:]])
    assert (await agent.send_request([make_clock_message(5), make_user_message("Watch.")])).messages == [
        make_clock_message(5),
        make_user_message("Watch."),
    ]


async def test_trim_updates_timestamp_in_preamble(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session("Watch.", count=59)[1:]
    for minute in range(60):
        upstream_request = await agent.send_request([make_clock_message(minute), *history[: 1 + 2 * minute]])
        if (await agent.get_state())["trimCount"]:
            break
    assert minute < 59
    assert upstream_request.messages[0] == make_clock_message(minute)


async def test_side_call_with_other_instructions_keeps_prefix(agent):
    history = [*make_session("Watch.", count=2)[1:], make_assistant_message("All quiet.")]
    await agent.send_conversation([make_clock_message(0), *history[:-1]])
    await agent.send_request([make_system_message("You extract memories."), *history, make_user_message("Extract.")])
    assert (
        await agent.send_request(
            [make_clock_message(9), *history, make_user_message("Go on."), *make_tool_turns("b", 1)]
        )
    ).messages[0] == make_clock_message(0)
