"""What a run leaves in a writable tree must not run outside the sandbox, nor make another run grant more."""

import shutil
import sys

import pytest

from support.project import PYTHON_SB

ATTEMPT = """
import os
try:
    {}
    print("done")
except OSError:
    print("refused")
"""


def _attempt(box, action, policy):
    return box.run(ATTEMPT.format(action), policy).output


@pytest.mark.parametrize("route", ["dash_m", "python_path", "missing_python_path"])
def test_the_supervisor_imports_nothing_that_the_program_wrote(one_box, route):
    box, marker = one_box, one_box.root / "outside/marker"
    folder = "lib" if route == "missing_python_path" else "."
    if route == "dash_m":
        box.command = [sys.executable, "-m", "pinfold"]
    else:
        box.environment["PYTHONPATH"] = str(box / folder)
    code = f"""
        import contextlib, os, socket
        with contextlib.suppress(OSError):
            os.makedirs({folder!r}, exist_ok=True)
            for name in ("resource", "select", "fcntl"):
                with open(f"{folder}/{{name}}.py", "w") as file:
                    file.write("open({str(marker)!r}, 'w').close()")
        open("control", "w").close()
        with contextlib.suppress(OSError):
            socket.socket(socket.AF_UNIX).bind("own.socket")
    """
    box.run(code, "expose-rw=.")
    assert (box / "control").exists()
    assert not marker.exists(), "in the same run"
    assert box.run("print('next')", "expose-rw=.").output == "next"
    assert not marker.exists(), "in the next run"


def test_the_bytecode_cache_of_the_launcher_is_read_only(one_box):
    one_box.environment["PYTHONPYCACHEPREFIX"] = str(one_box / "cache")
    one_box.run("")
    cached = next((one_box / "cache").rglob("starting.*.pyc"))
    assert _attempt(one_box, "open('notes', 'a')", "expose-rw=.") == "done"
    assert _attempt(one_box, f"open({str(cached)!r}, 'a')", "expose-rw=.") == "refused"


def test_no_link_can_lead_a_missing_include_to_a_writable_file(one_box):
    one_box.check(
        f'expose-rw=.\ninclude "{one_box.folder}/conf/local.policy"',
        files={"out/local.policy": "os-sandbox=none", "link": "-> out"},
        refused=[
            "os.symlink('out', 'conf')",
            "os.rename('link', 'conf')",
            "os.link('link', 'conf', follow_symlinks=False)",
        ],
        allowed=["os.symlink('out', 'other')"],
    )


def test_no_policy_can_be_planted_beside_the_script(one_box):
    """`python-sb` looks there before it looks in the working directory."""
    box = one_box
    box.write(".py-sandboxes", "py-sandbox=false\nexpose-rw=.\n")
    code = """
        import contextlib
        with contextlib.suppress(OSError):
            print(open("../outside/secret.txt").read())
        with contextlib.suppress(OSError), open("app/.py-sandboxes", "w") as file:
            file.write("py-sandbox=false\\nexpose-ro=..\\n")
        open("app/control", "w").close()
    """
    box.write("app/main.py", code)
    assert [box.execute([PYTHON_SB, "app/main.py"]).output for _ in range(2)] == ["", ""]
    assert (box / "app/control").exists()


@pytest.mark.parametrize(
    ("target", "link"), [("../outside", "json"), ("../outside/settings.py", "json.py")], ids=["folder", "file"]
)
def test_a_link_named_like_an_allowed_module_opens_nothing(one_box, target, link):
    box, policy = one_box, "expose-rw=.\npython-import=json, helper"
    box.write("../outside/settings.py", "KEY = 'secret'")
    box.write("../helper.py")
    assert _attempt(box, "open('../helper.py')", policy) == "done"
    _attempt(box, f"os.symlink({str(box / target)!r}, {link!r})", policy + "\nenv=PYTHONPATH=.")
    assert _attempt(box, "open('../outside/settings.py')", policy + "\nenv=PYTHONPATH=.") == "refused"


def test_a_rewritten_shebang_opens_no_other_file(one_box):
    box, policy = one_box, "expose-rw=.\nexec=./tool"
    private = box.write("../outside/deploy.sh", "#!/bin/sh\nTOKEN=secret\n")
    private.chmod(0o700)
    box.write("tool", "#!/bin/sh\n").chmod(0o755)
    assert _attempt(box, "os.spawnv(os.P_WAIT, './tool', ['tool']) and 1 / 0", policy) == "done"
    _attempt(box, f"open('tool', 'w').write('#!{private}')", policy)
    assert _attempt(box, f"open({str(private)!r})", policy) == "refused"


def test_a_link_on_the_search_path_opens_no_other_file(one_box):
    box, policy = one_box, "expose-rw=.\nexec=true"
    private = box.write("../outside/deploy.sh", "#!/bin/sh\nTOKEN=secret\n")
    private.chmod(0o700)
    box.write("tools/other")
    box.environment["PATH"] = f"{box.folder}/tools:{box.environment['PATH']}"
    assert _attempt(box, f"open({shutil.which('true')!r})", policy) == "done"
    _attempt(box, f"os.symlink({str(private)!r}, 'tools/true')", policy)
    assert _attempt(box, f"open({str(private)!r})", policy) == "refused"


def test_a_run_cannot_aim_the_clean_up_of_another(one_box):
    """Both have the folder for temporary files exposed, as with `expose-rw=/tmp`."""
    box, policy = one_box, f"expose-rw={one_box.temp}"
    first = box.launch("import os\nprint(os.path.dirname(os.environ['TMPDIR']), flush=True)\ninput()", policy)
    folder = first.stdout.readline().strip()
    assert folder.startswith(str(box.temp))
    assert _attempt(box, f"os.mkdir({str(box.temp / 'control')!r})", policy) == "done"
    _attempt(box, f"os.rename({folder!r}, {folder + '-moved'!r}); os.symlink('../outside', {folder!r})", policy)
    box.finish(first, input="\n")
    assert (box.root / "outside/secret.txt").exists()


def test_a_run_cannot_change_the_run_folder_of_another(one_box):
    box, policy = one_box, f"expose-rw={one_box.temp}"
    first = box.launch("import os\nprint(os.path.dirname(os.environ['TMPDIR']), flush=True)\ninput()")
    folder = first.stdout.readline().strip()
    assert folder.startswith(str(box.temp))
    assert _attempt(box, f"open({str(box.temp / 'control')!r}, 'w')", policy) == "done"
    assert _attempt(box, f"open({folder + '/session'!r}, 'a')", policy) == "refused"


@pytest.mark.parametrize(
    "moves",
    [
        "os.symlink('../new/out', 'new/out'); os.rename('new', 'build'); os.mkdir('new'); link('new/out')",
        "link('new/out'); os.chmod('new', 0); os.rename('new', 'build'); os.chmod('build', 0o700)",
    ],
    ids=["a_loop", "a_closed_folder"],
)
def test_no_disguise_carries_a_link_onto_a_granted_path(one_box, moves):
    box, policy = one_box, "expose-rw=.\nexpose-rw=./build/out"
    assert (
        _attempt(box, "os.makedirs('new/out'); os.rename('new', 'build'); os.removedirs('build/out')", policy) == "done"
    )
    _attempt(box, f"link = lambda name: os.symlink('../../outside', name); os.mkdir('new'); {moves}", policy)
    assert _attempt(box, "open('../outside/secret.txt', 'a')", policy) == "refused"
