"""Derive an album's title from the user's task, skipping the text that clients wrap around it."""

import re
from collections.abc import Sequence

from acsd.recall.redaction import redact_secrets
from acsd.shaping import clients
from acsd.shaping.entry import Entry, Role
from acsd.store import outlines
from acsd.store.connection import Connection
from acsd.store.titles import AlbumTitle

MAX_TITLE_CHARS = 120
# Much longer than a title, so that a secret which starts inside the title is matched whole.
MAX_REDACTED_CHARS = 4000
MAX_SCANNED_STEPS = 12
MAX_SCANNED_MESSAGES = 24
MAX_SKIPPED_BLOCKS = 64

# Elements whose content is the task. Any other element at the start or end of a message is the client's.
_TASK_TAGS = ("task", "user_query", "user_request", "user_message", "user_input", "pr_description", "issue_description")
_OPENING_TAG = re.compile(r"\s*<([A-Za-z][\w-]*)(?: [^<>]{0,200})?>")
_TRAILING_BLOCK = re.compile(r"\n\s*<([a-z][\w-]*[_-][\w-]+)>|<system-reminder>|\nRuntime: agent=")
_COMMAND = re.compile(r"<command-name>([^<]{1,200})</command-name>.{0,400}?<command-args>([^<]+)", re.DOTALL)
# A label or a line that precedes the task.
_LEADING_TEXT = re.compile(
    r"\s*(?:# AGENTS\.md instructions[^\n]*|Caveat: The messages below[^\n]*|\[Subagent Context\][^\n]*"
    r"|Consider the following PR description:|Please solve this issue:|\[Subagent Task\]:?"
    r"|\[[A-Z][a-z]{2} \d{4}-\d\d-\d\d [^\]\n]{0,30}\]|\[Image[^\]\n]{0,200}\]|#{1,6} )"
)
# Whole messages that a client writes.
_CLIENT_MESSAGE = re.compile(
    r"(?:quota|warmup)\Z|\[SUGGESTION MODE|\[Request interrupted|This is the Qwen Code|A new session was started"
    r"|Here are summaries of some files|Here are some READ ONLY|I have \*added these files|I am not sharing any files"
    r"|I am working with you on code",
    re.IGNORECASE,
)
# Aider's example exchanges precede this message.
_END_OF_EXAMPLES = "I switched to a new code base."


def fill_titles(db: Connection, rows: Sequence[AlbumTitle]) -> list[AlbumTitle]:
    """Return `rows`, computing each title that is not cached."""
    return [row._replace(title=compute_title(db, row.album_id)) if row.title is None else row for row in rows]


def compute_title(db: Connection, album_id: str) -> str:
    """Return the redacted start of the album's task, or "" if its first steps hold none."""
    is_side_call = False
    for change in outlines.list_first_changes(db, album_id, MAX_SCANNED_STEPS):
        if change.preamble:
            is_side_call = any(map(_is_side_call_prompt, outlines.load_entries(db, change.preamble.system)))
        if not is_side_call and (
            task := _find_task(outlines.load_entries(db, change.entry_ids[:MAX_SCANNED_MESSAGES]))
        ):
            title = " ".join(redact_secrets(task[:MAX_REDACTED_CHARS]).split())[:MAX_TITLE_CHARS]
            return title.encode(errors="replace").decode()
    return ""


def extract_task(text: str) -> str:
    """Return the user's own words in a user message, or "" if the client wrote all of it."""
    command, text = _COMMAND.search(text), clients.strip_decorations(text)
    start = 0
    for _ in range(MAX_SKIPPED_BLOCKS):
        if match := _LEADING_TEXT.match(text, start):
            start = match.end()
        elif (match := _OPENING_TAG.match(text, start)) and (end := text.find(f"</{match[1]}>", start)) >= 0:
            text, start = (text[:end], match.end()) if match[1] in _TASK_TAGS else (text, end + len(match[1]) + 3)
        else:
            break
    trailing_block = _TRAILING_BLOCK.search(text, start)
    task = text[start : trailing_block.start() if trailing_block else None].strip()
    if command and command[2].strip() and "<local-command-stdout>" not in text:
        return f"{command[1]} {command[2]}"  # what follows is the command's expanded prompt
    is_client_text = _CLIENT_MESSAGE.match(task) or task.startswith(
        (*clients.SUMMARY_PREFIXES, *clients.TRANSIENT_PREFIXES)
    )
    return "" if is_client_text else task


def _is_side_call_prompt(system: Entry) -> bool:
    return clients.has_phrase_near_start(system.text, (*clients.TITLE_PHRASES, *clients.SUMMARIZER_PHRASES))


def _find_task(entries: list[Entry]) -> str:
    """Return the last of the first consecutive messages with a task. Hooks and context come before the user's own."""
    start = max(
        (index + 1 for index, entry in enumerate(entries) if entry.text.startswith(_END_OF_EXAMPLES)), default=0
    )
    task = ""
    for entry in entries[start:]:
        if entry.role is Role.MODEL and task:
            break
        if entry.role is Role.USER:
            task = extract_task(entry.text) or task
    return task
