"""The `explain` command."""

import click

from acsd.cli.daemon_client import run_operation
from acsd.cli.options import get_working_directory, json_option, report_default_session, session_option
from acsd.cli.output import print_json
from acsd.escaping import escape_unprintable

DEFAULT_MAX_MISSES = 10


@click.command(name="explain")
@session_option
@click.option(
    "--calls", type=click.IntRange(1, 1_000_000), default=1000, show_default=True, help="Recent calls to analyze."
)
@click.option("--all", "all_misses", is_flag=True, help=f"List every miss, not only the latest {DEFAULT_MAX_MISSES}.")
@json_option
def explain_misses(session: str | None, calls: int, all_misses: bool, as_json: bool) -> None:
    """Show what each lever saved in a session, why calls missed the provider's cache, and what to change."""
    name = session and escape_unprintable(session)
    report = run_operation("explain", session=name, calls=calls, directory=get_working_directory())
    report_default_session(session, report["session"])
    if as_json:
        print_json(report)
    else:
        from acsd.cli.views import explain as explain_view

        explain_view.print_explanation(report, None if all_misses else DEFAULT_MAX_MISSES)


COMMANDS = [explain_misses]
