"""Output and formatting helpers for commands."""

import json
from collections.abc import Mapping
from datetime import datetime

import click

from acsd.escaping import escape_unprintable


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print `fields` as aligned name and value columns, omitting values that are None."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value is not None:
            click.echo(f"{name:<{width}}  {escape_unprintable(str(value))}")


def escape_control_characters(text: str) -> str:
    """Like `escape_unprintable`, but keep the line breaks of a message that has several lines."""
    return "\n".join(map(escape_unprintable, text.split("\n")))


def format_timestamp(epoch_ms: float | None) -> str | None:
    return datetime.fromtimestamp(epoch_ms / 1000).strftime("%Y-%m-%d %H:%M:%S") if epoch_ms else None


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Format `count` followed by its noun. `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
