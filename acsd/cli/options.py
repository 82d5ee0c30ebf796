"""Options shared by several commands."""

import os
from datetime import date, datetime, time, timedelta

import click

from acsd.config.presets import PRESETS
from acsd.escaping import escape_unprintable

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
session_option = click.option(
    "--session",
    metavar="NAME",
    help="A name from `acsd sessions`, a unique prefix or an id. By default, the current directory's latest session.",
)
days_option = click.option(
    "--days", type=click.IntRange(1, 10_000), metavar="N", help="Only calls of the last N days, today included."
)
upstream_option = click.option(
    "--upstream", metavar="URL_OR_PRESET", help=f"The default provider: a base URL, or one of {', '.join(PRESETS)}."
)


def get_period_start(days: int | None) -> float:
    """Return the local midnight at which the last `days` calendar days start, or 0 if `days` is None."""
    return datetime.combine(date.today() - timedelta(days - 1), time.min).timestamp() if days else 0


def get_working_directory() -> str:
    """Return the directory whose latest session is the default for --session, or "" if it has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:
        return ""


def report_default_session(requested: str | None, selected: str | None) -> None:
    """Print the name of the `selected` session to stderr, unless the user passed --session. JSON holds it already."""
    if selected and not requested and not click.get_current_context().params.get("as_json"):
        click.echo(f"Using session {escape_unprintable(selected)}; --session selects another.", err=True)
