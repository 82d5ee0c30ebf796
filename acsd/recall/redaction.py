"""Redact text that looks like a secret. Line breaks are kept, so line numbers do not change.

Each pattern starts with a literal, which `re` finds much faster than it tries alternatives at every character. That
also keeps the GIL from being held for long while calls are served.
"""

import re
from collections.abc import Iterator

from acsd.recall.labeled_secrets import find_labeled_secrets

REDACTION_MARKER = "[redacted]"
URL_MASK = "**********"

_URL = re.compile(r"(?P<scheme>\s*[a-zA-Z][\w+.-]*://)(?P<user>[^/?]*@)?(?P<path>[^?#]*)(?P<query>.*)", re.DOTALL)

# The prefix of each provider's keys, and the pattern of the remainder.
_KEY_FORMATS = {
    "sk-": r"(?=[\w-]{0,200}[\dA-Z])[\w-]{16,}",
    "sk_": r"(?:live_|test_)?[A-Za-z\d]{16,}",
    "rk_": r"(?:live|test)_\w{16,}",
    "whsec_": r"\w{16,}",
    "gsk_": r"\w{20,}",
    "xai-": r"[A-Za-z\d]{20,}",
    "hf_": r"[A-Za-z\d]{30,}",
    "gh": r"[opsur]_[A-Za-z\d]{20,}",
    "github_pat_": r"\w{20,}",
    "glpat-": r"[\w.-]{20,}",
    "npm_": r"[A-Za-z\d]{30,}",
    "pypi-": r"AgE[\w-]{30,}",
    "xox": r"[a-z]-[\w-]{10,}",
    "AKIA": r"[A-Z\d]{16}",
    "ASIA": r"[A-Z\d]{16}",
    "AIza": r"[\w-]{30,}",
    "ya29": r"\.[\w.-]{20,}",
    "eyJ": r"[\w-]{8,2000}\.[\w-]{8,}\.[\w-]*",
}
# A key starts a word, or follows an escape such as \n.
_FORMAT_PATTERNS = [
    re.compile(rf"{prefix}(?:(?<![A-Za-z\d]{prefix})|(?<=\\[nrt]{prefix})){rest}", re.ASCII)
    for prefix, rest in _KEY_FORMATS.items()
]
_UP_TO_PEM_BOUNDARY = r"(?:[^-]++|-(?!----))*+"
_FORMAT_PATTERNS += [
    re.compile(rf"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:{_UP_TO_PEM_BOUNDARY}-----END |[\w\s+/=\\]*)", re.ASCII),
    re.compile(r"://[^\s:/@]{0,200}:(?P<secret>[^\s/]{1,200})@"),
    re.compile(r"hooks\.slack\.com/services/(?P<secret>[\w/]+)"),
]


def redact_secrets(text: str) -> str:
    """Return `text` with each secret replaced by REDACTION_MARKER."""
    pieces, position = [], 0
    for start, end in sorted(_find_secret_spans(text)):
        if start >= position:
            pieces += [text[position:start], REDACTION_MARKER]
        pieces.append("\n" * text.count("\n", max(start, position), end))
        position = max(position, end)
    return "".join([*pieces, text[position:]])


def mask_url(text: str) -> str:
    """Return `text` with its user information, query values and fragment masked, if it is a URL."""
    if not (match := _URL.fullmatch(text)):
        return text
    query = re.sub(r"(?<=[?&#])([^=&#]*=)?[^&#]+", rf"\1{URL_MASK}", match["query"])
    return f"{match['scheme']}{f'{URL_MASK}@' if match['user'] else ''}{match['path']}{query}"


def _find_secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _FORMAT_PATTERNS:
        for match in pattern.finditer(text):
            yield match.span(match.lastgroup or 0)
    yield from find_labeled_secrets(text)
