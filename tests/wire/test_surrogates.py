"""Lone surrogates: replaced only for a provider that rejects them, and never a fault in acsd."""

import json

import pytest

from acsd.wire.surrogates import replace_lone_surrogates
from tests.support.calls import read_ledger, try_request
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import (
    make_assistant_message,
    make_session,
    make_system_message,
    make_tool_call,
    make_tool_definition,
    make_tool_result,
    make_user_message,
)
from tests.support.rejections import reject_requests

CUT = "cut \ud83c"


def reject_lone_surrogates(agent):
    def has_lone_surrogate(received):
        return any("\ud800" <= character <= "\udfff" for character in json.dumps(received.body, ensure_ascii=False))

    reject_requests(agent, "The request body is not valid JSON: no low surrogate in string", has_lone_surrogate)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ud83c", "\ufffd"),
        ("\udf89a\ud83c", "\ufffda\ufffd"),
        ("\ud83c🎉\udf89", "\ufffd🎉\ufffd"),
        ("\\ud83c \\\ud83c", "\\ud83c \\\ufffd"),
    ],
)
def test_only_lone_surrogates_are_replaced(text, expected):
    assert json.loads(replace_lone_surrogates(json.dumps({text: text}).encode())) == {expected: expected}


async def test_rejected_surrogates_are_replaced_in_every_field(agent, daemon, provider):
    reject_lone_surrogates(agent)
    history = [make_system_message(CUT), make_user_message(CUT)]
    history += [make_tool_call("c", arguments=f'{{"{CUT}":"{CUT}"}}'), make_tool_result("c", CUT)]
    for _ in range(2):
        received = await agent.send_request(history, tools=[make_tool_definition(CUT)], user=CUT, **{CUT: 1})
        history += [make_assistant_message("ok"), make_user_message("Go on.")]
    assert received.contains_text("cut \ufffd") and len(provider.received) == 3
    assert [row["status"] for row in read_ledger(daemon)] == [200, 200]


async def test_observe_mode_relays_the_rejection(chat, daemon, provider):
    daemon.configure('mode = "observe"')
    reject_lone_surrogates(chat)
    assert (await try_request(chat, [make_user_message(CUT)])).status == 400 and len(provider.received) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_accepted_surrogates_pass_in_both_directions(agent, daemon, provider, stream):
    daemon.configure(f"{LOW_TRIGGER_CONFIG}[budget.session]\ntokens = 1000000\n")
    provider.reply = make_tool_call("r", name=CUT) | {"content": CUT}
    history = make_session(CUT, count=0)
    for number in range(30):
        history += [make_tool_call(f"c{number}", name=CUT), make_tool_result(f"c{number}", f"{number} {CUT}\n" * 100)]
    history.append(make_user_message("Summarize the conversation so far."))
    identifiers = {"user": CUT, "metadata": {"user_id": CUT}, "prompt_cache_key": CUT}
    received = await agent.send_request(history, session=None, stream=stream, **identifiers)
    assert received.contains_text(CUT) and rb"\ud83c" in agent.response_body
    assert read_ledger(daemon)[0]["input_tokens"] == received.tokens
