"""Helpers for the views that use rich. Pass conversation text through `render_escaped`."""

import io
import sys

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from acsd.cli.formatting import format_usd
from acsd.escaping import escape_unprintable

UNKNOWN = "?"


def create_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # the encoding of a Windows pipe lacks most of Unicode
    return Console(highlight=False, markup=False, emoji=False)


def create_table(*columns: str | Column) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def create_numeric_column(header: str) -> Column:
    return Column(header, justify="right", no_wrap=True)


def render_escaped(text: str, style: str = "") -> Text:
    return Text(escape_unprintable(text), style)


def format_cost(amount: float | None) -> str:
    return UNKNOWN if amount is None else format_usd(amount)


def render_saving(amount: float | None) -> Text:
    return Text(format_cost(amount), "" if not amount else "green" if amount > 0 else "red")


def format_percentage(part: float | None, total: float) -> str:
    return UNKNOWN if part is None else f"{part / total:.0%}" if total else "-"


def format_tokens(count: int) -> str:
    return f"{count / 1e6:.1f}M" if count >= 999_500 else f"{count / 1e3:.0f}k" if count >= 10_000 else f"{count:,}"
