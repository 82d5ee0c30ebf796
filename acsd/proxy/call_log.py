"""The log lines of model calls. They hold sizes, hashes and names: never a key, and text only in a requested dump."""

import hashlib
import logging
import time
from pathlib import Path

from acsd.config.schema import Config
from acsd.lru import Lru
from acsd.proxy.call import ModelCall, sanitize_label
from acsd.proxy.shaping_result import ShapingResult
from acsd.shaping.conversation import Prompt
from acsd.spending.sessions import MAX_TRACKED_SESSIONS
from acsd.store.ledger import CallRecord
from acsd.upstream.routing import Route

log = logging.getLogger(__name__)

WARNING_INTERVAL_SECONDS = 600
FINGERPRINT_DEPTHS = (1, 4, 16, 64, 256, 1024)


class CallLog:
    """Logs calls according to `[logging]`, and writes request dumps to `dump_directory`."""

    def __init__(self, dump_directory: Path) -> None:
        self._dump_directory = dump_directory
        self._dumped_config: Config | None = None
        self._warned_at: Lru[str, float] = Lru(MAX_TRACKED_SESSIONS)

    def log_request(self, config: Config, route: Route, body: bytes) -> None:
        if config.logging.log_upstream_route:
            log.info("%a goes to %s at %s", route.model, route.name, route.host)
        # A run's configuration is a copy that shares its `logging` section with the file's.
        is_dumped = self._dumped_config is not None and self._dumped_config.logging is config.logging
        if config.logging.debug_dump_next and not is_dumped and body:
            self._dumped_config = config
            path = self._dump_directory / f"request-{time.time_ns() // 1_000_000}.json"
            try:
                path.write_bytes(body)
                log.info("the request is dumped in %s", path)
            except OSError as error:
                log.error("cannot write %s: %s", path, error.strerror)

    def log_result(self, call: ModelCall, result: ShapingResult, record: CallRecord) -> None:
        cached_percent = 100 * (record.cache_read_tokens or 0) / (record.input_tokens or 1)
        log.info(
            "%d %s %s/%s in=%d%s cached=%s out=%d cost=%s %s=%s %.2fs",
            record.status,
            record.model,
            record.lane,
            sanitize_label(record.session_key) or record.album or "-",
            record.input_tokens,
            "(estimated)" if record.estimated else "",
            "?" if record.cache_read_tokens is None else f"{cached_percent:.0f}%",
            record.output_tokens,
            _format_usd(record.cost_usd),
            "would-save" if record.observed else "saved",
            _format_usd(record.saved_usd),
            record.seconds,
        )
        settings = call.config.logging
        is_low = record.cache_read_tokens is not None and cached_percent < settings.fingerprint_on_cache_rate_below
        if settings.fingerprint_on_every_request or is_low:
            log.info("fingerprint %s", _compute_fingerprint(result.prompt or call.request.conversation.to_prompt()))

    def log_throttled_warning(self, session: str, topic: str, message: str) -> None:
        """Log `message` at most once in WARNING_INTERVAL_SECONDS for each `session` and `topic`."""
        key, now = f"{topic} {session}", time.monotonic()
        if now - (self._warned_at.get(key) or -WARNING_INTERVAL_SECONDS) >= WARNING_INTERVAL_SECONDS:
            self._warned_at.put(key, now)
            log.warning("session %a: %s", session, message.encode("unicode_escape").decode())


def _format_usd(amount: float | None) -> str:
    return "?" if amount is None else f"${amount:.4f}"


def _compute_fingerprint(prompt: Prompt) -> str:
    """Return hashes of increasingly long prefixes of `prompt`. The first that differs locates a change."""
    entries = [message.entry for message in prompt.sent_messages]
    prefixes = {"tools": prompt.preamble.tools, "system": prompt.preamble.system}
    prefixes |= {f"first{depth}": tuple(entries[:depth]) for depth in FINGERPRINT_DEPTHS if depth <= len(entries)}
    return " ".join(
        f"{name}={hashlib.sha256(b''.join(entry.id for entry in prefix)).hexdigest()[:8]}"
        for name, prefix in prefixes.items()
    )
