"""Builders of a coding agent's tool turns, each with unique content, and of the inputs to shaping."""

import json

from acsd.config.schema import WaterlineSettings
from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import wrap_entries
from acsd.wire import DIALECTS, codec
from tests.support.messages import make_tool_call, make_tool_output, make_tool_result

CHAT = DIALECTS["chat"]


def make_tool_turn(call_id, name, text, **arguments):
    return [make_tool_call(call_id, name=name, arguments=json.dumps(arguments)), make_tool_result(call_id, text)]


def make_command_turns(tag, count, tokens=200):
    """Return `count` tool turns. Unlike in `make_tool_turns`, each runs a different command."""
    return [
        m
        for n in range(count)
        for m in make_tool_turn(f"{tag}{n}", "bash", make_tool_output(tag, n, tokens), command=f"make {tag}{n}")
    ]


def make_source_code(tag, lines=40):
    return "".join(f"    total = total + weigh({tag!r}, {n}) * the rate\n" for n in range(lines))


def make_sent_messages(messages):
    return wrap_entries([CHAT.read_message(codec.dumps(message), message)[0] for message in messages])


def make_context(recall_tool="", **settings):
    return ShapingContext(CHAT, "m", 0, waterline=WaterlineSettings(**settings), recall_tool=recall_tool)


def make_waterline_config(**settings):
    return "[waterline]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
