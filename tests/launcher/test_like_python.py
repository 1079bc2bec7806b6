"""`pinfold run` takes Python's command line, and the program cannot tell the difference."""

import sys
import zipapp

import pytest

from support.project import PYTHON_SB

pytestmark = pytest.mark.kernel

POLICY = "python-import=*\nexpose-ro=.\nenv=LANG=${LANG}\n"
DESCRIBE = """\
import sys, __main__
print(sys.argv, sys.path, __name__, sys.executable, sys.prefix)
print(sorted(name for name in vars(__main__) if name.startswith("__")), vars(__main__) is globals())
print(globals().get("__file__"), __package__, __spec__ and __spec__.name)
print(sys.flags, sys.warnoptions, sys._xoptions, __debug__, sys.stdout.write_through, sys.stdout.encoding)
"""


def _both(project, *arguments, **keywords):
    project.write(".py-sandboxes", POLICY)
    results = project.pinfold("run", *arguments, **keywords), project.python(*arguments, **keywords)
    return [(result.returncode, result.stdout, result.stderr) for result in results]


@pytest.mark.parametrize(
    "arguments",
    [
        ["main.py"],
        ["main.py", "-c", "--policy", "x", "--expose-ro=/", "", "two words", "é"],
        ["package/tool.py"],
        ["link.py"],
        ["package"],
        ["app.pyz", "a"],
        ["-m", "main", "a"],
        ["-mpackage.tool"],
        ["-m", "package", "--help"],
        ["-c", DESCRIBE, "a", "-b"],
        ["-", "a"],
        [],
        ["--", "main.py"],
        ["-OO", "-B", "-u", "main.py"],
        ["-W", "error", "-Xutf8", "-bb", "main.py"],
        ["-Buc", DESCRIBE],
        ["-P", "main.py"],
        ["-I", "main.py", "a"],
        ["-E", "-m", "package.tool", "a"],
        ["-S", "-c", DESCRIBE],
        ["-Es", "-", "a"],
    ],
    ids=lambda arguments: " ".join(argument[:12].split("\n")[0] for argument in arguments),
)
def test_the_program_sees_what_it_sees_in_python(project, arguments):
    for name in ("main.py", "package/tool.py", "package/__main__.py"):
        project.write(name, DESCRIBE)
    (project / "link.py").symlink_to("package/tool.py")
    zipapp.create_archive(project / "package", project / "app.pyz")
    confined, plain = _both(project, *arguments, input=DESCRIBE)
    assert plain[0] == 0
    assert confined == plain


@pytest.mark.parametrize(
    "code",
    [
        "raise SystemExit(42)",
        "raise SystemExit('farewell')",
        "def inner():\n    1 / 0\ninner()",
        "def (",
        "import absent_module",
        "import json\njson.loads('{')",
        "open('absent')",
        "raise KeyboardInterrupt",
        "import atexit\natexit.register(print, 'at exit')",
        "import warnings\nwarnings.warn('old', DeprecationWarning)",
    ],
)
@pytest.mark.parametrize("options", [[], ["-I"]], ids=["", "isolated"])
def test_endings_and_tracebacks_are_pythons(project, code, options):
    project.write("main.py", code)
    confined, plain = _both(project, *options, "main.py")
    assert confined == plain


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"], ["-V"]], ids=" ".join)
def test_what_python_answers_by_itself(project, arguments):
    confined, plain = _both(project, *arguments)
    assert confined == plain


def test_the_traceback_of_a_denial_shows_only_the_program(project):
    project.write("secret", "x")
    result = project.run("def load():\n    open('secret')\nload()")
    frames = [line for line in result.stderr.splitlines() if line.startswith("  File ")]
    assert result.returncode == 1
    assert len(frames) == 2
    assert all("main.py" in frame for frame in frames)
    assert "expose-ro=./secret" in result.stderr


def test_standard_streams_are_the_callers_own(project, any_provider):
    project.prepare(
        "import sys\nsys.stdout.buffer.write(sys.stdin.buffer.read()[::-1])\nprint('warned', file=sys.stderr)",
        "python-import=sys",
        provider=any_provider,
    )
    data = bytes(range(256)) * 1000
    (project.root / "in").write_bytes(data)
    with open(project.root / "in") as stdin, open(project.root / "out", "w") as stdout:
        result = project.pinfold("run", "main.py", stdin=stdin, stdout=stdout)
    assert (result.returncode, result.stderr) == (0, "warned\n")
    assert (project.root / "out").read_bytes() == data[::-1]


def test_standard_streams_can_be_opened_by_name(project, any_provider):
    code = "print(open('/dev/stdin').read(), file=open('/dev/stdout', 'w'), flush=True)"
    assert project.run(code, provider=any_provider, input="piped").output == "piped"


def test_a_redirected_standard_stream_can_be_opened_by_name(project, any_provider):
    code = "print(open('/dev/stdin').read(), file=open('/dev/stdout', 'w'), flush=True)"
    with open(project.write("../in", "from a file")) as stdin, open(project.root / "out", "w") as stdout:
        result = project.run(code, provider=any_provider, stdin=stdin, stdout=stdout)
    assert (result.returncode, result.stderr) == (0, "")
    assert (project.root / "out").read_text() == "from a file\n"


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-"])
def test_a_closed_standard_stream_stays_closed(project, provider, closing):
    code = "import sys\nsys.exit([sys.stdin, sys.stdout, sys.stderr].index(None) + 10)"
    project.prepare(code, "python-import=sys", provider=provider)
    result = project.execute(["sh", "-c", f'exec "$@" {closing}', "sh", *project.command, "run", "main.py"])
    assert result.returncode == 10 + ["<&-", ">&-", "2>&-"].index(closing), repr(result)


def test_a_reader_that_leaves_breaks_the_pipe(project, any_provider):
    project.prepare("for _ in range(10**7):\n    print('y')", provider=any_provider)
    program = project.start([*project.command, "run", "main.py"])
    assert program.stdout.readline() == "y\n"
    program.stdout.close()
    assert program.wait(30) in (1, 120)
    assert "BrokenPipeError" in program.stderr.read()


@pytest.mark.parametrize("options", [[], ["-I"], ["-S"]], ids=str)
def test_a_child_python_is_guarded_again(project, any_provider, options):
    code = f"""
        import subprocess, sys
        for module in ("json", "csv"):
            command = [sys.executable, *{options}, "-c", f"import {{module}}"]
            child = subprocess.run(command, capture_output=True, env={{}})
            print(child.returncode, b"python-import=csv" in child.stderr)
    """
    result = project.run(code, "python-import=json, subprocess, sys\nexec=python", provider=any_provider)
    assert result.output == "0 False\n1 True"


def test_python_sb_serves_as_a_shebang(project):
    script = project.write("tools/tool", f"#!{PYTHON_SB}\nimport sys\nprint(sys.argv[1:])\nimport csv")
    script.chmod(0o755)
    project.write("tools/.py-sandboxes", "python-import=sys")
    result = project.execute([script, "--flag"])
    assert (result.returncode, result.stdout) == (1, "['--flag']\n")
    assert "python-import=csv" in result.stderr


def test_the_interpreter_is_the_one_that_pinfold_is_installed_in(project):
    result = project.run("import sys; print(sys.executable)", "python-import=sys", env={"PATH": "/nowhere"})
    assert result.output == sys.executable
