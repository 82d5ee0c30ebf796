"""`acsd show`."""

from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import make_session, make_tool_output, make_user_message

SESSION = make_session("Port the build.", count=24, tokens=500)
OUTPUTS = {make_tool_output("a", number, 500) for number in range(24)}


async def test_show_prints_the_sent_prompt_and_what_trims_removed(agent, daemon, run_command):
    daemon.configure(LOW_TRIGGER_CONFIG)
    last_request = await agent.send_conversation(SESSION, stream=True)
    messages = (await run_command("show", "--json"))["messages"]
    assert all(last_request.contains_text(row["text"]) for row in messages if row["role"] != "model")
    recall_ids = [row["recallId"] for row in messages if row["recallId"]]
    text = await run_command("show")
    assert recall_ids
    assert all(f"acsd recall {recall_id}]" in text for recall_id in recall_ids)

    trims = (await run_command("show", "--trims", "--json"))["trims"]
    assert len(trims) == (await agent.get_state())["trimCount"] > 0
    assert all(trim["tokensAfter"] < trim["tokensBefore"] for trim in trims)
    removed_ids = {row["recallId"] for trim in trims for row in trim["removed"] if row["kind"] == "output"}
    originals = {(await run_command("recall", recall_id, "--json"))["text"] for recall_id in removed_ids}
    assert originals == {output for output in OUTPUTS if not last_request.contains_text(output)}
    text = await run_command("show", "--trims")
    assert all(recall_id in text for recall_id in removed_ids)


async def test_show_prints_the_clients_prompt_in_observe_mode(chat, daemon, run_command):
    daemon.configure(f'mode = "observe"\n{LOW_TRIGGER_CONFIG}')
    await chat.send_conversation(SESSION)
    daemon.configure(LOW_TRIGGER_CONFIG)
    report = await run_command("show", "--json")
    assert report["observed"]
    assert {row["text"] for row in report["messages"] if row["role"] == "result"} == OUTPUTS
    assert "acsd would have trimmed" in await run_command("show", "--trims")


async def test_show_escapes_control_characters(chat, run_command):
    assert "No conversation" in await run_command("show", code=1)
    await chat.send_request([make_user_message("a\x1b[2Jb\ud83d\n[2 model]")])
    assert "  a\\x1b[2Jb\\ud83d\n  [2 model]\n" in await run_command("show")
    await run_command("forget", "--session", "one")
    assert "No text is stored" in await run_command("show", "--session", "one", code=1)
