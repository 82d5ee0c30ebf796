"""The headers and phrases that identify agent clients. They change between releases, so all are in one table."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class SubAgentHeaders(NamedTuple):
    """The names of the headers that identify a sub-agent's call."""

    marker: str
    parent_session: str  # the root session, if the client names it
    agent_id: str
    direct_parent: str


class Decoration(NamedTuple):
    """Text that a client adds to the newest message and removes in later requests."""

    literal: str  # substring checked before running `pattern`
    pattern: str  # group 1 is the closing delimiter; an unclosed block matches in one pass and is left unchanged


@dataclass(frozen=True)
class Client:
    """The headers and phrases of one agent client."""

    name: str  # stored and reported as the agent of a call
    user_agent_prefixes: tuple[str, ...] = ()  # lowercase
    system_phrases: tuple[str, ...] = ()  # near the start of the system text
    directory_labels: tuple[str, ...] = ()  # precede the working directory
    session_headers: tuple[str, ...] = ()
    sub_agent_headers: SubAgentHeaders | None = None
    duplicate_id_headers: tuple[str, ...] = ()  # repeat an id header and are stripped with it
    sub_agent_phrases: tuple[str, ...] = ()  # near the start of the system text or the first message
    sub_agent_tools: tuple[str, ...] = ()  # tools that only this client's sub-agents have
    attribution_prefixes: tuple[str, ...] = ()  # start a system line that only the vendor's API reads
    transient_prefixes: tuple[str, ...] = ()  # start a message that moves to the end of every request
    decorations: tuple[Decoration, ...] = ()
    cleared_result_texts: tuple[str, ...] = ()  # replace old tool results
    title_phrases: tuple[str, ...] = ()  # near the start of a title request's system text
    summarizer_phrases: tuple[str, ...] = ()  # near the start of a summary request's system text
    summary_request_phrases: tuple[str, ...] = ()  # in the last message of a summary request
    summary_prefixes: tuple[str, ...] = ()  # start the first line of a summary
    ambiguous_summary_prefixes: tuple[str, ...] = ()  # summary prefixes that a user might also write
    summary_prompts: tuple[str, ...] = ()  # user messages that the summary is inserted as a reply to
    standalone_summary_prefixes: tuple[str, ...] = ()  # start a summary that must replace the history
    summary_item_types: tuple[str, ...] = ()  # history items that hold the provider's encrypted summary
    context_tags: tuple[str, ...] = ()  # enclose text in a user message that the user did not write
    context_prefixes: tuple[str, ...] = ()  # start a user message that the user did not write
    compacted_headers: tuple[str, ...] = ()  # sent on the first call after a compaction
    manual_headers: tuple[str, ...] = ()  # contain "manual" if the user requested the compaction
    manual_phrases: tuple[str, ...] = ()  # mark a manual compaction, in a message near the summary


CLIENTS = (
    Client(
        "claude-code",
        user_agent_prefixes=("claude-cli/", "claude-code/"),
        directory_labels=("Primary working directory: ", "Working directory: "),
        session_headers=("x-claude-code-session-id",),
        sub_agent_headers=SubAgentHeaders(
            "x-claude-code-agent-id", "x-claude-code-session-id", "x-claude-code-agent-id", "x-claude-code-session-id"
        ),
        sub_agent_phrases=("cc_is_subagent=true",),
        attribution_prefixes=("x-anthropic-billing-header:",),
        cleared_result_texts=("[Old tool result content cleared]",),
        title_phrases=("Generate a concise, sentence-case title", "indicates a new conversation topic"),
        summary_request_phrases=("CRITICAL: Respond with TEXT ONLY",),
        summary_prefixes=("This session is being continued from a previous conversation",),
        context_tags=(
            "system-reminder",
            "command-message",
            "local-command-caveat",
            "local-command-stdout",
            "task-notification",
            "bash-stdout",
            "bash-stderr",
            "ide_opened_file",
            "ide_selection",
        ),
        context_prefixes=("Base directory for this skill:", "[Request interrupted by user"),
        compacted_headers=("x-claude-code-context-compacted",),
        manual_headers=("x-claude-code-compaction", "x-claude-code-context-compacted"),
        manual_phrases=("<command-name>/compact</command-name>",),
    ),
    Client(
        "codex",
        user_agent_prefixes=("codex",),
        directory_labels=("<cwd>",),
        session_headers=("thread-id", "session-id"),
        sub_agent_headers=SubAgentHeaders(
            "x-codex-parent-thread-id", "session-id", "thread-id", "x-codex-parent-thread-id"
        ),
        summary_request_phrases=("CONTEXT CHECKPOINT COMPACTION",),
        summary_prefixes=("Another language model started to solve",),
        summary_item_types=("compaction", "compaction_summary"),
        context_tags=("environment_context", "user_instructions", "turn_aborted", "subagent_notification", "skill"),
        context_prefixes=("# AGENTS.md instructions",),
        manual_headers=("x-codex-turn-metadata",),
    ),
    Client(
        "opencode",
        user_agent_prefixes=("opencode/",),
        directory_labels=("Working directory: ",),
        session_headers=("x-opencode-session-id",),
        sub_agent_headers=SubAgentHeaders(
            "x-parent-session-id", "x-parent-session-id", "x-session-id", "x-parent-session-id"
        ),
        duplicate_id_headers=("x-opencode-parent-session-id",),
        cleared_result_texts=("[Old tool result content cleared]",),
        title_phrases=("You are a title generator", "You name conversations so the user can find them later"),
        summarizer_phrases=("You are a context summarization agent",),
        summary_request_phrases=(
            "You MUST summarize the conversation above into a structured summary",
            "Update the existing checkpoint in the conversation above into one consolidated summary",
            "The previous response did not fill in the required summary template",
        ),
        summary_prefixes=("<conversation-checkpoint>",),
        summary_prompts=("What did we do so far?",),
        context_prefixes=("Continue if you have next steps",),
    ),
    Client(
        "openclaw",
        system_phrases=("running inside OpenClaw",),
        directory_labels=("Working directory: ", "Your working directory is: "),
        sub_agent_phrases=("[Subagent Context]",),
        transient_prefixes=("<<<BEGIN_OPENCLAW_INTERNAL_CONTEXT>>>",),
        decorations=(
            Decoration("(untrusted", r"^[A-Z][\w ]{0,40} \(untrusted[\w ,]{0,40}\):\n```json\n.*?(?:(\n```)|\Z)"),
        ),
        cleared_result_texts=("[Old tool result content cleared]",),
    ),
    Client(
        "pi",  # OpenClaw compacts in the same way
        system_phrases=("operating inside pi",),
        directory_labels=("<cwd>", "Current working directory: "),
        summarizer_phrases=("You are a context summarization assistant",),
        summary_prefixes=("The conversation history before this point was compacted into the following summary:",),
    ),
    Client(
        "qwen-code",
        user_agent_prefixes=("qwencode/",),
        system_phrases=("You are Qwen Code",),
        directory_labels=("I'm currently working in the directory: ",),
        sub_agent_phrases=("managed memory extraction subagent",),
        decorations=(
            Decoration(
                "<system-reminder>", r"<system-reminder>\s*(?:The current|Today's) date [^<]{0,300}(</system-reminder>)"
            ),
        ),
        cleared_result_texts=("[Old tool result content cleared]", "[Old inline media cleared]"),
        summary_request_phrases=("<state_snapshot>",),
        summary_prefixes=("<state_snapshot>",),
    ),
    Client(
        "gemini-cli",
        user_agent_prefixes=("geminicli",),
        directory_labels=("**Workspace Directories:**\n  - ",),
        sub_agent_tools=("complete_task",),
        summarizer_phrases=("responsible for distilling chat history",),
        summary_prefixes=("<state_snapshot>",),
        context_tags=("session_context",),
    ),
    Client(
        "hermes",
        system_phrases=("You are Hermes Agent",),
        directory_labels=("Current working directory: ",),
        summarizer_phrases=("You are a summarization agent",),
        summary_prefixes=("[CONTEXT COMPACTION",),
    ),
    Client(
        "cline",  # Roo Code and Kilo use the same phrases
        system_phrases=("You are Cline",),
        directory_labels=("Working Directory: ", "Current Workspace Directory: "),
        decorations=(Decoration("<environment_details>", r"<environment_details>.*?(?:(</environment_details>)|\Z)"),),
        cleared_result_texts=("[outdated - see the latest file content]",),
        ambiguous_summary_prefixes=("Context summary:", "## Conversation Summary"),
    ),
    # Aider replaces file contents in its history, so restoring older turns would show the model stale files.
    Client("aider", standalone_summary_prefixes=("I spoke to you previously about a number of things.",)),
    Client("openhands", session_headers=("x-litellm-session-id",)),
)


def _collect_values(field_name: str) -> tuple[str, ...]:
    """Return the distinct values of the field `field_name` across `CLIENTS`, in order."""
    return tuple(dict.fromkeys(value for client in CLIENTS for value in getattr(client, field_name)))


CLIENT_SESSION_HEADERS = _collect_values("session_headers")
SUB_AGENT_HEADERS = tuple(client.sub_agent_headers for client in CLIENTS if client.sub_agent_headers)
PARENT_SESSION_HEADERS = (*(headers.marker for headers in SUB_AGENT_HEADERS), *_collect_values("duplicate_id_headers"))
SUB_AGENT_PHRASES = _collect_values("sub_agent_phrases")
SUB_AGENT_TOOLS = {client.name: client.sub_agent_tools for client in CLIENTS if client.sub_agent_tools}
ATTRIBUTION_PREFIXES = _collect_values("attribution_prefixes")
TRANSIENT_PREFIXES = _collect_values("transient_prefixes")
TITLE_PHRASES = _collect_values("title_phrases")
SUMMARIZER_PHRASES = _collect_values("summarizer_phrases")
SUMMARY_REQUEST_PHRASES = _collect_values("summary_request_phrases")
SUMMARY_PREFIXES = _collect_values("summary_prefixes")
AMBIGUOUS_SUMMARY_PREFIXES = _collect_values("ambiguous_summary_prefixes")
SUMMARY_PROMPTS = _collect_values("summary_prompts")
STANDALONE_SUMMARY_PREFIXES = _collect_values("standalone_summary_prefixes")
SUMMARY_ITEM_TYPES = _collect_values("summary_item_types")
COMPACTED_HEADERS = _collect_values("compacted_headers")
MANUAL_HEADERS = _collect_values("manual_headers")
MANUAL_PHRASES = _collect_values("manual_phrases")
_CLEARED_RESULT_TEXTS = _collect_values("cleared_result_texts")
_CONTEXT_PREFIXES = _collect_values("context_prefixes")
_CONTEXT_BLOCK = re.compile(rf"<({'|'.join(_collect_values('context_tags'))})>.*?(?:(</\1>)|\Z)", re.DOTALL)
_DIRECTORY_LABELS = (*_collect_values("directory_labels"), "orking directory: ", "orking directory is ", "cwd: ")
_AGENTS_BY_HEADER = {header: client.name for client in CLIENTS for header in client.session_headers[:1]}
_AGENTS_BY_PHRASE = {phrase: client.name for client in CLIENTS for phrase in client.system_phrases}
_DECORATIONS = [
    (literal, re.compile(pattern, re.DOTALL | re.MULTILINE))
    for client in CLIENTS
    for literal, pattern in client.decorations
]

# Any client may send these.
SESSION_KEY_HEADERS = ("x-openclaw-session-key", "x-session-key")
SESSION_ID_HEADERS = ("x-openclaw-session-id", "session_id", "x-session-id", "x-session-affinity")
TASK_ID_HEADERS = ("x-acs-task-id", "x-task-id")
ID_HEADERS = (*SESSION_KEY_HEADERS, *SESSION_ID_HEADERS, *CLIENT_SESSION_HEADERS, *TASK_ID_HEADERS)
ID_HEADERS += tuple(headers.agent_id for headers in SUB_AGENT_HEADERS)

# OpenClaw appends a compaction count to its session id, and writes the session key and id in its first message.
COUNTED_SESSION_ID = re.compile(r"([0-9a-fA-F-]{36}):\d+")
SESSION_LINE = re.compile(r"^Runtime: .*?\bsession=(?P<key>[^\s|]+) \| sessionId=(?P<id>[\w-]+)", re.MULTILINE)
# Claude Code encodes its session and account ids in the body's user field, as JSON or separated by underscores.
SESSION_IN_USER = re.compile(r'session(?:_id"\s*:\s*"|_(?=[0-9a-f]{8}-))([\w-]+)')
ACCOUNT_IN_USER = re.compile(r'account(?:_uuid"\s*:\s*"|_(?=[0-9a-f]{8}-))([A-Za-z0-9-]+)')

CLAUDE_TOKEN_PREFIX = "sk-ant-oat"
JWT_PREFIX = "eyJ"
CHATGPT_ACCOUNT_HEADER = "chatgpt-account-id"
CHATGPT_TOKEN_ISSUER = "https://auth.openai.com"

# An absolute POSIX, home-relative or Windows path, up to the end of its line, a closing tag or a remark.
_DIRECTORY = re.compile(r"\s{0,8}((?:[/~]|[A-Za-z]:[/\\]|\\\\)[^\n<]{0,1000}?)(?: \(tools |[\r\n<]|\Z)")
_GENERIC_SUMMARY_REQUEST = re.compile(
    r"\b(?:summari[sz]e|summary of) (?:(?:the|this|our) (?:\w+ )?(?:conversation|session|chat)"
    r"|(?:everything|the) above|(?:\w+ ){1,4}so far)|\bhand-?o(?:ff|ver) summary"
)
_PLACEHOLDER_RESULT = re.compile(
    r"^\W*(?:no (?:tool )?result\b|interrupted|aborted|cancell?ed)|missing tool result|\bsynthetic\b"
    r"|\b(?:tool|call|execution|result|request) (?:is |was )?"
    r"(?:missing|unavailable|not available|interrupted|aborted|cancell?ed|did not complete)",
    re.IGNORECASE,
)
# A notice such as "[... 120 more characters truncated]" or "…35 tokens truncated…".
_TRUNCATION_NOTICE = re.compile(
    r"\[[^\[\]\n]{0,100}?(?:truncated|omitted|trimmed)[^\[\]\n]{0,150}\]"
    r"|(?:…|\.{3}) ?\(?(?:[\d,]+ (?:\w+ ){1,2}(?:truncated|omitted)|truncated(?: [\d,]+ \w+)?)\)? ?(?:…|\.{3})?",
    re.IGNORECASE,
)
_PHRASE_SEARCH_CHARS = 400


def has_phrase_near_start(text: str, phrases: tuple[str, ...]) -> bool:
    """Return whether any of `phrases` occurs in the first `_PHRASE_SEARCH_CHARS` characters of `text`."""
    head = text[:_PHRASE_SEARCH_CHARS]
    return any(phrase in head for phrase in phrases)


def find_working_directory(text: str) -> str:
    """Return the first path in `text` that follows a client's working directory label, or an empty string."""
    paths_by_offset = {
        offset: match[1].rstrip()
        for label in _DIRECTORY_LABELS
        if (offset := text.find(label)) >= 0 and (match := _DIRECTORY.match(text, offset + len(label)))
    }
    return paths_by_offset[min(paths_by_offset)] if paths_by_offset else ""


def identify_agent(headers: Mapping[str, str], system_text: str) -> str:
    """Return the name of the client that sent `headers` and `system_text`, or an empty string."""
    user_agent, head = headers.get("user-agent", "").lower(), system_text[:_PHRASE_SEARCH_CHARS]
    # A system phrase comes first, because some clients send another client's user agent with a sign-in.
    for phrase, name in _AGENTS_BY_PHRASE.items():
        if phrase in head:
            return name
    for client in CLIENTS:
        if user_agent.startswith(client.user_agent_prefixes):
            return client.name
    return next((name for header, name in _AGENTS_BY_HEADER.items() if header in headers), "")


def is_summary_request_text(text: str) -> bool:
    """Return whether `text` asks for a summary of the conversation."""
    # A client's instructions may be long or follow the user's text in one message, so search all of it.
    if any(phrase in text for phrase in SUMMARY_REQUEST_PHRASES):
        return True
    head_and_tail = (text if len(text) < 4000 else f"{text[:2000]}\n{text[-2000:]}").lower()
    return "summar" in head_and_tail and _GENERIC_SUMMARY_REQUEST.search(head_and_tail) is not None


def is_cleared_result(text: str) -> bool:
    """Return whether `text` is a client's replacement for an old tool result."""
    return len(text) < 80 and text.strip() in _CLEARED_RESULT_TEXTS


def is_placeholder_result(text: str) -> bool:
    """Return whether `text` looks like a client's placeholder for a missing tool result."""
    return len(text) < 200 and _PLACEHOLDER_RESULT.search(text) is not None


def strip_decorations(text: str) -> str:
    for literal, pattern in _DECORATIONS:
        if literal in text:
            text = pattern.sub(lambda match: "" if match[1] else match[0], text)
    return text


def extract_user_text(text: str) -> str:
    """Return the part of a user message that the user wrote, without the context that a client added."""
    text = _CONTEXT_BLOCK.sub(lambda match: "" if match[2] else match[0], strip_decorations(text)).strip()
    return "" if text.startswith(_CONTEXT_PREFIXES) else text


def split_truncated_text(text: str) -> tuple[str, str] | None:
    """Return the text before and after the last truncation notice in `text`, or None if it has none."""
    matches = list(_TRUNCATION_NOTICE.finditer(text))
    return (text[: matches[-1].start()].rstrip(". …\n"), text[matches[-1].end() :].lstrip(". …\n")) if matches else None


def strip_attribution(text: str) -> str:
    """Return `text` without its first line if that is an attribution line."""
    return text.partition("\n")[2] if text.startswith(ATTRIBUTION_PREFIXES) else text
