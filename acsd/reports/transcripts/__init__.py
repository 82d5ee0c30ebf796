"""Parse the session log of any supported agent into Chat Completions messages."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from acsd.errors import UserError
from acsd.reports.transcripts import json_file
from acsd.reports.transcripts.chat import ChatLog
from acsd.reports.transcripts.claude_code import ClaudeCodeLog
from acsd.reports.transcripts.codex import CodexLog
from acsd.reports.transcripts.gemini import GeminiLog
from acsd.reports.transcripts.opencode import OpencodeLog
from acsd.reports.transcripts.pi import PiLog
from acsd.reports.transcripts.recording import Recording
from acsd.store import opencode

# The first format that matches any record of a file parses the entire file.
LOG_FORMATS: tuple[type[Recording], ...] = (CodexLog, PiLog, GeminiLog, OpencodeLog, ClaudeCodeLog, ChatLog)
SUPPORTED_FORMATS_TEXT = (
    "a session log of Claude Code, Codex, opencode, Gemini CLI, pi or OpenClaw,"
    " or a JSON file of Chat Completions messages"
)
MAX_LISTED_LINES = 5


class NotALogError(UserError):
    """A file is not an agent's log. That is an error only if the user named the file."""


def read_recordings(path: Path) -> Iterator[Recording]:
    """Yield each session in the file `path`. Raise UserError if it is unreadable, or NotALogError if it is no log."""
    if path.suffix == ".db":
        for session in opencode.iter_sessions(path):
            yield _parse_records(OpencodeLog(), [(1, session)], path, [])
    else:
        yield read_recording(path)


def read_recording(path: Path) -> Recording:
    """Parse the JSON log at `path`. An agent's log loses only its corrupt lines; any other file must be valid."""
    records, errors = json_file.read_records(path)
    log_format = next(
        (candidate for _, record in records for candidate in LOG_FORMATS if candidate.matches_record(record)), None
    )
    if errors and log_format in (None, ChatLog):
        raise NotALogError(f"{path}, line {errors[0].line_number}: {errors[0].reason}")
    if log_format is None and records:
        raise NotALogError(f"{path} is not {SUPPORTED_FORMATS_TEXT}")
    return _parse_records((log_format or ChatLog)(), records, path, [error.line_number for error in errors])


def _parse_records(
    recording: Recording, records: Iterable[tuple[int, Any]], path: Path, skipped_lines: list[int]
) -> Recording:
    for line_number, record in records:
        try:
            recording.add_record(record)
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
            if isinstance(recording, ChatLog):
                raise NotALogError(f"{path}, line {line_number}: {_describe_error(error)}") from None
            skipped_lines.append(line_number)
    recording.finish(path)
    if skipped_lines:
        numbers = ", ".join(map(str, sorted(skipped_lines)[:MAX_LISTED_LINES]))
        suffix = f" and {len(skipped_lines) - MAX_LISTED_LINES:,} more" * (len(skipped_lines) > MAX_LISTED_LINES)
        recording.notes.append(f"Corrupt or incomplete lines were skipped: {numbers}{suffix}.")
    return recording


def _describe_error(error: Exception) -> str:
    if isinstance(error, (ValueError, RecursionError)):
        return str(error)
    return f"missing field {error}" if isinstance(error, KeyError) else "a field has the wrong type"
