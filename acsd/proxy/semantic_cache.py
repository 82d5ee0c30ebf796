"""Runs the semantic tier off the event loop. No call waits for its models to load, or fails if they cannot."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from acsd.config.live import LiveFile
from acsd.config.replies import CacheSettings, SemanticSettings
from acsd.config.schema import Config
from acsd.errors import UserError
from acsd.proxy.call import ModelCall
from acsd.replies import keys, lexical_checks
from acsd.shaping.entry import Role
from acsd.store import replies
from acsd.store.database import Database
from acsd.store.replies import Question

if TYPE_CHECKING:
    from acsd.replies.semantic_matcher import SemanticMatcher

log = logging.getLogger(__name__)

MAX_CANDIDATES = 2_000
MAX_CONCURRENT_SEARCHES = 32  # a further call goes to the provider instead of queueing
RETRY_SECONDS = 600


class _ModelLoader:
    """One attempt to load the models, in the background."""

    def __init__(self, settings: SemanticSettings, config_directory: Path, converted_directory: Path) -> None:
        self.names = settings.embedder, settings.verifier
        self.matcher: SemanticMatcher | None = None
        self.error: str | None = None
        self.started_at = time.monotonic()
        # A daemon thread, so that `acsd stop` does not wait for a download.
        threading.Thread(
            target=self._load_models, args=(settings, config_directory, converted_directory), daemon=True
        ).start()

    def _load_models(self, settings: SemanticSettings, config_directory: Path, converted_directory: Path) -> None:
        try:
            from acsd.replies.semantic_matcher import SemanticMatcher

            self.matcher = SemanticMatcher(settings, config_directory, converted_directory)
        except ImportError as error:
            self.error = f"{error}. Install acsd with its `semantic` extra, then run `acsd restart`."
        except UserError as error:
            self.error = str(error)
        if self.error:
            log.error("the semantic cache is not working: %s", self.error)
        else:
            log.info("the semantic cache has loaded its models")


class SemanticCache:
    """Owns the models and their worker thread."""

    def __init__(self, config: LiveFile[Config], models_directory: Path) -> None:
        self._config, self._models_directory = config, models_directory
        self._loader: _ModelLoader | None = None
        self._worker = ThreadPoolExecutor(1, "semantic")
        self._active_search_count = 0

    def prepare_models(self, settings: CacheSettings) -> _ModelLoader | None:
        """Start loading the models that `settings` names, or release them if the tier is disabled."""
        semantic, loader = settings.semantic, self._loader
        if not (settings.enabled and semantic.enabled):
            self._loader = None
        elif (
            loader is None
            or loader.names != (semantic.embedder, semantic.verifier)
            or (loader.error and time.monotonic() > loader.started_at + RETRY_SECONDS)
        ):
            self._loader = _ModelLoader(semantic, self._config.path.parent, self._models_directory)
        return self._loader

    def get_status(self, config: Config) -> dict[str, str | None]:
        loader = self.prepare_models(config.cache)
        if loader is None or loader.matcher is None:
            state = "off" if loader is None else "failed" if loader.error else "loading"
        else:
            state = "shadow" if config.cache.semantic.shadow or config.mode == "observe" else "serving"
        return {"state": state, "error": loader.error if loader else None}

    async def find_match(
        self, database: Database, call: ModelCall, key_scope: list[str], stored_after: float
    ) -> tuple[Question | None, bytes | None]:
        """Return the question of `call`, to store with its reply, and the key of a stored reply that answers it."""
        loader, message = self.prepare_models(self._config.current.cache), _extract_question(call)
        if not (loader and loader.matcher and message) or self._active_search_count >= MAX_CONCURRENT_SEARCHES:
            return None, None
        matcher, loop = loader.matcher, asyncio.get_running_loop()
        self._active_search_count += 1
        try:
            query = await loop.run_in_executor(self._worker, matcher.embed_query, message)
            if query is None:
                return None, None
            context = keys.compute_context_key(call.request, call.headers, [*key_scope, query.group])
            candidates = await database.run(replies.list_candidates, context, stored_after, MAX_CANDIDATES)
            questions = [(candidate.text, candidate.vector) for candidate in candidates]
            settings = call.config.cache.semantic
            index = await loop.run_in_executor(self._worker, matcher.find_match, query, questions, settings)
            return Question(context, message, query.vector), None if index is None else candidates[index].key
        finally:
            self._active_search_count -= 1

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)


def _extract_question(call: ModelCall) -> str:
    """Return the last message if it is a short, text-only user message and there is no explicit cache key."""
    entries = call.request.conversation.entries
    if not entries or entries[-1].role is not Role.USER or entries[-1].rest or call.headers.get(keys.KEY_HEADER):
        return ""
    return entries[-1].text if len(entries[-1].text) <= lexical_checks.MAX_MESSAGE_CHARS else ""
