"""Corners of files and terminals."""

import stat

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
