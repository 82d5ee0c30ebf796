"""Determines the credential, session and lane of a request."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from acsd.config import schema
from acsd.shaping import clients
from acsd.shaping.conversation import Conversation
from acsd.shaping.entry import Role

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")
_DIRECTORY_SEARCH_ENTRY_COUNT = 8
_MANUAL = re.compile(r'^manual$|"trigger": ?"manual"')


class Lane(StrEnum):
    """Whether a call belongs to the main agent, a sub-agent or a task."""

    MAIN = "main"
    SUB = "sub"
    TASK = "task"


_LANES = {lane.value: lane for lane in Lane}


@dataclass(frozen=True)
class Identity:
    """The credential, session and lane of a request, and the labels that its client sent."""

    credential: str = ""  # a hash, never the key
    lane: Lane = Lane.MAIN
    session_key: str = ""  # empty if the request can be matched only by content
    session_id: str = ""
    task_id: str = ""
    identifies_one_conversation: bool = False  # False for an id that covers many, such as a user name
    task_name: str = ""
    batch_name: str = ""
    group_name: str = ""
    has_compacted: bool = False  # the client reports a compaction
    is_manual: bool = False  # the client reports that the user requested the compaction
    project: str = ""  # the working directory that the client reports
    agent: str = ""  # the client program, such as "claude-code"
    parent_session_id: str = ""  # of a sub-agent's direct parent
    subscription: str = ""  # "claude" or "chatgpt" for a sign-in; empty for an API key

    @property
    def is_anonymous(self) -> bool:
        return not (self.session_key or self.task_id)

    def conflicts_with(self, other: "Identity") -> bool:
        """Return whether the two report different session ids or different working directories."""
        pairs = (self.session_id, other.session_id), (self.project, other.project)
        return any(first and second and first != second for first, second in pairs)


def identify_request(
    headers: Mapping[str, str],
    conversation: Conversation,
    user: str,
    settings: schema.IdentitySettings,
    keys_by_session_id: Mapping[str, str],
) -> Identity:
    """Return the identity of a request.

    `headers` must have lowercase names. `user` is the body's user field. `keys_by_session_id` is the result of
    `parse_session_store`.
    """
    inline_key, inline_id, is_inline_sub_agent = _parse_inline_identity(conversation)
    session_id = _get_first_header(headers, clients.SESSION_ID_HEADERS + clients.CLIENT_SESSION_HEADERS)
    if id_match := clients.COUNTED_SESSION_ID.fullmatch(session_id):
        session_id = id_match[1]
    session_id = session_id or _extract_group(clients.SESSION_IN_USER, user) or inline_id
    parent_id, task_id = session_id, _get_first_header(headers, clients.TASK_ID_HEADERS)
    task_id = "" if task_id.lower() == "main" else task_id
    direct_parent_id = ""
    if agent_headers := next(
        (agent_headers for agent_headers in clients.SUB_AGENT_HEADERS if headers.get(agent_headers.marker)), None
    ):
        parent_id = _get_first_header(headers, [agent_headers.parent_session]) or session_id
        direct_parent_id = _get_first_header(headers, [agent_headers.direct_parent])
        task_id = task_id or _get_first_header(headers, [agent_headers.agent_id, agent_headers.marker])
    key = _get_first_header(headers, clients.SESSION_KEY_HEADERS) or keys_by_session_id.get(parent_id) or parent_id
    is_user_key = not key and bool(user)
    key = key or user or _get_first_header(headers, [name.lower() for name in settings.prefer_headers])

    system = conversation.preamble.system
    agent = clients.identify_agent(headers, system[0].text if system else "")
    if tool_names := clients.SUB_AGENT_TOOLS.get(agent):
        is_inline_sub_agent |= any(
            f'"{name}"' in tool.text for tool in conversation.preamble.tools for name in tool_names
        )
    has_sub_agent_key = settings.sub_agent_session_pattern in f"{key} {inline_key}"
    lane = Lane.SUB if task_id or has_sub_agent_key or is_inline_sub_agent else Lane.MAIN
    lane = _LANES.get(headers.get("x-acs-lane", "").strip().lower(), lane)
    if lane is Lane.MAIN:
        task_id = ""
    # A parent's session key does not distinguish its sub-agents.
    is_unique = bool(task_id) or (bool(key) and not is_user_key and (lane is Lane.MAIN or has_sub_agent_key))
    keys = [headers[name].removeprefix("Bearer ").strip() for name in CREDENTIAL_HEADERS if name in headers]
    return Identity(
        credential=_hash_credential(keys, headers, user),
        lane=lane,
        session_key=_escape_surrogates(key),
        session_id=_escape_surrogates(session_id),
        task_id=_escape_surrogates(task_id),
        identifies_one_conversation=is_unique,
        task_name=_get_first_header(headers, ["x-acs-task-name"]),
        batch_name=_get_first_header(headers, ["x-acs-batch-name"]),
        group_name=_get_first_header(headers, ["x-acs-group-name"]),
        has_compacted=bool(_get_first_header(headers, clients.COMPACTED_HEADERS)),
        is_manual=any(_MANUAL.search(headers[name]) for name in headers.keys() & clients.MANUAL_HEADERS),
        project=_escape_surrogates(_find_project(conversation)),
        agent=agent,
        parent_session_id=direct_parent_id,
        subscription=_identify_subscription(keys, headers),
    )


def parse_session_store(store: object) -> dict[str, str]:
    """Return the session keys by session id in OpenClaw's `store`, whose layout differs between releases."""

    def iter_pairs(value: object, key: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict):
            session_key = value["sessionKey"] if isinstance(value.get("sessionKey"), str) else key
            if session_key and isinstance(value.get("sessionId"), str):
                yield value["sessionId"], session_key
            for name, child in value.items():
                yield from iter_pairs(child, name if name.startswith("agent:") else key)
        elif isinstance(value, list):
            for child in value:
                yield from iter_pairs(child, key)

    return dict(iter_pairs(store, ""))


def _get_first_header(headers: Mapping[str, str], names: Sequence[str]) -> str:
    """Return the first non-blank value of the headers in `names`, or an empty string."""
    for name in names:
        if name in headers and (value := headers[name].strip()):
            return _escape_surrogates(value)
    return ""


def _escape_surrogates(text: str) -> str:
    """Escape the lone surrogates in `text`, which come from non-UTF-8 header bytes and truncated emoji."""
    return text.encode(errors="backslashreplace").decode()


def _extract_group(pattern: re.Pattern[str], text: str) -> str:
    return match[1] if (match := pattern.search(text)) else ""


def _find_project(conversation: Conversation) -> str:
    """Return the working directory in the system text or the first messages, preferring a system message."""
    leading_entries = conversation.entries[:_DIRECTORY_SEARCH_ENTRY_COUNT]
    entries = [entry for entry in (*conversation.preamble.system, *leading_entries) if entry.working_directory]
    return min(entries, key=lambda entry: entry.role is not Role.SYSTEM).working_directory if entries else ""


def _identify_subscription(keys: Sequence[str], headers: Mapping[str, str]) -> str:
    """Return the vendor of the sign-in token among `keys`, or an empty string if all are API keys."""
    for key in keys:
        if key.startswith(clients.CLAUDE_TOKEN_PREFIX):
            return "claude"
        # Azure tokens and some API keys are JWTs too, but they name another issuer.
        if key.startswith(clients.JWT_PREFIX) and (
            headers.get(clients.CHATGPT_ACCOUNT_HEADER) or _parse_jwt_issuer(key) in ("", clients.CHATGPT_TOKEN_ISSUER)
        ):
            return "chatgpt"
    return ""


def _parse_jwt_issuer(token: str) -> str:
    """Return the `iss` claim of `token`, or an empty string if it has none or is malformed."""
    try:
        return str(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["iss"]).rstrip("/")
    except (ValueError, LookupError, TypeError, RecursionError):
        return ""


def _hash_credential(keys: Sequence[str], headers: Mapping[str, str], user: str) -> str:
    # A subscription's token rotates, so hash its account id instead.
    accounts = {
        clients.JWT_PREFIX: headers.get(clients.CHATGPT_ACCOUNT_HEADER),
        clients.CLAUDE_TOKEN_PREFIX: _extract_group(clients.ACCOUNT_IN_USER, user),
    }
    for token_prefix, account in accounts.items():
        if account and len(keys) == 1 and keys[0].startswith(token_prefix):
            keys = [f"account {account}"]
    return hashlib.sha256(
        _escape_surrogates("\n".join(["acsd credential", *dict.fromkeys(keys)])).encode()
    ).hexdigest()[:32]


def _parse_inline_identity(conversation: Conversation) -> tuple[str, str, bool]:
    """Return the session key, session id and sub-agent flag that some clients write in their first message."""
    first_user_entries = [entry for entry in conversation.entries[:1] if entry.role is Role.USER]
    leading_entries = (*conversation.preamble.system[:1], *first_user_entries)
    is_sub_agent = any(
        clients.has_phrase_near_start(entry.text, clients.SUB_AGENT_PHRASES) for entry in leading_entries
    )
    suffix = first_user_entries[0].text[-2000:] if first_user_entries else ""
    match = clients.SESSION_LINE.search(suffix) if "Runtime: " in suffix else None
    return (match["key"], match["id"], is_sub_agent) if match else ("", "", is_sub_agent)
