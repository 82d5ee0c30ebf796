"""The daemon's listening socket. Connections made before the daemon starts serving wait in its backlog."""

import errno
import os
import socket
import time

from acsd.config.state_directory import POLL_INTERVAL_SECONDS, Predecessor
from acsd.errors import UserError

BACKLOG = 1024


class PortInUseError(UserError):
    """Another process is listening on the port."""


def create_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Raise PortInUseError or UserError if binding fails."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUseError(
                f"port {port} is taken by another program, or by an acsd with another state directory;"
                " set ACS_PORT or `port` to a free port"
            ) from None
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise UserError(f"cannot listen on {host}:{port}: {cause}") from None


def take_over_port(host: str, port: int, predecessor: Predecessor) -> socket.socket:
    """Shut down `predecessor`, bind `port` as soon as it is released, and return once `predecessor` has exited."""
    try:
        listener = create_listener(host, port)
    except PortInUseError:
        if port != predecessor.port:
            raise
        predecessor.request_shutdown()
        listener = _retry_create_listener(host, port, predecessor)
    else:
        predecessor.request_shutdown()
    while predecessor.is_running():
        time.sleep(POLL_INTERVAL_SECONDS)
    return listener


def _retry_create_listener(host: str, port: int, predecessor: Predecessor) -> socket.socket:
    while predecessor.is_running():
        try:
            return create_listener(host, port)
        except PortInUseError:
            time.sleep(POLL_INTERVAL_SECONDS)
    return create_listener(host, port)
