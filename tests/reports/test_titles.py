"""A title is the user's task, whatever the client sends before and around it."""

import pytest

from acsd.reports.titles import extract_task
from tests.support.messages import make_assistant_message, make_system_message, make_user_message

TASK = "Fix the <b> tag."


@pytest.mark.parametrize(
    "template",
    [
        "<system-reminder>\nBe brief.\n</system-reminder>\n<ide_opened_file>a.py</ide_opened_file>\n{}",
        "{}\n<system-reminder>Be brief.</system-reminder>",
        "<task>\n{}\n</task>\n<environment_details>Files</environment_details>",
        "<pr_description>\nConsider the following PR description:\n{}\n</pr_description>\n<rules>x</rules>",
        '<user_info os="linux">x</user_info><user_query>{}</user_query>',
        "# AGENTS.md instructions for /src\n\n<INSTRUCTIONS>\nx\n</INSTRUCTIONS>\n{}",
        "[Fri 2027-01-08 14:00 UTC] {}\n\nRuntime: agent=main | session=agent:main:main",
        "<command-name>/model</command-name><command-args>opus</command-args>"
        "<local-command-stdout>Set</local-command-stdout>{}",
    ],
)
def test_task_is_extracted_from_client_text(template):
    assert extract_task(template.format(TASK)) == TASK


def test_slash_command_is_titled_by_its_arguments():
    text = "<command-name>/review</command-name>\n<command-args>PR 7</command-args>\nYou are a reviewer."
    assert extract_task(text) == "/review PR 7"


async def test_title_skips_side_calls_context_and_examples(agent, run_command):
    context = make_user_message("<environment_context>\n<cwd>/src</cwd>\n</environment_context>")
    await agent.send_request([make_user_message("quota")])
    await agent.send_request([make_system_message("You are a title generator."), make_user_message("Name this chat.")])
    await agent.send_request([make_system_message(), context, make_user_message(TASK)])
    examples = [
        "Change get_factorial() to use math.factorial",
        "I switched to a new code base. Please don't consider the above files.",
        "Here are summaries of some files present in my git repository.",
    ]
    exchanges = [message for text in examples for message in (make_user_message(text), make_assistant_message("Ok."))]
    await agent.send_request([*exchanges, make_user_message(TASK)], "two")
    assert [row["title"] for row in (await run_command("sessions", "--json"))["sessions"]] == [TASK, TASK]
