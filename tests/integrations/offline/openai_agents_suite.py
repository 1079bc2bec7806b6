"""The OpenAI Agents SDK with a scripted model. It ships no conformance tests, so these try a session's methods."""

import io
import json
import os
import tarfile
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig, errors
from agents.sandbox.capabilities import Filesystem, Shell
from agents.sandbox.entries import Dir, File, LocalDir
from agents.sandbox.manifest import Environment
from agents.sandbox.session import BaseSandboxSession
from agents.sandbox.snapshot import LocalSnapshotSpec
from agents.sandbox.types import User
from agents.testing import ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from pinfold import Policy
from pinfold.integrations.openai_agents import PinfoldSandboxClient
from support.manual import blocks

pytestmark = pytest.mark.anyio

PATCH = "*** Begin Patch\n*** Update File: project/add.py\n@@\n-print(2 - 3)\n+print(2 + 3)\n*** End Patch\n"
COPIED_SCRIPT = "-x" if hasattr(BaseSandboxSession, "_write_with_execute_bits") else "-f"  # Older SDKs drop the mode.


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


def command(text, **more):
    return function_call("exec_command", {"cmd": text, "yield_time_ms": 60_000, **more}, call_id=text)


def archive_of(*members):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, kind, target in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, str(target)
            archive.addfile(member)
    return io.BytesIO(stream.getvalue())


@pytest.mark.parametrize("provider", ["auto", "landlock"])
async def test_an_agent_mends_a_project(tmp_path, monkeypatch, provider):
    monkeypatch.chdir(tmp_path)
    Path("project").mkdir()
    Path("project/add.py").write_text("print(2 - 3)\n")
    Path("project/add.py").chmod(0o755)
    Path("secret").write_text("s3cret")
    model = ScriptedModel(
        [
            [ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH)],
            [
                command(f"test {COPIED_SCRIPT} add.py && python add.py", workdir="project"),
                command("echo $GREETING; pwd"),
            ],
            [command(f"cat {tmp_path}/secret"), command("sleep 600", yield_time_ms=50)],
            [assistant_message("done")],
        ]
    )
    manifest = Manifest(
        entries={"project": LocalDir(src=Path("project"))}, environment=Environment(value={"GREETING": "hello"})
    )
    agent = SandboxAgent(name="coder", model=model, default_manifest=manifest, capabilities=[Filesystem(), Shell()])
    client = PinfoldSandboxClient(Policy.parse(f"preset=agent\nos-sandbox={provider}"))
    config = RunConfig(sandbox=SandboxRunConfig(client=client, snapshot=LocalSnapshotSpec(base_path=tmp_path / "kept")))
    result = await Runner.run(agent, "Mend it.", run_config=config)

    outputs = [item.output.rpartition("Output:\n")[2] for item in result.new_items if hasattr(item, "output")]
    _, total, place, refused, late = outputs
    assert total == "5\n" and place.startswith("hello\n") and "timed out" in late
    assert "s3cret" not in refused and f"pinfold: cannot read '{tmp_path}/secret'" in refused
    assert Path("project/add.py").read_text() == "print(2 - 3)\n"
    assert not os.path.exists(place.split()[1])


async def test_files_and_commands(tmp_path):
    client = PinfoldSandboxClient(workspace=tmp_path / "work")
    manifest = Manifest(entries={"a": Dir(children={"b.txt": File(content=b"given")})})
    async with await client.create(manifest=manifest) as session:
        assert await session.running()
        large = os.urandom(5 * 2**20)
        await session.write(Path("new/large"), io.BytesIO(large))
        assert (await session.read(tmp_path / "work/new/large")).read() == large
        await session.extract("in/files.tar", archive_of(("empty", tarfile.REGTYPE, "")))
        await session.mkdir("c/d", parents=True)
        await session.rm("new", recursive=True)
        assert [Path(entry.path).name for entry in await session.ls(".")] == ["a", "c", "in"]
        done = await session.exec("cat a/b.txt in/empty; echo bad >&2; exit 3")
        assert (done.stdout, done.stderr, done.exit_code) == (b"given", b"bad\n", 3)
        assert (await session.exec("no-such-program", shell=False)).exit_code == 127
        assert (await session.exec("echo a\0b")).exit_code == 126
        assert b"was cut" in (await session.exec("head -c 11M /dev/zero")).stderr
        with pytest.raises(errors.WorkspaceReadNotFoundError):
            await session.read(Path("missing"))
        with pytest.raises(errors.WorkspaceWriteTypeError):
            await session.write(Path("a/b.txt"), io.StringIO("text"))
        with pytest.raises(ValueError, match="one user"):
            await session.exec("id", user="root")
    assert not await session.running()
    await client.delete(session)
    assert (tmp_path / "work/a/b.txt").read_text() == "given"


async def test_a_session_resumes_from_its_directory_or_its_snapshot(tmp_path):
    client = PinfoldSandboxClient()
    manifest = Manifest(entries={"token": File(content=b"t0ken", ephemeral=True)})
    async with await client.create(manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await first.exec("mkdir d; echo kept > d/f; chmod 750 d/f; ln d/f hard; ln -s $PWD/d/f link; mkfifo pipe")
    stored = json.dumps(client.serialize_session_state(first.state))
    assert all(b"t0ken" not in path.read_bytes() for path in tmp_path.glob("*.tar"))

    for has_pipe in (True, False):
        async with await client.resume(client.deserialize_session_state(json.loads(stored))) as later:
            assert (later.state.manifest.root == first.state.manifest.root) == has_pipe
            assert (await later.exec("cat link hard token; stat -c %a d/f")).stdout == b"kept\nkept\nt0ken750\n"
            assert (await later.exec("test -p pipe")).ok() == has_pipe
        await client.delete(later)
        assert not os.path.exists(later.state.manifest.root)


async def test_a_snapshot_survives_locked_and_changing_files_and_replaces_none_of_the_users(tmp_path):
    client = PinfoldSandboxClient()
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as first:
        await first.exec("mkdir d; echo kept > d/f; chmod 000 d/f d")
        await first.exec("(while :; do printf %99999s > log; : > gone; rm gone; done) >/dev/null 2>&1 &")
        for _ in range(30):
            with await first.persist_workspace() as stream:
                assert tarfile.open(fileobj=stream).extractfile("./d/f").read() == b"kept\n"
        assert (await first.exec("stat -c %a d")).stdout == b"0\n"
    await client.delete(first)

    (work := tmp_path / "work").mkdir()
    (work / "mine").touch()
    session = await PinfoldSandboxClient(workspace=work).create(snapshot=first.state.snapshot)
    with pytest.raises(ValueError, match="would delete the files"):
        await session.start()
    (work / "mine").unlink()
    async with session:
        assert (await session.exec("stat -c %a d; chmod 700 d d/f; cat d/f")).stdout == b"0\nkept\n"


async def test_neither_a_link_nor_an_archive_nor_a_state_leads_outside(tmp_path):
    for name in ("closed", "open"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(f"{name} text")
    client = PinfoldSandboxClient(Policy.parse(f"preset=agent\nexpose-rw={tmp_path}/open"))
    async with await client.create() as session:
        await session.exec(f"ln -s {tmp_path}/closed {tmp_path}/open .")
        assert (await session.read(Path("open/file"))).read() == b"open text"
        with pytest.raises(errors.WorkspaceArchiveReadError):
            await session.read(Path("closed/file"))
        with pytest.raises(errors.WorkspaceArchiveWriteError):
            await session.write(Path("closed/file"), io.BytesIO(b"changed"))
        assert b" text" not in (await session.persist_workspace()).read()

        await session.hydrate_workspace(archive_of(("harmless", tarfile.REGTYPE, "")))
        for place in (tmp_path / "closed", tmp_path / "open"):
            for members in (
                [(f"{place}/file", tarfile.REGTYPE, "")],
                [(f"../../../../..{place}/file", tarfile.REGTYPE, "")],
                [(f"to-{place.name}", tarfile.SYMTYPE, place), (f"to-{place.name}/file", tarfile.REGTYPE, "")],
                [("hard", tarfile.LNKTYPE, place / "file"), ("hard", tarfile.REGTYPE, "")],
            ):
                with pytest.raises(errors.WorkspaceArchiveWriteError):
                    await session.hydrate_workspace(archive_of(*members))
    forged = client.serialize_session_state(session.state)
    await client.delete(session)

    forged["manifest"]["root"] = str(tmp_path / "closed")
    async with await client.resume(client.deserialize_session_state(forged)) as other:
        assert (await other.exec("ls")).stdout == b""
    await client.delete(other)
    assert [path.read_text() for path in sorted(tmp_path.glob("*/*"))] == ["closed text", "open text"]


async def test_what_a_manifest_cannot_ask_for():
    for fields, reason in [({"root": "/app"}, "workspace="), ({"users": [User(name="other")]}, "one user")]:
        with pytest.raises(ValueError, match=reason):
            await PinfoldSandboxClient().create(manifest=Manifest(**fields))


async def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # Where the SDK keeps snapshots unless it is told otherwise.
    exec(*blocks("docs/backends.md", "python", "PinfoldSandboxClient"), page := {})
    model = ScriptedModel([[command("wc -l names.txt")], [assistant_message("Two.")]])
    assert await page["answer"]("How many lines?", model) == "Two."
    assert "2 names.txt" in str(model.calls[-1].input)
