import pytest

from acsd.shaping.entry import ToolCall
from acsd.shaping.trimming import staleness
from acsd.shaping.trimming.policy import TrimRange
from acsd.shaping.trimming.tool_kinds import ToolKind, classify_call, extract_error_lines, has_failed
from acsd.shaping.trimming.trim import trim_stale
from tests.support.messages import make_tool_output, make_user_message
from tests.support.work import make_command_turns, make_context, make_sent_messages, make_source_code, make_tool_turn

FAILURE = make_tool_output("t", 0) + "FAILED tests/test_cart.py::test_total - assert 3 == 4\nExit code 1"
READ = make_tool_turn("r", "read", make_source_code("cart"), path="shop/cart.py")
REPEATED_READ = make_tool_turn("r2", "read", make_source_code("cart"), path="shop/cart.py")


def trim_unprotected(sent_messages):
    return trim_stale(sent_messages, TrimRange(0, staleness.find_protected_start(sent_messages)), make_context())


def is_intact_after(turn_count, messages, later_messages=()):
    sent_messages = make_sent_messages(
        [make_user_message("Go."), *messages, *make_command_turns("x", turn_count), *later_messages]
    )
    return sent_messages[2] in trim_unprotected(sent_messages)


@pytest.mark.parametrize(
    ("name", "arguments", "kind"),
    [
        ("Read", '{"file_path": "/a/b.py"}', ToolKind.READ),
        ("str_replace_editor", '{"command": "view", "path": "b.py"}', ToolKind.READ),
        ("str_replace_editor", '{"command": "create", "path": "b.py"}', ToolKind.EDIT),
        ("exec_command", '{"cmd": "cd a && sed -n 1,9p b.go"}', ToolKind.READ),
        ("shell", '{"command": ["bash", "-lc", "rg -n total"]}', ToolKind.SEARCH),
        ("Bash", '{"command": "go test ./... | tail -20", "description": "cat the results"}', ToolKind.COMMAND),
        ("Bash", '{"command": "cat > b.py <<EOF\\nx = 1\\nEOF"}', ToolKind.EDIT),
        ("Bash", '{"command": "git commit -F - <<EOF\\nFix\\nEOF"}', ToolKind.COMMAND),
        ("Bash", '{"command": "cat skills/deploy/SKILL.md"}', ToolKind.INSTRUCTION),
        ("Bash", '{"command": "cat repo/.agents/workflow.md"}', ToolKind.INSTRUCTION),
        ("Bash", '{"command": "gh issue view 36"}', ToolKind.DATA),
        ("Bash", '{"command": "acsd recall 0123456789"}', ToolKind.RECALL),
        ("mcp__acsd__recall", '{"id": "0123456789"}', ToolKind.RECALL),
        ("AskUserQuestion", "{}", ToolKind.INSTRUCTION),
        ("ToolSearch", "{}", ToolKind.INSTRUCTION),
        ("TodoWrite", "{}", ToolKind.CHECKLIST),
        ("get_reservation_details", "[1]", ToolKind.DATA),
    ],
)
def test_classify_call_uses_tool_name_and_command(name, arguments, kind):
    assert classify_call(ToolCall("c", name, arguments)).kind is kind


@pytest.mark.parametrize(
    "text", ["Exit code 2\nno rule", "--- FAIL: TestCart", "3 failed, 9 passed", "error: no such ref"]
)
def test_has_failed_detects_failure(text):
    assert has_failed(text)


def test_extract_error_lines_skips_banners():
    report = "====== FAILURES ======\nE   assert total == 3\nFAIL\nFAILED tests/test_cart.py::test_total"
    assert extract_error_lines(report) == ["E   assert total == 3", "FAILED tests/test_cart.py::test_total"]


@pytest.mark.parametrize("text", ["Process exited with code 0", "9 passed, 0 failed", "built with no error"])
def test_has_failed_ignores_success(text):
    assert not has_failed(text)


@pytest.mark.parametrize(
    ("messages", "ttl_turns"),
    [
        (make_tool_turn("c", "bash", make_tool_output("c", 0), command="make"), 10),
        (READ, 12),
        (make_tool_turn("c", "fetch_page", make_tool_output("c", 0), url="/about"), 30),
        (make_tool_turn("c", "bash", FAILURE, command="pytest"), 30),
        (make_tool_turn("c", "bash", make_tool_output("c", 0), command="acsd recall 0123456789"), 60),
    ],
)
def test_output_expires_after_ttl_of_its_kind(messages, ttl_turns):
    assert is_intact_after(ttl_turns - 1, messages) and not is_intact_after(ttl_turns, messages)


@pytest.mark.parametrize(
    "messages",
    [
        make_tool_turn("c", "Skill", make_tool_output("c", 0), skill="deploy"),
        make_tool_turn("c", "Task", make_tool_output("c", 0), prompt="Review it."),
        make_tool_turn("c", "read", make_tool_output("c", 0), path="AGENTS.md"),
        make_tool_turn("c", "TodoWrite", make_tool_output("c", 0), todos=["ship"]),
        make_tool_turn(
            "c", "Edit", "The user doesn't want to proceed. They said:\n" + make_tool_output("c", 0), file_path="a.py"
        ),
    ],
)
def test_instructions_never_go_stale(messages):
    assert is_intact_after(400, messages)


@pytest.mark.parametrize(("name", "text"), [("bash", FAILURE), ("TodoWrite", make_tool_output("c", 0))])
def test_failure_or_checklist_expires_when_repeated(name, text):
    first = make_tool_turn("c", name, text, command="pytest")
    assert not is_intact_after(10, first, make_tool_turn("d", name, "Fine.", command="pytest"))


def test_report_is_superseded_only_by_identical_result():
    assert is_intact_after(
        50,
        make_tool_turn("c", "wait_agent", make_tool_output("c", 0)),
        make_tool_turn("d", "wait_agent", make_tool_output("d", 0)),
    )
    assert not is_intact_after(
        10, make_tool_turn("c", "wait_agent", "Timed out."), make_tool_turn("d", "wait_agent", "Timed out.")
    )


def test_read_is_superseded_by_repeat_but_not_by_unchanged_notice():
    assert not is_intact_after(9, READ, REPEATED_READ)
    assert is_intact_after(9, READ, make_tool_turn("r2", "read", "The file is unchanged.", path="shop/cart.py"))


def test_turn_count_includes_condensed_turns():
    sent_messages = trim_unprotected(make_sent_messages([make_user_message("Go."), *make_command_turns("a", 40)]))
    assert len(sent_messages) == 23 and staleness.analyze_staleness(sent_messages).turn_count == 40


def test_refetch_count_persists_after_condensing():
    sent_messages = trim_unprotected(
        make_sent_messages([make_user_message("Go."), *READ, *make_command_turns("a", 20)])
    )
    assert staleness.count_refetches(sent_messages) == 0
    sent_messages += make_sent_messages(
        [*REPEATED_READ, *make_tool_turn("c", "bash", "text", command="acsd recall 0123456789")]
    )
    assert staleness.count_refetches(sent_messages) == 2
    assert (
        staleness.count_refetches(trim_unprotected(sent_messages + make_sent_messages(make_command_turns("b", 100))))
        == 2
    )


def test_refetch_count_ignores_visible_reads_edited_files_and_commands():
    assert (
        staleness.count_refetches(
            trim_unprotected(
                make_sent_messages([make_user_message("Go."), *READ, *make_command_turns("a", 20), *REPEATED_READ])
            )
        )
        == 0
    )
    sent_messages = trim_unprotected(
        make_sent_messages([make_user_message("Go."), *READ, *make_command_turns("a", 20)])
    )
    edit = make_tool_turn("e", "edit", "Success.", path="/src/shop/cart.py", old="a", new="b")
    rerun = make_tool_turn("c", "bash", make_tool_output("a", 0), command="make a0")
    assert staleness.count_refetches(sent_messages + make_sent_messages([*edit, *REPEATED_READ, *rerun])) == 0


def test_refetches_extend_read_ttl():
    recalls = [m for n in range(5) for m in make_tool_turn(f"c{n}", "bash", "text", command=f"acsd recall {n:010}")]
    assert is_intact_after(20, READ, recalls) and not is_intact_after(20, READ, make_command_turns("y", 5))


def test_trim_breakpoint_stays_at_oldest_condensable_turn():
    sent_messages = make_sent_messages(
        [
            make_user_message("Go."),
            *make_tool_turn("s", "Skill", make_tool_output("s", 0)),
            *make_command_turns("a", 30),
        ]
    )
    assert staleness.find_trim_breakpoints(sent_messages[:7]) == staleness.find_trim_breakpoints(sent_messages) == [3]
    trimmed = trim_unprotected(sent_messages)
    assert trimmed[:3] == sent_messages[:3] and staleness.find_trim_breakpoints(trimmed) == [5]
