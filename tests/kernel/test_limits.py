"""Each limit holds for the whole tree and names itself. Every program here is bounded without its limit too."""

import textwrap
from pathlib import Path

import pytest

from support.host import require
from support.processes import assert_nothing_left, processes_of
from support.project import SLOWDOWN


def _assert_ended_by(result, key, status):
    assert result.returncode == status, repr(result)
    assert f"{key}=" in result.stderr
    assert "survived" not in result.stdout


def test_limit_time_ends_the_whole_tree(box):
    code = """
        import os, signal, time
        for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
            os.fork() and os._exit(0)
            print("detached", flush=True)
        time.sleep(45)
        print("survived")
    """
    result = box.run(code, f"limit-time={SLOWDOWN}s")
    _assert_ended_by(result, "limit-time", 124)
    assert result.stdout == "detached\n"
    assert_nothing_left(box)


@pytest.mark.parametrize("on_exit", ["SIG_DFL", "SIG_IGN"], ids=["waited_for", "reaped_by_the_kernel"])
def test_limit_cpu_counts_children_that_have_ended(box, on_exit):
    code = f"""
        import contextlib, os, signal, time
        signal.signal(signal.SIGCHLD, signal.{on_exit})
        for _ in range(30):
            if os.fork() == 0:
                while time.process_time() < {0.1 * SLOWDOWN}:
                    pass
                os._exit(0)
            with contextlib.suppress(ChildProcessError):
                os.wait()
        print("survived")
    """
    _assert_ended_by(box.run(code, f"limit-cpu={0.3 * SLOWDOWN}s"), "limit-cpu", 124)


def test_limit_cpu_counts_children_that_live_for_a_moment(one_box):
    """Each is gone in less than a clock tick, without calling exit and without anyone waiting for it."""
    code = f"""
        import contextlib, os, signal, time
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for _ in range(200 * {SLOWDOWN}):
            if os.fork() == 0:
                while time.process_time() < 0.008:
                    pass
                os.kill(os.getpid(), signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.wait()
        print("survived")
    """
    _assert_ended_by(one_box.run(code, f"limit-cpu={0.4 * SLOWDOWN}s"), "limit-cpu", 124)


# Each is done four times, under a limit of less than three times SIZE.
HOARDS = {
    "children": "os.fork() or (b'x' * SIZE, time.sleep(20), os._exit(0))",
    "shared_mapping": "hide(mmap.mmap(-1, SIZE))",
    "mapping_of_dev_zero": "hide(mmap.mmap(os.open('/dev/zero', os.O_RDWR), SIZE))",
    "memfd": "fill(ctypes.CDLL(None).memfd_create(b'm', 0))",
    "file_on_tmpfs": "fill(os.open(f'/dev/shm/pinfold-{time.time_ns()}', os.O_CREAT | os.O_RDWR))",
    "unnamed_file_on_tmpfs": "fill(os.open(os.environ['TMPDIR'], os.O_TMPFILE | os.O_RDWR))",
    "one_large_shared_mapping": "mmap.mmap(-1, 4 * SIZE)",
}
# Here the request itself fails, and the program with it.
REFUSED_HOARDS = {"mapping_of_dev_zero", "memfd", "one_large_shared_mapping"}


@pytest.mark.parametrize("hoard", HOARDS)
def test_limit_memory_counts_what_an_rlimit_misses(box, hoard):
    code = f"""
        import ctypes, mmap, os, time
        SIZE, kept = 30 * 2**20, []
        def hide(memory):
            for _ in range(30):
                memory.write(b"x" * 2**20)
                memory.madvise(mmap.MADV_DONTNEED)  # The pages stay, but leave the resident size.
            kept.append(memory)
        def fill(descriptor):
            for _ in range(30):
                os.write(descriptor, b"x" * 2**20)
        for _ in range(4):
            {HOARDS[hoard]}
        time.sleep(5 * {SLOWDOWN})
        print("survived")
    """
    if hoard.endswith("on_tmpfs"):
        require("unshare")
        script = 'mount -t tmpfs -o size=200m tmpfs "$TMPDIR" && exec "$@"'
        box.wrap = lambda command: ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *command]
    result = box.run(code, "limit-memory=80MB")
    _assert_ended_by(result, "limit-memory", 1 if hoard in REFUSED_HOARDS else 137)


def test_limit_memory_stops_one_large_allocation(box):
    result = box.run("import time\nkept = b'x' * 2**28\ntime.sleep(15)\nprint('survived')", "limit-memory=80MB")
    _assert_ended_by(result, "limit-memory", 137)


def test_work_below_every_limit_is_left_alone(box):
    policy = f"""
        limit-time={50 * SLOWDOWN}s
        limit-cpu={20 * SLOWDOWN}s
        limit-memory=150MB
        limit-processes=2
        limit-open-files=32
        limit-file-size=1KB
        limit-output=1KB
        expose-rw=.
    """
    code = """
        import os, numpy
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        open("small", "w").write("x" * 900)
        print(int((numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum()))
    """
    result = box.run(code, policy)
    assert (result.output, result.stderr) == ("27000000", "")


def test_limit_processes_counts_detached_ones_and_frees_their_places(box):
    code = """
        import os, time
        hold, release = os.pipe()
        def start(detach):
            if (child := os.fork()) == 0:
                try:
                    if detach and os.fork():
                        os._exit(0)
                except OSError:
                    os._exit(1)
                os.setsid()
                os.close(release)
                os.read(hold, 1)
                os._exit(0)
            return not detach or os.waitpid(child, 0)[1] == 0
        started = start(True) + start(True)
        try:
            for _ in range(20):
                started += start(False)
        except BlockingIOError:
            print(started)
        os.close(release)
        os.wait()
        os.fork() or os._exit(0)
        print("again")
    """
    result = box.run(code, "limit-processes=6")
    assert result.output == "5\nagain"
    assert "limit-processes=" in result.stderr


def test_limit_open_files_and_file_size_cannot_be_raised(box):
    box.check(
        "limit-open-files=40\nlimit-file-size=10KB\nexpose-rw=.\nignore=.env",
        setup=textwrap.dedent("""
            def hold(count):
                held = []
                try:
                    held.extend(reading('small') for _ in range(count))
                finally:
                    [os.close(descriptor) for descriptor in held]
            write('small')
        """),
        refused=[
            "hold(60)",
            "in_child(lambda: hold(60))",
            "syscall('prlimit64', 0, resource.RLIMIT_NOFILE, struct.pack('QQ', 99, 99), None)",
            "write('large', 'x' * 20_000)",
            "in_child(lambda: write('large', 'x' * 20_000))",
            "os.truncate('small', 20_000)",
            "syscall('prlimit64', 0, resource.RLIMIT_FSIZE, struct.pack('qq', -1, -1), None)",
        ],
        allowed=["hold(30)", "write('medium', 'x' * 9_000)", "assert os.path.getsize('large') <= 10_240"],
    )


def test_limit_open_files_counts_the_whole_tree(box):
    code = f"""
        import os, time
        for _ in range(4):
            os.fork() or ([os.dup(0) for _ in range(20)], time.sleep(20), os._exit(0))
        time.sleep(5 * {SLOWDOWN})
        print("survived")
    """
    _assert_ended_by(box.run(code, "limit-open-files=40"), "limit-open-files", 137)


def test_limit_output_counts_both_streams_of_every_process(box):
    code = """
        import os, time
        stream = 1 if os.fork() else 2
        for _ in range(7):
            os.write(stream, b"@" * 1000)
        time.sleep(15)
        open("survived", "w").close()  # Nothing that it printed now would be shown.
    """
    result = box.run(code, "limit-output=10KB\nexpose-rw=.")
    _assert_ended_by(result, "limit-output", 137)
    assert not (box / "survived").exists()
    assert 9_000 <= (result.stdout + result.stderr).count("@") <= 10_240


# The sandbox for eval-isolation=process trusts its requests, which are pickles: it makes the calls in WORK.
IN_SIBLING = """
import operator, os, pickle, struct, tempfile, time
from pinfold._workers.host.eval_process import rightless_channel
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
