"""The operations on stored history: state, reset, recall, search and deletion."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from acsd.config.loading import get_log_path
from acsd.config.schema import Config
from acsd.errors import SessionNotFoundError, UserError
from acsd.history import caller, deletion
from acsd.history.album_repository import AlbumRepository
from acsd.history.deletion import DeletionCounts, DeletionFilter, TextStore
from acsd.history.indexer import Indexer
from acsd.history.reply_storage import ReplyStorage
from acsd.recall import excerpt, query
from acsd.shaping.album_state import AlbumState
from acsd.shaping.trimming import markup, stubs
from acsd.store import albums, backups, history, search_index, sessions
from acsd.store.connection import Row
from acsd.store.databases import Databases
from acsd.store.deletion import get_session_keys
from acsd.wire import codec
from acsd.wire.codec import Json

SNIPPET_CHARS = 200
DUMP_PATTERN = f"request-{'[0-9]' * 13}.json"


@dataclass(frozen=True)
class HistoryQueries:
    """Each public method is an operation: it returns JSON, and raises UserError for a bad argument."""

    databases: Databases
    repository: AlbumRepository
    reply_storage: ReplyStorage
    indexer: Indexer
    get_config: Callable[[], Config]
    index_timeout_seconds: float  # how long a search waits for the index to be updated
    ephemeral_store: TextStore | None = None  # `delete_history` covers it too

    async def get_state(self, session: str | None = None, directory: str = "") -> Json:
        """Return the state of `session`. The default is the latest session of `directory`, or the latest main album."""
        rows = await self._list_active_albums(session, directory)
        state = await self.databases.album_reader.run(albums.get_state, rows[0]["id"] if rows else None)
        return await self._build_state_response(state, session)

    async def get_caller_state(
        self, run_id: str = "", session: str | None = None, stub_id: str = "", directory: str = ""
    ) -> Json:
        album_id = await self._find_caller_album(run_id, session, stub_id, directory)
        return await self._build_state_response(await self.databases.album_reader.run(albums.get_state, album_id), None)

    async def reset_albums(self, session: str | None = None, everything: bool = False, directory: str = "") -> Json:
        """Reset the albums of `session` and of its sub-agents, or with `everything`, all albums."""
        rows, now = [] if everything else await self._list_active_albums(session, directory), time.time()
        # Resetting an album also resets the others that have its session key.
        album_ids = {row["session_key"] or row["id"]: row["id"] for row in reversed(rows)}
        selected_id = album_ids.pop(rows[0]["session_key"] or rows[0]["id"]) if rows else None
        for album_id in album_ids.values():
            await self.repository.reset_albums(album_id, False, now)
        state = await self.repository.reset_albums(selected_id, everything, now)
        return await self._build_state_response(state, session)

    async def recall_original(
        self, recall_id: str, lines: str = "", grep: str = "", with_message: bool = False, max_line_chars: int = 0
    ) -> Json:
        """Return the original that `recall_id` names: all of it, or the selection made by `lines` and `grep`."""
        messages = await self.databases.album_reader.run(history.find_by_id_prefix, recall_id.strip())
        if not messages:
            raise UserError(f"nothing is stored under {recall_id!r}; a stub gives the id after `acsd recall`")
        if len(messages) > 1:
            full_ids = ", ".join(message.id.hex() for message in messages)
            raise UserError(f"several originals have the id prefix {recall_id!r}; give one of {full_ids}")

        def render_original() -> Json:
            entry = messages[0].parse_entry()
            if lines or grep:
                text = excerpt.select_lines(excerpt.render_entry(entry), lines, grep, max_line_chars)
                return {"id": entry.id.hex(), "text": text}
            original = {"id": entry.id.hex(), "text": stubs.get_original_text(entry)}
            return original | ({"message": codec.loads(entry.raw)} if with_message else {})

        return await asyncio.to_thread(render_original)

    async def search_history(
        self, text: str, limit: int, session: str | None = None, everything: bool = False, directory: str = ""
    ) -> Json:
        """Search every album, or `session` with its sub-agents, or by default the album that `get_state` reports."""
        if everything:
            return await self._search_index(text, limit, None)
        if session:
            return await self._search_index(text, limit, [row["id"] for row in await self._list_albums(session, "")])
        latest_id = (await self.get_state(None, directory))["state"]["album"]
        return await self._search_index(text, limit, [latest_id] if latest_id else [])

    async def search_caller_history(
        self,
        text: str,
        limit: int,
        run_id: str = "",
        session: str | None = None,
        stub_id: str = "",
        directory: str = "",
    ) -> Json:
        """Search for an agent: in its own album, or under its credential if `recall.scope` says so."""
        album_id = await self._find_caller_album(run_id, session, stub_id, directory)
        if self.get_config().recall.scope == "credential":
            for album in await self.databases.album_reader.run(history.list_album_progress, -math.inf, [album_id]):
                return await self._search_index(text, limit, None, album.credential)
        return await self._search_index(text, limit, [album_id])

    async def delete_history(
        self, session: str | None = None, idle_seconds: float | None = None, dry_run: bool = False
    ) -> Json:
        """Delete the text of `session`, or of the albums that have been idle for `idle_seconds`."""
        selected_session = None
        with suppress(SessionNotFoundError):  # its cached replies are deleted all the same
            selected_session = await sessions.resolve_session(self.databases, session) if session else None
        selection = DeletionFilter(selected_session, None if idle_seconds is None else time.time() - idle_seconds)
        counts, stores, path = DeletionCounts(), self._list_text_stores(), self.databases.path
        album_ids = [await store.reader.run(counts.add_matching_albums, selection) for store in stores]
        if not dry_run:
            session_keys = {session, *(selected_session.members if selected_session else ())}
            for store, ids in zip(stores, album_ids, strict=True):
                session_keys.update(await store.reader.run(get_session_keys, ids) if session else ())
            async with self.indexer.delete_and_lock_index():
                for store, ids in zip(stores, album_ids, strict=True):
                    await deletion.delete_albums(store, ids)
                await asyncio.to_thread(self._delete_copies, bool(counts.albums))
            for store in stores:
                counts.replies += await deletion.delete_replies(store, session_keys, selection.before)
                # Even if nothing matched, since an earlier deletion may have been interrupted.
                await deletion.erase_deleted_text(store.writer)
        return {
            "dryRun": dry_run,
            "albums": counts.albums,
            "messages": counts.messages,
            "replies": None if dry_run else counts.replies,
            "sharedMessages": counts.shared_messages,
            "sharedWith": list(dict.fromkeys((await self._name_members(counts.shared_with)).values())),
            # A quarantined database may be the only copy of other sessions, so deleting it is left to the user.
            "copiesLeft": [] if dry_run else list(map(str, backups.list_copies(path))),
        }

    def _list_text_stores(self) -> list[TextStore]:
        databases = self.databases
        stores = [TextStore(databases.albums, databases.album_reader, self.repository, self.reply_storage)]
        if databases.ledger is not databases.albums:  # the file may hold albums from when they were stored on disk
            stores.append(TextStore(databases.ledger, databases.ledger_reader))
        return [*stores, self.ephemeral_store] if self.ephemeral_store else stores

    def _delete_copies(self, has_deleted_albums: bool) -> None:
        """Delete the files that repeat stored text: the search index, the upgrade backup and the request dumps."""
        search_index.delete_files(search_index.get_index_path(self.databases.path))
        if has_deleted_albums:
            dump_paths = get_log_path(self.get_config()).parent.glob(DUMP_PATTERN)
            for path in (backups.get_backup_path(self.databases.path), *dump_paths):
                path.unlink(missing_ok=True)

    async def _search_index(self, text: str, limit: int, album_ids: Sequence[str] | None, credential: str = "") -> Json:
        parsed_query = query.parse_query(text)
        is_complete = await self.indexer.update_index(album_ids, self.index_timeout_seconds)
        owners = [credential] if credential else album_ids
        hits = await self.indexer.run_query(search_index.search_passages, parsed_query, owners, limit, SNIPPET_CHARS)
        named_ids = {*(album_ids or ()), *(hit.album for hit in hits)}
        session_names = await self._name_albums(named_ids)
        return {
            "searched": None if album_ids is None else sorted(set(session_names.values())),
            "complete": is_complete,
            "hits": [
                {
                    "id": hit.message.hex()[: markup.RECALL_ID_CHARS],
                    "line": hit.line,
                    "role": hit.role,
                    "session": session_names[hit.album],
                    "album": hit.album,
                    "time": round(1000 * hit.created_at),
                    "snippet": hit.text,
                }
                for hit in hits
                if hit.album in session_names
            ],
        }

    async def _find_caller_album(self, run_id: str, session: str | None, stub_id: str, directory: str) -> str:
        if not session:
            return await caller.find_caller_album(self.databases, run_id, stub_id, directory)
        # A key such as the body's `user` covers conversations of several projects.
        rows = await self._list_active_albums(session, "")
        return str(min(rows, key=lambda row: caller.is_other_project(row["project"] or "", directory))["id"])

    async def _list_albums(self, session: str | None, directory: str) -> list[Row]:
        """Return the albums of `session`, or of the default session of `directory`. Raise SessionNotFoundError."""
        selection = await sessions.resolve_session(self.databases, session, directory) if session or directory else None
        reader = self.databases.album_reader
        rows = (
            await reader.run(sessions.list_selected_albums, selection, history.SELECTED_ALBUM_COLUMNS)
            if selection
            else []
        )
        if session and not rows:
            raise SessionNotFoundError(session)
        return rows

    async def _list_active_albums(self, session: str | None, directory: str) -> list[Row]:
        rows = [row for row in await self._list_albums(session, directory) if not row["retired"]]
        if session and not rows:
            raise SessionNotFoundError(session)
        return rows

    async def _name_members(self, member_keys: Iterable[str]) -> dict[str, str]:
        return await self.databases.ledger_reader.run(sessions.get_session_names, member_keys)

    async def _name_albums(self, album_ids: Iterable[str]) -> dict[str, str]:
        """Return the session name of each of `album_ids` that exists."""
        member_keys = await self.databases.album_reader.run(history.get_member_keys, album_ids)
        names = await self._name_members(member_keys.values())
        return {album_id: names[key] for album_id, key in member_keys.items()}

    async def _build_state_response(self, state: AlbumState | None, session: str | None) -> Json:
        if state is None:
            raise SessionNotFoundError(session)
        album_id = str(state["album"])
        return {"ok": True, "state": state, "session": (await self._name_albums([album_id])).get(album_id)}
