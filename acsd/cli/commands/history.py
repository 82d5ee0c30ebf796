"""The commands that read or delete stored history: state, reset, recall, search, forget and mcp."""

import os
import re
import sys
from typing import Any

import click

from acsd.cli.daemon_client import run_operation
from acsd.cli.options import get_working_directory, json_option, report_default_session, session_option
from acsd.cli.output import format_timestamp, print_fields, print_json
from acsd.cli.views.search import format_search_results
from acsd.config.state_directory import RUN_VARIABLE
from acsd.errors import UserError
from acsd.escaping import escape_unprintable

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


@click.command(name="state")
@session_option
@json_option
def show_state(session: str | None, as_json: bool) -> None:
    """Show a session's album and waterline."""
    response = run_operation("state", session=session, directory=get_working_directory())
    report_default_session(session, response.get("session"))
    _print_state(response, as_json)


@click.command(name="reset")
@session_option
@click.option("--all", "everything", is_flag=True, help="Every session.")
@json_option
def reset_albums(session: str | None, everything: bool, as_json: bool) -> None:
    """Reset a session's albums. Nothing is deleted, and spending is not cleared."""
    if session is not None and (everything or not session):
        raise click.UsageError("pass either a non-empty --session or --all")
    response = run_operation("reset", session=session, everything=everything, directory=get_working_directory())
    report_default_session(session, None if everything else response.get("session"))
    _print_state(response, as_json)


@click.command(name="recall")
@click.argument("recall_id", metavar="ID")
@click.option("--lines", metavar="A:B", default="", help="Only these lines, counted from 1. Also A: and :B.")
@click.option("--grep", metavar="TEXT", default="", help="Only lines containing TEXT (any case), numbered.")
@json_option
def recall_message(recall_id: str, lines: str, grep: str, as_json: bool) -> None:
    """Print the original text that a stub replaced. With --json, print the full message, including images."""
    result = run_operation("recall", recall_id=recall_id, lines=lines, grep=grep, with_message=as_json)
    if as_json:
        print_json(result)
    elif sys.stdout.isatty():
        # Escape control sequences in tool output for a terminal. A pipe receives the exact text.
        for line in result["text"].removesuffix("\n").split("\n"):
            click.echo(escape_unprintable(line.removesuffix("\r").expandtabs()))
    else:
        click.echo(result["text"].encode(errors="backslashreplace"), nl=False)


def _print_state(response: dict[str, Any], as_json: bool) -> None:
    state = response["state"]
    if as_json:
        print_json(response)
    elif state["album"] is None:
        click.echo("No conversation has passed through acsd yet.")
    else:
        print_fields(
            {
                "session": response.get("session"),
                "session key": state["sessionKey"] or "(identified by content)",
                "session id": state["sessionId"],
                "album": f"{state['album']} in the {state['lane']} lane",
                "messages": f"{state['messages']:,} after {state['stableSystemMessages']} of system text",
                "tokens": f"{state['waterTotalTokens']:,}: {state['archiveTokens']:,} in the archive,"
                f" {state['recentTokens']:,} recent",
                "trims": state["trimCount"],
                "last trim": format_timestamp(state["lastTrimAt"]),
                "created": format_timestamp(state["createdAt"]),
                "last call": format_timestamp(state["lastRequestTime"]),
            }
        )


@click.command(name="search")
@click.argument("words", metavar="TEXT", nargs=-1, required=True)
@click.option("--session", metavar="NAME", help="That session and its sub-agents. By default, the latest one.")
@click.option("--all", "everything", is_flag=True, help="Every session.")
@click.option("--limit", type=click.IntRange(1, 200), default=10, show_default=True, help="Maximum result count.")
@json_option
def search_history(words: tuple[str, ...], session: str | None, everything: bool, limit: int, as_json: bool) -> None:
    """Search stored history for words, "phrases" and prefixes*."""
    if session and everything:
        raise click.UsageError("--session cannot be combined with --all")
    text, run_id = " ".join(words), os.environ.get(RUN_VARIABLE)
    if run_id and not (session or everything):
        result = run_operation("own_search", text=text, most=limit, run_id=run_id)
    else:
        result = run_operation(
            "search", text=text, most=limit, session=session, everything=everything, directory=get_working_directory()
        )
    if as_json:
        print_json(result)
        return
    click.echo(format_search_results(result))
    if result["searched"]:
        click.echo(
            f"Searched {escape_unprintable(', '.join(result['searched']))}; --all searches every session.", err=True
        )


def _parse_age_seconds(_context: click.Context, _option: click.Parameter, age: str | None) -> float | None:
    """Convert an `age` such as "30d" to seconds. Raise click.BadParameter if it is malformed."""
    if age is None:
        return None
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", age.strip()):
        return float(match[1]) * _UNIT_SECONDS[match[2]]
    raise click.BadParameter(f"expected a number and a unit (s, m for minutes, h, d or w), such as 30d; got {age!r}")


@click.command(name="forget")
@click.option("--session", metavar="NAME", help="That session, including its sub-agents and reset albums.")
@click.option(
    "--older-than", "idle_seconds", metavar="AGE", callback=_parse_age_seconds, help="Albums idle for AGE, such as 30d."
)
@click.option("--dry-run", is_flag=True, help="Only count what would be deleted.")
@click.option("--yes", "-y", is_flag=True, help="Skip confirmation. Implied if stdin is not a terminal.")
@json_option
def forget_history(session: str | None, idle_seconds: float | None, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Permanently delete stored text. Spending is not cleared."""
    if (session is None) == (idle_seconds is None) or session == "":
        raise click.UsageError("pass either --session NAME or --older-than AGE")
    if not (dry_run or yes) and sys.stdin.isatty():
        _print_deletion_counts(
            run_operation("forget", session=session, idle_seconds=idle_seconds, dry_run=True), err=True
        )
        click.confirm("Delete them permanently?", abort=True, err=True)
    counts = run_operation("forget", session=session, idle_seconds=idle_seconds, dry_run=dry_run)
    if session and not counts["albums"]:
        note = (
            f" {counts['replies']:,} cached replies that may have been its own are deleted."
            if counts["replies"]
            else ""
        )
        raise UserError(f"There is no session {session!r}.{note}")
    if as_json:
        print_json(counts)
    else:
        _print_deletion_counts(counts)


def _print_deletion_counts(counts: dict[str, Any], err: bool = False) -> None:
    amount = f"{counts['messages']:,} message(s) in {counts['albums']:,} album(s)"
    if counts["dryRun"]:
        click.echo(f"This would delete {amount}, and the cached replies that go with them.", err=err)
    else:
        click.echo(f"Deleted {amount}, and {counts['replies']:,} from the reply cache.", err=err)
    if counts["sharedMessages"]:
        other_sessions = escape_unprintable(", ".join(counts["sharedWith"]))
        click.echo(
            f"{counts['sharedMessages']:,} message(s) stay, since other sessions sent them too: {other_sessions}",
            err=err,
        )
    for path in counts["copiesLeft"]:
        click.echo(f"{escape_unprintable(path)} is a copy of the database, and may still hold the text.", err=err)


@click.command(name="mcp")
@click.option("--session", metavar="NAME", help="Serve that session. By default, the one that is calling.")
def serve_mcp(session: str | None) -> None:
    """Run an MCP server on stdio that provides recall, search and statistics to an agent."""
    from acsd.cli.mcp_server import create_server

    create_server(os.environ.get(RUN_VARIABLE, ""), session).run("stdio")


COMMANDS = [show_state, reset_albums, recall_message, search_history, forget_history, serve_mcp]
