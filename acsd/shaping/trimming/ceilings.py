"""The prompt size at which each client compacts its history with its default settings."""

from typing import NamedTuple

# A compaction at a smaller size probably had another cause, such as the client's own count of its whole history.
MIN_OBSERVED_TOKENS = 100_000


class _CompactionRule(NamedTuple):
    """The client compacts at `share` of the window minus `reserved_tokens`."""

    share: float = 1.0
    reserved_tokens: int = 0
    max_window_tokens: int | None = None  # the client uses no more than this of a larger window


# Keyed by `Client.name`. Clients that count their own history are absent, since no trim delays their compaction.
_COMPACTION_RULES = {
    "claude-code": _CompactionRule(reserved_tokens=33_000),
    "codex": _CompactionRule(share=0.9, max_window_tokens=272_000),
    "opencode": _CompactionRule(reserved_tokens=32_000),
    "openclaw": _CompactionRule(reserved_tokens=16_384),
    "pi": _CompactionRule(reserved_tokens=16_384),
    "qwen-code": _CompactionRule(share=0.85),
}


def get_known_compaction_tokens(agent: str, known_window_tokens: int | None, observed_tokens: int | None) -> int | None:
    """Return the size at which `agent` compacts, without relying on a hint. `observed_tokens` is where it last did."""
    if observed_tokens and observed_tokens >= MIN_OBSERVED_TOKENS:
        return observed_tokens
    return get_client_compaction_tokens(agent, known_window_tokens)


def get_client_compaction_tokens(agent: str, window_tokens: int | None) -> int | None:
    """Return the prompt size at which `agent` compacts on a model with `window_tokens`, or None if it is unknown."""
    rule = _COMPACTION_RULES.get(agent)
    windows = [tokens for tokens in (window_tokens, rule and rule.max_window_tokens) if tokens]
    if rule is None or not windows:
        return None
    return max(int(rule.share * min(windows)) - rule.reserved_tokens, min(windows) // 2)
