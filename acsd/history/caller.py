"""Infers which conversation is calling an MCP tool, which the protocol does not say. A doubt is an error."""

import os
import time
from pathlib import Path

from acsd.errors import UserError
from acsd.store import history
from acsd.store.databases import Databases
from acsd.store.history import Caller

# A tool runs soon after the reply that called it. Sessions answered within this interval cannot be distinguished.
RUN_AMBIGUITY_SECONDS = 60
AMBIGUITY_SECONDS = 15 * 60
MAX_CALL_SECONDS = 3600
MAX_RUN_SECONDS = 86_400


async def find_caller_album(databases: Databases, run_id: str, stub_id: str, directory: str) -> str:
    """Return the album of the only recent caller that matches the arguments. Raise UserError if there is none.

    `stub_id` names a message of the conversation, and `directory` is the tool's working directory. Each may be empty.
    """
    now = time.time()
    earliest_start = now - (MAX_RUN_SECONDS if run_id else MAX_CALL_SECONDS)
    callers = await databases.ledger_reader.run(history.list_callers, run_id, earliest_start)
    if stub_id:
        album_ids = await databases.album_reader.run(history.find_albums_containing, stub_id.strip())
        callers = [caller for caller in callers if caller.album in album_ids]
    earliest_end = callers[0].ended_at - RUN_AMBIGUITY_SECONDS if run_id and callers else now - AMBIGUITY_SECONDS
    callers = [caller for caller in callers if caller.ended_at >= earliest_end]
    if not (run_id or stub_id):
        callers = [caller for caller in callers if not is_other_project(caller.project, directory)]
    album_id = next((caller.album for caller in callers if caller.album), None)
    if album_id is None:
        raise UserError(
            f"no conversation {'with that stub' if stub_id else 'of this project'} has called through acsd lately;"
            " give stub_id, the id in your latest acsd stub (`acsd mcp --session NAME` serves a named session)"
        )
    unnamed_ids = await databases.album_reader.run(history.list_unnamed_main_albums, [c.album for c in callers])
    if len(unnamed_ids) > 1 or _has_several_sessions(callers):
        raise UserError(
            "several conversations are going on, and acsd cannot tell which is yours; give stub_id, the id in"
            " your latest acsd stub (on the command line, give --session)"
        )
    return album_id


def is_other_project(project: str, directory: str) -> bool:
    """Return whether `project` is a directory of this machine that neither contains `directory` nor is inside it."""
    if not (project and directory and os.path.isdir(project)):  # noqa: PTH112 (returns False for an invalid path)
        return False
    project_path, path = Path(project).resolve(), Path(directory).resolve()
    return not (path.is_relative_to(project_path) or project_path.is_relative_to(path))


def _has_several_sessions(callers: list[Caller]) -> bool:
    session_keys = {(caller.credential, caller.session_key or caller.album) for caller in callers}
    return len(session_keys) > 1 or len({caller.project for caller in callers if caller.is_main} - {""}) > 1
