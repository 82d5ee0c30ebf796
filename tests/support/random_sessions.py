"""Seeded random scripts of an agent's actions, and a client that plays one against any base URL.

Each message has a unique canary, so the origin of any text in a prompt is known. The client compacts according to the
usage that it receives, so two plays of one script can compact at different times.
"""

import base64
import json
import random
import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from aiohttp import web

from tests.support.apis import CHAT, GEMINI, MESSAGES, RESPONSES
from tests.support.messages import (
    INSTRUCTIONS,
    SUMMARY_PREFIX,
    get_message_text,
    make_assistant_message,
    make_system_message,
    make_tool_definition,
    make_user_message,
)
from tests.support.work import make_tool_turn

WINDOW_TOKENS = 60_000
ACTION_WEIGHTS = {
    "tool": 30,
    "say": 5,
    "attach": 1,
    "unknown": 1,
    "undo": 2,
    "fork": 1,
    "twin": 1,
    "switch": 1,
    "error": 2,
}
MAX_CONVERSATIONS = 3

_CANARY = re.compile(r"canary\d+x")
_WORDS = re.findall(r"\w+", "with that from this have will time work file code test line case list item data the and")
_TOOLS = [make_tool_definition(name) for name in ("bash", "read")]


class Profile(NamedTuple):
    """How one agent client identifies itself and compacts."""

    api: object
    models: tuple[str, str]
    compaction_tokens: int
    session_header: str
    summary_prefix: str
    summary_request: str = ""  # if empty, the history is flattened for a summarizer and its last turn is kept
    user_agent: str = "agent"
    system_prefix: str = ""


_PI = Profile(
    CHAT,
    ("deepseek-chat", "gpt-5"),
    43_616,
    "x-session-id",
    SUMMARY_PREFIX,
    system_prefix="You are operating inside pi.\n",
)
PROFILES = {
    "chat": _PI,
    "gemini": _PI._replace(api=GEMINI, models=("gemini-2.5-pro", "gemini-2.5-flash")),
    "messages": Profile(
        MESSAGES,
        ("claude-sonnet-4-5", "claude-haiku-4-5"),
        30_000,
        "x-claude-code-session-id",
        "This session is being continued from a previous conversation that ran out of context.",
        "CRITICAL: Respond with TEXT ONLY. Summarize the conversation.",
        "claude-cli/2.1.0",
    ),
    "responses": Profile(
        RESPONSES,
        ("gpt-5", "gpt-5-mini"),
        54_000,
        "session-id",
        "Another language model started to solve this problem and produced a summary.",
        "You are performing a CONTEXT CHECKPOINT COMPACTION. Write a summary.",
        "codex_cli_rs/0.1",
    ),
}


class Action(NamedTuple):
    """One step of a script. `conversation` is taken modulo the number of conversations that exist."""

    kind: str
    conversation: int
    number: int  # unique in the script
    size: int


class Script(NamedTuple):
    actions: list[Action]
    has_session_ids: bool
    is_streamed: bool


class Summary(NamedTuple):
    turn_count: int  # the turns that it replaces
    message: dict


@dataclass
class Conversation:
    """A client's conversation. A turn is the model's reply to the previous request, then the new input."""

    name: str
    turns: list[list[dict]]
    summaries: list[Summary] = field(default_factory=list)
    model_index: int = 0
    reported_tokens: int = 0


def generate_script(seed, action_count):
    generator, conversation, actions = random.Random(seed), 0, []
    for number in range(1, action_count + 1):
        conversation = generator.randrange(6) if generator.random() < 0.15 else conversation
        (kind,) = generator.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()))
        actions.append(Action(kind, conversation, number, generator.choice((100, 800, 2000, 3500, 5000))))
    return Script(actions, has_session_ids=seed % 3 != 2, is_streamed=seed % 2 == 1)


def find_canaries(value):
    return set(_CANARY.findall(json.dumps(value)))


def _make_text(number, tokens):
    """Return about `tokens` tokens, by the mock provider's count and by acsd's. The first line is a canary."""
    generator = random.Random(number)
    lines = (" ".join(generator.choices(_WORDS, k=12)) for _ in range(tokens // 14))
    return "\n".join([f"canary{number}x", *lines])


class ScriptedClient:
    """Plays scripts through `agent`, and asserts that each call succeeds with only its own conversation's text."""

    def __init__(self, profile, agent):
        self._profile, self._agent, self._provider = profile, agent, agent.provider
        self._system = make_system_message(profile.system_prefix + INSTRUCTIONS)
        self.compaction_count = 0

    async def play_script(self, script):
        self._script, self._action = script, None
        self._conversations = [Conversation("session-0", [[make_user_message("Make the build pass.")]])]
        await self._send_history(self._conversations[0])
        for self._action in script.actions:
            await self._play_action(self._action)

    async def _play_action(self, action):
        conversation = self._conversations[action.conversation % len(self._conversations)]
        if action.kind in ("fork", "twin") and len(self._conversations) < MAX_CONVERSATIONS:
            turns = conversation.turns[: None if action.kind == "fork" else 1]
            conversation = replace(conversation, name=f"session-{action.number}", turns=list(turns))
            self._conversations.append(conversation)
            self._undo_turns(conversation, 0)
        elif action.kind == "undo":
            self._undo_turns(conversation, 1 + action.number % 3)
        elif action.kind == "switch":
            conversation.model_index = 1 - conversation.model_index
        conversation.turns.append(self._build_turn(action, len(conversation.turns)))
        if conversation.reported_tokens > self._profile.compaction_tokens:
            await self._compact_history(conversation)
        if action.kind == "error":
            await self._send_during_outage(conversation, (429, 500, 529)[action.number % 3])
        await self._send_history(conversation)

    def _undo_turns(self, conversation, count):
        turn_count = max(1, len(conversation.turns) - count)
        if turn_count < len(conversation.turns) or turn_count == 1:
            conversation.reported_tokens = 0
        del conversation.turns[turn_count:]
        conversation.summaries = [summary for summary in conversation.summaries if summary.turn_count < turn_count]

    def _build_turn(self, action, index):
        """Twins and forks get the same call ids, commands and replies, as from a server that numbers its calls."""
        if action.kind in ("tool", "error", "twin", "fork"):
            name, arguments = ("bash", {"command": f"make {index}"}) if index % 3 else ("read", {"path": f"{index}.c"})
            return make_tool_turn(f"call_{index}", name, _make_text(action.number, action.size), **arguments)
        parts = [{"type": "text", "text": _make_text(action.number, 40)}]
        if action.kind == "attach":
            parts.append(self._build_image(action))
        elif action.kind == "unknown":
            parts.append({"type": "future_part", "value": action.number})
        turn = [make_assistant_message(f"Step {index} is done."), make_user_message(parts)]
        if action.kind == "unknown" and self._profile.api is RESPONSES:
            turn.insert(1, {"role": "future_item", "content": f"item {action.number}"})
        return turn

    def _build_image(self, action):
        data = base64.b64encode(random.Random(action.number).randbytes(2000 + action.size)).decode()
        if self._profile.api is MESSAGES:
            return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        url = f"data:image/png;base64,{data}"
        is_responses = self._profile.api is RESPONSES
        return (
            {"type": "input_image", "image_url": url}
            if is_responses
            else {"type": "image_url", "image_url": {"url": url}}
        )

    def _list_messages(self, conversation, end=None):
        start, summary = conversation.summaries[-1] if conversation.summaries else (0, None)
        messages = [message for turn in conversation.turns[start:end] for message in turn]
        return [summary, *messages] if summary else messages

    async def _compact_history(self, conversation):
        profile, turn_count = self._profile, len(conversation.turns) - 1
        messages = self._list_messages(conversation, turn_count)
        text = _make_text(1000 * self._action.number, 800).replace("canary", "summary")
        if profile.summary_request:
            request = [
                self._system,
                *messages,
                make_assistant_message("Paused."),
                make_user_message(profile.summary_request),
            ]
        else:
            transcript = "\n".join(f"[{message['role']}]: {get_message_text(message)[:2000]}" for message in messages)
            request = [make_system_message("You are a context summarization assistant."), make_user_message(transcript)]
        await self._send_messages(conversation, request, make_assistant_message(text))
        conversation.summaries.append(Summary(turn_count, make_user_message(f"{profile.summary_prefix}\n\n{text}")))
        self.compaction_count += 1

    async def _send_history(self, conversation):
        messages = [self._system, *self._list_messages(conversation)]
        if received := await self._send_messages(conversation, messages, make_assistant_message("ok")):
            assert find_canaries(messages[-1]) <= find_canaries(received.body), f"{self._action}: new input is missing"
            conversation.reported_tokens = received.tokens

    async def _send_during_outage(self, conversation, status):
        async def return_error(_):
            return web.json_response(self._profile.api.build_error("The service is unavailable."), status=status)

        self._provider.override = return_error
        messages = [self._system, *self._list_messages(conversation)]
        await self._send_messages(conversation, messages, None, expected_status=status)
        self._provider.override = None

    async def _send_messages(self, conversation, messages, reply, expected_status=200):
        """Return the provider's last request, or None if a cache answered."""
        profile, first_index = self._profile, len(self._provider.received)
        self._provider.reply = reply
        headers = {"user-agent": profile.user_agent}
        headers |= {profile.session_header: conversation.name} if self._script.has_session_ids else {}
        async with self._agent.post(self._build_body(conversation, messages), None, headers=headers) as response:
            body = await response.read()
        assert response.status == expected_status, f"{self._action}: {body[:300]}"
        requests = self._provider.received[first_index:]
        foreign_canaries = find_canaries([request.body for request in requests]) - find_canaries(conversation.turns)
        assert not foreign_canaries, f"{self._action}: the prompt has text of another conversation or branch"
        return requests[-1] if requests else None

    def _build_body(self, conversation, messages):
        api, model = self._profile.api, self._profile.models[conversation.model_index]
        body = api.build_request(messages, model=model, tools=_TOOLS, stream=self._script.is_streamed)
        if api is RESPONSES:
            body["input"] = [
                {"type": "future_item", "value": item["content"][0]["text"]}
                if item.get("role") == "future_item"
                else item
                for item in body["input"]
            ]
        elif api is MESSAGES:
            marker, last_turn = {"cache_control": {"type": "ephemeral"}}, body["messages"][-1]
            content = last_turn["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            body["system"][-1] |= marker
            body["messages"][-1] = last_turn | {"content": [*blocks[:-1], blocks[-1] | marker]}
        return body
