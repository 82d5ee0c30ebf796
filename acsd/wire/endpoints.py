"""Classification of a request's path. Matching is lenient, because a path that is not recognized escapes budgets."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote

from acsd.wire.dialect import Dialect
from acsd.wire.registry import DIALECTS


class Operation(Enum):
    """What a POST to an endpoint does."""

    MODEL_CALL = auto()
    TOKEN_COUNT = auto()
    UNSUPPORTED_CALL = auto()  # runs a model in a format that acsd cannot meter
    OTHER = auto()


@dataclass(frozen=True)
class Endpoint:
    """The meaning of one path."""

    operation: Operation
    dialect: Dialect | None = None
    model: str = ""  # the model or Azure deployment that the path names
    stream: bool = False  # the path requests a stream
    is_cacheable: bool = False  # an ordinary call, whose reply acsd can store and replay


class _Rule(NamedTuple):
    pattern: str  # searched for at the end of the path
    operation: Operation
    api: str = ""
    stream: bool = False
    is_cacheable: bool = False


_GOOGLE_MODEL = r"/(?:models|tunedModels|endpoints)/[^:]+:"
_BEDROCK_CLAUDE = r"/model/(?:[^/]*anthropic\.[^/]+|arn:.+)/"
# Other APIs also have paths that end in /messages, such as /threads/ID/messages.
_MESSAGES = r"(?:^|/v\d\w*|/anthropic)/messages"
_RULES = (
    _Rule(r"/chat/completions", Operation.MODEL_CALL, "chat", is_cacheable=True),
    _Rule(_MESSAGES, Operation.MODEL_CALL, "messages", is_cacheable=True),
    _Rule(_MESSAGES + r"/count_tokens", Operation.TOKEN_COUNT, "messages"),
    _Rule(r"/responses", Operation.MODEL_CALL, "responses", is_cacheable=True),
    _Rule(r"/responses/compact", Operation.MODEL_CALL, "responses"),
    _Rule(r"/responses/.+", Operation.OTHER, "responses"),
    _Rule(r"/completions", Operation.MODEL_CALL, "completions"),
    _Rule(r"/embeddings", Operation.MODEL_CALL, "embeddings"),
    _Rule(_GOOGLE_MODEL + "generateContent", Operation.MODEL_CALL, "gemini", is_cacheable=True),
    _Rule(_GOOGLE_MODEL + "streamGenerateContent", Operation.MODEL_CALL, "gemini", stream=True, is_cacheable=True),
    _Rule(_GOOGLE_MODEL + "countTokens", Operation.TOKEN_COUNT, "gemini"),
    _Rule(_GOOGLE_MODEL + "(?:embedContent|batchEmbedContents)", Operation.MODEL_CALL, "gemini-embeddings"),
    _Rule(r"/interactions", Operation.MODEL_CALL, "gemini-interactions"),
    _Rule(r"/anthropic/models/count-tokens:rawPredict", Operation.TOKEN_COUNT, "messages"),
    _Rule(r"/anthropic/models/[^:]+:(?:stream)?rawPredict", Operation.MODEL_CALL, "messages", is_cacheable=True),
    _Rule(_GOOGLE_MODEL + "(?:stream)?rawPredict", Operation.UNSUPPORTED_CALL, "gemini"),
    _Rule(_BEDROCK_CLAUDE + "invoke", Operation.MODEL_CALL, "messages", is_cacheable=True),
    _Rule(_BEDROCK_CLAUDE + "invoke-with-response-stream", Operation.MODEL_CALL, "messages", stream=True),
    _Rule(r"/model/.+/(?:invoke|converse)[a-z-]*", Operation.UNSUPPORTED_CALL),
    _Rule(_MESSAGES + "/.+", Operation.OTHER, "messages"),
    _Rule(r"^(?:/upload)?/v1(?:beta|alpha)\d*/(?!(?:.*/)?openai/).*", Operation.OTHER, "gemini"),
)
_MODEL_SEGMENT = re.compile(
    r"/(?:deployments|engines)/([^/]+)/"
    r"|/(?:models|tunedModels)/(?!count-tokens:)((?:(?!/models/)[^:])+)(?::\w+Contents?|:countTokens|:\w*predict|$)"
    r"|/model/(.+)/(?:invoke|converse|count-tokens)[a-z-]*$",
    re.IGNORECASE,
)


@lru_cache(maxsize=256)
def parse_endpoint(path: str) -> Endpoint:
    """Return the endpoint of the percent-encoded `path`, whatever its prefix, case and escaping."""
    segments = [segment.partition(";")[0].strip() for segment in unquote(path).split("/")]
    normalized_path = "".join(f"/{segment}" for segment in segments if segment not in ("", "."))
    match = _MODEL_SEGMENT.search(normalized_path)
    model = match[match.lastindex or 0] if match else ""
    for rule in _RULES:
        if re.search(rule.pattern + "$", normalized_path, re.IGNORECASE):
            return Endpoint(rule.operation, DIALECTS.get(rule.api), model, rule.stream, rule.is_cacheable)
    return Endpoint(Operation.OTHER, model=model)


def find_dialect(path: str, headers: Mapping[str, str]) -> Dialect:
    """Return the API that a request for `path` most likely uses. If the path does not tell, `headers` decide."""
    if dialect := parse_endpoint(path).dialect:
        return dialect
    if "anthropic-version" in headers or "x-api-key" in headers:
        return DIALECTS["messages"]
    return DIALECTS["gemini" if "x-goog-api-key" in headers else "chat"]


def replace_path_model(path: str, model: str) -> str:
    """Return the percent-encoded `path` with `model` in place of the model that it names, if any."""
    old_model = parse_endpoint(path).model
    if not old_model or old_model == model:
        return path
    head, _, tail = unquote(path).rpartition(f"/{old_model}")
    return f"{quote(head)}/{quote(model, safe='@', errors='replace')}{quote(tail, safe='/:')}"
