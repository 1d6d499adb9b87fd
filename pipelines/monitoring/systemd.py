"""Keep-alive messages for systemd's watchdog. See sd_notify(3)."""

import os
import socket
from contextlib import suppress


def ping_watchdog() -> None:
    """Tell systemd that the service works. Do nothing unless it runs in a unit with `WatchdogSec`."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address or "WATCHDOG_USEC" not in os.environ:
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
        connection.sendto(b"WATCHDOG=1", socket.MSG_DONTWAIT, "\0" + address[1:] if address[0] == "@" else address)
