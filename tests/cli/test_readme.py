"""The README's examples that need files or programs of the reader's own. test_manual.py follows the rest."""

import json
import re

import pytest

from support.manual import blocks

pytestmark = pytest.mark.kernel


def test_a_learned_policy_is_checked_and_replays(project):
    project.write("data/sales.csv", "north")
    project.write("app.py", "print(open('data/sales.csv').read())")
    commands = re.findall(r"(?m)^pinfold (.*?) +#", *blocks("README.md", "sh", "pinfold learn"))
    learned, checked, replayed = [project.pinfold(*command.split()).output for command in commands]
    assert learned == replayed == "north"
    assert "sales.csv" in checked


@pytest.mark.parametrize("page", ["README.md", "docs/mcp-servers.md"])
def test_the_mcp_configuration_confines_its_server(project, page):
    """The server here only prints the file that it is asked for. test_mcp_servers.py runs the real one."""
    server = project.write("../bin/mcp-server-git", "#!/bin/sh\nread name && read line < $name && echo $line\n")
    server.chmod(0o755)
    project.write("notes", "notes\n")
    project.write("key", "stand-in\n")
    (project.home / "policies").mkdir()
    [text] = blocks(page, "json")
    configuration = json.loads(text.replace("/home/me", str(project.home)))
    configuration = configuration["mcpServers"]["git"] if "mcpServers" in configuration else configuration
    *start, name = [word for word in (configuration["command"], *configuration["args"]) if word != "--learn"]
    path = {"PATH": f"{server.parent}:{project.environment['PATH']}"}
    assert project.execute([name], input="key\n", env=path).output == "stand-in"
    assert project.execute([*start, "--learn", name], input="notes\n", env=path).output == "notes"
    assert project.execute([*start, name], input="notes\n", env=path).output == "notes"
    assert project.execute([*start, name], input="key\n", env=path).stdout == ""


def test_the_program_sees_only_a_placeholder(project):
    token = "a-stand-in-for-a-real-token"
    [policy] = blocks("README.md", "ini")
    code = "import os; print(os.environ['API_TOKEN'])"
    seen = project.run(code, f"{policy}python-import=os", env={"API_TOKEN": token}).output
    assert seen.startswith("pinfold_") and len(seen) == len(token)
