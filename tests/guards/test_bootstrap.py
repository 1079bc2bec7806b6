import pytest

from pinfold._bootstrap import command, split


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", ([], "prompt", "", [])),
        ("-u a.py -c x", (["-u"], "script", "a.py", ["-c", "x"])),
        ("-uIc code a", (["-uI"], "command", "code", ["a"])),
        ("-mjson.tool -h", ([], "module", "json.tool", ["-h"])),
        ("-W ignore -Xdev -BX utf8 - a", (["-W", "ignore", "-Xdev", "-BX", "utf8"], "stdin", "", ["a"])),
        ("--check-hash-based-pycs never -- -a.py", (["--check-hash-based-pycs", "never"], "script", "-a.py", [])),
        ("-c", (["-c"], "prompt", "", [])),
    ],
)
def test_split(line, expected):
    assert split(line.split()) == expected


@pytest.mark.parametrize("line", ["a.py -I", "-W Ignore a.py", "-XImporttime a.py", "-c -E", "-W -S a.py", "-Ic"])
def test_a_command_that_reaches_sitecustomize_is_left_alone(line):
    assert command(line.split(), "/run") == line.split()


SHOW = """\
import sys
print(sys.argv, sys.path[:2], sys.orig_argv[1:], sys.flags, __name__, globals().get("__file__"))
print(sorted(name for name in globals() if not name.startswith("__")), __spec__ and __spec__.name)
1 / 0
"""


@pytest.mark.parametrize(
    "arguments",
    [["-I", "show.py"], ["-E", "-m", "show"], ["-S", "show.py"], ["-Ic", SHOW], ["-E", "-"], ["-E", "app"]],
    ids=["script", "module", "no site", "command", "stdin", "folder"],
)
def test_the_bootstrap_imitates_the_interpreter(project, arguments):
    project.write("show.py", SHOW)
    project.write("app/__main__.py", SHOW)
    project.write(".py-sandboxes", "os-sandbox=subprocess\npython-import=sys\nexpose-ro=.\nenv=LANG=${LANG}")
    confined = project.pinfold("run", *arguments, "a", input=SHOW)
    plain = project.python(*arguments, "a", input=SHOW)

    def frames(result):
        return [line for line in result.stderr.splitlines() if not line.startswith("    ")]

    assert (confined.returncode, confined.stdout, frames(confined)) == (1, plain.stdout, frames(plain))


def test_a_real_sitecustomize_still_runs(run, project):
    project.write("hooks/sitecustomize.py", "print('customised')")
    code = "import os, sitecustomize\nprint(os.environ['PYTHONPATH'], os.path.relpath(sitecustomize.__file__))"
    result = run(code, "python-import=*\nexpose-ro=hooks\nenv=PYTHONPATH=hooks")
    assert result.output == "customised\nhooks hooks/sitecustomize.py"


def test_an_interpreter_that_cannot_join_runs_nothing(project):
    from pinfold._bootstrap import BOOT_DIRECTORY

    result = project.python("-c", "print('ran')", env={"PYTHONPATH": BOOT_DIRECTORY, "PINFOLD_SESSION": "absent"})
    assert (result.returncode, result.stdout) == (125, "") and "cannot guard" in result.stderr
