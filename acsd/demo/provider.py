"""A simulated Messages provider. Its cache hits only at markers and expires, and reasoning is bound to its history."""

import hashlib
import time
from dataclasses import dataclass, field
from functools import cache

from aiohttp import web

from acsd import tokens
from acsd.spending.prices import PriceTiers, Rates, Usage, compute_list_price_usd
from acsd.wire import codec, content, markers
from acsd.wire.codec import Json

MODEL = "claude-simulated"
RATES = Rates(input=4.0, output=20.0, cache_read=0.2, cache_write=5.0, cache_write_1h=8.0)
WINDOW_TOKENS = 1_000_000
SHORT_TTL_SECONDS, LONG_TTL_SECONDS = 300, 3600
# A marker also finds an entry that ends this many blocks earlier.
LOOKBACK_BLOCKS = 20
THINKING = "I should check what the last result implies before the next step. " * 6


@dataclass
class Account:
    """The prompt cache, usage and cost of one API key."""

    entries: dict[str, tuple[float, int]] = field(default_factory=dict)  # the expiry time and TTL of each prefix hash
    input_tokens: int = 0
    cached_tokens: int = 0
    last_prompt_tokens: int = 0
    refresh_count: int = 0
    bill_usd: float = 0.0

    def use_cache(self, prefixes: list[tuple[str, int]], marked: list[tuple[int, int]], output_tokens: int) -> Usage:
        """Read and write the cache. `prefixes` has each block's (hash, end); `marked` has each (index, TTL)."""
        now, read = time.time(), 0
        for index, ttl_seconds in marked:
            for digest, end in reversed(prefixes[max(0, index + 1 - LOOKBACK_BLOCKS) : index + 1]):
                expires_at, entry_ttl_seconds = self.entries.get(digest, (0, 0))
                if now < expires_at and entry_ttl_seconds >= ttl_seconds:
                    self.entries[digest], read = (now + entry_ttl_seconds, entry_ttl_seconds), max(read, end)
                    break
        written = written_1h = 0
        for index, ttl_seconds in marked:
            digest, end = prefixes[index]
            if end > read:
                self.entries[digest], written = (now + ttl_seconds, ttl_seconds), end - read
                written_1h = written if ttl_seconds == LONG_TTL_SECONDS else written_1h
        return Usage(prefixes[-1][1], output_tokens, read, written, written_1h)

    def add_usage(self, usage: Usage) -> None:
        self.bill_usd += compute_list_price_usd(usage, PriceTiers(((0, RATES),)))
        if not usage.output:
            self.refresh_count += 1
            return
        self.input_tokens += usage.input
        self.cached_tokens += usage.cache_read or 0
        self.last_prompt_tokens = usage.input


class Provider:
    """An aiohttp application that answers with a thinking block and `reply_blocks`, and charges the API key."""

    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.reply_blocks: list[Json] = []
        self.app = web.Application(client_max_size=1 << 30)
        self.app.router.add_post("/v1/messages", self._handle_message)

    async def _handle_message(self, request: web.Request) -> web.Response:
        body = codec.parse_object(await request.read())
        account = self.accounts.setdefault(request.headers["x-api-key"], Account())
        history = [block for message in body["messages"] for block in content.list_parts(message["content"])]
        prefixes, marked = [], []
        prefix_hash, signature, end = "", "", 0
        for index, block in enumerate([*body["tools"], *body["system"], *history]):
            if marker := markers.get_marker(block):
                marked.append((index, LONG_TTL_SECONDS if markers.has_1h_ttl(marker) else SHORT_TTL_SECONDS))
            block_hash, block_tokens = _measure_block(codec.dumps(content.drop_keys(block, *markers.FIELDS)))
            if block.get("type") != "thinking":
                signature = _hash_text(signature + block_hash)
            elif block["signature"] != signature:
                message = "Invalid signature in thinking block. The block is bound to a different conversation."
                return web.json_response({"error": {"type": "invalid_request_error", "message": message}}, status=400)
            prefix_hash, end = _hash_text(prefix_hash + block_hash), end + block_tokens
            prefixes.append((prefix_hash, end))

        thinking = {"type": "thinking", "thinking": THINKING, "signature": signature}
        blocks = [thinking, *self.reply_blocks] if body["max_tokens"] else []
        usage = account.use_cache(prefixes, marked, sum(_measure_block(codec.dumps(block))[1] for block in blocks))
        account.add_usage(usage)
        stop_reason = "max_tokens" if not blocks else "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
        reply = {"type": "message", "role": "assistant", "model": MODEL, "content": blocks, "stop_reason": stop_reason}
        return web.json_response(reply | {"usage": _serialize_usage(usage)})


def _serialize_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input - (usage.cache_read or 0) - (usage.cache_write or 0),
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write,
        "cache_creation": {"ephemeral_1h_input_tokens": usage.cache_write_1h},
        "output_tokens": usage.output,
    }


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def _measure_block(raw: bytes) -> tuple[str, int]:
    """Return the hash and the token count of `raw`, a serialized block or tool definition."""
    block = codec.loads(raw)
    texts = [text for key in ("text", "thinking", "content") if isinstance(text := block.get(key), str)]
    return _hash_text(raw.decode()), tokens.count_tokens("\n".join(texts) or raw.decode())
