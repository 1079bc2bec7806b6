"""Variables. The launcher has already filtered them; this explains missing ones and keeps ours for children."""

import os
import sys

from pinfold._python import callers, wrapping
from pinfold._python.hook import hide_frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType, ModuleType
    from typing import Any

    from pinfold._python.wrapping import Function
    from pinfold._session import Session

_BOOT = os.fsencode(os.path.join(os.path.dirname(__file__), "startup", "boot"))
_PASSING_ON = ("os", "collections.abc", "_collections_abc")  # os.getenv and Mapping.get ask for their caller.
_at_start: dict[bytes, bytes | None] = {}


def for_child(name: bytes, value: bytes | None, session: "Session") -> bytes | None:
    """The value that a child must get, so that it joins the sandbox, where the program gives it this one."""
    if name == b"PYTHONPATH":
        if value and value.partition(b":")[0] == _BOOT:
            return value
        return _BOOT + b":" + value if value else _BOOT
    if name == b"PINFOLD_SESSION":
        return os.fsencode(session.directory)
    if name == b"RES_OPTIONS" and session.kernel:
        return value or _at_start.get(name)
    return value


def complete(variables: dict[bytes, bytes], session: "Session") -> dict[bytes, bytes]:
    for name in (b"PYTHONPATH", b"PINFOLD_SESSION", b"RES_OPTIONS"):
        if value := for_child(name, variables.get(name), session):
            variables[name] = value
    return variables


def install(session: "Session") -> None:
    putenv = os.putenv
    _at_start[b"RES_OPTIONS"] = os.environb.get(b"RES_OPTIONS")

    def set_variable(original: "Function", name: "Any", /, *value: "Any") -> None:
        original(name, *value)
        given = os.fsencode(value[0]) if value else None
        needed = for_child(os.fsencode(name), given, session)
        if needed is not None and needed != given:
            putenv(name, needed)

    def clear_variables(original: "Function") -> None:
        original()
        for name, value in complete({}, session).items():
            putenv(name, value)

    def patch(module: "ModuleType") -> None:
        wrapping.replace(module, "putenv", wrapping.around, set_variable)
        wrapping.replace(module, "unsetenv", wrapping.around, set_variable)
        wrapping.replace(module, "_clearenv", wrapping.around, clear_variables)

    wrapping.on_load("posix", patch)
    wrapping.on_load("os", lambda module: _watch_reads(vars(module)["_Environ"], session))


def _watch_reads(mapping: "Any", session: "Session") -> None:
    get_item, iterate = mapping.__getitem__, mapping.__iter__
    if get_item.__globals__ is globals():
        return
    inherited = dict(os.environb) if session.policy.learning else {}
    # Copying os.environ reads each variable too, but with the very key objects that iteration handed out.
    handed_out: dict[object, object] = {}

    def __getitem__(self: object, key: "Any") -> object:
        try:
            value = get_item(self, key)
        except BaseException as error:
            if isinstance(error, KeyError):
                _explain(error, os.fsdecode(key), session)
            hide_frames(error)
            raise
        if inherited and handed_out.get(key) is not key:
            learn(key, value)
        return value

    def learn(key: "Any", value: "Any") -> None:
        from pinfold._python import denials

        if inherited.get(os.fsencode(key)) == os.fsencode(value):
            denials.learn("env", os.fsdecode(key))

    def __iter__(self: object) -> "Iterator[object]":
        if prefixes := _prefixes_sought(_asker(sys._getframe(1))):
            for key in iterate(self):
                if os.fsdecode(key).startswith(prefixes):
                    learn(key, get_item(self, key))
        return (handed_out.setdefault(key, key) for key in iterate(self))

    mapping.__getitem__ = __getitem__
    if inherited:
        mapping.__iter__ = __iter__


def _asker(frame: "FrameType | None") -> "FrameType | None":
    while frame and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return frame


def _prefixes_sought(frame: "FrameType | None") -> tuple[str, ...]:
    """Code that goes through all variables for those that start with "PIP_", say, reads none of them by name."""
    if frame is None:
        return ()
    from types import CodeType

    # Before Python 3.12, a comprehension is a function of its own, and the code around it starts the iteration.
    inner = [item for item in frame.f_code.co_consts if isinstance(item, CodeType) and item.co_name.startswith("<")]
    constants = [item for code in (frame.f_code, *inner) if "startswith" in code.co_names for item in code.co_consts]
    return tuple(item for item in constants if isinstance(item, str) and item.isupper() and item.endswith("_"))


def _explain(error: KeyError, name: str, session: "Session") -> None:
    direct = sys._getframe(1).f_back
    frame = _asker(direct)
    # Libraries try many optional variables. That is no denial, unless one insists with os.environ[name].
    by_program = callers.is_program(frame)
    if (by_program or frame is direct) and (denial := session.policy.deny_env(name)):
        if session.asks and denial.suggestion:
            from pinfold._denial import with_remark
            from pinfold._policy.decisions.questions import NOT_ASKED, not_during_a_run

            denial = with_remark(denial, NOT_ASKED + not_during_a_run("a process gets its variables at its start"))
        error.add_note(str(denial))  # Whether the host has the variable is not known in here.
        vars(error)["denial"] = denial
        if by_program:
            from pinfold._python import denials

            denials.record(denial)
