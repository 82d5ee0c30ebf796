"""Backups and corrupt copies in the database's directory. Like the database, they contain conversation text."""

import glob
import time
from pathlib import Path

SIDECAR_SUFFIXES = ("-wal", "-shm")


def append_suffix(database: Path, suffix: str) -> Path:
    return database.with_name(database.name + suffix)


def get_backup_path(database: Path) -> Path:
    """Return the path of the backup made before an upgrade. Each upgrade overwrites the previous backup."""
    return append_suffix(database, ".before-upgrade")


def move_corrupt_database(database: Path) -> Path:
    """Rename `database` and its sidecar files with a timestamped suffix, and return the new path."""
    destination = append_suffix(database, f".damaged-{time.time_ns() // 1_000_000}")
    for suffix in (*SIDECAR_SUFFIXES, ""):
        if append_suffix(database, suffix).exists():
            append_suffix(database, suffix).rename(append_suffix(destination, suffix))
    return destination


def list_corrupt_copies(database: Path) -> list[Path]:
    return sorted(database.parent.glob(f"{glob.escape(database.name)}.damaged-*[0-9]"))


def list_copies(database: Path) -> list[Path]:
    """Return every backup and corrupt copy of `database`, with their sidecar files."""
    return sorted(database.parent.glob(f"{glob.escape(database.name)}.*"))
