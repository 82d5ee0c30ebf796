import gzip
import json
import sqlite3
from contextlib import closing

import pytest

from acsd.errors import UserError
from acsd.reports import transcripts
from acsd.reports.transcripts.json_file import zstd
from acsd.spending.prices import Usage
from tests.support import recordings
from tests.support.messages import (
    MODEL,
    SUMMARY_PREFIX,
    make_assistant_message,
    make_tool_call,
    make_tool_result,
    make_user_message,
)
from tests.support.recordings import format_jsonl, make_claude_record, make_codex_record

MESSAGES = [
    make_user_message("Fix the 构建.\u2028Now."),
    make_tool_call("a", "b") | {"content": "Looking."},
    make_tool_result("a", "first"),
    make_tool_result("b", "second"),
    make_assistant_message("Done."),
    make_user_message("Thanks."),
    make_assistant_message("Any time."),
]
TRANSCRIPT_FACTORIES = [
    recordings.make_claude_code_transcript,
    recordings.make_codex_transcript,
    recordings.make_pi_transcript,
    recordings.make_opencode_transcript,
    recordings.make_gemini_transcript,
    recordings.make_chat_transcript,
]


@pytest.fixture
def parse_log(tmp_path):
    def parse_log(content):
        path = tmp_path / "session.jsonl"
        content = format_jsonl(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return transcripts.read_recording(path)

    return parse_log


def get_prompt(turn):
    messages, node = [], turn.reply.parent
    while node:
        messages.insert(0, node.message)
        node = node.parent
    return messages


def get_prompt_texts(turn):
    return [message["content"] for message in get_prompt(turn)]


@pytest.mark.parametrize("make_transcript", TRANSCRIPT_FACTORIES)
@pytest.mark.parametrize(
    "encode_text",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: zstd.compress(text[:50].encode()) + zstd.compress(text[50:].encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: "\n".join(
            json.dumps(json.loads(line), indent=1, ensure_ascii=False) for line in text.splitlines()
        ),
    ],
    ids=["plain", "gzip", "zstd", "windows", "indented"],
)
def test_all_formats_and_encodings_yield_equal_turns(parse_log, make_transcript, encode_text):
    turns = parse_log(encode_text(format_jsonl(make_transcript(MESSAGES, pause=10)))).turns
    assert list(map(get_prompt, turns)) == [MESSAGES[:1], MESSAGES[:4], MESSAGES[:6]]
    assert [turn.reply.timestamp - turns[0].reply.timestamp for turn in turns] == [0, 30, 50]
    assert {turn.model for turn in turns} == {MODEL}


@pytest.mark.parametrize("content", [json.dumps(MESSAGES), format_jsonl(MESSAGES)])
def test_chat_parser_accepts_messages_without_request_body(parse_log, content):
    assert get_prompt(parse_log(content).turns[-1]) == MESSAGES[:6]


def test_claude_code_parser_orders_parallel_tool_results(parse_log):
    def make_tool_use_blocks(name):
        return [{"type": "tool_use", "id": name, "name": "bash", "input": {}}]

    def make_result_blocks(name):
        return [{"type": "tool_result", "tool_use_id": name, "content": [{"type": "text", "text": name}]}]

    records = [
        make_claude_record("1", None, "user", "Go."),
        make_claude_record("2", "1", "assistant", make_tool_use_blocks("a"), reply="m1"),
        make_claude_record("3", "2", "user", make_result_blocks("a")),
        make_claude_record("4", "2", "assistant", make_tool_use_blocks("b"), reply="m1"),
        make_claude_record("5", "4", "user", make_result_blocks("b")),
        make_claude_record("6", "3", "progress"),
        make_claude_record("7", "6", "user", "And hurry."),
        make_claude_record("8", "7", "assistant", "Done.", reply="m2"),
    ]
    records[-1]["message"]["usage"] = {
        "input_tokens": 3,
        "cache_read_input_tokens": 900,
        "cache_creation_input_tokens": 97,
    }
    first, second = parse_log(records + records[:3]).turns
    assert [tool_call["id"] for tool_call in first.reply.message["tool_calls"]] == ["a", "b"]
    assert (get_prompt_texts(second), second.usage.input) == (["Go.", None, "a", "b", "And hurry."], 1000)


def test_claude_code_parser_handles_rewinds_compaction_and_sub_agents(parse_log):
    error = make_claude_record("e", "4", "assistant", "API error", reply="none")
    error["message"]["model"] = "<synthetic>"
    turns = parse_log(
        [
            make_claude_record("1", None, "user", "Go."),
            make_claude_record("2", "1", "assistant", "One.", reply="m1"),
            make_claude_record("2a", "2", "system", subtype="turn_duration"),
            make_claude_record("3", "2a", "user", "Left."),
            make_claude_record("s1", None, "user", "Survey.", isSidechain=True),
            make_claude_record("s2", "s1", "assistant", "Surveyed.", reply="m2", isSidechain=True),
            make_claude_record("4", "3", "assistant", "Two.", reply="m3"),
            error,
            make_claude_record("5", "2a", "user", "Right."),
            make_claude_record("6", "5", "assistant", "Three.", reply="m4"),
            make_claude_record("7", None, "system", subtype="compact_boundary", compactMetadata={"trigger": "manual"}),
            make_claude_record("8", "7", "user", "In short.", isCompactSummary=True),
            make_claude_record("9", "8", "assistant", "Four.", reply="m5"),
        ]
    ).turns
    assert list(map(get_prompt_texts, turns)) == [
        ["Go."],
        ["Survey."],
        ["Go.", "One.", "Left."],
        ["Go.", "One.", "Right."],
        ["In short."],
    ]
    assert [bool(turn.thread) for turn in turns] == [False, True, False, False, False]
    assert turns[-1].reply.parent.is_manual_summary


def test_codex_parser_handles_usage_rollback_and_compaction(parse_log):
    def make_item(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    def make_usage_record(tokens):
        info = {"total_token_usage": {"input_tokens": tokens}, "last_token_usage": {"input_tokens": tokens}}
        return make_codex_record("event_msg", type="token_count", info=info)

    turns = parse_log(
        [
            make_codex_record("session_meta", base_instructions={"text": "Be careful."}),
            make_codex_record("event_msg", type="token_count", info=None),
            make_codex_record("response_item", **make_item("user", "Go.")),
            make_codex_record("response_item", type="reasoning", encrypted_content="x"),
            make_codex_record(
                "response_item", type="custom_tool_call", call_id="a", name="apply_patch", input="*** Patch"
            ),
            make_usage_record(500),
            make_codex_record("response_item", type="custom_tool_call_output", call_id="a", output="ok"),
            make_codex_record("response_item", type="reasoning"),
            make_usage_record(500),
            make_codex_record("response_item", **make_item("assistant", "Patched.")),
            make_usage_record(600),
            make_codex_record("response_item", **make_item("user", "Left.")),
            make_codex_record("event_msg", type="thread_rolled_back", num_turns=1),
            make_codex_record("response_item", **make_item("user", "Right.")),
            make_codex_record("response_item", **make_item("assistant", "Turned.")),
            make_codex_record(
                "compacted", message="", replacement_history=[make_item("user", "Go."), make_item("assistant", "Kept.")]
            ),
            make_codex_record("response_item", **make_item("assistant", "On.")),
        ]
    ).turns
    assert [turn.usage and turn.usage.input for turn in turns] == [500, 600, None, None]
    assert turns[0].reply.message["tool_calls"][0]["function"]["arguments"] == '{"input":"*** Patch"}'
    assert get_prompt_texts(turns[2]) == ["Be careful.", "Go.", None, "ok", "Patched.", "Right."]
    assert get_prompt_texts(turns[3]) == ["Be careful.", "Go.", "Kept."]


def test_codex_parser_excludes_turns_copied_from_parent_agent(parse_log):
    parent_records = recordings.make_codex_transcript(MESSAGES[:4])
    task = make_codex_record("response_item", type="agent_message", content=[{"type": "input_text", "text": "Count."}])
    session_record = make_codex_record(
        "session_meta", id="child", subagent_history_start_ordinal=1 + len(parent_records)
    )
    records = [
        session_record,
        *parent_records,
        task,
        recordings.make_codex_transcript([make_assistant_message("Eleven.")])[-1],
    ]
    [turn] = parse_log([record | {"ordinal": number} for number, record in enumerate(records)]).turns
    assert get_prompt(turn) == [*MESSAGES[:4], make_user_message("Count.")]


@pytest.mark.parametrize("version", [1, 3])
def test_pi_parser_keeps_retained_messages_after_each_summary(parse_log, version):
    records = recordings.make_pi_transcript(
        [
            *MESSAGES,
            make_user_message("-"),
            make_user_message("More."),
            make_assistant_message("Sure."),
            make_user_message("-"),
            make_assistant_message("Last."),
        ]
    )
    for index, retained_index in ((7, 4), (10, 6)):
        retained_fields = (
            {"firstKeptEntryId": f"e{retained_index}"} if version > 1 else {"firstKeptEntryIndex": retained_index + 1}
        )
        records[index + 1] |= {"type": "compaction", "summary": "So far.", **retained_fields}
    if version == 1:
        records = [{key: value for key, value in record.items() if key not in ("id", "parentId")} for record in records]
    turns, summary = parse_log(records).turns, f"{SUMMARY_PREFIX}\n\nSo far."
    assert get_prompt_texts(turns[-2]) == [summary, "Done.", "Thanks.", "Any time.", "More."]
    assert get_prompt_texts(turns[-1]) == [summary, "Any time.", "More.", "Sure."]


def test_pi_parser_follows_branches_and_skips_failed_replies(parse_log):
    records = recordings.make_pi_transcript(
        [
            make_user_message("Go."),
            make_assistant_message("One."),
            make_user_message("Left."),
            make_assistant_message("Broken"),
            make_user_message("Right."),
            make_assistant_message("Two."),
        ]
    )
    records[4]["message"]["stopReason"] = "error"
    records[5]["parentId"] = "e1"
    assert list(map(get_prompt_texts, parse_log(records).turns)) == [["Go."], ["Go.", "One.", "Right."]]


def test_unknown_message_kind_adds_one_note(parse_log):
    unknown_records = [make_codex_record("response_item", type="novelty")] * 2
    assert parse_log(recordings.make_codex_transcript(MESSAGES) + unknown_records).notes == [
        "Messages of the unknown kind 'novelty' were skipped."
    ]


def test_codex_parser_knows_server_tools_and_tool_search(parse_log):
    items = [
        {"type": "web_search_call", "action": {"query": "tides"}},
        {"type": "tool_search_call", "call_id": "t", "arguments": {"query": "mail"}},
        {"type": "tool_search_output", "call_id": "t", "tools": [{"name": "send"}]},
        {"type": "configuration_update"},
        {"type": "image_generation_call", "result": "AAAA"},
    ]
    records = recordings.make_codex_transcript(MESSAGES[:1]) + [make_codex_record("response_item", **i) for i in items]
    recording = parse_log(records)
    assert not recording.notes and get_prompt_texts(recording.turns[1])[1:] == [None, '[{"name":"send"}]']


def test_pi_parser_skips_mirror_rows_of_openclaw(parse_log):
    records = recordings.make_pi_transcript([*MESSAGES[:5], MESSAGES[4], *MESSAGES[5:]])
    records[6]["message"] |= {"provider": "openclaw", "model": "delivery-mirror"}
    assert list(map(get_prompt, parse_log(records).turns)) == [MESSAGES[:1], MESSAGES[:4], MESSAGES[:6]]


def test_gemini_parser_follows_rewinds_and_removals_and_reads_usage(parse_log):
    texts = ["Go.", "One.", "Left.", "Two.", "Right.", "Three.", "More.", "Four."]
    make_functions = [make_user_message, make_assistant_message] * 4
    records = recordings.make_gemini_transcript([make(text) for make, text in zip(make_functions, texts, strict=True)])
    records[2]["tokens"] = {"input": 900, "output": 5, "thoughts": 20, "cached": 400}
    records[13:13] = [{"$patch": {"removeIds": ["m0"]}}]
    records[9:9] = [{"$rewindTo": "m2"}]
    turns = parse_log(records).turns
    assert list(map(get_prompt_texts, turns[2:])) == [["Go.", "One.", "Right."], ["One.", "Right.", "Three.", "More."]]
    assert turns[0].usage == Usage(900, 25, 400)


def test_opencode_database_yields_sessions_of_both_versions(tmp_path):
    [export], path = recordings.make_opencode_transcript(MESSAGES), tmp_path / "opencode.db"
    tool = {"type": "tool", "id": "a", "name": "bash", "state": {"input": {}, "content": [{"text": "built"}]}}
    reply = {"model": {"id": MODEL}, "tokens": {"input": 5, "output": 1, "reasoning": 2, "cache": {"read": 90}}}
    rows = [("user", {"text": "Go."}), ("assistant", reply | {"content": [tool]}), ("assistant", reply), ("idle", {})]
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript(
            """CREATE TABLE session AS SELECT 'one' AS id, '/first' AS directory, 0 AS time_created;
               CREATE TABLE session_v2 AS SELECT 'two' AS id, '/second' AS directory, 0 AS time_created;
               CREATE TABLE message (id, session_id, time_created, data);
               CREATE TABLE part (id INTEGER PRIMARY KEY, session_id, message_id, data);
               CREATE TABLE session_message (seq INTEGER PRIMARY KEY, session_id, type, data);"""
        )
        for key, message in enumerate(export["messages"]):
            db.execute("INSERT INTO message VALUES (?, 'one', 0, ?)", (key, json.dumps(message["info"])))
            db.executemany(
                "INSERT INTO part VALUES (NULL, 'one', ?, ?)", [(key, json.dumps(p)) for p in message["parts"]]
            )
        db.executemany("INSERT INTO session_message VALUES (NULL, 'two', ?, ?)", [(k, json.dumps(d)) for k, d in rows])
    first, second = transcripts.read_recordings(path)
    assert (first.project, get_prompt(first.turns[-1])) == ("/first", MESSAGES[:6])
    assert (second.project, get_prompt_texts(second.turns[-1])) == ("/second", ["Go.", None, "built"])
    assert second.turns[-1].usage == Usage(95, 3, 90)


@pytest.mark.parametrize("make_transcript", TRANSCRIPT_FACTORIES[:3])
@pytest.mark.parametrize(
    "damage", [b'{"type":"cut","text":"caf\xc3\n', b'{"type":"cut","a":{"b":[', b"[1]\n", b"\0" * 99 + b"oops\n"]
)
@pytest.mark.parametrize("line_index", [0, 4, 99])
def test_corrupt_line_is_skipped_with_note(parse_log, make_transcript, damage, line_index):
    lines = format_jsonl(make_transcript(MESSAGES)).encode().splitlines(keepends=True)
    recording = parse_log(b"".join([*lines[:line_index], damage, *lines[line_index:]]))
    assert list(map(get_prompt, recording.turns)) == [MESSAGES[:1], MESSAGES[:4], MESSAGES[:6]]
    assert recording.notes == [f"Corrupt or incomplete lines were skipped: {min(line_index, len(lines)) + 1}."]


@pytest.mark.parametrize("make_transcript", TRANSCRIPT_FACTORIES[:3])
def test_lost_record_does_not_detach_later_history(parse_log, make_transcript):
    records = [record for record in make_transcript(MESSAGES) if "Done." not in json.dumps(record)]
    assert get_prompt(parse_log(records).turns[-1]) == [*MESSAGES[:4], MESSAGES[5]]


ANTHROPIC_MESSAGES = [make_user_message("Go."), {"role": "assistant", "content": [{"type": "tool_use", "id": "a"}]}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n "messages": [\n  {"role": "user"},,\n ]\n}', "line 3: not JSON"),
        ('{"messages": [{"role": "user"}, 7]}', r"`messages\[1\]` must be an object"),
        ('{"messages": [{"role": "user"}], "times": [1, 2]}', "`times` must contain"),
        ('[{"role": "Assistant"}]', "has the role 'Assistant'"),
        (json.dumps(ANTHROPIC_MESSAGES), "Anthropic's Messages API format"),
        (format_jsonl([MESSAGES, MESSAGES]), "line 2: a second conversation"),
        ("[" * 100_000, "line 1: not JSON"),
        (gzip.compress(b"{}")[:10], "cannot read"),
        ('{"name": "package"}', "is not a session log"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_invalid_file_error_gives_line_and_reason(parse_log, content, message):
    with pytest.raises(UserError, match=message):
        parse_log(content)
