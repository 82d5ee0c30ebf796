"""The commands that control the daemon: start, stop, restart, status, reload and logs."""

import glob
import os
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

from acsd.cli.commands.service import pause_service, restart_service
from acsd.cli.daemon_client import DaemonClient
from acsd.cli.formatting import escape_unprintable, format_total_cost, format_usd
from acsd.cli.options import json_option, upstream_option
from acsd.cli.output import print_fields, print_json
from acsd.cli.views.limits import describe_alert, describe_budget, describe_quota, select_budgets
from acsd.config.state_directory import Address
from acsd.errors import UserError
from acsd.store import backups

LOG_POLL_INTERVAL_SECONDS = 0.2
NOT_RUNNING_EXIT_CODE = 3
MAX_SESSION_BUDGETS = 3


class _LogPosition(NamedTuple):
    """A byte offset in a log file, which keeps its inode when it is rotated."""

    inode: int
    offset: int


_now_option = click.option("--now", is_flag=True, help="Abort the calls in flight instead of waiting for them.")


@click.command(name="start")
@upstream_option
@click.option("--foreground", is_flag=True, help="Do not detach, and also log to the terminal.")
@click.option("--quiet", is_flag=True, help="With --foreground, log only to the file.")
@click.option("--take-over", type=click.Choice(["gently", "now"]), hidden=True)
def start_daemon(upstream: str | None, foreground: bool, quiet: bool, take_over: str | None) -> None:
    """Start the daemon, and return once it is healthy."""
    if foreground:
        from acsd.config.loading import ConfigSources
        from acsd.daemon.main import run_daemon

        predecessor = DaemonClient().get_predecessor(now=take_over == "now") if take_over else None
        run_daemon(ConfigSources(os.environ, upstream), not quiet, predecessor)
        return
    daemon = DaemonClient()
    if daemon.is_running():
        raise daemon.directory.make_already_running_error()
    _start_detached(daemon, upstream)


@click.command(name="stop")
@_now_option
def stop_daemon(now: bool) -> None:
    """Stop the daemon, once the calls in flight have finished."""
    daemon = DaemonClient()
    if not daemon.is_running():
        click.echo(_format_not_running(daemon))
        daemon.directory.pid_file.unlink(missing_ok=True)
        return
    launch = daemon.send_request("GET", "/admin/launch")
    if now or not launch["isService"]:
        daemon.send_request("POST", "/admin/stop?now" if now else "/admin/stop")
    if launch["callsInFlight"] and not now:
        click.echo(f"Waiting for {launch['callsInFlight']} call(s) in flight; `acsd stop --now` aborts them.")
    if launch["isService"]:
        pause_service()  # the manager would otherwise restart the daemon
    daemon.wait_until_stopped()
    click.echo("acsd has stopped.")


@click.command(name="restart")
@upstream_option
@_now_option
def restart_daemon(upstream: str | None, now: bool) -> None:
    """Replace the daemon with a new one. The previous --upstream is kept unless you pass another.

    Calls in flight finish, and new calls are served or queued. If the new daemon cannot start, the old one keeps
    running.
    """
    daemon = DaemonClient()
    if not daemon.is_running():
        _start_detached(daemon, upstream)
        return
    launch = daemon.send_request("GET", "/admin/launch")
    if launch["callsInFlight"] and not now:
        click.echo(f"Waiting for {launch['callsInFlight']} call(s) in flight; `acsd restart --now` aborts them.")
    if not launch["isService"]:
        _report_start(daemon, daemon.restart_daemon(upstream or launch["upstream"], now))
    elif upstream:
        raise UserError("acsd runs as a service; `acsd service install --upstream ...` changes its upstream")
    else:
        from acsd.config.loading import ConfigSources

        ConfigSources(os.environ).load_config()  # validate before stopping the running daemon
        if now:
            daemon.send_request("POST", "/admin/stop?now")
        restart_service()


@click.command(name="status")
@json_option
def show_status(as_json: bool) -> None:
    """Show the daemon's status and today's calls. Exits with 3 if the daemon is not running."""
    daemon = DaemonClient()
    if not daemon.is_running():
        if as_json:
            print_json({"running": False, "stalePidFile": daemon.directory.pid_file.exists()})
        else:
            click.echo(_format_not_running(daemon))
        raise SystemExit(NOT_RUNNING_EXIT_CODE)
    status = daemon.send_request("GET", "/admin/status")
    status["setAside"] = list(map(str, backups.list_corrupt_copies(Path(status["database"]))))
    if address := daemon.directory.read_address():
        status |= {"url": address.url, "stopping": address.control_port is not None}
    if as_json:
        print_json(status)
    else:
        _print_status(status)


@click.command(name="reload")
def reload_config() -> None:
    """Reload the configuration. The daemon also reloads it automatically when the file changes."""
    result = DaemonClient().send_request("POST", "/admin/reload")
    if result["configError"]:
        raise UserError(f"{result['configError']}. The daemon keeps its old configuration.")
    click.echo("Reloaded." + " The new address or directories need `acsd restart`." * result["needsRestart"])


def _start_detached(daemon: DaemonClient, upstream: str | None) -> None:
    if daemon.directory.pid_file.exists():
        click.echo("The last daemon did not stop cleanly; replacing its stale pid file.")
    _report_start(daemon, daemon.start_daemon(upstream))


def _report_start(daemon: DaemonClient, address: Address) -> None:
    click.echo(f"acsd is running (pid {address.pid}). Point your agent at {address.url}/v1")
    status = daemon.send_request("GET", "/admin/status")
    for path in backups.list_corrupt_copies(Path(status["database"])):
        click.echo(f"A corrupt database has been set aside as {path}")
    if not status["upstream"]:
        click.echo("It has no default upstream yet: `acsd restart --upstream openai` sets one.")


def _format_not_running(daemon: DaemonClient) -> str:
    is_stale = daemon.directory.pid_file.exists()
    return "acsd is not running." + " Its pid file is stale: the last daemon did not stop cleanly." * is_stale


def _print_status(status: dict[str, Any]) -> None:
    today = status["today"]
    hours, seconds = divmod(status["uptimeSeconds"], 3600)
    cached_text = (
        f", {100 * today['cacheReadTokens'] / today['inputTokens']:.0f}% cached" if today["inputTokens"] else ""
    )
    unpriced_text = f" ({today['unpricedCalls']} calls have no known price)" if today["unpricedCalls"] else ""
    print_fields(
        {
            "running": f"acsd {status['version']} at {status['url']}"
            f" (pid {status['pid']}, up {hours}h {seconds // 60}m)",
            "stopping": "once the calls in flight have finished" if status.get("stopping") else None,
            "mode": status["mode"],
            "upstream": status["upstream"] or "none",
            "config": status["config"],
            "config error": status["configError"] and f"{status['configError']} (the old configuration is active)",
            "restart": "needed for the new address or directories" if status["needsRestart"] else None,
            "set aside": ", ".join(f"{path} (corrupt)" for path in status["setAside"]) or None,
            "in flight": status["callsInFlight"],
            "today": f"{today['calls']:,} calls, {today['inputTokens']:,} tokens in{cached_text}",
            "cost": format_total_cost(today) + unpriced_text,
            "saved": f"{format_usd(today['savedUsd'])} against a direct connection",
            "would save": format_usd(today["wouldSaveUsd"])
            if status["mode"] == "observe" or today["wouldSaveUsd"]
            else None,
            "faults": ", ".join(f"{count} in {kind}" for kind, count in status["faults"].items()) or None,
        }
    )
    lines = [
        *(f"Budget {describe_budget(budget)}" for budget in select_budgets(status["budgets"], MAX_SESSION_BUDGETS)),
        *(f"Quota {describe_quota(quota)}" for quota in status["quotas"]),
        *(f"{'Blocked' if alert['blocking'] else 'Warning'}: {describe_alert(alert)}" for alert in status["alerts"]),
    ]
    if lines:
        click.echo("\n" + "\n".join(map(escape_unprintable, lines)))


@click.command(name="logs")
@click.option("-n", "--lines", type=click.IntRange(min=0), default=50, show_default=True, help="Number of lines.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing lines as they are appended.")
@json_option
def show_logs(lines: int, follow: bool, as_json: bool) -> None:
    """Print the end of the daemon's log."""
    if follow and as_json:
        raise click.UsageError("--json cannot be combined with --follow")
    path = _find_log_path()
    if not path.exists():
        raise UserError(f"there is no log yet at {path}; `acsd start` creates it")
    with path.open("rb") as file:
        tail, position = b"".join(deque(file, lines)), _LogPosition(os.fstat(file.fileno()).st_ino, file.tell())
    if as_json:
        print_json(tail.decode(errors="replace").splitlines())
    else:
        click.echo(tail, nl=False)
    while follow:
        time.sleep(LOG_POLL_INTERVAL_SECONDS)
        position = _print_new_lines(path, position)


def _find_log_path() -> Path:
    daemon = DaemonClient()
    if daemon.is_running():
        return Path(daemon.send_request("GET", "/admin/status")["log"])
    from acsd.config.loading import ConfigSources, get_log_path

    return get_log_path(ConfigSources(os.environ).load_config())


def _print_new_lines(path: Path, position: _LogPosition) -> _LogPosition:
    """Print what was logged after `position`, in rotated files too, and return the next position.

    No file stays open between polls, since on Windows that would make the daemon's rotation fail.
    """
    unread: list[tuple[int, int, bytes]] = []  # the inode, end offset and text of each file, newest first
    for candidate in [path, *sorted(path.parent.glob(f"{glob.escape(path.name)}.[0-9]"))]:
        with suppress(FileNotFoundError), candidate.open("rb") as file:
            status = os.fstat(file.fileno())
            is_current = status.st_ino == position.inode
            file.seek(position.offset if is_current and status.st_size >= position.offset else 0)
            text = file.read()
            unread.append((status.st_ino, file.tell(), text))
            if is_current:
                break
    else:
        del unread[path.exists() :]  # the file was deleted, so the rotated files are older than `position`
    click.echo(b"".join(text for _, _, text in reversed(unread)), nl=False)
    return _LogPosition(*unread[0][:2]) if unread else position


COMMANDS = [start_daemon, stop_daemon, restart_daemon, show_status, reload_config, show_logs]
