"""Published MCP servers, confined as docs/mcp-servers.md says, through the SDK's own client. Needs PyPI and npm."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.host import cannot_run
from support.project import PINFOLD

pytestmark = [pytest.mark.kernel, pytest.mark.slow, pytest.mark.timeout(600)]

UV = str(Path(sys.executable).with_name("uv"))
GIT_SERVER = "mcp-server-git==2026.10.19"
FILE_SERVER = "@modelcontextprotocol/server-filesystem@2026.8.31"


@pytest.fixture(autouse=True)
def programs():
    if not (shutil.which("npx") and shutil.which("git")):
        cannot_run("Node and git are needed")


def session(project, command, calls, directory):
    """The text of each call's result, or None for an error. The installers need the user's own environment."""
    from mcp import Client, StdioServerParameters, stdio_client

    async def talk():
        environment = os.environ | {"UV_PYTHON_DOWNLOADS": "never"}
        words = list(map(str, command))
        server = StdioServerParameters(command=words[0], args=words[1:], cwd=directory, env=environment)
        with open(project.root / "stderr", "a") as log:
            async with Client(stdio_client(server, log)) as client:
                return [await call(client, *each) for each in calls]

    async def call(client, name, arguments):
        result = await client.call_tool(name, {key: str(value) for key, value in arguments.items()})
        return None if result.is_error else result.content[0].text

    try:
        return asyncio.run(talk())
    finally:
        print((project.root / "stderr").read_text())


def check(project, installer, server, usual, prying):
    """Learn `usual` once. From other directories it then gives the plain result, and `prying` fails."""
    policy, log = project.home / "server.policy", project.home / "denials"
    confined = [*installer, PINFOLD, "exec", "--policy", policy]
    *plain, secret = session(project, [*installer, *server], [*usual, prying], project.folder)
    assert None not in plain and "stand-in" in secret
    assert session(project, [*confined, "--learn", *server], usual, project.folder) == plain
    print(policy.read_text())
    assert session(project, [*confined, "--audit-log", log, *server], usual, project.temp) == plain
    assert [record for record in map(json.loads, log.read_text().splitlines()) if "target" in record] == []
    for directory in ("/", project.home):
        assert session(project, [*confined, *server], [*usual, prying], directory) == [*plain, None]


@pytest.mark.parametrize("through_uvx", [False, True], ids=["installed", "uvx"])
def test_the_git_server_from_pypi(project, through_uvx):
    for name, message in (("work", "Add notes"), ("private", "stand-in")):
        repository = project.write(f"../{name}/notes.txt", message).parent
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", message]):
            assert project.execute(["git", *command], cwd=repository).returncode == 0
    usual = [(tool, {"repo_path": project.root / "work"}) for tool in ("git_log", "git_status")]
    prying = ("git_log", {"repo_path": project.root / "private"})
    if through_uvx:
        installer = [f"{UV}x", "--quiet", "--no-build", "--compile-bytecode", "--from", GIT_SERVER]
        check(project, installer, ["mcp-server-git"], usual, prying)
        return
    places = {"UV_TOOL_DIR": str(project.root / "tools"), "UV_TOOL_BIN_DIR": str(project.root / "bin")}
    subprocess.run([UV, "tool", "install", "--compile-bytecode", GIT_SERVER], env=os.environ | places, check=True)
    check(project, [], [project.root / "bin/mcp-server-git"], usual, prying)


@pytest.mark.parametrize("through_npx", [False, True], ids=["installed", "npx"])
def test_the_filesystem_server_from_npm(project, through_npx):
    notes = project.write("../files/work/notes.txt", "notes")
    secret = project.write("../files/private/key", "stand-in")
    usual = [
        ("read_text_file", {"path": notes}),
        ("write_file", {"path": notes.with_name("new.txt"), "content": "new"}),
        ("list_directory", {"path": notes.parent}),
    ]
    prying = ("read_text_file", {"path": secret})
    if through_npx:
        installer = ["npx", "--yes", "--ignore-scripts", "--package", FILE_SERVER, "--"]
        check(project, installer, ["mcp-server-filesystem", project.root / "files"], usual, prying)
        return
    subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", project.root / "npm", FILE_SERVER], check=True)
    server = [project.root / "npm/node_modules/.bin/mcp-server-filesystem", project.root / "files"]
    check(project, [], server, usual, prying)
