"""The output of `acsd show`."""

from typing import Any

import click

from acsd.cli.formatting import escape_unprintable
from acsd.cli.output import format_count, format_timestamp
from acsd.cli.views.tables import print_table

MAX_DESCRIPTION_CHARS = 80

_STATE_NOTES = {
    "archived": "stub",
    "condensed": "condensed turns",
    "synthetic": "added by acsd",
    "placeholder": "placeholder for a missing result",
}


def print_prompt(report: dict[str, Any]) -> None:
    if report["retired"]:
        click.echo("This prompt precedes a reset. The next call starts from the client's own history.")
    if report["observed"]:
        click.echo("acsd only observed this call, so the client's own prompt was sent.")
    if report["tools"]:
        _print_section(format_count(len(report["tools"]), "tool"), ", ".join(report["tools"]))
    for text in report["system"]:
        _print_section("system", text)
    for message in report["messages"]:
        notes = [
            f"{message['position']} {message['role']}",
            format_count(message["tokens"], "token"),
            message["attachments"] and format_count(message["attachments"], "attachment"),
            _STATE_NOTES.get(message["state"]),
            message["recallId"] and f"acsd recall {message['recallId']}",
        ]
        _print_section(", ".join(filter(None, notes)), message["text"])


def print_trims(report: dict[str, Any]) -> None:
    if not report["trims"]:
        click.echo("acsd has not trimmed this conversation.")
    for number, trim in enumerate(report["trims"], 1):
        heading = (
            f"Trim {number}, {format_timestamp(1000 * trim['at'])}: acsd {'would have ' * trim['observed']}"
            f"{trim['reason']}, from {trim['tokensBefore']:,} to {trim['tokensAfter']:,} tokens"
        )
        click.secho("\n" * (number > 1) + heading, bold=True)
        rows = [
            [
                message["recallId"],
                f"{message['originalTokens']:,}",
                "condensed" if message["text"] is None else "stub",
                f"{message['tool']} {message['kind']}: {message['gist']}".strip()[:MAX_DESCRIPTION_CHARS],
            ]
            for message in trim["removed"]
        ]
        print_table(["recall id", "tokens", "now", "message"], rows, text_columns=(0, 2, 3))


def _print_section(heading: str, text: str) -> None:
    """Print `text` indented, so that it cannot be mistaken for a heading."""
    click.secho(f"[{heading}]", bold=True)
    lines = (escape_unprintable(line.removesuffix("\r").expandtabs()) for line in text.removesuffix("\n").split("\n"))
    click.echo("".join(f"  {line}\n" for line in lines).encode(errors="replace"), nl=False)
