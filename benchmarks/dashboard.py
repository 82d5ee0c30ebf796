"""Measure the latency of the dashboard, explain and /metrics over many stored messages.

    python -m benchmarks.dashboard [--messages 100000]

A fresh database gets sessions of 1,000 messages and a long one with a tenth of them all. It has a call for every two
messages, all in the last day. Each session is trimmed every 100 calls, and in one of them every call misses the cache.
A real daemon serves it. The routes are timed over HTTP; with Playwright and Chromium installed, so are the pages, until
they are rendered. The benchmark fails if any median is over a second.
"""

import argparse
import importlib.util
import json
import shutil
import statistics
import time
from contextlib import closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection

from acsd.shaping.album import Event, Step
from acsd.shaping.album_state import build_album_state
from acsd.shaping.conversation import MessageState, Preamble, Prompt, SentMessage
from acsd.shaping.entry import Role, ToolCall
from acsd.shaping.identity import Identity
from acsd.store import albums, ledger, steps
from acsd.store.connection import connect
from acsd.wire import DIALECTS
from benchmarks.home import create_temporary_home, run_daemon, run_provider
from benchmarks.search import measure_ms, measure_under_load, wait_until_indexed

TARGET_MS = 1000
REPEATS = 5
SESSION_CALLS, CALLS_BETWEEN_TRIMS, RETAINED_MESSAGES = 500, 100, 2000
MODEL, CHAT, PREAMBLE = "claude-sonnet-4-5", DIALECTS["chat"], Preamble()
BROWSER_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
# Playwright's built-in waits back off to polling twice a second, which is too coarse.
WAIT_FOR_RENDER_SCRIPT = """async (selector) => {
    const deadline = performance.now() + 30_000;
    while (!document.querySelector(selector)) {
        if (performance.now() > deadline) throw new Error(`${selector} was not rendered within 30 s`);
        await new Promise(requestAnimationFrame);
    }
    await new Promise(requestAnimationFrame);
}"""


def set_estimated_tokens(entry):
    return replace(entry, precomputed_tokens=len(entry.raw) // 4)


def simulate_trim(sent_messages):
    def make_stub(message):
        entry = set_estimated_tokens(CHAT.replace_text(message.entry, f"[archived {message.entry.id.hex()}]"))
        return replace(message, entry=entry, state=MessageState.ARCHIVED)

    old, recent = sent_messages[-RETAINED_MESSAGES:-20], sent_messages[-20:]
    return [
        make_stub(message) if message.entry.role is Role.RESULT and message.state is MessageState.FULL else message
        for message in old
    ] + recent


def add_session(db, name, call_count, started_at, always_misses=False):
    album, step, sent_messages, cached = (
        albums.create_album("chat", Identity("key", session_key=name), started_at),
        None,
        [],
        0,
    )
    for number in range(call_count):
        call = ToolCall(f"{name}_{number}", "bash", json.dumps({"command": f"cat part_{number}.py"}))
        pair = CHAT.make_turn("Next.", [call], ""), CHAT.make_result(call, f"line of {call.id}\n" * 100)
        entries, shared_count, timestamp = (
            list(map(set_estimated_tokens, pair)),
            len(sent_messages),
            started_at + number,
        )
        sent_messages = sent_messages + [
            SentMessage(entry, 2 * number + index, entry) for index, entry in enumerate(entries)
        ]
        event = Event.PRICED if number % CALLS_BETWEEN_TRIMS == CALLS_BETWEEN_TRIMS - 1 else None
        if event:
            sent_messages, shared_count, cached = simulate_trim(sent_messages), 0, 0
        step = Step(
            number,
            step,
            2 * number,
            entries,
            shared_count,
            sent_messages[shared_count:],
            PREAMBLE,
            2 * number,
            MODEL,
            timestamp,
            event,
        )
        steps.append_steps(db, album, steps.serialize_steps([step]))
        tokens = Prompt(PREAMBLE, sent_messages).tokens
        identity_fields = "key", "main", name, "", "", "", "", album.id, number, False, False
        usage = tokens, cached, tokens - cached, 50, tokens / 2e6, tokens / 3e6
        record = ledger.CallRecord(timestamp, 2.0, "chat", MODEL, "api.anthropic.com", 200, *identity_fields, *usage)
        ledger.record_call(db, record._replace(budget_session=name))
        cached = 0 if always_misses else tokens
    metadata = album.metadata._replace(head=step.number)
    albums.save_album(
        db, album, metadata, build_album_state(album.identity, metadata, step, Prompt(PREAMBLE, sent_messages))
    )
    db.commit()
    return album.id


def populate_database(path, message_count):
    """Create a database of about `message_count` messages at `path`. Return the album ids to measure, by label."""
    now, long_calls = time.time(), message_count // 20
    sessions = max(2, (message_count // 2 - long_calls) // SESSION_CALLS)
    with closing(connect(path)) as db:
        start_times = [now - 80_000 + 70_000 * number / sessions for number in range(sessions)]
        ids = [
            add_session(db, f"s{n}", SESSION_CALLS, timestamp, always_misses=n == 1)
            for n, timestamp in enumerate(start_times)
        ]
        long_id = add_session(db, "long", long_calls, now - long_calls)
        stored_count = db.execute("SELECT count(*) FROM messages").fetchone()[0]
    print(f"{stored_count:,} stored messages, stubs included; {sessions * SESSION_CALLS + long_calls:,} calls\n")
    return {"a session": ids[0], "every call a miss": ids[1], "the long session": long_id}


def fetch_metrics(address):
    with closing(HTTPConnection(address.host, address.port)) as connection:
        connection.request("GET", "/metrics")
        assert b"acsd_calls_total{" in connection.getresponse().read()


def measure_median_ms(label, operation, setup=lambda: None):
    times = []
    for _ in range(REPEATS):
        setup()
        times.append(measure_ms(operation))
    print(f"{label:<44}{statistics.median(times):6.0f} ms (slowest {max(times):.0f})")
    return statistics.median(times)


def measure_pages(daemon, album_ids):
    if not (importlib.util.find_spec("playwright") and (chromium := shutil.which("chromium"))):
        print("The pages are not timed, since Playwright or Chromium is missing.")
        return []
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=BROWSER_FLAGS) as browser,
    ):
        page = browser.new_page()

        def render_page(view, selector):
            page.goto(daemon.send_request("POST", "/admin/dashboard")["url"] + view)
            page.evaluate(WAIT_FOR_RENDER_SCRIPT, selector)

        views = {"overview": ("&period=7d", "tr.session")} | {
            name: (f"&album={id_}", "a.link") for name, id_ in album_ids.items()
        }
        clear_page = partial(page.goto, "about:blank")
        return [
            measure_median_ms(f"page: {name}", partial(render_page, *view), clear_page) for name, view in views.items()
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--messages", type=int, default=100_000)
    # With fewer messages the long session is never trimmed, so its page has no stub to wait for.
    message_count = max(20 * CALLS_BETWEEN_TRIMS, parser.parse_args().messages)
    with create_temporary_home() as directory:
        album_ids = populate_database(directory / "acsd.db", message_count)
        with run_provider(), run_daemon() as (daemon, address):
            fetch_path = partial(daemon.send_request, "GET")
            wait_until_indexed()
            paths = {"overview": "/admin/overview?period=7d"}
            for label, album in album_ids.items():
                paths |= {
                    f"album: {label}": f"/admin/albums/{album}",
                    f"stubs: {label}": f"/admin/albums/{album}/stubs",
                }
                paths[f"explain: {label}"] = f"/admin/explain?session={album}"
            medians = [measure_median_ms(label, partial(fetch_path, path)) for label, path in paths.items()]
            medians += [
                measure_median_ms("/metrics", partial(fetch_metrics, address)),
                *measure_pages(daemon, album_ids),
            ]
            print()
            measure_under_load(address.url, "idle", lambda: time.sleep(1))
            measure_under_load(address.url, "all routes", lambda: list(map(fetch_path, paths.values())))
    return int(max(medians) > TARGET_MS)


if __name__ == "__main__":
    raise SystemExit(main())
