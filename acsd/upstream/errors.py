"""Classification of provider errors: overflows, invalid signed reasoning, outages and account errors."""

import re
from dataclasses import dataclass, field
from enum import StrEnum

MAX_ERROR_SCAN_BYTES = 16_384

_N = r"(\d[\d,]{0,12})"
_GAP = r'[^"{}]{0,60}?'  # within one JSON string
_SUBJECT = r"(?:context|prompt|input|messages?|conversation|history|request|sequence|tokens?)"
_CAPACITY = r"(?:context|window|n_ctx|num_ctx|max_model_len|max_seq_len|max_new_tokens|tokens?)"
_EXCEEDS = r"(?:exceed|overflow|(?:long|larg|great)er than|(?:not|n't|cannot) fit|surpass|must be <=)"
# Rate limit errors also mention token limits, and must not be classified as overflows.
_THROTTLED = re.compile(
    r"(?:rate|usage).?limit|per (?:min|hour|day)|\bI?TPM\b|quota|throttl|too many requests|slow.down|HTTP 429"
    r"|resource.exhausted",
    re.IGNORECASE,
)
# A limit on the reply or on one field is not removed by a shorter history.
_OTHER_LIMIT = re.compile(
    r"max_(?:completion_|output_)?tokens\W{0,3} ?(?:is too large|must be|should be|\d+ > \d+)|string.too.long"
    r"|string_above_max_length|image (?:exceeds|is too|dimensions|size)",
    re.IGNORECASE,
)
_TOKEN_OVERFLOW = re.compile(
    rf"(?:context|prompt|input|token)[ _-]?(?:length|window|size|limit)?[ _-]?(?:is |was |has been )?"
    rf"(?:exceeded|overflow|full\b|reached|too[ _](?:long|large))"
    rf"|{_SUBJECT}{_GAP}{_EXCEEDS}{_GAP}{_CAPACITY}|{_EXCEEDS}{_GAP}(?:context|token limit|max\w* (?:\w+ )?tokens)"
    rf"|(?:prompt|input|tokens?)\b{_GAP}{_EXCEEDS}{_GAP}(?:max|limit)"
    rf"|{_SUBJECT}\b{_GAP}too long|too many (?:\w+ )?tokens"
    r"|max(?:imum)? (?:context|prompt|input|sequence) (?:length|window|size|tokens)|too large for (?:the |this )?model"
    r"|range of input length|max_new_tokens. must be <="
    r"|reduce the length of the (?:messages|prompt|input)|tokens to keep from the initial prompt"
    r'|(?:ran|run) out of (?:room|context)|"code": ?"?1261\b|(?:上下文|输入|[Pp]rompt).{0,12}(?:超[过出长]|过长)',
    re.IGNORECASE,
)
_MEDIA = r"(?:image|media|attachment|file)"
_IMAGE_OVERFLOW = re.compile(
    rf"too (?:many|much) {_MEDIA}|(?:at most|up to|maximum of|more than) \d+ {_MEDIA}|(?:number of images|image count)",
    re.IGNORECASE,
)
_BYTE_OVERFLOW = re.compile(
    r"(?:request|payload|entity|body|content)[ _](?:is )?too[ _](?:large|big)"
    rf"|(?:request|payload|body){_GAP}exceeds?{_GAP}(?:size|bytes|\bMi?B\b)",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    rf"(?:context|prompt|input|sequence|model)[ _](?:length|window|size|len)(?: is| of|:)? (?:only )?\(?{_N}"
    r"(?!\d|,\d| ?\+|[\w ()]{0,12}(?:exceed|is (?:too|long|larg|great)))"  # not the prompt's own length
    rf'|> {_N} maximum|"n_ctx": ?{_N}|tokens allowed \(?{_N}'
    rf"|model token limit:? {_N}|should be \[1, ?{_N}|limit (?:of|is) {_N}|context limit: [\d +]+> {_N}|be <= {_N}",
    re.IGNORECASE,
)
_PROMPT = re.compile(
    rf'resulted in {_N} tokens|too long: {_N} tokens|"n_prompt_tokens": ?{_N}|input token count \({_N}'
    rf"|{_N} in the messages|request (?:contains|has) {_N} (?:input )?tokens|context limit: {_N} \+",
    re.IGNORECASE,
)
_BOUND_REASONING = b"bound to a different conversation"
_INVALID_REASONING = re.compile(
    _BOUND_REASONING + rb"|invalid_encrypted_content|Invalid `?signature`? in `?thinking"
    rb"|corrupted thought signature|thought signature is not valid",
    re.IGNORECASE,
)
_OUTAGE = re.compile(rb'"(?:type|code)": ?"?(?:overloaded_error|api_error|server_error|rate_limit|(?:429|5\d\d)\b)')
_UNRELATED_TO_BODY = re.compile(
    rb"overloaded|authentication_error|(?:invalid|incorrect)[ _](?:x-)?api[ _-]key|model_not_found", re.IGNORECASE
)


class Unit(StrEnum):
    """The unit of a limit on a prompt."""

    TOKENS = "tokens"
    BYTES = "bytes"
    IMAGES = "images"


@dataclass(frozen=True)
class Overflow:
    """An error that says a prompt is too large, with the token counts that it reports."""

    window_tokens: int | None = None
    prompt_tokens: int | None = None
    unit: Unit = Unit.TOKENS
    matched_phrases: tuple[str, ...] = field(default=(), compare=False)  # the error text that contained the counts

    def is_quoted_from(self, request: bytes) -> bool:
        """Return whether `request` contains every matched phrase.

        An unrelated error may echo a conversation that quotes an overflow error.
        """
        return bool(self.matched_phrases) and all(phrase.encode() in request for phrase in self.matched_phrases)


def parse_overflow(error: bytes, status: int = 400) -> Overflow | None:
    """Return the overflow that the body `error` reports, or None for any other error."""
    if not error and status != 413:
        return None
    # Gateways embed the provider's error in a JSON string, so unescape it.
    text = error[:MAX_ERROR_SCAN_BYTES].decode(errors="replace").replace('\\"', '"')
    text = text.replace("\\u003e", ">").replace("\\u003c", "<")
    if _THROTTLED.search(text) or _OTHER_LIMIT.search(text):
        return None
    if _IMAGE_OVERFLOW.search(text):
        return Overflow(unit=Unit.IMAGES)
    is_too_large = status == 413 or _BYTE_OVERFLOW.search(text)
    if not _TOKEN_OVERFLOW.search(text) or (is_too_large and not re.search("token|context|prompt", text, re.I)):
        return Overflow(unit=Unit.BYTES) if is_too_large else None
    window, prompt = _WINDOW.search(text), _PROMPT.search(text)
    phrases = tuple(match[0] for match in (window, prompt) if match)
    return Overflow(_parse_token_count(window), _parse_token_count(prompt), matched_phrases=phrases)


def is_bound_reasoning_error(error: bytes) -> bool:
    """Return whether `error` says that reasoning is bound to its history.

    This excludes reasoning that is rejected only because another model or account signed it.
    """
    return _BOUND_REASONING in error[:MAX_ERROR_SCAN_BYTES]


def is_invalid_reasoning_error(error: bytes) -> bool:
    """Return whether `error` rejects signed or encrypted reasoning, for any reason."""
    return _INVALID_REASONING.search(error, 0, MAX_ERROR_SCAN_BYTES) is not None


def is_outage(status: int, error: bytes) -> bool:
    """Return whether `status` is 429 or 5xx, or is 200 and the body `error` reports an equivalent failure."""
    return status == 429 or status >= 500 or (status == 200 and _OUTAGE.search(error) is not None)


def is_unrelated_to_body(status: int, error: bytes) -> bool:
    """Return whether the error is about the key, the model's name or the provider's load, or is a timeout.

    A call that timed out may have been billed, so it is not sent again.
    """
    return status in (401, 408, 504, 524, 529) or _UNRELATED_TO_BODY.search(error, 0, MAX_ERROR_SCAN_BYTES) is not None


def is_size_dependent(status: int, error: bytes) -> bool:
    """Return whether the error is a rate or credit limit, which only a smaller request can avoid."""
    return status == 402 or _THROTTLED.search(error[:MAX_ERROR_SCAN_BYTES].decode(errors="replace")) is not None


def _parse_token_count(match: re.Match[str] | None) -> int | None:
    digits = match[match.lastindex or 0].replace(",", "") if match else ""
    return int(digits) or None if 0 < len(digits) < 10 else None
