"""Sockets that only seem to be UDP or netlink: each is one end of a Unix socket pair, and we hold the other.

Most resolvers speak only UDP, and getifaddrs(3) only netlink. A real UDP socket would make us trap every send in the
sandbox, and a real netlink socket reaches much of the kernel. A stand-in reaches the supervisor and nothing else,
whatever the program does with it. So no rule rests on this module; it only has to be convincing.

Clients check addresses: their own, and that of whoever answered. To imitate those we must trap `getsockname`,
`recvmsg` and their kin, and we do not want to slow other sockets. But seccomp can see a descriptor's number. So a
stand-in gets a high number, of those that `Plan.stand_in_bits` marks, and the calls are trapped only there.
"""

import _socket
import errno
import os

from pinfold._os.linux import procfs
from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.supervisor.network import receiving
from pinfold._os.supervisor.network.addresses import Address, family_of, read_address, write_address
from pinfold._os.supervisor.network.sockets import name_of
from pinfold._os.supervisor.waiting import InterruptIfBlocked
from pinfold._policy.decisions.network_operations import Bind, ToNameServer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pinfold._os.plan import Plan
    from pinfold._os.supervisor.loop import Loop
    from pinfold._os.supervisor.network.destinations import Destinations
    from pinfold._os.supervisor.network.dns import NameServer
    from pinfold._os.supervisor.network.sockets import Sockets

_MAX_OPEN, _MAX_BLOCKS, _MAX_REQUEST = 4096, 64, 4096
_ADDRESS_SIZES = {_socket.AF_INET: 16, _socket.AF_INET6: 28, _socket.AF_NETLINK: 12}
_NETLINK_PORT = 1


class _StandIn:
    def __init__(self, family: int, ours: _socket.socket, call: TrappedCall) -> None:
        self.is_netlink = family == _socket.AF_NETLINK
        self.ours = ours
        self.call = call  # The latest, which says who is asking.
        unspecified = family.to_bytes(2, "little").ljust(_ADDRESS_SIZES[family], b"\0")
        self.name = unspecified[:4] + _NETLINK_PORT.to_bytes(8, "little") if self.is_netlink else unspecified
        self.peer = unspecified if self.is_netlink else b""  # Whom answers seem to come from.

    def send(self, packet: bytes) -> None:
        try:
            self.ours.send(packet, _socket.MSG_DONTWAIT | _socket.MSG_NOSIGNAL)
        except OSError:
            pass  # Nobody reads it, so it is lost as a datagram would be.


class StandIns:
    def __init__(
        self, plan: "Plan", loop: "Loop", sockets: "Sockets", destinations: "Destinations", name_server: "NameServer"
    ) -> None:
        self._plan = plan
        self._loop = loop
        self._sockets = sockets
        self._destinations = destinations
        self._name_server = name_server
        self._open: dict[str, _StandIn] = {}

    def create(self, call: TrappedCall) -> None:
        family, kind = map(signed, call.arguments[:2])
        if len(self._open) >= _MAX_OPEN:
            raise fail(errno.EMFILE)
        number = self._free_number(call)
        ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
        try:
            os.set_blocking(theirs.fileno(), not kind & os.O_NONBLOCK)
            call.replace(number, theirs.fileno())
            name = name_of(theirs)
            self._sockets.keep_twin(call, theirs, number)
        except OSError as error:
            ours.close()
            raise fail(errno.EMFILE) if error.errno == errno.EBADF else error from None  # Past the program's limit.
        finally:
            theirs.close()
        self._open[name] = _StandIn(family, ours, call)
        self._loop.watch(ours.fileno(), lambda events: self._serve(name))
        call.answer(number)

    def _free_number(self, call: TrappedCall) -> int:
        """The kernel gives out the lowest free number. With a lower one free, no other thread is about to get ours."""
        bits = self._plan.stand_in_bits
        size = bits & -bits
        for first in range(bits, _MAX_BLOCKS * (bits + size), bits + size):
            for number in range(first, first + size):
                if not any(procfs.descriptor_name(call.thread, each) for each in (number, number - size)):
                    return number
        raise fail(errno.EMFILE)

    def handle(self, call: TrappedCall) -> bool:
        """Returns False if the call is left to the other handlers."""
        number, bits = signed(call.arguments[0]), self._plan.stand_in_bits
        name = procfs.descriptor_name(call.thread, number) if number & bits == bits else ""
        stand_in = self._open.get(name)
        if stand_in is None or (call.name.startswith("send") and self._plan.datagrams):
            return False  # Where real datagram sockets exist, no send may be let continue.
        stand_in.call = call
        if call.name.startswith("recv"):
            self._serve(name)  # The kernel answers netlink during the send, and musl does not wait for more.
            receiving.receive(self._loop, call, self._sockets.take(call), lambda source: stand_in.peer)
        elif call.name.startswith("send"):
            if not stand_in.is_netlink and (raw := _destination_of_send(call)):
                self._aim(call, stand_in, raw, sends=True)
            call.proceed()
        else:
            self._imitate(call, stand_in)
            call.answer()
        return True

    def _imitate(self, call: TrappedCall, stand_in: _StandIn) -> None:
        """An option for IP needs nothing done, since no packet is made."""
        if call.name in ("getsockname", "getpeername"):
            if not (raw := stand_in.name if call.name == "getsockname" else stand_in.peer):
                raise fail(errno.ENOTCONN)
            write_address(call, call.arguments[1], call.arguments[2], raw)
        elif call.name == "listen":
            raise fail(errno.EOPNOTSUPP)
        elif call.name in ("bind", "connect"):
            raw = read_address(call, call.arguments[1], call.arguments[2])
            if stand_in.is_netlink:
                if any(raw[8:12]):
                    raise fail(errno.EPERM)  # It subscribes to events.
            elif call.name == "bind":
                address = Address(raw, is_destination=False)
                self._destinations.admit_in(call, Bind("udp", address.host, address.port))
            elif family_of(raw) != _socket.AF_UNSPEC:
                self._aim(call, stand_in, raw, sends=False)

    def _aim(self, call: TrappedCall, stand_in: _StandIn, raw: bytes, sends: bool) -> None:
        address = Address(raw, is_destination=True)
        # A resolver sorts its answers by connecting to each, and does without. That is no refusal to report.
        is_sorting = not sends and self._destinations.was_looked_up(address)
        if is_sorting or not isinstance(self._destinations.admit_out(call, "udp", address, sends), ToNameServer):
            raise fail(errno.ECONNREFUSED)
        stand_in.peer = address.raw

    def _serve(self, name: str) -> None:
        stand_in = self._open[name]
        with InterruptIfBlocked():  # A socket that was sent along is closed here, and may linger.
            try:
                request = stand_in.ours.recv(_MAX_REQUEST, _socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError:
                request = b""
            if not request:
                self._loop.forget(stand_in.ours.fileno())
                self._open.pop(name).ours.close()
                return
        if stand_in.is_netlink:
            from pinfold._os.supervisor.network import interfaces

            for packet in interfaces.answer(request, _NETLINK_PORT, only_loopback=self._plan.hides_interfaces):
                stand_in.send(packet)
        elif stand_in.peer:
            self._name_server.answer_datagram(stand_in.call, request, stand_in.send)


def _destination_of_send(call: TrappedCall) -> bytes:
    if call.name == "sendto":
        at, size = call.arguments[4:6]
    else:
        at, size = receiving.MESSAGE.unpack(call.read(call.arguments[1], receiving.MESSAGE.size))[:2]
    return read_address(call, at, size) if at else b""
