"""A trapped system call, as the supervisor sees it (seccomp_unotify(2))."""

import errno
import os
import select
from _struct import Struct
from fcntl import ioctl

from pinfold._os.linux.raw import address_of, syscall
from pinfold._os.linux.syscalls import NATIVE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_RECEIVE = 0xC0502100
_SEND = 0xC0182101
_ID_VALID = 0x40082102
_ADD_DESCRIPTOR = 0x40182103
_SET_FLAGS = 0x40082104
_SYNC_WAKE_UP = 1
_CONTINUE = 1
_ADD_AT_NUMBER, _ADD_AND_ANSWER = 1, 2
_NOTIFICATION = Struct("<QIIiIQ6Q")
_response = Struct("<QqiI").pack
_addition = Struct("<QIIII").pack
_NAMES = {number: name for name, number in NATIVE.items()}
_SIG_SETMASK, _ALL_SIGNALS = 2, b"\xff" * 8
_saved_mask = bytearray(8)
_saved_mask_address = address_of(_saved_mask)
PATH_MAX = 4096
_span = Struct("<QQ").pack
_scratch = bytearray(PATH_MAX)
_scratch_address = address_of(_scratch)


def prefer_same_processor(listener: int) -> None:
    try:
        ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    except OSError:
        pass  # Only a speed-up, from Linux 6.6.


def fail(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _read_quickly(thread: int, address: int, size: int) -> bytes | None:
    """None if it fails: some container profiles refuse this call, and /proc is then the way."""
    try:
        count = syscall("process_vm_readv", thread, _span(_scratch_address, size), 1, _span(address, size), 1, 0)
    except OSError:
        return None
    return bytes(_scratch[:count])


def signed(argument: int) -> int:
    """A register as the C `int` that the kernel takes from it."""
    return ((argument & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000


class TrappedCall:
    """Each answer raises FileNotFoundError if the caller has died or been interrupted meanwhile."""

    __slots__ = ("_identity", "_listener", "arguments", "name", "thread")
    arguments: tuple[int, ...]
    thread: int

    def __init__(self, listener: int) -> None:
        buffer = bytearray(_NOTIFICATION.size)
        ioctl(listener, _RECEIVE, buffer)
        fields = _NOTIFICATION.unpack(buffer)
        self._listener = listener
        self._identity: int = fields[0]
        self.thread = fields[1]
        self.name = _NAMES[fields[3]]
        self.arguments = fields[6:]

    def confirm(self) -> None:
        """After anything learned through the thread's id, which another process may have taken since."""
        ioctl(self._listener, _ID_VALID, self._identity.to_bytes(8, "little"))

    def read(self, address: int, size: int) -> bytes:
        data = self._read_up_to(address, size) if size else b""
        if len(data) < size:
            raise fail(errno.EFAULT)
        return data

    def read_text(self, address: int) -> str:
        text, end, _ = self._read_up_to(address, 256).partition(b"\0")
        if not end:
            text, end, _ = self._read_up_to(address, PATH_MAX).partition(b"\0")
            if not end:
                raise fail(errno.ENAMETOOLONG if len(text) == PATH_MAX else errno.EFAULT)
        return os.fsdecode(text)

    def _read_up_to(self, address: int, size: int) -> bytes:
        try:
            data = _read_quickly(self.thread, address, size) if size <= PATH_MAX else None
            if data is None:
                memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
                try:
                    data = os.pread(memory, size, address)
                finally:
                    os.close(memory)
        except (OSError, OverflowError) as error:
            raise fail(errno.EACCES if isinstance(error, PermissionError) else errno.EFAULT) from None
        self.confirm()
        return data

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            self.confirm()
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def answer(self, value: int = 0) -> None:
        ioctl(self._listener, _SEND, _response(self._identity, value, 0, 0))

    def refuse(self, number: int) -> None:
        ioctl(self._listener, _SEND, _response(self._identity, 0, -number, 0))

    def proceed(self) -> None:
        """Let the kernel run the call. Its memory may have changed, so this is never how a rule is enforced."""
        ioctl(self._listener, _SEND, _response(self._identity, 0, 0, _CONTINUE))

    def answer_with(self, descriptor: int, close_on_exec: bool) -> int:
        """The call returns a copy of our descriptor. So does this: its number over there."""
        try:
            return self._add(_ADD_AND_ANSWER, descriptor, 0, close_on_exec)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        number = self._add(0, descriptor, 0, close_on_exec)  # Linux 5.13 needs two steps.
        self.answer(number)
        return number

    def replace(self, number: int, descriptor: int) -> None:
        self._add(_ADD_AT_NUMBER, descriptor, number, True)

    def _add(self, how: int, descriptor: int, number: int, close_on_exec: bool) -> int:
        request = bytearray(_addition(self._identity, how, descriptor, number, os.O_CLOEXEC if close_on_exec else 0))
        # This waits for the caller to wake. A signal would cut it short, and with it the answer.
        syscall("rt_sigprocmask", _SIG_SETMASK, _ALL_SIGNALS, _saved_mask_address, 8)
        try:
            return int(ioctl(self._listener, _ADD_DESCRIPTOR, request))
        finally:
            syscall("rt_sigprocmask", _SIG_SETMASK, _saved_mask_address, 0, 8)


def attempt(call: TrappedCall, step: "Callable[[TrappedCall], None]") -> None:
    """Runs a step of a handler. An error becomes the call's answer, so that no failure lets a call through."""
    try:
        step(call)
    except (OSError, OverflowError, ValueError) as error:
        try:
            call.refuse(getattr(error, "errno", None) or errno.EINVAL)
        except FileNotFoundError:
            pass  # The caller has gone.


def admit_first_exec(listener: int) -> int:
    """Lets every call through up to the first `execve`, and returns who made that; 0 if the process died first.

    Until then only Pinfold's own code has run under the filter.
    """
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while poll.poll()[0][1] & select.POLLIN:
        try:
            call = TrappedCall(listener)
            call.proceed()
        except FileNotFoundError:
            continue
        if call.name == "execve":
            return call.thread
    return 0
