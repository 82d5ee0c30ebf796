"""Measure the latency of a hit in the exact reply cache, with a real daemon on loopback.

python -m benchmarks.reply_hits
"""

import asyncio
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.agent import Agent
from tests.support.apis import APIS
from tests.support.daemon import DaemonProcess
from tests.support.messages import make_assistant_message, make_user_message
from tests.support.provider import Provider

HITS = 300
# Words in the prompt, and in the reply.
SIZES = ((20, 200), (20_000, 200), (20, 20_000))


async def measure_median_ms(agent: Agent, prompt_words: int, reply_words: int, stream: bool) -> float:
    agent.provider.reply = make_assistant_message("word " * reply_words)
    messages = [make_user_message(f"Say {reply_words} words about " + "this " * prompt_words)]
    body = json.dumps(agent.api.build_request(messages, temperature=0, stream=stream)).encode()
    await agent.send_request(body)
    seconds = []
    for _ in range(HITS):
        started = time.perf_counter()
        async with agent.post(body) as response:
            await response.read()
        seconds.append(time.perf_counter() - started)
        if response.headers.get("x-acs-cache") != "exact":
            sys.exit("expected the header x-acs-cache: exact on a repeated call")
    return 1000 * statistics.median(seconds)


async def main(home: Path) -> None:
    async with Provider() as provider, aiohttp.ClientSession() as http_client:
        daemon = DaemonProcess(home, provider.url)
        await daemon.start()
        try:
            print(f"{'API':<10}{'prompt words':>14}{'reply words':>13}{'plain ms':>10}{'stream ms':>11}")
            for api in APIS.values():
                for size in SIZES:
                    agent = Agent(api, daemon, provider, http_client)
                    plain, streamed = [await measure_median_ms(agent, *size, stream) for stream in (False, True)]
                    print(f"{api.name:<10}{size[0]:>14,}{size[1]:>13,}{plain:>10.2f}{streamed:>11.2f}")
        finally:
            await daemon.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(Path(directory)))
