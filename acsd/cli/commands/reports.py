"""The `watch` and `dashboard` commands."""

import sys

import click

from acsd.cli.daemon_client import DaemonClient
from acsd.cli.options import json_option
from acsd.cli.output import print_json


@click.command(name="watch")
@click.option("--once", is_flag=True, help="Print the view once and exit, as when the output is not a terminal.")
@json_option
def watch_daemon(once: bool, as_json: bool) -> None:
    """Monitor the daemon's health, sessions, waterlines and calls. Press Ctrl+C to exit."""
    from acsd.cli.views import watch as watch_view

    daemon = DaemonClient()
    if as_json:
        print_json(watch_view.fetch_snapshot(daemon))
    elif once or not sys.stdout.isatty():
        watch_view.print_static_view(daemon)
    else:
        watch_view.run_live_view(daemon)


@click.command(name="dashboard")
@click.option("--no-open", is_flag=True, help="Only print the link.")
@json_option
def open_dashboard(no_open: bool, as_json: bool) -> None:
    """Open the dashboard in a browser. Its link works once, within ten minutes."""
    url = create_dashboard_link(DaemonClient())
    if as_json:
        print_json({"url": url})
        return
    click.echo(url)
    if not no_open:
        open_in_browser(url)


def create_dashboard_link(daemon: DaemonClient) -> str:
    """Return a new single-use login URL for the dashboard."""
    return str(daemon.send_request("POST", "/admin/dashboard")["url"])


def open_in_browser(url: str) -> None:
    import webbrowser

    if not webbrowser.open(url):
        click.echo("No browser could be started; open the link in one.", err=True)


COMMANDS = [watch_daemon, open_dashboard]
