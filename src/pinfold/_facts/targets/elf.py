"""Reads what a 64-bit ELF file asks of the dynamic loader. The layouts are those of elf(5)."""

import os
from _struct import Struct

from pinfold._facts.programs import read_part

MAGIC = b"\x7fELF"
_LITTLE_64 = MAGIC + b"\2\1"
_MACHINES = {"x86_64": 62, "aarch64": 183}
_HEADER = Struct("<16xHH12xQ16xH")  # e_type, e_machine, e_phoff, e_phnum
_SEGMENT = Struct("<I4xQQ8xQ16x")  # p_type, p_offset, p_vaddr, p_filesz
_DYNAMIC_ENTRY = Struct("<QQ")
_ET_EXEC, _ET_DYN = 2, 3
_PT_LOAD, _PT_DYNAMIC, _PT_INTERP = 1, 2, 3
_DT_NEEDED, _DT_STRTAB, _DT_RPATH, _DT_RUNPATH = 1, 5, 15, 29
_MAX_LIBRARIES = 500


class Binary:
    """`is_native` says that it is a program or a library for this machine. The rest is empty unless it is."""

    def __init__(self, path: str) -> None:
        self.loader = ""
        self.needed: list[str] = []
        self.search_path: list[str] = []
        self.is_native = False
        head = read_part(path)
        if not head.startswith(_LITTLE_64) or len(head) < _HEADER.size:
            return
        kind, machine, table, count = _HEADER.unpack_from(head)
        self.is_native = kind in (_ET_EXEC, _ET_DYN) and machine == _MACHINES.get(os.uname().machine, machine)
        segments = _rows(_SEGMENT, read_part(path, table))[:count] if self.is_native else []
        for segment, offset, _, _ in segments:
            if segment == _PT_INTERP:
                self.loader = _text(path, offset)
            elif segment == _PT_DYNAMIC:
                self._read_dynamic(path, _rows(_DYNAMIC_ENTRY, read_part(path, offset)), segments)

    def _read_dynamic(self, path: str, entries: list[tuple[int, ...]], segments: list[tuple[int, ...]]) -> None:
        entries = entries[: next((at for at, (tag, _) in enumerate(entries) if not tag), None)]
        address = next((value for tag, value in entries if tag == _DT_STRTAB), -1)
        for segment, offset, start, size in segments:
            if segment == _PT_LOAD and start <= address < start + size:
                names = offset + address - start
                self.needed = [_text(path, names + value) for tag, value in entries if tag == _DT_NEEDED]
                lists = ":".join(
                    _text(path, names + value) for tag, value in entries if tag in (_DT_RPATH, _DT_RUNPATH)
                )
                origin = os.path.dirname(path)
                self.search_path = lists.replace("${ORIGIN}", origin).replace("$ORIGIN", origin).split(":")
                return


def libraries(program: str, library_path: list[str]) -> list[tuple[str, str]]:
    """Each (file, what it loads), for the loader and the libraries on a search path of the program's own."""
    found: dict[str, str] = {}
    pending = [(os.path.realpath(program), library_path)]
    while pending and len(found) < _MAX_LIBRARIES:
        path, inherited = pending.pop(0)
        binary = Binary(path)
        directories = [each for each in dict.fromkeys((*binary.search_path, *inherited)) if each.startswith("/")]
        for name in filter(None, (binary.loader, *binary.needed)):
            candidates = [name] if name.startswith("/") else [f"{directory}/{name}" for directory in directories]
            library = next((each for each in candidates if each in found or Binary(each).is_native), None)
            if library and library not in found:
                found[library] = path
                pending.append((library, directories))
    return [(user, library) for library, user in found.items()]


def _rows(layout: Struct, data: bytes) -> list[tuple[int, ...]]:
    return list(layout.iter_unpack(data[: len(data) - len(data) % layout.size]))


def _text(path: str, offset: int) -> str:
    return os.fsdecode(read_part(path, offset).partition(b"\0")[0])
