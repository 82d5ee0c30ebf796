"""Finds the sessions that must be compacted through acsd before they can continue without it.

A client that sees small usage never compacts, so its own history can outgrow the model's context window.
"""

import os
import shlex
import time
from collections.abc import Iterator

from acsd.config.loading import ConfigSources, get_database_path
from acsd.errors import UserError
from acsd.shaping.trimming.ceilings import get_client_compaction_tokens
from acsd.store import windows
from acsd.store.client_histories import ClientHistory, list_trimmed_histories
from acsd.store.connection import StoreError, open_transaction

DEFAULT_WINDOW_TOKENS = 128_000

# For each agent, the command that compacts the session {id}.
COMPACTION_COMMANDS = {
    "claude-code": "claude --resume {id} -p /compact",
    "codex": "codex exec resume -c model_auto_compact_token_limit=1 {id} 'Reply OK.'",
}
_SLASH_COMMANDS = {"gemini-cli": "/compress", "qwen-code": "/compress", "hermes": "/compress"}


def describe_oversized_sessions(since: float = 0, run_id: str | None = None, agent: str | None = None) -> Iterator[str]:
    """Yield a notice for each session that matches the filters and may not fit directly. Raise UserError on failure."""
    config = ConfigSources(os.environ).load_config()
    try:
        with open_transaction(get_database_path(config)) as db:
            histories, learned_windows = list_trimmed_histories(db, since, run_id, agent), windows.load_windows(db)
    except StoreError as error:
        raise UserError(f"cannot read the database: {error}") from None
    for history in histories:
        from acsd.reports.model_lookup import resolve_model_info  # slow to import, and most runs have no trim
        from acsd.upstream.errors import Unit

        listed_tokens = resolve_model_info(history.model, history.upstream, config, time.time()).window_tokens
        learned_tokens = [
            window.tokens
            for key, window in learned_windows.items()
            if window.tokens and f" {history.model} " in key and key.endswith(f" {Unit.TOKENS}")
        ]
        window_tokens = min(learned_tokens, default=listed_tokens or DEFAULT_WINDOW_TOKENS)
        if history.client_tokens > (get_client_compaction_tokens(history.agent, window_tokens) or window_tokens):
            yield _format_notice(history)


def _format_notice(history: ClientHistory) -> str:
    if history.session_key and (template := COMPACTION_COMMANDS.get(history.agent)):
        step = f"run: acsd run -- {template.format(id=shlex.quote(history.session_key))}"
    else:
        step = f"resume it through acsd and enter {_SLASH_COMMANDS.get(history.agent, '/compact')}"
    session = f"session {history.session_key}" if history.session_key else "a session"
    location = f" in {history.project}" if history.project else ""
    return (
        f"the agent's own history of {session}{location} has {history.client_tokens:,} tokens, which may not fit"
        f" the model. Before you continue it without acsd, {step}"
    )
