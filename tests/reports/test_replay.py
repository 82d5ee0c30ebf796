import re
import time

import pytest

from acsd.config.schema import Config
from acsd.reports import transcripts
from acsd.reports.replay import Replay
from tests.support import recordings
from tests.support.messages import MODEL, make_assistant_message, make_session
from tests.support.recordings import format_jsonl, make_codex_record

LONG_SESSION = [*make_session("Port the build.", count=50, tokens=1500)[1:], make_assistant_message("Done.")]
SHORT_SESSION = [*LONG_SESSION[:9], make_assistant_message("Done.")]
WATERLINE_CONFIG = "[waterline]\ntrim_floor_tokens = 8000\n"
PRICE = {"input": 1.0, "cache_read": 0.1, "cache_write": 1.25, "output": 5.0}


@pytest.fixture
def run_replay(tmp_path):
    def replay_files(*files, model=None, ignore_times=False, window=1_000_000, **settings):
        prices = dict.fromkeys([MODEL, "claude-sonnet-4", "claude-opus-6"], PRICE | {"context_window": window})
        config = Config(
            prices=prices, waterline={"trim_floor_tokens": 8000}, runtime={"state_dir": tmp_path / "state"}, **settings
        )
        replay, path = Replay(config, model, ignore_times, time.time()), tmp_path / "log"
        for records in files:
            path.write_text(format_jsonl(records))
            result = replay.replay_recording(transcripts.read_recording(path))
        return result.to_json() | {"notes": " ".join(result.notes)}

    return replay_files


def add_usage(records, sizes, read_sizes=None):
    """Give each Claude Code reply its size. By default it reads the previous prompt, and writes the rest."""
    read_sizes = read_sizes or [min(pair) for pair in zip([0, *sizes], sizes, strict=False)]
    for reply, tokens, read in zip(list_replies(records), sizes, read_sizes, strict=True):
        reply["usage"] = {
            "input_tokens": 0,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": tokens - read,
        }
    return records


def make_codex_log(call_count, start_seconds=0, **metadata):
    records = [make_codex_record("session_meta", **metadata), make_codex_record("turn_context", model=MODEL)]
    for index in range(call_count):
        seconds, usage = start_seconds + index, {"input_tokens": 9000 + index, "cached_input_tokens": 0}
        for role in ("user", "assistant"):
            content = [{"type": "text", "text": f"{role} {index}"}]
            records.append(make_codex_record("response_item", seconds, type="message", role=role, content=content))
        records.append(make_codex_record("event_msg", seconds, type="token_count", info={"last_token_usage": usage}))
    return records


def list_replies(records):
    return [record["message"] for record in records if record["type"] == "assistant"]


async def test_replay_matches_cost_measured_through_daemon(chat, daemon, provider, run_replay):
    daemon.configure(WATERLINE_CONFIG)
    await chat.send_conversation(LONG_SESSION[:-1])
    shaped_requests, trim_count = provider.received[:], (await chat.get_state())["trimCount"]
    provider._cache.clear()
    daemon.configure('mode = "observe"')
    await chat.send_conversation(LONG_SESSION[:-1], "direct")

    def compute_input_cost(calls):
        return sum(
            0.1 * upstream_request.cached + 1.25 * (upstream_request.tokens - upstream_request.cached)
            for upstream_request in calls
        )

    direct_requests, records = (
        provider.received[len(shaped_requests) :],
        recordings.make_claude_code_transcript(LONG_SESSION),
    )
    for reply, upstream_request in zip(list_replies(records), direct_requests, strict=True):
        reply["usage"] = {"input_tokens": upstream_request.tokens}
    report = run_replay(records)
    assert report["direct"]["inputCostUsd"] == pytest.approx(compute_input_cost(direct_requests) / 1e6, rel=0.01)
    assert report["inputCostShare"] == pytest.approx(
        compute_input_cost(shaped_requests) / compute_input_cost(direct_requests), abs=0.03
    )
    assert report["trims"] == pytest.approx(trim_count, abs=1)
    assert report["inputCostShare"] < 0.95


def test_replay_cost_is_equal_for_all_log_formats(run_replay):
    reports = [
        run_replay(make_transcript(LONG_SESSION))
        for make_transcript in (
            recordings.make_chat_transcript,
            recordings.make_claude_code_transcript,
            recordings.make_codex_transcript,
            recordings.make_pi_transcript,
            recordings.make_opencode_transcript,
            recordings.make_gemini_transcript,
        )
    ]
    assert [bool(report.pop("firstCallAt") and report["lastCallAt"]) for report in reports] == [False] + [True] * 5
    reports = [report | {"lastCallAt": None} for report in reports]
    assert reports == [reports[0]] * 6
    assert reports[0]["calls"] == 51


def test_replay_expires_cache_after_pause_unless_times_are_ignored(run_replay):
    records = recordings.make_chat_transcript(SHORT_SESSION, pause=200)
    assert run_replay(records, model="claude-sonnet-4")["direct"]["cacheReadTokens"] == 0
    assert run_replay(records, model="claude-sonnet-4", ignore_times=True)["direct"] == run_replay(records)["direct"]


def test_replay_applies_recorded_1h_ttl_and_its_price(run_replay):
    records = recordings.make_claude_code_transcript(SHORT_SESSION, pause=200)
    list_replies(records)[0]["usage"] = {"cache_creation": {"ephemeral_1h_input_tokens": 1}}
    direct = run_replay(records, model="claude-sonnet-4")["direct"]
    read_tokens, write_tokens = direct["cacheReadTokens"], direct["largestPromptTokens"]
    assert direct["inputCostUsd"] == pytest.approx((0.1 * read_tokens + 2 * write_tokens) / 1e6)


def test_replay_infers_unlogged_tokens_from_recorded_usage(run_replay):
    records, reported_tokens = (
        recordings.make_claude_code_transcript(SHORT_SESSION),
        [20_000, 20_800, 21_600, 22_400, 23_200],
    )
    for reply, tokens in zip(list_replies(records), reported_tokens, strict=True):
        reply["usage"] = {"input_tokens": tokens, "output_tokens": 1000}
    direct = run_replay(records)["direct"]
    assert direct["inputTokens"] == sum(reported_tokens)
    assert direct["cacheReadTokens"] == sum(reported_tokens[:-1])
    assert direct["costUsd"] - direct["inputCostUsd"] == pytest.approx(5 * 1000 * 5 / 1e6)


def test_replay_does_not_trim_bound_reasoning_within_turn(run_replay):
    records = recordings.make_claude_code_transcript(LONG_SESSION)
    list_replies(records)[0]["content"].append({"type": "thinking", "thinking": "", "signature": "x"})
    report = run_replay(records, model="claude-opus-6", keep_alive={"enabled": False})
    assert (report["trims"], report["savedUsd"]) == (0, 0)


def test_replay_stops_when_prompt_exceeds_window(run_replay):
    report = run_replay(recordings.make_chat_transcript(LONG_SESSION), window=12_000)
    assert report["direct"]["largestPromptTokens"] <= 12_000
    assert f"Only the first {report['calls']} of 51 calls" in report["notes"]


def test_replay_counts_calls_copied_by_resumed_session_once(run_replay):
    report = run_replay(
        recordings.make_claude_code_transcript(LONG_SESSION[:8]), recordings.make_claude_code_transcript(SHORT_SESSION)
    )
    assert report["calls"] == 1
    assert "4 calls are counted with an earlier file" in report["notes"]


def test_direct_side_is_recorded_usage_including_misses(run_replay):
    sizes, read_sizes = [20_000, 20_800, 21_600, 22_400, 23_200], [15_000, 20_000, 0, 21_600, 15_000]
    report = run_replay(add_usage(recordings.make_claude_code_transcript(SHORT_SESSION), sizes, read_sizes))
    expected_usd = (0.1 * sum(read_sizes) + 1.25 * (sum(sizes) - sum(read_sizes))) / 1e6
    assert report["direct"]["costUsd"] == report["acsd"]["costUsd"] == pytest.approx(expected_usd)


@pytest.mark.parametrize(("pause", "lever"), [(200, "refreshes"), (1200, "lifetime")])
def test_replay_credits_refreshes_and_long_ttl_for_recorded_misses(run_replay, pause, lever):
    messages = make_session("Port it.", count=30, tokens=20)[1:]
    records = recordings.make_claude_code_transcript(messages, pause=pause)
    for reply in list_replies(add_usage(records, range(100_000, 103_000, 100), [0] * 30)):
        reply["model"] = "claude-sonnet-4"
    report = run_replay(records, keep_alive={"enabled": lever == "refreshes"})
    assert report["savedByLever"][lever] > 0 and bool(report["refreshes"]) == (lever == "refreshes")
    assert report["savedUsd"] == pytest.approx(sum(report["savedByLever"].values()))
    assert 0.5 < report["savedUsd"] / report["direct"]["costUsd"] < 0.92


def test_log_that_starts_midway_claims_no_saving_on_unlogged_history(run_replay):
    records = recordings.make_claude_code_transcript(SHORT_SESSION)[3:]
    report = run_replay(add_usage(records, [150_000, 150_800, 151_600, 152_400], [149_000, 150_000, 150_800, 151_600]))
    assert (report["calls"], report["direct"]["cacheReadTokens"], report["savedUsd"]) == (4, 601_400, 0)


@pytest.mark.parametrize(("metadata", "expected_count"), [({"forked_from_id": "parent"}, 1), ({}, 3)])
def test_codex_fork_counts_only_its_own_calls(run_replay, metadata, expected_count):
    report = run_replay(make_codex_log(2, id="parent"), make_codex_log(3, 500, id="fork", **metadata))
    assert report["calls"] == expected_count


def test_unpriced_model_loses_only_its_own_cost(run_replay):
    records = add_usage(recordings.make_claude_code_transcript(SHORT_SESSION), [9000] * 5)
    list_replies(records)[2]["model"] = "homemade"
    report = run_replay(records)
    assert (report["calls"], report["unpricedCalls"], report["direct"]["inputTokens"]) == (5, 1, 36_000)
    assert "no price is known for the model 'homemade'" in report["notes"]


async def test_log_written_through_acsd_is_left_out(chat, daemon, provider, run_replay):
    daemon.configure(WATERLINE_CONFIG)
    await chat.send_conversation(LONG_SESSION[:-1])
    sizes = [upstream_request.tokens for upstream_request in provider.received]
    # By its usage, which falls at each trim.
    trimmed_records = add_usage(recordings.make_claude_code_transcript(LONG_SESSION), sizes)
    assert run_replay(trimmed_records)["calls"] == 0
    # By the ledger, before any trim.
    records = add_usage(recordings.make_claude_code_transcript(SHORT_SESSION), sizes[:5])
    assert run_replay(records)["calls"] == 5
    timestamp = recordings.format_timestamp(time.time() - recordings.START_TIME)
    assert run_replay([record | {"timestamp": timestamp} for record in records])["calls"] == 0
    # The same fall is the agent's own if its log says so.
    report = run_replay([{"type": "system", "subtype": "microcompact_boundary"}, *trimmed_records])
    assert report["calls"] == 51 and "removed old tool output itself" in report["notes"]


def write_files(directory, texts):
    for name, text in texts.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


async def test_replay_command_reports_valid_files_and_lists_errors(daemon_process, tmp_path):
    daemon_process.configure(WATERLINE_CONFIG)
    files = {
        "good.jsonl": format_jsonl(recordings.make_pi_transcript(LONG_SESSION)).replace("/src", "/[red]\\u001b"),
        "broken.json": "oops\n",
        "empty.jsonl": "",
        "unpriced.json": format_jsonl([{"model": "homemade", "messages": SHORT_SESSION}]),
    }
    write_files(tmp_path, files)
    result = await daemon_process.run_cli("replay", *(str(tmp_path / name) for name in [*files, "absent"]))
    assert result.code == 1
    assert re.search(rf"/\[red]\\x1b +2026-09-2\d +{MODEL} +51 ", result.stdout.decode())
    assert "acsd would have saved $" in result.stdout.decode() and "In total: trims $" in result.stdout.decode()
    corrupt_error, unpriced_error, missing_error = result.stderr.splitlines()
    assert "broken.json, line 1: not JSON" in corrupt_error
    assert "no price is known for the model 'homemade'; choose one with --model" in unpriced_error
    assert "absent: No such file" in missing_error
    assert not daemon_process.state_directory.path.exists()


async def test_bare_replay_finds_each_agents_logs_and_totals_by_project(daemon_process, tmp_path):
    assert "No agent's logs were found" in (await daemon_process.run_cli("replay")).text
    sub_agent_records = [
        r | {"isSidechain": True, "cwd": "/src"} for r in recordings.make_claude_code_transcript(SHORT_SESSION)
    ]
    daemon_process.environ["CODEX_HOME"] = str(tmp_path / "moved")
    files = {
        ".claude/projects/p/s/subagents/agent-1.jsonl": format_jsonl(sub_agent_records),
        ".claude/projects/p/s/subagents/agent-1.meta.json": '{"agentType": "survey"}',
        "moved/archived_sessions/rollout.jsonl": format_jsonl(make_codex_log(2, id="a", cwd="/src")),
        "moved/sessions/rollout.jsonl": format_jsonl(make_codex_log(2, id="b", model_provider="acsd")),
        ".openclaw/agents/main/sessions/s.jsonl.reset.1": format_jsonl(recordings.make_pi_transcript(SHORT_SESSION)),
        ".gemini/tmp/p/chats/session.jsonl": format_jsonl(recordings.make_gemini_transcript(SHORT_SESSION)),
        ".gemini/tmp/p/.project_root": "/other",
    }
    write_files(tmp_path, files)
    result = await daemon_process.run_cli("replay", "--json")
    assert result.code == 0 and len(result.json()["leftOut"]) == 1
    assert {row["project"]: row["calls"] for row in result.json()["projects"]} == {"/src": 12, "/other": 5}
