"""The APIs that acsd meters but does not shape: embeddings, legacy completions and Gemini's Interactions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from acsd.shaping.entry import Entry, Role
from acsd.spending.prices import Usage
from acsd.wire import codec, sse
from acsd.wire.chat import Chat
from acsd.wire.codec import Json, get_count, get_list, get_text, get_value
from acsd.wire.dialect import Dialect, Options, read_model
from acsd.wire.gemini import Gemini

_INTERACTION_ENDED = re.compile(rb'interaction\.complete|"requires_action"|^data: ?\[DONE\]', re.MULTILINE)


class _SingleInput(Dialect):
    """Reads the whole input as one user entry, whose only purpose is a token estimate."""

    history_field = ""
    input_fields: tuple[str, ...]
    has_conversation = False

    def read_input(self, fields: Json) -> list[Entry]:
        inputs = [fields.get(name) for name in self.input_fields]
        values = list(_iter_scalars(inputs))
        text = "\n".join(value for value in values if isinstance(value, str))
        return [Entry(Role.USER, codec.dumps(inputs), text, opaque_tokens=sum(type(value) is int for value in values))]


class Completions(_SingleInput, Chat):
    """OpenAI's legacy Completions API, which fill-in-the-middle endpoints also use."""

    name = "completions"
    input_fields = ("prompt", "suffix", "messages")

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        options = super().read_options(fields, entries)
        prompt_count = sum(isinstance(prompt, str | list) for prompt in get_list(fields, "prompt")) or 1
        return replace(options, reply_count=prompt_count * max(options.reply_count, get_count(fields, "best_of") or 1))

    def read_text(self, reply: Json) -> tuple[str, str]:
        return "".join(get_text(choice, "text") for choice in get_list(reply, "choices")), ""


class Embeddings(_SingleInput, Chat):
    """OpenAI's Embeddings API."""

    name = "embeddings"
    input_fields = ("input",)

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        return replace(super().read_options(fields, entries), reply_count=0)

    def read_usage(self, reply: Json) -> Usage | None:
        total_tokens = get_value(reply, "usage", "total_tokens")  # some providers report nothing else
        usage = {"prompt_tokens": total_tokens} | (reply["usage"] if isinstance(reply.get("usage"), dict) else {})
        return super().read_usage({"usage": usage})


class GeminiEmbeddings(_SingleInput, Gemini):
    """Gemini's embedContent and batchEmbedContents."""

    name = "gemini-embeddings"
    input_fields = ("content", "requests")

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        return replace(super().read_options(fields, entries), reply_count=0)


class GeminiInteractions(_SingleInput, Gemini):
    """Gemini's Interactions API, in which the provider may store the history."""

    name = "gemini-interactions"
    input_fields = ("system_instruction", "input")

    def read_options(self, fields: Json, entries: Sequence[Entry]) -> Options:
        return replace(
            super().read_options(fields, entries),
            model=read_model(fields) or get_text(fields, "agent"),
            stream=fields.get("stream") is True,
            is_stateful=bool(fields.get("previous_interaction_id")),
        )

    def read_usage(self, reply: Json) -> Usage | None:
        usage = reply.get("usage") or get_value(reply, "interaction", "usage")
        if (input_tokens := get_count(usage, "total_input_tokens")) is None:
            return None
        tool_tokens, output_tokens, thought_tokens, cached_tokens = (
            get_count(usage, f"total_{name}_tokens") or 0 for name in ("tool_use", "output", "thought", "cached")
        )
        return Usage(input_tokens + tool_tokens, output_tokens + thought_tokens, cached_tokens)

    def read_stream_usage(self, stream: bytes) -> Usage | None:
        events = sse.iter_payloads_reversed(stream, b'"total_input_tokens"')
        return next(filter(None, map(self.read_usage, events)), None)

    def read_text(self, reply: Json) -> tuple[str, str]:
        return get_text(reply, "delta", "text"), ""

    def is_finished(self, stream: bytes) -> bool:
        return _INTERACTION_ENDED.search(stream) is not None


def _iter_scalars(value: Any) -> Iterator[Any]:
    """Yield the texts and token ids in `value`, without the values that only configure a request or hold a file."""
    if isinstance(value, dict):
        value = [value[key] for key in ("content", "parts", "text", "result") if key in value]
    if isinstance(value, list):
        for element in value:
            yield from _iter_scalars(element)
    else:
        yield value
