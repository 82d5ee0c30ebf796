"""A client's applied setup: the edits of its files, and the record from which `acsd disconnect` undoes them."""

import difflib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from acsd.config.document import Tree
from acsd.errors import UserError
from acsd.launch.edits import AppliedEdit, Edit, apply_edit, is_in_effect, parse_text, undo_edit
from acsd.recall.redaction import redact_secrets

_RECORD_DIRECTORY = "connections"
_BYTE_ORDER_MARK = "\ufeff"


class _FileRecord(NamedTuple):
    created_paths: list[str]  # the file and its directories that did not exist, innermost first
    edits: list[AppliedEdit]


class Connection:
    """Stages edits in memory, so that a file which cannot be edited leaves every file unchanged.

    Methods raise UserError if a file is invalid or inaccessible.
    """

    def __init__(self, state_directory: Path, client: str) -> None:
        self._record_file = state_directory / _RECORD_DIRECTORY / f"{client}.json"
        try:
            self._stored_records = {
                Path(file): _FileRecord(created_paths, [AppliedEdit(*edit) for edit in edits])
                for file, (created_paths, edits) in json.loads(_read_file(self._record_file) or "{}").items()
            }
        except (ValueError, TypeError, AttributeError):
            raise UserError(f"{self._record_file} is corrupt; undo its edits by hand and delete it") from None
        self._records: dict[Path, _FileRecord] = {}
        self._disk_texts: dict[Path, str] = {}
        self._staged_texts: dict[Path, str] = {}

    def read_tree(self, file: Path) -> Tree:
        """Return the settings in `file`, including the staged changes."""
        return parse_text(file, self._get_text(file))

    def list_applied_edits(self) -> list[Edit]:
        return [
            Edit(file, tuple(edit.path), edit.value, edit.is_item)
            for file, record in self._stored_records.items()
            for edit in record.edits
        ]

    def list_overridden_edits(self) -> list[Edit]:
        """Return the applied edits whose values have been changed or removed since."""
        return [edit for edit in self.list_applied_edits() if not is_in_effect(self.read_tree(edit.file), edit)]

    def stage_undo(self) -> None:
        for file, record in self._stored_records.items():
            for edit in reversed(record.edits):
                self._staged_texts[file] = undo_edit(file, self._get_text(file), edit)

    def stage_edits(self, edits: Iterable[Edit]) -> None:
        """Stage `edits`. Call `stage_undo` first, since their record replaces the stored one."""
        for edit in edits:
            self._staged_texts[edit.file], applied_edit = apply_edit(self._get_text(edit.file), edit)
            if applied_edit:
                missing_paths = [str(path) for path in (edit.file, *edit.file.parents) if not os.path.lexists(path)]
                stored_record = self._stored_records.get(edit.file)
                created_paths = missing_paths or (stored_record.created_paths if stored_record else [])
                self._records.setdefault(edit.file, _FileRecord(created_paths, [])).edits.append(applied_edit)
        # Repeating a setup must not move its keys within a file.
        for file in self._records.keys() & self._stored_records.keys():
            if self.read_tree(file) == parse_text(file, disk_text := self._disk_texts[file].lstrip(_BYTE_ORDER_MARK)):
                self._staged_texts[file] = disk_text

    def format_diff(self) -> Iterator[str]:
        """Yield the lines of the staged changes. Context lines, which may hold API keys, are omitted."""
        for file, new_text in self._list_changes():
            old_lines, new_lines = (redact_secrets(text).splitlines() for text in (self._disk_texts[file], new_text))
            yield from difflib.unified_diff(old_lines, new_lines, str(file), str(file), n=0, lineterm="")

    def write_files(self) -> None:
        """Write the staged changes and their record. After a failure, the record still covers every edit on disk."""
        if self._records:
            self._write_records(self._stored_records | self._records)
        for file, text in self._list_changes():
            _write_file(file, text)
        for file in sorted(self._stored_records.keys() - self._records.keys()):
            if self._get_text(file).strip() in ("", "{}"):
                _remove_created_paths(self._stored_records[file].created_paths)
        self._write_records(self._records)

    def _write_records(self, records: dict[Path, _FileRecord]) -> None:
        if records:
            _write_file(self._record_file, json.dumps({str(file): record for file, record in records.items()}))
        else:
            self._record_file.unlink(missing_ok=True)

    def _get_text(self, file: Path) -> str:
        if file not in self._disk_texts:
            self._disk_texts[file] = _read_file(file)
        return self._staged_texts.get(file, self._disk_texts[file].lstrip(_BYTE_ORDER_MARK))

    def _list_changes(self) -> Iterator[tuple[Path, str]]:
        for file, text in self._staged_texts.items():
            text = _BYTE_ORDER_MARK * self._disk_texts[file].startswith(_BYTE_ORDER_MARK) + text
            if text != self._disk_texts[file]:
                yield file, text


def _read_file(file: Path) -> str:
    try:
        return file.read_bytes().decode(errors="surrogateescape")
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from None


def _write_file(file: Path, text: str) -> None:
    """Replace the content of `file` atomically, keeping its mode and any symbolic link to it. A new file is private."""
    target = file.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as temp_directory:
            temp_file = Path(temp_directory, target.name)
            temp_file.touch(mode=0o600)
            temp_file.write_bytes(text.encode(errors="surrogateescape"))
            if target.exists():
                shutil.copymode(target, temp_file)
            temp_file.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror}") from None


def _remove_created_paths(paths: list[str]) -> None:
    """Delete the file `paths[0]`, then each following directory while it is empty."""
    with suppress(OSError):
        for index, path in enumerate(map(Path, paths)):
            path.rmdir() if index else path.unlink(missing_ok=True)
