"""Measure search latency over many stored messages, and the cost of indexing and of `acsd forget`.

    python -m benchmarks.search [--messages 100000]

The messages are runs of lines from Python's standard library, with one in ten in random Chinese. They are
written into a fresh database, which a real daemon then indexes. Searches are timed over HTTP, as a command makes them.
The benchmark fails if the median of any search is over 50 ms.
"""

import argparse
import json
import random
import statistics
import sysconfig
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Event, Thread
from urllib.request import ProxyHandler, Request, build_opener

from acsd.cli.daemon_client import run_operation
from acsd.shaping.album import Step
from acsd.shaping.conversation import Preamble, wrap_entries
from acsd.shaping.entry import ToolCall
from acsd.shaping.identity import Identity
from acsd.store import albums, steps
from acsd.store.connection import connect
from acsd.wire import DIALECTS
from benchmarks.home import create_temporary_home, run_daemon, run_provider

TARGET_MS = 50
MESSAGES_PER_SESSION = 1000
REPEATS = 15
HAN = [chr(0x4E00 + number) for number in range(3000)]
QUERIES = {
    "a rare name": "ZipFile extractall",
    "the most common word": "self",
    "five common words": "self if return the in",
    "a common phrase": '"return self"',
    "common words, never in that order": '"self the if"',
    "a prefix": "con*",
    "two common Chinese characters": HAN[0] + HAN[1],
    "six common Chinese characters": "".join(HAN[:6]),
    "an absent word": "xylophonist",
}


def generate_outputs(rng):
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    lines = [line for path in files for line in path.read_text("utf-8").splitlines(keepends=True)]
    zipf = [1 / rank for rank in range(1, len(HAN) + 1)]
    chinese = "".join(rng.choices(HAN, zipf, k=1_000_000))
    while True:
        count = min(2000, round(rng.lognormvariate(3.2, 1.2)) + 1)
        source, count = (chinese, 12 * count) if rng.random() < 0.1 else (lines, count)
        start = rng.randrange(len(source) - count)
        yield "".join(source[start : start + count])


def populate_database(path, message_count):
    chat, texts, preamble, now = DIALECTS["chat"], generate_outputs(random.Random(1)), Preamble(), time.time()
    with closing(connect(path)) as db:
        for session in range(message_count // MESSAGES_PER_SESSION):
            album, step = albums.create_album("chat", Identity("key", session_key=f"s{session}"), now), None
            albums.save_album(db, album, album.metadata)
            for number in range(MESSAGES_PER_SESSION // 2):
                call = ToolCall(f"call_{session}_{number}", "bash", json.dumps({"command": f"cat part_{number}.py"}))
                pair = chat.make_turn("I will read the next part.", [call], ""), chat.make_result(call, next(texts))
                entries = [replace(entry, precomputed_tokens=len(entry.raw) // 4) for entry in pair]
                sent_messages = [
                    replace(message, position=2 * number + message.position) for message in wrap_entries(entries)
                ]
                step = Step(
                    number, step, 2 * number, entries, 2 * number, sent_messages, preamble, 2 * number, "model", now
                )
                steps.append_steps(db, album, steps.serialize_steps([step]))
            db.commit()


def measure_ms(operation, *arguments, **options):
    start = time.perf_counter()
    operation(*arguments, **options)
    return 1000 * (time.perf_counter() - start)


def send_model_call(url):
    body = json.dumps({"model": "gpt-5.4", "messages": [{"role": "user", "content": f"It is {time.time()}."}]})
    request = Request(f"{url}/v1/chat/completions", body.encode(), {"x-session-key": "caller"})
    with build_opener(ProxyHandler({})).open(request) as response:
        response.read()


def measure_under_load(url, label, operation):
    """Time `operation`, and meanwhile the latency of model calls, which share its event loop and database thread."""
    latencies, done = [], Event()

    def send_model_calls():
        while not done.wait(0.01):
            latencies.append(measure_ms(send_model_call, url))

    (thread := Thread(target=send_model_calls)).start()
    try:
        seconds = measure_ms(operation) / 1000
    finally:
        done.set()
        thread.join()
    latencies.sort()
    median, p99 = latencies[len(latencies) // 2], latencies[len(latencies) * 99 // 100]
    print(f"{label:<12}{seconds:6.1f} s; a model call took {median:.1f} ms, p99 {p99:.1f}, at most {latencies[-1]:.0f}")


def wait_until_indexed():
    while not run_operation("search", text="self", most=1, everything=True)["complete"]:
        pass


def measure_searches():
    print(f"\n{'median (slowest) in ms':<36}{'all sessions':>16}{'one session':>16}  hits")
    medians = []
    for label, text in QUERIES.items():
        cells = ""
        for scope in ({"everything": True}, {"session": "s0"}):
            times = [measure_ms(run_operation, "search", text=text, most=10, **scope) for _ in range(REPEATS)]
            medians.append(statistics.median(times))
            cells += f"{medians[-1]:.1f} ({max(times):.0f})".rjust(16)
        print(f"{label:<36}{cells}  {len(run_operation('search', text=text, most=10, everything=True)['hits'])}")
    print()
    return max(medians)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--messages", type=int, default=100_000)
    message_count = max(2 * MESSAGES_PER_SESSION, parser.parse_args().messages)
    with create_temporary_home() as directory:
        populate_database(directory / "acsd.db", message_count)
        with run_provider(), run_daemon() as (_, address):
            time.sleep(2)  # the daemon is still loading the tokenizer's vocabulary
            measure_under_load(address.url, "idle", lambda: time.sleep(1))
            measure_under_load(address.url, "indexing", wait_until_indexed)
            sizes = [(directory / file).stat().st_size / 1e6 for file in ("acsd.db", "acsd.index.db")]
            print(f"{message_count:,} messages: a database of {sizes[0]:.0f} MB and an index of {sizes[1]:.0f} MB")
            slowest = measure_searches()
            measure_under_load(address.url, "forgetting", lambda: run_operation("forget", session="s1"))
    return int(slowest > TARGET_MS)


if __name__ == "__main__":
    raise SystemExit(main())
