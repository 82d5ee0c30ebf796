"""The `acsd` command."""

from typing import Any

import click

from acsd import __version__
from acsd.cli.commands import (
    budget,
    cache,
    config,
    connect,
    daemon,
    demo,
    explain,
    history,
    hook,
    replay,
    reports,
    run,
    sessions,
    system,
    usage,
)
from acsd.cli.output import escape_control_characters
from acsd.errors import UserError


class _RootGroup(click.Group):
    """A command group that reports a UserError as a click error, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except UserError as error:
            raise click.ClickException(escape_control_characters(str(error))) from None


@click.group(cls=_RootGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="acsd", message="%(prog)s %(version)s")
def main() -> None:
    """A local daemon that keeps long-running LLM agents cheap and on their thread."""


for module in (
    budget,
    cache,
    config,
    connect,
    daemon,
    demo,
    explain,
    history,
    hook,
    replay,
    reports,
    run,
    sessions,
    system,
    usage,
):
    for command in module.COMMANDS:
        main.add_command(command)
