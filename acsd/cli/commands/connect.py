"""The commands that make and undo an agent's persistent setup: connect and disconnect."""

import os
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from acsd.cli.daemon_client import DaemonClient, get_acsd_command, resolve_path_variables
from acsd.cli.options import json_option
from acsd.cli.output import print_json
from acsd.config import document
from acsd.config.presets import PRESETS
from acsd.config.state_directory import Address, get_connect_host
from acsd.errors import ProxyError, UserError
from acsd.escaping import escape_unprintable

if TYPE_CHECKING:
    from collections.abc import Collection

    from acsd.config.schema import Config
    from acsd.launch.connection import Connection
    from acsd.launch.setup_target import SetupStep

DEFAULT_KEY_VARIABLE = "PROVIDER_API_KEY"
DEFAULT_WINDOW_TOKENS = 128_000
DIFF_COLORS = {"+": "green", "-": "red"}


@click.command(name="connect")
@click.argument("client", required=False)
@click.option("--apply", "applies", is_flag=True, help="Make the edits and show them as a diff.")
@click.option("--model", metavar="NAME", help="Add a provider with this model, for clients that require one.")
@click.option("--upstream", metavar="URL_OR_PRESET", help="Send the calls here, not to the agent's own provider.")
@click.option("--statusline", is_flag=True, help="Also set Claude Code's status line to `acsd statusline`.")
@json_option
def connect_client(
    client: str | None, applies: bool, model: str | None, upstream: str | None, statusline: bool, as_json: bool
) -> None:
    """Print the persistent setup for an agent, or make it with --apply. Lists the agents if CLIENT is omitted."""
    from acsd.config.loading import ConfigSources
    from acsd.launch import setups
    from acsd.launch.connection import Connection
    from acsd.launch.launch import AcsdCommand
    from acsd.launch.setup_edits import APPLICABLE_SETUPS
    from acsd.launch.setup_target import MODEL_PLACEHOLDER, SetupStep, SetupTarget

    if client is None and not applies:
        print_json({"clients": list(setups.SETUPS)}) if as_json else click.echo("\n".join(setups.SETUPS))
        return
    name = _resolve_client(client or "", APPLICABLE_SETUPS if applies or upstream else setups.SETUPS)
    if model and any(char in "\"'`$\\!" or char.isspace() for char in model):
        raise click.BadParameter(f"{model!r} must not contain whitespace, quotes, $, \\ or !", param_hint="--model")
    if statusline and name != "claude":
        raise click.UsageError("--statusline applies only to claude")
    config, daemon = ConfigSources(os.environ).load_config(), DaemonClient()
    status = daemon.send_request("GET", "/admin/status") if daemon.is_running() else None
    default_upstream = status["upstream"] if status else config.upstream.base_url
    connection = Connection(daemon.directory.path, name)
    status_line_was_set = any(edit.path == ("statusLine",) for edit in connection.list_applied_edits())
    connection.stage_undo()
    target = SetupTarget(
        url=status["url"] if status else Address(0, get_connect_host(config.host), config.port).url,
        config=config,
        config_file=document.get_config_path(),
        upstream=upstream,
        model=model or MODEL_PLACEHOLDER,
        window_tokens=(_find_window_tokens(config, model) if model else None) or DEFAULT_WINDOW_TOKENS,
        key_variable=_find_key_variable(config, upstream, default_upstream),
        acsd=AcsdCommand(get_acsd_command(), resolve_path_variables(os.environ)),
        sets_status_line=statusline or status_line_was_set,
        environ=os.environ,
        read_tree=connection.read_tree,
    )
    setup = setups.build_setup(name, target, has_upstream=bool(upstream or default_upstream), is_applied=applies)
    report = {"client": name, "baseUrl": target.base_url}
    if applies:
        if not config.port and not status:
            raise UserError("a persistent setup needs a fixed port, but `port` is 0")
        daemon.directory.ensure_exists()
        connection.stage_edits(setup.edits)
        diff = _write_changes(connection, as_json)
        steps = [*setup.steps, *_start_daemon(daemon)]
        if not as_json:
            click.echo(f"{name} is {'now' if diff else 'already'} connected; `acsd disconnect {name}` undoes it.\n")
        report["diff"] = diff
    else:
        steps = [*setups.format_edit_steps(setup.edits, target.config_file), *setup.steps]
        if not status:
            steps.append(SetupStep("Start the daemon (`acsd service install` keeps it running)", "acsd start"))
    if as_json:
        print_json({**report, "steps": list(map(asdict, steps))})
        return
    for number, step in enumerate(steps, 1):
        click.echo(click.style(f"{number}. {step.do}", bold=True) + (f":\n\n{step.text}\n" if step.text else ".\n"))
    if name in APPLICABLE_SETUPS and not applies:
        click.echo("Add --apply to have acsd make these edits.")


@click.command(name="disconnect")
@click.argument("client")
@json_option
def disconnect_client(client: str, as_json: bool) -> None:
    """Undo the edits of `acsd connect CLIENT --apply`. Your own later edits are kept."""
    from acsd.cli.leaving import describe_oversized_sessions
    from acsd.launch.connection import Connection
    from acsd.launch.setup_edits import APPLICABLE_SETUPS
    from acsd.launch.setups import AGENT_NAMES

    name = _resolve_client(client, APPLICABLE_SETUPS)
    connection = Connection(DaemonClient().directory.path, name)
    was_connected = bool(connection.list_applied_edits())
    notes = [
        f"{'.'.join(edit.path)} in {edit.file} has been changed since, and is left as it is."
        for edit in connection.list_overridden_edits()
    ]
    connection.stage_undo()
    diff = _write_changes(connection, as_json)
    notes += [
        f"{variable} points to acsd; remove it from your shell's profile."
        for variable, value in os.environ.items()
        if value.endswith(f"/run/{name}")
    ]
    try:
        notes += describe_oversized_sessions(agent=AGENT_NAMES.get(name, name))
    except UserError as error:
        notes.append(f"cannot check the size of its sessions: {error}")
    if as_json:
        print_json({"client": name, "wasConnected": was_connected, "diff": diff, "notes": notes})
        return
    click.echo(f"{name} is disconnected." if was_connected else f"{name} has no applied setup to undo.")
    for note in notes:
        click.echo(f"Note: {escape_unprintable(note)}")


def _resolve_client(client: str, names: "Collection[str]") -> str:
    from acsd.launch.setups import ALIASES

    name = ALIASES.get(client.lower(), client.lower())
    if name not in names:
        raise click.BadParameter(f"choose from {', '.join(names)}", param_hint="CLIENT")
    return name


def _write_changes(connection: "Connection", as_json: bool) -> str:
    """Write the staged changes and return their diff, which is also printed unless `as_json` is set."""
    lines = [escape_unprintable(line.expandtabs()) for line in connection.format_diff()]
    connection.write_files()
    for line in () if as_json else lines:
        click.secho(line, fg=DIFF_COLORS.get(line[0]))
    return "\n".join(lines)


def _start_daemon(daemon: DaemonClient) -> "list[SetupStep]":
    """Start the daemon if it is not running. Return the step that keeps it running, if that is still needed."""
    from acsd.cli.commands.service import ensure_daemon_running, is_service_installed
    from acsd.launch.setup_target import SetupStep

    ensure_daemon_running(daemon)
    instruction = "The agent's calls fail while the daemon is down. To keep it running, run"
    return [] if is_service_installed() else [SetupStep(instruction, "acsd stop && acsd service install")]


def _find_key_variable(config: "Config", upstream: str | None, default_upstream: str | None) -> str | None:
    """Return the variable whose value a new provider sends as its key, or None if acsd supplies the key."""
    if config.auth_token_env or (not upstream and (config.upstream.api_key or config.upstream.api_key_env)):
        return config.auth_token_env
    provider = upstream or default_upstream
    variables = (preset.api_key_env for name, preset in PRESETS.items() if provider in (name, preset.base_url))
    return next(variables, DEFAULT_KEY_VARIABLE)


def _find_window_tokens(config: "Config", model: str) -> int | None:
    """Return the context window of `model`, or None if it is unknown."""
    from acsd.upstream.catalog import get_model_info
    from acsd.upstream.routing import resolve_route

    # Routing needs an upstream. With a placeholder URL, the catalog still finds the model by its vendor.
    upstream = config.upstream.model_copy(update={"base_url": config.upstream.base_url or "http://localhost"})
    with suppress(ProxyError):
        route = resolve_route(model, config.model_copy(update={"upstream": upstream}), os.environ)
        return get_model_info(model, route, config, time.time()).window_tokens
    return None


COMMANDS = [connect_client, disconnect_client]
