"""The connections of one process, by purpose."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from acsd.store.connection import connect_reader
from acsd.store.database import Database


@dataclass(frozen=True)
class Databases:
    """Several fields may be the same connection."""

    path: Path  # of the database file, which may not exist
    ledger: Database  # calls, budgets, runs and learned windows
    albums: Database  # conversation text; in memory if `state.enabled` is false
    ledger_reader: Database  # for long reads, which must not delay a call's commit
    album_reader: Database
    are_albums_on_disk: bool
    ephemeral_albums: Database | None = None  # the daemon's in-memory database for ephemeral runs

    @property
    def writers(self) -> list[Database]:
        """The distinct connections that may hold conversation text."""
        return list(dict.fromkeys([self.albums, self.ledger, self.ephemeral_albums or self.albums]))

    def replace_albums(self, albums: Database) -> "Databases":
        """Return these connections with the in-memory database `albums` for conversation text."""
        return replace(self, albums=albums, album_reader=albums, are_albums_on_disk=False)


@asynccontextmanager
async def open_databases(path: Path, store_albums: bool = True, create: bool = True) -> AsyncIterator[Databases]:
    """Open the database at `path`.

    Albums are kept in memory unless `store_albums`. Without `create`, a missing file reads as an empty database.
    """
    async with AsyncExitStack() as stack:

        async def open_database(file: Path | None) -> Database:
            await stack.enter_async_context(database := Database(file))
            return database

        is_on_disk = create or path.exists()  # noqa: ASYNC240 (once, at start-up)
        ledger = await open_database(path if is_on_disk else None)
        reader = await open_database(path) if is_on_disk else ledger
        albums = ledger if store_albums else await open_database(None)
        yield Databases(path, ledger, albums, reader, reader if store_albums else albums, is_on_disk and store_albums)


@asynccontextmanager
async def open_read_only(path: Path) -> AsyncIterator[Databases]:
    """Open the database at `path` without writing any file. A missing file reads as an empty database."""
    connector = partial(connect_reader, path) if path.exists() else None  # noqa: ASYNC240 (once per command)
    async with Database(None, connector) as database:
        # `are_albums_on_disk` is False so that the search index is built in memory.
        yield Databases(path, database, database, database, database, are_albums_on_disk=False)
