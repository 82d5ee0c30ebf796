"""Keeps the sent preamble unchanged when only volatile values, such as a timestamp or message id, differ.

The model still needs the current values, so they are appended to the newest message.
"""

import re
from dataclasses import replace
from functools import lru_cache

from acsd.shaping import clients
from acsd.shaping.album import Step
from acsd.shaping.conversation import MessageState, Preamble, Prompt, SentMessage
from acsd.shaping.entry import Entry, MessageEditor, Role

# Side calls with different instructions can occur between two calls of a conversation.
MAX_STEPS_SEARCHED = 50

_DAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?"
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?"
    r"|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_DAY_OF_MONTH = r"\d\d?(?:st|nd|rd|th)?(?![\d:])"
_DATE_IN_WORDS = rf"(?:{_DAY_OF_MONTH}(?:-| | of ){_MONTH}(?:-\d+)?|{_MONTH}\.? +{_DAY_OF_MONTH}|{_MONTH})"
# A number without separators is treated as a quantity, unless it is a year or a Unix timestamp.
_NUMERIC_DATETIME = r"(?:\d+(?:[:/T.+\-年月]\d+)+(?:,\d{3})?[Z日]?|20\d\d|\d{10,13}|\d\d?(?= ?[ap]m))(?!\d)"
_ZONE = r"(?:[ap]\.?m|(?:UTC|GMT)?[+-]\d[\d:]*|UTC|GMT|(?-i:[A-Z]{1,3}[SDE]T))"
_PART = rf"(?:{_DATE_IN_WORDS}|{_NUMERIC_DATETIME}(?:[ap]m)?|{_DAY}|{_ZONE})(?![A-Za-z])"
_DATETIME = rf"{_PART}(?:(?: \([\w/ +:-]{{1,30}}\))?(?:,? at |,? | [-/\u2013\u2014] | \(){_PART})*"
_TIME_NOUN = r"(?:date[ _]?(?:and|&|/)?[ _]?time|timestamp|date|time|day)"
# The start of a sentence, line or key. Elsewhere, "today" or "request id" may refer to something else.
_AT_START = r"(?<![\w./-])(?<![\w,:-] )"
_TIME_LABEL = (
    rf"(?:current[ _-]?(?:(?:local|utc|unix|system|server)[ _])?|today['\u2019]?s ){_TIME_NOUN}"
    r"(?: \([\w/ +:-]{1,30}\)| in [\w/]{1,30})?"
    rf"|(?:today|the {_TIME_NOUN}(?: now| today)?|(?:right now,? |now )it|it(?= is (?:now|currently)))(?= is)"
    rf"|{_AT_START}(?:today|now|time now|local time)|当前(?:时间|日期)"
)
_ID = r"(?:message|msg|request|req)[ _-]?id"
_ID_LABEL = rf"(?:current|this|your|inbound|x)[ _-]{_ID}|{_AT_START}{_ID}|(?:message|request)_id(?==)"
_SEPARATOR = r"""["'*`]{0,2}(?: is(?: now| currently)?:?| ?[:=>\uff1a]| -)["'*`\s]{0,6}"""
_VOLATILE = re.compile(
    rf"(?<![A-Za-z0-9_.-])(?:(?P<time_label>{_TIME_LABEL})(?:{_SEPARATOR}|(?<=time) )(?P<time>{_DATETIME})"
    rf"|(?P<id_label>{_ID_LABEL}){_SEPARATOR}(?P<id>[<#]?[\w+/=@-]+(?:[.:][\w+/=@-]+)*))",
    re.IGNORECASE,
)
# A time after one of these words is a deadline, not the current time.
_CONDITION = re.compile(r"\b(?:when|once|if|until|unless|after|before)\b[^.:;]{0,20}$", re.IGNORECASE)
_HEADING = re.compile(rf"(urrent[ _]{_TIME_NOUN})[*:>]{{0,3}}[\r\n]+", re.IGNORECASE)
_PREFILTER_KEYWORDS = ("current", "today", "now", "the date", "time", "the day", "message", "msg", "req", "当前")


def select_stable_preamble(step: Step | None, current: Preamble, shares_turn: bool) -> Preamble:
    """Return the preamble to send for `current`, reusing equivalent system text and tools from `step` or an ancestor.

    Differences in volatile values are ignored only if `shares_turn`.
    """
    system, tools = None, None
    for _ in range(MAX_STEPS_SEARCHED):
        if step is None:
            break
        sent_preamble = step.preamble
        if system is None and has_same_instructions(sent_preamble.system, current.system, shares_turn):
            system = sent_preamble.system
        if tools is None and _has_same_tools(sent_preamble.tools, current.tools):
            tools = sent_preamble.tools
        if system is not None and tools is not None:
            return (
                sent_preamble
                if (system, tools) == (sent_preamble.system, sent_preamble.tools)
                else Preamble(system, tools)
            )
        step = step.parent
    return Preamble(current.system if system is None else system, current.tools if tools is None else tools)


def append_current_values(prompt: Prompt, current: Preamble, editor: MessageEditor) -> Prompt:
    """Append the volatile values of `current` to the last message, unless they are already the latest in `prompt`.

    If that message cannot take a note, use the system text of `current` instead.
    """
    note = _format_update_note(current.system)
    if not note:
        return prompt
    previous_note = next(
        (message.note for message in reversed(prompt.sent_messages) if message.note), None
    ) or _format_update_note(prompt.preamble.system)
    if previous_note == note:
        return prompt
    updated_prompt = Prompt(Preamble(current.system, prompt.preamble.tools), prompt.sent_messages)
    if not prompt.sent_messages or prompt.sent_messages[-1].entry.role not in (Role.USER, Role.RESULT, Role.SYSTEM):
        return updated_prompt
    last_message = prompt.sent_messages[-1]
    if (
        last_message.note
        and last_message.source
        and last_message.state is MessageState.FULL
        and not last_message.has_external_text
    ):
        last_message = rebuild_message(last_message, last_message.source, editor)
    annotated = replace(last_message, entry=editor.append_note(last_message.entry, note), note=note)
    # Some results have no text content to append to.
    return (
        updated_prompt
        if annotated.entry is last_message.entry
        else Prompt(prompt.preamble, [*prompt.sent_messages[:-1], annotated])
    )


def rebuild_message(sent_message: SentMessage, entry: Entry, editor: MessageEditor) -> SentMessage:
    """Return `sent_message` rebuilt from the client's `entry`, keeping its repairs and stubs."""
    rebuilt = entry
    if entry.role is Role.MODEL:
        rebuilt = (
            entry if entry.calls == sent_message.entry.calls else editor.replace_calls(entry, sent_message.entry.calls)
        )
        rebuilt = (
            rebuilt if entry.text == sent_message.entry.text else editor.replace_text(rebuilt, sent_message.entry.text)
        )
        rebuilt = (
            editor.strip_signed_reasoning(rebuilt) if sent_message.is_reasoning_stripped and rebuilt.signed else rebuilt
        )
    elif sent_message.state is not MessageState.FULL:
        return sent_message
    elif entry.call_id != sent_message.entry.call_id:
        rebuilt = editor.replace_call_id(entry, sent_message.entry.call_id)
    return replace(sent_message, entry=rebuilt, source=entry, note="")


def is_same_agent(first: Preamble, second: Preamble) -> bool:
    """Return whether two preambles belong to one agent, as opposed to an agent and a title or summary generator."""
    if first.tools or second.tools:
        return bool({tool.name for tool in first.tools} & {tool.name for tool in second.tools})
    first_lines, second_lines = (
        {line for entry in preamble.system for line in _split_volatile_values(entry)[0].splitlines()}
        for preamble in (first, second)
    )
    # Codex moves part of its preamble into the history when it compacts, so compare against the shorter one.
    return first_lines == second_lines or 2 * len(first_lines & second_lines) >= max(
        1, min(len(first_lines), len(second_lines))
    )


def has_same_instructions(sent: tuple[Entry, ...], current: tuple[Entry, ...], ignore_volatile: bool) -> bool:
    return len(sent) == len(current) and all(
        old.digest == new.digest
        or (
            ignore_volatile
            and old.rest == new.rest
            and _split_volatile_values(old)[0] == _split_volatile_values(new)[0]
        )
        for old, new in zip(sent, current, strict=True)
    )


def _has_same_tools(sent: tuple[Entry, ...], current: tuple[Entry, ...]) -> bool:
    return sent == current or sorted(tool.digest for tool in sent) == sorted(tool.digest for tool in current)


def _format_update_note(system: tuple[Entry, ...]) -> str:
    values = [value for entry in system for value in _split_volatile_values(entry)[1]]
    return f"[Update to the system prompt. {'; '.join(values)}]" if values else ""


@lru_cache(maxsize=64)
def _split_volatile_values(entry: Entry) -> tuple[str, tuple[str, ...]]:
    """Return the text of `entry` without its volatile values, and those values with their labels."""
    text = clients.strip_attribution(entry.text)
    # A label may be a heading, with its value on the next line.
    lines = list(map(_split_line, (_HEADING.sub(r"\1: ", text) if "urrent" in text else text).split("\n")))
    return "\n".join(line for line, _ in lines), tuple(value for _, values in lines for value in values)


@lru_cache(maxsize=4096)
def _split_line(line: str) -> tuple[str, tuple[str, ...]]:
    lowered = line.lower()
    if not any(word in lowered for word in _PREFILTER_KEYWORDS):
        return line, ()
    values = []

    def extract_value(match: re.Match[str]) -> str:
        if _CONDITION.search(line, max(0, match.start() - 30), match.start()):
            return match[0]
        kind = "time" if match["time"] else "id"
        values.append(f"{match[f'{kind}_label']}: {match[kind]}")
        return match.string[match.start() : match.start(kind)] + "\0"

    return _VOLATILE.sub(extract_value, line), tuple(values)
