"""Each kind of limit permits only its own kind of trim."""

import pytest

from acsd.shaping import plan
from acsd.shaping.album import Album, AlbumMetadata
from acsd.shaping.conversation import Conversation, MessageState, Preamble
from acsd.shaping.identity import Identity
from acsd.shaping.trimming import attachments, decisions
from acsd.shaping.trimming.ceilings import get_client_compaction_tokens, get_known_compaction_tokens
from tests.support.messages import make_assistant_message, make_tool_output, make_user_message
from tests.support.work import make_command_turns, make_context, make_sent_messages, make_source_code, make_tool_turn

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 10_000}}


def shape_prompt(messages, policy="priced", **limits):
    """Return the prompt for a first request with `messages`. `limits` are fields of the shaping context."""
    context = make_context(policy=policy)._replace(**limits)
    conversation = Conversation(Preamble(), [message.entry for message in make_sent_messages(messages)])
    album = Album("a", "chat", Identity(), AlbumMetadata())
    current = plan.extend_prompt(album, album.match_prefix(conversation), conversation, Identity(), context)
    reason = decisions.find_trim_reason(current, context)
    return (decisions.trim_prompt(current, reason, context) if reason else current).prompt


def list_changed_indexes(prompt):
    return [index for index, message in enumerate(prompt.sent_messages) if message.state is not MessageState.FULL]


def make_screenshots(count):
    return [message for index in range(count) for message in make_tool_turn(f"s{index}", "screenshot", [IMAGE])]


@pytest.mark.parametrize("policy", ["priced", "fixed"])
def test_window_hint_archives_only_stale_tool_output(policy):
    history = [
        make_user_message(make_tool_output("contract", 0, 3_000)),
        *make_tool_turn("w", "write", "Done.", path="a.py", content=make_source_code("a", 200)),
        *make_command_turns("a", 30, 400),
    ]
    prompt = shape_prompt(history, policy, window_hint_tokens=2_000)
    assert len(prompt.sent_messages) == len(history) and list_changed_indexes(prompt) == list(range(4, 44, 2))


@pytest.mark.parametrize("limit", [{"max_image_count": 20}, {"max_prompt_bytes": 210_000}])
def test_size_limit_archives_oldest_attachments_with_headroom(limit):
    task = make_user_message([{"type": "text", "text": "Match this design."}, IMAGE])
    assert not list_changed_indexes(shape_prompt([task, *make_screenshots(19)], **limit))
    prompt = shape_prompt([task, *make_screenshots(21)], **limit)
    changed_indexes = list_changed_indexes(prompt)
    assert changed_indexes == list(range(2, changed_indexes[-1] + 1, 2)) and len(changed_indexes) in (12, 13)
    assert "1 attachment(s) here; intact via `acsd recall" in prompt.sent_messages[2].entry.text


def test_archiving_older_user_attachment_keeps_its_text():
    question = make_user_message([{"type": "text", "text": "What is this?"}, IMAGE])
    prompt = shape_prompt([question, make_assistant_message("A cat."), question], max_image_count=1)
    assert list_changed_indexes(prompt) == [0] and prompt.sent_messages[0].entry.text.startswith("What is this?\n")


def test_newest_attachments_over_limit_cause_no_trim():
    history = [make_user_message("Go."), *make_screenshots(3), make_assistant_message("Done.")]
    assert not list_changed_indexes(shape_prompt([*history, make_user_message([IMAGE] * 6)], max_image_count=5))


def test_byte_limit_applies_to_text():
    prompt = shape_prompt([make_user_message("Go."), *make_command_turns("a", 60, 400)], max_prompt_bytes=80_000)
    assert 15_000 < attachments.count_bytes(prompt) < 60_000


@pytest.mark.parametrize(("ceiling", "is_trimmed"), [(None, False), (60_000, False), (23_000, True)])
def test_bound_history_is_trimmed_within_turn_only_at_client_ceiling(ceiling, is_trimmed):
    history = [make_user_message("Go."), *make_command_turns("a", 40, 400)]
    history[1]["reasoning_details"] = [{"type": "reasoning.encrypted", "data": "cipher"}]
    prompt = shape_prompt(history, binds_reasoning=True, known_compaction_tokens=ceiling)
    assert bool(list_changed_indexes(prompt)) is is_trimmed


def test_trim_at_client_ceiling_is_deep_and_keeps_user_messages():
    rules = [make_user_message(make_tool_output("rule", index, 1_000)) for index in range(3)]
    history = [make_user_message("Go.")]
    for index, rule in enumerate(rules):
        history += [make_assistant_message("Done."), rule, *make_command_turns(f"t{index}", 8, 1_500)]
    original_tokens = shape_prompt(history).tokens
    prompt = shape_prompt(history, known_compaction_tokens=original_tokens + 1_000)
    texts = [message.entry.text for message in prompt.sent_messages]
    assert prompt.tokens < 0.3 * original_tokens and all(rule["content"] in texts for rule in rules)


@pytest.mark.parametrize(("observed_tokens", "expected"), [(None, 244_800), (20_000, 244_800), (600_000, 600_000)])
def test_large_observed_ceiling_replaces_default(observed_tokens, expected):
    assert get_known_compaction_tokens("codex", None, observed_tokens) == expected


@pytest.mark.parametrize(
    ("agent", "window_tokens", "expected"),
    [
        ("codex", 1_000_000, 244_800),
        ("codex", None, 244_800),
        ("codex", 100_000, 90_000),
        ("claude-code", 200_000, 167_000),
        ("claude-code", None, None),
        ("", 200_000, None),
    ],
)
def test_client_ceiling_follows_window(agent, window_tokens, expected):
    assert get_client_compaction_tokens(agent, window_tokens) == expected
