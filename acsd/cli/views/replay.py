"""The output of `acsd replay`: the estimated cost of each project or session, and the total."""

from datetime import datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

from acsd.cli.formatting import LEVER_LABELS
from acsd.cli.output import format_count
from acsd.cli.views.rendering import (
    UNKNOWN,
    create_console,
    create_numeric_column,
    create_table,
    format_cost,
    format_percentage,
    render_escaped,
    render_saving,
)

MAX_NOTES = 8
MAX_MODELS_PER_ROW = 2
CAVEAT = (
    "This is an estimate at list prices for API keys. The model's replies are the recorded ones, so it cannot show how"
    " the model would have done with a trimmed prompt."
)

Row = dict[str, Any]


def print_replay_report(report: dict[str, Any], is_by_session: bool) -> None:
    console, total = create_console(), report["total"]
    rows = [row for row in report["files" if is_by_session else "projects"] if row["calls"]]
    if rows:
        _print_table(console, rows, total)
    notes = [f"{file['file']}: {note}" for file in report["files"] for note in file["notes"]]
    for note in notes[:MAX_NOTES]:
        console.print(render_escaped(note, "dim"), soft_wrap=True)
    if len(notes) > MAX_NOTES:
        console.print(f"--json lists {format_count(len(notes) - MAX_NOTES, 'more note')}.", style="dim")
    if left_out_count := len(report["leftOut"]):
        console.print(
            f"Left out: {format_count(left_out_count, 'session')} that already ran through acsd, or whose prompts"
            " something else shortened. `acsd usage` shows what acsd saved."
        )
    if total["unpricedCalls"]:
        console.print(f"No price is known for {format_count(total['unpricedCalls'], 'call')}.")
    if total["calls"] > total["unpricedCalls"]:
        _print_summary(console, rows, total)
    elif not (rows or left_out_count):
        console.print("No model call is recorded there.")


def _print_table(console: Console, rows: list[Row], total: Row) -> None:
    table = create_table(
        Column("Project", overflow="fold"),
        Column("Date", min_width=10),
        Column("Model", overflow="fold"),
        *map(create_numeric_column, ("Calls", "Direct", "Saved", "")),
    )
    for row in rows:
        models = [*row["models"][:MAX_MODELS_PER_ROW], *["..."] * (len(row["models"]) > MAX_MODELS_PER_ROW)]
        labels = render_escaped(_format_project(row)), _format_dates(row), Text("\n").join(map(render_escaped, models))
        table.add_row(*labels, *_format_cells(row), end_section=row is rows[-1])
    if len(rows) > 1:
        table.add_row("Total", "", "", *_format_cells(total), style="bold")
    console.print(table, "", sep="\n")


def _print_summary(console: Console, rows: list[Row], total: Row) -> None:
    saved, direct = total["savedUsd"], total["direct"]["costUsd"]
    outcome = f"saved {format_cost(saved)}" if saved >= 0 else f"cost {format_cost(-saved)} more"
    console.print(Text.assemble((f"acsd would have {outcome}", "bold"), f" on {format_cost(direct)}."))
    for name, row in [("In total", total), *((_format_project(row), row) for row in rows if len(rows) > 1)]:
        amounts = sorted(row["savedByLever"].items(), key=lambda item: -item[1])
        if levers := [f"{LEVER_LABELS[lever]} {format_cost(usd)}" for lever, usd in amounts if abs(usd) >= 5e-5]:
            console.print(render_escaped(f"  {name}: {', '.join(levers)}"))
    console.print(CAVEAT, style="dim")


def _format_project(row: Row) -> str:
    """Return the project of `row` relative to the home directory. A log without one is named by its file."""
    if not row["project"]:
        return Path(row["file"]).name if "file" in row else "(unknown)"
    path, home = Path(row["project"]), Path.home()
    return str("~" / path.relative_to(home) if path.is_relative_to(home) else path)


def _format_dates(row: Row) -> str:
    timestamps = filter(None, (row["firstCallAt"], row["lastCallAt"]))
    return "\n".join(dict.fromkeys(f"{datetime.fromtimestamp(at / 1000):%Y-%m-%d}" for at in timestamps))


def _format_cells(row: Row) -> list[str | Text]:
    direct, saved = row["direct"]["costUsd"], row["savedUsd"]
    if row["calls"] == row["unpricedCalls"]:
        return [f"{row['calls']:,}", UNKNOWN, UNKNOWN, ""]
    cost = format_cost(direct) + "+" * bool(row["unpricedCalls"])
    return [f"{row['calls']:,}", cost, render_saving(saved), format_percentage(saved, direct)]
