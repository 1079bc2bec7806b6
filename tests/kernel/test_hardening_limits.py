"""Confined code cannot leave its limits by having the supervisor work, wait or hold memory for it."""

from pathlib import Path

import pytest

from support.processes import processes_of

# The sandbox for eval-isolation=process trusts its requests, which are pickles: it makes the calls in WORK.
IN_SIBLING = """
import operator, os, pickle, struct, tempfile, time
from pinfold._os.launcher.handle import rightless_channel
from pinfold._os.linux.raw import syscall
class Call:
    def __init__(self, function, *arguments):
        self.recipe = function, arguments
    def __reduce__(self):
        return self.recipe
def fill(descriptor, megabytes):
    return Call(os.posix_fallocate, descriptor, 0, megabytes * 2**20)
channel = rightless_channel()
request = pickle.dumps([WORK, Call(time.sleep, 0.3), Call(os.write, 3, b"done"), Call(time.sleep, 9)])
channel.sendall(struct.pack("<I", len(request)) + request)
print(channel.recv(4).decode())
"""
ISOLATED = "eval-preset=calculator\neval-isolation=process\n"
EXCESSES = {
    "limit-processes=6": "[Call(os.fork) for _ in range(4)]",
    "limit-file-size=1KB": "fill(Call(operator.getitem, Call(tempfile.mkstemp), 0), 1)",
    "limit-open-files=64": "[Call(os.dup, 0) for _ in range(200)]",
    "limit-memory=100MB": "fill(Call(syscall, 'memfd_create', b'm', 0), 150)",
}


def _in_sibling(box, work, policy):
    return box.run(IN_SIBLING.replace("WORK", work), policy)


@pytest.mark.parametrize("limit", EXCESSES)
def test_a_rightless_sibling_is_bound_by_the_limits(one_box, limit):
    assert _in_sibling(one_box, EXCESSES[limit], ISOLATED).output == "done"
    assert "done" not in _in_sibling(one_box, EXCESSES[limit], ISOLATED + limit).stdout


def test_the_output_of_a_rightless_sibling_is_counted(one_box):
    result = _in_sibling(one_box, "Call(os.write, 2, b'x' * 50_000)", ISOLATED + "limit-output=2KB")
    assert len(result.stderr) < 10_000


def test_a_rightless_sibling_reads_no_source_that_the_program_cannot(one_box):
    settings = one_box.write("../outside/settings.py", "KEY = 'secret'")
    one_box.environment["PYTHONPATH"] = str(settings.parent)
    assert "PermissionError" in one_box.run(f"open({str(settings)!r})", ISOLATED).stderr
    assert _in_sibling(one_box, "Call(os.open, os.__file__, 0)", ISOLATED).output == "done"
    assert "done" not in _in_sibling(one_box, f"Call(os.open, {str(settings)!r}, 0)", ISOLATED).stdout


def test_shared_memory_is_counted_in_a_process_that_is_not_dumpable(one_box):
    code = """
        import ctypes, mmap, time
        ctypes.CDLL(None).prctl(4, {}, 0, 0, 0)
        kept = [mmap.mmap(-1, 30 * 2**20) for _ in range(4)]
        for memory in kept:
            memory.write(b"x" * 30 * 2**20)
        time.sleep(1)
        print("survived")
    """
    for dumpable in (1, 0):
        assert "survived" not in one_box.run(code.format(dumpable), "limit-memory=80MB").stdout


def test_small_shared_mappings_do_not_count_as_large_ones(one_box):
    code = """
        import mmap, time
        kept = [mmap.mmap(-1, size) for size in (20 * 2**20, *[4096] * 10)]
        time.sleep(0.3)
        print("survived")
    """
    assert one_box.run(code, "limit-memory=100MB").output == "survived"


def _peak_megabytes(box):
    """Of the largest process of the run, the supervisor among them."""
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in processes_of(box)]
    return max(int(text.partition("VmHWM:")[2].split()[0]) for text in statuses if "VmHWM" in text) // 1024


def test_a_chain_of_long_links_does_not_bloat_the_supervisor(one_box):
    code = """
        import contextlib, os
        os.chdir(os.environ["TMPDIR"])
        for number in range(6):
            os.symlink(str(number + 1) + "/a" * 2000, str(number))
        with contextlib.suppress(OSError):
            os.mkdir("0/new")
        print("ready", flush=True)
        input()
    """
    program = one_box.launch(code, "limit-memory=60MB")
    assert program.stdout.readline() == "ready\n"
    assert _peak_megabytes(one_box) < 60


def test_waiting_sends_do_not_bloat_the_supervisor(one_box):
    code = """
        import contextlib, os, socket, threading, time
        sender, receiver = socket.socketpair()
        data = bytes(2**20)
        def send():
            with contextlib.suppress(OSError):
                sender.sendmsg([data])
        for _ in range(60):
            threading.Thread(target=send, daemon=True).start()
        time.sleep(0.3)
        os.mkdir(os.environ["TMPDIR"] + "/last")  # The supervisor takes calls in their order.
        print("ready", flush=True)
        input()
    """
    program = one_box.launch(code, "limit-memory=60MB\nlimit-time=40s\nnet=ALLOW|udp|127.0.0.1|0|IN")
    assert program.stdout.readline() == "ready\n"
    assert _peak_megabytes(one_box) < 60
