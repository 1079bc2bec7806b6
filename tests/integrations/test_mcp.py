"""`pinfold mcp`, through the SDK's own client."""

import asyncio
import base64
import json
import signal

import pytest

from support.manual import blocks
from support.processes import assert_nothing_left
from support.project import PINFOLD

pytestmark = [pytest.mark.kernel, pytest.mark.slow]

PAGE = "docs/mcp.md"


@pytest.fixture(autouse=True)
def sdk(needs):
    needs("mcp")


class Session:
    def __init__(self, client):
        self.client = client

    async def run(self, code, **options):
        return await self.client.call_tool("run_python", {"code": code}, **options)

    async def read(self, uri):
        (contents,) = (await self.client.read_resource(uri)).contents
        return contents.mime_type, contents.text if hasattr(contents, "text") else base64.b64decode(contents.blob)

    async def files(self):
        names, cursor = [], None
        while True:
            page = await self.client.list_resources(cursor=cursor)
            names += [resource.name for resource in page.resources]
            if not (cursor := page.next_cursor):
                return names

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
        assert (await python.client.call_tool("run_python", {"code": 1})).is_error
        assert (await python.client.call_tool("run_perl", {"code": "1"})).is_error
        assert await python.files() == []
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
        await python.text("import collections\nPoint = collections.namedtuple('Point', 'lat lon')")
        assert await python.text("Point(1, 2)") == "Value:\nPoint(lat=1, lon=2)"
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


def test_the_workspaces_files_are_resources(project):
    from mcp import MCPError

    project.write("work/given.txt", "from the user")
    secret = project.write("key", "stand-in")
    odd_name = "out/é #1?%41.md"
    code = f"""
import os
open('report.csv', 'w').write(open('given.txt').read())
os.mkdir('out')
open({odd_name!r}, 'w').write('é')
open(b'\\xff.bin', 'wb').write(b'\\xff\\0')
os.symlink('{secret}', 'link.txt')
os.mkfifo('pipe')
"""

    async def conversation(python):
        assert str(project / "work") in await python.description()
        async with python.client.listen(resources_list_changed=True) as changes:
            text, *links = (await python.run(code)).content
            await asyncio.wait_for(anext(aiter(changes)), 20)
        assert [(link.type, link.name) for link in links] == [
            ("resource_link", name) for name in (odd_name, "report.csv", "\\udcff.bin")
        ], text
        assert [(await python.read(link.uri))[1] for link in links] == ["é", "from the user", b"\xff\0"]
        assert (links[1].uri, links[1].mime_type) == ("workspace:///report.csv", "text/csv")
        assert await python.files() == ["given.txt", *(link.name for link in links)]

        await python.text("_ = open('large', 'w').truncate(2**25)")
        causes = {
            "workspace:///link.txt": "links in a workspace are not followed",
            "workspace:///pipe": "not a regular file",
            "workspace:///large": "33,554,432 bytes",
            "workspace:///absent": "No such file",
            "workspace:///%2E%2E/key": "not a path in the workspace",
            f"workspace:///{secret}": "not a path in the workspace",
            "workspace:///a%00": "null byte",
            secret.as_uri(): "neither a file of the workspace",
        }
        for uri, cause in causes.items():
            with pytest.raises(MCPError, match=cause):
                await python.read(uri)

        _, *links = (await python.run("for n in range(1100): open(f'many-{n}', 'w').close()")).content
        assert len(links) == 50 and len(set(await python.files())) == 1105

    talk(project, conversation, "mcp", "--workspace", "work")
    assert (project / "work/report.csv").read_text() == "from the user"


def test_a_client_of_the_first_protocol_gets_no_links_and_is_told_of_new_files(project):
    server = project.start([PINFOLD, "mcp", "--workspace", "work"])

    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    hello = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    send(id=1, method="initialize", params=hello)
    assert json.loads(server.stdout.readline())["result"]["capabilities"]["resources"]["listChanged"]
    send(method="notifications/initialized")
    send(id=2, method="tools/call", params={"name": "run_python", "arguments": {"code": "open('a', 'w').close()"}})
    assert json.loads(server.stdout.readline())["method"] == "notifications/resources/list_changed"
    assert json.loads(server.stdout.readline())["result"]["content"][1:] == [
        {"type": "text", "text": "Resource: workspace:///a"}
    ]
    assert project.finish(server).returncode == 0


def test_progress_and_displayed_objects(project):
    wait_for_the_client = """
import os, time
print('working', end='')
for name in ('output', 'silence'):
    while not os.path.exists(name):
        time.sleep(0.02)
"""
    display = """
display({'text/plain': 'a table', 'text/html': '<table/>\\ud800'}, raw=True)
display({'image/svg+xml': '<svg>' + ' ' * 30_000 + '</svg>'}, raw=True)
display({'image/jpeg': b'\\xff\\xd8\\xff'}, {'image/png': b'not a picture'}, raw=True)
"""

    async def conversation(python):
        reports = []

        async def note(amount, total, message):
            reports.append((amount, message))
            if any(said for _, said in reports):
                project.write("work/output" if message else "work/silence")

        assert not (await python.run(wait_for_the_client, progress_callback=note)).is_error
        amounts, messages = zip(*reports, strict=True)
        assert list(filter(None, messages)) == ["working"] and list(amounts) == sorted(set(amounts))

        text, table, drawing, photo = (await python.run(display)).content
        assert "a table" in text.text and "<table" not in text.text
        assert (table.resource.mime_type, table.resource.text) == ("text/html", "<table/>?")
        assert table.annotations.audience == drawing.annotations.audience == ["user"]
        assert await python.read(drawing.uri) == ("image/svg+xml", "<svg>" + " " * 30_000 + "</svg>")
        assert (photo.type, photo.mime_type) == ("image", "image/jpeg")
        _, *tables, remark = (await python.run("display(*[{'text/html': '<p>'}] * 11, raw=True)")).content
        assert len(tables) == 10 and "first 10 of 11" in remark.text

    talk(project, conversation, "mcp", "--workspace", "work")


@pytest.mark.parametrize("mode", ["legacy", "auto"], ids=["by-a-request", "by-a-second-call"])
def test_refusals_are_put_to_the_user(project, mode):
    from mcp import types

    yes = types.ElicitResult(action="accept", content={"allow": True})
    odd_name = "odd\x1b[2J\u202e"
    for name in ("yes", "declined", "unticked", "empty", "dismissed", "hidden.pem", "abandoned", odd_name):
        project.write(name, f"text of {name}")
    questions, replies, is_open = [], [], asyncio.Event()

    async def user(context, form):
        questions.append(form.message)
        assert form.requested_schema["properties"]["allow"]["default"] is False
        if not replies:
            is_open.set()
            await asyncio.Future()
        return replies.pop(0)

    async def conversation(python):
        assert "the user is asked" in await python.description()
        replies.extend([yes, yes])
        code = "runs = globals().get('runs', 0) + 1\nprint('before')\nimport json\nruns, open('yes').read()"
        assert await python.text(code) == "before\n\nValue:\n(1, 'text of yes')"
        assert [question.splitlines()[1] for question in questions] == ["python-import=json", "expose-ro=./yes"]
        assert questions[0].endswith("The sandboxed code wants to import 'json'.")
        assert await python.text("open('yes').read()") == "Value:\ntext of yes"

        refusals = {
            "declined": types.ElicitResult(action="decline"),
            "unticked": types.ElicitResult(action="accept", content={"allow": False}),
            "empty": types.ElicitResult(action="accept"),
            "dismissed": types.ElicitResult(action="cancel", content={"allow": True}),
        }
        for name, reply in refusals.items():
            replies.append(reply)
            assert "Refused by the sandbox" in await python.text(f"open({name!r}).read()", fails=True)
        for name in ("declined", "hidden.pem"):
            await python.text(f"open({name!r}).read()", fails=True)
        assert len(questions) == 6
        replies.append(yes)
        assert await python.text("open('dismissed').read()") == "Value:\ntext of dismissed"

        call = asyncio.create_task(python.run("open('abandoned').read()\nruns = 2"))
        await asyncio.wait_for(is_open.wait(), 30)
        call.cancel()
        assert await asyncio.wait_for(python.text("runs"), 30) == "Value:\n1"

        replies.append(refusals["declined"])
        await python.text(f"open({odd_name!r})", fails=True)
        assert all(line.isprintable() for question in questions for line in question.split("\n"))

    arguments = "mcp", "--ask", "--policy", str(project.write("policy", "ignore=*.pem"))
    talk(project, conversation, *arguments, mode=mode, elicitation_callback=user)


def test_a_late_answer_grants_nothing_and_a_call_has_few_questions(project):
    from mcp import types

    yes = types.ElicitResult(action="accept", content={"allow": True})
    for number in range(12):
        project.write(f"{number}/file", "text")

    async def user(context, form):
        return yes

    async def conversation(python):
        def call(**options):
            code = {"code": "open('0/file').read()"}
            return python.client.session.call_tool("run_python", code, allow_input_required=True, **options)

        asked = await call()
        answers = dict.fromkeys(asked.input_requests, yes)
        forged = await call(input_responses=answers, request_state="guessed")
        assert await python.text("1") == "Value:\n1"
        late = await call(input_responses=answers, request_state=asked.request_state)
        assert forged.is_error and late.is_error and "The answer was ignored" in late.content[0].text
        assert isinstance(await call(input_responses=answers), types.InputRequiredResult)

        code = "for number in range(12): open(f'{number}/file').close()"
        assert "cannot read '10/file'" in await python.text(code, fails=True)
        await python.text(code)
        project.write("last")
        await python.client.session.call_tool("run_python", {"code": "open('last')"}, allow_input_required=True)

    talk(project, conversation, "mcp", "--ask", elicitation_callback=user)


def test_a_client_without_elicitation_gets_the_refusal(project):
    project.write("key", "stand-in")

    async def conversation(python):
        assert "the user is asked" not in await python.description()
        assert "expose-ro=./key" in await python.text("open('key')", fails=True)

    talk(project, conversation, "mcp", "--ask")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "absent"], "cannot read the policy 'absent'"),
        (["--expose-r=."], "expose-ro"),
        (["agent.policy"], "--policy FILE"),
        (["--preload", "absent_module"], "absent_module"),
        (["--workspace", "/dev/null"], "it is not a directory"),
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
