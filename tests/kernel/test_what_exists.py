"""A refusal does not pass for absence, and a path that the host replaces is seen in its new state."""

import json
import os
import shutil

import pytest

from support.host import require

pytestmark = pytest.mark.kernel

LOOK = """
    import os, sys
    for path in sys.argv[1:]:
        try:
            os.listdir(path) if os.path.isdir(path) else open(path).close()
            print(os.path.exists(path), "opened")
        except OSError as error:
            print(os.path.exists(path), type(error).__name__)
"""
NEARBY = ["deep/er/file.txt", "deep", "../policies/deep/other.txt", "../shared/beside.txt", "../shared/sub"]


@pytest.fixture
def scattered(one_box):
    """A project, its policy and an exposed file, each in a tree of its own."""
    require("unshare")
    for path in (NEARBY[0], *NEARBY[2:4], "../shared/sub/x", "../shared/exposed.txt", "helper.py"):
        one_box.write(path)
    one_box.write("main.py", LOOK)
    one_box.write("../policies/policy", "py-sandbox=false\nexpose-ro=../shared/exposed.txt\npython-import=helper")
    return lambda *options, paths: one_box.pinfold("run", "--policy=../policies/policy", *options, "main.py", *paths)


@pytest.mark.parametrize("host", [None, "docker"])
def test_auto_shows_the_same_nearby_on_every_host_and_opens_none_of_it(one_box, scattered, host):
    if host:
        one_box.imitate(host)
    lines = scattered(paths=[*NEARBY, "absent", "../shared/exposed.txt"]).output.splitlines()
    assert lines == [*["True PermissionError"] * len(NEARBY), "False FileNotFoundError", "True opened"]


def test_auto_keeps_all_else_out_of_sight(scattered):
    assert scattered(paths=["../outside/secret.txt"]).output == "False FileNotFoundError"
    assert scattered("--os-sandbox=landlock", paths=["../outside/secret.txt"]).output == "True PermissionError"


@pytest.mark.parametrize("provider", ["unshare", "bwrap"])
def test_the_audit_log_says_what_a_namespace_hid_from_a_child_program(one_box, provider):
    require(provider)
    one_box.provider = provider
    one_box.write("kept.txt")
    code = "import os; os.system('test -e kept.txt || echo hidden; test -e absent.txt')"
    log = one_box.root / "log"
    command = one_box.confined(one_box.write("../main.py", code), "exec=sh")
    assert one_box.execute([*command[:-1], "--audit-log", log, command[-1]]).output == "hidden"
    (line,) = map(json.loads, log.read_text().splitlines())
    assert (line["target"], line["suggestion"]) == (str(one_box / "kept.txt"), "expose-ro=./kept.txt")
    assert "it exists" in line["reason"]


def publish(box, text):
    os.replace(box.write("next.txt", text), box / "ro.txt")
    box.write("next/a.txt", text)
    shutil.rmtree(box / "published", ignore_errors=True)
    os.rename(box / "next", box / "published")


def test_a_path_that_the_host_replaces_is_read_in_its_new_state(box):
    code = """
        import sys
        while sys.stdin.readline():
            print(*(open(path).read() for path in ("ro.txt", "published/a.txt")), flush=True)
    """
    publish(box, "old")
    process = box.launch(code, "expose-ro=./ro.txt\nexpose-ro=./published")
    print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "old old\n"
    publish(box, "new")
    assert box.finish(process, input="\n").output == "new new"


def test_a_replaced_writable_directory_that_cannot_be_followed_is_reported(one_box):
    require("unshare")
    one_box.write("out/a.txt")
    one_box.write("main.py", "print('ready', flush=True); input(); open('out/b.txt', 'w')")
    for options, status in (([], 1), (["--audit-log=/dev/null"], 0)):
        process = one_box.start([*one_box.command, "run", "--expose-rw=out", *options, "main.py"])
        assert process.stdout.readline() == "ready\n"
        os.rename(one_box / "out", one_box / f"old{status}")
        os.mkdir(one_box / "out")
        result = one_box.finish(process, input="\n")
        assert (result.returncode, "was replaced during the run" in result.stderr) == (status, bool(status))


def test_removing_and_renaming_that_are_not_trapped_stay_inside_the_policy(one_box):
    """Landlock alone decides them here. The calls go through libc, past the Python layer."""
    require("unshare")
    for name in ("kept.txt", "data/read-only.txt"):
        one_box.write(name, "kept")
    code = """
        import ctypes, os
        libc, temporary = ctypes.CDLL(None), os.environb[b"TMPDIR"]
        open(temporary + b"/own", "w").close()
        os.mkdir(temporary + b"/sub")
        for path in (b"kept.txt", b"data/read-only.txt", temporary + b"/../session", temporary + b"/../reports"):
            print(libc.unlink(path), libc.rename(path, temporary + b"/x"), libc.link(path, temporary + b"/x"),
                  libc.rename(temporary + b"/own", path))
        print(libc.link(temporary + b"/own", temporary + b"/sub/a"),
              libc.rename(temporary + b"/sub", temporary + b"/b"), libc.unlink(temporary + b"/own"))
    """
    one_box.prepare(code, "python-import=ctypes, os\npython-api=ALLOW:native\nexpose-ro=./data")
    assert one_box.pinfold("run", "main.py").output.splitlines() == [*["-1 -1 -1 -1"] * 4, "0 0 0"]
    assert (one_box / "kept.txt").read_text() == (one_box / "data/read-only.txt").read_text() == "kept"
