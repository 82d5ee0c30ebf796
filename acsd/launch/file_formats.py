"""Reads and edits JSON (with comments), TOML and .env text. An edit changes one value and keeps all other text."""

import json
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

KeyPath = Sequence[str | int]

_DEFAULT_INDENT = "  "
_ENV_ASSIGNMENT = r"""(?m)^[ \t]*(?:export +)?({name})[ \t]*=[ \t]*["']?([^\s"'#]*).*?(\r?\n|\Z)"""


class FileFormat(NamedTuple):
    """The operations on one format's text. Each raises ValueError if the text is invalid."""

    parse: Callable[[str], Any]
    # (text, path, value): sets the key, inserts before the array index, or removes either if value is None.
    edit: Callable[[str, KeyPath, Any], str]


class _JsonMember(NamedTuple):
    """The offsets of an object's member or an array's item."""

    key: str | int
    start: int
    value_start: int
    end: int
    comma: int | None


def get_file_format(path: Path) -> FileFormat:
    if path.name == ".env":
        return FileFormat(_parse_env, _edit_env)
    return FileFormat(tomllib.loads, _edit_toml) if path.suffix == ".toml" else FileFormat(parse_json, _edit_json)


def parse_json(text: str) -> Any:
    """Parse JSON or JSON5. Blank text is an empty object."""
    try:
        return json.loads(text.strip() or "{}")
    except ValueError as error:
        import json5

        try:
            return json5.loads(text, parse_json5_identifiers=str)
        except ValueError:
            raise error from None  # json5's message quotes the text, which may hold a key


def _get_newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


def _parse_env(text: str) -> dict[str, str]:
    return {name: value for name, value, _ in re.findall(_ENV_ASSIGNMENT.format(name=r"\w+"), text)}


def _edit_env(text: str, path: KeyPath, value: Any) -> str:
    matches = list(re.finditer(_ENV_ASSIGNMENT.format(name=path[0]), text))
    if not matches:
        return f"{path[0]}={value}{_get_newline(text)}{text}"
    start, end = matches[-1].span(0 if value is None else 2)
    return f"{text[:start]}{value or ''}{text[end:]}"


def _edit_toml(text: str, path: KeyPath, value: Any) -> str:
    import tomlkit

    table: Any = (document := tomlkit.parse(text))
    for key in path[:-1]:
        table = table[key]
    if value is None:
        del table[path[-1]]
    else:
        table[path[-1]] = value
    return tomlkit.dumps(document)


def _edit_json(text: str, path: KeyPath, value: Any) -> str:
    text = text if text.strip() else "{}\n"
    opening, members = _list_json_members(text, 0, len(text))
    for key in path[:-1]:
        parent = {member.key: member for member in members}[key]
        opening, members = _list_json_members(text, parent.value_start, parent.end)
    member = {member.key: member for member in members}.get(path[-1])
    if value is None:
        return _remove_json_member(text, members, members.index(member)) if member else text
    indent_unit = match[1] if (match := re.search(r"(?m)^([ \t]+)\S", text)) else _DEFAULT_INDENT
    newline = _get_newline(text)
    outer_indent = re.split(r"\S", text[text.rfind("\n", 0, opening) + 1 :], maxsplit=1)[0]
    line_break = newline + outer_indent + indent_unit
    source = json.dumps(value, indent=indent_unit, ensure_ascii=False).replace("\n", line_break)
    if isinstance(path[-1], str):
        if member:
            return text[: member.value_start] + source + text[member.end :]
        source = f"{json.dumps(path[-1])}: {source}"
    # A new member goes first, so that no comma is added to one of the user's lines.
    suffix = "," if members else newline + outer_indent
    return text[: opening + 1] + line_break + source + suffix + text[opening + 1 :]


def _remove_json_member(text: str, members: list[_JsonMember], index: int) -> str:
    member = members[index]
    preceding_text = text[: member.start].rstrip(" \t")
    following_text = text[member.end :]
    if member.comma is not None:
        following_text = text[member.end : member.comma] + text[member.comma + 1 :]
    elif index and (comma := members[index - 1].comma):
        preceding_text = preceding_text[:comma] + preceding_text[comma + 1 :]
    if preceding_text.endswith("\n"):
        following_text = re.sub(r"\A[ \t]*\r?\n", "", following_text)
    return preceding_text + following_text


def _list_json_members(text: str, start: int, end: int) -> tuple[int, list[_JsonMember]]:
    """Return the offset of the opening bracket of the container in `text[start:end]`, and its members."""
    from json5.tokenizer import tokenize

    opening, *tokens = (
        token
        for token in tokenize(text[start:end])
        if token.type not in ("WHITESPACE", "LINE_COMMENT", "BLOCK_COMMENT")
    )
    is_object, depth, first = opening.value == "{", 0, 0
    members: list[_JsonMember] = []
    for index, token in enumerate(tokens):
        depth += (token.value in ("{", "[")) - (token.value in ("}", "]"))
        if depth < 0 or (depth == 0 and token.value == ","):
            if index > first:
                key = next(iter(parse_json(f"{{{tokens[first].value}: 0}}"))) if is_object else len(members)
                offsets = tokens[first].index, tokens[first + 2 * is_object].index, tokens[index - 1].end
                member_start, value_start, member_end = (start + offset for offset in offsets)
                comma = start + token.index if depth == 0 else None
                members.append(_JsonMember(key, member_start, value_start, member_end, comma))
            first = index + 1
    return start + opening.index, members
