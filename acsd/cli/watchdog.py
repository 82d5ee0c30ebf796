"""Restarts a daemon that dies while `acsd run` has an agent running."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from acsd.cli.daemon_client import DaemonClient
from acsd.config.state_directory import Address
from acsd.errors import UserError
from acsd.launch.process import start_background_thread

POLL_INTERVAL_SECONDS = 0.1
MAX_RETRY_DELAY_SECONDS = 30


@contextmanager
def watch_daemon(daemon: DaemonClient, address: Address, print_notice: Callable[[str], None]) -> Iterator[None]:
    """Keep a daemon running at `address` until the block exits, unless the user stops it or a service manager owns it.

    The new daemon has the old one's --upstream, and this process's environment.
    """
    launch_info, exit_event = daemon.send_request("GET", "/admin/launch"), threading.Event()
    # The agent cannot learn a new port, so the configured one, which may be 0 or may have changed, is overridden.
    starter = DaemonClient({**os.environ, "ACS_PORT": str(address.port)})
    starter.directory = directory = daemon.directory

    def recover_daemon() -> str | None:
        """Start the daemon if it has died. Return the reason if it remains down."""
        if directory.is_locked():
            return None
        if directory.stop_marker_file.exists():
            return "the daemon was stopped, so this agent's calls fail until `acsd start`."
        if launch_info["isService"]:
            return "the daemon has died; this agent's calls fail until its service restarts it."
        starter.start_daemon(launch_info["upstream"])
        print_notice("the daemon died and has been restarted; `acsd logs` may show why.")
        return None

    def poll_daemon() -> None:
        delay_seconds, previous_reason, reported_reason = POLL_INTERVAL_SECONDS, None, None
        while not exit_event.wait(delay_seconds):
            try:
                reason, delay_seconds = recover_daemon(), POLL_INTERVAL_SECONDS
            except (UserError, OSError) as error:
                reason = f"the daemon died and cannot be restarted: {error}"
                delay_seconds = min(4 * delay_seconds, MAX_RETRY_DELAY_SECONDS)
            # `acsd restart` releases the lock briefly, so only a reason that persists for two polls is reported.
            if reason == previous_reason != reported_reason:
                reported_reason = reason
                if reason:
                    print_notice(reason)
            previous_reason = reason

    thread = start_background_thread(poll_daemon)
    try:
        yield
    finally:
        exit_event.set()
        thread.join()
