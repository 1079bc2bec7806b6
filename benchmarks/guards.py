"""What the Python layer costs, as multiples of plain CPython. Each figure is the best of several alternating runs."""

import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

from benchmarks.table import Row, show

PINFOLD = str(Path(sys.executable).with_name("pinfold"))
ROUNDS = 15

# Prints the best time of `work()`, so that start-up is left out.
TIMED = """
import time
def best():
    for _ in range(15):
        start = time.perf_counter()
        work()
        yield time.perf_counter() - start
print(min(best()))
"""
COMPUTE = """
    def work():
        total = 0
        for number in range(200_000):
            total += number * number % 7
"""
DEEPCOPY = """
    import copy
    rows = [{"id": n, "tags": [str(n), (n, 2.0)], "meta": {"seen": [1, 2]}} for n in range(1000)]
    def work():
        copy.deepcopy(rows)
"""
OPEN = """
    def work():
        for _ in range(1000):
            open("data/small.txt", "rb").close()
"""
SMALL_FILES = """
    import os
    names = [f"out/{number}.txt" for number in range(2000)]
    def work():
        for name in names:
            with open(name, "w") as file:
                file.write("small")
        for name in names:
            with open(name) as file:
                file.read()
        for name in names:
            os.remove(name)
"""
IMPORT = """
    import time
    start = time.perf_counter()
    import pandas
    print(time.perf_counter() - start)
"""
HTTP = """
    import http.client
    def work():
        for _ in range(20):
            connection = http.client.HTTPConnection("127.0.0.1", {port})
            connection.request("GET", "/small.txt")
            connection.getresponse().read()
            connection.close()
"""


class Bench:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        (directory / "data").mkdir()
        (directory / "out").mkdir()
        (directory / "data/small.txt").write_text("small")

    def seconds(self, command: list[str], whole: bool) -> float:
        environment = {"PATH": "/usr/bin:/bin", "HOME": str(self.directory)}
        start = time.perf_counter()
        done = subprocess.run(command, cwd=self.directory, env=environment, stdout=subprocess.PIPE, check=True)
        return time.perf_counter() - start if whole else float(done.stdout)

    def ratio(
        self,
        code: str,
        *rules: str,
        whole: bool = False,
        is_self_timed: bool = False,
        baseline: list[str] | None = None,
        rounds: int = ROUNDS,
    ) -> dict[str, float]:
        """With `whole`, the time of the whole command counts."""
        (self.directory / "main.py").write_text(textwrap.dedent(code) + ("" if whole or is_self_timed else TIMED))
        (self.directory / ".py-sandboxes").write_text("\n".join(["python-import=@stdlib, pandas", *rules]))
        commands = [PINFOLD, "run", "main.py"], baseline or [sys.executable, "main.py"]
        rounds = rounds if code else rounds * 3
        confined, plain = zip(*([self.seconds(c, whole) for c in commands] for _ in range(rounds)), strict=True)
        return {"pinfold": min(confined) / min(plain)}

    def http(self) -> dict[str, float]:
        command = [sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "-d", "data", "0"]
        with subprocess.Popen(command, cwd=self.directory, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            try:
                assert server.stdout
                port = int(server.stdout.readline().split()[5])
                return self.ratio(HTTP.format(port=port), f"net=ALLOW|tcp|127.0.0.1|{port}|OUT")
            finally:
                server.kill()


def has_provider(name: str) -> bool:
    command = [PINFOLD, "run", f"--os-sandbox={name}", "-c", ""]
    return subprocess.run(command, cwd="/", capture_output=True).returncode == 0


def measure() -> list[Row]:
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(Path(directory))
        without_layer = [PINFOLD, "run", "--py-sandbox=false", "main.py"]
        rows = [
            Row("Empty script, against py-sandbox=false", bench.ratio("", whole=True, baseline=without_layer)),
            Row("import pandas, the statement alone", bench.ratio(IMPORT, is_self_timed=True), 1.15),
            Row("import pandas, the whole command", bench.ratio("import pandas", whole=True), 1.15),
            Row("Pure computation", bench.ratio(COMPUTE), 1.02),
            Row("copy.deepcopy", bench.ratio(DEEPCOPY), 1.5),
            Row("A new HTTP connection and request on loopback", bench.http(), 1.3),
        ]
        if has_provider("unshare"):
            ratios = bench.ratio(OPEN, "expose-ro=data", "os-sandbox=unshare")
            rows.append(Row("Open and close a small file, unshare", ratios, 2))
            ratios = bench.ratio(SMALL_FILES, "expose-rw=out", rounds=3)
            rows.append(Row("Create, read and remove 2,000 small files in a wholly writable tree", ratios, 2.5))
        return rows


if __name__ == "__main__":
    show(measure())
