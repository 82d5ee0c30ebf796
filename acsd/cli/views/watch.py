"""The live view: health, budgets, sessions with their waterlines, and the latest calls."""

import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from acsd.cli.daemon_client import DaemonClient
from acsd.cli.formatting import format_total_cost
from acsd.cli.output import format_count
from acsd.cli.views.limits import describe_alert, describe_budget, describe_quota, select_budgets
from acsd.cli.views.rendering import (
    UNKNOWN,
    create_console,
    create_numeric_column,
    create_table,
    format_cost,
    format_percentage,
    format_tokens,
    render_escaped,
    render_saving,
)
from acsd.errors import UserError

POLL_INTERVAL_SECONDS = 1.0
SNAPSHOT_TTL_SECONDS = 30
SIZE_BAR_WIDTH = 12
# Each segment has a distinct character, so that the bar is readable without color.
SIZE_BAR_SEGMENTS = {"prefixTokens": ("█", "blue"), "archiveTokens": ("▒", "magenta"), "recentTokens": ("▓", "cyan")}
STATIC_VIEW_TABLE_ROWS = 20
RESERVED_LINE_COUNT = 8
MAX_SESSION_BUDGETS = 2
MAX_ALERTS = 3

Snapshot = dict[str, Any]


def fetch_snapshot(daemon: DaemonClient, previous: Snapshot | None = None) -> Snapshot:
    """Return the daemon's health and statistics.

    The statistics of `previous` are reused if there has been no call since, for up to SNAPSHOT_TTL_SECONDS.
    """
    health, now = daemon.send_request("GET", "/admin/pulse"), time.time()
    budgets = {"budgets": health["budgets"]}
    if (
        previous
        and previous["health"]["lastCall"] == health["lastCall"]
        and now - previous["at"] < SNAPSHOT_TTL_SECONDS
    ):
        return previous | {"health": health, **budgets}
    return {"at": now, "health": health, **budgets, **daemon.send_request("GET", "/admin/overview?period=1d")}


def print_static_view(daemon: DaemonClient) -> None:
    console = create_console()
    console.print(_render_view(fetch_snapshot(daemon), console.width, 2 * STATIC_VIEW_TABLE_ROWS))


def run_live_view(daemon: DaemonClient) -> None:
    """Refresh the view until Ctrl+C. Polling continues while the daemon is down or restarting."""
    console, snapshot = create_console(), None
    with suppress(KeyboardInterrupt), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            try:
                snapshot = fetch_snapshot(daemon, snapshot)
                live.update(_render_view(snapshot, console.width, console.height - RESERVED_LINE_COUNT), refresh=True)
            except UserError as error:
                live.update(render_escaped(f"{error}. Waiting; Ctrl+C ends this view.", "red"), refresh=True)
            time.sleep(POLL_INTERVAL_SECONDS)


def _render_view(snapshot: Snapshot, width: int, row_count: int) -> RenderableType:
    header_lines = [
        *_render_health(snapshot["health"]),
        _render_totals(snapshot["totals"]),
        *_render_limits(snapshot["health"]),
    ]
    calls = sorted([*snapshot["latestCalls"], *snapshot["health"]["rejectedCalls"]], key=lambda call: -call["at"])
    if not calls:
        return Group(*header_lines, "", "No call has passed through acsd yet.")
    row_count = max(2, row_count + 2 - len(header_lines))
    sessions = _render_sessions(snapshot["sessions"], width, max(row_count // 2, row_count - len(calls)))
    return Group(*header_lines, "", sessions, "", _render_calls(calls[: row_count - sessions.row_count], width))


def _render_health(health: Snapshot) -> list[Text]:
    hours, seconds = divmod(health["uptimeSeconds"], 3600)
    state = (
        f" {health['mode']}, up {hours}h {seconds // 60}m, {format_count(health['callsInFlight'], 'call')} in flight"
    )
    faults = [f"{format_count(count, 'fault')} in {kind}; see `acsd logs`" for kind, count in health["faults"].items()]
    errors = [render_escaped(error, "red") for error in (health["configError"], *faults) if error]
    return [Text.assemble((f"acsd {health['version']}", "bold"), state), *errors]


def _render_totals(totals: Snapshot) -> Text:
    hit_rate = format_percentage(totals["cacheReadTokens"], totals["reportedTokens"])
    line = Text(
        f"Today: {format_count(totals['calls'], 'call')}, {hit_rate} cached,"
        f" cost {format_total_cost(totals, UNKNOWN)}, saved "
    )
    line += render_saving(totals["savedUsd"])
    return line + Text(", would save ") + render_saving(totals["wouldSaveUsd"]) if totals["wouldSaveUsd"] else line


def _render_limits(health: Snapshot) -> list[Text]:
    budgets = select_budgets(health["budgets"], MAX_SESSION_BUDGETS)
    return [
        *(render_escaped(f"Budget {describe_budget(row)}", "red" if row["tripped"] else "") for row in budgets),
        *(render_escaped(f"Quota {describe_quota(row)}", "red" if row["tripped"] else "") for row in health["quotas"]),
        *(
            render_escaped(describe_alert(alert), "bold red" if alert["blocking"] else "yellow")
            for alert in health["alerts"][:MAX_ALERTS]
        ),
    ]


def _render_sessions(sessions: list[Snapshot], width: int, max_rows: int) -> Table:
    name_column = Column("Session", no_wrap=True, max_width=max(10, width - 64))
    table = create_table(
        name_column,
        "Lane",
        Column("Waterline", no_wrap=True),
        *map(create_numeric_column, ("Trims", "Calls", "Cached", "Cost", "Saved")),
    )
    rows = []
    for session in sessions:
        main_agent, *other_agents = session["agents"]
        rows.append((session["session"], main_agent | session))  # the session's totals
        for agent in other_agents:
            rows.append((f"└ {agent['taskName'] or agent['taskId'] or agent['title'] or agent['album'] or '-'}", agent))
    for name, row in rows[:max_rows]:
        table.add_row(
            render_escaped(name),
            row["lane"],
            _render_size_bar(row["tank"]) if row["tank"] else "",
            str(row["tank"]["trims"]) if row["tank"] else "",
            f"{row['calls']:,}",
            format_percentage(row["cacheReadTokens"], row["reportedTokens"]),
            format_total_cost(row, UNKNOWN),
            Text(f"({format_cost(row['wouldSaveUsd'])})", "dim")
            if row["observedCalls"] == row["calls"]
            else render_saving(row["savedUsd"]),
        )
    return table


def _render_size_bar(prompt_size: Snapshot) -> Text:
    """Render `prompt_size` as a bar that is full at the trim trigger."""
    bar, cumulative_tokens, max_tokens = Text(), 0, max(prompt_size["triggerTokens"], prompt_size["totalTokens"])
    for segment, (character, color) in SIZE_BAR_SEGMENTS.items():
        cumulative_tokens += prompt_size[segment]
        cell_count = round(SIZE_BAR_WIDTH * cumulative_tokens / max_tokens) - len(bar)
        bar.append(character * cell_count, color)
    return bar.append("·" * (SIZE_BAR_WIDTH - len(bar)), "dim").append(
        f" {format_tokens(prompt_size['totalTokens']):>5}"
    )


def _render_calls(calls: list[Snapshot], width: int) -> Table:
    name_columns = (Column(name, no_wrap=True, max_width=max(6, (width - 56) // 2)) for name in ("Session", "Model"))
    table = create_table(
        Column("Time", no_wrap=True),
        *name_columns,
        *map(create_numeric_column, ("Status", "Input", "Cached", "Output", "Cost", "Took")),
    )
    for call in calls:
        cells = [
            Text(datetime.fromtimestamp(call["at"]).strftime("%H:%M:%S")),
            render_escaped(call["session"] or ""),
            render_escaped(call["model"]),
            Text(str(call["status"]), "red" if call["status"] >= 400 else ""),
        ]
        table.add_row(*cells, *(["refused"] if "code" in call else _format_call_usage(call)))
    return table


def _format_call_usage(call: Snapshot) -> list[str]:
    return [
        format_tokens(call["inputTokens"]),
        "reply" if call["replyCache"] else format_percentage(call["cacheReadTokens"], call["inputTokens"]),
        "refresh" if call["purpose"] else format_tokens(call["outputTokens"]),
        format_cost(call["costUsd"]),
        f"{call['seconds']:.1f}s",
    ]
