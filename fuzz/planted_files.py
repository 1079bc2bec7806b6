"""Fuzz the readers of files that an earlier run may have written: python fuzz/planted_files.py -max_total_time=600

A binary, a script or a virtual environment in a writable project starts, or is refused with a SandBoxError. Either way
it gets nothing of the directory beside the project. Saved state is accepted only if it is whole. Nothing is run.
"""

import hashlib
import io
import os
import shutil
import struct
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pinfold"]):
    from pinfold._errors import SandBoxError
    from pinfold._facts import programs
    from pinfold._facts.grant_list import GrantList
    from pinfold._facts.targets import elf
    from pinfold._os.target_command import CommandTarget
    from pinfold._workers.host.interpreter import saved_state

ROOT = Path(tempfile.gettempdir()).resolve() / f"fuzz-{os.urandom(8).hex()}"
PROJECT, PRIVATE = ROOT / "project", ROOT / "private"
PACKAGES = f"venv/lib/python3.{sys.version_info.minor}/site-packages"
# Each takes the fuzzer's bytes at the %. In those, the byte 0xfe stands for the private directory.
TEXTS = [
    *(("program", form) for form in (b"%", b"#!%", b"#!/usr/bin/env %", b"#!/usr/bin/env -S %", b"#!\xfe/tool%")),
    *(("program", b"#!/bin/sh\n'''exec' " + form) for form in (b"%", b'% "$0" "$@"')),
    ("venv/bin/tool", b"#!%b/venv/bin/python\n%%\nsys.exit(main())" % bytes(PROJECT)),
    *(("venv/pyvenv.cfg", form) for form in (b"%", b"home = %", b"home = \xfe\nversion = %")),
    (f"{PACKAGES}/a.pth", b"%"),
    *((f"{PACKAGES}/__editable___a_finder.py", form) for form in (b"MAPPING = %", b"MAPPING = {'a': '/%'}")),
]


def binary(names: bytes) -> bytearray:
    """A header, three segments, and a dynamic section that names a library and a search path."""
    header = Path(sys.executable).read_bytes()[:24] + struct.pack("<QQQI6H", 0, 64, 0, 0, 64, 56, 3, 0, 0, 0)
    segments = b"".join(
        struct.pack("<II6Q", kind, 0, at, 0, 0, 4096, 0, 0) for kind, at in ((1, 0), (2, 232), (3, 296))
    )
    dynamic = struct.pack("<8Q", 5, 296, 1, names.index(b"\0") + 1, 29, names.rindex(b"\0") + 1, 0, 0)
    return bytearray(header + segments + dynamic + names)


PLAIN_BINARY, NAMING_BINARY = binary(b"\0\0"), binary(b"%b/tool\0tool\0%b" % (bytes(PRIVATE), bytes(PRIVATE)))
STATE = saved_state._HEADER.pack(saved_state._MAGIC, 1, saved_state._PYTHON, 1, hashlib.sha256(b"N").digest()) + b"N"


def damaged(original: bytes, data: bytes) -> bytes:
    content = bytearray(original)
    for at in range(0, len(data) - 2, 3):
        content[int.from_bytes(data[at : at + 2]) % len(content)] = data[at + 2]
    return bytes(content[: data[-1] if len(data) % 3 == 1 else None])


def check_state(content: bytes) -> None:
    fault = saved_state._fault(io.BytesIO(content).read, len(content))
    assert fault.isprintable() and bool(fault) == (content != STATE)


def check_command(name: str, content: bytes) -> None:
    (PROJECT / PACKAGES).mkdir(parents=True)
    (PROJECT / "venv/bin").mkdir()
    (PROJECT / "venv/bin/python").symlink_to(os.path.realpath(sys.executable))
    PRIVATE.mkdir()
    files = {PROJECT / "venv/pyvenv.cfg": b"version = 3\n", PRIVATE / "tool": PLAIN_BINARY, PROJECT / name: content}
    for path, each in files.items():
        path.write_bytes(each)
        path.chmod(0o700)
    command = str(PROJECT / (name if name.endswith(("program", "tool")) else "venv/bin/python"))
    programs.interpreters(command)
    programs.loader(command)
    elf.libraries(command, [])
    found = GrantList()
    found.exposed[str(PROJECT)] = "write"
    found.end_of_common_part()
    try:
        roots = CommandTarget([command]).needs({}).add_target(found, {"a"})
    except SandBoxError as error:
        assert str(error).isprintable()
        return
    for path in (*(grant.path for grant in found.grants), *roots):
        assert not (Path(path).resolve().is_relative_to(PRIVATE) or PRIVATE.is_relative_to(Path(path).resolve())), path


def one_input(data: bytes) -> None:
    if not data:
        return
    check_state(damaged(STATE, data[1:]))
    name, form = TEXTS[data[0] % len(TEXTS)]
    content = form.replace(b"%", data[1:]).replace(b"\xfe", bytes(PRIVATE))
    if data[0] >= 192:
        name, content = "program", damaged(NAMING_BINARY, data[1:])
    try:
        check_command(name, content)
    finally:
        shutil.rmtree(ROOT)  # For each input, because the fuzzer ends without letting us clean up.


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    atheris.Setup([sys.argv[0], "-len_control=0", "-max_len=200", "-timeout=10", *sys.argv[1:]], one_input)
    atheris.Fuzz()
