"""The search index: redacted passages in a separate file, so that indexing never blocks a model call's writes.

The index is derived from the albums. It is rebuilt if it is missing, corrupt or in another format.
"""

import math
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from acsd.recall import passages
from acsd.recall.excerpt import render_entry
from acsd.recall.query import Query
from acsd.store.backups import SIDECAR_SUFFIXES, append_suffix
from acsd.store.connection import Connection
from acsd.store.database import Database
from acsd.store.history import AlbumProgress, StoredMessage

FORMAT_VERSION = 2  # increment on any change to the tables, to `passages` or to redaction
BUSY_TIMEOUT_SECONDS = 10
PASSAGE_BITS = 20  # passage number = document number << PASSAGE_BITS | index in the document
MAX_RANKED_PASSAGES = 3000  # only this many of the newest matches are ranked
CANDIDATE_DOCUMENTS = 200
COMMON_TERM_PASSAGES = 100  # a term in this many passages is ignored as too common
MIN_SCORE, SCORE_FACTOR = 1.1, 0.6  # one ordinary word never reaches MIN_SCORE
DELETE_BATCH_SIZE = 200

_TOKENIZER = "tokenize = 'porter unicode61 remove_diacritics 2'"
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS progress (album TEXT PRIMARY KEY, steps INTEGER NOT NULL) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS documents (
        number INTEGER PRIMARY KEY, album TEXT, message BLOB, owners TEXT, role TEXT, said_at REAL,
        UNIQUE (album, message)
    );
    CREATE TABLE IF NOT EXISTS passages (number INTEGER PRIMARY KEY, line INTEGER, text TEXT);
    CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text, owners, content = '', columnsize = 0, {_TOKENIZER});
    PRAGMA user_version = {FORMAT_VERSION};
"""

MessageFilter = Callable[[str, bytes], bool]  # takes an album id and a message id


@dataclass(frozen=True)
class Hit:
    """A search result: a snippet, its line number and the message that contains it."""

    album: str
    message: bytes
    role: str
    created_at: float
    line: int
    text: str


def create_database(path: Path | None) -> Database:
    """Return an unopened Database for the index at `path`, or in memory if `path` is None."""
    return Database(None, partial(_connect_index, path))


def get_index_path(database: Path) -> Path:
    return database.with_suffix(".index.db")


def delete_files(path: Path) -> None:
    for suffix in (*SIDECAR_SUFFIXES, ""):
        append_suffix(path, suffix).unlink(missing_ok=True)


def get_indexed_step_counts(db: Connection, album_ids: Iterable[str]) -> list[int]:
    rows = (db.execute("SELECT steps FROM progress WHERE album = ?", (album,)).fetchone() for album in album_ids)
    return [row["steps"] if row else 0 for row in rows]


def list_albums(db: Connection) -> list[str]:
    return [row["album"] for row in db.execute("SELECT album FROM progress")]


def add_messages(db: Connection, album: AlbumProgress, messages: Iterable[StoredMessage], step_count: int) -> None:
    """Index the `messages` that are new to `album`, and record that its first `step_count` steps are indexed."""
    owners = f"{_make_owner_token(album.id)} {_make_owner_token(album.credential)}"
    db.execute("INSERT OR REPLACE INTO progress VALUES (?, ?)", (album.id, step_count))
    for message in messages:
        document = db.execute(
            "INSERT OR IGNORE INTO documents VALUES (NULL, ?, ?, ?, ?, ?)",
            (album.id, message.id, owners, message.role, message.created_at),
        )
        if document.rowcount and document.lastrowid:
            message_passages = passages.split_passages(render_entry(message.parse_entry()))
            for number, (line, text) in enumerate(message_passages, document.lastrowid << PASSAGE_BITS):
                db.execute("INSERT INTO passages VALUES (?, ?, ?)", (number, line, text))
                row = (number, passages.split_unspaced_scripts(text), owners)
                db.execute("INSERT INTO words (rowid, text, owners) VALUES (?, ?, ?)", row)


def delete_batch(db: Connection, album_id: str) -> bool:
    """Delete one batch of the documents of `album_id`. Return True if the caller should call again."""
    documents = db.execute(
        "DELETE FROM documents WHERE number IN (SELECT number FROM documents WHERE album = ? LIMIT ?)"
        " RETURNING number, owners",
        (album_id, DELETE_BATCH_SIZE),
    ).fetchall()
    for document, owners in documents:
        bounds = (document << PASSAGE_BITS, (document + 1) << PASSAGE_BITS)
        deleted_rows = db.execute(
            "DELETE FROM passages WHERE number >= ? AND number < ? RETURNING number, text", bounds
        )
        rows = [(number, passages.split_unspaced_scripts(text), owners) for number, text in deleted_rows]
        db.executemany("INSERT INTO words (words, rowid, text, owners) VALUES ('delete', ?, ?, ?)", rows)
    if not documents:
        db.execute("DELETE FROM progress WHERE album = ?", (album_id,))
    return bool(documents)


def search_passages(
    db: Connection, query: Query, owners: Sequence[str] | None, limit: int, max_chars: int
) -> list[Hit]:
    """Return up to `limit` hits with snippets of `max_chars`: phrase matches first, then newest first.

    `owners` are album ids or credentials; None searches everything. BM25 would scan every passage that contains a
    common word, whereas this ranking reads only the newest matches.
    """
    document_limit = max(CANDIDATE_DOCUMENTS, 4 * limit)
    matches = _match_passages(db, query.all_terms, owners, MAX_RANKED_PASSAGES)
    tiers = [matches]
    if matches and query.phrase != query.all_terms:
        tiers.insert(0, _match_passages(db, query.phrase, owners, MAX_RANKED_PASSAGES, matches[-1]))
    ranked = (number for tier in tiers for number in _sort_newest_first(db, tier, document_limit))
    return list(islice(_iter_hits(db, ranked, query.all_terms, max_chars, lambda *_: True), limit))


def find_related_passages(
    db: Connection,
    term_weights: Mapping[str, float],
    owner: str,
    message_filter: MessageFilter,
    limit: int,
    max_chars: int,
) -> list[Hit]:
    """Return up to `limit` passages of `owner` that share rare terms with a turn, best first.

    `term_weights` holds the turn's terms. Only messages that `message_filter` accepts are returned.
    """
    scores: Counter[int] = Counter()
    rare_terms = []
    for term, weight in term_weights.items():
        matches = _match_passages(db, term, [owner], COMMON_TERM_PASSAGES)
        if 0 < len(matches) < COMMON_TERM_PASSAGES:
            rare_terms.append(term)
            scores.update(dict.fromkeys(matches, weight * (1 - math.log(len(matches), COMMON_TERM_PASSAGES))))
    # A longer turn has more coincidental matches, so the threshold grows with its total weight.
    threshold = max(MIN_SCORE, SCORE_FACTOR * math.sqrt(sum(term_weights.values())))
    ranked = (number for number, score in scores.most_common() if score >= threshold)
    return list(islice(_iter_hits(db, ranked, " OR ".join(rare_terms), max_chars, message_filter), limit))


def _match_passages(
    db: Connection, terms: str, owners: Sequence[str] | None, limit: int, min_number: int = 0
) -> list[int]:
    expression = f"text: ({terms})"
    if owners is not None:
        expression += f" AND owners: ({' OR '.join(map(_make_owner_token, owners or ['']))})"
    rows = db.execute(
        "SELECT rowid FROM words WHERE words MATCH ? AND rowid >= ? ORDER BY rowid DESC LIMIT ?",
        (expression, min_number, limit),
    )
    return [row[0] for row in rows]


def _sort_newest_first(db: Connection, matches: list[int], limit: int) -> list[int]:
    """Return the first matching passage of up to `limit` documents, newest first.

    Albums are indexed in interleaved batches, so document numbers only approximate age.
    """
    first_passages = {number >> PASSAGE_BITS: number for number in matches}
    documents = list(islice(first_passages, limit))
    rows = db.execute(
        f"SELECT number FROM documents WHERE number IN ({', '.join('?' * len(documents))})"
        " ORDER BY said_at DESC, number DESC",
        documents,
    )
    return [first_passages[row[0]] for row in rows]


def _iter_hits(
    db: Connection, numbers: Iterable[int], terms: str, max_chars: int, message_filter: MessageFilter
) -> Iterator[Hit]:
    """Yield at most one hit per message and per text, because agents read the same file repeatedly."""
    seen: set[bytes | str] = set()
    for number in numbers:
        row = db.execute(
            "SELECT * FROM documents, passages WHERE documents.number = ? AND passages.number = ?",
            (number >> PASSAGE_BITS, number),
        ).fetchone()
        if (
            row
            and row["message"] not in seen
            and row["text"] not in seen
            and message_filter(row["album"], row["message"])
        ):
            line_offset, text = passages.extract_snippet(_mark_matches(db, row["text"], terms), max_chars)
            if text not in seen:
                yield Hit(row["album"], row["message"], row["role"], row["said_at"], row["line"] + line_offset, text)
            seen.update((row["message"], row["text"], text))


def _mark_matches(db: Connection, text: str, terms: str) -> str:
    """Return `text` with the matches of `terms` marked. Only FTS can find them, so this uses a scratch table."""
    db.execute("INSERT OR REPLACE INTO scratch (rowid, text) VALUES (1, ?)", (passages.split_unspaced_scripts(text),))
    row = db.execute(
        "SELECT highlight(scratch, 0, ?, ?) FROM scratch WHERE scratch MATCH ?",
        (passages.MATCH_START, passages.MATCH_END, terms),
    ).fetchone()
    return row[0] if row else text


def _make_owner_token(name: str) -> str:
    """Return `name` as a single FTS token. The trailing digit prevents stemming."""
    return f"o{name}0"


def _connect_index(path: Path | None, factory: type[Connection]) -> Connection:
    if path:
        path.touch(mode=0o600)
        with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
            version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version not in (0, FORMAT_VERSION):
            delete_files(path)
            return _connect_index(path, factory)
    db = sqlite3.connect(path or ":memory:", timeout=BUSY_TIMEOUT_SECONDS, factory=factory)
    db.row_factory = sqlite3.Row
    db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY;")
    if not db.execute("PRAGMA user_version").fetchone()[0]:
        db.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} COMMIT;")
    db.execute(f"CREATE VIRTUAL TABLE temp.scratch USING fts5(text, {_TOKENIZER})")
    return db
