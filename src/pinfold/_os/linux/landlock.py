"""Landlock rulesets. The numbers are those of <linux/landlock.h>."""

import os
import stat

from pinfold._os.linux.raw import syscall, words

EXECUTE = 1 << 0
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ_DIR = 1 << 3
REMOVE_DIR = 1 << 4
REMOVE_FILE = 1 << 5
MAKE_DIR = 1 << 7
MAKE_REG = 1 << 8
MAKE_SOCK = 1 << 9
MAKE_FIFO = 1 << 10
MAKE_SYM = 1 << 12
REFER = 1 << 13
TRUNCATE = 1 << 14
READ = READ_FILE | READ_DIR
WRITE = WRITE_FILE | TRUNCATE | MAKE_REG
# What renaming and linking need, for every kind of file but a device.
MOVE = REFER | REMOVE_DIR | REMOVE_FILE | MAKE_DIR | MAKE_REG | MAKE_SOCK | MAKE_FIFO | MAKE_SYM

ABI_WITH_REFER = 2
ABI_WITH_TCP = 4
ABI_WITH_SCOPES = 6

_ON_FILES = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
_FILE_RIGHTS_BY_ABI = {1: (1 << 13) - 1, 2: (1 << 14) - 1}
_ALL_FILE_RIGHTS = (1 << 15) - 1  # Device ioctls are left to the seccomp filter, on every ABI alike.
_TCP_BIND_AND_CONNECT = 0b11
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 0b11
_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1


def abi() -> int:
    """The newest ABI whose ruleset this kernel really creates, or 0. Some distributions overstate theirs."""
    try:
        claimed = syscall("landlock_create_ruleset", 0, 0, _CREATE_RULESET_VERSION)
    except OSError:
        return 0
    for version in range(claimed, 0, -1):
        try:
            os.close(Ruleset(version).descriptor)
        except OSError:
            continue
        return version
    return 0


class Ruleset:
    """Denies all that the ABI can deny, except what `allow` adds."""

    def __init__(self, version: int) -> None:
        self._handled = _FILE_RIGHTS_BY_ABI.get(version, _ALL_FILE_RIGHTS)
        network = _TCP_BIND_AND_CONNECT if version >= ABI_WITH_TCP else 0
        scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if version >= ABI_WITH_SCOPES else 0
        attributes = words(self._handled, network, scopes)
        self.descriptor = syscall("landlock_create_ruleset", attributes, len(attributes), 0)

    def allow(self, place: int, rights: int) -> None:
        if not stat.S_ISDIR(os.fstat(place).st_mode):
            rights &= _ON_FILES
        if rights & self._handled:
            rule = words(rights & self._handled) + place.to_bytes(4, "little")
            syscall("landlock_add_rule", self.descriptor, _RULE_PATH_BENEATH, rule, 0)

    def enforce(self) -> None:
        """On the calling thread and all that it starts from now on."""
        try:
            syscall("landlock_restrict_self", self.descriptor, 0)
        finally:
            os.close(self.descriptor)
