"""Corners of files and terminals."""

import stat
import sys

import pytest

from support.host import require


def test_no_file_is_left_that_runs_with_the_users_rights(one_box):
    code = """
        import contextlib, os
        os.close(os.open("control", os.O_CREAT, 0o755))
        with contextlib.suppress(OSError):
            os.close(os.open("out/made", os.O_CREAT, 0o6755))
        with contextlib.suppress(OSError):
            os.chmod("control", 0o6755)
    """
    one_box.write("out/other")
    assert one_box.run(code, "expose-rw=.\nexpose-rw=./out").returncode == 0
    assert (one_box / "control").exists()
    assert [path.name for path in one_box.folder.rglob("*") if path.stat().st_mode & stat.S_ISUID] == []


def test_errors_do_not_tell_what_exists_outside_a_view(one_box):
    one_box.provider = "unshare"
    code = """
        import os
        def ending(action, path):
            try:
                action(path)
            except OSError as error:
                return error.errno
        for action in (lambda path: os.chmod(path, 0o600), lambda path: os.execv(path, ["x"]), os.stat):
            print(ending(action, "../outside/secret.txt") == ending(action, "../outside/absent.txt"))
    """
    require("unshare")
    assert one_box.run(code).output.split() == ["True"] * 3


@pytest.mark.parametrize("provider", ["unshare", "bwrap"])
def test_a_view_mounts_only_writable_grants_for_writing(one_box, provider):
    require(provider)
    one_box.provider = provider
    one_box.write("data/a.txt", "")
    one_box.write("out/b.txt", "")
    code = """
        import os
        places = ["/", "data", os.__file__, "out", os.environ["TMPDIR"]]
        print(*[bool(os.statvfs(place).f_flag & os.ST_RDONLY) for place in places])
    """
    assert one_box.run(code, "expose-ro=data\nexpose-rw=out").output == "True True True False False"


def test_allowed_file_calls_end_as_in_plain_python(one_box):
    code = """
        import errno, os, tempfile
        os.chdir(tempfile.mkdtemp())
        held = os.open("file", os.O_CREAT | os.O_RDWR)
        os.link("file", "second")
        os.unlink("file")
        os.mkdir("folder")
        for attempt in (
            "os.fchmod(held, 0o600)",
            "os.mkdir('second/../new')",
            "os.rmdir('folder/..')",
            "os.rename('folder/.', 'moved')",
            "os.unlink('second/.')",
            "os.chmod('second/.', 0o600)",
            "os.symlink('', 'empty')",
        ):
            try:
                exec(attempt)
                print(attempt, "ok")
            except OSError as error:
                print(attempt, errno.errorcode[error.errno])
    """
    assert one_box.run(code).output.splitlines() == one_box.python("../main.py").output.splitlines()


def test_the_terminal_cannot_be_made_to_stop_another_job(one_box):
    """A read from the background has the kernel stop the reader's whole group, and any group can be joined."""
    shell = """
        import fcntl, os, pty, signal, subprocess, sys, termios
        _, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        job = subprocess.Popen(["sleep", "20"], process_group=0)
        run = subprocess.Popen([*sys.argv[1:], str(job.pid)], stdin=terminal)
        run.wait()
        print(os.waitpid(job.pid, os.WUNTRACED | os.WNOHANG)[0] != 0)
        job.kill()
    """
    code = """
        import contextlib, os, signal, sys, time
        signal.signal(signal.SIGTTIN, lambda *_: (time.sleep(0.2), os._exit(0)))
        with contextlib.suppress(OSError):
            os.setpgid(0, int(sys.argv[1]))
            os.read(0, 1)
    """
    box, script = one_box, one_box.write("../main.py", code)
    shell = box.write("../shell.py", shell)
    assert box.python(shell, sys.executable, script).output == "True"
    assert box.python(shell, *box.confined(script, "")).output == "False"


def test_a_name_that_was_opened_before_is_decided_anew_once_it_is_a_link(one_box):
    def relinked(target):
        return f"read('name'); os.symlink({target!r}, 'new'); os.rename('new', 'name'); read('name')"

    for target, outcome in (("other", "allowed"), (".env", "refused"), ("../outside/secret.txt", "refused")):
        files = {"name": "first", "other": "second", ".env": "secret"}
        (one_box / "name").unlink(missing_ok=True)
        one_box.check("expose-rw=.\nignore=.env", files=files, **{outcome: [relinked(target)]})


def test_a_lease_cannot_make_other_processes_wait_for_a_file(box):
    lease = "fcntl.fcntl(os.open('data/a.txt', os.O_RDONLY), fcntl.F_SETLEASE, fcntl.F_RDLCK)"
    delegation = "fcntl.fcntl(os.open('data/a.txt', os.O_RDONLY), 1040, bytes(8))"  # Few kernels have it yet.
    endings = box.check(
        "expose-ro=data", setup="import fcntl", files={"data/a.txt": "a"}, refused=[lease], unproven=[delegation]
    )
    assert endings[delegation] == "EPERM"
