"""The output of `acsd explain`: the saving by lever, each cache miss, the totals by cause, and advice."""

from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from acsd.cli.formatting import LEVER_LABELS
from acsd.cli.output import format_count, format_timestamp
from acsd.cli.views.rendering import (
    create_console,
    create_numeric_column,
    create_table,
    format_cost,
    format_percentage,
    render_escaped,
    render_saving,
)

INDENT = (0, 0, 0, 2)


def print_explanation(report: dict[str, Any], max_misses: int | None) -> None:
    """Print `report`, listing only the latest `max_misses` misses, or all of them if it is None."""
    console, misses = create_console(), report["misses"]
    if not report["calls"]:
        console.print(
            "This session has made no call yet." if report["session"] else "No call has passed through acsd yet."
        )
        return
    calls_text = "the last " * report["hasEarlierCalls"] + format_count(report["calls"], "call")
    cached_text = f", {format_percentage(report['cacheReadTokens'], report['inputTokens'])} of input cached" * bool(
        report["inputTokens"]
    )
    console.print(
        Text.assemble(render_escaped(f"Session {report['session']}", "bold"), f": {calls_text}{cached_text}.")
    )
    console.print(f"It cost {format_cost(report['costUsd'])}. The net saving is {format_cost(report['savedUsd'])}.")
    _print_levers(console, report)
    if unreported_count := report["unreportedCalls"]:
        console.print(
            f"{format_count(unreported_count, 'call')} cannot be judged, since the provider reported no cache reads."
        )
    if not misses:
        if report["inputTokens"]:
            console.print("No call missed the cache.")
        return
    listed_misses = misses[-(max_misses or len(misses)) :]
    if len(listed_misses) < len(misses):
        console.print(f"\nThe latest {len(listed_misses)} of {len(misses):,} misses (--all lists every one):")
    for miss in listed_misses:
        _print_miss(console, miss)
    summary = create_table(
        "Cause",
        create_numeric_column("Calls"),
        create_numeric_column("Tokens billed again"),
        create_numeric_column("Extra cost"),
    )
    for cause in report["causes"]:
        summary.add_row(
            cause["title"], f"{cause['calls']:,}", f"{cause['lostTokens']:,}", format_cost(cause["costUsd"])
        )
    console.print("", summary, "", Text("What you could change", "bold"), sep="\n")
    for cause in report["causes"]:
        console.print(_add_indent(Text.assemble((f"{cause['title']}. ", "bold"), cause["advice"])))


def _print_levers(console: Console, report: dict[str, Any]) -> None:
    stop_reasons = {stopped["lever"]: stopped["detail"] for stopped in report["stoppedLevers"]}
    table = create_table("Lever", create_numeric_column("Net saving"), "")
    for lever, saved_usd in report["savedByLever"].items():
        if saved_usd or lever in stop_reasons:
            count_note = format_count(report["refreshCalls"], "call") if lever == "refreshes" else ""
            note = f"Stopped: {stop_reasons[lever]}" if lever in stop_reasons else count_note
            table.add_row(LEVER_LABELS[lever].capitalize(), render_saving(saved_usd), note)
    if table.rows:
        console.print("", table, "", sep="\n")
    for alternative in report["alternatives"]:
        saved_usd = alternative["savedUsd"]
        effect = f"saved about {format_cost(saved_usd)}" if saved_usd >= 0 else f"cost {format_cost(-saved_usd)} more"
        console.print(f"{alternative['setting']} would have {effect} at API prices.")


def _print_miss(console: Console, miss: dict[str, Any]) -> None:
    lane = "" if miss["lane"] == "main" else f" (sub-agent {miss['album']})"
    loss = f"{miss['lostTokens']:,} tokens, {format_cost(miss['costUsd'])}"
    console.print(
        Text.assemble(
            "\n", (format_timestamp(1000 * miss["at"]) or "", "dim"), "  ", (miss["title"], "bold"), f"{lane}: {loss}"
        )
    )
    console.print(_add_indent(render_escaped(miss["detail"])))
    if change := miss["change"]:
        before, after = render_escaped(change["before"], "dim"), render_escaped(change["after"], "dim")
        for marker, side, color in (("- ", "removed", "red"), ("+ ", "added", "green")):
            console.print(
                _add_indent(
                    Text.assemble((marker, color), before, render_escaped(change[side], f"bold {color}"), after)
                )
            )


def _add_indent(text: Text) -> Padding:
    return Padding(text, INDENT, expand=False)
