"""Measure a proxy's effect on the input cost and the content of long sessions, with a simulated provider.

    python -m benchmarks.bill [TRACE]... [--proxy NAME=COMMAND]... [--window 200000]
    python -m benchmarks.bill [TRACE]... --bound

A trace is a Chat Completions request with `messages` and `tools`, as JSON or gzip. With none, sessions are generated.

bill    the input cost as a share of the same calls sent directly, both with a prefix cache that never expires
worst   the bill of the session with the smallest saving
gaps    calls whose recorded arguments quote an earlier line or identifier that the prompt no longer contains
words   calls whose prompt lacks a user or system message
recent  calls whose prompt alters one of the last 10 model turns
failed  calls that got an error, or had an unpaired tool call or result
prompt  the mean size of a prompt, at four characters a token

With --bound, acsd alone is measured on the whole bill of a Claude-like model: the trace's `times` give the pauses, the
cache expires, reasoning is bound to its history, and output and cache refreshes are billed.

The recorded model does not react to what it is sent, so this cannot show whether a task would succeed.
"""

import argparse
import asyncio
import gzip
import re
from collections import Counter
from pathlib import Path

import aiohttp
import orjson
from aiohttp import web
from aiohttp.test_utils import TestServer

from acsd.demo import agent, session
from acsd.shaping.conversation import count_common_prefix
from benchmarks import bound_reasoning, proxies

MODEL = "gpt-5.4"
GENERATED_TURNS = (200, 300, 400)
RECENT_TURNS = 10
MIN_QUOTED_LINE_CHARS = 24
# The simulated agent compacts above this share of the window, and retains this many tokens of history.
COMPACTING_SHARE, RETAINED_TOKENS = 0.8, 20_000
SUMMARY_PREFIX = "The conversation history before this point was compacted into the following summary:"

_WORD = re.compile(r"[A-Za-z_][\w-]{5,}")
_IDENTIFIER = re.compile(r"[_\d]|[a-z][A-Z]")
_LINE_PREFIX = re.compile(r"^(?:[+-]|\s*(?:\S+[:-])?\d+[\s:|→-])")


def collect_strings(value):
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("type", "cache_control")]
    if isinstance(value, list):
        return [text for item in value for text in collect_strings(item)]
    return [value] if isinstance(value, str) else []


def extract_quotable(text):
    """Return the identifiers and long lines in `text`, which a later call cannot reproduce without seeing them."""
    lines = {_LINE_PREFIX.sub("", line).strip() for line in text.splitlines()}
    identifiers = set(filter(_IDENTIFIER.search, _WORD.findall(text)))
    return identifiers | {line for line in lines if len(line) >= MIN_QUOTED_LINE_CHARS}


class Message:
    """A parsed Chat Completions message. The constructor raises ValueError if tool arguments are not JSON."""

    def __init__(self, fields):
        self.fields, self.role = fields, fields["role"]
        calls = fields.get("tool_calls") or []
        self.call_ids = [call["id"] for call in calls]
        self.arguments = "\n".join(collect_strings([orjson.loads(call["function"]["arguments"]) for call in calls]))
        self.text = "\n".join([*collect_strings(fields.get("content")), self.arguments]).strip()
        parts = ("role", "tool_call_id", "reasoning_content", "content", "tool_calls")
        self.billed_text = "".join(collect_strings([fields.get(part) for part in parts]))


class Provider:
    """A simulated provider with the prefix cache and token totals of one session."""

    def __init__(self, window):
        self.window = window
        self.cache, self.totals, self.prompt = {}, Counter(), []
        self.reply, self.prompt_tokens = {}, 0

    def create_completion(self, tools, messages):
        """Return a completion. Raise ValueError if a tool call is unpaired or the prompt exceeds the window."""
        prefix_length = count_common_prefix(messages, [message.fields for message in self.prompt])
        self.prompt[prefix_length:] = map(Message, messages[prefix_length:])
        pending_ids = []
        for message in self.prompt:
            if message.role == "tool":
                pending_ids.remove(message.fields["tool_call_id"])
            elif pending_ids:
                raise ValueError("a tool call has no result")
            else:
                pending_ids = message.call_ids[:]
        parts = [orjson.dumps(tools).decode(), *(message.billed_text for message in self.prompt)]
        tokens = sum(len(part) // 4 + 4 for part in parts)
        if tokens > self.window:
            raise ValueError(f"This model's maximum context length is {self.window} tokens. Yours has {tokens} tokens.")
        node, cached = self.cache, 0
        for part in parts:
            cached += len(part) // 4 + 4 if part in node else 0
            node = node.setdefault(part, {})
        self.totals.update(tokens=tokens, cached=cached)
        self.prompt_tokens = tokens
        usage = {"prompt_tokens": tokens, "completion_tokens": 1, "total_tokens": tokens + 1}
        return {
            "id": "chatcmpl-simulated",
            "object": "chat.completion",
            "created": 0,
            "model": MODEL,
            "choices": [{"index": 0, "message": self.reply, "finish_reason": "stop"}],
            "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
        }

    def is_missing_any(self, texts):
        """Return True if the last prompt lacks any of `texts`."""
        prompt_texts = [message.text for message in reversed(self.prompt)]
        return any(all(text not in item for item in prompt_texts) for text in set(texts).difference(prompt_texts))


async def replay_trace(trace, provider, send):
    """Make each call of `trace` and return the totals. `send(messages)` returns a truthy value on success."""
    history, earlier, quotable, turn_starts = [], [], set(), []
    for message in map(Message, trace["messages"]):
        if message.role == "assistant":
            if provider.prompt_tokens > COMPACTING_SHARE * provider.window:
                history = await compact_history(history, provider, send)
            provider.reply = message.fields
            provider.totals["calls"] += 1
            if await send([item.fields for item in history]):
                recent = earlier[turn_starts[-RECENT_TURNS:][0] :] if turn_starts else []
                provider.totals.update(
                    gaps=provider.is_missing_any(extract_quotable(message.arguments) & quotable),
                    words=provider.is_missing_any(
                        item.text for item in earlier if item.role not in ("assistant", "tool")
                    ),
                    recent=provider.is_missing_any(item.text for item in recent),
                )
            else:
                provider.totals["failed"] += 1
            turn_starts.append(len(earlier))
        history.append(message)
        earlier.append(message)
        quotable |= extract_quotable(message.text)
    return provider.totals


async def compact_history(history, provider, send):
    """Return `history` after a simulated compaction. The model's latest text serves as the summary."""
    model_text = " ".join(collect_strings([item.fields.get("content") for item in history if item.role == "assistant"]))
    provider.reply = {"role": "assistant", "content": model_text[-8000:] or "The work goes on."}
    await send([*(item.fields for item in history), {"role": "user", "content": "Summarize the conversation so far."}])
    start, retained_tokens = len(history), 0
    while start and (retained_tokens < RETAINED_TOKENS or history[start].role != "assistant"):
        start -= 1
        retained_tokens += len(history[start].billed_text) // 4
    summary = Message({"role": "user", "content": f"{SUMMARY_PREFIX}\n\n{provider.reply['content']}"})
    return [*(item for item in history[:start] if item.role in ("system", "developer")), summary, *history[start:]]


async def replay_directly(trace, options):
    provider = Provider(options.window)

    async def send(messages):
        try:
            return provider.create_completion(trace["tools"], messages)
        except ValueError:
            return None

    return await replay_trace(trace, provider, send)


async def replay_through_proxy(command, traces, options):
    async def handle_completion(request):
        body = orjson.loads(await request.read())
        try:
            return web.json_response(provider.create_completion(body.get("tools", []), body["messages"]))
        except ValueError as error:
            return web.json_response({"error": {"message": str(error), "type": "invalid_request_error"}}, status=400)

    async def send(messages):
        body = orjson.dumps({"model": MODEL, "tools": trace["tools"], "messages": messages})
        headers = {
            "content-type": "application/json",
            "authorization": "Bearer none",
            "x-session-key": f"s{len(results)}",
        }
        async with http_client.post(f"{proxy.url}/v1/chat/completions", data=body, headers=headers) as response:
            await response.read()
            return response.ok

    app = web.Application(client_max_size=1 << 30)
    app.router.add_post("/{prefix:.*}chat/completions", handle_completion)
    prices = f"input = 1\ncache_read = {options.read}\ncache_write = {options.write}\noutput = 5"
    configuration = f'[prices."{MODEL}"]\n{prices}\ncontext_window = {options.window}\n{options.config}'
    results = []
    async with (
        TestServer(app) as server,
        proxies.run_proxy(command, f"http://127.0.0.1:{server.port}", configuration) as proxy,
        aiohttp.ClientSession() as http_client,
    ):
        for trace in traces:
            provider = Provider(options.window)
            results.append(await replay_trace(trace, provider, send))
    return results


def format_row(name, results, direct, options):
    def compute_cost(totals):
        return options.read * totals["cached"] + options.write * (totals["tokens"] - totals["cached"])

    totals = sum(results, Counter())
    worst = max(
        compute_cost(proxied) / compute_cost(baseline) for proxied, baseline in zip(results, direct, strict=True)
    )
    shares = "".join(f"{totals[column] / totals['calls']:9.2%}" for column in ("gaps", "words", "recent"))
    bill, prompt = compute_cost(totals) / sum(map(compute_cost, direct)), totals["tokens"] / totals["calls"] / 1000
    return f"{name:12}{bill:9.3f}{worst:9.2f}{shares}{totals['failed']:9}{prompt:8.0f}k"


async def print_bound_results(sessions, configuration):
    """Replay each list of calls in `sessions` with pauses and bound reasoning, and print the totals."""
    results = [await bound_reasoning.replay_calls(calls, configuration) for calls in sessions]
    direct, proxied = (sum((Counter(result[key]) for result in results), Counter()) for key in ("direct", "acsd"))
    worst = max(result["acsd"]["billUsd"] / result["direct"]["billUsd"] for result in results)
    print(f"{len(sessions)} sessions, {sum(map(len, sessions))} calls, with pauses and bound reasoning")
    print(
        f"bill {proxied['billUsd'] / direct['billUsd']:.3f}  worst {worst:.2f}"
        f"  trims {proxied['trims']}  refreshes {proxied['refreshes']}"
    )


def load_trace(path):
    raw = Path(path).read_bytes()
    return {"tools": []} | orjson.loads(gzip.decompress(raw) if path.endswith(".gz") else raw)


async def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("traces", nargs="*", type=load_trace, metavar="TRACE")
    parser.add_argument("--proxy", action="append", default=[], help=proxies.HELP)
    parser.add_argument("--read", type=float, default=0.1, help="the price of a cached token; plain input is 1")
    parser.add_argument("--write", type=float, default=1.25, help="the price of a token that is not cached yet")
    parser.add_argument("--window", type=int, default=1_000_000, help="in tokens; the agent compacts at 80%% of it")
    parser.add_argument("--least", type=int, default=0, help="skip traces of fewer tokens")
    parser.add_argument("--most", type=float, default=float("inf"), help="skip traces of this many tokens or more")
    parser.add_argument("--config", default="", help="more TOML for acsd")
    parser.add_argument("--bound", action="store_true", help="simulate pauses and bound reasoning")
    options = parser.parse_args()
    generated = (
        {"tools": session.TOOLS, "messages": session.generate_messages(turns, turns)} for turns in GENERATED_TURNS
    )
    traces = [
        trace
        for trace in options.traces or generated
        if options.least <= sum(map(len, collect_strings(trace["messages"]))) // 4 < options.most
    ]
    if not traces:
        parser.error("no trace is between --least and --most")
    if options.bound:
        sessions = (
            map(bound_reasoning.convert_trace, traces) if options.traces else map(agent.generate_calls, GENERATED_TURNS)
        )
        await print_bound_results(list(map(list, sessions)), options.config)
        return
    direct = [await replay_directly(trace, options) for trace in traces]
    print(f"{len(traces)} sessions, {sum(totals['calls'] for totals in direct)} calls")
    print(" " * 12 + "".join(f"{name:>9}" for name in ("bill", "worst", "gaps", "words", "recent", "failed", "prompt")))
    print(format_row("direct", direct, direct, options), flush=True)
    for name, command in ({"acsd": proxies.ACSD} | dict(item.split("=", 1) for item in options.proxy)).items():
        print(format_row(name, await replay_through_proxy(command, traces, options), direct, options), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
