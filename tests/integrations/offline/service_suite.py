"""examples/service, copied and started as by a user. The network namespace, and so the port, is this suite's own."""

import asyncio
import hashlib
import io
import json
import shutil
import socket
import sys

import httpx
import openpyxl

from support.manual import ROOT, blocks
from support.processes import assert_nothing_left, processes_of
from support.project import eventually

README = "examples/service/README.md"
ANALYSIS = (ROOT / "examples/service/analysis.py").read_text()
USERS = 30

WAIT_FOR_THE_OTHERS = """
import os, time
print('waiting')
while not os.path.exists('go'):
    time.sleep(0.2)
"""
# Ways to the files of the user with the given directory. The value lists those that worked.
PRY = """
import subprocess
ways = dict(
    absolute=lambda: open('{directory}/files/report.html').read(),
    relative=lambda: open('../../{directory.name}/files/report.html').read(),
    listing=lambda: os.listdir('{directory}/files'),
    program=lambda: subprocess.check_output(['cat', '{directory}/files/report.html']),
    writing=lambda: open('{directory}/files/planted', 'w').close(),
    variables=lambda: open('{directory}/variables', 'rb').read(),
)
worked = []
for way, attempt in ways.items():
    try:
        attempt()
        worked.append(way)
    except (OSError, subprocess.CalledProcessError):
        pass
del ways, attempt
' '.join(worked) or 'none'
"""


class Service:
    def __init__(self, project):
        self.project = project
        shutil.copytree(ROOT / "examples/service", project / "examples/service")

    def start(self, **env):
        command = blocks(README, "sh")[0].splitlines()[-1].split()[1:]
        log = self.project.root / "log"
        with log.open("w") as file:
            self.process = self.project.start([sys.executable, *command], env=env, stdout=file, stderr=file)
        eventually(lambda: self.is_listening() or self.process.poll() is not None, 100)
        assert self.is_listening(), log.read_text()

    def is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 8000)) == 0

    def stop(self):
        self.process.terminate()
        self.process.wait(60)
        assert "Traceback" not in (log := (self.project.root / "log").read_text()), log
        assert_nothing_left(self.project, patience=20)


class User:
    def __init__(self, client, project, token):
        self.client, self.headers = client, {"Authorization": f"Bearer {token}"}
        self.directory = project / "service-data" / hashlib.sha256(token.encode()).hexdigest()

    async def put(self, path, data):
        return await self.client.put(f"/files/{path}", content=data, headers=self.headers)

    async def get(self, path):
        return await self.client.get(f"/files/{path}", headers=self.headers)

    async def events(self, code):
        async with self.client.stream("POST", "/run", content=code, headers=self.headers) as response:
            async for line in response.raise_for_status().aiter_lines():
                yield json.loads(line)

    async def run(self, code):
        return {key: value async for event in self.events(code) for key, value in event.items()}

    async def value(self, code):
        outcome = await self.run(code)
        assert outcome["ok"], outcome
        return outcome["result"].partition("Value:\n")[2].partition("\n")[0]


def connect():
    limits = httpx.Limits(max_keepalive_connections=0)  # A connection does not outlive a restart.
    return httpx.AsyncClient(base_url="http://127.0.0.1:8000", timeout=200, limits=limits, trust_env=False)


async def sign_up(client, project):
    return User(client, project, (await client.post("/users")).raise_for_status().text)


def table_of(number):
    """Even users have a CSV file, and odd ones an Excel file."""
    if number % 2 == 0:
        return "sales.csv", f"shop,amount\nshop-{number}-,{number}\nshop-{number}-,1000\n"
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in (("shop", "amount"), (f"shop-{number}-", number), (f"shop-{number}-", 1000)):
        book.active.append(row)
    book.save(file)
    return "sales.xlsx", file.getvalue()


def test_thirty_users_at_once_reach_only_their_own_files(project):
    service = Service(project)
    all_running, all_done = asyncio.Barrier(USERS), asyncio.Barrier(USERS)

    async def visit(number, user, neighbour):
        assert (await user.put(*table_of(number))).status_code == 204
        events = user.events(WAIT_FOR_THE_OTHERS + ANALYSIS)
        assert (await anext(events))["stdout"].startswith("waiting")  # The code cannot have ended yet.
        await all_running.wait()
        await user.put("go", "")
        *_, last = [event async for event in events]
        assert last["ok"] and {"chart.png", "report.html"} <= set(last["files"]), last
        assert (await user.get("chart.png")).content.startswith(b"\x89PNG")
        report = await user.get("report.html")
        assert f"shop-{number}-" in report.text and f"<td>{1000 + number}</td>" in report.text
        assert report.headers["Content-Disposition"] == "attachment"
        await all_done.wait()

        links = f"os.symlink('{neighbour.directory}/files', 'next-door')\n"
        assert await user.value(links + PRY.format(directory=neighbour.directory)) == "none"
        assert (user.directory / "files/next-door/report.html").exists()
        for way in ("next-door", f"%2E%2E/%2E%2E/{neighbour.directory.name}/files", neighbour.directory / "files"):
            assert (await user.get(f"{way}/report.html")).status_code == 400
            assert (await user.put(f"{way}/planted", "")).status_code == 400
        assert not (neighbour.directory / "files/planted").exists()

    async def main():
        async with connect() as client:
            service.start()
            users = [await sign_up(client, project) for _ in range(USERS)]
            await asyncio.gather(*(visit(number, user, users[number - 1]) for number, user in enumerate(users)))
            service.stop()

            # The control: only the policy stood in the way. This is also a restart.
            with open(project / "examples/service/service.policy", "a") as policy:
                print(f"expose-rw={project / 'service-data'}", file=policy)
            service.start()
            worked = await users[1].value(PRY.format(directory=users[0].directory))
            assert worked == "absolute relative listing program writing variables"
            assert await users[7].value("int(totals.amount.sum())") == "1007"
            assert "shop-7-" in (await users[7].get("report.html")).text
            service.stop()

    asyncio.run(main())


def test_the_readme_an_eviction_a_crash_and_bad_requests(project):
    service = Service(project)

    async def main():
        async with connect() as client:
            user = await sign_up(client, project)
            assert "numbers" in (await user.run("kept = 1\nnumbers = (n for n in [])"))["warning"]
            await user.put("notes.txt", "notes")
            assert eventually(lambda: processes_of(project).keys() == without_sandboxes, 30)
            assert await user.value("kept, 'numbers' in dir(), open('notes.txt').read()") == "(1, False, 'notes')"

            assert "was restarted" in (await user.run("import os\nkept = 2\nos._exit(1)"))["result"]
            assert await user.value("kept") == "1"

            events = user.events(WAIT_FOR_THE_OTHERS + "kept = 3")
            await anext(events)
            await events.aclose()
            await user.put("go", "")
            assert await user.value("kept") == "3"

            assert eventually(lambda: processes_of(project).keys() == without_sandboxes, 30)
            (user.directory / "variables").write_text("damaged")
            outcome = await user.run("1")
            assert outcome["ok"] and "set aside" in outcome["warning"]
            assert (user.directory / "variables.unreadable").read_text() == "damaged"

            assert (await user.get("absent")).status_code == 404
            assert (await user.put("large", bytes(50_000_001))).status_code == 413
            assert (await client.post("/run", content=b"\xff", headers=user.headers)).status_code == 400
            assert (await client.get("/files/notes.txt")).status_code == 401
            assert (await User(client, project, "guessed").get("notes.txt")).status_code == 401
            assert (await client.post("/users", headers={"Host": "other.test"})).status_code == 400

    service.start(SERVICE_IDLE_SECONDS="0.5")
    without_sandboxes = processes_of(project).keys()
    shown = project.execute(["sh", "-e", "-c", blocks(README, "sh")[1]], timeout=200).output
    expected = blocks(README, "text")[0].splitlines()
    assert shown.splitlines()[-2:] == expected[-2:] and shown.startswith('{"stdout": "Read 4 rows')
    assert (project / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert "<td>165</td>" in (project / "report.html").read_text()
    asyncio.run(main())
    service.stop()
