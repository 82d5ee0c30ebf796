"""Scripted model replies: a queue for the main agent, and fixed replies for sub-agents, summaries and titles."""

import json
import re
from collections import deque

from tests.support.messages import get_message_text, make_assistant_message, make_tool_call

TASK = "Find out why the harbour build is slow."
RULE = "Never touch the pier directory."
SUB_TASK = "Count the lighthouses."
SUB_REPORT = "There are eleven lighthouses."
SUMMARY = "So far the logs were read in order, and nothing in them explains the slow build."
DONE = "The build is slow because of the tide."

SUMMARY_REQUEST_PATTERN = re.compile(
    r"Respond with TEXT ONLY|CONTEXT CHECKPOINT COMPACTION|You are a context summarization"
    r"|You MUST summarize the conversation above|Update the existing checkpoint"
    r"|distilling chat history|generate the <state_snapshot>"
)


class Script:
    """A `Provider.reply` callback that classifies each request, records it and returns its reply."""

    def __init__(self, client):
        self.client = client
        self.replies = deque()  # messages, or functions from a ReceivedRequest to a message
        self.main_requests, self.sub_agent_requests, self.summary_requests = [], [], []
        self._call_count = 0

    def __call__(self, upstream_request):
        if any(
            SUMMARY_REQUEST_PATTERN.search(get_message_text(m))
            for m in (upstream_request.messages[0], *upstream_request.messages[-2:])
        ):
            self.summary_requests.append(upstream_request)
            return make_assistant_message(
                self.client.format_summary(f"{SUMMARY} That took {len(self.main_requests)} turns.")
            )
        if not self.client.is_agent_request(upstream_request):
            return make_assistant_message("A title")
        if any(
            SUB_TASK in get_message_text(m) and SUB_REPORT not in get_message_text(m)
            for m in upstream_request.messages
            if self._is_instruction(m)
        ):
            self.sub_agent_requests.append(upstream_request)
            if len(self.sub_agent_requests) == 1:
                return self.make_shell_call("sh build 0")
            (self.client.work_directory / "reported").touch()
            final_call = self.client.sub_agent_final_call
            return self.make_call(*final_call) if final_call else make_assistant_message(SUB_REPORT)
        self.main_requests.append(upstream_request)
        reply = self.replies.popleft() if self.replies else self._make_final_reply()
        return reply(upstream_request) if callable(reply) else reply

    def _make_final_reply(self):
        final_call = self.client.final_call
        return (self.make_call(*final_call) if final_call else {}) | make_assistant_message(DONE)

    def _is_instruction(self, message):
        return message["role"] not in ("assistant", "tool") and "BEGIN_OPENCLAW_INTERNAL" not in get_message_text(
            message
        )

    def make_call(self, name, arguments, namespace=None):
        self._call_count += 1
        message = make_tool_call(
            f"call{self._call_count:04}", name=name, arguments=json.dumps(arguments, separators=(",", ":"))
        )
        if namespace:
            message["tool_calls"][0]["function"]["namespace"] = namespace
        return message

    def make_shell_call(self, command):
        return self.make_call(*self.client.build_shell_call(command))

    def queue_build_calls(self, numbers):
        self.replies.extend(self.make_shell_call(f"sh build {number}") for number in numbers)
