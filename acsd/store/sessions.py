"""Session names, and the resolver of every `--session` value.

A session is a main conversation with its sub-agents, resumes and resets. `session_members` maps each member key to its
session's root key, and the name is a function of the root key.
"""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from acsd.errors import SessionNotFoundError, UserError
from acsd.spending.sessions import RUN_PREFIX
from acsd.store import rollups
from acsd.store.connection import Connection, Row
from acsd.store.databases import Databases
from acsd.store.rollups import CallFilter

HASHED_NAME_BYTES = 5
MAX_LISTED_MATCHES = 8

_GENERATED_PREFIXES = (RUN_PREFIX, "key:")  # of the budget sessions that acsd names
# A key that is short and needs no shell quoting is its own name.
_READABLE_KEY = re.compile(rf"(?!{'|'.join(_GENERATED_PREFIXES)})\w[\w.:@-]{{0,15}}", re.ASCII)
_ALBUM_MEMBER_KEY = "iif(session_key = '', id, session_key)"
_MAIN_THEN_NEWEST = "lane = 'main' DESC, used_at DESC"
_VALUES = "(SELECT value FROM json_each(?))"


class Selection(NamedTuple):
    """What a `--session` value selects: usually a session, but an id can select one sub-agent or several sessions."""

    name: str  # of the session; if there are several, of the most recently started
    members: tuple[str, ...]  # the session keys, and the ids of albums that have no key
    album_ids: tuple[str, ...] = ()  # the albums that the value identified, if it is an album id or a session id
    is_partial: bool = False  # only `album_ids` are selected, and not the rest of their session
    budget_session: str | None = None  # the value, if it is a budget session such as `run:...`

    @property
    def call_filter(self) -> CallFilter:
        if self.budget_session is not None:
            return CallFilter(budget_session=self.budget_session)
        return CallFilter(members=self.members, albums=self.album_ids if self.is_partial else None)


class AlbumIdentity(NamedTuple):
    """The columns of `albums` that the resolver reads."""

    id: str
    member: str
    lane: str
    used_at: float


def format_session_name(root_key: str) -> str:
    """Return the name of the session with `root_key`: the key if it is short, and otherwise a hash of it."""
    if _READABLE_KEY.fullmatch(root_key):
        return root_key
    return base64.b32encode(hashlib.sha256(root_key.encode()).digest()[:HASHED_NAME_BYTES]).decode().lower()


async def resolve_session(
    databases: Databases, value: str | None, directory: str = "", *, is_exact: bool = False
) -> Selection | None:
    """Return what `value` selects. Raise SessionNotFoundError if it is unknown, and UserError if it is ambiguous.

    `value` is a name, a session key, a session id, an album id, a budget session, or a unique prefix of a name or key.
    If it is None or empty, select the latest session of the project that contains `directory`, or else the latest
    session; return None if no album is stored. `is_exact` skips hashed names and prefixes, which need a table scan.
    """
    # Text that is kept in memory is only in a writer's database.
    album_databases = [databases.ledger_reader if db is databases.ledger else db for db in databases.writers]
    if value:
        if selection := await databases.ledger_reader.run(_select_root_key, value):
            return selection
        albums = [album for db in album_databases for album in await db.run(_find_albums, value)]
        selection = await databases.ledger_reader.run(_resolve_id, value, albums)
        if selection is None and is_exact:
            raise SessionNotFoundError(value)
        return selection or await databases.ledger_reader.run(_resolve_name, value)
    for member in await databases.ledger_reader.run(_list_directory_members, directory):
        for database in album_databases:
            if album := await database.run(_find_latest_album, member):
                return await databases.ledger_reader.run(select_member_session, album.member)
    albums = [album for db in album_databases if (album := await db.run(_find_latest_album, None))]
    latest = max(albums, key=lambda album: (album.lane == "main", album.used_at), default=None)
    return await databases.ledger_reader.run(select_member_session, latest.member) if latest else None


def select_member_session(db: Connection, member: str) -> Selection:
    """Return the whole session of the member key `member`, which need not have a call yet."""
    root_key = get_root_keys(db, [member])[member]
    return Selection(format_session_name(root_key), tuple(dict.fromkeys([member, *list_members(db, [root_key])])))


def list_members(db: Connection, root_keys: Sequence[str]) -> list[str]:
    """Return the member keys of the sessions with `root_keys`, from the ledger's database."""
    query = f"SELECT member FROM session_members WHERE session IN {_VALUES} ORDER BY first_call"
    return [row[0] for row in db.execute(query, (json.dumps(root_keys),))]


def get_root_keys(db: Connection, members: Iterable[str]) -> dict[str, str]:
    """Return the root key for each of `members`, from the ledger's database."""
    query = "SELECT value, coalesce(session, value) FROM json_each(?) LEFT JOIN session_members ON member = value"
    return dict(db.execute(query, (json.dumps([*members]),)))


def get_session_names(db: Connection, members: Iterable[str]) -> dict[str, str]:
    """Return the session name for each of `members`, from the ledger's database."""
    return {member: format_session_name(root_key) for member, root_key in get_root_keys(db, members).items()}


def list_budget_sessions(db: Connection, selection: Selection) -> list[str]:
    """Return the budget sessions that `selection` was charged to, most recent first. Each `acsd run` has its own."""
    if selection.budget_session is not None:
        return [selection.budget_session]
    source, parameters = rollups.build_source(selection.call_filter)
    query = f"SELECT budget_session FROM {source} GROUP BY budget_session ORDER BY max(last_at) DESC"
    return [row[0] for row in db.execute(query, parameters)]


def get_budget_session_names(db: Connection, budget_sessions: Iterable[str]) -> dict[str, str]:
    """Return the name of the session that last spent under each of `budget_sessions`, or else the budget session."""
    query = """SELECT value, (SELECT session FROM member_calls CROSS JOIN session_members USING (member)
                              WHERE budget_session = value ORDER BY id DESC LIMIT 1) FROM json_each(?)"""
    rows = db.execute(query, (json.dumps([*budget_sessions]),))
    return {key: key if root_key is None else format_session_name(root_key) for key, root_key in rows}


def list_selected_albums(db: Connection, selection: Selection, columns: str = "*") -> list[Row]:
    """Return `columns` of the active and retired albums of `selection`.

    The albums that its value identified come first, then the main lane, then the most recently used.
    """
    return db.execute(
        f"""WITH members AS (SELECT value FROM json_each(:members)), named AS (SELECT value FROM json_each(:albums))
            SELECT {columns} FROM albums
            WHERE (session_key IN members AND session_key != '' OR id IN members) AND (id IN named OR NOT :is_partial)
            ORDER BY id IN named DESC, {_MAIN_THEN_NEWEST}""",
        {
            "members": json.dumps(selection.members),
            "albums": json.dumps(selection.album_ids),
            "is_partial": selection.is_partial,
        },
    ).fetchall()


def find_current_album(db: Connection, session: str | None) -> Row | None:
    """Return the latest active album whose key, session id or id is `session`. Prefer the main lane.

    If `session` is None or empty, return the most recently used active main album of any session.
    """
    condition = ":session IN (session_key, session_id, id)" if session else "lane = 'main'"
    query = f"SELECT * FROM albums WHERE NOT retired AND {condition} ORDER BY {_MAIN_THEN_NEWEST} LIMIT 1"
    row: Row | None = db.execute(query, {"session": session}).fetchone()
    return row


def list_active_albums(db: Connection, name: str | None) -> list[Row]:
    """Return the active albums whose session key or id is `name`, or all active albums if it is None."""
    query = "SELECT * FROM albums WHERE NOT retired AND (?1 IS NULL OR ?1 IN (session_key, id))"
    return db.execute(query, (name,)).fetchall()


def _resolve_id(db: Connection, value: str, albums: list[AlbumIdentity]) -> Selection | None:
    """Resolve `value` as a key, an id or a budget session. `albums` are those that it identifies."""
    row = db.execute("SELECT session FROM session_members WHERE member = ?", (value,)).fetchone()
    if albums:
        return _select_albums(db, value, albums)
    if row and not value.startswith(_GENERATED_PREFIXES):
        return Selection(format_session_name(row[0]), (value,))  # a sub-agent's own key
    return _select_budget_session(db, value)


def _resolve_name(db: Connection, value: str) -> Selection:
    """Resolve `value` as a name, or else as a unique prefix of a name or a root key."""
    names = {key: format_session_name(key) for (key,) in db.execute("SELECT DISTINCT session FROM session_members")}
    root_keys = [key for key, name in names.items() if name == value] or [
        key for key, name in names.items() if name.startswith(value) or key.startswith(value)
    ]
    if not root_keys:
        raise SessionNotFoundError(value)
    if len(root_keys) > 1:
        listed = ", ".join(sorted(names[key] for key in root_keys)[:MAX_LISTED_MATCHES])
        suffix = ", ..." * (len(root_keys) > MAX_LISTED_MATCHES)
        raise UserError(f"The session name {value!r} is ambiguous; it matches {len(root_keys):,}: {listed}{suffix}")
    return _select_root(db, root_keys[0])


def _select_root_key(db: Connection, value: str) -> Selection | None:
    """Return the session whose root key is `value`, unless that is a budget session. This needs no table scan."""
    selection = _select_root(db, value)
    return selection if selection.members and not value.startswith(_GENERATED_PREFIXES) else None


def _select_root(db: Connection, root_key: str) -> Selection:
    return Selection(format_session_name(root_key), tuple(list_members(db, [root_key])))


def _select_albums(db: Connection, value: str, albums: list[AlbumIdentity]) -> Selection:
    """A main conversation selects its session. A sub-agent, or one conversation of a run, selects only itself."""
    album_ids = tuple(album.id for album in albums)
    members = tuple(dict.fromkeys(album.member for album in albums))
    selection = select_member_session(db, members[0])
    is_root = get_root_keys(db, members)[members[0]] == members[0]
    if is_root and (albums[0].lane == "main" or members[0] == value):
        all_members = tuple(dict.fromkeys([*selection.members, *members]))
        return selection._replace(members=all_members, album_ids=() if members[0] == value else album_ids)
    return Selection(selection.name, members, album_ids, is_partial=True)


def _select_budget_session(db: Connection, value: str) -> Selection | None:
    rows = db.execute(
        """SELECT member, session FROM member_calls CROSS JOIN session_members USING (member)
           WHERE budget_session = ? GROUP BY +member ORDER BY max(lane = 'main') DESC, max(id) DESC""",
        (value,),
    ).fetchall()
    if not rows:
        # A run before its first call, or a budget session whose calls were all rejected.
        query = """SELECT 1 FROM accounts WHERE scope = 'session' AND name = ?1
                   UNION ALL SELECT 1 FROM run_upstreams WHERE run = substr(?1, length(?2) + 1) AND ?2 || run = ?1"""
        is_known = db.execute(query, (value, RUN_PREFIX)).fetchone()
        return Selection(value, (), budget_session=value) if is_known else None
    members = tuple(row["member"] for row in rows)
    return Selection(format_session_name(rows[0]["session"]), members, budget_session=value)


def _find_albums(db: Connection, value: str) -> list[AlbumIdentity]:
    query = f"""SELECT id, {_ALBUM_MEMBER_KEY}, lane, used_at FROM albums WHERE ? IN (session_key, session_id, id)
                ORDER BY {_MAIN_THEN_NEWEST}"""
    return list(map(AlbumIdentity._make, db.execute(query, (value,))))


def _find_latest_album(db: Connection, member: str | None) -> AlbumIdentity | None:
    """Return the latest active album of `member`, or of any member if it is None. Prefer the main lane."""
    condition = "?1 IS NULL" if member is None else "(session_key = ?1 OR id = ?1)"
    query = f"""SELECT id, {_ALBUM_MEMBER_KEY}, lane, used_at FROM albums WHERE NOT retired AND {condition}
                ORDER BY {_MAIN_THEN_NEWEST} LIMIT 1"""
    row = db.execute(query, (member,)).fetchone()
    return AlbumIdentity._make(row) if row else None


def _list_directory_members(db: Connection, directory: str) -> list[str]:
    """Return the main agents' member keys in the projects that contain `directory`: innermost, then latest first."""
    if not directory:
        return []
    projects = [directory, *(str(parent) for parent in PurePath(directory).parents if parent.name)]
    source, parameters = rollups.build_source(CallFilter())
    rows = db.execute(
        f"""SELECT member FROM {source} WHERE lane = 'main' AND project IN (SELECT value FROM json_each(:projects))
            GROUP BY member ORDER BY max(length(project)) DESC, max(last_at) DESC""",
        parameters | {"projects": json.dumps(projects)},
    )
    return [row[0] for row in rows]
