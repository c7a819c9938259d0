"""Tells which callers have left, from the kernel's list of the connections to our port.

TorchServe notices a closed connection only once a stream has begun, and does not say which connection a request came
on. But a caller sends its last byte before we see its request, and then waits. So if no open connection has been
waiting since then, the caller has left. The reverse does not hold: one caller who waits hides later ones who leave.
"""

import socket
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

# From linux/netlink.h, linux/inet_diag.h and linux/tcp.h. `ss -ti` reads the same.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP = 4, 20, 0x301
_ESTABLISHED, _LISTENING = 1, 10
_INET_DIAG_INFO = 2
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence, sender
_QUERY = struct.Struct("=BBBxI2s46x")  # family, protocol, what to add, states, our port
_SOCKET_BYTES = 72
_ATTRIBUTE = struct.Struct("=HH")  # length, type
_TCP_INFO = struct.Struct("=44xI4xI64xQQ")  # ms since data was sent and was received; bytes sent and received

_CLOCK_TICK = 0.05  # The kernel's times are good to 10 ms.
_CONTINUE_BYTES = 64  # "100 Continue" is no answer.
_HOST_LAG = 10.0  # seconds from a request's last byte until the host hands it to a worker that is free


class _Connection(NamedTuple):
    received_at: float
    in_doubt: bool  # It sent and received in one tick of the clock, so it may just as well have had its answer.


class Callers:
    """The connections that may be waiting for an answer, at one moment."""

    def __init__(self, port: int) -> None:
        """Raises OSError where the kernel does not tell, as in some sandboxes."""
        self._waiting: list[_Connection] = []
        listening = False
        now = time.monotonic()  # Read first, so that if we are held up, a caller only seems to have waited longer.
        for state, info in _sockets(port):
            if state == _LISTENING:
                listening = True
                continue
            if len(info) < _TCP_INFO.size:
                raise OSError("the kernel gives no times for a connection")
            since_sent, since_received, sent, received = _TCP_INFO.unpack_from(info)
            answered_before = sent > _CONTINUE_BYTES
            if received and not (answered_before and since_sent < since_received):
                in_doubt = answered_before and since_sent == since_received
                self._waiting.append(_Connection(now - since_received / 1000, in_doubt))
        if not listening:
            raise OSError(f"the kernel does not list port {port}")
        self._waiting.sort()

    def has_left(self, seen_at: float, queued_for: float) -> bool:
        """About a request that the worker first saw at `seen_at`, after being busy for `queued_for` seconds."""
        earliest = seen_at - queued_for - _HOST_LAG
        for connection in self._waiting:
            if connection.received_at > seen_at + _CLOCK_TICK:
                break
            if not connection.in_doubt or connection.received_at >= earliest:
                return False
        return True


def _sockets(port: int) -> Iterator[tuple[int, bytes]]:
    """The state and the tcp_info of each socket on this port. Java takes IPv4 connections on an IPv6 socket."""
    states, extras = 1 << _ESTABLISHED | 1 << _LISTENING, 1 << (_INET_DIAG_INFO - 1)
    for family in (socket.AF_INET, socket.AF_INET6):
        for message in _dump(_QUERY.pack(family, socket.IPPROTO_TCP, extras, states, port.to_bytes(2, "big"))):
            offset, info = _SOCKET_BYTES, b""
            while offset < len(message):
                length, kind = _ATTRIBUTE.unpack_from(message, offset)
                if kind == _INET_DIAG_INFO:
                    info = message[offset + _ATTRIBUTE.size : offset + length]
                offset += _aligned(length)
            yield message[1], info


def _dump(query: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, 0, 0) + query)
        while True:
            data, offset = kernel.recv(1 << 16), 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                message = data[offset + _HEADER.size : offset + length]
                if kind != _SOCK_DIAG_BY_FAMILY:  # The end of the list, with an error's number or zero.
                    if any(message[:4]):
                        raise OSError("the kernel does not list its sockets")
                    return
                yield message
                offset += _aligned(length)


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4
