"""Each limit holds for the whole tree and names itself. Every program here is bounded without its limit too."""

import textwrap

import pytest

from support.host import require
from support.processes import assert_nothing_left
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
        print("survived")
    """
    result = box.run(code, "limit-output=10KB")
    _assert_ended_by(result, "limit-output", 137)
    assert 9_000 <= (result.stdout + result.stderr).count("@") <= 10_240
