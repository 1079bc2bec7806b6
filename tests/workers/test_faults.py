"""Workers that hang, crash or turn hostile. The Python layer is off, as it would be for an attacker."""

import asyncio
import concurrent.futures
import contextlib
import ctypes
import gc
import logging
import os
import random
import signal
import sys
import threading
import time
import tracemalloc

import pytest

import pinfold
from pinfold import Policy, SandBoxCrashError, SandBoxProtocolError, SandBoxTimeoutError, sandbox, sandboxes
from pinfold._workers.host import channel
from pinfold._workers.wire.encode import encode
from pinfold._workers.wire.error_rebuilding import rebuild
from pinfold._workers.wire.format import HEADER, MAX_SIZE
from pinfold._workers.wire.protocol import Answer
from support.project import eventually

pytestmark = pytest.mark.kernel

POLICY = Policy.parse("py-sandbox=false")


@sandbox(timeout=20)
def call(function, *args):
    return function(*args)


@sandbox(timeout=0.5)
def call_briefly(function, *args):
    return function(*args)


@pytest.fixture
def scope(tmp_path):
    with sandboxes(None, POLICY, expose_rw=tmp_path, graceful_shutdown=False):
        yield


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


def bystander(folder):
    (folder / "waiting").touch()
    wait_for(folder / "go")
    return "unharmed"


def send_raw(data, then=lambda: time.sleep(60)):
    frame = sys._getframe()
    while not hasattr(frame.f_locals.get("self"), "link"):
        frame = frame.f_back
    frame.f_locals["self"].link.write([data])
    then()


def message(kind, value):
    return b"".join(encode(kind, value))


def crash_and_leave_a_child():
    if not os.fork():
        time.sleep(60)
    os._exit(3)


def log_for_ever():
    while True:
        logging.getLogger("silenced").error("again")


FAULTS = {
    "a loop": (lambda: sum(range(10**15)), SandBoxTimeoutError, "more than 0.5 s"),
    "a stopped worker": (lambda: os.kill(os.getpid(), signal.SIGSTOP), SandBoxTimeoutError, "more than"),
    "endless records": (log_for_ever, SandBoxTimeoutError, "more than"),
    "a segfault": (lambda: ctypes.string_at(0), SandBoxCrashError, "killed by SIGSEGV"),
    "an exit": (crash_and_leave_a_child, SandBoxCrashError, "exited with status 3"),
    "garbage": (lambda: send_raw(b"\xff" * 100), SandBoxProtocolError, "invalid message"),
    "a pickle": (lambda: send_raw(HEADER.pack(0, 12, 12) + b"cos\nabort\n)R"), SandBoxProtocolError, "invalid"),
    "an unknown kind": (lambda: send_raw(message(99, None)), SandBoxProtocolError, "unknown kind"),
    "a call of a tool": (lambda: send_raw(message(Answer.CALLBACK, None)), SandBoxProtocolError, "unknown kind"),
    "a bad record": (lambda: send_raw(message(Answer.LOG, 1)), SandBoxProtocolError, "invalid log record"),
    "half a frame": (lambda: send_raw(message(0, "x" * 99)[:50]), SandBoxTimeoutError, "more than"),
    "half a frame, then death": (lambda: send_raw(message(0, "x" * 99)[:50], os.abort), SandBoxCrashError, "SIGABRT"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_call_once_and_no_other(scope, tmp_path, name, monkeypatch):
    fault, error, text = FAULTS[name]
    monkeypatch.setattr(logging.getLogger("silenced"), "disabled", True)

    def counted():
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        fault()

    with concurrent.futures.ThreadPoolExecutor() as threads:
        other = threads.submit(call, bystander, tmp_path)
        wait_for(tmp_path / "waiting")
        call(lambda: fault and None)  # Its imports are not part of the half second.
        try:
            with pytest.raises(error, match=text):
                (call_briefly if error is SandBoxTimeoutError else call)(counted)
        finally:
            (tmp_path / "go").touch()
        assert other.result() == "unharmed"
    assert (tmp_path / "runs").read_text() == "x"
    assert call(abs, -1) == 1


def test_half_a_frame_ends_even_without_a_timeout_and_its_claim_is_not_allocated(scope, monkeypatch):
    monkeypatch.setattr(channel, "STALL_SECONDS", 0.2)
    tracemalloc.start()
    try:
        with pytest.raises(SandBoxProtocolError, match="middle of a message"):
            sandbox(send_raw)(HEADER.pack(0, 1, MAX_SIZE) + b"x")
        assert tracemalloc.get_traced_memory()[1] < MAX_SIZE / 10
    finally:
        tracemalloc.stop()


def test_a_worker_that_does_not_read_cannot_block_the_caller(scope):
    assert call_briefly(abs, 1) == 1
    assert call(send_raw, message(Answer.RESULT, "early")) == "early"
    with pytest.raises(SandBoxTimeoutError):
        call_briefly(len, bytes(10_000_000))


class Armed(Exception):
    calls = 0

    def __new__(cls, *args):
        Armed.calls += 1
        return super().__new__(cls)

    def __init__(self, *args):
        Armed.calls += 1


def forged(module, name, **more):
    lineage = [(module, name), ("builtins", "Exception")]
    return rebuild({"lineage": lineage, "message": "m", "is_whole": True, **more})


def test_a_forged_exception_imports_and_calls_nothing(tmp_path):
    assert type(forged(__name__, "Armed")) is Armed
    assert Armed.calls == 0
    for module, name in [("this", "s"), ("os", "system"), ("builtins", "SystemExit"), ("subprocess", "Popen")]:
        assert type(forged(module, name, args=("true",))).__bases__ == (Exception,)
    assert "this" not in sys.modules
    error = forged("builtins", "KeyError", attributes={"add_note": 1, "__class__": 1, "__cause__": 1})
    error.add_note("still works")
    assert forged("builtins", "SyntaxError", attributes={"text": "x", "offset": 10**12}).offset is None
    bounds = {"encoding": "a", "object": b"x", "start": -(10**9), "end": 1, "reason": "r"}
    assert type(forged("builtins", "UnicodeDecodeError", attributes=bounds)) is not UnicodeDecodeError
    for description in (None, {}, {"lineage": [], "message": ""}, {"lineage": [("a", "b")], "message": 1}):
        assert isinstance(rebuild(description), SandBoxProtocolError)


def is_locked(path):
    import fcntl

    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def escape(path, stop_server):
    """Leave a process in a session of its own, which holds a lock for as long as it lives."""
    import fcntl

    fcntl.flock(os.open(path, os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
    if stop_server:
        os.kill(os.getppid(), signal.SIGSTOP)
    if not os.fork():
        os.setsid()
    time.sleep(60)


@pytest.mark.parametrize("stop_server", [False, True])
def test_nothing_of_a_late_call_runs_on_even_if_the_fork_server_disobeys(tmp_path, provider, stop_server):
    with sandboxes(None, POLICY, expose_rw=tmp_path, os_sandbox=provider):
        with pytest.raises(SandBoxTimeoutError):
            call_briefly(escape, tmp_path / "lock", stop_server)
        assert not is_locked(tmp_path / "lock")
        assert call(abs, -1) == 1


def test_what_escapes_beside_another_call_ends_with_that_call(scope, tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        other = threads.submit(call, bystander, tmp_path)
        wait_for(tmp_path / "waiting")
        with pytest.raises(SandBoxTimeoutError):
            call_briefly(escape, tmp_path / "lock", False)
        (tmp_path / "go").touch()
        assert other.result() == "unharmed"
    assert not is_locked(tmp_path / "lock")


def test_cancelling_a_task_ends_its_worker(scope, tmp_path):
    @sandbox
    async def stay():
        escape(tmp_path / "lock", False)

    async def main():
        task = asyncio.create_task(stay())
        await asyncio.to_thread(eventually, lambda: (tmp_path / "lock").exists() and is_locked(tmp_path / "lock"))
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert eventually(lambda: not is_locked(tmp_path / "lock"))


def hold_memory():
    """In several processes, so that no rlimit stops it."""
    os.fork()
    os.fork()
    held = b"x" * 60_000_000
    time.sleep(10)
    return held[:1]


@pytest.mark.parametrize(
    ("rule", "excess"),
    [
        ("limit-memory=150MB", hold_memory),
        ("limit-cpu=1s", lambda: sum(range(10**15))),
        ("limit-output=1KB", lambda: print("x" * 2000)),
    ],
)
def test_a_limit_ends_only_the_call_that_passed_it(tmp_path, rule, excess):
    policy = Policy.parse(f"py-sandbox=false\nexpose-rw={tmp_path}\n{rule}")
    with sandboxes(None, policy), concurrent.futures.ThreadPoolExecutor() as threads:
        other = threads.submit(call, bystander, tmp_path)
        wait_for(tmp_path / "waiting")
        try:
            with pytest.raises(SandBoxCrashError, match=rule):
                call(excess)
        finally:
            (tmp_path / "go").touch()
        assert other.result() == "unharmed"


def test_limits_count_each_call_afresh():
    def work():
        print("x" * 600)
        until = time.process_time() + 0.25
        while time.process_time() < until:
            pass
        return os.getpid()

    with sandboxes(None, POLICY, limit_cpu="600ms", limit_output="1KB"):
        assert len({call(work) for _ in range(4)}) == 1


def descendants(pid):
    children = []
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{task}/children") as file:
                children += map(int, file.read().split())
    return [found for child in children for found in (child, *descendants(child))]


@pytest.mark.parametrize("kind", ["sandbox", "Executor", "Interpreter"])
def test_killing_the_fork_server_or_a_worker_at_random_moments(kind, monkeypatch):
    from pinfold._workers.host import worker_sandbox

    chance, launchers, stop = random.Random(kind), [], threading.Event()
    start = worker_sandbox.Sandbox

    def record(*args, **kwargs):
        box = start(*args, **kwargs)
        launchers.append(box._launcher)
        return box

    def kill():
        for _ in range(8):
            time.sleep(chance.uniform(0, 0.2))
            if victims := [pid for each in list(launchers) if each.returncode is None for pid in descendants(each.pid)]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(chance.choice(victims), signal.SIGKILL)
        stop.set()

    monkeypatch.setattr(worker_sandbox, "Sandbox", record)
    with contextlib.ExitStack() as stack:
        if kind == "sandbox":
            stack.enter_context(sandboxes(None, POLICY))
            double = sandbox(lambda n: (time.sleep(0.003), 2 * n)[1])
        elif kind == "Executor":
            pool = stack.enter_context(pinfold.Executor(POLICY, 1))

            def double(n):
                return pool.submit(lambda: 2 * n).result()
        else:
            py = stack.enter_context(pinfold.Interpreter(POLICY))

            def double(n):
                result = py.run("2 * n", {"n": n})
                if result.error:
                    raise result.error
                return result.value

        killer = threading.Thread(target=kill)
        killer.start()
        number = 0
        while not stop.is_set():
            number += 1
            with contextlib.suppress(pinfold.SandBoxError):
                assert double(number) == 2 * number
        killer.join()
        time.sleep(0.1)  # For the last kill to land.
        assert double(4) == 8
    assert all(launcher.returncode is not None for launcher in launchers)


def test_no_descriptor_or_thread_is_left_behind():
    def use():
        with sandboxes(None, POLICY), pinfold.Executor(max_workers=1) as pool, pinfold.Interpreter() as py:
            for _ in range(5):
                with pytest.raises(SandBoxCrashError):
                    call(os._exit, 1)
                assert pool.submit(os._exit, 1).exception()
                assert py.run("import os; os._exit(1)").state_lost

    gc.collect()
    before = set(os.listdir("/proc/self/fd")), set(threading.enumerate())
    use()
    assert len(os.listdir("/proc/self/fd")) <= len(before[0])
    assert set(threading.enumerate()) <= before[1]
