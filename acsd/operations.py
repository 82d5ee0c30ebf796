"""The operations behind commands and MCP tools. They run in the daemon, or without one in the command's process."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, Concatenate, ParamSpec, TypeVar

from acsd.config.loading import get_database_path
from acsd.config.schema import Config
from acsd.config.spending import Scope
from acsd.errors import SessionNotFoundError, UserError
from acsd.faults import Faults
from acsd.history.album_repository import AlbumRepository
from acsd.history.indexer import Indexer
from acsd.history.queries import HistoryQueries
from acsd.history.reply_storage import ReplyStorage
from acsd.reports import explain, prompt, session_list
from acsd.reports.records import QueryRunner, ReportSource, make_query_runner
from acsd.reports.session_list import SessionQuery
from acsd.spending.budgets import Amount
from acsd.store import budget_changes, budget_report, replies, sessions, usage
from acsd.store.connection import Connection, StoreError, open_transaction
from acsd.store.database import Database
from acsd.store.databases import Databases, open_databases, open_read_only
from acsd.store.rollups import CallFilter
from acsd.wire.codec import Json

P = ParamSpec("P")
T = TypeVar("T")

# External argument names that differ from the Python parameter names.
_PARAMETER_NAMES = {"most": "limit"}


class Operations:
    """Each operation takes and returns JSON values. The names in the table and their arguments are external."""

    def __init__(
        self,
        databases: Databases,
        history: HistoryQueries,
        reply_storage: ReplyStorage,
        get_config: Callable[[], Config],
    ) -> None:
        self._databases, self._reply_storage, self._get_config = databases, reply_storage, get_config
        self._repository = history.repository
        # Reports run one at a time, so that open dashboards cannot occupy the threads that calls need.
        self._report_lock = asyncio.Lock()
        self._operations: dict[str, Callable[..., Awaitable[Json]]] = {
            "state": history.get_state,
            "own_state": history.get_caller_state,
            "reset": history.reset_albums,
            "recall": history.recall_original,
            "search": history.search_history,
            "own_search": history.search_caller_history,
            "forget": history.delete_history,
            "recap": self.get_recap,
            "usage": self.get_usage,
            "sessions": self.list_sessions,
            "show": self.show_prompt,
            "budget": self.get_budgets,
            "budget_add": self.add_to_budgets,
            "budget_reset": self.reset_budgets,
            "cache_stats": self.get_cache_stats,
            "cache_clear": self.clear_cache,
            "explain": self.explain_session,
        }

    async def run_operation(self, name: str, arguments: Mapping[str, Any]) -> Json:
        """Run the operation `name`. Raise UserError if it is unknown or fails."""
        if (operation := self._operations.get(name)) is None:
            raise UserError(f"this daemon has no operation {name!r}; `acsd restart` updates it")
        try:
            return await operation(**{_PARAMETER_NAMES.get(key, key): value for key, value in arguments.items()})
        except StoreError as error:
            message = f"cannot use the database {self._databases.path}: {error}. `acsd doctor` says what to do."
            raise UserError(message) from None

    async def run_report(
        self, report: Callable[Concatenate[ReportSource, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `report` on its own thread and connection, so that neither the event loop nor a commit waits for it."""
        databases, config, loop = self._databases, self._get_config(), asyncio.get_running_loop()

        def build_report() -> T:
            with open_transaction(databases.path) as db:
                query_ledger = query_albums = make_query_runner(db)
                if not databases.are_albums_on_disk:
                    query_albums = _make_blocking_runner(databases.albums, loop)
                return report(ReportSource(config, query_ledger, query_albums), *args, **kwargs)

        async with self._report_lock:
            return await asyncio.to_thread(build_report)

    async def get_usage(self, by: str, since: float = 0, session: str | None = None) -> Json:
        selection = await sessions.resolve_session(self._databases, session) if session else None
        call_filter = (selection.call_filter if selection else CallFilter())._replace(since=since)
        report = await self.run_report(lambda source: source.query_ledger(usage.get_usage, by, call_filter))
        return {"ok": True, **report}

    async def list_sessions(self, **filters: Any) -> Json:
        """`filters` are the fields of a SessionQuery."""
        return {"ok": True, **await self.run_report(session_list.list_sessions, SessionQuery(**filters))}

    async def show_prompt(self, session: str | None = None, directory: str = "", trims: bool = False) -> Json:
        if (selection := await sessions.resolve_session(self._databases, session, directory)) is None:
            raise UserError("No conversation has passed through acsd yet.")
        if (report := await self.run_report(prompt.describe_session_prompt, selection, trims)) is None:
            raise UserError(f"No text is stored for the session {selection.name!r}.")
        return {"ok": True, **report}

    async def get_budgets(self) -> Json:
        settings = self._get_config().budget
        return {"ok": True, **await self._databases.ledger.run(budget_report.build_report, settings, time.time())}

    async def reset_budgets(self, scope: list[Scope], session: str | None = None) -> Json:
        names = await self._list_budget_sessions(session) if session else None
        await self._databases.ledger.run(budget_changes.reset_budgets, scope, names, time.time())
        return await self.get_budgets()

    async def add_to_budgets(self, amount: Json, scope: list[Scope], session: str | None = None) -> Json:
        name = (await self._list_budget_sessions(session))[0] if session else None
        settings, grant = self._get_config().budget, Amount(**amount)
        await self._databases.ledger.run(budget_changes.add_to_budgets, settings, grant, scope, name, time.time())
        return await self.get_budgets()

    async def get_cache_stats(self) -> Json:
        """The semantic tier is reported as it is without a daemon. The daemon's route replaces that field."""
        settings = self._get_config().cache
        stats = await self._reply_storage.database.run(replies.get_stats, settings, time.time())
        semantic = {"state": "stopped" if settings.semantic.enabled else "off", "error": None}
        return {"ok": True, **stats, "semantic": semantic}

    async def clear_cache(self) -> Json:
        self._reply_storage.clear_memory()
        return {"ok": True, "cleared": await self._reply_storage.database.run(replies.clear_cache)}

    async def explain_session(self, session: str | None, calls: int, directory: str = "") -> Json:
        selection = await sessions.resolve_session(self._databases, session, directory)
        return {"ok": True, **await self.run_report(explain.explain_selection, selection, calls)}

    async def get_recap(self, session: str) -> Json:
        return {"ok": True, "text": await self._repository.build_hook_recap(session, self._get_config())}

    async def _list_budget_sessions(self, session: str) -> list[str]:
        """Return the budget sessions of `session`, most recent first. Raise SessionNotFoundError if it has none."""
        selection = await sessions.resolve_session(self._databases, session)
        names = await self._databases.ledger_reader.run(sessions.list_budget_sessions, selection) if selection else []
        if not names:
            raise SessionNotFoundError(session, "budget session")
        return names


async def run_without_daemon(config: Config, name: str, arguments: Mapping[str, Any], read_only: bool = False) -> Json:
    """Run an operation directly on the database. A missing database is not created.

    With `read_only`, write no file, as a sandbox requires.
    """
    path = get_database_path(config)
    async with (
        open_read_only(path) if read_only else open_databases(path, create=False) as databases,
        aclosing(Indexer(databases)) as indexer,
    ):
        repository, reply_storage = AlbumRepository(databases, [], Faults()), ReplyStorage(databases.albums)
        history = HistoryQueries(databases, repository, reply_storage, indexer, lambda: config, math.inf)
        return await Operations(databases, history, reply_storage, lambda: config).run_operation(name, arguments)


def _make_blocking_runner(database: Database, loop: asyncio.AbstractEventLoop) -> QueryRunner:
    """Return a runner with which another thread can query the in-memory `database`."""

    def run_query(query: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return asyncio.run_coroutine_threadsafe(database.run(query, *args, **kwargs), loop).result()

    return run_query
