"""Sends that may name a destination. They are trapped only in a sandbox that can have datagram sockets."""

import _signal
import _socket
import errno
import os
import select
from _struct import Struct

from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import address_of, syscall, words
from pinfold._os.supervisor.network.addresses import Address, read_address, unix_name
from pinfold._os.supervisor.network.receiving import BUFFER, MAX_BUFFERS, MESSAGE
from pinfold._os.supervisor.network.sockets import Patience
from pinfold._os.supervisor.waiting import is_ready, keep_trying
from pinfold._policy.decisions.network_operations import ToNameServer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.destinations import Destinations
    from pinfold._os.supervisor.network.diverting import DivertedQueries
    from pinfold._os.supervisor.network.sockets import Sockets
    from pinfold._os.supervisor.network.unix import Unix

_CONTROL = Struct("<Qii")
_MAX_CONTROL, _MAX_DATA = 4096, 1 << 20
_STREAM_PIECE = 1 << 18
_MSG_ZEROCOPY = 0x4000000
_RIGHTS = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)
# (level, type) of what cannot change where a datagram goes: its TOS, hop limit, source address and segment size.
_HARMLESS_CONTROLS = {(0, 1), (0, 2), (0, 8), (41, 50), (41, 52), (41, 67), (17, 103)}


class Sending:
    def __init__(
        self,
        plan: "Plan",
        loop: "Loop",
        sockets: "Sockets",
        destinations: "Destinations",
        unix: "Unix",
        queries: "DivertedQueries",
    ) -> None:
        self._plan = plan
        self._loop = loop
        self._sockets = sockets
        self._destinations = destinations
        self._unix = unix
        self._queries = queries

    def send(self, call: TrappedCall, sock: _socket.socket | None) -> None:
        if sock is None or sock.type != _socket.SOCK_DGRAM:
            # A stream ignores the address. But another thread could put a datagram socket at the same number.
            if self._plan.learning or self._stays_a_stream(call):
                call.proceed()
                return
            if sock is None:
                raise fail(errno.EOPNOTSUPP)
        held: list[int] = []

        def clean_up() -> None:
            while held:
                os.close(held.pop())

        try:
            name, buffers, controls, flags = self._copy(call, sock)
            name = self._decide(call, sock, name, held)
            controls = self._translate(call, controls, held)
            held.append(descriptor := os.dup(sock.fileno()))
        except BaseException:
            clean_up()
            raise
        patience = Patience(sock, _socket.SO_SNDTIMEO, flags)
        size = sum(length for _, length in buffers)
        is_stream = sock.type == _socket.SOCK_STREAM
        sent = 0

        def try_once() -> bool:
            """The data is read only when it can go, so a send that waits holds none of our memory."""
            nonlocal sent
            blocks = not patience.has_run_out
            try:
                if not blocks or is_ready(descriptor, select.POLLOUT):
                    data = _read(call, buffers, sent, _STREAM_PIECE if is_stream else _MAX_DATA)
                    sent += _send(descriptor, name, data, b"" if sent else controls, flags)
                elif not sent:
                    return False
            except OSError as error:
                if blocks and error.errno == errno.EAGAIN:
                    return False
                if not sent:
                    if error.errno == errno.EPIPE and not flags & _socket.MSG_NOSIGNAL:
                        os.kill(call.thread, _signal.SIGPIPE)
                    raise
            else:
                if blocks and sent < size:
                    return False
            return answer()

        def answer() -> bool:
            if call.name == "sendmmsg":  # It may send fewer messages than it was given.
                call.write(call.arguments[1] + MESSAGE.size, sent.to_bytes(4, "little"))
            call.answer(1 if call.name == "sendmmsg" else sent)
            return True

        ready = (descriptor, select.POLLOUT)
        keep_trying(self._loop, call, try_once, clean_up, ready, patience.deadline, lambda: sent > 0 and answer())

    def _stays_a_stream(self, call: TrappedCall) -> bool:
        """In this order: once the caller is known to be alone, nobody can change what it holds."""
        if procfs.status(call.thread, "Threads") != 1:
            return False
        kind = os.getxattr(f"/proc/{call.thread}/fd/{signed(call.arguments[0])}", "system.sockprotoname")
        return kind.rstrip(b"\0") in (b"TCP", b"TCPv6", b"UNIX-STREAM")

    def _copy(self, call: TrappedCall, sock: _socket.socket) -> tuple[bytes, list[tuple[int, int]], bytes, int]:
        """The address, where the data is, the control messages and the flags."""
        arguments = call.arguments
        controls = b""
        if call.name == "sendto":
            _, data_at, data_size, flags, name_at, name_size = arguments
            buffers = [(data_at, data_size)]
        else:
            if call.name == "sendmmsg" and not signed(arguments[2]):
                raise fail(errno.EINVAL)
            flags = arguments[2 if call.name == "sendmsg" else 3]
            name_at, name_size, table, count, control_at, control_size = MESSAGE.unpack(
                call.read(arguments[1], MESSAGE.size)
            )
            if count > MAX_BUFFERS or control_size > _MAX_CONTROL:
                raise fail(errno.EMSGSIZE)
            buffers = list(BUFFER.iter_unpack(call.read(table, count * BUFFER.size)))
            controls = call.read(control_at, control_size)
        if sock.type != _socket.SOCK_STREAM and sum(size for _, size in buffers) > _MAX_DATA:
            raise fail(errno.EMSGSIZE)
        return read_address(call, name_at, name_size) if name_at else b"", buffers, controls, signed(flags)

    def _decide(self, call: TrappedCall, sock: _socket.socket, name: bytes, held: list[int]) -> bytes:
        if sock.type != _socket.SOCK_DGRAM:
            return b""
        if sock.family == _socket.AF_UNIX:
            if name:
                file, name = self._unix.destination(call, unix_name(name))
                held.append(file)
            return name
        if sock.proto != _socket.IPPROTO_UDP:
            raise fail(errno.EACCES)
        if not name:
            if self._plan.learning:  # Only now is it more than glibc sorting addresses.
                peer = self._queries.disguise(Address.of(sock, "getpeername").raw)
                self._destinations.admit_out(call, "udp", Address(peer, is_destination=True))
            return b""
        address = Address(name, is_destination=True)
        if isinstance(self._destinations.admit_out(call, "udp", address), ToNameServer):
            return self._queries.detour(call, sock, address)
        return address.raw

    def _translate(self, call: TrappedCall, controls: bytes, held: list[int]) -> bytes:
        """Descriptor numbers in a message are the caller's. Passed on as they are, they would name ours."""
        result = b""
        while len(controls) >= _CONTROL.size:
            size, level, kind = _CONTROL.unpack_from(controls)
            if not _CONTROL.size <= size <= len(controls):
                raise fail(errno.EINVAL)
            data, controls = controls[_CONTROL.size : size], controls[size + -size % 8 :]
            if (level, kind) == _RIGHTS and self._plan.can_borrow:
                first = len(held)
                for at in range(0, len(data) - 3, 4):
                    held.append(self._sockets.borrow(call, int.from_bytes(data[at : at + 4], "little")))
                data = b"".join(descriptor.to_bytes(4, "little") for descriptor in held[first:])
            elif (level, kind) not in _HARMLESS_CONTROLS:
                raise fail(errno.EOPNOTSUPP)
            result += _CONTROL.pack(_CONTROL.size + len(data), level, kind) + data + bytes(-len(data) % 8)
        return result


def _read(call: TrappedCall, buffers: list[tuple[int, int]], skip: int, most: int) -> bytes:
    data = bytearray()
    for address, size in buffers:
        skipped = min(skip, size)
        skip -= skipped
        data += call.read(address + skipped, min(size - skipped, most - len(data)))
    return bytes(data)


def _send(descriptor: int, name: bytes, data: bytes, controls: bytes, flags: int) -> int:
    # One byte more, so that each has an address even when it is empty.
    kept = [bytearray(part + b"\0") for part in (name, data, controls)]
    buffer = bytearray(words(address_of(kept[1]), len(data)))
    message = MESSAGE.pack(
        address_of(kept[0]) if name else 0, len(name), address_of(buffer), 1, address_of(kept[2]), len(controls)
    )
    return syscall("sendmsg", descriptor, message, flags & ~_MSG_ZEROCOPY | _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
