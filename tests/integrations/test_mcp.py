"""`pinfold mcp`, through the SDK's own client."""

import asyncio
import base64
import json
import signal

import pytest

from support.manual import blocks
from support.processes import assert_nothing_left
from support.project import PINFOLD

pytestmark = pytest.mark.kernel

PAGE = "docs/integrations.md"


@pytest.fixture(autouse=True)
def sdk(needs):
    needs("mcp")


class Session:
    def __init__(self, client):
        self.client = client

    async def run(self, code):
        return await self.client.call_tool("run_python", {"code": code})

    async def text(self, code, *, fails=False):
        result = await self.run(code)
        assert bool(result.is_error) == fails, result
        return result.content[0].text

    async def description(self):
        tools = {tool.name: tool for tool in (await self.client.list_tools()).tools}
        assert tools.keys() == {"run_python", "reset_python"}
        assert tools["run_python"].input_schema["required"] == ["code"]
        return tools["run_python"].description


def talk(project, conversation, *arguments, env=None, **options):
    from mcp import Client, StdioServerParameters, stdio_client

    async def main():
        environment = project.environment | (env or {})
        server = StdioServerParameters(command=PINFOLD, args=list(arguments), cwd=project.folder, env=environment)
        with open(project.root / "stderr", "w") as log:
            async with Client(stdio_client(server, log), **options) as client:
                await conversation(Session(client))

    asyncio.run(main())
    assert (project.root / "stderr").read_text() == ""
    assert_nothing_left(project, patience=10)


def test_state_results_and_reset_under_the_built_in_policy(project):
    async def conversation(python):
        description = await python.description()
        assert "after 30 s" in description and "- Network: none" in description
        assert await python.text("x = 20") == "The code ran, with no output and no value."
        text = await python.text("import sys\nprint('out')\nprint('err', file=sys.stderr)\n[x + 1]")
        assert text == "out\n\nStandard error:\nerr\n\nValue:\n[21]"
        text = await python.text("print('before')\nx / 0", fails=True)
        assert text.startswith("before") and "line 2" in text and "ZeroDivisionError" in text
        assert "SyntaxError" in await python.text("def", fails=True)
        assert (await python.client.call_tool("run_python", {})).is_error
        assert not (await python.client.call_tool("reset_python", {})).is_error
        assert "NameError" in await python.text("x", fails=True)

    talk(project, conversation, "mcp", mode="legacy")


def test_nothing_that_the_code_does_disturbs_the_protocol(project):
    async def conversation(python):
        forged = json.dumps({"jsonrpc": "2.0", "id": 2, "result": {}})
        assert await python.text(f"import os, sys\n_ = os.write(1, {forged.encode()!r} + b'\\n')") == forged
        assert await python.text("repr((sys.stdin.read(), os.read(0, 9)))") == "Value:\n('', b'')"
        assert "EOFError" in await python.text("input()", fails=True)
        assert "\\ud800" in await python.text("os.write(1, b'\\xff\\0')\n'\\ud800'")
        assert "\\ud800" in await python.text("raise ValueError('\\ud800')", fails=True)
        assert "cannot be shown" in await python.text("10 ** 5000")
        text = await python.text("print('start' + 'x' * 500_000 + 'end')")
        assert text.startswith("start") and text.endswith("end") and "left out" in text and len(text) < 21_000
        assert "was restarted" in await python.text("os._exit(1)", fails=True)
        texts = await asyncio.gather(*(python.text(f"print({number})") for number in range(8)))
        assert texts == list("01234567")

    talk(project, conversation, "mcp", "--py-sandbox=false")


def test_denials_the_description_and_the_time_limit(project):
    project.write("data/a.txt", "allowed")
    project.write("key", "stand-in")
    rules = "expose-ro=./data\npython-import=os, time\nlimit-time=2s\nenv=GIVEN=literal-secret\nenv=SENT=${SENT}\n"
    project.write(".py-sandboxes", rules + "net=ALLOW|tcp|127.0.0.1|8000|OUT\nexec=sort\nignore=*.pem")

    async def conversation(python):
        description = await python.description()
        for part in ("after 2 s", "Imports: os, time", f"Read: {project / 'data'}", "GIVEN, SENT", "sort", "*.pem"):
            assert part in description
        assert "connect to 127.0.0.1 port 8000 (tcp)" in description and "secret" not in description
        assert await python.text("kept = open('data/a.txt').read()\nkept") == "Value:\nallowed"
        assert blocks(PAGE, "text")[0].strip() in await python.text("import socket", fails=True)
        caught = await python.text("try:\n    open('key')\nexcept OSError:\n    pass")
        assert "cannot read 'key'" in caught and "expose-ro=./key" in caught
        seen = await python.text("import os, time\n[name in os.environ for name in ('SENT', 'WITHHELD')]")
        assert seen.startswith("Value:\n[True, False]")
        assert "limit 'limit-time=2s'" in await python.text("while True: pass", fails=True)
        assert await python.text("kept") == "Value:\nallowed"  # The limit is for each call.

    talk(project, conversation, "mcp", env={"SENT": "forwarded-secret", "WITHHELD": "secret"})


def test_the_manuals_configuration_figures_and_cancelling(project):
    policy = project.write("../elsewhere/agent.policy", *blocks(PAGE, "ini"))
    project.write("../elsewhere/data/sales.csv", "amount\n1\n2\n")
    (server,) = json.loads(*blocks(PAGE, "json"))["mcpServers"].values()
    arguments = [word.replace("/path/to/project", str(policy.parent)) for word in server["args"]]

    async def conversation(python):
        assert await python.text("import sys\n'pandas' in sys.modules") == "Value:\nTrue"
        code = f"import pandas\nsales = pandas.read_csv('{policy.parent}/data/sales.csv')\n_ = sales.plot()"
        _, figure = (await python.run(code)).content
        assert figure.mime_type == "image/png" and base64.b64decode(figure.data).startswith(b"\x89PNG")
        code = "import matplotlib.pyplot as plt\nfor _ in range(11): plt.figure(figsize=(1, 1)).text(0, 0, 'x')"
        _, *figures, note = (await python.run(code)).content
        assert len(figures) == 10 and "left out: 1" in note.text
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(python.run("while True: pass"), 0.5)
        assert await asyncio.wait_for(python.text("int(sales.amount.sum())"), 30) == "Value:\n3"

    talk(project, conversation, *arguments, "--preload", "pandas")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "absent"], "cannot read the policy 'absent'"),
        (["--expose-r=."], "expose-ro"),
        (["agent.policy"], "--policy FILE"),
        (["--preload", "absent_module"], "absent_module"),
    ],
)
def test_a_server_that_cannot_start_says_why(project, arguments, cause):
    result = project.pinfold("mcp", *arguments)
    assert (result.returncode, result.stdout) == (125, ""), result
    assert cause in result.stderr


def test_ctrl_c_ends_the_server_and_its_sandbox(project):
    server = project.start([PINFOLD, "mcp"])
    print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "ping"}), file=server.stdin, flush=True)
    assert json.loads(server.stdout.readline())["id"] == 1
    server.send_signal(signal.SIGINT)
    assert server.wait(30) == -signal.SIGINT
    assert_nothing_left(project, patience=10)
