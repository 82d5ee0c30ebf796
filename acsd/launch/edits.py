"""Key-level edits of a settings file's text, and their reversal. No function here accesses the disk."""

import copy
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from acsd.config.document import Tree
from acsd.errors import UserError
from acsd.launch.file_formats import KeyPath, get_file_format
from acsd.launch.launch import parse_settings


class Edit(NamedTuple):
    """Sets the key `path` in `file` to `value`, or, if `is_item` is set, adds `value` to the array at `path`."""

    file: Path
    path: tuple[str, ...]
    value: Any
    is_item: bool = False

    def build_tree(self, depth: int = 0) -> Any:
        """Return `value` nested in the keys of `path` from index `depth` on."""
        tree = [self.value] if self.is_item else self.value
        for key in reversed(self.path[depth:]):
            tree = {key: tree}
        return tree


class AppliedEdit(NamedTuple):
    """What is needed to undo an edit. It holds no other part of the file, which may contain API keys."""

    path: list[str]
    value: Any
    is_item: bool
    previous_value: Any  # None if the key did not exist
    existing_depth: int  # the number of keys of `path` that existed
    old_text: str
    new_text: str  # replaced `old_text`


def get_value(tree: Any, path: KeyPath) -> Any:
    """Return the value at `path`, or None if there is none."""
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def is_in_effect(tree: Tree, edit: Edit | AppliedEdit) -> bool:
    current = get_value(tree, edit.path)
    return bool((isinstance(current, list) and edit.value in current) if edit.is_item else current == edit.value)


def parse_text(file: Path, text: str) -> Tree:
    return parse_settings(text, str(file), get_file_format(file).parse)


def apply_edit(text: str, edit: Edit) -> tuple[str, AppliedEdit | None]:
    """Return the edited `text` and its record, which is None if the edit was already in effect.

    Raise UserError if `text` is invalid, or if a value on the path has an unexpected type.
    """
    tree, path = parse_text(edit.file, text), edit.path
    if is_in_effect(tree, edit):
        return text, None
    depth = next(depth for depth in range(len(path), -1, -1) if get_value(tree, path[:depth]) is not None)
    current, key_exists = get_value(tree, path[:depth]), depth == len(path)
    expected_type = dict if not key_exists else list if edit.is_item else object
    if not isinstance(current, expected_type):
        raise UserError(f"cannot edit {edit.file}: {'.'.join(path[:depth])} has an unexpected type")
    if key_exists and edit.is_item:
        new_text = _change_value(edit.file, text, (*path, 0), edit.value)
    else:
        new_text = _change_value(edit.file, text, path[: depth + 1], edit.build_tree(depth + 1))
    prefix_length = _count_common_prefix(text, new_text)
    old_part, new_part = text[prefix_length:][::-1], new_text[prefix_length:][::-1]
    suffix_length = _count_common_prefix(old_part, new_part)
    old_part, new_part = old_part[suffix_length:][::-1], new_part[suffix_length:][::-1]
    previous_value = current if key_exists and not edit.is_item else None
    return new_text, AppliedEdit(list(path), edit.value, edit.is_item, previous_value, depth, old_part, new_part)


def undo_edit(file: Path, text: str, edit: AppliedEdit) -> str:
    """Return `text` without `edit`, or unchanged if the value has been changed or removed since."""
    tree = parse_text(file, text)
    if not is_in_effect(tree, edit):
        return text
    path: list[str | int] = [*edit.path, *([get_value(tree, edit.path).index(edit.value)] if edit.is_item else [])]
    # Also remove the containers that the edit created, unless they have gained other content.
    while len(path) > edit.existing_depth + 1 and len(get_value(tree, path[:-1])) == 1:
        path.pop()
    # Reversing the textual change also restores the whitespace and quoting.
    expected_tree = _change_tree(tree, path, edit.previous_value)
    for match in re.finditer(f"(?={re.escape(edit.new_text)})", text) if edit.new_text else ():
        restored_text = text[: match.start()] + edit.old_text + text[match.start() + len(edit.new_text) :]
        if _has_tree(file, restored_text, expected_tree):
            return restored_text
    return _change_value(file, text, path, edit.previous_value)


def _count_common_prefix(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _change_value(file: Path, text: str, path: KeyPath, value: Any) -> str:
    """Edit `text` as `FileFormat.edit` does. Raise UserError unless exactly that value has changed."""
    expected_tree = _change_tree(parse_text(file, text), path, value)
    try:
        new_text = get_file_format(file).edit(text, path, value)
    except ValueError:
        new_text = text
    if not _has_tree(file, new_text, expected_tree):
        raise UserError(f"cannot edit {'.'.join(map(str, path))} in {file} without changing other settings")
    return new_text


def _change_tree(tree: Tree, path: KeyPath, value: Any) -> Tree:
    tree = copy.deepcopy(tree)
    container = get_value(tree, path[:-1])
    if value is None:
        del container[path[-1]]
    elif isinstance(container, list):
        container.insert(int(path[-1]), value)
    else:
        container[path[-1]] = value
    return tree


def _has_tree(file: Path, text: str, expected_tree: Tree) -> bool:
    """Return whether `text` parses to `expected_tree`. Empty tables are ignored, since TOML can imply a table."""
    try:
        return bool(_drop_empty_tables(parse_text(file, text)) == _drop_empty_tables(expected_tree))
    except UserError:
        return False


def _drop_empty_tables(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {key: child for key, value in tree.items() if (child := _drop_empty_tables(value)) != {}}
