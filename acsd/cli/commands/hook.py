"""The hidden `hook` commands, which an agent runs at points in its own session."""

import json
import sys

import click

from acsd.cli.daemon_client import run_operation


@click.group(name="hook", hidden=True)
def hook_group() -> None:
    """Commands for an agent's hooks."""


@hook_group.command(name="session-start")
def print_session_recap() -> None:
    """Read Claude Code's SessionStart event from stdin, and print the recap if acsd cannot add it to the prompt."""
    try:
        event = json.load(sys.stdin.buffer)
        if event["source"] == "compact" and (text := run_operation("recap", session=str(event["session_id"]))["text"]):
            output = {"hookEventName": "SessionStart", "additionalContext": text}
            click.echo(json.dumps({"hookSpecificOutput": output}))
    except Exception as error:  # any other exit status would show an error in the user's session
        click.echo(f"acsd: cannot build the recap: {error!r}", err=True)


COMMANDS = (hook_group,)
