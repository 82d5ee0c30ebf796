"""The `usage` command."""

import csv
import sys
from typing import Any

import click

from acsd.cli.daemon_client import run_operation
from acsd.cli.formatting import LEVER_LABELS, format_total_cost, format_usd
from acsd.cli.options import days_option, get_period_start, json_option
from acsd.cli.output import print_json
from acsd.cli.views.tables import print_table
from acsd.escaping import escape_unprintable

GROUPINGS = ("day", "model", "session", "project", "agent", "lane", "task", "batch", "group")
FORMULA_PREFIXES = ("=", "+", "-", "@")
CSV_COLUMNS = (
    *("calls", "inputTokens", "cacheReadTokens", "cacheWriteTokens", "outputTokens", "costUsd", "savedUsd"),
    *("wouldSaveUsd", "unpricedCalls", "estimatedCalls", "replyCacheHits"),
)


@click.command(name="usage")
@click.option("--by", type=click.Choice(GROUPINGS), default="day", show_default=True, help="How to group the rows.")
@days_option
@click.option("--session", metavar="NAME", help="Only this session, with its sub-agents.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def show_usage(by: str, days: int | None, session: str | None, as_csv: bool, as_json: bool) -> None:
    """Show what calls cost, and what acsd saved."""
    if as_csv and as_json:
        raise click.UsageError("--csv cannot be combined with --json")
    usage = run_operation("usage", by=by, since=get_period_start(days), session=session)
    if as_json:
        print_json(usage)
    elif as_csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow([by, *CSV_COLUMNS])
        writer.writerows([_format_csv_cell(row[name]) for name in ("name", *CSV_COLUMNS)] for row in usage["rows"])
    elif usage["rows"]:
        _print_usage(usage)
    else:
        click.echo("No calls match." if days or session else "No call has passed through acsd yet.")


def _format_csv_cell(value: object) -> object:
    """Format `value` for CSV. Names come from clients, so text that a spreadsheet would evaluate is escaped."""
    if isinstance(value, str):
        text = escape_unprintable(value).replace(";", "\\x3b")  # the separator in decimal-comma locales
        return f"'{text}" if text.lstrip().startswith(FORMULA_PREFIXES) else text
    return f"{value:.6f}" if isinstance(value, float) else value


def _print_usage(usage: dict[str, Any]) -> None:
    total = usage["total"]
    savings = {"savedUsd": "saved"} | ({"wouldSaveUsd": "would save"} if total["wouldSaveUsd"] else {})
    rows = [
        [
            row["name"] or "(none)",
            f"{row['calls']:,}",
            f"{row['inputTokens']:,}",
            f"{row['cacheReadTokens'] / (row['inputTokens'] or 1):.0%}",
            f"{row['outputTokens']:,}",
            format_total_cost(row),
            *("unknown" if row["costUsd"] is None else format_usd(row[name]) for name in savings),
        ]
        for row in [*usage["rows"], {"name": "total", **total}]
    ]
    print_table([usage["by"], "calls", "input", "cached", "output", "cost", *savings.values()], rows)
    if levers := [f"{LEVER_LABELS[name]} {format_usd(usd)}" for name, usd in total["savedByLever"].items() if usd]:
        click.echo(f"Net saving by lever: {', '.join(levers)}")
    notes = {
        "unpricedCalls": "Calls excluded from the cost because no price is known (see [prices])",
        "estimatedCalls": "Calls charged an estimate, since the provider reported no usage",
        "replyCacheHits": "Calls answered by the reply cache",
        "refreshCalls": "Calls that acsd made to refresh an idle cache",
    }
    for name, note in notes.items():
        if total[name]:
            click.echo(f"{note}: {total[name]:,}")


COMMANDS = [show_usage]
