"""Plain tables for the terminal."""

from collections.abc import Container, Sequence

import click

from acsd.cli.formatting import escape_unprintable


def print_table(headers: Sequence[str], rows: Sequence[Sequence[str]], text_columns: Container[int] = (0,)) -> None:
    """Print aligned columns. Cells are never truncated or wrapped, so that names can be copied.

    The columns whose indexes are in `text_columns` are aligned left, and the others right.
    """
    from rich.cells import cell_len

    lines = [list(map(escape_unprintable, row)) for row in [headers, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = []
        for index, (cell, width) in enumerate(zip(line, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(cell + padding if index in text_columns else padding + cell)
        click.echo("  ".join(cells).rstrip())
