"""Session names, the resolver, `acsd sessions`, and `acsd usage` by project and agent."""

import gzip
import json
from pathlib import Path

import pytest

from acsd.reports.caches import update_report_caches
from acsd.store import rollups
from tests.support.messages import make_session, make_system_message, make_user_message

UUID = "0198a3f2-7c41-7d02-9b35-5f1e6a2c8d90"
SIMILAR_UUID = "0198a3f2-7c41-7d02-9b35-000000000000"


def make_project_prompt(directory, task):
    return [make_system_message(f"Primary working directory: {directory}\n"), make_user_message(task)]


@pytest.fixture
def list_sessions(run_command):
    async def fetch_sessions(*arguments):
        return (await run_command("sessions", "--json", *arguments))["sessions"]

    return fetch_sessions


@pytest.fixture
def send_in_run(daemon, http_client, provider):
    """A function that sends `messages` as a process of the `acsd run` with `run_id` would."""

    async def send_messages(run_id, messages, headers=None, **run_options):
        parameters = {"upstream": provider.url, **run_options}
        async with http_client.post(
            f"{daemon.url}/admin/runs/{run_id}", params=parameters, headers=daemon.admin_headers
        ) as response:
            url = f"{daemon.url}{(await response.json())['path']}/v1/chat/completions"
        async with http_client.post(url, json={"model": "test-model", "messages": messages}, headers=headers) as reply:
            assert reply.status == 200, await reply.text()

    return send_messages


async def test_every_command_takes_every_name_of_a_session(send_in_run, run_command, list_sessions):
    await send_in_run("r1", make_session("Fix the checkout.", count=1), {"x-session-id": UUID})
    [session] = await list_sessions()
    name, album = session["session"], (await run_command("state", "--json"))["state"]["album"]
    assert len(name) == 8
    assert [row["name"] for row in (await run_command("usage", "--by", "session", "--json"))["rows"]] == [name]
    for value in (name, name[:4], UUID, UUID[:8], "run:r1", album):
        assert (await run_command("usage", "--session", value, "--json"))["total"]["calls"] == 1
        assert (await run_command("state", "--session", value, "--json"))["state"]["album"] == album
        assert (await run_command("explain", "--session", value, "--json"))["session"] == name
        assert (await run_command("show", "--session", value, "--json"))["session"] == name
        assert (await run_command("search", "checkout", "--session", value, "--json"))["hits"][0]["session"] == name
        assert (await run_command("forget", "--dry-run", "--session", value, "--json"))["albums"] == 1


@pytest.mark.parametrize("command", ["usage", "state", "explain", "show", "statusline", "reset", "forget"])
async def test_unknown_or_ambiguous_name_is_an_error(chat, run_command, command):
    for key in (UUID, SIMILAR_UUID):
        await chat.send_request(make_session(f"Work on {key}.", count=0), key)
    assert "There is no session 'nobody'" in await run_command(command, "--session", "nobody", code=1)
    assert "is ambiguous; it matches 2" in await run_command(command, "--session", UUID[:8], code=1)


async def test_exact_name_wins_over_prefix(chat, run_command):
    for key in ("build", "build-2"):
        await chat.send_request(make_session(f"Work on {key}.", count=0), key)
    assert (await run_command("usage", "--session", "build", "--json"))["total"]["calls"] == 1


async def test_session_includes_sub_agents_resumes_and_resets(send_in_run, run_command, list_sessions):
    messages = make_session("Port the build.", count=2)
    await send_in_run("r1", messages[:4], {"x-session-id": "root"})
    await send_in_run("r1", make_session("Child.", "c", 0), {"x-session-id": "c1", "x-parent-session-id": "root"})
    await send_in_run("r1", make_session("Nested.", "n", 0), {"x-session-id": "c2", "x-parent-session-id": "c1"})
    await send_in_run("r1", make_session("Own key.", "k", 0), {"x-session-key": "agent:main:subagent:7"})
    await run_command("reset", "--session", "root")
    await send_in_run("r2", messages, {"x-session-id": "root"})
    [session] = await list_sessions()
    total = (await run_command("usage", "--json"))["total"]
    assert [session[key] for key in ("session", "title", "calls", "subAgents")] == ["root", "Port the build.", 5, 3]
    assert session["costUsd"] == pytest.approx(total["costUsd"])
    for value, call_count in (("root", 5), ("run:r1", 4), ("run:r2", 1), ("c2", 1), ("agent:main:subagent:7", 1)):
        assert (await run_command("usage", "--session", value, "--json"))["total"]["calls"] == call_count


async def test_conversations_without_ids_are_one_session_only_within_a_run(chat, send_in_run, list_sessions):
    messages = make_session("Port the build.", count=2)
    await send_in_run("r1", messages[:4])
    await send_in_run("r1", [make_user_message("Write a commit message.")])
    [first] = await list_sessions()
    await send_in_run("r2", messages)
    for task in ("One question.", "Another question."):
        await chat.send_request([make_user_message(task)], None)
    sessions = await list_sessions()
    assert [(row["title"], row["calls"]) for row in sessions] == [
        ("Another question.", 1),
        ("One question.", 1),
        ("Port the build.", 3),
    ]
    assert sessions[-1]["session"] == first["session"]


async def test_sessions_and_usage_split_by_project_and_agent(agent, run_command, list_sessions):
    for key, directory, client, task in (
        ("a", "/src/shop", "claude-cli/2.1", "Fix the checkout. " * 200),
        ("b", "/src/shop", "codex_exec/0.1", "Add coupons."),
        ("c", "/src/blog", "codex_exec/0.1", "Write the feed \x1b[2J."),
    ):
        await agent.send_request(make_project_prompt(directory, task), key, headers={"user-agent": client}, stream=True)
    for arguments, expected in (
        ([], "cba"),
        (["--sort", "name"], "abc"),
        (["--sort", "cost", "--limit", "1"], "a"),
        (["--project", "SHOP"], "ba"),
        (["--agent", "codex", "--project", "/src/shop/"], "b"),
        (["coupons"], "b"),
        (["blog"], "c"),
    ):
        assert "".join(row["session"] for row in await list_sessions(*arguments)) == expected
    costs = {row["session"]: row["costUsd"] for row in await list_sessions()}
    for by, expected in (
        ("project", {"/src/shop": costs["a"] + costs["b"], "/src/blog": costs["c"]}),
        ("agent", {"claude-code": costs["a"], "codex": costs["b"] + costs["c"]}),
    ):
        rows = (await run_command("usage", "--by", by, "--json"))["rows"]
        assert {row["name"]: row["costUsd"] for row in rows} == pytest.approx(expected)
    assert "Write the feed \\x1b[2J." in await run_command("sessions")


@pytest.mark.parametrize("command", ["show", "state", "explain"])
async def test_default_session_is_the_latest_of_the_directory(chat, run_command, tmp_path, monkeypatch, command):
    (tmp_path / "shop" / "src").mkdir(parents=True)
    for key, name in (("old", "shop"), ("new", "shop"), ("gone", "shop"), ("other", "shopping")):
        await chat.send_request(make_project_prompt(tmp_path / name, f"Task {key}."), key)
    await run_command("forget", "--session", "gone")
    for directory, expected in (("shop", "new"), ("shop/src", "new"), (".", "other")):
        monkeypatch.chdir(tmp_path / directory)
        assert f"Using session {expected};" in await run_command(command)
    assert json.loads((await chat.daemon.run_cli(command, "--json")).text)["session"] == "other"  # with stderr


async def test_title_is_redacted_and_deleted_with_its_session(chat, daemon, run_command, list_sessions):
    await chat.send_request([make_user_message("Rotate the zebra key sk-proj-A1b2C3d4E5f6G7h8I9j0 today.")])
    await update_report_caches(daemon.services.databases)
    assert [row["title"] for row in daemon.query_rows("SELECT title FROM album_titles")] == [
        (await list_sessions())[0]["title"]
    ]
    assert (await list_sessions("zebra"))[0]["title"] == "Rotate the zebra key [redacted] today."
    await run_command("forget", "--session", "one")
    assert [(row["title"], row["calls"]) for row in await list_sessions()] == [("", 1)]
    assert not [path for path in daemon.state_directory.path.iterdir() if b"zebra" in path.read_bytes()]


async def test_ephemeral_run_is_listed_without_a_title(send_in_run, daemon, list_sessions):
    await send_in_run("r1", [make_user_message("A private matter.")], ephemeral="1")
    await update_report_caches(daemon.services.databases)
    assert [(row["title"], row["calls"]) for row in await list_sessions()] == [("", 1)]


async def test_cached_sums_equal_uncached_sums(chat, daemon, run_command, get_admin_json, backdate_calls, monkeypatch):
    for number in range(4):
        await chat.send_conversation(make_session(f"Task {number}.", count=2), f"s{number % 2}")
        backdate_calls(40_000)
    times = [row["started_at"] for row in daemon.query_rows("SELECT started_at FROM calls")]

    async def fetch_reports():
        reports = [await run_command("sessions", "--json"), await get_admin_json("overview", period="7d")]
        reports += [await get_admin_json("usage", by="session", since=str(since)) for since in (0, times[4])]
        return json.loads(json.dumps(reports), parse_float=lambda text: round(float(text), 9))

    expected = await fetch_reports()
    assert expected[-1]["total"]["calls"] == 8
    monkeypatch.setattr(rollups, "BATCH_CALL_COUNT", 5)
    await update_report_caches(daemon.services.databases)
    assert daemon.query_rows("SELECT sum(calls) AS count FROM call_rollups") == [{"count": 10}]
    assert await fetch_reports() == expected
    backdate_calls(30 * 86_400)
    assert (await get_admin_json("overview", period="7d"))["totals"]["calls"] == 0


async def test_savings_by_lever_add_up_to_the_net_saving(chat, daemon, run_command):
    daemon.configure('[waterline]\npolicy = "fixed"\ntrim_trigger_tokens = 8000\n')
    await chat.send_conversation(make_session("Port the build.", count=30, tokens=600))
    total = (await run_command("usage", "--json"))["total"]
    assert sum(total["savedByLever"].values()) == pytest.approx(total["savedUsd"]) != 0
    assert "Net saving by lever: " in await run_command("usage")


async def test_format_5_sessions_are_listed_without_a_daemon(daemon, list_sessions):
    await daemon.stop()
    database_bytes = gzip.decompress((Path(__file__).parent.parent / "store/formats/5.db.gz").read_bytes())
    (daemon.state_directory.path / "acsd.db").write_bytes(database_bytes)
    titles = {row["session"]: row["title"] for row in await list_sessions()}
    await daemon.start()
    assert titles.items() > dict.fromkeys(["chat", "messages", "responses"], "Build.").items()
