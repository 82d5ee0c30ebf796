"""A result that only refers to an earlier one never leaves the model without that result."""

import pytest

from tests.support.messages import get_message_text, make_user_message
from tests.support.work import make_command_turns, make_source_code, make_tool_turn, make_waterline_config

SOURCE = make_source_code("rates", 100)
UNCHANGED = "File unchanged since last read."
FIRST_READ = [make_user_message("Fix the rates."), *make_tool_turn("r", "Read", SOURCE, file_path="/p/rates.py")]


def make_second_read(text=UNCHANGED, **arguments):
    return make_tool_turn("again", "Read", text, file_path="/p/rates.py", **arguments)


@pytest.mark.parametrize(
    "second_read",
    [
        make_second_read(),
        make_second_read(offset=1),
        make_second_read('{"status": "unchanged", "dedup": true}'),
        make_second_read("[File already read] See above."),
    ],
    ids=["same call", "same file", "json", "already read"],
)
async def test_reference_to_archived_result_gets_its_text(agent, second_read):
    agent.daemon.configure(make_waterline_config(trim_floor_tokens=1_000))
    history = [*FIRST_READ, *make_command_turns("a", 90, 400)]
    assert not (await agent.send_request(history)).contains_text(SOURCE)
    upstream_request = await agent.send_request([*history, *second_read])
    assert SOURCE in get_message_text(upstream_request.messages[-1])
    next_request = await agent.send_request([*history, *second_read, *make_command_turns("b", 1)])
    assert next_request.messages[:-2] == upstream_request.messages


async def test_reference_keeps_earlier_result_from_going_stale(agent):
    agent.daemon.configure(make_waterline_config(trim_floor_tokens=1_000))
    upstream_request = await agent.send_request([*FIRST_READ, *make_command_turns("a", 90, 400), *make_second_read()])
    assert upstream_request.contains_text("acsd archived") and upstream_request.messages[2] == FIRST_READ[2]
    assert get_message_text(upstream_request.messages[-1]) == UNCHANGED


async def test_trim_at_trigger_adds_recall_hint_to_reference(chat):
    chat.daemon.configure(make_waterline_config(policy="fixed", trim_trigger_tokens=20_000))
    upstream_request = await chat.send_request([*FIRST_READ, *make_command_turns("a", 60, 400), *make_second_read()])
    recall_id = get_message_text(upstream_request.messages[-1]).rpartition("acsd recall ")[2][:10]
    assert (await chat.daemon.run_cli("recall", recall_id)).stdout.decode().strip() == SOURCE.strip()
