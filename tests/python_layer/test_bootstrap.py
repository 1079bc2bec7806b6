import pytest

from pinfold._os.python_command import command, split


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
    from pinfold._os.python_command import BOOT_DIRECTORY

    result = project.python("-c", "print('ran')", env={"PYTHONPATH": BOOT_DIRECTORY, "PINFOLD_SESSION": "absent"})
    assert (result.returncode, result.stdout) == (125, "") and "cannot guard" in result.stderr


@pytest.mark.parametrize("options", ["-I", "-Ix"])
@pytest.mark.parametrize(
    "source",
    [b"x = '\0'", b"\x89", b"# \xff\nprint(1)", b"# coding: latin-1\nprint(ord('\xe9'))\n1 / 0", b"print(__file__)"],
    ids=["NUL", "not UTF-8", "not UTF-8 in a comment", "declared encoding", "plain"],
)
def test_a_script_is_decoded_as_the_interpreter_does(project, options, source):
    (project.root / "odd.py").write_bytes(b"#\n" + source + b"\n")
    arguments = options, project.root / "odd.py"
    confined, plain = project.pinfold("run", "--os-sandbox=subprocess", *arguments), project.python(*arguments)
    assert (confined.returncode, confined.stdout, confined.stderr) == (plain.returncode, plain.stdout, plain.stderr)


@pytest.mark.parametrize("name", ["show.pyc", "show"])
def test_a_compiled_script_has_its_own_loader(project, name):
    project.write("show.py", "print(type(__loader__).__name__)")
    project.python("-c", f"import py_compile; py_compile.compile('show.py', {name!r})")
    assert project.pinfold("run", "--os-sandbox=subprocess", "-I", name).output == "SourcelessFileLoader"


def test_a_program_that_runs_out_of_memory_ends(project):
    pytest.importorskip("_testcapi")
    code = "import _testcapi\n_testcapi.set_nomemory(0, 40)\nraise ValueError([1] * 9)"
    result = project.pinfold("run", "--os-sandbox=subprocess", "--python-import=*", "--limit-time=20s", "-Ic", code)
    assert result.returncode not in (0, 124)


def test_the_guards_load_without_cached_bytecode(run, project):
    """Each attempt to cache one of their own modules is then a refusal, in the middle of another."""
    code = "import helper\nprint(attempt(open, 'new', 'w'), attempt(__import__, 'json'))"
    project.write("helper.py")
    policy = f"python-import=helper\nenv=PYTHONPYCACHEPREFIX={project.root}/no-cache"
    assert run(code, policy).output == "RulePermissionError RuleModuleNotFoundError"
