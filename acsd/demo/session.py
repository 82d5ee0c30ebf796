"""A synthetic coding session with realistic proportions: mostly file reads and command output."""

import json
import random
from collections.abc import Iterator

from acsd.wire.codec import Json

_NOUNS = (
    "order",
    "invoice",
    "cart",
    "stock",
    "refund",
    "ledger",
    "route",
    "token",
    "batch",
    "report",
    "queue",
    "cache",
)
_VERBS = ("load", "check", "merge", "render", "parse", "store", "split", "apply", "retry", "settle")
_TOOL_PARAMETERS = {"read": ["path"], "grep": ["pattern"], "bash": ["command"], "edit": ["path", "old", "new"]}
TURNS_PER_USER_MESSAGE = 25
SYSTEM_TEXT = "You are a coding agent. Read before you edit, and run the tests after."

TOOLS: list[Json] = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {"type": "object", "properties": {key: {"type": "string"} for key in keys}},
        },
    }
    for name, keys in _TOOL_PARAMETERS.items()
]


def generate_messages(turn_count: int, seed: int = 0) -> list[Json]:
    """Return a conversation that has `turn_count` model turns and ends with a tool result."""
    rng = random.Random(seed)
    messages: list[Json] = [
        {"role": "system", "content": SYSTEM_TEXT},
        {"role": "user", "content": "Move the shop's modules to the new storage layer. Never touch vendor/."},
    ]
    tool_calls = _generate_tool_calls(rng)
    for turn in range(turn_count):
        if turn and turn % TURNS_PER_USER_MESSAGE == 0:
            messages.append({"role": "user", "content": f"Good. Now do the same for the {rng.choice(_NOUNS)} code."})
        name, values, output = next(tool_calls)
        function = {"name": name, "arguments": json.dumps(dict(zip(_TOOL_PARAMETERS[name], values, strict=True)))}
        call = {"id": f"call_{turn}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": f"Next I will use {name}.", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": output})
    return messages


def _generate_tool_calls(rng: random.Random) -> Iterator[tuple[str, list[str], str]]:
    """Yield (tool name, argument values, output) in an endless cycle of search, read, edit and test."""

    def make_identifier() -> str:
        return f"{rng.choice(_VERBS)}_{rng.choice(_NOUNS)}"

    def make_path() -> str:
        return f"shop/{rng.choice(_NOUNS)}/{make_identifier()}.py"

    def make_function() -> str:
        variable = rng.choice(_NOUNS)
        body = "".join(
            f"    {variable} = {make_identifier()}({variable}, limit={rng.randrange(99)})\n"
            for _ in range(rng.randint(2, 7))
        )
        return f"def {make_identifier()}({variable}):\n{body}    return {variable}\n"

    while True:
        pattern = make_identifier()
        matches = (
            f"{make_path()}:{rng.randrange(400)}:    result = {pattern}(state)" for _ in range(rng.randint(5, 60))
        )
        yield "grep", [pattern], "\n".join(matches)
        for _ in range(rng.randint(1, 3)):
            file_path, functions = make_path(), [make_function() for _ in range(rng.randint(8, 45))]
            yield "read", [file_path], "\n\n".join(functions)
        for _ in range(rng.randint(1, 3)):
            yield "edit", [file_path, rng.choice(functions), make_function()], f"Edited {file_path}."
        test_lines = (
            f"tests/test_{rng.choice(_NOUNS)}.py::test_{make_identifier()} PASSED" for _ in range(rng.randint(20, 160))
        )
        yield "bash", ["pytest -v"], "\n".join(test_lines)
