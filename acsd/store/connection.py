"""Opening and migrating the database. A database in a newer format is rejected and left unmodified."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from acsd.errors import UserError
from acsd.resources import get_resource_path
from acsd.store.backups import append_suffix, get_backup_path

BUSY_TIMEOUT_SECONDS = 1.0
# Automatic checkpoints are a fallback for when the daemon's scheduled checkpoints fall behind.
AUTOCHECKPOINT_PAGES = 16_000
WAL_SIZE_LIMIT_BYTES = 32 << 20

Connection = sqlite3.Connection
Row = sqlite3.Row
StoreError = sqlite3.Error


def list_migrations() -> list[Path]:
    """Return the migration scripts in order. A database's `user_version` is the number already applied."""
    return sorted(get_resource_path("migrations").glob("[0-9]*.sql"))


def connect(path: Path | None, factory: type[Connection] = Connection) -> Connection:
    """Open and migrate the database at `path`, or an in-memory one if `path` is None. Raise UserError on failure."""
    if path:
        reject_newer_format(path)
    connection = None
    try:
        connection = sqlite3.connect(path or ":memory:", timeout=BUSY_TIMEOUT_SECONDS, factory=factory)
        connection.row_factory = sqlite3.Row
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA secure_delete = ON")
        if path is None:
            connection.execute("PRAGMA temp_store = MEMORY")
        # In WAL mode this loses no data if acsd is killed, and a power failure cannot corrupt the file.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA wal_autocheckpoint = {AUTOCHECKPOINT_PAGES}")
        connection.execute(f"PRAGMA journal_size_limit = {WAL_SIZE_LIMIT_BYTES}")
        _apply_migrations(connection, path)
    except (sqlite3.Error, OSError) as error:
        if connection:
            connection.close()
        mark_if_corrupt(path, error)
        raise UserError(f"cannot open the database {path}: {error}. `acsd doctor` says what to do.") from None
    return connection


def reject_newer_format(path: Path) -> None:
    """Raise UserError if `path` has a newer format. Write nothing, and leave other errors for `connect` to report."""
    with suppress(sqlite3.Error), closing(connect_read_only(path)) as connection:
        _read_format_version(connection, path)


@contextmanager
def open_transaction(path: Path) -> Iterator[Connection]:
    """Yield a new connection inside one transaction. If `path` does not exist, use an empty in-memory database."""
    try:
        with closing(connect(path if path.exists() else None)) as connection, connection:
            yield connection
    except sqlite3.Error as error:
        mark_if_corrupt(path, error)
        raise UserError(f"cannot use the database {path}: {error}. `acsd doctor` says what to do.") from error


def connect_read_only(path: Path, factory: type[Connection] = Connection) -> Connection:
    """Open `path` without modifying or migrating it."""
    # With no WAL to read, `immutable` avoids creating the sidecar files that a reader would leave behind.
    has_wal = append_suffix(path, "-wal").exists()
    uri = f"{path.absolute().as_uri()}?mode=ro{'' if has_wal else '&immutable=1'}"
    return sqlite3.connect(uri, uri=True, factory=factory)


def connect_reader(path: Path, factory: type[Connection]) -> Connection:
    """Open `path` for queries that write nothing, not even a temporary file. Raise UserError if its format is newer."""
    reject_newer_format(path)
    try:
        connection = connect_read_only(path, factory)
    except sqlite3.Error as error:
        raise UserError(f"cannot open the database {path}: {error}") from None
    connection.row_factory = sqlite3.Row
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def run_checkpoint(db: Connection) -> None:
    """Copy the WAL into the database file, as far as readers allow. `db` must be the connection that writes.

    SQLite before 3.51.3 can corrupt the file if one connection checkpoints while another commits.
    """
    db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()


def get_error_code(error: BaseException) -> int:
    """Return the primary SQLite result code of `error`, or 0 if it is not a SQLite error."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def is_corruption(error: BaseException) -> bool:
    return get_error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def get_suspect_marker_path(path: Path) -> Path:
    """Return the path of the marker file that makes startup run an integrity check, which is too slow to run always."""
    return append_suffix(path, "-suspect")


def mark_suspect(path: Path) -> None:
    with suppress(OSError):
        get_suspect_marker_path(path).touch(mode=0o600)


def mark_if_corrupt(path: Path | None, error: BaseException) -> None:
    if path and is_corruption(error):
        mark_suspect(path)


def _apply_migrations(connection: Connection, path: Path | None) -> None:
    """Apply the pending migrations in one transaction, so that an interrupted upgrade leaves the old format intact."""
    version = _read_format_version(connection, path)
    if pending := list_migrations()[version:]:
        if path and version:
            _write_backup(connection, get_backup_path(path))
        scripts = "\n;".join(script.read_text("utf-8") for script in pending)
        connection.executescript(f"BEGIN; {scripts}\n; PRAGMA user_version = {version + len(pending)}; COMMIT;")
        if version and not connection.execute("PRAGMA auto_vacuum").fetchone()[0]:
            # Erase what was deleted without `secure_delete`, and let the file shrink. A full disk only prevents that.
            with suppress(sqlite3.OperationalError):
                connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")


def _write_backup(connection: Connection, path: Path) -> None:
    temporary_path = append_suffix(path, ".new")
    temporary_path.unlink(missing_ok=True)
    temporary_path.touch(mode=0o600)
    try:
        connection.execute("VACUUM INTO ?", (str(temporary_path),))
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _read_format_version(connection: Connection, path: Path | None) -> int:
    """Return `user_version`. Raise UserError if it is newer than the last migration."""
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > len(list_migrations()):
        raise UserError(
            f"{path} was written by a newer acsd (format {version}; this one reads up to {len(list_migrations())})."
            " Upgrade acsd, or set ACS_STATE_DIR to another directory. The file was not changed."
        )
    return version
