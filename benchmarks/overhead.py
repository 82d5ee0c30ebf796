"""Measure the latency that a proxy adds, compared with a relay that only copies bytes. The provider has no delay.

    python -m benchmarks.overhead [--proxy NAME=COMMAND]... [--api messages] [--stream] [--huge] [--runs 5]

5k, 50k, 300k  the median milliseconds added to the calls of a generated session, from that many tokens on
p95            their 95th percentile at 300k
first          the milliseconds added to a 300k history that the proxy has never seen
3M             with --huge, the median at 3 million tokens
stall          the maximum milliseconds for another session's short stream, during the first call of the largest size
event          microseconds for each event of a long stream, from end to end
calls/s        16 agents at once, each with its own 50k history
"""

import argparse
import asyncio
import shlex
import statistics
import sys
import time
from contextlib import AsyncExitStack
from itertools import accumulate

import aiohttp
import orjson

from acsd.demo import session
from benchmarks import proxies
from benchmarks.bare import LONG_STREAM, LONG_STREAM_EVENTS
from tests.support.apis import APIS
from tests.support.messages import make_user_message

MODEL = "gpt-5.4"
PRICES = f'[prices."{MODEL}"]\ninput = 1\ncache_read = 0.1\ncache_write = 1.25\noutput = 5\ncontext_window = 1000000'
BARE_COMMAND = f"{shlex.quote(sys.executable)} -m benchmarks.bare {{port}}"
SIZES = {"5k": 5_000, "50k": 50_000, "300k": 300_000}
CALLS = 40
AGENTS = 16


class Client:
    def __init__(self, http_client, api, is_streaming):
        self.http_client, self.api, self.is_streaming = http_client, api, is_streaming

    def build_body(self, messages, model=MODEL, **fields):
        usage = {"stream_options": {"include_usage": True}} if self.api.name == "chat" else {}
        fields |= usage if fields.get("stream") else {}
        return orjson.dumps(self.api.build_request(messages, model=model, **fields))

    def build_session_bodies(self, tokens, seed, count=CALLS):
        """Return the bodies of `count` consecutive calls of one session, starting at about `tokens` of history."""
        messages = session.generate_messages(tokens // 600 + count + 10, seed)
        messages[1] = make_user_message(f"This is session {seed}. {messages[1]['content']}")
        sizes = accumulate(len(orjson.dumps(message)) // 4 for message in messages)
        ends = [end for end, size in enumerate(sizes) if size >= tokens and messages[end]["role"] == "assistant"]
        return [self.build_body(messages[:end], tools=session.TOOLS, stream=self.is_streaming) for end in ends[:count]]

    def post_request(self, proxy, body, session_key):
        headers = {
            "content-type": "application/json",
            "x-session-key": session_key,
            **self.api.build_auth_headers("sk-dummy"),
        }
        return self.http_client.post(f"{proxy.url}/v1{self.api.path}", data=aiohttp.BytesPayload(body), headers=headers)

    async def measure_latency_ms(self, proxy, body, session_key):
        started_at = time.perf_counter()
        async with self.post_request(proxy, body, session_key) as response:
            await response.read()
        return 1000 * (time.perf_counter() - started_at)

    async def measure_overheads_ms(self, provider, proxy, bodies, session_key):
        times = []
        for body in bodies:
            await asyncio.sleep(0.005)
            times.append(
                await self.measure_latency_ms(proxy, body, session_key)
                - await self.measure_latency_ms(provider, body, session_key)
            )
        return times

    async def measure_stall_ms(self, proxy, body):
        first_call, latencies = asyncio.create_task(self.measure_latency_ms(proxy, body, "first call")), []
        while not first_call.done():
            await asyncio.sleep(0.002)
            latencies.append(
                await self.measure_latency_ms(
                    proxy, self.build_body([make_user_message(f"Ask {len(latencies)}")], stream=True), "other"
                )
            )
        await first_call
        return max(latencies)

    async def measure_event_microseconds(self, proxy):
        bodies = [
            self.build_body([make_user_message(f"{LONG_STREAM}, take {attempt}")], stream=True) for attempt in range(9)
        ]
        return (
            1000
            * statistics.median([await self.measure_latency_ms(proxy, body, "long") for body in bodies])
            / LONG_STREAM_EVENTS
        )

    async def measure_calls_per_second(self, proxy):
        async def run_agent(session_key, bodies):
            for body in bodies:
                await self.measure_latency_ms(proxy, body, session_key)

        bodies_by_session = {
            f"agent {number}": self.build_session_bodies(SIZES["50k"], 100 + number, CALLS // 2)
            for number in range(AGENTS)
        }
        started_at = time.perf_counter()
        await asyncio.gather(*map(run_agent, bodies_by_session, bodies_by_session.values()))
        return AGENTS * (CALLS // 2) / (time.perf_counter() - started_at)


async def measure_proxy(client, provider, proxy, sizes):
    await client.measure_overheads_ms(provider, proxy, client.build_session_bodies(0, 0, 10), "warm-up")
    await asyncio.sleep(2)
    row = {}
    for seed, (label, tokens) in enumerate(sizes.items(), 1):
        first, *rest = await client.measure_overheads_ms(
            provider, proxy, client.build_session_bodies(tokens, seed, min(CALLS, tokens // 500)), label
        )
        row[label] = statistics.median(rest)
        if label == "300k":
            row |= {"p95": statistics.quantiles(rest, n=20)[-1], "first": first}
    row["stall"] = await client.measure_stall_ms(proxy, client.build_session_bodies(max(sizes.values()), 50, 1)[0])
    row["event"] = await client.measure_event_microseconds(proxy)
    row["calls/s"] = await client.measure_calls_per_second(proxy)
    return row | {"start s": proxy.start_seconds, "peak MB": proxy.read_peak_megabytes()}


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--proxy", action="append", default=[], help=proxies.HELP)
    parser.add_argument("--api", choices=APIS, default="chat")
    parser.add_argument("--stream", action="store_true", help="stream every reply")
    parser.add_argument("--huge", action="store_true", help="add a history of 3 million tokens")
    parser.add_argument("--runs", type=int, default=1, help="report the median of this many runs")
    options = parser.parse_args()
    commands = {"relay": f"{BARE_COMMAND} {{upstream}}", "acsd": proxies.ACSD} | dict(
        option.split("=", 1) for option in options.proxy
    )
    sizes = SIZES | ({"3M": 3_000_000} if options.huge else {})
    rows = {name: [] for name in commands}
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(proxies.run_proxy(BARE_COMMAND))
        http_client = await stack.enter_async_context(aiohttp.ClientSession(raise_for_status=True))
        for name, command in [*commands.items()] * options.runs:
            async with proxies.run_proxy(command, provider.url, PRICES) as proxy:
                client = Client(http_client, APIS[options.api], options.stream)
                rows[name].append(await measure_proxy(client, provider, proxy, sizes))
    columns = list(rows["relay"][0])
    print(" " * 10 + "".join(f"{column:>9}" for column in columns))
    for name, runs in rows.items():
        print(f"{name:10}" + "".join(f"{statistics.median(run[column] for run in runs):9.2f}" for column in columns))


if __name__ == "__main__":
    asyncio.run(main())
