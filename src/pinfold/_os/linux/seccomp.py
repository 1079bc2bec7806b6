"""Compiles and installs a seccomp filter. The numbers are those of <linux/seccomp.h> and <linux/filter.h>."""

import errno
from _struct import Struct

from pinfold._os.linux.raw import address_of, syscall, words
from pinfold._os.linux.syscalls import AUDIT_ARCH, MACHINE, NUMBERS

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
FLAG_NEW_LISTENER = 1 << 3

_ERRNO = 0x00050000
_SET_MODE_FILTER = 1
_FLAG_WAIT_KILLABLE_RECV = 1 << 5
_LOAD, _AND, _JUMP_EQUAL, _JUMP_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCH_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_ALL_BITS = 0xFFFFFFFF
_instruction = Struct("<HBBI").pack

# (offset, mask, value, whether they must be equal)
Condition = tuple[int, int, int, bool]
# An action, or (action, conditions that must all hold) pairs of which the first match wins; the last has no condition.
Verdict = int | list[tuple[int, list[Condition]]]


def refuse(number: int) -> int:
    return _ERRNO | number


def equals(argument: int, value: int, mask: int = _ALL_BITS) -> Condition:
    """On the low 32 bits, which are all that the kernel reads of an `int`."""
    return _ARGUMENTS_OFFSET + 8 * argument, mask, value, True


def differs(argument: int, value: int, mask: int = _ALL_BITS) -> Condition:
    return _ARGUMENTS_OFFSET + 8 * argument, mask, value, False


def has_any(argument: int, bits: int) -> Condition:
    return differs(argument, 0, bits)


def is_null(argument: int) -> list[Condition]:
    return [equals(argument, 0), (_ARGUMENTS_OFFSET + 8 * argument + 4, _ALL_BITS, 0, True)]


def compile_filter(verdicts: dict[str, Verdict], machine: str = MACHINE) -> bytes:
    """Whatever is not named gets ENOSYS: new calls, another architecture's, and x32's, whose numbers lie above all."""
    unknown = refuse(errno.ENOSYS)
    numbers = NUMBERS[machine]
    by_number = {numbers[name]: verdict for name, verdict in verdicts.items() if name in numbers}
    program = [
        _instruction(_LOAD, 0, 0, _ARCH_OFFSET),
        _instruction(_JUMP_EQUAL, 1, 0, AUDIT_ARCH[machine]),
        _instruction(_RETURN, 0, 0, unknown),
        _instruction(_LOAD, 0, 0, _NUMBER_OFFSET),
    ]
    # One block for each run of numbers with the same verdict, in rising order.
    for number in range(max(by_number) + 1):
        verdict = by_number.get(number, unknown)
        if verdict != by_number.get(number + 1, unknown):
            block = _block(verdict)
            program += [_instruction(_JUMP_AT_LEAST, len(block), 0, number + 1), *block]
    program.append(_instruction(_RETURN, 0, 0, unknown))
    return b"".join(program)


def _block(verdict: Verdict) -> list[bytes]:
    if isinstance(verdict, int):
        return [_instruction(_RETURN, 0, 0, verdict)]
    if verdict[-1][1]:
        raise ValueError("the last clause of a verdict must be unconditional")
    block = []
    for action, conditions in verdict:
        clause = [_instruction(_RETURN, 0, 0, action)]
        for offset, mask, value, equal in reversed(conditions):
            jumps = (0, len(clause)) if equal else (len(clause), 0)
            masking = [_instruction(_AND, 0, 0, mask)] if mask != _ALL_BITS else []
            clause[:0] = [_instruction(_LOAD, 0, 0, offset), *masking, _instruction(_JUMP_EQUAL, *jumps, value)]
        block += clause
    return block


def install(program: bytes) -> int:
    """On the calling thread alone. Returns the descriptor on which its trapped calls arrive."""
    try:
        # Without this flag (Linux 5.19) a signal can make a call that the supervisor performs happen twice.
        return _set_filter(program, FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return _set_filter(program, FLAG_NEW_LISTENER)


def install_without_listener(program: bytes) -> None:
    """For a filter that traps no call."""
    _set_filter(program, 0)


def _set_filter(program: bytes, flags: int) -> int:
    instructions = bytearray(program)
    return syscall("seccomp", _SET_MODE_FILTER, flags, words(len(program) // 8, address_of(instructions)))
