"""Builders of test conversations in Chat Completions format. `apis` converts them to the other formats.

The recorded database in the store's format tests depends on the exact text that these functions generate.
"""

MODEL = "test-model"
INSTRUCTIONS = "You maintain a build system.\n" + "".join(f"Guideline {n}: leave the tree tidy.\n" for n in range(120))
SUMMARY_PREFIX = "The conversation history before this point was compacted into the following summary:"


def make_system_message(text=INSTRUCTIONS):
    return {"role": "system", "content": text}


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(text):
    return {"role": "assistant", "content": text}


def make_tool_call(*ids, name="bash", arguments='{"command":"make all"}'):
    calls = [{"id": i, "type": "function", "function": {"name": name, "arguments": arguments}} for i in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def make_tool_result(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def make_tool_definition(name):
    return {"type": "function", "function": {"name": name, "description": name, "parameters": {"type": "object"}}}


def make_tool_output(tag, number, tokens=200):
    """Return about `tokens` tokens of text that is unique to `tag` and `number`."""
    return "".join(f"{tag} target {number} built part {k} with no error\n" for k in range(tokens // 10))


def make_tool_turns(tag, count, tokens=200, start=0):
    """Return `count` tool calls, each followed by a unique result of about `tokens` tokens."""
    numbers = range(start, start + count)
    return [
        m
        for n in numbers
        for m in (make_tool_call(f"{tag}{n}"), make_tool_result(f"{tag}{n}", make_tool_output(tag, n, tokens)))
    ]


def make_session(task, tag="a", count=12, tokens=200):
    """Return a system message, the user message `task` and `count` tool turns."""
    return [make_system_message(), make_user_message(task), *make_tool_turns(tag, count, tokens)]


def get_message_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
