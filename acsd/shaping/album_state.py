"""The JSON summary of an album that the API and the CLI report."""

from acsd.shaping.album import AlbumMetadata, Step
from acsd.shaping.conversation import MessageState, Preamble, Prompt, sum_tokens
from acsd.shaping.identity import Identity
from acsd.shaping.trimming.policy import find_task_end

AlbumState = dict[str, str | int | None]


def build_album_state(
    identity: Identity, metadata: AlbumMetadata, step: Step | None, prompt: Prompt | None
) -> AlbumState:
    """Return the summary of an album whose head is `step` and `prompt`. Both are None for an empty album."""
    prompt = prompt or Prompt(Preamble(), [])
    sent_messages = prompt.sent_messages
    archived_states = MessageState.ARCHIVED, MessageState.CONDENSED
    archive_end = max(
        [end for end, message in enumerate(sent_messages, 1) if message.state in archived_states], default=0
    )
    archive_tokens = sum_tokens(sent_messages[find_task_end(sent_messages) : archive_end])

    def calibrate_tokens(count: int) -> int:
        return round(count * metadata.tokens_per_count)

    return {
        "lane": identity.lane.value,
        "sessionKey": identity.session_key or None,
        "sessionId": identity.session_id or None,
        "messages": len(sent_messages),
        "stableSystemMessages": len(prompt.preamble.system),
        "waterTotalTokens": calibrate_tokens(prompt.tokens),
        "archiveTokens": calibrate_tokens(archive_tokens),
        "recentTokens": calibrate_tokens(sum_tokens(sent_messages[archive_end:])),
        "trimCount": step.trim_count if step else 0,
        "lastTrimAt": _convert_to_epoch_ms(step.trimmed_at if step else None),
        "createdAt": _convert_to_epoch_ms(metadata.created_at),
        "lastRequestTime": _convert_to_epoch_ms(metadata.used_at if step else None),
    }


def _convert_to_epoch_ms(seconds: float | None) -> int | None:
    return round(seconds * 1000) if seconds else None
