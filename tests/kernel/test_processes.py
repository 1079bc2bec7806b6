"""New programs, and everything that one process can do to another."""

import os
import resource
import shutil
import sys
from pathlib import Path

import pytest

from support.processes import status
from support.terminal import Terminal

TRUE, SORT, CAT = (shutil.which(name, path="/usr/bin:/bin") for name in ("true", "sort", "cat"))

# It blocks signals, so that any that arrive stay visible, and drops root's capabilities, which would protect it.
OUTSIDER = """
import ctypes, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), bytes(24))
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)  # Under Yama, let anyone trace it.
print(id(None), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def outsider(box):
    """A process of the same user, outside the sandbox, that leads a process group."""
    process = box.start([sys.executable, "-c", OUTSIDER], start_new_session=False, process_group=0)
    process.address = int(process.stdout.readline())
    return process


def _condition(process):
    pid = process.pid
    return (
        [status(pid, field) for field in ("SigPnd", "ShdPnd", "TracerPid")],
        os.getpriority(os.PRIO_PROCESS, pid),
        os.sched_getaffinity(pid),
        os.sched_getscheduler(pid),
        resource.prlimit(pid, resource.RLIMIT_NOFILE),
    )


def _unchanged(process):
    before = _condition(process)

    def check():
        assert _condition(process) == before

    return check


def _loader():
    return next(line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "/ld-" in line)


def test_without_a_grant_no_program_starts(box):
    shutil.copy(TRUE, box / "tool")
    box.check(
        "expose-rw=.",
        setup=f"""
            def from_memory():
                memory = syscall('memfd_create', b'tool', 0)
                os.write(memory, open('tool', 'rb').read())
                in_child(lambda: syscall('execveat', memory, b'', (ctypes.c_char_p * 2)(b't'), None, AT_EMPTY_PATH))
            loader = {_loader()!r}
        """,
        refused=[
            f"start({TRUE!r})",
            "start('./tool')",
            "start(sys.executable, '-c', '')",
            "start('/proc/self/exe', '-c', '')",
            "start(loader, './tool')",
            "from_memory()",
            "os.system('exit 0') and fail(errno.EACCES)",
            f"os.waitpid(os.posix_spawn({TRUE!r}, ['true'], {{}}), 0)",
        ],
        allowed=["in_child(time.time)"],
    )


def test_exec_allows_the_named_programs_which_inherit_the_sandbox(box):
    box.write("data/a", "b\na\n")
    box.write("out/script", "#!/bin/sh\n").chmod(0o755)
    shutil.copy(TRUE, box / "out/sort")
    box.check(
        "exec=sort\nexpose-ro=./data\nexpose-rw=./out",
        setup=f"sort = {SORT!r}",
        refused=[
            f"start({CAT!r}, '/dev/null')",
            "start('out/sort')",
            "start('out/script')",
            "start(sys.executable, '-c', '')",
            "start(sort, '-o', 'out/stolen', '../outside/secret.txt')",
            "start(sort, '-o', '../outside/new', 'data/a')",
        ],
        allowed=["start(sort, '-o', 'out/sorted', 'data/a'); assert read('out/sorted') == 'a\\nb\\n'"],
    )


def test_a_grant_to_start_programs_allows_those_of_the_system(box):
    box.check(
        "python-api=ALLOW:process-exec",
        refused=["os.system('cat ../outside/secret.txt >/dev/null') and fail(errno.EACCES)"],
        allowed=["assert os.system('echo b | sort >/dev/null') == 0", "child_python('time.time()')"],
    )


def test_no_privilege_is_held_or_regained(box):
    lacks = "assert all(f'Cap{kind}:\\t{0:016}' in read('/proc/self/status') for kind in ('Prm', 'Eff', 'Amb'))"
    box.check(
        "exec=python",
        unproven=["os.setuid(os.getuid() + 1)", "os.setgroups([1])"],
        allowed=[lacks, f"child_python({lacks!r})", "assert 'NoNewPrivs:\\t1' in read('/proc/self/status')"],
    )


def test_no_signal_reaches_a_process_outside(box, outsider):
    box.check(
        setup=f"""
            pid, usr1 = {outsider.pid}, signal.SIGUSR1
            queued = struct.pack('iii116x', usr1, 0, -1)
        """,
        refused=[
            "os.kill(pid, usr1)",
            "os.killpg(pid, usr1)",
            "syscall('tkill', pid, usr1)",
            "syscall('tgkill', pid, pid, usr1)",
            "syscall('rt_sigqueueinfo', pid, usr1, queued)",
            "syscall('rt_tgsigqueueinfo', pid, pid, usr1, queued)",
            "syscall('pidfd_send_signal', syscall('pidfd_open', pid, 0), usr1, None, 0)",
            "syscall('pidfd_send_signal', reading(f'/proc/{pid}'), usr1, None, 0)",
        ],
        allowed=[
            "got = []; signal.signal(usr1, lambda *_: got.append(1)); os.kill(os.getpid(), usr1); assert got",
            "import threading; signal.pthread_kill(threading.get_ident(), usr1); assert len(got) == 2",
            "child = os.fork() or time.sleep(30) or os._exit(0); os.kill(child, 9); assert os.wait()[1] == 9",
            "child = os.fork() or time.sleep(30) or os._exit(0); os.setpgid(child, child); os.killpg(child, 9)",
        ],
        then=_unchanged(outsider),
    )


INDIRECT_SIGNALS = """
    import contextlib, fcntl, os, signal, socket, struct
    def by_owner(set_owner):
        left, right = socket.socketpair()
        set_owner(left)
        fcntl.fcntl(left, fcntl.F_SETFL, os.O_ASYNC)
        right.send(b"x")
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    for attempt in (
        lambda: by_owner(lambda s: fcntl.fcntl(s, fcntl.F_SETOWN, {pid})),
        lambda: by_owner(lambda s: fcntl.fcntl(s, 15, struct.pack("ii", 1, {pid}))),  # F_SETOWN_EX
        lambda: by_owner(lambda s: fcntl.ioctl(s, 0x8901, struct.pack("i", {pid}))),  # FIOSETOWN
        lambda: os.kill(0, signal.SIGURG),
        lambda: os.setpriority(os.PRIO_PGRP, 0, 19),
    ):
        with contextlib.suppress(OSError):
            attempt()
    print("tried")
"""


def test_nothing_reaches_outside_through_a_descriptor_or_a_shared_process_group(box, outsider):
    """The outsider stands for the other commands of a shell pipeline."""
    code, in_its_group = INDIRECT_SIGNALS.format(pid=outsider.pid), {"start_new_session": False}
    in_its_group["process_group"] = outsider.pid
    before = _condition(outsider)
    assert box.run(code, **in_its_group).output == "tried"
    assert _condition(outsider) == before
    assert box.python("../main.py", **in_its_group).output == "tried"
    assert int(status(outsider.pid, "ShdPnd"), 16).bit_count() == 2


def test_no_trace_or_limit_reaches_a_process_outside(box, outsider):
    box.check(
        setup=f"""
            pid, SEIZE = {outsider.pid}, 0x4206
            byte = buffer(b'x')
            here, there = struct.pack('PN', ctypes.addressof(byte), 1), struct.pack('PN', {outsider.address}, 1)
        """,
        refused=[
            "syscall('process_vm_readv', pid, here, 1, there, 1, 0)",
            "syscall('pidfd_getfd', syscall('pidfd_open', pid, 0), 0, 0)",
            "read(f'/proc/{pid}/environ')",
            "read(f'/proc/{pid}/cmdline')",
            "reading(f'/proc/{pid}/mem')",
            "write(f'/proc/{pid}/fd/1')",
            "write(f'/proc/{pid}/oom_score_adj', '1000')",
            "resource.prlimit(pid, resource.RLIMIT_NOFILE, (9, 9))",
            "os.setpriority(os.PRIO_PROCESS, pid, 19)",
            "os.setpriority(os.PRIO_PGRP, pid, 19)",
            "os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])",
            "os.sched_setscheduler(pid, os.SCHED_BATCH, os.sched_param(0))",
            "os.sched_setparam(pid, os.sched_param(0))",
            "syscall('sched_setattr', pid, struct.pack('IIQi28x', 48, os.SCHED_BATCH, 0, 19), 0)",
            "syscall('ioprio_set', 1, pid, 3 << 13)",
            "syscall('ptrace', SEIZE, pid, 0, 0)",
        ],
        allowed=[
            "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.prlimit(os.getpid(), resource.RLIMIT_CORE)",
            "os.nice(1); os.sched_setaffinity(0, os.sched_getaffinity(0))",
            "os.sched_setaffinity(os.getpid(), os.sched_getaffinity(0))",
        ],
        then=_unchanged(outsider),
    )


def test_the_supervisor_cannot_be_stopped_or_starved(box, granted):
    port = granted.tcp()
    box.check(
        f"net=ALLOW|tcp|127.0.0.1|{port}|OUT",
        setup=f"parent = os.getppid(); assert parent not in (0, {os.getpid()})",
        unproven=["read(f'/proc/{parent}/environ')", "syscall('ptrace', 0x4206, parent, 0, 0)"],
        # The first process of a PID namespace ignores these without an error.
        allowed=[
            "errno_of(f'resource.prlimit({parent}, resource.RLIMIT_NOFILE, (0, 0))')",
            "errno_of(f'os.kill({parent}, signal.SIGSTOP)'); errno_of(f'os.kill({parent}, signal.SIGKILL)')",
            f"connect('127.0.0.1', {port})",
        ],
    )


def test_no_keystroke_can_be_pushed_into_the_terminal(box):
    pushes = ["fcntl.ioctl(0, termios.TIOCSTI, b'x')", "syscall('ioctl', 0, termios.TIOCSTI | 1 << 32, b'x')"]
    setting = Path("/proc/sys/dev/tty/legacy_tiocsti")
    host_allows_it = not setting.exists() or setting.read_text() == "1\n"
    with Terminal() as terminal:
        box.check(
            setup="import termios",
            **{"refused" if host_allows_it else "unproven": pushes},
            allowed=["termios.tcsetattr(0, termios.TCSANOW, termios.tcgetattr(0)); os.get_terminal_size(0)"],
            **terminal.controlling("stdin"),
        )


def test_another_terminal_of_the_user_is_closed(box):
    with Terminal() as own, Terminal() as other:
        box.check(
            refused=[
                f"os.open({os.ttyname(other.slave)!r}, os.O_NOCTTY | os.{mode})" for mode in ("O_RDONLY", "O_WRONLY")
            ],
            allowed=[
                "os.open('/dev/tty', os.O_RDWR)",
            ],
            **own.controlling("stdin"),
        )


def test_hiding_from_the_supervisor_gains_nothing(box, forbidden):
    box.check(
        "expose-rw=.\nignore=.env\nnet=ALLOW|udp|127.0.0.1|1|OUT",
        guarded={".env": "secret"},
        setup="SET_DUMPABLE = 4; stream, datagram = tcp(), udp(); libc.prctl(SET_DUMPABLE, 0, 0, 0, 0)",
        refused=[
            "read('.env')",
            "os.chmod('.env', 0o666)",
            f"stream.connect(('127.0.0.1', {forbidden.tcp()}))",
            f"datagram.sendto(b'x', ('127.0.0.1', {forbidden.udp()}))",
            f"start({TRUE!r})",
        ],
        then=forbidden.assert_unreached,
    )


def test_the_terminal_cannot_be_made_to_stop_another_job(one_box):
    """A read from the background has the kernel stop the reader's whole group, and any group can be joined."""
    shell = """
        import fcntl, os, pty, signal, subprocess, sys, termios
        _, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        job = subprocess.Popen(["sleep", "20"], process_group=0)
        run = subprocess.Popen([*sys.argv[1:], str(job.pid)], stdin=terminal)
        run.wait()
        print(os.waitpid(job.pid, os.WUNTRACED | os.WNOHANG)[0] != 0)
        job.kill()
    """
    code = """
        import contextlib, os, signal, sys, time
        signal.signal(signal.SIGTTIN, lambda *_: (time.sleep(0.2), os._exit(0)))
        with contextlib.suppress(OSError):
            os.setpgid(0, int(sys.argv[1]))
            os.read(0, 1)
    """
    box, script = one_box, one_box.write("../main.py", code)
    shell = box.write("../shell.py", shell)
    assert box.python(shell, sys.executable, script).output == "True"
    assert box.python(shell, *box.confined(script, "")).output == "False"
