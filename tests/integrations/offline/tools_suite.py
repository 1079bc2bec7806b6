"""Real LangChain and pydantic-ai agents, with scripted models."""

import asyncio
import dataclasses
import inspect

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import pinfold
from pinfold import Policy
from pinfold.integrations.langchain import PythonTool
from support.manual import blocks
from support.offline import NO_REPORTING

STDLIB = Policy.parse("python-import=@stdlib")


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


def run_langchain(tool, *calls, in_loop=False):
    """The tool's messages, after an agent has made each call in turn."""
    script = [
        AIMessage("", tool_calls=[{"name": tool.name, "args": arguments, "id": str(number)}])
        for number, arguments in enumerate(calls)
    ]
    agent = create_agent(Scripted(messages=iter([*script, AIMessage("Done.")])), [tool])
    task = {"messages": ["Go."]}
    messages = (asyncio.run(agent.ainvoke(task)) if in_loop else agent.invoke(task))["messages"]
    assert messages[-1].content == "Done."
    return [message for message in messages if isinstance(message, ToolMessage)]


def run_pydantic_ai(function, arguments):
    """The definition that the model saw, and what the tool returned."""
    seen = []

    def model(messages, info):
        seen.extend(info.function_tools)
        call = ToolCallPart(function.__name__, arguments)
        return ModelResponse(parts=[call if len(messages) == 1 else TextPart("Done.")])

    result = pydantic_ai.Agent(FunctionModel(model), tools=[function]).run_sync("Go.")
    return seen[0], result.all_messages()[2].parts[0].content


@pytest.mark.parametrize("in_loop", [False, True])
def test_the_python_tool_keeps_state_and_reports_errors(in_loop):
    codes = "x = 20\nprint('set')", "import socket", "while True: pass", "x * 2 + 2"
    with PythonTool(Policy.parse(""), timeout=1) as python:
        first, denied, late, last = run_langchain(python, *({"code": code} for code in codes), in_loop=in_loop)
    assert (first.status, first.content) == ("success", "set")
    assert denied.status == "error" and "add this line to the policy: python-import=socket" in denied.content
    assert late.status == "error" and "more than 1 s" in late.content
    assert last.content == "Value:\n42"


def test_the_python_tool_describes_itself_resets_and_closes():
    with PythonTool(STDLIB, name="python") as python:
        assert (python.name, list(python.args)) == ("python", ["code"])
        assert "- Imports: the standard library" in python.description and "after 30 s" in python.description
        assert python.invoke("import socket; x = 1; x") == "Value:\n1"
        python.reset()
        assert "NameError" in python.invoke("x")
    with pytest.raises(pinfold.SandBoxError, match="closed"):
        python.invoke("1")


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_wrong_argument_goes_back_to_the_model(in_loop):
    with PythonTool(STDLIB) as python:
        *wrong, right = run_langchain(python, {"source": "1"}, {"code": 1}, {"code": "2", "x": 1}, in_loop=in_loop)
    assert [(message.status, "code" in message.content) for message in wrong] == [("error", True)] * 2
    assert right.content == "Value:\n2"


def test_cancelling_the_python_tool_stops_the_code():
    async def main(python):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(python.ainvoke({"code": "kept = 1\nwhile True: pass"}), 0.5)
        return await asyncio.wait_for(python.ainvoke({"code": "kept"}), 20)

    with PythonTool(STDLIB, timeout=100) as python:
        assert asyncio.run(main(python)) == "Value:\n1"


@pytest.mark.parametrize("in_loop", [False, True])
def test_the_options_of_an_interpreter(in_loop, tmp_path):
    async def rate(currency: str) -> int:
        """Look a rate up."""
        return 2

    code = """
import sys
open('total', 'w').write(str(int(open('amount').read()) * await rate('EUR') + fee()))
'yaml' in sys.modules"""
    options = {"tools": {"fee": lambda: 1}, "async_tools": {"rate": rate}, "workspace": tmp_path / "work"}
    with pinfold.Template(preload=["yaml"]) as template, PythonTool(STDLIB, template=template, **options) as python:
        assert "async def rate(currency: str)" in python.description and "def fee()" in python.description
        python.interpreter.files.write("amount", "5")
        (message,) = run_langchain(python, {"code": code}, in_loop=in_loop)
        assert message.content == "Value:\nTrue\n\nFiles written: total"
        assert python.interpreter.files.read("total") == b"11"
        python.interpreter.tools = {"fee": lambda: 7}
        assert run_langchain(python, {"code": "fee()"}, in_loop=in_loop)[0].content == "Value:\n7"


@pytest.mark.parametrize("in_loop", [False, True])
def test_the_application_decides_on_refusals(in_loop):
    async def decide(denial):
        return denial.suggestion == "python-import=json"

    with PythonTool(Policy.parse(""), on_denial=decide) as python:
        granted, refused = run_langchain(python, {"code": "import json"}, {"code": "import csv"}, in_loop=in_loop)
    assert (granted.status, refused.status) == ("success", "error") and "python-import=csv" in refused.content


def test_the_python_tool_takes_every_option_of_an_interpreter():
    assert set(inspect.signature(PythonTool.__init__).parameters) > set(
        inspect.signature(pinfold.Interpreter).parameters
    )


def test_a_misspelt_argument_does_not_select_another_policy():
    with pytest.raises(TypeError, match="polcy"):
        PythonTool(polcy=STDLIB)


def test_figures_are_the_artifact():
    with PythonTool(Policy.parse("python-import=matplotlib\npython-api=ALLOW:threads"), timeout=100) as python:
        (message,) = run_langchain(python, {"code": "import matplotlib.pyplot as plt\nplt.plot([1, 2])"})
    assert [image[:4] for image in message.artifact] == [b"\x89PNG"]


@dataclasses.dataclass
class Count:
    words: int
    is_confined: bool


@pinfold.sandbox(policy=STDLIB)
def count_words(text: str, separator: str = " ") -> Count:
    """Count the words of a text.

    Args:
        text: What to count.
        separator: What stands between words.
    """
    return Count(len(text.split(separator)), pinfold.is_in_sandbox())


@pinfold.sandbox(policy=STDLIB)
async def read_file(path: str) -> str:
    """Read a file."""
    with open(path) as file:
        return file.read()


def test_a_sandboxed_function_is_a_langchain_tool():
    counter = tool(count_words, parse_docstring=True)
    assert counter.description == "Count the words of a text."
    assert counter.args["separator"]["default"] == " "
    assert counter.args["text"]["description"] == "What to count."
    (message,) = run_langchain(counter, {"text": "a b c"})
    assert message.content == "Count(words=3, is_confined=True)"


def test_a_sandboxed_function_is_a_pydantic_ai_tool():
    definition, value = run_pydantic_ai(count_words, {"text": "a,b", "separator": ","})
    assert "Count the words of a text." in definition.description
    assert definition.parameters_json_schema["required"] == ["text"]
    assert definition.parameters_json_schema["properties"]["text"]["description"] == "What to count."
    assert value == Count(2, True)


@pytest.mark.parametrize("framework", ["langchain", "pydantic-ai"])
def test_an_async_sandboxed_tool_stays_confined(framework, tmp_path):
    def read(path):
        if framework == "langchain":
            return run_langchain(tool(read_file), {"path": str(path)}, in_loop=True)[0].content
        return run_pydantic_ai(read_file, {"path": str(path)})[1]

    (tmp_path / "key").write_text("stand-in")
    assert "dataclass" in read(dataclasses.__file__)
    with pytest.raises(pinfold.SandBoxError, match="no rule exposes"):
        read(tmp_path / "key")


@pytest.mark.parametrize(("name", "expected"), [("PythonTool", "Value:\n120"), ("pydantic_ai", '3\n{"count_words":1}')])
def test_the_manuals_examples(name, expected, project):
    project.write("example.py", *blocks("docs/agent-frameworks.md", "python", name))
    assert project.python("example.py", env=NO_REPORTING).output == expected
