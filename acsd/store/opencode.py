"""Reads the sessions in opencode's own database, in the shape of `opencode export`. Nothing is written."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from acsd.errors import UserError
from acsd.store.connection import Connection, connect_read_only


def iter_sessions(path: Path) -> Iterator[dict[str, Any]]:
    """Yield each session of opencode 1 and 2 in `path`, oldest first. Raise UserError if it cannot be read."""
    try:
        with closing(connect_read_only(path)) as db:
            tables = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            if tables.isdisjoint(("session", "session_v2")):
                raise UserError(f"{path} is not a database of opencode")
            for table in sorted(tables & {"session", "session_v2"}):
                for session_id, directory in db.execute(f"SELECT id, directory FROM {table} ORDER BY time_created"):
                    messages = _read_v1_messages(db, session_id) if table == "session" and "part" in tables else []
                    if not messages and "session_message" in tables:
                        messages = _read_v2_messages(db, session_id)
                    yield {"info": {"id": session_id, "directory": directory}, "messages": messages}
    except sqlite3.Error as error:
        raise UserError(f"cannot read {path}: {error}") from None


def _read_v1_messages(db: Connection, session_id: str) -> list[dict[str, Any]]:
    rows = db.execute("SELECT id, data FROM message WHERE session_id = ? ORDER BY time_created, id", (session_id,))
    messages: dict[str, dict[str, Any]] = {key: {"info": _parse_object(data), "parts": []} for key, data in rows}
    for key, data in db.execute("SELECT message_id, data FROM part WHERE session_id = ? ORDER BY id", (session_id,)):
        if key in messages:
            messages[key]["parts"].append(_parse_object(data))
    return list(messages.values())


def _read_v2_messages(db: Connection, session_id: str) -> list[dict[str, Any]]:
    rows = db.execute("SELECT type, data FROM session_message WHERE session_id = ? ORDER BY seq", (session_id,))
    return [_parse_object(data) | {"type": kind} for kind, data in rows]


def _parse_object(data: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(data))
    return {}
