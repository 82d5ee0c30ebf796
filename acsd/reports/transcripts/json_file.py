"""Reads the JSON values of a log file, which may be compressed, truncated, or corrupt in some lines."""

import gzip
import io
import json
import re
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from acsd.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

GZIP_MAGIC, ZSTD_MAGIC = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
MAX_RECOVERY_ATTEMPTS = 100

# A power failure leaves a run of zero bytes.
_PADDING = re.compile(r"[\s\0]*")
_RECORD_START = re.compile(r'\{"')
_LINE_END = re.compile(r"[ \t\r]*(?:\n|\Z)")
_DECODER = json.JSONDecoder()


class LineError(NamedTuple):
    line_number: int
    reason: str


def read_records(path: Path) -> tuple[list[tuple[int, Any]], list[LineError]]:
    """Return (first line number, value) for each JSON value in `path`, and the lines that are not JSON.

    The file is one JSON document or JSON Lines. Raise UserError if it cannot be read.
    """
    text = _read_text(path)
    records: list[tuple[int, Any]] = []
    errors: list[LineError] = []
    start, end, line_number = 0, 0, 1
    while (padding := _PADDING.match(text, end)) and padding.end() < len(text):
        line_number, start = line_number + text.count("\n", start, padding.end()), padding.end()
        try:
            record, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = f"not JSON ({getattr(error, 'msg', 'nested too deeply')})"
            line_end = text.find("\n", start) + 1 or len(text)
            if not (records or errors) and text[start:line_end].strip() in ("{", "["):
                return [], [LineError(getattr(error, "lineno", line_number), reason)]  # an indented document
            errors.append(LineError(line_number, reason))
            end = start + _find_appended_record(text[start:line_end])
        else:
            records.append((line_number, record))
    return records, errors


def _find_appended_record(line: str) -> int:
    """Return the offset of the record that an agent appended to the incomplete `line`, or else its length."""
    for _, match in zip(range(MAX_RECOVERY_ATTEMPTS), _RECORD_START.finditer(line, 1), strict=False):
        with suppress(ValueError, RecursionError):
            if _LINE_END.match(line, _DECODER.raw_decode(line, match.start())[1]):
                return match.start()
    return len(line)


def _read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
        if raw.startswith((GZIP_MAGIC, ZSTD_MAGIC)):
            raw = _decompress(raw)
    except (OSError, zlib.error, zstd.ZstdError) as error:
        raise UserError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return raw.decode("utf-8-sig", errors="replace")


def _decompress(raw: bytes) -> bytes:
    """Return the content of every frame of `raw`, up to the point where it is truncated."""
    chunks, source = [], io.BytesIO(raw)
    with gzip.GzipFile(fileobj=source) if raw.startswith(GZIP_MAGIC) else zstd.ZstdFile(source) as file:
        try:
            while chunk := file.read1(1 << 16):
                chunks.append(chunk)
        except EOFError:
            if not chunks:
                raise OSError("its compressed data is truncated") from None
    return b"".join(chunks)
