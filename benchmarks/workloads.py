"""Measure the daemon's CPU time, memory and database size on workloads other than one growing session. Linux only.

    python -m benchmarks.workloads [NAME]... [--scale 10]

Each workload gets a new daemon, and uses the Messages API with keep-alive. CPU is the median of the last third of the
calls. Memory is the resident size after each third, and at its peak.
"""

import argparse
import asyncio
import statistics
from pathlib import Path

import aiohttp

from acsd.demo import session
from benchmarks import proxies
from benchmarks.overhead import BARE_COMMAND, Client
from tests.support.apis import APIS
from tests.support.messages import make_user_message

MODEL = "claude-sonnet-4-5"
CONFIGURATION = '[upstream]\nbehaves_like = "anthropic"'
BYTES_PER_TURN = 3_500


def generate_turns(count, seed):
    """Return the messages of `count` turns, each a call and its result, with ids that no other seed has."""
    messages = [message for message in session.generate_messages(count, seed)[2:] if message["role"] != "user"]
    for turn, result in zip(messages[::2], messages[1::2], strict=True):
        turn["tool_calls"][0]["id"] = result["tool_call_id"] = f"{result['tool_call_id']}_{seed}"
    return messages


def iter_sliding_window(scale):
    turns = generate_turns(900 * scale + 40, 0)
    for start in range(0, 1800 * scale, 2):
        yield "sliding", [make_user_message("Port the shop."), *turns[start : start + 80]]


def iter_changing_first_message(scale):
    turns = generate_turns(300, 0)
    for number in range(600 * scale):
        yield "changing", [make_user_message(f"Port the shop. Step {number}."), *turns]


def iter_round_robin(session_count, history_bytes, round_count):
    turn_count = history_bytes // BYTES_PER_TURN
    histories = [generate_turns(turn_count + round_count, seed) for seed in range(session_count)]
    for end in range(2 * turn_count, 2 * (turn_count + round_count), 2):
        for seed, turns in enumerate(histories):
            yield f"session {seed}", [make_user_message(f"Port shop {seed}."), *turns[:end]]


# Each yields a session key and the messages of a call.
WORKLOADS = {
    "sliding-window": iter_sliding_window,
    "changing-first-message": iter_changing_first_message,
    "1x12MB": lambda scale: iter_round_robin(1, 12_000_000, 12 * scale),
    "3x12MB": lambda scale: iter_round_robin(3, 12_000_000, 12 * scale),
    "1x1MB": lambda scale: iter_round_robin(1, 1_000_000, 12 * scale),
    "30x1MB": lambda scale: iter_round_robin(30, 1_000_000, 12 * scale),
    "200-idle-sessions": lambda scale: iter_round_robin(200 * scale, 200_000, 1),
}


async def measure_workload(client, proxy, calls):
    cpu_times, resident_sizes = [], []
    for session_key, messages in calls:
        body = client.build_body(messages, model=MODEL, tools=session.TOOLS)
        start_ms = proxy.read_cpu_milliseconds()
        await client.measure_latency_ms(proxy, body, session_key)
        cpu_times.append(proxy.read_cpu_milliseconds() - start_ms)
        resident_sizes.append(proxy.read_resident_megabytes())
    third = len(cpu_times) // 3
    database_files = Path(proxy.environ["ACS_STATE_DIR"]).glob("acsd.db")  # noqa: ASYNC240
    return {
        "calls": len(cpu_times),
        "CPU ms": statistics.median(cpu_times[-third:]),
        **{f"MB {part}/3": resident_sizes[part * third - 1] for part in (1, 2, 3)},
        "peak MB": proxy.read_peak_megabytes(),
        "DB MB": sum(path.stat().st_size for path in database_files) / 1e6,
    }


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--scale", type=int, default=1, help="multiply the number of calls")
    options = parser.parse_args()
    async with proxies.run_proxy(BARE_COMMAND) as provider, aiohttp.ClientSession(raise_for_status=True) as http_client:
        client = Client(http_client, APIS["messages"], is_streaming=False)
        for index, name in enumerate(options.names or WORKLOADS):
            async with proxies.run_proxy(proxies.ACSD, provider.url, CONFIGURATION) as proxy:
                row = await measure_workload(client, proxy, WORKLOADS[name](options.scale))
            if not index:
                print(" " * 24 + "".join(f"{column:>9}" for column in row))
            print(f"{name:24}" + "".join(f"{value:9.1f}" for value in row.values()), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
