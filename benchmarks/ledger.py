"""Measure the latency of the reports over a large ledger.

    python -m benchmarks.ledger [--calls 1000000] [--sessions 20000]

The calls are spread over 90 days, with eight sessions active at a time. A real daemon serves the reports, once it has
cached its sums. The benchmark fails if any median is over its target.
"""

import argparse
import time
import uuid
from contextlib import closing
from functools import partial

from acsd.cli import statusline
from acsd.cli.daemon_client import run_operation
from acsd.shaping.identity import Identity
from acsd.store import albums, ledger, rollups, sessions, titles
from acsd.store.connection import connect
from benchmarks.dashboard import measure_median_ms
from benchmarks.home import create_temporary_home, run_daemon

PERIOD_SECONDS = 90 * 86_400
CONCURRENT_SESSIONS = 8
PROJECT_COUNT = 40
TARGET_MS = 2000
STATUS_LINE_TARGET_MS = 50  # the rest of its 100 ms is the interpreter's start-up


def populate_database(path, call_count, session_count):
    """Create the database at `path`, and return the key of its latest session."""
    now, calls_per_group = time.time(), CONCURRENT_SESSIONS * call_count // session_count
    keys = [str(uuid.uuid4()) for _ in range(session_count)]
    session_albums = [albums.create_album("chat", Identity("key", session_key=key), now) for key in keys]
    with closing(connect(path)) as db, db:
        for number, album in enumerate(session_albums):
            albums.save_album(db, album, album.metadata)
            titles.save_titles(db, [titles.AlbumTitle(album.id, "", "main", now, f"Fix the failing test {number}")])
        for number in range(call_count):
            index = (number // calls_per_group * CONCURRENT_SESSIONS + number % CONCURRENT_SESSIONS) % session_count
            key, started_at = keys[index], now - PERIOD_SECONDS * (1 - number / call_count)
            identity_fields = "key", "main", key, "", "", "", "", session_albums[index].id, 0, False, False
            usage = 50_000, 48_000, 2000, 300, 0.03, 0.01
            record = ledger.CallRecord(
                started_at, 2.0, "chat", "gpt-5", "api.openai.com", 200, *identity_fields, *usage
            )
            labels = {"budget_session": key, "project": f"/src/project-{index % PROJECT_COUNT}", "agent": "codex"}
            ledger.record_call(db, record._replace(**labels))
        started_at = time.process_time()
        while rollups.add_rollup_batch(db):
            pass
        print(f"{call_count:,} calls in {session_count:,} sessions, cached in {time.process_time() - started_at:.1f} s")
    return key


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--sessions", type=int, default=20_000)
    arguments = parser.parse_args()
    with create_temporary_home() as directory:
        key = populate_database(directory / "acsd.db", arguments.calls, arguments.sessions)
        name = sessions.format_session_name(key)
        with run_daemon() as (daemon, _):
            paths = ["pulse", "status", "usage?by=project", "usage?by=session", f"usage?session={name[:6]}"]
            paths += [f"sessions/{name}", "overview", "overview?period=30d", "overview?period=all&search=test+77"]
            operations = {path: partial(daemon.send_request, "GET", f"/admin/{path}") for path in paths}
            operations["sessions --sort cost"] = partial(run_operation, "sessions", sort="cost", limit=50)
            operations["state in a project"] = partial(run_operation, "state", directory="/src/project-7")
            medians = [measure_median_ms(label, operation) for label, operation in operations.items()]
            status_medians = [
                measure_median_ms(f"statusline: {label}", partial(statusline.fetch_session_status, {"caller": caller}))
                for label, caller in (("a session", key), ("before its first call", "unknown"))
            ]
    return int(max(medians) > TARGET_MS or max(status_medians) > STATUS_LINE_TARGET_MS)


if __name__ == "__main__":
    raise SystemExit(main())
