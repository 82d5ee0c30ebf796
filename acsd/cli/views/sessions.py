"""The table that `acsd sessions` prints."""

import shutil
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from acsd.cli.formatting import escape_unprintable, format_total_cost, format_usd
from acsd.cli.views.tables import print_table

MIN_TITLE_CHARS = 24


def print_sessions(report: dict[str, Any]) -> None:
    sessions = report["sessions"]
    has_observed = any(session["observedCalls"] for session in sessions)
    savings = {"savedUsd": "saved"} | ({"wouldSaveUsd": "would save"} if has_observed else {})
    headers = ["session", "project", "agent", "calls", "cost", *savings.values(), "last used"]
    rows = [
        [
            session["session"],
            _abbreviate_home(session["project"]) or "-",
            session["agent"] or "-",
            f"{session['calls']:,}",
            format_total_cost(session),
            *(format_usd(session[name]) for name in savings),
            datetime.fromtimestamp(session["lastCallAt"]).strftime("%Y-%m-%d %H:%M"),
        ]
        for session in sessions
    ]
    used_width = sum(2 + max(map(len, column)) for column in zip(headers, *rows, strict=True))
    title_width = max(MIN_TITLE_CHARS, shutil.get_terminal_size().columns - used_width) if sys.stdout.isatty() else None
    for row, session in zip(rows, sessions, strict=True):
        row.append(escape_unprintable(session["title"])[:title_width])
    print_table([*headers, "title"], rows, text_columns=(0, 1, 2, len(headers) - 1, len(headers)))
    if hidden_count := report["sessionCount"] - len(sessions):
        click.echo(f"{hidden_count:,} more; --limit 0 lists all.", err=True)


def _abbreviate_home(path: str) -> str:
    home = str(Path.home())
    return "~" + path.removeprefix(home) if f"{path}/".startswith(f"{home}/") else path
