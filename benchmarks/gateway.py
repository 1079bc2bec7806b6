"""What the HTTP gateway costs, beside a direct TLS connection from the same sandbox to the same server on loopback."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.table import Row, show
from benchmarks.timing import ENVIRONMENT, confined
from pinfold._os.linux import procfs

ROUNDS = 3
CLIENT = """
import http.client, json, os, requests, statistics, sys, time

connection = http.client.HTTPSConnection("localhost", int(sys.argv[1]))
buffer = bytearray(1 << 20)

def seconds(path):
    start = time.perf_counter()
    connection.request("GET", path, headers={"Authorization": "Bearer " + os.environ["API_TOKEN"]})
    response = connection.getresponse()
    while response.readinto(buffer):
        pass
    assert response.status == 200
    return time.perf_counter() - start

request = statistics.median([seconds("/v1/a") for _ in range(500)])
seconds("/v1/download?16")
session, url = requests.Session(), f"https://localhost:{sys.argv[1]}/v1/"
session.get(url + "a")  # Connecting loads the trusted certificates, and the direct side has only one.
input("warm\\n")
download, start = seconds("/v1/download?1024"), time.perf_counter()
for _ in session.get(url + "download?256", stream=True).iter_content(8192):
    pass
input(json.dumps([request, download, time.perf_counter() - start]) + "\\n")
"""


def peak_memory_of_gateway(launcher: int) -> int:
    gateways = [pid for pid in procfs.descendants(launcher) if procfs.read(f"/proc/{pid}/comm") == b"gateway\n"]
    return sum(procfs.status(pid, "VmHWM") for pid in gateways) or 1


def one_run(api, token: str, rules: list[str]) -> tuple[float, ...]:
    """Seconds for a request and for each download, and how the gateway's peak memory grew from 16 MB to 1 GB."""
    command = [*confined("python-import=requests", *rules), "-c", CLIENT, str(api.port)]
    environment = ENVIRONMENT | {"API_TOKEN": token, "SSL_CERT_FILE": str(api.trust)}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=api.files, env=environment, stdin=pipe, stdout=pipe, text=True) as process:
        process.stdout.readline()
        before = peak_memory_of_gateway(process.pid)
        print(file=process.stdin, flush=True)
        times = json.loads(process.stdout.readline())
        growth = peak_memory_of_gateway(process.pid) / before
        print(file=process.stdin, flush=True)
    return *times, growth


def measure() -> list[Row]:
    sys.path.append(os.fspath(Path(__file__).parents[1] / "tests"))
    from gateway.stand_in import TOKEN, StandIn

    with tempfile.TemporaryDirectory() as directory, StandIn(directory) as api:
        direct = [f"net=ALLOW|tcp|localhost|{api.port}|OUT", f"expose-ro={api.trust}", "env=API_TOKEN=${API_TOKEN}"]
        direct.append("env=SSL_CERT_FILE=${SSL_CERT_FILE}")
        direct.append("env=REQUESTS_CA_BUNDLE=${SSL_CERT_FILE}")
        gated = [f"http=ALLOW|GET|{api.url}/v1/*", f"secret=API_TOKEN|{api.url}"]
        runs = [(one_run(api, TOKEN, direct), one_run(api, TOKEN, gated)) for _ in range(ROUNDS)]
    plain, ours = ([min(figures) for figures in zip(*side, strict=True)] for side in zip(*runs, strict=True))
    return [
        Row(
            "Gateway: time added to a request on an open connection / 1 ms", {"pinfold": (ours[0] - plain[0]) * 1000}, 1
        ),
        Row("Gateway: a download with requests / a direct TLS download", {"pinfold": ours[2] / plain[2]}, 2),
        Row("Gateway: the same, by a client that only reads into one buffer", {"pinfold": ours[1] / plain[1]}, 2),
        Row("Gateway: its peak memory after 1 GB / after 16 MB", {"pinfold": max(run[1][3] for run in runs)}, 1.1),
    ]


if __name__ == "__main__":
    show(measure())
