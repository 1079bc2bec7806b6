"""The OS layer: start-up, supervised files and connections, and how they grow."""

import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.table import Row, show
from benchmarks.timing import ENVIRONMENT, PINFOLD, best_times, confined, printed_time, sample

PROVIDERS = ("landlock", "unshare")
STARTED = ("auto", *PROVIDERS)
SYSTEM_FOLDERS = [
    path for path in ("/usr", "/lib", "/lib64", "/etc", sys.prefix, sys.base_prefix) if Path(path).exists()
]

OPEN_AND_CLOSE = """
import time
def lap():
    start = time.perf_counter()
    for _ in range(500):
        open("small.txt").close()
    return (time.perf_counter() - start) / 500
print(min(lap() for _ in range(10)))
"""
CONNECT = """
import socket, sys, time
laps = []
for _ in range(1000):
    start = time.perf_counter()
    with socket.socket() as client:
        client.connect(("127.0.0.1", int(sys.argv[1])))
        laps.append(time.perf_counter() - start)
        client.recv(1)
print(sorted(laps)[len(laps) // 2])
"""
TRANSFER = """
import socket, sys, time
block = bytes(65536)
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as client:
    start = time.perf_counter()
    for _ in range(16384):
        client.sendall(block)
    print(time.perf_counter() - start)
"""


def _peers(folder: Path) -> dict[str, list[str]]:
    """How each installed peer runs `python`, with about the rights that Pinfold always grants."""
    peers = {}
    if shutil.which("bwrap"):
        binds = [word for path in (*SYSTEM_FOLDERS, str(folder)) for word in ("--ro-bind", path, path)]
        peers["bubblewrap"] = ["bwrap", "--unshare-all", *binds, "--dev", "/dev", "--proc", "/proc", sys.executable]
    if find_spec("sandlock"):  # It has no command, so a Python starts it, as one starts Pinfold.
        box = f"sandlock.Sandbox(fs_readable={[*SYSTEM_FOLDERS, str(folder), '/dev']!r})"
        code = f"import sandlock, sys; sys.exit(not {box}.run([sys.executable, *sys.argv[1:]]).success)"
        peers["sandlock"] = [sys.executable, "-c", code]
    if find_spec("pysandboxes"):  # Its command has the same name as one of ours.
        (folder / "peer.policy").write_text("os-sandbox=landlock\npython-import=*\nexpose-ro=.\n")
        code = "import sys, pysandboxes.python_sb as command; sys.exit(command.main())"
        peers["pysandboxes"] = [sys.executable, "-c", code, "--pysandboxes-config=./peer.policy"]
    return peers


def start_up(folder: Path) -> list[Row]:
    commands = {"python": [sys.executable], **{name: confined(f"os-sandbox={name}") for name in STARTED}}
    times = sample({name: [*command, "empty.py"] for name, command in commands.items()}, folder, 60)
    ratios = {name: min(seconds) / min(times["python"]) for name, seconds in times.items()}
    medians = {name: median(seconds) / median(times["python"]) for name, seconds in times.items()}
    peers = {}
    for name, command in _peers(folder).items():
        pair = best_times({"python": [sys.executable, "empty.py"], name: [*command, "empty.py"]}, folder, 7)
        peers[name] = pair[name] / pair["python"]
    pair = best_times({"run": [*confined(), "empty.py"], "exec": [PINFOLD, "exec", "true"]}, folder, 40)
    return [
        *(Row(f"Start of an empty script, {name}", {"pinfold": ratios[name], **peers}, 4.6) for name in STARTED),
        *(Row(f"Start of an empty script, {name}, by medians", {"pinfold": medians[name]}) for name in STARTED),
        Row("`pinfold exec true`, over `pinfold run` of an empty script", {"pinfold": pair["exec"] / pair["run"]}, 1),
    ]


def supervised_open(folder: Path) -> list[Row]:
    rules = confined("os-sandbox=landlock", "python-import=time", "expose-rw=.", "ignore=.env")
    commands = {"python": [sys.executable, "-c", OPEN_AND_CLOSE], "pinfold": [*rules, "-c", OPEN_AND_CLOSE]}
    times = best_times(commands, folder, 5, printed_time)
    work = "Opening and closing a small file, landlock, ignore= in a writable tree"
    return [Row(work, {"pinfold": times["pinfold"] / times["python"]}, 10)]


def network(folder: Path) -> list[Row]:
    def against_server(code: str, drains: bool, *rules: str) -> dict[str, float]:
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
            threading.Thread(target=_serve, args=(server, drains), daemon=True).start()
            rules = (*rules, "python-import=@stdlib", f"net=ALLOW|tcp|127.0.0.1|{port}|OUT")
            commands = {"python": [sys.executable], **{n: confined(f"os-sandbox={n}", *rules) for n in PROVIDERS}}
            runs = {name: [*command, "-c", code, str(port)] for name, command in commands.items()}
            return best_times(runs, folder, 30, printed_time)  # A transfer's time varies by half, plain or confined.

    connect, transfer = against_server(CONNECT, False), against_server(TRANSFER, True)
    rows = []
    for name in PROVIDERS:
        added = (connect[name] - connect["python"]) * 1e6
        rows.append(Row(f"Microseconds added to socket() and connect(), {name}", {"pinfold": added}, 150))
        rows.append(
            Row(f"Sending 1 GB on a connection, {name}", {"pinfold": transfer[name] / transfer["python"]}, 1.053)
        )
    return rows


def _serve(server: socket.socket, drains: bool) -> None:
    buffer = bytearray(1 << 20)
    try:
        while True:
            with server.accept()[0] as connection:
                while drains and connection.recv_into(buffer):
                    pass
    except OSError:
        pass  # The benchmark has closed the server.


def growth(folder: Path) -> list[Row]:
    """Each row is the time at ten times the size, over the time at the usual size."""
    commands = {}
    for count in (100, 1000):
        rules = []
        for index in range(count // 2):
            (folder / f"exposed/{index}").mkdir(parents=True, exist_ok=True)
            rules += [f"expose-ro=./exposed/{index}", f"net=ALLOW|tcp|127.0.0.1|{20000 + index}|OUT"]
        (folder / f"rules{count}").write_text("\n".join(rules))
        commands[f"rules{count}"] = [*confined(f"policy=rules{count}"), "empty.py"]
    for count in (10_000, 100_000):
        for index in range(count):
            if index % 100 == 0:
                (branch := folder / f"tree{count}/{index}").mkdir(parents=True)
            (branch / str(index)).touch()
        commands[f"tree{count}"] = [*confined(f"expose-rw=tree{count}", "ignore=.env"), "empty.py"]
    times = best_times(commands, folder, 30)
    few, many = _at_once(folder, 20), _at_once(folder, 200)
    return [
        Row("Start with 1,000 rules, over 100", {"pinfold": times["rules1000"] / times["rules100"]}),
        Row(
            "Start with ignore= on 100,000 files, over 10,000",
            {"pinfold": times["tree100000"] / times["tree10000"]},
            1.1,
        ),
        Row("Starting each of 200 sandboxes at once, over each of 20", {"pinfold": many[0] / few[0]}),
        Row("Megabytes resident in the largest of 200 supervisors", {"pinfold": many[1]}, 20),
    ]


def _at_once(folder: Path, count: int) -> tuple[float, float]:
    """The seconds for each sandbox until all are running, and the largest supervisor's megabytes."""
    code = "import os, socket; os.mkdir(os.environ['TMPDIR'] + '/a'); socket.socket(); print(flush=True); input()"
    command = [*confined("expose-rw=exposed", "ignore=.env"), "-c", code]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    start = time.perf_counter()
    runs = [subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, **pipes) for _ in range(count)]
    try:
        if not all(run.stdout.readline() for run in runs):
            raise SystemExit("a sandbox did not start")
        seconds = (time.perf_counter() - start) / count
        helpers = [pid for run in runs for pid in Path(f"/proc/{run.pid}/task/{run.pid}/children").read_text().split()]
        peaks = [Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0] for pid in helpers]
        return seconds, max(map(int, peaks)) * 1024 / 1e6
    finally:
        for run in runs:
            run.communicate(b"\n")


def measure(parts=(start_up, supervised_open, network, growth)) -> list[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "empty.py").touch()
        (folder / "small.txt").write_text("small")
        return [row for part in parts for row in part(folder)]


if __name__ == "__main__":
    show(measure([globals()[name] for name in sys.argv[1:]]) if sys.argv[1:] else measure())
