"""Ephemeral runs. Their calls use a second, in-memory album database, and the same ledger as all other calls."""

import math
from collections.abc import Mapping
from typing import Any

from acsd.history import deletion
from acsd.server.album_services import AlbumServices
from acsd.store import history, runs, sessions
from acsd.store.deletion import get_session_keys, list_idle_albums
from acsd.wire.codec import Json

# A run whose launcher was killed never reports its end.
MAX_IDLE_SECONDS = 86_400


class EphemeralRuns:
    """Tracks the ephemeral runs that are active, and deletes the text of the others."""

    def __init__(self, stored: AlbumServices, in_memory: AlbumServices) -> None:
        self._stored, self.in_memory = stored, in_memory
        self._last_call_at: dict[str, float] = {}  # by run id

    def record_call(self, run_id: str, now: float) -> None:
        self._last_call_at[run_id] = now

    async def end_run(self, run_id: str) -> None:
        if self._last_call_at.pop(run_id, None):
            await self._delete_unused_text()

    async def end_idle_runs(self, now: float) -> None:
        """End the runs that have been idle for MAX_IDLE_SECONDS, and delete what an ended run's last call stored."""
        self._last_call_at = {run: at for run, at in self._last_call_at.items() if at > now - MAX_IDLE_SECONDS}
        await self._delete_unused_text()

    async def run_operation(self, name: str, arguments: Mapping[str, Any]) -> Json:
        """Run an operation on the album database that holds what `arguments` name."""
        if name == "cache_clear" or (name == "reset" and arguments.get("everything")):
            await self.in_memory.operations.run_operation(name, arguments)
        elif name != "forget" and self._last_call_at and await self._is_in_memory(arguments):
            return await self.in_memory.operations.run_operation(name, arguments)
        return await self._stored.operations.run_operation(name, arguments)

    async def _is_in_memory(self, arguments: Mapping[str, Any]) -> bool:
        memory, databases = self.in_memory.databases.albums, self._stored.databases
        if recall_id := arguments.get("recall_id"):
            return bool(await memory.run(history.find_by_id_prefix, str(recall_id).strip()))
        if not (session := arguments.get("session")) and "run_id" in arguments:
            return arguments["run_id"] in self._last_call_at
        if "session" not in arguments or arguments.get("everything"):
            return False
        if (selection := await sessions.resolve_session(databases, session, arguments.get("directory", ""))) is None:
            return False
        memory_rows = await memory.run(sessions.list_selected_albums, selection, "used_at")
        disk_rows = await databases.album_reader.run(sessions.list_selected_albums, selection, "used_at")
        return max((row[0] for row in memory_rows), default=0) > max((row[0] for row in disk_rows), default=0)

    async def _delete_unused_text(self) -> None:
        store = self.in_memory.text_store
        album_ids = await store.writer.run(list_idle_albums, math.inf)
        runs_by_album = await self._stored.databases.ledger.run(runs.get_runs_by_album, album_ids)
        active_runs = self._last_call_at.keys()
        # An album with no ledger row belongs to a call that is still in flight.
        unused_ids = [album for album in album_ids if not active_runs & runs_by_album.get(album, active_runs)]
        if unused_ids or not active_runs:
            session_keys = await store.writer.run(get_session_keys, unused_ids) if active_runs else [None]
            await deletion.delete_replies(store, {*session_keys})
            await deletion.delete_albums(store, unused_ids)
            await deletion.purge_deleted_albums(store.writer)
            await self.in_memory.indexer.prune_index()
