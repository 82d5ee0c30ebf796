"""Finds the user that owns the other end of a loopback TCP connection. Only Linux provides this."""

import os
import socket
import struct
import sys
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from typing import Any, NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ALL_STATES = _NO_COOKIE = 0xFFFFFFFF
# See sock_diag(7): nlmsghdr, then inet_diag_req_v2 or inet_diag_msg. Ports and addresses are in network byte order.
_REQUEST = struct.Struct("=IHHII BBxxI 2s2s16s16s III")
_RESPONSE = struct.Struct("=4xH10x 4x 2x2s44x 12xII")


class _Endpoint(NamedTuple):
    address: bytes
    port: int


def is_other_user(server_address: tuple[Any, ...], peer_address: tuple[Any, ...]) -> bool:
    """Return True unless the peer belongs to this process's user or to root, or the system cannot tell.

    The addresses are those of `getsockname` and `getpeername`.
    """
    if sys.platform != "linux":
        return False
    server, peer = _parse_endpoint(server_address), _parse_endpoint(peer_address)
    for find_uid in (_query_netlink, _scan_proc):
        with suppress(OSError):
            if (uid := find_uid(peer, server)) is not None:
                return uid not in (0, os.geteuid())
            if find_uid(server, peer) is not None:
                return True  # the lookup works, so the peer has closed its socket or is not on this system
    return False


def _parse_endpoint(socket_address: tuple[Any, ...]) -> _Endpoint:
    address = ip_address(socket_address[0])
    mapped_address = address.ipv4_mapped if isinstance(address, IPv6Address) else None
    return _Endpoint((mapped_address or address).packed, socket_address[1])


def _query_netlink(local: _Endpoint, remote: _Endpoint) -> int | None:
    """Return the uid of the open socket that connects `local` to `remote`, or None."""
    assert sys.platform == "linux"
    family = socket.AF_INET if len(local.address) == 4 else socket.AF_INET6
    header = (_REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0, family, socket.IPPROTO_TCP, _ALL_STATES)
    socket_id = (local.port.to_bytes(2), remote.port.to_bytes(2), local.address, remote.address, 0, *[_NO_COOKIE] * 2)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(_REQUEST.pack(*header, *socket_id))
        response = netlink.recv(4096, socket.MSG_DONTWAIT)
    message_type, remote_port, uid, inode = _RESPONSE.unpack_from(response.ljust(_RESPONSE.size, b"\0"))
    # A closed socket has no inode and reports uid 0. A listener on the same port has no remote port.
    is_match = message_type == _SOCK_DIAG_BY_FAMILY and remote_port == remote.port.to_bytes(2) and inode
    return int(uid) if is_match else None


def _scan_proc(local: _Endpoint, remote: _Endpoint) -> int | None:
    """Like `_query_netlink`, for kernels without socket diagnostics. It takes milliseconds."""
    for table, mapped_prefix in (("tcp", b""), ("tcp6", bytes(10) + b"\xff\xff")):
        expected = [_format_proc_endpoint(endpoint, mapped_prefix) for endpoint in (local, remote)]
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:  # noqa: PTH123
            for fields in map(str.split, lines):
                if fields[1:3] == expected and fields[9] != "0":
                    return int(fields[7])
    return None


def _format_proc_endpoint(endpoint: _Endpoint, mapped_prefix: bytes) -> str:
    address = mapped_prefix + endpoint.address if len(endpoint.address) == 4 else endpoint.address
    return "".join(f"{word:08X}" for (word,) in struct.iter_unpack("=I", address)) + f":{endpoint.port:04X}"
