"""Automatic recall. A retriever that is slow or fails is skipped, and the call continues without it."""

import asyncio
import logging
import threading
import time
from collections import Counter
from concurrent.futures import Future
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import aiohttp

from acsd.config.recall import RecallSettings
from acsd.errors import UserError
from acsd.faults import Faults
from acsd.history.indexer import Indexer
from acsd.proxy.call import ModelCall
from acsd.recall import query, reminder
from acsd.recall.redaction import redact_secrets
from acsd.recall.reminder import Snippet, Visibility
from acsd.shaping import compaction
from acsd.shaping.album import Album, Match
from acsd.shaping.trimming import markup
from acsd.store import search_index
from acsd.wire import codec
from acsd.wire.codec import Json

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "acsd.retrievers"
MAX_RESPONSE_BYTES = 1 << 20
MAX_CONSECUTIVE_FAILURES, COOLDOWN_SECONDS = 3, 60


class AutoRecall:
    """Retrieves archived text that is relevant to the newest user message."""

    def __init__(self, indexer: Indexer, session: aiohttp.ClientSession, faults: Faults) -> None:
        self._indexer, self._session, self._faults = indexer, session, faults
        self._failure_counts: Counter[str | None] = Counter()  # consecutive, by retriever
        self._failed_at = 0.0

    async def retrieve_reminder(self, call: ModelCall, album: Album, match: Match) -> str:
        """Return the text to append to the last message of `call`, which is the user's, or "" if there is none."""
        settings = call.config.recall
        if call.is_observed or self._is_in_cooldown(settings.retriever):
            return ""
        try:
            async with asyncio.timeout(settings.timeout_ms / 1000):
                return await self._build_reminder(call, album, match, settings)
        except Exception as error:
            self._faults["recall"] += 1
            self._failure_counts[settings.retriever] += 1
            self._failed_at = time.monotonic()
            # A plugin's or library's error may quote the conversation, or a URL that contains a key.
            reason = error if isinstance(error, UserError) else type(error).__name__
            log.warning("automatic recall was skipped: %s", reason)
            return ""

    def _is_in_cooldown(self, retriever: str | None) -> bool:
        return (
            self._failure_counts[retriever] >= MAX_CONSECUTIVE_FAILURES
            and time.monotonic() - self._failed_at < COOLDOWN_SECONDS
        )

    async def _build_reminder(self, call: ModelCall, album: Album, match: Match, settings: RecallSettings) -> str:
        conversation = call.request.conversation
        if match.depth == len(conversation.entries) or compaction.is_summary_request(conversation):
            return ""
        if not (user_text := reminder.extract_user_text(conversation.entries[-1])):
            return ""
        visibility = reminder.compute_visibility(match, conversation)
        if settings.retriever:
            identity = call.identity
            payload = {
                "query": user_text,
                "session": identity.session_key,
                "album": album.id,
                "credential": identity.credential,
            }
            snippets = await self._query_retriever(settings.retriever, payload | {"limit": settings.max_snippets})
        else:
            snippets = await self._search_index(user_text, album, visibility, settings)
        del self._failure_counts[settings.retriever]
        return reminder.format_reminder(snippets, visibility, settings.max_snippets, settings.snippet_chars)

    async def _search_index(
        self, user_text: str, album: Album, visibility: Visibility, settings: RecallSettings
    ) -> list[Snippet]:
        is_credential_scope = settings.scope == "credential"
        if not (is_credential_scope or visibility.hidden_ids):
            return []

        def is_eligible(album_id: str, message: bytes) -> bool:
            return message in visibility.hidden_ids if album_id == album.id else message not in visibility.visible_ids

        owner = album.identity.credential if is_credential_scope else album.id
        keywords, limit = (
            query.extract_keywords(user_text),
            2 * settings.max_snippets,
        )  # some may have been recalled before
        hits = await self._indexer.run_query(
            search_index.find_related_passages, keywords, owner, is_eligible, limit, settings.snippet_chars
        )
        return [
            Snippet(f"{hit.role}, line {hit.line} of {hit.message.hex()[: markup.RECALL_ID_CHARS]}", hit.text)
            for hit in hits
        ]

    async def _query_retriever(self, retriever: str, payload: Json) -> list[Snippet]:
        is_url = retriever.startswith(("http://", "https://"))
        items = await (self._post_query(retriever, payload) if is_url else _call_plugin(retriever, payload))
        if not isinstance(items, list) or not all(isinstance(codec.get_value(item, "text"), str) for item in items):
            raise UserError("the retriever must return a list of objects, each with a `text`")
        return [Snippet(codec.get_text(item, "source") or "retriever", redact_secrets(item["text"])) for item in items]

    async def _post_query(self, url: str, payload: Json) -> Any:
        headers = {"content-type": "application/json"}
        request = self._session.post(url, data=codec.dumps(payload), headers=headers, allow_redirects=False)
        async with request as response:
            if response.status != 200:
                raise UserError(f"the retriever responded with status {response.status}")
            body = b""
            async for chunk in response.content.iter_any():
                if len(body := body + chunk) > MAX_RESPONSE_BYTES:
                    raise UserError(f"the retriever's response exceeds {MAX_RESPONSE_BYTES >> 20} MiB")
        return codec.loads(body)


async def _call_plugin(name: str, payload: Json) -> Any:
    """Call the plugin on its own daemon thread, so that a hang neither exhausts a thread pool nor blocks exit."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run_plugin() -> None:
        try:
            future.set_result(_load_plugin(name)(payload))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_plugin, daemon=True).start()
    return await asyncio.wrap_future(future)


@cache
def _load_plugin(name: str) -> Any:
    for entry_point in entry_points(group=ENTRY_POINT_GROUP, name=name):
        return entry_point.load()
    raise UserError(f"recall.retriever is neither an http(s) URL nor an entry point in the group {ENTRY_POINT_GROUP}")
