"""The `run` command, which routes one agent process through acsd."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlencode

import click

from acsd import __version__
from acsd.cli.commands.service import ensure_daemon_running
from acsd.cli.daemon_client import DaemonClient, get_acsd_command, resolve_path_variables, run_operation
from acsd.config import document
from acsd.config.state_directory import RUN_VARIABLE
from acsd.errors import UserError
from acsd.escaping import escape_unprintable

if TYPE_CHECKING:
    from acsd.launch.launch import Launch

CANNOT_RUN_EXIT_CODE = 126
NOT_FOUND_EXIT_CODE = 127


@click.command(name="run", context_settings={"allow_interspersed_args": False})
@click.option("--upstream", metavar="URL_OR_PRESET", help="Send the calls here, not to the program's own provider.")
@click.option("--client", metavar="NAME", help="Which agent COMMAND starts, if it is a wrapper with another name.")
@click.option("--no-mcp", is_flag=True, help="Do not offer the agent acsd's tools.")
@click.option("--ephemeral", is_flag=True, help="Keep the conversation's text in memory only.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run_agent(
    upstream: str | None, client: str | None, no_mcp: bool, ephemeral: bool, command: tuple[str, ...]
) -> None:
    """Run an agent through acsd, as in `acsd run -- claude`.

    Starts the daemon if needed, and modifies none of your files. Supports claude, codex, gemini, opencode, pi, aider,
    qwen and mini. Any other program receives OPENAI_BASE_URL, ANTHROPIC_BASE_URL and similar variables.
    """
    import secrets
    import tempfile

    from acsd.cli.watchdog import watch_daemon
    from acsd.launch import process, programs
    from acsd.launch.launch import AcsdCommand, Launch

    if client and client not in programs.PREPARERS:
        raise click.BadParameter(f"choose from {', '.join(programs.PREPARERS)}", param_hint="--client")
    if not shutil.which(command[0]) and not Path(command[0]).is_file():
        _print_notice(f"{command[0]}: command not found")
        raise SystemExit(NOT_FOUND_EXIT_CODE)
    program_name, prefix_length = programs.identify_program(command)
    program_name = client or program_name
    daemon, run_id, started_at = DaemonClient(), secrets.token_hex(8), time.time()
    address = ensure_daemon_running(daemon)
    path_variables = resolve_path_variables(os.environ) | {"ACS_STATE_DIR": str(daemon.directory.path)}
    acsd_script = daemon.directory.write_command_script(get_acsd_command(), path_variables)
    search_path = f"{acsd_script.parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"

    def register_upstream(base_url: str) -> str:
        path = f"{launch.registration_url.removeprefix(address.url)}&{urlencode({'upstream': base_url})}"
        return f"{address.url}{daemon.send_request('POST', path)['path']}"

    with tempfile.TemporaryDirectory(prefix="acsd-run-", ignore_cleanup_errors=True) as temp_directory:
        launch = Launch(
            program=list(command[:prefix_length]),
            arguments=list(command[prefix_length:]),
            environ={**os.environ, **resolve_path_variables(os.environ), RUN_VARIABLE: run_id, "PATH": search_path},
            temp_directory=Path(temp_directory),
            register_upstream=register_upstream,
            registration_url=f"{address.url}/admin/runs/{run_id}?"
            + urlencode({"project": Path.cwd()}, errors="replace"),
            token_file=daemon.directory.token_file,
            upstream=upstream,
            access_token=os.environ.get(str(document.read_config_tree().get("auth_token_env", ""))),
            acsd=AcsdCommand(get_acsd_command(), path_variables | {RUN_VARIABLE: run_id}),
            offers_mcp=not no_mcp,
            has_blocking_budget=_has_blocking_budget(),
        )
        if ephemeral or programs.is_ephemeral(program_name, launch):
            if (version := daemon.send_request("GET", "/health")["version"]) != __version__:
                raise UserError(
                    f"the daemon has version {version}, which may store this run's text; run `acsd restart`"
                )
            launch.registration_url += "&ephemeral=1"
        if upstream:
            register_upstream(upstream)  # reject an invalid --upstream before the program starts
        programs.prepare_launch(program_name, launch)
        _check_bypass(launch)
        for note in launch.notes:
            _print_notice(note)
        try:
            with watch_daemon(daemon, address, _print_notice):
                exit_code = process.run_child_process([*launch.program, *launch.arguments], launch.environ)
        except OSError as error:
            _print_notice(f"cannot run {command[0]}: {error.strerror}")
            raise SystemExit(CANNOT_RUN_EXIT_CODE) from None
    _print_run_summary(run_id, started_at, bool(launch.bypass_reasons))
    with suppress(UserError):  # a daemon that is not running holds nothing of the run
        daemon.send_request("POST", f"/admin/runs/{run_id}/end")
    process.exit_with_child_status(exit_code)


def _has_blocking_budget() -> bool:
    with suppress(UserError):
        return any(limit["action"] == "block" for limit in run_operation("budget")["limits"].values())
    return True  # spending fails closed


def _check_bypass(launch: "Launch") -> None:
    """Print why calls would not pass through acsd. Raise UserError if they would escape a blocking budget."""
    for reason in launch.bypass_reasons:
        _print_notice(f"model calls will bypass acsd: {reason}")
    if launch.bypass_reasons and launch.has_blocking_budget:
        raise UserError("the agent was not started, because a blocking budget is set and acsd could not enforce it")


def _print_notice(text: str) -> None:
    click.echo(f"acsd: {escape_unprintable(text)}", err=True)


def _print_run_summary(run_id: str, started_at: float, was_bypassed: bool) -> None:
    """Errors are only reported, so that the program's exit code is preserved."""
    from acsd.cli.run_summary import summarize_run
    from acsd.store.connection import StoreError

    try:
        for line in summarize_run(run_id, started_at, was_bypassed):
            _print_notice(line)
    except (UserError, StoreError, OSError) as error:
        with suppress(OSError):
            _print_notice(f"cannot read the usage of this run: {error}")


COMMANDS = [run_agent]
