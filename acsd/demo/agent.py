"""Turns the generated session into the calls of an agent on the Messages API, with pauses between them."""

from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple

from acsd.demo import session
from acsd.demo.provider import MODEL
from acsd.spending.cache_lifetime import MINUTE
from acsd.wire import codec
from acsd.wire.codec import Json

CALL_INTERVAL_SECONDS = 10
# The time that the user takes to answer, and that a test run takes. Each sequence repeats.
USER_PAUSE_MINUTES = (2, 9, 1, 25, 4, 12, 70, 3)
TEST_RUN_MINUTES = (0.5, 1, 0.5, 1, 6, 0.5, 1, 0.5, 1, 0.5)

_MARKER = {"cache_control": {"type": "ephemeral"}}
_TOOLS = [{"name": tool["function"]["name"], "input_schema": tool["function"]["parameters"]} for tool in session.TOOLS]


class ScriptedCall(NamedTuple):
    pause_seconds: float  # since the previous call
    input_blocks: list[Json]  # the new user message
    reply_blocks: list[Json]


class Agent:
    """One client's history. Each client has its own, since reasoning is signed for the prompt that was sent."""

    def __init__(self) -> None:
        self._messages: list[Json] = []

    def build_request(self, input_blocks: list[Json]) -> bytes:
        """Append `input_blocks` and return the request, with five-minute markers as Claude Code sets them."""
        marked_message = {"role": "user", "content": [*input_blocks[:-1], input_blocks[-1] | _MARKER]}
        messages = [*self._messages, marked_message]
        self._messages.append({"role": "user", "content": input_blocks})
        system = [_make_text_block(session.SYSTEM_TEXT) | _MARKER]
        options = {"model": MODEL, "max_tokens": 8000, "thinking": {"type": "adaptive"}}
        return codec.dumps(options | {"tools": _TOOLS, "system": system, "messages": messages})

    def add_reply(self, blocks: list[Json]) -> None:
        self._messages.append({"role": "assistant", "content": blocks})


def generate_calls(turn_count: int) -> Iterator[ScriptedCall]:
    """Yield a call for each of `turn_count` tool turns, and one for each reply that returns control to the user."""
    user_pauses, test_runs = cycle(USER_PAUSE_MINUTES), cycle(TEST_RUN_MINUTES)
    pause_seconds: float = 0
    input_blocks: list[Json] = []
    for message in session.generate_messages(turn_count)[1:]:
        if message["role"] == "tool":
            input_blocks = [
                {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            ]
        elif message["role"] == "user":
            if input_blocks:
                yield ScriptedCall(pause_seconds, input_blocks, [_make_text_block("That part is done.")])
                pause_seconds = next(user_pauses) * MINUTE
            input_blocks = [_make_text_block(message["content"])]
        else:
            (call,) = message["tool_calls"]
            name, arguments = call["function"]["name"], codec.loads(call["function"]["arguments"].encode())
            tool_use = {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}
            yield ScriptedCall(pause_seconds, input_blocks, [_make_text_block(message["content"]), tool_use])
            pause_seconds = next(test_runs) * MINUTE if name == "bash" else CALL_INTERVAL_SECONDS


def _make_text_block(text: str) -> Json:
    return {"type": "text", "text": text}
