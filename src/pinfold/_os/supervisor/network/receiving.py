"""Performs a `recvfrom` or `recvmsg` for the program, so that an answer of ours seems to come from whom it asked.

A receive needs no permission. Whenever this module is not needed, the kernel may simply continue the call.
"""

import _socket
import errno
import select
from _struct import Struct

from pinfold._os.linux.notify import TrappedCall, fail, signed
from pinfold._os.linux.raw import address_of, syscall
from pinfold._os.supervisor.network.addresses import MAX_LENGTH, write_address
from pinfold._os.supervisor.network.sockets import Patience
from pinfold._os.supervisor.waiting import InterruptIfBlocked, keep_trying

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pinfold._os.supervisor.loop import Loop

MESSAGE = Struct("<QIxxxxQQQQ8x")  # struct msghdr: the address, the buffers and the control messages, each with a size.
BUFFER = Struct("<QQ")
MAX_BUFFERS = 1024
_NAME_SIZE_AT, _CONTROL_SIZE_AT = 8, 40
_size_and_flags = Struct("<QI").pack
_MAX_DATAGRAM = 65536


def receive(loop: "Loop", call: TrappedCall, sock: _socket.socket | None, disguise: "Callable[[bytes], bytes]") -> None:
    """`disguise` turns the real sender's address into the one to show. `sock` is closed in the end."""
    flags = signed(call.arguments[3 if call.name == "recvfrom" else 2])
    if sock is None:
        call.proceed()
        return
    patience = Patience(sock, _socket.SO_RCVTIMEO, flags)

    def try_once() -> bool:
        data, source, size = bytearray(_MAX_DATAGRAM), bytearray(MAX_LENGTH), bytearray([MAX_LENGTH, 0, 0, 0])
        ours = flags & (_socket.MSG_PEEK | _socket.MSG_ERRQUEUE) | _socket.MSG_DONTWAIT
        try:
            with InterruptIfBlocked():  # Another thread may have put a socket here that carries one which lingers.
                count = syscall(
                    "recvfrom", sock.fileno(), address_of(data), len(data), ours, address_of(source), address_of(size)
                )
        except BlockingIOError:
            if patience.has_run_out or flags & _socket.MSG_ERRQUEUE:
                raise
            return False
        delivered = _deliver(call, bytes(data[:count]), disguise(bytes(source[: size[0]])))
        call.answer(count if flags & _socket.MSG_TRUNC else delivered)
        return True

    keep_trying(loop, call, try_once, sock.close, (sock.fileno(), select.POLLIN), patience.deadline)


def _deliver(call: TrappedCall, data: bytes, source: bytes) -> int:
    """Returns how much of the data had room."""
    if call.name == "recvfrom":
        buffers, name_at, size_at = [(call.arguments[1], call.arguments[2])], call.arguments[4], call.arguments[5]
    else:
        header = call.arguments[1]
        name_at, _, table, count, _, _ = MESSAGE.unpack(call.read(header, MESSAGE.size))
        if count > MAX_BUFFERS:
            raise fail(errno.EMSGSIZE)
        buffers, size_at = list(BUFFER.iter_unpack(call.read(table, count * BUFFER.size))), header + _NAME_SIZE_AT
        is_cut = len(data) > sum(size for _, size in buffers)
        call.write(header + _CONTROL_SIZE_AT, _size_and_flags(0, _socket.MSG_TRUNC if is_cut else 0))
    if name_at:
        write_address(call, name_at, size_at, source)
    delivered = 0
    for at, size in buffers:
        if piece := data[delivered : delivered + size]:
            call.write(at, piece)
            delivered += len(piece)
    return delivered
