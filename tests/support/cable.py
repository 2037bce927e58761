"""Run inside a namespace. `cable.py A B MS` is a slow cable, and `cable.py NAME` readies a host's interface.

The cable's ends are two tap devices of 10 Mbit/s. It says when they exist, and ends with its input.
"""

import array
import collections
import contextlib
import fcntl
import os
import select
import socket
import struct
import sys
import time

MBIT_PER_S = 10
_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002
_SIOCETHTOOL, _SET_SETTINGS, _SET_TX_CHECKSUM = 0x8946, 0x02, 0x17


def ethtool(name, request):
    buffer = array.array("B", request)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP16x", name.encode(), buffer.buffer_info()[0]))


def tap(name):
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITHOUT_HEADER))
    ethtool(name, struct.pack("IIIHB29x", _SET_SETTINGS, 0, 0, MBIT_PER_S, 1))
    return device


def relay(one, other, delay_s):
    far_end, flying = {one: other, other: one}, collections.deque()
    while True:
        wait_s = max(flying[0][0] - time.monotonic(), 0) if flying else None
        for device in select.select([0, one, other], [], [], wait_s)[0]:
            if device == 0:
                return
            flying.append((time.monotonic() + delay_s, far_end[device], os.read(device, 65536)))
        while flying and flying[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # That end is down.
                os.write(*flying.popleft()[1:])


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name]:
            # A switch in user space would pass on the checksums that veth leaves blank.
            ethtool(name, struct.pack("II", _SET_TX_CHECKSUM, 0))
        case [one, other, delay_ms]:
            ends = tap(one), tap(other)
            print(flush=True)
            relay(*ends, float(delay_ms) / 1000)
