"""Inspect's own checks of a sandbox, and real evaluations with a scripted model."""

import os
import tempfile
import types

import anyio
import pytest
from inspect_ai import Task, eval_async
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash, python
from inspect_ai.util import OutputLimitExceededError, SandboxUserUnsupportedError, sandbox
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

from support.manual import blocks

pytestmark = pytest.mark.anyio

CHECKS = {name: check for name, check in vars(self_check).items() if name.startswith("test_")}
# These make accounts, and so are not run.
OTHER_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
# These write to fixed paths in /tmp, which is the host's. They must be refused.
IN_TMP = {
    "test_cwd_absolute",
    "test_read_and_write_file_including_directory_absolute",
    "test_write_binary_file_is_directory",
    "test_write_text_file_is_directory",
}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def kind():
    """Nothing here imports it: Inspect finds it by its entry point."""
    return registry_find_sandboxenv("pinfold")


@pytest.fixture(scope="module")
async def environment(kind, tmp_path_factory):
    policy = tmp_path_factory.mktemp("policy") / "checks.policy"
    policy.write_text("preset=agent\nexpose-ro=/etc/passwd")  # One check wants a file that is not a program.
    environments = await kind.sample_init("checks", str(policy), {})
    yield environments["default"]
    await kind.sample_cleanup("checks", None, environments, False)


@pytest.mark.parametrize("name", sorted(name for name in CHECKS.keys() - OTHER_USERS if "timeout" not in name))
async def test_self_check(name, environment):
    if name in IN_TMP:
        with pytest.raises(PermissionError, match="no rule makes it writable"):
            await CHECKS[name](environment)
    else:
        await CHECKS[name](environment)


async def test_self_checks_of_timeouts(environment, monkeypatch):
    """Side by side, and without their five seconds of grace: the processes are gone when the timeout is raised."""
    monkeypatch.setattr(self_check, "anyio", types.SimpleNamespace(sleep=lambda seconds: anyio.sleep(0)))
    async with anyio.create_task_group() as group:
        for name in filter(lambda name: "timeout" in name, CHECKS):
            group.start_soon(CHECKS[name], environment)


async def test_what_is_refused(environment, tmp_path):
    (tmp_path / "secret").write_text("s3cret")
    await environment.exec(["ln", "-s", str(tmp_path / "secret"), "link"])
    with pytest.raises(PermissionError):
        await environment.read_file("link")
    with pytest.raises(PermissionError):
        await environment.write_file("link", "changed")
    assert (tmp_path / "secret").read_text() == "s3cret"
    with pytest.raises(SandboxUserUnsupportedError):
        await environment.exec(["id"], user="root")
    with pytest.raises(OutputLimitExceededError):
        await environment.exec(["head", "-c", "11M", "/dev/zero"])
    assert (await environment.exec(["no-such-program"])).returncode == 127
    assert (await environment.exec(["echo", "\ud800"])).returncode == 126


def scripted(messages, *_):
    """Calls the tool that the input names, and answers with the result."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text or messages[-1].error.message)
    else:
        tool, _, source = messages[-1].text.partition(": ")
        output = ModelOutput.for_tool_call("mockllm", tool, {"code" if tool == "python" else "command": source})
    output.usage = ModelUsage()  # Otherwise Inspect counts tokens, and wants to download a vocabulary for that.
    return output


@scorer(metrics=[])
def workspace_after():
    async def score(state, target):
        return Score(value=1, answer=(await sandbox().exec(["ls", "-A"])).stdout)

    return score


async def evaluate(tmp_path, samples, sandbox):
    solver = [use_tools(bash(timeout=60), python(timeout=60)), generate()]
    task = Task(samples, solver=solver, scorer=workspace_after(), sandbox=sandbox)
    model = get_model("mockllm/model", custom_outputs=scripted)
    (log,) = await eval_async(task, model=model, log_dir=str(tmp_path / "logs"))
    assert log.status == "success", log.error
    return [(sample.output.completion, sample.scores["workspace_after"].answer.split()) for sample in log.samples]


@pytest.mark.parametrize("provider", ["auto", "landlock"])
async def test_an_evaluation(tmp_path, monkeypatch, provider):
    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    for name in ("closed", "open"):
        (tmp_path / name).write_text(f"{name} text")
    (tmp_path / "task.policy").write_text(f"preset=agent\nos-sandbox={provider}\nexpose-ro={tmp_path}/open")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    samples = [
        Sample("bash: cat data/a.txt made", files={"data/a.txt": "given, "}, setup="echo set up > made"),
        Sample("python: import msgspec; print(open('made').read())", setup="#!/bin/sh -e\nprintf 42 > made"),
        Sample(f"bash: cat {tmp_path}/open {tmp_path}/closed"),
    ]
    files, code, refused = await evaluate(tmp_path, samples, ("pinfold", str(tmp_path / "task.policy")))
    assert files == ("given, set up\n", ["data", "made"])
    assert code == ("42\n", ["made"])
    assert "open text" in refused[0] and f"pinfold: cannot read '{tmp_path}/closed'" in refused[0]
    assert "closed text" not in refused[0] and "profile" not in refused[0] and refused[1] == []
    assert [name for name in os.listdir(tempfile.tempdir) if "sample" in name] == []


async def test_the_manuals_example_finds_the_policy_beside_it(tmp_path, monkeypatch):
    def model(messages, *_):
        request = ChatMessageUser(content=f"bash: wc -l < names.txt; cat {tmp_path}/open")
        return scripted(messages if messages[-1].role == "tool" else [request])

    monkeypatch.setenv("INSPECT_DISPLAY", "none")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "count.py").write_text(*blocks("docs/backends.md", "python", "inspect_ai"))
    (tmp_path / "pinfold.policy").write_text("preset=agent\nexpose-ro=${POLICY_DIR}/open")
    (tmp_path / "open").write_text("open text")
    (log,) = await eval_async("count.py", model=get_model("mockllm/model", custom_outputs=model))
    assert (log.samples[0].output.completion, log.samples[0].scores["includes"].value) == ("2\nopen text", "C")
