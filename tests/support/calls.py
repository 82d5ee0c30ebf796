"""Helpers for calls that may be rejected, and for reading the ledger."""

import json
from dataclasses import dataclass

from tests.support.daemon import PRICES
from tests.support.messages import MODEL, make_tool_output, make_user_message

CHEAP_MODEL, FALLBACK_MODEL = "cheap-model", "spare-model"
ALL_PRICES = PRICES + PRICES.replace(MODEL, FALLBACK_MODEL) + f'[prices."{CHEAP_MODEL}"]\ninput = 0.01\noutput = 0.05\n'


@dataclass
class CallResult:
    """The HTTP response that the client received."""

    status: int
    headers: dict
    body: bytes

    @property
    def message(self):
        return json.loads(self.body)["error"]["message"]

    @property
    def is_rejected(self):
        return self.status in (400, 402) and self.headers.get("x-should-retry") == "false"


def make_unique_prompt(number, tokens=1000):
    return [make_user_message(f"Job {number}.\n{make_tool_output(f'job{number}', number, tokens)}")]


async def try_request(agent, messages, session="one", **options):
    """Send `messages` and return a `CallResult`, whatever the status."""
    async with agent.post(messages, session, **{"max_tokens": 20} | options) as response:
        return CallResult(response.status, response.headers, await response.read())


async def exhaust_budget(agent, session="one", **options):
    """Send unique prompts until acsd rejects one, and return that `CallResult`."""
    for _ in range(30):
        result = await try_request(agent, make_unique_prompt(len(agent.provider.received)), session, **options)
        if result.status != 200:
            assert result.is_rejected, result
            return result
    raise AssertionError(f"none of 30 calls in session {session!r} was rejected")


def read_ledger(daemon):
    return daemon.query_rows("SELECT * FROM calls ORDER BY id")


def compute_billed_usd(upstream_request):
    """Return the cost of `upstream_request` at the prices in `PRICES`."""
    return (
        (upstream_request.tokens - upstream_request.cached - upstream_request.written)
        + 0.1 * upstream_request.cached
        + 1.25 * upstream_request.written
        + 5 * upstream_request.output
    ) / 1e6
