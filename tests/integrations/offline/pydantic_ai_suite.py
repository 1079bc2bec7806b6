"""pydantic-ai's own conformance suite, and a real agent with a scripted model."""

import asyncio
import sys
from pathlib import Path

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
)
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from pinfold import Policy
from pinfold.integrations.pydantic_ai import PinfoldBackend, PinfoldWorkspaces
from support.manual import blocks

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def workspaces(tmp_path_factory):
    async with PinfoldWorkspaces(directory=tmp_path_factory.mktemp("workspaces")) as capability:
        yield capability


class TestConformance(WorkspaceBackendSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def backend(workspaces):
        return workspaces.backend()

    @pytest.fixture
    def fresh_backend(self, workspaces):
        return workspaces.backend

    @pytest.fixture
    async def attach_backend(self, workspaces):
        """Through another capability, as after a restart of the application."""
        async with PinfoldWorkspaces(directory=workspaces._directory) as other:
            yield other.backend

    @pytest.fixture
    def destroy_environment(self):
        return PinfoldBackend.destroy

    async def test_permission_denied_uses_builtin_error(self, backend):
        """The suite's own skips for root, who has no privileges in the sandbox."""
        workspace = Workspace(backend)
        await workspace.run("echo data > unreadable; chmod 000 unreadable", shell=True)
        with pytest.raises(PermissionError):
            await workspace.read_bytes("unreadable")
        with pytest.raises(PermissionError):
            await workspace.write_bytes("unreadable", b"changed")


def scripted(messages, info):
    """Runs each line of the prompt as a command, all in one turn, and answers with the results."""
    parts = messages[-1].parts
    if parts[-1].part_kind == "user-prompt":
        return ModelResponse([ToolCallPart("shell", {"command": line}) for line in parts[-1].content.splitlines()])
    return ModelResponse([TextPart("".join(part.content for part in parts))])


async def shell(ctx: RunContext, command: str) -> str:
    result = await ctx.workspace.run(command, shell=True, timeout=60)
    return result.stdout + result.stderr


async def test_each_conversation_has_its_own_workspace(workspaces):
    agent = Agent(FunctionModel(scripted), tools=[shell], capabilities=[workspaces])
    first = await agent.run("echo mine > notes; mkfifo pipe")
    again = await agent.run("cat pipe\ncat notes > pipe", message_history=first.all_messages())
    assert again.output == "mine\n"
    notes = f"{first.workspace.ref.id}/notes"
    other = await agent.run(f"ls; cat {notes}")
    assert "mine" not in other.output and f"pinfold: cannot read '{notes}'" in other.output


async def test_a_reference_cannot_name_another_directory(workspaces, tmp_path):
    ours = f"{workspaces._directory}/{'0' * 32}"
    for path in (str(tmp_path), workspaces._directory, f"{ours}/..", f"{ours}\n"):
        assert workspaces.get_workspace(None, ref=WorkspaceRef(provider="pinfold", id=path)) is None
    with pytest.raises(WorkspaceUnavailableError):
        await workspaces.get_workspace(None, ref=WorkspaceRef(provider="pinfold", id=ours)).working_dir()
    assert not Path(ours).exists()
    Path(ours).symlink_to(tmp_path)
    with pytest.raises(WorkspaceUnavailableError, match="link"):
        await workspaces.get_workspace(None, ref=WorkspaceRef(provider="pinfold", id=ours)).working_dir()


@pytest.mark.parametrize("provider", ["auto", "landlock"])
async def test_links_lead_only_where_the_policy_allows(tmp_path, provider):
    for name in ("closed", "open"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text("before")
    policy = Policy.parse(f"preset=agent\nos-sandbox={provider}\nexpose-rw={tmp_path}/open")
    async with PinfoldBackend(policy, workspace=tmp_path / "work") as backend:
        workspace = Workspace(backend)
        await workspace.run("ln -s ../closed ../open .; mkdir -p a/b; chmod 000 a/b a", shell=True)
        for attempt in (
            lambda place: workspace.read_bytes(f"{place}/file"),
            lambda place: workspace.write_bytes(f"{place}/file", b"after"),
            lambda place: workspace.list_dir(place),
            lambda place: workspace.make_dir(f"{place}/new"),
            lambda place: workspace.remove(f"{place}/file"),
        ):
            await attempt("open")
            with pytest.raises(PermissionError, match="no rule"):
                await attempt("closed")
        await backend.destroy()
    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == [
        "closed",
        "closed/file",
        "open",
        "open/new",
    ]
    assert (tmp_path / "closed/file").read_text() == "before"


async def test_limits_and_refusals_are_told(tmp_path):
    policy = Policy.parse("exec=sh, sleep\nlimit-output=1000\nlimit-file-size=1MB\nlimit-cpu=1s")
    async with PinfoldBackend(policy, workspace=tmp_path / "work") as backend:
        workspace = Workspace(backend)
        refused = await workspace.run(["ls"])
        assert refused.exit_code == 126 and "exec=ls" in refused.stderr
        with pytest.raises(WorkspaceOutputLimitError, match="1,000 bytes"):
            await workspace.run("printf %2000s x", shell=True)
        with pytest.raises(WorkspaceTimeoutError) as late:
            await workspace.run("echo so far; sleep 600", shell=True, timeout=0.5)
        assert late.value.stdout == "so far\n"
        with pytest.raises(OSError, match="too large"):
            await workspace.write_bytes("large", bytes(2**21))
        assert (await workspace.run("kill -9 $PPID", shell=True)).exit_code == 137
        stopped = await workspace.run("while :; do :; done", shell=True)
        assert stopped.exit_code == 137 and "limit-cpu=1s" in stopped.stderr
        await workspace.write_text("a/b.txt", "files need no program and no import")
        assert [entry.size for entry in await workspace.list_dir("a")] == [35]


@pytest.mark.parametrize("provider", ["auto", "landlock"])
async def test_the_workspaces_programs_run_unless_the_policy_lists_programs_or_hides_files(tmp_path, provider):
    (tmp_path / "key.pem").write_text("s3cret")
    (tmp_path / "script").write_text("#!/bin/sh\necho ran; cat key.pem")
    (tmp_path / "script").chmod(0o755)
    rules = f"preset=agent\nos-sandbox={provider}\n"
    for more, expected in {"": "ran\ns3cret" * 2, "exec=sh, cat": "ran\ns3cret", "ignore=*.pem": "ran\n"}.items():
        async with PinfoldBackend(Policy.parse(rules + more), workspace=tmp_path) as backend:
            assert (await backend.run("./script; sh script", shell=True)).stdout == expected


async def test_a_failure_is_not_blamed_on_what_a_login_shell_tries(workspaces):
    workspace = Workspace(workspaces.backend())
    assert (await workspace.run(["bash", "--login", "-c", "false"])).stderr == ""
    assert "expose-ro=/etc/passwd" in (await workspace.run(["cat", "/etc/passwd"])).stderr


async def test_python_is_the_applications_and_a_sparse_file_is_refused(workspaces):
    workspace = Workspace(workspaces.backend())
    code = "import msgspec, sys; print(sys.prefix); open('sparse', 'w').truncate(2**29)"
    assert (await workspace.run(["python", "-c", code])).stdout == f"{sys.prefix}\n"
    with pytest.raises(OSError, match="the limit is 268,435,456"):
        await workspace.read_bytes("sparse")


async def test_only_idle_sandboxes_make_room(tmp_path):
    async with PinfoldWorkspaces(directory=tmp_path, max_sandboxes=1) as workspaces:
        first, second = Workspace(workspaces.backend()), Workspace(workspaces.backend())
        await first.run("mkfifo pipe; touch $TMPDIR/mark", shell=True)
        waiting = asyncio.create_task(first.run("cat pipe; ls $TMPDIR", shell=True))
        await asyncio.sleep(0)
        await second.run(["true"])
        await first.run("echo > pipe", shell=True)
        assert "mark" in (await waiting).stdout
        await second.run(["true"])
        assert (await first.run("ls . $TMPDIR/mark", shell=True)).stdout == ".:\npipe\n"


def test_many_commands_at_once_in_one_event_loop_after_another(tmp_path):
    async def many():
        results = await asyncio.gather(*(backend.run(["echo", str(number)]) for number in range(14)))
        return [int(result.stdout) for result in results]

    backend = PinfoldBackend(workspace=tmp_path)
    assert asyncio.run(many()) == asyncio.run(many()) == list(range(14))
    asyncio.run(backend.stop())


async def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/backends.md", "python", "pydantic_ai"), page := {})
    assert await page["answer"]("echo tea | tee names.txt", FunctionModel(scripted)) == "tea\n"
    assert len(list(tmp_path.glob("workspaces/*/names.txt"))) == 1
