"""Socket addresses as confined code wrote them. The kernel is only ever given one that was built here."""

import _socket
import errno

from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import address_of, syscall

MAX_LENGTH = 128
_MAPPED = bytes(10) + b"\xff\xff"
_LOOPBACK = {4: bytes([127, 0, 0, 1]), 16: bytes(15) + b"\1"}


def read_address(call: TrappedCall, at: int, size: int) -> bytes:
    if not 0 <= signed(size) <= MAX_LENGTH:
        raise fail(errno.EINVAL)
    return call.read(at, signed(size))


def write_address(call: TrappedCall, at: int, size_at: int, raw: bytes) -> None:
    """As the kernel does: as much as there is room for, and the whole length."""
    call.write(at, raw[: int.from_bytes(call.read(size_at, 4), "little")])
    call.write(size_at, len(raw).to_bytes(4, "little"))


def family_of(raw: bytes) -> int:
    if len(raw) < 2:
        raise fail(errno.EINVAL)
    return int.from_bytes(raw[:2], "little")


class Address:
    """`host` is what the policy is asked about, and `raw` is what the kernel gets."""

    __slots__ = ("host", "port", "raw")

    def __init__(self, raw: bytes, is_destination: bool) -> None:
        family = family_of(raw)
        if family not in (_socket.AF_INET, _socket.AF_INET6):
            raise fail(errno.EAFNOSUPPORT)
        if len(raw) < (16 if family == _socket.AF_INET else 24):
            raise fail(errno.EINVAL)
        packed = raw[4:8] if family == _socket.AF_INET else raw[8:24]
        prefix = _MAPPED if packed.startswith(_MAPPED) else b""
        packed = packed[len(prefix) :]
        if is_destination and not any(packed):
            packed = _LOOPBACK[len(packed)]  # The kernel would choose one of the host's own addresses.
        self.host: str = _socket.inet_ntop(_socket.AF_INET if len(packed) == 4 else _socket.AF_INET6, packed)
        self.port = int.from_bytes(raw[2:4], "big")
        if family == _socket.AF_INET:
            self.raw = raw[:4] + packed + bytes(8)
        else:  # Without its flow label, which can stand for a source route.
            self.raw = raw[:4] + bytes(4) + prefix + packed + raw[24:28].ljust(4, b"\0")

    @classmethod
    def of(cls, sock: _socket.socket, question: str) -> "Address":
        """`question` is "getsockname" or "getpeername"."""
        raw, length = bytearray(MAX_LENGTH), bytearray(MAX_LENGTH.to_bytes(4, "little"))
        syscall(question, sock.fileno(), address_of(raw), address_of(length))
        return cls(bytes(raw), is_destination=False)

    def on_loopback(self, port: int) -> bytes:
        """An address in the same form: IPv4, IPv6, or IPv4 in IPv6."""
        start = self.raw[:2] + port.to_bytes(2, "big")
        if family_of(self.raw) == _socket.AF_INET:
            return start + _LOOPBACK[4] + bytes(8)
        return start + bytes(4) + (_LOOPBACK[16] if ":" in self.host else _MAPPED + _LOOPBACK[4]) + bytes(4)


def unix_name(raw: bytes) -> bytes:
    """The path; or, for an abstract or an unnamed address, what begins with a zero byte or is empty."""
    if family_of(raw) != _socket.AF_UNIX or len(raw) > 110:
        raise fail(errno.EINVAL)
    return raw[2:] if raw[2:3] == b"\0" else raw[2:].partition(b"\0")[0]


def unix_address(name: bytes) -> bytes:
    return _socket.AF_UNIX.to_bytes(2, "little") + name
