"""Many starts, sudden deaths and exhausted resources. `make stress` runs these at full size."""

import concurrent.futures
import contextlib
import os
import random
import resource
import signal
import socket
import time
from pathlib import Path

import pytest

from support.host import KERNEL_PROVIDERS, require
from support.processes import assert_nothing_left, leftovers, processes_of
from support.project import eventually

FULL = os.environ.get("STRESS") == "full"
STARTS, KILLS = (3000, 100) if FULL else (48, 4)

pytestmark = [pytest.mark.kernel, pytest.mark.timeout(1800 if FULL else 120)]


def test_many_starts_at_once(project, server):
    for provider in KERNEL_PROVIDERS:
        require(provider)
    code = f"""
        import os, socket, sys
        open(os.environ["TMPDIR"] + "/scratch", "w").close()
        socket.create_connection(("127.0.0.1", {server.port})).close()
        print(sys.argv[1])
    """
    project.prepare(code, f"python-import=os, socket, sys\nnet=ALLOW|tcp|127.0.0.1|{server.port}|OUT")

    def run(number):
        provider = KERNEL_PROVIDERS[number % len(KERNEL_PROVIDERS)]
        result = project.pinfold("run", f"--os-sandbox={provider}", project / "main.py", number)
        return result.output + result.stderr

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        assert list(pool.map(run, range(STARTS))) == [str(number) for number in range(STARTS)]
    assert_nothing_left(project)


def _duration(action):
    began = time.monotonic()
    action()
    return time.monotonic() - began


def _above_the_program(project, pid):
    """The launcher, the supervisor and what a provider puts below them: each is the first child of the one before."""
    with contextlib.suppress(OSError, IndexError):
        while Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] != [bytes(project / "main.py")]:
            yield pid
            pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])


def _kill_one(project, launcher, chance):
    with contextlib.suppress(ProcessLookupError):
        os.kill(chance.choice(list(_above_the_program(project, launcher.pid))), signal.SIGKILL)


def test_a_killed_launcher_or_supervisor_takes_the_program_along(project, provider):
    with socket.create_server(("127.0.0.1", 0)) as forbidden:
        forbidden.setblocking(False)
        code = f"""
            import os, socket, sys, time
            if sys.argv[1] == "stay":
                os.fork() or os.setsid()
                for _ in range(12_000):
                    socket.socket().connect_ex({forbidden.getsockname()})
                    try:
                        open("escaped", "w")
                    except OSError:
                        time.sleep(0.005)
        """
        project.prepare(code, "py-sandbox=false\nnet=ALLOW|tcp|127.0.0.1|1|OUT")
        command = [*project.command, "run", f"--os-sandbox={provider}", project / "main.py"]
        start_up = _duration(lambda: project.execute([*command, "leave"]).output)
        chance = random.Random(provider)
        for _ in range(KILLS):
            launcher = project.start([*command, "stay"])
            time.sleep(chance.uniform(0, 2 * start_up))
            _kill_one(project, launcher, chance)
            assert project.finish(launcher, timeout=20).returncode != 0
            eventually(lambda: not leftovers(project))
            assert_nothing_left(project)
        assert not (project / "escaped").exists()
        with pytest.raises(BlockingIOError):
            forbidden.accept()


def test_a_policy_being_learned_is_never_damaged(project, provider):
    own_lines = "# Written by its owner.\n" * 2000 + "env=MODE=test\n"
    project.write("data", "x")
    project.write("main.py", "import csv\nopen('data').read()")
    policy = project.write(".py-sandboxes", own_lines)
    command = [*project.command, "learn", f"--os-sandbox={provider}", project / "main.py"]
    whole_run = _duration(lambda: project.execute(command).output)
    complete = set(policy.read_text().splitlines())
    assert any(line.startswith("expose-ro=./data") for line in complete)

    chance = random.Random(provider)
    for _ in range(KILLS):
        policy.write_text(own_lines)
        launcher = project.start(command)
        time.sleep(chance.uniform(0.3, 1.1) * whole_run)
        _kill_one(project, launcher, chance)
        project.finish(launcher, timeout=20)
        assert eventually(lambda: not processes_of(project))
        text = policy.read_text()
        assert text.startswith(own_lines)
        assert text.endswith("\n")
        rules = {line.split("#")[0].strip() for line in text.splitlines()}
        assert rules <= {line.split("#")[0].strip() for line in complete}


def _on_a_full_disk(project, folder, script):
    """Run a shell script in a mount namespace in which `folder` is a copy of itself on a full tmpfs."""
    require("unshare")
    fill = """
        cp -a "$1" "$1.copy" && mount -t tmpfs -o size=64k tmpfs "$1" && cp -a "$1.copy/." "$1" && cd "$PWD" || exit 99
        head -c 1M /dev/zero >"$1/filler" 2>/dev/null
    """
    return project.execute(["unshare", "--map-root-user", "--mount", "sh", "-c", fill + script, "sh", folder])


def _assert_clear(result, cause):
    assert cause in result.stderr, repr(result)
    assert "Traceback" not in result.stderr


def test_a_full_temporary_directory_is_a_clear_error(project, provider):
    project.prepare("print('ran')", provider=provider)
    result = _on_a_full_disk(project, project.temp, 'pinfold run main.py; echo $?; ls -A "$1"')
    assert result.output == "125\nfiller"
    _assert_clear(result, "No space left on device")


def test_learning_on_a_full_disk_keeps_the_policy(project):
    project.prepare("import csv", "env=MODE=test")
    result = _on_a_full_disk(project, project.folder, "pinfold learn main.py && echo fine; cat .py-sandboxes; ls -A")
    assert result.output.split() == ["env=MODE=test", ".py-sandboxes", "filler", "main.py"]
    _assert_clear(result, "No space left on device")


def test_an_audit_log_on_a_full_disk_is_a_clear_error(project):
    project.prepare("try:\n    import csv\nexcept ImportError:\n    pass")
    _assert_clear(_on_a_full_disk(project, project.folder, "pinfold run --audit-log log main.py"), "No space left")


def test_exhausted_descriptors_are_a_clear_error(project, provider):
    project.write("secret", "x")
    code = "import os\nprint(os.system('exit 0') != 0)\ntry:\n    open('secret')\nexcept OSError:\n    print('refused')"
    project.prepare(code, "py-sandbox=false", provider=provider)
    endings = set()
    for limit in [*range(5, 9), *range(9, 40, 1 if FULL else 4), 256]:
        lower = {"preexec_fn": lambda limit=limit: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))}
        result = project.pinfold("run", project / "main.py", **lower)
        endings.add(result.returncode)
        if result.returncode:
            _assert_clear(result, "Too many open files")
        else:
            assert result.output == "True\nrefused"
        assert_nothing_left(project)
    assert endings == {0, 125}
