"""Classify tool calls and their results. Tools are matched by the words in their names, for any agent."""

import re
import zlib
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, TypeVar

from acsd.shaping.entry import Entry, ToolCall

T = TypeVar("T")

MAX_SUMMARY_CHARS = 160
# Patterns scan only this many characters at each end of a text, which bounds their running time.
SCAN_CHARS = 2_000


class ToolKind(StrEnum):
    INSTRUCTION = "instruction"  # skills, plans, the user's answers, sub-agents' reports
    CHECKLIST = "checklist"  # a to-do list that each call writes out in full
    RECALL = "recall"
    EDIT = "edit"
    READ = "read"
    SEARCH = "search"
    COMMAND = "command"
    DATA = "data"  # from any other tool: a web page, a query, a record


# Calls that fetch data, which the model can fetch again by repeating the call.
LOOKUP_KINDS = (ToolKind.READ, ToolKind.SEARCH, ToolKind.DATA)


class CallInfo(NamedTuple):
    kind: ToolKind
    files: tuple[str, ...]
    signature: str  # one line; equal for two calls with the same tool and arguments


# Matched against a tool's name, split into lowercase words. The first match wins.
_TOOL_KINDS = (
    (ToolKind.RECALL, re.compile(r"\bacsd recall$")),
    (ToolKind.CHECKLIST, re.compile(r"^(todo ?write|write todos|update (plan|todo list))$")),
    (
        ToolKind.INSTRUCTION,
        re.compile(r"\b(skills?|plan|todo\w*|tasks?|(sub)?agents?|delegate|ask|questions?|memory|tool search)\b"),
    ),
    (ToolKind.COMMAND, re.compile(r"\b(bash|shell|sh|exec\w*|run|commands?|terminal|stdin|wait|process|powershell)\b")),
    (ToolKind.EDIT, re.compile(r"\b(edit\w*|write|patch|replace|insert|(create|apply) (file|diff))\b")),
    (ToolKind.SEARCH, re.compile(r"\b(grep|glob|search|find|ls|list)\b")),
    (ToolKind.READ, re.compile(r"^(read|view|cat|open)$|\b(read|view|get|open) (\w+ )?files?\b")),
)
# Matches the start of a command, but not after a pipe, where a program only filters another's output.
_PROGRAM = r"""(?:^|[;&(\n"'`]|-l?c )[ \t]*"""
_COMMAND_KINDS = (
    (ToolKind.RECALL, re.compile(r"\bacsd recall\b")),
    (ToolKind.DATA, re.compile(r"\A(?:gh|glab) issue view [^;&|\n]*\Z")),  # an issue may hold the task
    (ToolKind.COMMAND, re.compile(r"\b(?:git commit|gh \w+ \w+)\b[^\n]{0,300}<<")),  # the heredoc is a message
    (ToolKind.EDIT, re.compile(r"\*\*\* Begin Patch|<<-? ?['\"]?[A-Za-z_]|\b(?:sed|perl) -\w*i")),
    (
        ToolKind.READ,
        re.compile(_PROGRAM + r"(?:cat|sed|nl|bat|head|tail|less|Get-Content|git (?:diff|show)|gh pr diff)(?:\s|$)"),
    ),
    (ToolKind.SEARCH, re.compile(_PROGRAM + r"(?:rg|grep|ag|find|fd|ls|tree|git grep)(?:\s|$)")),
)
_INSTRUCTION_FILE = re.compile(
    r"(?:^|/)(?:SKILL|AGENTS|CLAUDE|GEMINI|PLAN|TODO)\.md$|^\.(?:agents|claude|codex)/.*\.md$", re.IGNORECASE
)
_FILE = re.compile(r"(?<![\w./\\-])[\w./\\-]+\.[A-Za-z]\w{0,4}(?![\w(./-])")
_PATCHED_FILE = re.compile(r"\*\*\* (?:Add|Update) File: ([\w./ -]+)")
_PATCH_SCAN_CHARS = 200_000

# Arguments that control how a call runs rather than what it does.
_EXECUTION_OPTION = re.compile(
    r"timeout|yield|^max_?\w*(tokens|chars|length)$|^(justification|prefix_rule|login|tty|shell)$|sandbox", re.I
)
DESCRIPTION_KEYS = ("description", "explanation")
WORKING_DIRECTORY_KEYS = ("workdir", "cwd")

# Lines that clients add around a command's output.
_WRAPPER_LINE = re.compile(
    r"\n(?:(?:Chunk ID: |Wall time|Original token count: |Total output lines: |Command: /|<returncode>0<).*"
    r"|(?:Output:|</?output>|Script completed|(?:Process exited with code|Exit code:?) 0)(?!.))"
)
# A search is several times faster if its pattern starts with a literal, so "\n" stands for the start of a line.
_FAILURE_PATTERNS = (
    re.compile(r"exit(?:(?:ed with)? (?:code|status):? |_code\": ?)[1-9]"),
    re.compile(r"<(?:returncode>[1-9]|tool_use_error>)"),
    re.compile(r"\n(?:(?:--- )?fail(?:ed)?\b|traceback \(most|(?:error|fatal|panic)(?:\[\w+\])?:)"),
    re.compile(r"cation failed"),
)
_FAILURE_COUNT = re.compile(r"\b[1-9]\d* fail")
# Patterns for the lines of a failed command, most informative first.
_ERROR_LINES = (
    re.compile(r"(?<!\b0 )fail(?!\w*: 0)|panic|fatal|assert|(?:error|exception)(?:\[\w+\]| \w+\d)?:|^e  "),
    re.compile(r"error|exception|expected|undefined|denied|not found|cannot|\.\w+:\d+"),
)
_UNINFORMATIVE_LINE = re.compile(r"\W*(?:pass|ok\b|=== run|(?:fail(?:ures)?|errors)\W*$)|✓|.*\bpassed$")
_ERROR_SCAN_CHARS = 50_000
# How clients report what the user said while a tool ran, or when rejecting the call.
_USER_FEEDBACK = re.compile(
    r"\n(?:(?:Error: )?(?:The user|User) (?:doesn't want|rejected|denied|said|sent|has answered|provided)|<feedback>)"
)
# How clients answer a call whose result is already in the conversation.
_REFERENCE = re.compile(
    r"\b(?:un|not (?:been )?|n't (?:been )?)(?:changed|modified)\b[^.\n]{0,40}\b(?:since|from)\b"
    r"|^\W*(?:\w+\W+)?unchanged\W*$"
    r"|\b(?:earlier|previous|prior) (?:\w+ ){0,2}(?:read|result|output|tool_result|call)\b|\bduplicate read\b"
    r"|\balready (?:been )?(?:read|returned|provided|loaded|shown|in (?:the |your )?context)\b|\"unchanged\"",
    re.IGNORECASE,
)
_REFERENCE_KEYWORDS = ("changed", "modified", "earlier", "previous", "prior", "duplicate", "already")
_MAX_REFERENCE_CHARS = 800
# How clients confirm that a sub-agent has started. Its report arrives later, in another message.
_LAUNCH_NOTICE = re.compile(r"(?:async|background) (?:sub-?)?(?:agent|task) (?:launched|started)\b", re.IGNORECASE)


def classify_call(call: ToolCall) -> CallInfo:
    """Return the kind of `call`, the files that it reads or edits, and its signature."""
    kind = _classify_tool(call.name[:200])
    arguments = [(key, text) for key, text in list_arguments(call) if key not in DESCRIPTION_KEYS]
    texts = [text for key, text in arguments if key not in WORKING_DIRECTORY_KEYS][:50]
    if kind is ToolKind.COMMAND:
        command = "\n".join(text[:SCAN_CHARS] for text in texts)
        kind = next((kind for kind, pattern in _COMMAND_KINDS if pattern.search(command)), ToolKind.COMMAND)
    elif kind is ToolKind.EDIT and ("command", "view") in arguments:
        kind = ToolKind.READ
    files = _extract_files(texts, kind) if kind in (ToolKind.READ, ToolKind.EDIT) else ()
    if kind is ToolKind.READ and any(map(_INSTRUCTION_FILE.search, files)):
        kind = ToolKind.INSTRUCTION
    full_text = " ".join([call.name, *texts, *(text for key, text in arguments if key in WORKING_DIRECTORY_KEYS)])
    signature = " ".join(full_text[:MAX_SUMMARY_CHARS].split())
    if len(full_text) > MAX_SUMMARY_CHARS:
        signature += f"… #{zlib.crc32(full_text.encode(errors='surrogatepass')):x}"
    return CallInfo(kind, files, signature)


def list_arguments(call: ToolCall) -> list[tuple[str, str]]:
    """Return the innermost key and text of each argument of `call`, except empty values and execution options."""
    return [(key, text) for key, text in iter_leaves(call.parsed) if text and not _is_execution_option(key[:200])]


def iter_leaves(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the innermost key and text of each scalar in the JSON `value`, except null and false."""
    stack = [(key, value)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            stack += reversed(value.items())
        elif isinstance(value, list):
            stack += [(key, item) for item in reversed(value)]
        elif isinstance(value, (str, int, float)) and value is not False:
            yield key, str(value)


def has_failed(output: str) -> bool:
    text = f"\n{_take_head_and_tail(output).lower()}"
    return any(pattern.search(text) for pattern in _FAILURE_PATTERNS) or bool(
        " fail" in text and _FAILURE_COUNT.search(text)
    )


def has_user_feedback(output: str) -> bool:
    return _USER_FEEDBACK.search(f"\n{_take_head_and_tail(output)}") is not None


def is_launch_notice(output: str) -> bool:
    return _LAUNCH_NOTICE.match(output) is not None


def is_reference(result: Entry) -> bool:
    """Return True if `result` only refers to an earlier result, instead of repeating it."""
    if len(result.text) > _MAX_REFERENCE_CHARS or result.attachments:
        return False
    return any(map(result.text.lower().__contains__, _REFERENCE_KEYWORDS)) and bool(_REFERENCE.search(result.text))


def select_referenced(call_info: CallInfo, earlier: Sequence[tuple[CallInfo, T]]) -> T | None:
    """Return the value in `earlier` of the last call equal to `call_info`, or else of the last read of its files."""
    same_call = (value for info, value in reversed(earlier) if info.signature == call_info.signature)
    same_files = (
        value
        for info, value in reversed(earlier)
        if info.kind is call_info.kind is ToolKind.READ and info.files and info.files == call_info.files
    )
    return next(same_call, None) or next(same_files, None)


def extract_wrapper(output: str) -> str:
    """Return the lines that the client added at the start of a command's `output`."""
    return "".join(_WRAPPER_LINE.findall(f"\n{output[:300]}"))[1:]


def strip_wrapper(output: str) -> str:
    """Return a command's `output` without the lines that the client added around it."""
    return _WRAPPER_LINE.sub("", f"\n{output}")[1:]


def extract_error_lines(output: str) -> list[str]:
    """Return the error lines of a failed command's `output`, most informative first, or else its last lines."""
    lines = dict.fromkeys(
        line.strip()[:MAX_SUMMARY_CHARS]
        for line in strip_wrapper(_take_head_and_tail(output, _ERROR_SCAN_CHARS)).split("\n")
    )
    candidates = [line for line in lines if line and not _UNINFORMATIVE_LINE.match(line.lower())]
    error_lines = [line for pattern in _ERROR_LINES for line in candidates if pattern.search(line.lower())]
    return list(dict.fromkeys(error_lines)) or candidates[-3:]


@lru_cache(maxsize=256)
def _classify_tool(name: str) -> ToolKind:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", name).lower().strip()
    return next((kind for kind, pattern in _TOOL_KINDS if pattern.search(words)), ToolKind.DATA)


@lru_cache(maxsize=256)
def _is_execution_option(key: str) -> bool:
    return _EXECUTION_OPTION.search(key) is not None


def _extract_files(texts: list[str], kind: ToolKind) -> tuple[str, ...]:
    """Return the last two components of each path in `texts`, so that absolute and relative paths compare equal."""
    paths = [path for text in texts for path in _PATCHED_FILE.findall(text, 0, _PATCH_SCAN_CHARS)]
    if not paths:
        # An edit names its file in a single-line argument, or at the start of its script. The rest is content.
        lines = [text for text in texts if "\n" not in text and len(text) < 500] if kind is ToolKind.EDIT else []
        paths = [
            path for text in lines or texts for path in _FILE.findall(text, 0, 300 if kind is ToolKind.EDIT else 1000)
        ]
    return tuple(dict.fromkeys("/".join(re.split(r"[/\\]", path.replace(" ", "_"))[-2:]) for path in paths))


def _take_head_and_tail(text: str, chars: int = SCAN_CHARS) -> str:
    return text if len(text) <= 2 * chars else f"{text[:chars]}\n{text[-chars:]}"
