"""A mock provider whose cache expires, a clock that tests advance, and a scripted conversation with pauses."""

import time

from aiohttp import web

from tests.support.apis import MESSAGES, RESPONSES
from tests.support.messages import make_assistant_message, make_session, make_tool_turns, make_user_message
from tests.support.provider import LOOKBACK_BLOCKS, Provider

MINUTE, HOUR = 60, 3600
CLOCK_STEP_SECONDS = 15
READ_PRICE = 0.05
WRITE_PRICES = {5 * MINUTE: 1.25, HOUR: 2, 30 * MINUTE: 1.25, 12 * HOUR: 2.5}
TTL_SECONDS = {"5m": 5 * MINUTE, "1h": HOUR, "30m": 30 * MINUTE, "12h": 12 * HOUR}
# The preset and the model of each API that has a choice of TTL.
UPSTREAMS = {"messages": ("anthropic", "claude-opus-5-6"), "responses": ("openai", "gpt-6.1-sol")}


class Clock:
    def __init__(self, monkeypatch):
        read_real_time, self.offset = time.time, 0
        monkeypatch.setattr(time, "time", lambda: read_real_time() + self.offset)


def is_refresh(received):
    return received.body.get("max_tokens") == 0 or "prewarm" in received.body.get("prompt_cache_options", {})


class ExpiringProvider(Provider):
    """Follows the documented cache rules, unless an attribute breaks one."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.max_lifetime_seconds = float("inf")
        self.bills_refresh_as_write = self.ignores_ttl = False
        self.refresh_status = 200
        self.override = self._reject_refresh
        self._entries = {}  # the expiry time and TTL of each prefix
        monkeypatch.setattr(MESSAGES, "build_usage", _build_messages_usage)
        monkeypatch.setattr(RESPONSES, "build_usage", _build_responses_usage)

    @property
    def refreshes(self):
        return list(filter(is_refresh, self.received))

    @property
    def bill_usd(self):
        """The cost of all answered requests, at $1 per million input tokens."""
        return 1e-6 * sum(
            (received.tokens - received.cached - received.written)
            + READ_PRICE * received.cached
            + WRITE_PRICES[received.ttl_seconds] * received.written
            + 5 * _count_output(received)
            for received in self.received
            if received.tokens
        )

    async def _reject_refresh(self, _):
        if is_refresh(self.last) and (self.refresh_status != 200 or self.last.body.get("stream")):
            return web.json_response({"error": {"message": "Not allowed."}}, status=max(400, self.refresh_status))
        return None

    def _update_cache(self, received, prefixes):
        if received.api is MESSAGES:
            ends, lookback = [index for index, _ in received.markers], LOOKBACK_BLOCKS
            default_ttl, ttl = "5m", received.markers[-1][1].get("ttl") if ends else None
        else:
            ends, lookback = [len(prefixes) - 1], len(prefixes)
            default_ttl, ttl = "30m", received.body.get("prompt_cache_options", {}).get("ttl")
        received.ttl_seconds = TTL_SECONDS[default_ttl if self.ignores_ttl else ttl or default_ttl]
        now, keys = time.time(), [(received.model, digest) for digest, _ in prefixes]
        for end in [] if self.bills_refresh_as_write and is_refresh(received) else ends:
            for index in reversed(range(max(0, end + 1 - lookback), end + 1)):
                expires_at, ttl_seconds = self._entries.get(keys[index], (0, 0))
                if now < expires_at and ttl_seconds >= received.ttl_seconds:
                    self._entries[keys[index]] = now + min(ttl_seconds, self.max_lifetime_seconds), ttl_seconds
                    received.cached = max(received.cached, prefixes[index][1])
                    break
        for end in [end for end in ends if prefixes[end][1] > received.cached]:
            self._entries[keys[end]] = now + min(received.ttl_seconds, self.max_lifetime_seconds), received.ttl_seconds
            received.written = prefixes[end][1] - received.cached


class PausingAgent:
    """Sends one growing conversation through `agent`, with the API's default TTL."""

    def __init__(self, agent, clock, session="one"):
        self.agent, self.clock, self.session = agent, clock, session
        self.preset, self.model = UPSTREAMS[agent.api.name]
        self.ttl_seconds = 5 * MINUTE if agent.api is MESSAGES else 30 * MINUTE
        self.options = {"cache_control": {"type": "ephemeral"}} if agent.api is MESSAGES else {}
        self.history = make_session(f"Port the build of {session}.", count=2, tokens=4000)

    def configure(self, settings="", preset=None):
        prices = f"input = 1.0\ncache_read = {READ_PRICE}\ncache_write = 1.25\noutput = 5.0\n"
        upstream = f"[upstream]\nbehaves_like = '{preset or self.preset}'"
        self.agent.daemon.configure(f"{settings}\n{upstream}", f'[prices."{self.model}"]\n{prices}')

    async def send_turns(self, count=1, ends_turn=False, **options):
        """Send `count` calls, each answered with a tool call; with `ends_turn`, the last with text instead."""
        for index in range(count):
            turn = make_tool_turns("b", 1, tokens=50, start=len(self.history))
            if ends_turn and index == count - 1:
                turn = [make_assistant_message("Done."), make_user_message(f"Continue from {len(self.history)}.")]
            self.agent.provider.reply = turn[0]
            fields = {"model": self.model} | self.options | options
            received = await self.agent.send_request(self.history, self.session, **fields)
            self.history += turn
        return received

    async def pause(self, seconds):
        """Advance the clock, and let the daemon, if there is one, send each refresh that comes due."""
        services = getattr(self.agent.daemon, "services", None)
        for _ in range(int(seconds // CLOCK_STEP_SECONDS)):
            self.clock.offset += CLOCK_STEP_SECONDS
            if services:
                await services.pipeline.keep_alive.send_due_refreshes()


def _count_output(received):
    return 0 if is_refresh(received) else received.output


def _count_long_writes(received):
    return received.written if WRITE_PRICES[received.ttl_seconds] > 1.25 else 0


def _build_messages_usage(received):
    return {
        "input_tokens": received.tokens - received.cached - received.written,
        "cache_read_input_tokens": received.cached,
        "cache_creation_input_tokens": received.written,
        "cache_creation": {"ephemeral_1h_input_tokens": _count_long_writes(received)},
        "output_tokens": _count_output(received),
    }


def _build_responses_usage(received):
    details = {"cached_tokens": received.cached, "cache_write_tokens": received.written}
    details["cache_write_tokens_details"] = {"ttl_12h_tokens": _count_long_writes(received)}
    return {"input_tokens": received.tokens, "input_tokens_details": details, "output_tokens": _count_output(received)}
