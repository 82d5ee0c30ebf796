"""Keep a prompt within a provider's limits on bytes and images, by archiving its oldest attachments."""

from acsd.shaping.context import ShapingContext
from acsd.shaping.conversation import Prompt, SentMessage
from acsd.shaping.entry import Role
from acsd.shaping.trimming import stubs, user_messages

# Each trim invalidates the cache, so it frees enough space for many more calls.
TARGET_SHARE_OF_LIMIT = 0.5


def count_bytes(prompt: Prompt) -> int:
    return sum(map(len, prompt.preamble.raw_entries)) + sum(len(message.entry.raw) for message in prompt.sent_messages)


def exceeds_size_limits(prompt: Prompt, context: ShapingContext) -> bool:
    """Return whether `prompt` is above `max_prompt_bytes` or `max_image_count`."""
    max_bytes, max_images = context.max_prompt_bytes, context.max_image_count
    return (max_bytes is not None and count_bytes(prompt) > max_bytes) or (
        max_images is not None and _count_attachments(prompt) > max_images
    )


def archive_oldest_attachments(prompt: Prompt, context: ShapingContext) -> list[SentMessage]:
    """Return the messages of `prompt` with attachments archived, oldest first, down to `TARGET_SHARE_OF_LIMIT`.

    The user's newest attachments always stay. Those that the model has not seen yet stay if they fit the limits.
    """
    sent_messages = prompt.sent_messages[:]
    byte_count, image_count = count_bytes(prompt), _count_attachments(prompt)
    newest_indexes = user_messages.find_newest_user_indexes(sent_messages)
    last_turn_index = max((index for index, message in enumerate(sent_messages) if message.is_turn), default=0)
    for index, message in enumerate(prompt.sent_messages):
        share = TARGET_SHARE_OF_LIMIT if index < last_turn_index else 1
        is_over = (context.max_prompt_bytes is not None and byte_count > share * context.max_prompt_bytes) or (
            context.max_image_count is not None and image_count > share * context.max_image_count
        )
        if not is_over:
            break
        if message.entry.attachments and message.entry.role in (Role.USER, Role.RESULT) and index not in newest_indexes:
            sent_messages[index] = archived = stubs.archive_attachments(message, context)
            byte_count -= len(message.entry.raw) - len(archived.entry.raw)
            image_count -= message.entry.attachments - archived.entry.attachments
    return sent_messages


def _count_attachments(prompt: Prompt) -> int:
    return sum(message.entry.attachments for message in prompt.sent_messages)
