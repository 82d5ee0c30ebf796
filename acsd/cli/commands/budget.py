"""The `budget` command."""

import math
from typing import Any

import click

from acsd.cli.daemon_client import run_operation
from acsd.cli.formatting import format_usd
from acsd.cli.options import json_option
from acsd.cli.output import format_timestamp, print_json
from acsd.cli.views.tables import print_table
from acsd.escaping import escape_unprintable

SCOPES = ("session", "daily", "total")
TRIPPED_STATES = {"block": "blocking", "warn": "over", "downgrade": "downgrading"}
MAX_AMOUNT = 1e12


@click.group(name="budget", invoke_without_command=True)
@json_option
@click.pass_context
def show_budgets(context: click.Context, as_json: bool) -> None:
    """Show what is left of each budget and plan quota, and what is stopping calls."""
    if context.invoked_subcommand is None:
        _print_report(run_operation("budget"), as_json)


@show_budgets.command(name="reset")
@click.option("--session", metavar="NAME", help="This session's budget.")
@click.option("--daily", is_flag=True, help="Today's budget.")
@click.option("--total", is_flag=True, help="The total budget.")
@json_option
def reset_budgets(session: str | None, daily: bool, total: bool, as_json: bool) -> None:
    """Reset the selected budgets (default: all) to zero and unblock calls. The ledger is not modified."""
    scopes = _list_scopes(session, daily, total) or list(SCOPES)
    _print_report(run_operation("budget_reset", scope=scopes, session=session), as_json)


@show_budgets.command(name="add")
@click.argument("amount", type=click.FloatRange(0, MAX_AMOUNT, min_open=True))
@click.option("--session", metavar="NAME", help="This session's budget.")
@click.option("--daily", is_flag=True, help="Today's budget.")
@click.option("--total", is_flag=True, help="The total budget.")
@click.option("--quota", is_flag=True, help="The quota budget, until its window resets. AMOUNT is in percent.")
@click.option("--tokens", is_flag=True, help="AMOUNT is in tokens.")
@json_option
def add_to_budgets(
    amount: float, session: str | None, daily: bool, total: bool, quota: bool, tokens: bool, as_json: bool
) -> None:
    """Allow AMOUNT more USD for the current period. The default is the budgets that are stopping calls."""
    scopes = _list_scopes(session, daily, total)
    if quota and (scopes or tokens):
        raise click.UsageError("--quota cannot be combined with --session, --daily, --total or --tokens")
    if math.isnan(amount) or (tokens and not amount.is_integer()):
        raise click.BadParameter("must be a whole number" if tokens else "must be a number", param_hint="AMOUNT")
    grant = {"percent": amount} if quota else {"tokens": int(amount)} if tokens else {"usd": amount}
    _print_report(run_operation("budget_add", amount=grant, scope=scopes, session=session), as_json)


def _list_scopes(session: str | None, daily: bool, total: bool) -> list[str]:
    if session == "":
        raise click.UsageError("--session needs a name; `acsd budget` lists them")
    return [scope for scope, is_selected in zip(SCOPES, (session, daily, total), strict=True) if is_selected]


def _print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    if set(report["limits"]) - {"quota"}:
        _print_accounts(report["budgets"], report["limits"])
    elif not report["limits"]:
        click.echo("No budget is set. To set one, add `usd = 20` under [budget.daily] in the configuration.")
    elif not report["quotas"]:
        click.echo(
            f"The quota budget is {report['limits']['quota']['percent']:g}%. No plan has reported its quota yet."
        )
    if report.get("quotas"):
        _print_quotas(report["quotas"], report["limits"].get("quota", {}).get("action"))
    for alert in report.get("alerts", []):
        prefix = f"Session {alert['sessionName']}" if alert["session"] else "All sessions"
        click.echo("\n" + escape_unprintable(f"{prefix}: {alert['message']}. {alert['remedy']}"))


def _print_accounts(accounts: list[dict[str, Any]], limits: dict[str, Any]) -> None:
    if "session" in limits and not any(account["scope"] == "session" for account in accounts):
        limit = limits["session"]
        placeholder = {"scope": "each session", "name": "", "action": limit["action"], "tripped": False}
        placeholder |= {field + unit: limit[unit.lower()] for field in ("limit", "left") for unit in ("Usd", "Tokens")}
        accounts = [placeholder, *accounts]
    fields = ("spent", "reserved", "limit", "left")
    rows = [
        [
            f"{account['scope']} {account.get('session') or account['name']}".rstrip(),
            *(format_amount(account.get(field + unit, 0)) for field in fields),
            account["action"],
            TRIPPED_STATES[account["action"]] if account["tripped"] else "ok",
        ]
        for account in accounts
        for unit, format_amount in (("Usd", format_usd), ("Tokens", "{:,} tokens".format))
        if account[f"limit{unit}"] is not None
    ]
    print_table(["budget", *fields, "action", "state"], rows)


def _print_quotas(quotas: list[dict[str, Any]], action: str | None) -> None:
    rows = [
        [
            f"{quota['plan']} {quota['window']}",
            quota["credential"],
            *(
                "-" if quota[key] is None else f"{quota[key]:g}%"
                for key in ("usedPercent", "limitPercent", "leftPercent")
            ),
            format_timestamp(1000 * (quota["resetsAt"] or 0)) or "unknown",
            TRIPPED_STATES[action] if action and quota["tripped"] else "ok",
        ]
        for quota in quotas
    ]
    click.echo()
    print_table(["quota", "account", "used", "limit", "left", "resets", "state"], rows)


COMMANDS: list[click.Command] = [show_budgets]
