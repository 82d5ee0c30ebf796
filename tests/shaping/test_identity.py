"""Identification of a request's credential, session and lane."""

import base64
import json

import pytest

from acsd.config import schema
from acsd.shaping.conversation import Conversation, Preamble
from acsd.shaping.entry import Entry, Role
from acsd.shaping.identity import identify_request, parse_session_store
from tests.support.daemon import LOW_TRIGGER_CONFIG
from tests.support.messages import make_session, make_system_message, make_tool_turns, make_user_message

UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"


def identify_headers(headers, user="", text="Hello.", store=None, **settings):
    conversation = Conversation(Preamble(), [Entry(Role.USER, b"", text)])
    return identify_request(headers, conversation, user, schema.IdentitySettings(**settings), store or {})


def test_session_key_follows_id_precedence():
    names = ["x-openclaw-session-key", "x-session-key", "x-openclaw-session-id", "session_id", "x-session-id"]
    names += ["x-session-affinity", "x-claude-code-session-id", "x-litellm-session-id"]
    for first in range(len(names)):
        assert identify_headers({name: name for name in [*names[first:], "x-team"]}, "pat").session_key == names[first]
    assert identify_headers({"x-team": "blue"}, "pat", prefer_headers=["X-Team"]).session_key == "pat"
    assert identify_headers({"x-team": "blue"}, prefer_headers=["X-Team"]).session_key == "blue"
    assert identify_headers({"x-team": "blue"}).is_anonymous


@pytest.mark.parametrize(
    ("headers", "lane", "key", "task"),
    [
        ({"x-session-key": "agent:main:subagent:7"}, "sub", "agent:main:subagent:7", ""),
        ({"x-session-key": "subagent:7", "x-acs-lane": "MAIN"}, "main", "subagent:7", ""),
        ({"x-session-key": "s", "x-acs-lane": "Task"}, "task", "s", ""),
        ({"x-session-key": "s", "x-task-id": "t"}, "sub", "s", "t"),
        ({"x-session-key": "s", "x-acs-task-id": "main"}, "main", "s", ""),
        ({"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}, "sub", "s", "a"),
        ({"session-id": "s", "thread-id": "s"}, "main", "s", ""),
        ({"session-id": "s", "thread-id": "t", "x-codex-parent-thread-id": "s"}, "sub", "s", "t"),
        ({"x-session-id": "child", "x-parent-session-id": "s"}, "sub", "s", "child"),
        ({"session_id": f"{UUID}:3"}, "main", UUID, ""),
    ],
)
def test_headers_determine_lane_key_and_task(headers, lane, key, task):
    identity = identify_headers(headers)
    assert (identity.lane, identity.session_key, identity.task_id) == (lane, key, task)


def test_identity_is_parsed_from_body():
    assert identify_headers({}, json.dumps({"device_id": "d", "session_id": UUID})).session_key == UUID
    assert (
        identify_headers(
            {}, text=f"Hi.\n\nRuntime: agent=main | session=agent:main:main | sessionId={UUID} | os=x"
        ).session_key
        == UUID
    )
    assert identify_headers({}, text="[Subagent Context] Find the file.").lane == "sub"


def test_credential_is_account_for_subscription_and_key_otherwise():
    account = json.dumps({"account_uuid": UUID})
    claude = [identify_headers({"authorization": f"Bearer sk-ant-oat01-{n}"}, account).credential for n in (1, 2)]
    chatgpt = [
        identify_headers({"authorization": f"Bearer eyJ{n}", "chatgpt-account-id": "a"}).credential for n in (1, 2)
    ]
    keys = [identify_headers({"x-api-key": f"sk-ant-api-{n}"}, account).credential for n in (1, 2)]
    assert [len(set(credentials)) for credentials in (claude, chatgpt, keys)] == [1, 1, 2]


def make_jwt(**claims):
    return "eyJhbGciOiJub25lIn0." + base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=") + ".x"


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"authorization": "Bearer sk-ant-oat01-a"}, "claude"),
        ({"authorization": "Bearer sk-ant-oat01-a", "x-api-key": "other"}, "claude"),
        ({"authorization": "Bearer eyJ1", "chatgpt-account-id": "a"}, "chatgpt"),
        ({"authorization": f"Bearer {make_jwt(iss='https://auth.openai.com')}"}, "chatgpt"),
        ({"authorization": "Bearer eyJ.%"}, "chatgpt"),
        ({"authorization": f"Bearer {make_jwt(iss='https://sts.windows.net/1/')}"}, ""),
        ({"x-api-key": "sk-ant-api03-a"}, ""),
    ],
)
def test_subscription_is_identified_by_token(headers, expected):
    assert identify_headers(headers).subscription == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Environment\n - Primary working directory: /src/my app\n - Platform: linux", "/src/my app"),
        ("<environment_context>\n  <cwd>/src/a</cwd>", "/src/a"),
        ("<cwd>\n/src/a\n</cwd>", "/src/a"),
        ("4. Working Directory: C:\\src\\a (x86)\r\n", "C:\\src\\a (x86)"),
        ("Working directory: /src/a (tools and deliverables)", "/src/a"),
        ("Working directory: unknown", ""),
    ],
)
def test_project_is_parsed_from_prompt(text, expected):
    assert identify_headers({}, text=text).project == expected


@pytest.mark.parametrize(
    ("headers", "agent", "parent_session_id"),
    [
        ({"user-agent": "claude-cli/2.1.0 (external, cli)"}, "claude-code", ""),
        ({"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}, "claude-code", "s"),
        ({"session-id": "s", "thread-id": "u", "x-codex-parent-thread-id": "t"}, "codex", "t"),
        ({"user-agent": "opencode/1.0", "x-session-id": "u", "x-parent-session-id": "t"}, "opencode", "t"),
        ({"user-agent": "OpenAI/JS"}, "", ""),
    ],
)
def test_headers_determine_agent_and_parent(headers, agent, parent_session_id):
    identity = identify_headers(headers)
    assert (identity.agent, identity.parent_session_id) == (agent, parent_session_id)


@pytest.mark.parametrize(("user_agent", "lane"), [("GeminiCLI/0.72.0", "sub"), ("other", "main")])
def test_tool_marks_sub_agent_only_for_its_client(user_agent, lane):
    conversation = Conversation(Preamble(tools=(Entry(Role.TOOL, b"", '{"name":"complete_task"}'),)), [])
    assert identify_request({"user-agent": user_agent}, conversation, "", schema.IdentitySettings(), {}).lane == lane


def test_parse_session_store_accepts_each_layout():
    store = {
        "v": {"agent:main:main": {"last": {"sessionId": "1"}}},
        "all": [{"sessionKey": "agent:b", "sessionId": "2"}],
    }
    assert parse_session_store(store | {"other": {"sessionId": "3"}}) == {"1": "agent:main:main", "2": "agent:b"}


async def test_session_store_is_reloaded_on_change(chat, tmp_path):
    chat.daemon.configure('[identity]\nopenclaw_session_store = "sessions.json"')
    for key in ("agent:main:main", "agent:main:second"):
        (tmp_path / "sessions.json").write_text(json.dumps({key: {"sessionId": UUID}}), encoding="utf-8-sig")
        await chat.send_request([make_user_message("Hi.")], None, headers={"x-session-id": UUID})
        state = await chat.get_state()
        assert (state["sessionKey"], state["sessionId"]) == (key, UUID)


async def test_acsd_headers_are_stripped_and_other_ids_are_forwarded(agent):
    acsd_headers = {"x-acs-lane": "sub", "x-task-id": "t", "x-openclaw-session-id": "i", "x-acs-task-name": "Search"}
    upstream_request = await agent.send_request(
        [make_user_message("Hi.")], headers=acsd_headers | {"x-session-id": "i", "anthropic-beta": "a,b"}
    )
    assert not {*acsd_headers, "x-session-key"} & set(upstream_request.headers)
    assert (upstream_request.headers["x-session-id"], upstream_request.headers["anthropic-beta"]) == ("i", "a,b")
    assert agent.daemon.query_rows("SELECT lane, task_name FROM calls") == [{"lane": "sub", "task_name": "Search"}]


async def test_sub_agent_inherits_sent_messages_without_changing_main_album(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history = make_session("Lead.", count=50)
    before, state = await agent.send_request(history), await agent.get_state("one")
    assert state["trimCount"] == 1
    upstream_request = await agent.send_request(
        [*history, make_user_message("Search the logs.")], headers={"x-acs-task-id": "t"}
    )
    assert upstream_request.messages == [*before.messages, make_user_message("Search the logs.")]
    assert await agent.get_state("one") == await agent.get_state() == state


async def test_sub_agent_is_trimmed_unless_mode_is_passthrough(agent):
    history, headers = make_session("Search.", count=50), {"x-acs-task-id": "t"}
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    assert (await agent.send_request(history, headers=headers)).messages != history
    agent.daemon.configure(LOW_TRIGGER_CONFIG + "[sessions]\nsub_agent_mode = 'passthrough'")
    assert (await agent.send_request(history, headers=headers)).messages == history
    assert len(agent.daemon.query_rows("SELECT id FROM calls WHERE lane = 'sub'")) == 2


async def test_evicted_sub_agent_keeps_its_prefix(agent):
    agent.daemon.configure(LOW_TRIGGER_CONFIG)
    history, headers, repository = (
        make_session("Search.", count=50),
        {"x-acs-task-id": "t"},
        agent.daemon.services.repository,
    )
    await agent.send_request([make_system_message(), make_user_message("Lead.")])
    before = await agent.send_request(history, headers=headers)
    repository.evict_idle_sub_agents(float("inf"))
    assert [album.identity.lane for album in repository.list_cached_albums()] == ["main"]
    assert (await agent.send_request([*history, *make_tool_turns("b", 1)], headers=headers)).messages[
        :-2
    ] == before.messages
