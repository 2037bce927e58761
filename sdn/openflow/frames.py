"""The Ethernet frames that the application sends and reads."""

import struct
from ipaddress import IPv4Address

OWN_MAC = "06:66:6f:67:00:00"
OWN_MASK = "ff:ff:ff:ff:ff:fe"
"""Also covers the address that probes go to. That one never sends, so a plain switch floods them."""
BROADCAST = "ff:ff:ff:ff:ff:ff"
ARP = 0x0806
NONCE_BYTES = 16

_OWN = bytes.fromhex(OWN_MAC.replace(":", ""))
_PROBE = _OWN[:5] + b"\x01" + _OWN + b"\x88\xb5"  # The ethertype for local experiments.
_IPV4_ARP = struct.pack("!HHHBB", ARP, 1, 0x0800, 6, 4)
_LEAST_BYTES = 60


def probe(nonce: bytes) -> bytes:
    return (_PROBE + nonce).ljust(_LEAST_BYTES, b"\0")


def nonce_in(frame: bytes) -> bytes | None:
    return frame[len(_PROBE) :][:NONCE_BYTES] if frame.startswith(_PROBE) else None


def who_has(address: str, mac: str = BROADCAST) -> bytes:
    """From 0.0.0.0, so that it needs no address of its own and changes nobody's ARP table."""
    question = b"\0\1" + _OWN + bytes(4 + 6) + IPv4Address(address).packed
    return (bytes.fromhex(mac.replace(":", "")) + _OWN + _IPV4_ARP + question).ljust(_LEAST_BYTES, b"\0")


def sender_of(frame: bytes) -> tuple[str, str] | None:
    """The MAC and IP address of the host that sent an ARP packet."""
    if len(frame) < 42 or frame[12:20] != _IPV4_ARP:
        return None
    mac, address = frame[6:12], IPv4Address(frame[28:32])
    if mac[0] & 1 or mac[:5] == _OWN[:5] or address.is_unspecified or address.is_multicast:
        return None
    return mac.hex(":"), str(address)
