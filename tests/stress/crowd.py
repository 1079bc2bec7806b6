"""`crowd.py COUNT`: an application that keeps COUNT interpreters with pandas open, and prints a report as JSON.

The outer cap has three parts. Every runaway is bounded in its own code, at a few times its limit. This process and all
below it have resource limits. And a watchdog ends everything if the machine runs short of memory.
"""

import concurrent.futures
import contextlib
import json
import os
import resource
import statistics
import sys
import threading
import time

import pinfold

# The limit that must stop it, and the code.
RUNAWAYS = {
    "spins": ("limit-cpu", "import time\nwhile time.process_time() < 20: pass"),
    "sleeps": ("limit-time", "import time; time.sleep(120)"),
    "allocates": ("limit-memory", "kept = [b'x' * 2**24 for _ in range(60)]; import time; time.sleep(20)"),
    "forks": ("limit-processes", "import os, time\nfor _ in range(300): os.fork() or (time.sleep(20), os._exit(0))"),
    "starts threads": (
        "limit-threads",
        "import threading, time\nfor _ in range(990): threading.Thread(target=time.sleep, args=[20]).start()",
    ),
    "opens files": ("limit-open-files", "kept = [open('/dev/null') for _ in range(5000)]"),
    "fills the disk": (
        "limit-disk",
        "import tempfile\nfor _ in range(300): tempfile.NamedTemporaryFile(delete=False).write(bytes(2**20))",
    ),
    "grows one file": ("limit-file-size", "import tempfile; tempfile.TemporaryFile().write(bytes(40 * 2**20))"),
    "fills sockets": (
        "limit-memory",
        """
import socket, time
server, kept, queued = socket.create_server(("127.0.0.1", 0)), [], 0
while queued < 667 * 2**20:
    kept += [socket.create_connection(server.getsockname()), server.accept()[0]]
    kept[-2].setblocking(False)
    try:
        while True:
            queued += kept[-2].send(bytes(2**18))
    except BlockingIOError:
        pass
time.sleep(20)""",
    ),
    "prints": ("limit-output", "for _ in range(200): print('x' * 2**20)"),
}
# The preset's own limits would take minutes and gigabytes to reach.
TIGHTER = """limit-cpu=3s limit-memory=300MB limit-disk=100MB limit-file-size=30MB
    net=ALLOW|tcp|127.0.0.1|0|IN""".split()


def watch_memory():
    while int(next(line for line in open("/proc/meminfo") if "MemAvailable" in line).split()[1]) > 2**20:
        time.sleep(0.1)
    os._exit(99)  # Every sandbox dies with the application.


def run_away(template, limit, source):
    # On a busy machine, a short time limit would stop the others before they reach their own limit.
    rules = ["preset=agent", *TIGHTER, "limit-time=10s" if limit == "limit-time" else "limit-time=200s"]
    with pinfold.Interpreter(pinfold.Policy.parse("\n".join(rules)), template=template) as python:
        result = python.run(source)
    return " ".join(map(str, [result.error, *result.denials, "limit-output" * result.truncated]))[:400]


def ask_each(bystanders):
    """For each, whether its answer was right, and how long that took."""
    for number, python in enumerate(bystanders):
        start = time.perf_counter()
        answer = python.run("int(table.value.sum())").value
        yield answer == 3 * number, time.perf_counter() - start


def milliseconds(answers):
    times = sorted(1000 * seconds for _, seconds in answers)
    return {"median": statistics.median(times), "p99": times[int(0.99 * len(times))], "worst": times[-1]}


def main(count):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))
    threading.Thread(target=watch_memory, daemon=True).start()
    policy = pinfold.Policy.parse("preset=agent")
    with pinfold.Template(preload=["pandas"]) as template, contextlib.ExitStack() as stack:
        bystanders = [stack.enter_context(pinfold.Interpreter(policy, template=template)) for _ in range(count)]
        for number, python in enumerate(bystanders):
            python.run(f"import pandas; table = pandas.DataFrame({{'value': [{number}] * 3}})")
        quiet, crowded = list(ask_each(bystanders)), []
        with concurrent.futures.ThreadPoolExecutor(len(RUNAWAYS)) as pool:
            runs = {way: pool.submit(run_away, template, *runaway) for way, runaway in RUNAWAYS.items()}
            while not crowded or not all(run.done() for way, run in runs.items() if way != "sleeps"):
                crowded += ask_each(bystanders)
    return {
        "questions": len(quiet + crowded),
        "right answers": sum(is_right for is_right, _ in quiet + crowded),
        "milliseconds, quiet": milliseconds(quiet),
        "milliseconds, beside the runaways": milliseconds(crowded),
        "stopped by": {way: {"expected": RUNAWAYS[way][0], "said": run.result()} for way, run in runs.items()},
    }


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
