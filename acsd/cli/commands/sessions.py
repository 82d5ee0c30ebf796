"""The `sessions`, `show` and `statusline` commands."""

from pathlib import Path

import click

from acsd.cli.daemon_client import run_operation
from acsd.cli.options import (
    days_option,
    get_period_start,
    get_working_directory,
    json_option,
    report_default_session,
    session_option,
)
from acsd.cli.output import print_json
from acsd.cli.views import prompt as prompt_view
from acsd.cli.views.sessions import print_sessions

SORT_ORDERS = ("last", "cost", "saving", "calls", "name", "project")


@click.command(name="sessions")
@click.argument("words", metavar="[TEXT]", nargs=-1)
@click.option("--sort", type=click.Choice(SORT_ORDERS), default="last", show_default=True, help="The order of rows.")
@click.option("--project", metavar="TEXT", default="", help="Only projects whose path contains TEXT. Accepts `.`.")
@click.option("--agent", metavar="TEXT", default="", help="Only agents whose name contains TEXT.")
@days_option
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="Maximum row count; 0 for all.")
@json_option
def list_sessions(
    words: tuple[str, ...], sort: str, project: str, agent: str, days: int | None, limit: int, as_json: bool
) -> None:
    """List sessions with their cost, net saving and last use. TEXT searches names, titles, projects and agents."""
    if project.partition("/")[0] in (".", ".."):
        project = str(Path(project).resolve())
    filters = {
        "search": " ".join(words),
        "project": project.rstrip("/"),
        "agent": agent,
        "since": get_period_start(days),
    }
    report = run_operation("sessions", sort=sort, limit=limit or None, **filters)
    if as_json:
        print_json(report)
    elif report["sessions"]:
        print_sessions(report)
    else:
        click.echo("No session matches." if any(filters.values()) else "No call has passed through acsd yet.")


@click.command(name="show")
@session_option
@click.option("--trims", is_flag=True, help="List what each trim removed instead.")
@json_option
def show_prompt(session: str | None, trims: bool, as_json: bool) -> None:
    """Print the latest prompt as the model saw it, with each stub and its recall id."""
    report = run_operation("show", session=session, directory=get_working_directory(), trims=trims)
    if as_json:
        print_json(report)
        return
    report_default_session(session, report["session"])
    (prompt_view.print_trims if trims else prompt_view.print_prompt)(report)


@click.command(name="statusline")
@session_option
@json_option
def show_status_line(session: str | None, as_json: bool) -> None:
    """Print a session's cost, saving, cache expiry and remaining budget, as a status line for Claude Code."""
    from acsd.cli import statusline

    status = statusline.fetch_session_status({"session": session} if session else statusline.read_caller_selector())
    if as_json:
        print_json(status)
    else:
        click.echo(statusline.format_status_line(status))


COMMANDS = [list_sessions, show_prompt, show_status_line]
