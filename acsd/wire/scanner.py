"""A JSON scanner that locates value boundaries, so that each value is parsed once and forwarded unchanged."""

import re
from collections.abc import Iterator
from typing import Any

from acsd.errors import ProxyError, make_bad_request_error
from acsd.wire import codec

MAX_NESTING = 200
MAX_CONTAINERS = 2_000_000

# Fast path: stopping only at quotes is several times faster. It handles up to three backslashes before a quote.
_COMMON_STRING = rb'"[^"]*+(?:(?:(?<=[^\\]\\)|(?<=[^\\]\\\\\\))"[^"]*+)*+(?<!\\)"'
_STRING = rb"(?>" + _COMMON_STRING + rb'|"[^"\\]*+(?:\\.[^"\\]*+)*+")'
_SPACE = re.compile(rb"[ \t\r\n]*+")
_SEPARATOR = re.compile(rb"[ \t\r\n]*+,[ \t\r\n]*+")
_SCALAR = re.compile(_STRING + rb"|[-+.\w]++", re.DOTALL)
_KEY = re.compile(rb'(?P<key>"(?P<plain>\w++)"|' + _STRING + rb")[ \t\r\n]*+:[ \t\r\n]*+", re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+[\[\]{}]", re.DOTALL)


class Scanner:
    """A cursor over the JSON in `body`. Its methods raise ProxyError for invalid syntax or an exceeded limit."""

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.offset = 0
        self._container_count = 0
        self._skip_space()

    def is_at(self, token: bytes) -> bool:
        return self.body.startswith(token, self.offset)

    def iter_members(self) -> Iterator[str]:
        """Yield each key of an object, with `offset` at its value. The caller must consume the value."""
        for _ in self._iter_elements(b"{", b"}"):
            match = _KEY.match(self.body, self.offset)
            if not match:
                raise self._make_syntax_error("expected a key and a colon")
            self.offset = match.end()
            yield match["plain"].decode() if match["plain"] else self.parse_value(match["key"])

    def iter_items(self) -> Iterator[None]:
        """Yield with `offset` at each element of an array. The caller must consume one or more elements."""
        return self._iter_elements(b"[", b"]")

    def consume_value(self) -> bytes:
        """Advance past one value and return its bytes. Only delimiters are checked; `parse_value` checks the rest."""
        start = self.offset
        if self.body.startswith((b"{", b"["), start):
            self._skip_container()
        elif scalar := _SCALAR.match(self.body, start):
            self.offset = scalar.end()
        else:
            raise self._make_syntax_error("expected a value")
        return self.body[start : self.offset]

    def parse_value(self, raw: bytes) -> Any:
        try:
            return codec.loads(raw)
        except ValueError as error:
            raise self._make_syntax_error(f"{error}, in the value that ends") from None

    def expect_end(self) -> None:
        self._skip_space()
        if self.offset != len(self.body):
            raise self._make_syntax_error("unexpected trailing data")

    def _iter_elements(self, opener: bytes, closer: bytes) -> Iterator[None]:
        body = self.body
        if not body.startswith(opener, self.offset):
            raise self._make_syntax_error(f"expected '{opener.decode()}'")
        self.offset += 1
        self._skip_space()
        has_element = not body.startswith(closer, self.offset)
        while has_element:
            self._count_containers(1)
            yield
            if separator := _SEPARATOR.match(body, self.offset):
                self.offset = separator.end()
            has_element = separator is not None
        self._skip_space()
        if not body.startswith(closer, self.offset):
            raise self._make_syntax_error("expected ','")
        self.offset += 1

    def _skip_container(self) -> None:
        body, offset, depth, container_count = self.body, self.offset, 0, 0
        while container_count <= MAX_CONTAINERS and (match := _UP_TO_BRACKET.match(body, offset)):
            offset = match.end()
            if body[offset - 1] in b"]}":
                depth -= 1
                if depth == 0:
                    break
                continue
            depth, container_count = depth + 1, container_count + 1
            if depth > MAX_NESTING:
                raise make_bad_request_error(f"The request body nests deeper than the limit of {MAX_NESTING} levels.")
        self.offset = offset
        self._count_containers(container_count)
        if depth:
            raise self._make_syntax_error("unterminated object or array")

    def _count_containers(self, count: int) -> None:
        self._container_count += count
        if self._container_count > MAX_CONTAINERS:
            raise make_bad_request_error(
                f"The request body exceeds the limit of {MAX_CONTAINERS:,} objects and arrays."
            )

    def _skip_space(self) -> None:
        if self.body[self.offset : self.offset + 1].isspace() and (space := _SPACE.match(self.body, self.offset)):
            self.offset = space.end()

    def _make_syntax_error(self, cause: str) -> ProxyError:
        return make_bad_request_error(f"The request body is not valid JSON: {cause} at byte {self.offset}.")
