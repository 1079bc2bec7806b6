"""What a call into a sandbox costs, and whether memory and descriptors stay flat over many calls."""

import concurrent.futures
import importlib.util
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pinfold
from benchmarks.table import Row, show

RULES = "python-import=numpy"
POLICY = pinfold.Policy.parse(RULES)
ARRAY_BYTES = 100_000_000

FIRST_CALL = """
import time
from {package} import sandbox, sandboxes

@sandbox
def echo(value):
    return value

def main():
    start = time.perf_counter()
    with sandboxes():
        echo(1)
        first = time.perf_counter() - start
        rounds = []
        for _ in range(5):
            start = time.perf_counter()
            for _ in range(100):
                echo(1)
            rounds.append((time.perf_counter() - start) / 100)
    print(first, min(rounds))
"""
BARE_FORK = """
import os, time
rounds = []
for _ in range(5):
    start = time.perf_counter()
    for _ in range(20):
        os.waitpid(os.fork() or os._exit(0), 0)
    rounds.append((time.perf_counter() - start) / 20)
print(min(rounds))
"""

_kept = {}


def echo(value):
    return value


@pinfold.sandbox(policy=POLICY)
def confined_echo(value):
    return value


@pinfold.sandbox(policy=POLICY)
def large_array(size):
    import numpy

    if size not in _kept:
        _kept[size] = numpy.ones(size // 8)
    return _kept[size]


def best(work, repeat, rounds=10):
    """The seconds that `work` takes, in the quietest of several rounds."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(repeat):
            work()
        times.append((time.perf_counter() - start) / repeat)
    return min(times)


def in_turns(work, baseline, rounds):
    """The ratio of two timers' best results. They alternate, so that both see the same machine."""
    pairs = [(work(), baseline()) for _ in range(rounds)]
    return min(pair[0] for pair in pairs) / min(pair[1] for pair in pairs)


def python(*arguments, folder=None):
    return subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def in_a_new_application(package, rules):
    """The seconds from `with sandboxes()` to the first result, and those of a later call."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "application.py").write_text(FIRST_CALL.format(package=package))
        Path(folder, ".py-sandboxes").write_text(rules)
        printed = python("-c", "import application; application.main()", folder=folder)
    return [float(figure) for figure in printed.split()[-2:]]


def copy_through_a_socket_pair():
    """From another process into a new buffer."""
    ours, theirs = socket.socketpair()
    source = f"import socket; s = socket.socket(fileno=0); d = b'x' * {ARRAY_BYTES}\nwhile s.recv(1): s.sendall(d)"
    with theirs:
        sender = subprocess.Popen([sys.executable, "-c", source], stdin=theirs)

    def copy():
        ours.send(b"!")
        ours.recv_into(bytearray(ARRAY_BYTES), ARRAY_BYTES, socket.MSG_WAITALL)

    with sender, ours:
        return best(copy, 1, 3)


def usage():
    """The resident bytes and open descriptors of this process and all that it started."""
    time.sleep(0.2)  # An Executor may still be forking the process for its next task.
    pids, memory, descriptors = [os.getpid()], 0, 0
    for pid in pids:
        for task in Path(f"/proc/{pid}/task").iterdir():
            pids += map(int, (task / "children").read_text().split())
        memory += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        descriptors += len(os.listdir(f"/proc/{pid}/fd"))
    return memory, descriptors


def growth(what, work, count):
    best(work, count // 10, 1)
    before = usage()
    best(work, count, 1)
    memory, descriptors = (after / start for start, after in zip(before, usage(), strict=True))
    return [
        Row(f"Memory after {count:,} {what} (before them)", {"pinfold": memory}, 1.02),
        Row(f"Descriptors after {count:,} {what} (before them)", {"pinfold": descriptors}, 1),
    ]


def speeds() -> list[Row]:
    policies = {"pinfold": RULES}
    if importlib.util.find_spec("pysandboxes"):
        policies["pysandboxes"] = "os-sandbox=subprocess\npy-sandbox=true\npython-import=*\nexpose-ro=.\n"
    first, warm = {}, {}
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        for package, rules in policies.items():
            starts, round_trips, runs = [], [], []
            for _ in range(10 if package == "pinfold" else 2):
                starts.append(best(lambda: python("-c", "pass"), 1, 3))
                round_trips.append(best(lambda: pool.submit(echo, 1).result(), 100, 5))
                runs.append(in_a_new_application(package, rules))
            first[package] = min(run[0] for run in runs) / min(starts)
            warm[package] = min(run[1] for run in runs) / min(round_trips)
    with pinfold.Executor(POLICY, 1) as executor:
        task = in_turns(
            lambda: best(lambda: executor.submit(echo, 1).result(), 20, 5), lambda: float(python("-c", BARE_FORK)), 10
        )
    isolated = pinfold.isolate("operator")
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        through_isolate = in_turns(
            lambda: best(lambda: isolated.neg(1), 100, 5),
            lambda: best(lambda: pool.submit(echo, 1).result(), 100, 5),
            10,
        )
    array = in_turns(lambda: best(lambda: large_array(ARRAY_BYTES), 1, 3), copy_through_a_socket_pair, 2)
    return [
        Row("A warm call (a ProcessPoolExecutor round trip)", warm, 1),
        Row("A warm isolated call (a ProcessPoolExecutor round trip)", {"pinfold": through_isolate}, 1),
        Row("A task in a fresh process (a bare fork and wait)", {"pinfold": task}, 6),
        Row("A first call (a bare Python start)", first, 10),
        Row("A 100 MB array (a copy through a socket pair)", {"pinfold": array}, 3),
    ]


def measure() -> list[Row]:
    rows = speeds() + growth("calls", lambda: confined_echo(1), 100_000)
    with pinfold.Executor(POLICY, 1) as executor:
        return rows + growth("tasks", lambda: executor.submit(echo, 1).result(), 10_000)


if __name__ == "__main__":
    show(measure())
