"""Message content, which every API serializes as a string or as a list of typed parts."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from acsd.wire import codec
from acsd.wire.codec import Json, get_text

TEXT_TYPES = ("text", "input_text", "output_text")
_ATTACHMENT_KEYWORDS = ("image", "document", "file", "audio", "video")
_BYTES_PER_TOKEN = 4


@dataclass
class Content:
    """An accumulator of content parts that separates text from attachments and opaque parts."""

    texts: list[str] = field(default_factory=list)
    non_text_parts: list[Any] = field(default_factory=list)  # [number of preceding text parts, part] pairs
    attachments: int = 0
    opaque_tokens: int = 0

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def add_part(self, part: Any) -> None:
        kind = get_text(part, "type")
        if kind in TEXT_TYPES and isinstance(part.get("text"), str):
            self.texts.append(part["text"])
            return
        self.non_text_parts.append([len(self.texts), part])
        if any(keyword in kind for keyword in _ATTACHMENT_KEYWORDS):
            self.attachments += 1
        else:
            self.opaque_tokens += len(codec.dumps(part)) // _BYTES_PER_TOKEN

    def build_entry_fields(self, extra_fields: Json) -> Json:
        """Return the `Entry` keyword arguments for this content.

        `extra_fields` are the message's unparsed fields. They are hashed into `rest` with the non-text parts.
        """
        rest = {key: value for key, value in extra_fields.items() if value not in (None, [], "", False)}
        digest = (
            hashlib.sha256(codec.dumps([rest, self.non_text_parts], sort_keys=True)).digest()
            if rest or self.non_text_parts
            else b""
        )
        return {"text": self.text, "attachments": self.attachments, "opaque_tokens": self.opaque_tokens, "rest": digest}


def parse_content(content: Any) -> Content:
    if content and isinstance(content, str):
        return Content([content])
    parsed = Content()
    for part in list_parts(content):
        parsed.add_part(part)
    return parsed


def list_parts(content: Any, text_type: str = "text") -> list[Any]:
    """Return `content` as a list of parts. A string becomes one part of type `text_type`."""
    if isinstance(content, list):
        return content
    return [{"type": text_type, "text": content} if isinstance(content, str) else content] if content else []


def append_text(content: Any, note: str, text_type: str = "text") -> Any:
    """Return `content` with `note` appended. String content remains a string."""
    if isinstance(content, list | dict):
        return [*list_parts(content), {"type": text_type, "text": note}]
    return f"{content}\n\n{note}" if content else note


def validate_message(message: Any) -> None:
    """Raise ValueError if `message` has no `role`, or its `content` has an invalid type."""
    if not get_text(message, "role"):
        raise ValueError("must be an object with a `role`")
    if not isinstance(message.get("content"), (str, list, dict, NoneType)):
        raise ValueError("has a `content` that is neither a string nor a list of parts")


def hash_signatures(values: Iterable[Any]) -> bytes:
    """Return the `Entry.signature` of the non-empty strings in `values`, or empty bytes if there is none."""
    joined = "\0".join([value for value in values if value and isinstance(value, str)])
    return hashlib.sha256(joined.encode(errors="surrogatepass")).digest()[:16] if joined else b""


def drop_keys(mapping: Json, *keys: str) -> Json:
    return {key: value for key, value in mapping.items() if key not in keys}


def format_id(value: object) -> str:
    return "" if value is None else str(value)
