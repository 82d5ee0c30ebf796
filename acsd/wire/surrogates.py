"""Lone UTF-16 surrogates, which a client produces by cutting text inside an emoji. Some providers reject them."""

import re

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
# Escaped backslashes and complete pairs are matched too, so that neither is mistaken for a lone surrogate.
_ESCAPE = re.compile(rb"\\(?:\\|u[dD](?:[89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?P<lone>[89a-fA-F]\w\w)))")


def replace_lone_surrogates(body: bytes) -> bytes:
    """Return the JSON `body` with U+FFFD in place of each lone surrogate, in keys and values alike."""
    if not _SURROGATE_ESCAPE.search(body):
        return body
    return _ESCAPE.sub(lambda match: rb"\ufffd" if match["lone"] else match[0], body)
