"""Checks promises 1, 2 and 4 on random histories, against the real daemon.

Every text contains a unique marker, which identifies the origin of each message that the provider receives.
"""

import random
import re
from dataclasses import dataclass, field, replace
from itertools import count

import pytest

from tests.support.messages import (
    SUMMARY_PREFIX,
    get_message_text,
    make_assistant_message,
    make_system_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)

CONFIG = "[waterline]\npolicy = 'fixed'\ntrim_trigger_tokens = 9000\n"
MARKER_PATTERN = re.compile(r"<(\d+)>")
ACTIONS = ["append"] * 8 + ["undo", "edit", "fork", "compact", "restart", "clear", "rekey"]


@dataclass
class ClientSession:
    name: str | None
    key: str
    messages: list
    replaced_markers: dict = field(default_factory=dict)  # the markers that each summary replaced, by its marker
    last_prompt: list | None = None  # None unless the history has only grown since it was sent


def extract_markers(messages):
    return [int(marker) for message in messages for marker in MARKER_PATTERN.findall(get_message_text(message))]


class Simulation:
    """Applies random client actions to several conversations, and checks the invariants after each request."""

    def __init__(self, agent, seed):
        self.agent, self.rng, self.counter = agent, random.Random(seed), count()
        self.markers_by_key = {}
        self.sessions = [
            ClientSession(name, key, self.make_initial_messages())
            for name, key in (("a", "k1"), (None, "k1"), (None, "k2"))
        ]

    def make_text(self, line_count=0):
        return (
            f"<{next(self.counter)}> said something of its own.\n"
            + "and a line of output that follows it\n" * line_count
        )

    def make_initial_messages(self):
        return [make_system_message("Work."), make_user_message(self.make_text())]

    def make_turn(self):
        if self.rng.random() < 0.25:
            return [make_assistant_message(self.make_text(2)), make_user_message(self.make_text())]
        ids = [f"c{next(self.counter)}" for _ in range(self.rng.choice([1, 1, 2]))]
        return [
            make_tool_call(*ids),
            *(make_tool_result(call_id, self.make_text(self.rng.choice([1, 40, 60]))) for call_id in ids),
        ]

    async def run_random_action(self):
        session, action = self.rng.choice(self.sessions), self.rng.choice(ACTIONS)
        turn_indexes = [index for index, message in enumerate(session.messages) if message["role"] == "assistant"]
        if action == "restart":
            await self.agent.daemon.restart()
        elif action == "undo" and turn_indexes:
            session.messages, session.last_prompt = session.messages[: self.rng.choice(turn_indexes)], None
        elif action == "edit":
            index = self.rng.choice(
                [position for position, message in enumerate(session.messages) if message["role"] in ("user", "tool")]
            )
            session.messages[index], session.last_prompt = session.messages[index] | {"content": self.make_text()}, None
        elif action == "clear":
            session.messages, session.last_prompt = self.make_initial_messages(), None
        elif action in ("fork", "rekey"):
            changes = {"name": f"fork{next(self.counter)}"} if action == "fork" else {"key": f"k{next(self.counter)}"}
            session = replace(session, messages=session.messages[:], last_prompt=None, **changes)
            self.sessions.append(session)
        elif action == "compact" and len(turn_indexes) > 2:
            await self.compact_history(session, turn_indexes[-self.rng.choice([1, 2])])
        else:
            session.messages += [message for _ in range(self.rng.choice([1, 1, 6])) for message in self.make_turn()]
        await self.send_and_verify(session)

    async def compact_history(self, session, tail_start):
        summary = self.make_text()
        self.agent.provider.reply = make_assistant_message(summary)
        await self.agent.send_request(
            [*session.messages, make_user_message("Summarize this conversation.")], session.name, key=session.key
        )
        self.agent.provider.reply = make_assistant_message("ok")
        session.replaced_markers[extract_markers([make_user_message(summary)])[0]] = self.get_allowed_markers(session)
        session.messages = [
            session.messages[0],
            make_user_message(f"{SUMMARY_PREFIX}\n{summary}"),
            *session.messages[tail_start:],
        ]
        retained_markers, session.last_prompt = extract_markers(session.messages), None
        session.replaced_markers[retained_markers[0]] -= set(retained_markers)

    def get_allowed_markers(self, session):
        """Return the markers that may be sent for `session`: its own, and those that its summaries replaced."""
        client_markers = extract_markers(session.messages)
        return set(client_markers).union(*(session.replaced_markers.get(marker, ()) for marker in client_markers))

    def count_trims(self):
        return len(self.agent.daemon.query_rows("SELECT 1 FROM steps WHERE event IN ('waterline', 'window')"))

    async def send_and_verify(self, session):
        client_markers, trim_count = extract_markers(session.messages), self.count_trims()
        self.markers_by_key.setdefault(session.key, set()).update(client_markers)
        upstream_request = await self.agent.send_request(session.messages, session.name, key=session.key)
        upstream_markers = extract_markers(upstream_request.messages)

        # 1: undone, edited and cleared messages are not sent; the newest message and all user messages are.
        assert set(upstream_markers) <= self.get_allowed_markers(session)
        assert len(upstream_markers) == len(set(upstream_markers))
        assert upstream_request.messages[-1] == session.messages[-1] or session.replaced_markers
        assert set(extract_markers(message for message in session.messages if message["role"] == "user")) | {
            client_markers[-1]
        } <= set(upstream_markers)
        if not upstream_request.contains_text("acsd") and not any(
            marker in session.replaced_markers for marker in client_markers
        ):
            assert upstream_request.messages == session.messages
        # 2: without a recorded trim, the previous prompt is a prefix of this one.
        if session.last_prompt and self.count_trims() == trim_count:
            assert upstream_request.messages[: len(session.last_prompt)] == session.last_prompt
        # 4: a prompt contains only text that was sent with the same key.
        assert set(upstream_markers) <= self.markers_by_key[session.key]
        session.last_prompt = upstream_request.messages


@pytest.mark.parametrize("seed", range(3))
async def test_promises_hold_for_random_histories(agent, seed):
    agent.daemon.configure(CONFIG)
    simulation = Simulation(agent, f"{agent.api.name} {seed}")
    for _ in range(120):
        await simulation.run_random_action()
