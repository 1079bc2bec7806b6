"""A real CodeAgent, with a scripted model."""

import inspect
import threading

import pytest
import smolagents
from smolagents import ChatMessage, CodeAgent, Model, Tool, tool

import pinfold
from pinfold import Policy
from pinfold.integrations.smolagents import PinfoldExecutor
from support.manual import blocks

STDLIB = "python-import=@stdlib\n"


class Scripted(Model):
    """Answers with each piece of code in turn, and keeps what it was shown."""

    def __init__(self, *steps):
        super().__init__(model_id="scripted")
        self.steps = list(steps)
        self.seen = []

    def generate(self, messages, **_):
        self.seen.append(["".join(part.get("text", "<image>") for part in message.content) for message in messages])
        return ChatMessage(role="assistant", content=f"Thought: go on.\n<code>\n{self.steps.pop(0)}\n</code>")

    def last_seen(self, step):
        return "\n".join(self.seen[step][-2:])


def make_agent(*steps, policy=STDLIB, timeout=None, tools=(), **options):
    executor = PinfoldExecutor(Policy.parse(policy), timeout=timeout)
    return CodeAgent(list(tools), Scripted(*steps), executor=executor, verbosity_level=0, **options)


@tool
def price(item: str) -> int:
    """Look a price up.

    Args:
        item: What to look for.
    """
    assert not pinfold.is_in_sandbox()
    return {"tea": 3}[item]


def test_tools_variables_state_and_the_final_answer():
    steps = (
        "import pinfold\ntotal = price(item='tea') * amount\nprint('confined:', pinfold.is_in_sandbox())\ntotal",
        "final_answer({'total': total, 'pair': (1, 2)})",
    )
    with make_agent(*steps, tools=[price]) as agent:
        answer = agent.run("Add it up.", additional_args={"amount": 4, "not a name": 1})
    assert answer == {"total": 12, "pair": (1, 2)}
    assert "confined: True" in agent.memory.steps[1].observations
    assert agent.memory.steps[1].action_output == 12


def test_the_final_answer_ends_the_step_even_inside_try(tmp_path):
    code = f"try:\n    final_answer(answer=None)\nexcept Exception:\n    pass\nopen('{tmp_path}/late', 'w').close()"
    with make_agent(code, policy=f"expose-rw={tmp_path}") as agent:
        assert agent.run("Answer.") is None
    assert agent.memory.steps[1].is_final_answer
    assert not (tmp_path / "late").exists()


def test_an_exit_is_no_answer_and_an_answer_must_be_data():
    with make_agent("raise SystemExit", "final_answer(object())", "final_answer(1)") as agent:
        assert agent.run("Answer.") == 1
    assert not agent.memory.steps[1].is_final_answer
    assert "object" in str(agent.memory.steps[2].error)


def test_a_figure_reaches_the_agent_and_the_model():
    executor = PinfoldExecutor(Policy.parse("python-import=matplotlib\npython-api=ALLOW:threads"), timeout=100)
    model = Scripted("import matplotlib.pyplot as plt\nplt.figure(figsize=(2, 1))\nplt.plot([1, 2])", "final_answer(1)")
    with CodeAgent([], model, executor=executor, step_callbacks=[executor.show_figures], verbosity_level=0) as agent:
        agent.run("Draw.")
    drawn, answered = agent.memory.steps[1:]
    assert drawn.action_output.size == (200, 100) and drawn.observations_images == [drawn.action_output]
    assert "Figures drawn: 1" in model.last_seen(1) and "<image>" in "".join(model.seen[1])
    assert not answered.observations_images


def test_the_options_of_an_interpreter(tmp_path):
    async def rate(currency: str) -> int:
        """Look a rate up."""
        return 2

    code = """
import sys
total = int(open('amount').read()) * price('tea') * await rate('EUR') + fee()
open('total', 'w').write(str(total))
'yaml' in sys.modules"""
    options = {"tools": {"fee": lambda: 1}, "async_tools": {"rate": rate}, "workspace": tmp_path / "work"}
    with pinfold.Template(preload=["yaml"]) as template:
        executor = PinfoldExecutor(Policy.parse(STDLIB), template=template, **options)
    assert "async def rate(currency: str)" in executor.instructions and "final_answer" not in executor.instructions
    executor.interpreter.files.write("amount", "5")
    model = Scripted(code, "final_answer(total)", "final_answer(fee() + price('tea'))")
    with CodeAgent([price], model, executor=executor, verbosity_level=0) as agent:
        assert (agent.run("Add it up."), agent.run("Once more.")) == (31, 4)
        assert "Files written: total" in model.last_seen(1) and "True" in model.last_seen(1)
        with pytest.raises(ValueError, match="a tool named 'rate'"):
            executor.send_tools({"rate": price})
    assert executor.interpreter.files.read("total") == b"31"


def test_the_application_decides_on_refusals():
    executor = PinfoldExecutor(Policy.parse(""), on_denial=lambda denial: denial.suggestion == "python-import=json")
    model = Scripted("import csv", "import json\nfinal_answer(json.dumps([1]))")
    with CodeAgent([], model, executor=executor, verbosity_level=0) as agent:
        assert agent.run("Answer.") == "[1]"
    assert "python-import=csv" in model.last_seen(1)


def test_the_executor_takes_every_option_of_an_interpreter():
    assert set(inspect.signature(PinfoldExecutor).parameters) == set(inspect.signature(pinfold.Interpreter).parameters)


def test_a_final_answer_tool_of_the_users_is_called():
    class Shout(Tool):
        name, description, output_type = "final_answer", "Gives the answer.", "string"
        inputs = {"text": {"type": "string", "description": "The answer."}}

        def forward(self, text):
            return text.upper()

    with make_agent("final_answer(text='done')", tools=[Shout()]) as agent:
        assert agent.run("Answer.") == "DONE"


def test_a_managed_agent_is_called():
    with make_agent("final_answer('forty-two')", name="expert", description="Knows.") as expert:
        with make_agent("final_answer(expert(task='Tell me.'))", managed_agents=[expert]) as manager:
            assert "forty-two" in manager.run("Ask.")


def test_the_model_reads_a_denial_with_the_output_before_it(tmp_path):
    (tmp_path / "key").write_text("stand-in")
    code = f"print('be' + 'fore')\nfinal_answer(open('{tmp_path}/key').read())"
    with make_agent(code, "final_answer('refused')") as agent:
        assert agent.run("Read.") == "refused"
    assert "Refused by the sandbox: cannot read" in agent.model.last_seen(1)
    assert "before" in agent.model.last_seen(1)
    with make_agent(code, policy=f"expose-ro={tmp_path}") as agent:
        assert agent.run("Read.") == "stand-in"


def test_a_tools_error_reaches_the_code():
    with make_agent("try:\n    price('gin')\nexcept KeyError as e:\n    final_answer(str(e))", tools=[price]) as agent:
        assert "gin" in agent.run("Look.")


def test_a_timeout_keeps_the_state_and_a_crash_keeps_the_tasks_variables():
    steps = "kept = 1\nwhile True: pass", "kept", "import os; os._exit(1)", "final_answer((n, 'kept' in globals()))"
    with make_agent(*steps, timeout=2, policy=STDLIB + "python-api=ALLOW:process-control") as agent:
        assert agent.run("Go.", additional_args={"n": 5}) == (5, False)
    assert "more than 2 s" in agent.model.last_seen(1)
    assert agent.memory.steps[2].action_output == 1
    assert "was restarted" in agent.model.last_seen(3)


def test_a_variable_that_cannot_be_sent_is_an_error_before_the_first_step():
    with make_agent() as agent, pytest.raises(pinfold.SandBoxProtocolError, match="cannot be sent"):
        agent.run("Go.", additional_args={"lock": threading.Lock()})


def test_leaving_the_block_ends_the_sandbox():
    with make_agent() as agent:
        assert agent.python_executor("1 + 1").output == 2
    with pytest.raises(pinfold.SandBoxError, match="closed"):
        agent.python_executor("1 + 1")


def test_the_manuals_example(monkeypatch, capsys):
    model = Scripted("import statistics\nfinal_answer(statistics.median(prices))")
    monkeypatch.setattr(smolagents, "InferenceClientModel", lambda: model)
    exec(*blocks("docs/agent-frameworks.md", "python", "PinfoldExecutor"), {})
    assert capsys.readouterr().out.splitlines()[-1] == "5"
    assert "- Imports: math, statistics" in model.seen[0][0]
