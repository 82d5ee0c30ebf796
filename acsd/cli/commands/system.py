"""The system commands: doctor, completion and service."""

import click

from acsd.cli.commands.service import service_group
from acsd.cli.options import json_option
from acsd.cli.output import print_json
from acsd.escaping import escape_unprintable

LEVEL_COLORS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command(name="doctor")
@click.option("--offline", is_flag=True, help="Contact no upstream.")
@json_option
def run_doctor(offline: bool, as_json: bool) -> None:
    """Check the setup, and print a fix for each fault. Exits with 1 if any fault is found."""
    from acsd.cli.diagnostics import run_checks

    findings = list(run_checks(offline))
    is_healthy = all(finding.level != "fault" for finding in findings)
    if as_json:
        print_json({"ok": is_healthy, "findings": [finding._asdict() for finding in findings]})
    else:
        for check, level, detail, fix in findings:
            click.echo(f"{click.style(f'{level:<8}', fg=LEVEL_COLORS[level])} {check:<12} {escape_unprintable(detail)}")
            if fix:
                click.echo(f"{'':<22}{escape_unprintable(fix)}")
    raise SystemExit(0 if is_healthy else 1)


@click.command(name="completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(context: click.Context, shell: str) -> None:
    """Print the shell completion script for acsd."""
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "acsd", "_ACSD_COMPLETE", f"{shell}_source")


COMMANDS = [run_doctor, print_completion_script, service_group]
