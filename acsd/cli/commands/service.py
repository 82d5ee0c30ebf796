"""The `service` commands, which install and uninstall a systemd user unit or a launchd agent."""

import os
import re
import shlex
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import click

from acsd.cli.daemon_client import DaemonClient, get_acsd_command, resolve_path_variables
from acsd.cli.options import upstream_option
from acsd.config import document
from acsd.config.state_directory import POLL_INTERVAL_SECONDS, SERVICE_VARIABLE, Address
from acsd.errors import UserError

SERVICE_NAME = "acsd"
START_TIMEOUT_SECONDS = 15
STOP_TIMEOUT_SECONDS = 600
# A service does not inherit the shell's environment. API keys are excluded, since these are written to its file.
INHERITED_VARIABLES = (
    *("ACS_HOST", "ACS_PORT", "XDG_CONFIG_HOME", "XDG_STATE_HOME"),
    *(spelling for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy") for spelling in (name, name.upper())),
)

Command = list[str]


class ServiceDefinition(NamedTuple):
    """The path and text of a service file, and the commands that control the service."""

    path: Path
    text: str
    start_commands: list[Command]
    stop_command: Command
    restart_command: Command
    pause_command: Command  # stops the daemon until `resume_command` or the next login
    resume_command: Command
    key_location_hint: str


def build_systemd_service(command: Command, variables: Mapping[str, str]) -> ServiceDefinition:
    """Return a systemd user unit that runs `command` with the environment `variables`."""

    def quote_value(text: str) -> str:
        escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
        return f'"{escaped}"'

    directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    env_file, (program, *arguments) = directory / SERVICE_NAME / "service.env", command
    lines = [
        "[Unit]",
        "Description=acsd, the daemon between LLM agents and their providers",
        "StartLimitIntervalSec=0",
        "\n[Service]",
        "ExecStart="
        + " ".join([quote_value(program), *(quote_value(argument).replace("$", "$$") for argument in arguments)]),
        *(f"Environment={quote_value(f'{name}={value}')}" for name, value in variables.items()),
        f"EnvironmentFile=-{str(env_file).replace('%', '%%')}",
        "Restart=always",
        "RestartSec=1",
        # Signal only the main process: the binary runs as two, and a second SIGTERM aborts calls in flight.
        "KillMode=mixed",
        f"TimeoutStopSec={STOP_TIMEOUT_SECONDS}",
        "\n[Install]",
        "WantedBy=default.target\n",
    ]
    systemctl = ["systemctl", "--user"]
    restart = [*systemctl, "restart", SERVICE_NAME]
    return ServiceDefinition(
        path=directory / "systemd" / "user" / f"{SERVICE_NAME}.service",
        text="\n".join(lines),
        start_commands=[[*systemctl, "daemon-reload"], [*systemctl, "enable", SERVICE_NAME], restart],
        stop_command=[*systemctl, "disable", "--now", SERVICE_NAME],
        restart_command=restart,
        pause_command=[*systemctl, "stop", SERVICE_NAME],
        resume_command=[*systemctl, "start", SERVICE_NAME],
        key_location_hint=f"as NAME=value lines in {env_file}",
    )


def build_launchd_service(command: Command, variables: Mapping[str, str]) -> ServiceDefinition:
    """Return a launchd agent that runs `command` with the environment `variables`."""
    import plistlib

    agent = {
        "Label": SERVICE_NAME,
        "ProgramArguments": command,
        "EnvironmentVariables": dict(variables),
        "RunAtLoad": True,
        "KeepAlive": True,
        "ExitTimeOut": STOP_TIMEOUT_SECONDS,
    }
    path, domain = Path.home() / "Library" / "LaunchAgents" / f"{SERVICE_NAME}.plist", f"gui/{os.getuid()}"
    bootstrap, bootout = (
        ["launchctl", "bootstrap", domain, str(path)],
        ["launchctl", "bootout", f"{domain}/{SERVICE_NAME}"],
    )
    return ServiceDefinition(
        path=path,
        text=plistlib.dumps(agent).decode(),
        start_commands=[bootstrap],
        stop_command=bootout,
        restart_command=["launchctl", "kickstart", "-k", f"{domain}/{SERVICE_NAME}"],
        pause_command=bootout,
        resume_command=bootstrap,
        key_location_hint=f"as api_key in {document.get_config_path()}",
    )


@click.group(name="service")
def service_group() -> None:
    """Start acsd at login, and keep it running."""


@service_group.command(name="install")
@upstream_option
@click.option("--dry-run", is_flag=True, help="Print the file and the commands, and change nothing.")
def install_service(upstream: str | None, dry_run: bool) -> None:
    """Install and start a systemd user unit or a launchd agent."""
    from acsd.config.loading import ConfigSources

    ConfigSources(os.environ, upstream).load_config()
    service, daemon = _build_service(upstream), DaemonClient()
    if dry_run:
        text = re.sub(r"(://[^/:@\s]*):[^/\s]*@", r"\1:***@", service.text)  # a proxy URL may hold a password
        click.echo("\n".join([f"# {service.path}", text, *map(shlex.join, service.start_commands)]))
        return
    if daemon.is_running() and not daemon.send_request("GET", "/admin/launch")["isService"]:
        raise UserError("acsd is running outside the service; run `acsd stop` first")
    if service.path.exists():
        _run_command(service.stop_command, may_fail=True)
    try:
        service.path.parent.mkdir(parents=True, exist_ok=True)
        service.path.touch()
        service.path.chmod(0o600)
        service.path.write_text(service.text, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write {service.path}: {error.strerror}") from None
    click.echo(f"Wrote {service.path}")
    for command in service.start_commands:
        _run_command(command)
    click.echo(f"The service does not see your shell's variables. Put any keys it needs {service.key_location_hint}")


@service_group.command(name="uninstall")
def uninstall_service() -> None:
    """Stop the service and remove its file. The configuration and data are kept."""
    service = _build_service(None)
    if not service.path.exists():
        raise UserError(f"no service is installed at {service.path}")
    _run_command(service.stop_command, may_fail=True)
    service.path.unlink()
    click.echo(f"Removed {service.path}")


@service_group.command(name="start")
def start_service() -> None:
    """Start the daemon if it is not running: as the service if one is installed, and detached otherwise."""
    ensure_daemon_running(DaemonClient())


def ensure_daemon_running(daemon: DaemonClient) -> Address:
    """Return the address of the daemon, starting it if needed. Prints nothing, since hooks call it."""
    import subprocess

    if not daemon.is_running() and is_service_installed():
        # The manager is unreachable in some shells, such as cron's. A detached daemon is then started instead.
        has_started = not subprocess.run(_build_service(None).resume_command, capture_output=True).returncode
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while has_started and not daemon.directory.read_running_address() and time.monotonic() < deadline:
            time.sleep(POLL_INTERVAL_SECONDS)
    return daemon.directory.read_running_address() or daemon.start_daemon(None)


def is_service_installed() -> bool:
    """Return whether a service is installed for the configuration file and state directory in this environment."""
    try:
        installed_text = _build_service(None).path.read_text(encoding="utf-8")
    except (UserError, OSError):
        return False
    paths = resolve_path_variables(os.environ)
    return all(
        paths[name] in installed_text if name in paths else name not in installed_text
        for name in ("ACS_CONFIG", "ACS_STATE_DIR")
    )


def restart_service() -> None:
    _run_command(_build_service(None).restart_command)


def pause_service() -> None:
    """Stop the daemon through its manager, which would otherwise restart it."""
    _run_command(_build_service(None).pause_command)


def _build_service(upstream: str | None) -> ServiceDefinition:
    """Return the definition for this system's service manager.

    Raise UserError if there is no manager, or if the upstream URL has a query string.
    """
    from shutil import which

    from acsd.upstream.tls import CA_VARIABLES

    variables = {name: os.environ[name] for name in INHERITED_VARIABLES if os.environ.get(name)}
    variables |= {name: str(Path(os.environ[name]).absolute()) for name in CA_VARIABLES if os.environ.get(name)}
    variables |= resolve_path_variables(os.environ) | {SERVICE_VARIABLE: "1"}
    if base_url := os.environ.get("ACS_UPSTREAM_BASE_URL"):
        variables["ACS_UPSTREAM_BASE_URL"] = base_url
    if "?" in f"{upstream}{base_url}":
        raise UserError("the upstream URL has a query, which may hold a key; set base_url in the configuration instead")
    command = [*get_acsd_command(), "start", "--foreground", *(["--upstream", upstream] if upstream else [])]
    for program, build_definition in (("systemctl", build_systemd_service), ("launchctl", build_launchd_service)):
        if sys.platform != "win32" and which(program):
            return build_definition(command, variables)
    raise UserError("this system has neither systemd nor launchd; run `acsd start` at login instead")


def _run_command(command: Command, may_fail: bool = False) -> None:
    import subprocess

    click.echo(f"Running {shlex.join(command)}")
    if (exit_code := subprocess.run(command, check=False).returncode) and not may_fail:
        raise UserError(f"{command[0]} failed with exit code {exit_code}")
