"""The `demo` command: runs a simulated session both directly and through a temporary daemon."""

import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from acsd.cli.commands.reports import create_dashboard_link, open_in_browser
from acsd.cli.daemon_client import DaemonClient
from acsd.cli.formatting import format_usd
from acsd.cli.options import json_option
from acsd.cli.output import print_json


@click.command(name="demo")
@click.option("--turns", type=click.IntRange(1, 1000), default=400, show_default=True, help="Number of turns.")
@json_option
def run_demo(turns: int, as_json: bool) -> None:
    """Compare acsd with a direct connection on a simulated session. It needs no key and no network."""
    import asyncio

    with _create_temporary_environment() as environ:
        results = asyncio.run(_play_demo(environ, turns))
        if as_json:
            print_json({"simulation": True, "turns": turns, **results})
            return
        _print_comparison(results["direct"], results["acsd"], turns)
        if sys.stdin.isatty() and sys.stdout.isatty():
            with suppress(click.Abort):
                _offer_dashboard(DaemonClient(environ))


async def _play_demo(environ: dict[str, str], turn_count: int) -> dict[str, Any]:
    """Play the session through a daemon in this process, whose clock the demo can advance."""
    import logging
    import socket

    from rich.console import Console
    from rich.progress import Progress

    from acsd.config.live import LiveFile
    from acsd.config.loading import ConfigSources
    from acsd.config.state_directory import StateDirectory
    from acsd.daemon.main import open_daemon
    from acsd.demo import agent, play

    logging.getLogger("acsd").setLevel(logging.ERROR)
    console, calls = Console(stderr=True), list(agent.generate_calls(turn_count))
    sources, directory = ConfigSources(environ), StateDirectory(Path(environ["ACS_STATE_DIR"]))
    directory.ensure_exists()
    with (
        socket.create_server(("127.0.0.1", 0)) as provider_socket,
        socket.create_server(("127.0.0.1", 0)) as listener,
        directory.hold_lock(),
        Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
    ):
        sources.path.write_text(play.render_config(provider_socket))
        task_id = progress.add_task(f"Playing {turn_count} simulated turns", total=len(calls))
        async with open_daemon(sources, LiveFile(sources.path, sources.load_config), directory, listener) as daemon:
            url, keep_alive = play.get_socket_url(listener), daemon.services.pipeline.keep_alive
            return await play.play_session(calls, provider_socket, url, keep_alive, lambda: progress.advance(task_id))


def _offer_dashboard(daemon: DaemonClient) -> None:
    if not click.confirm("\nLook at this session in the dashboard?", default=True):
        return
    daemon.start_daemon(None)
    try:
        link = f"{create_dashboard_link(daemon)}&album={daemon.send_request('GET', '/state')['state']['album']}"
        click.echo(link)
        open_in_browser(link)
        click.prompt("Press Enter to end the demo and delete its data", "", show_default=False, prompt_suffix=". ")
    finally:
        daemon.send_request("POST", "/admin/stop?now")
        daemon.wait_until_stopped()


@contextmanager
def _create_temporary_environment() -> Iterator[dict[str, str]]:
    """Yield environment variables that select a temporary configuration and state, so the user's are not affected."""
    from tempfile import TemporaryDirectory

    # The cleanup must also run when the terminal is closed.
    for name in {"SIGHUP", "SIGTERM"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], lambda signal_number, _: sys.exit(128 + signal_number))
    with TemporaryDirectory(prefix="acsd-demo-") as directory:
        environ = {name: value for name, value in os.environ.items() if not name.startswith("ACS_")}
        paths = {"ACS_CONFIG": Path(directory, "config.toml"), "ACS_STATE_DIR": Path(directory, "state")}
        yield environ | {name: str(path) for name, path in paths.items()}


def _print_comparison(direct: dict[str, Any], proxied: dict[str, Any], turns: int) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    rows: dict[str, tuple[str, Callable[[Any], str]]] = {
        "Bill": ("billUsd", format_usd),
        "Cache hits": ("cacheHitShare", "{:.1%}".format),
        "Tokens sent": ("inputTokens", "{:,}".format),
        "Last prompt": ("lastPromptTokens", "{:,}".format),
        "Trims": ("trims", str),
        "Cache refreshes": ("refreshes", str),
    }
    table = Table("", Column("Direct", justify="right"), Column("Through acsd", justify="right"), box=box.SIMPLE_HEAD)
    for label, (key, format_value) in rows.items():
        table.add_row(label, format_value(direct[key]), format_value(proxied[key]))
    console = Console(highlight=False)
    console.print(f"[bold]A simulated coding session of {turns} turns[/]", table)
    console.print(f"Through acsd it cost [bold]{proxied['billUsd'] / direct['billUsd']:.0%}[/] of the direct bill.")
    console.print(
        "This is a simulation: the daemon is real, the agent and the provider are not. The session has pauses, the"
        " model's reasoning is bound to its history, and both sides use the provider's"
        ' cache. To see what your own agent would save, set mode = "observe".'
    )


COMMANDS = [run_demo]
