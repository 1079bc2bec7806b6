"""`pinfold exec` stands in for any command, and `pinfold run --python` for another interpreter."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.host import cannot_run
from support.project import PINFOLD
from support.terminal import Terminal

pytestmark = pytest.mark.kernel

CONSOLE_SCRIPT = "import re\nimport sys\nfrom tool import main\nif __name__ == '__main__':\n    sys.exit(main())\n"
TOOL = """
    import sys

    def main():
        print(sys.prefix, sys.argv[1:], "pinfold" in sys.modules)
        try:
            open("key")
        except OSError as error:
            print(error.denial.suggestion)
"""


def script(project, name, text):
    path = project.write(name, text)
    path.chmod(0o755)
    return path


def environment(project, name="../env", python=sys._base_executable):
    """A virtual environment without Pinfold, with the module `tool`. Returns it and its site-packages."""
    path = Path(os.path.normpath(project / name))
    subprocess.run([python, "-m", "venv", "--without-pip", path], check=True)
    (packages,) = path.glob("lib/*/site-packages")
    project.write(packages / "tool.py", TOOL)
    project.write("key", "stand-in")
    return path, packages


def python_of(versions):
    """An interpreter of one of these minor versions, other than ours."""
    places = [*Path.home().glob(".pyenv/versions/*/bin"), Path("/usr/bin"), Path("/usr/local/bin")]
    found = [place / f"python3.{minor}" for minor in versions for place in places if minor != sys.version_info.minor]
    return next((path for path in found if path.exists()), None) or pytest.skip("this host has no such Python")


def compile_c(project, source, name, *options):
    if not shutil.which("cc"):
        cannot_run("no C compiler")
    file = project.write(name + ".c", source)
    subprocess.run(["cc", file, "-o", file.with_suffix(""), *options], check=True)
    return file.with_suffix("")


# Standing in


def test_a_binary_gets_its_arguments_streams_and_status_under_the_policy(project, provider):
    project.write("open.txt", "open\n")
    project.write("key", "stand-in\n")
    project.write(".py-sandboxes", f"expose-ro=./open.txt\nos-sandbox={provider}")
    result = project.pinfold("exec", "--audit-log", "log", "--", "cat", "-", "open.txt", "key", input="typed\n")
    assert (result.returncode, result.stdout) == (1, "typed\nopen\n")
    assert result.stderr.startswith("cat: key: ")
    assert "expose-ro=./key" in (project / "log").read_text()
    assert project.pinfold("exec", "--expose-ro=./key", "cat", "key").output == "stand-in"


def test_signals_reach_the_command_and_its_death_is_repeated(project):
    waiting = project.start([PINFOLD, "exec", "sh", "-c", "trap 'exit 7' USR1; echo ready; while :; do :; done"])
    assert waiting.stdout.readline() == "ready\n"
    waiting.send_signal(signal.SIGUSR1)
    assert project.finish(waiting).returncode == 7

    writing = project.start([PINFOLD, "exec", "yes"])
    writing.stdout.readline()
    writing.stdout.close()
    assert (writing.wait(20), writing.stderr.read()) == (-signal.SIGPIPE, "")


def test_a_command_has_the_terminal(project):
    with Terminal() as terminal:
        shell = "trap 'exit 7' INT; test -t 1 && read line </dev/tty && echo heard $line && read line"
        command = project.start([PINFOLD, "exec", "sh", "-c", shell], **terminal.controlling())
        terminal.type("you\n")
        terminal.expect("heard you")
        terminal.type("\x03")
        assert command.wait(30) == 7


def test_a_limit_ends_a_command(project):
    result = project.pinfold("exec", "--limit-time=0.2s", "sleep", "60")
    assert result.returncode == 124 and "limit-time" in result.stderr


@pytest.mark.parametrize("line", ["/bin/sh", " /bin/sh -eu", "/usr/bin/env sh", "/usr/bin/env -S sh -e -u"])
def test_a_script_starts_with_no_rule_and_may_start_nothing(project, line):
    script(project, "../bin/greet", f'#!{line}\necho "$0" "$@"\ncat /dev/null')
    path = f"{project.root}/bin:/usr/bin:/bin"
    result = project.pinfold("exec", "greet", "--help", "a b", "--policy=x", env={"PATH": path})
    assert result.stdout == f"{project.root}/bin/greet --help a b --policy=x\n"
    assert result.returncode in (126, 127)


def test_a_binary_gets_its_own_libraries_and_nothing_beside_them(project, provider):
    compile_c(project, "int answer(void) { return 42; }", "../app/lib/libanswer.so", "-shared", "-fPIC")
    project.write("../app/lib/secret", "stand-in")
    source = """
        #include <stdio.h>
        int answer(void);
        int main(int count, char **words) { printf("%d %d", answer(), fopen(words[1], "r") != 0); }
    """
    options = [f"-L{project.root}/app/lib", "-lanswer", "-Wl,-rpath,$ORIGIN/../lib"]
    command = [compile_c(project, source, "../app/bin/app", *options), project.root / "app/lib/secret"]
    assert project.execute(command).output == "42 1"
    assert project.pinfold("exec", f"--os-sandbox={provider}", *command).output == "42 0"


def test_an_npm_package_gets_its_node_modules_and_not_the_project(project):
    modules = project.root / "app/node_modules"
    project.write(modules / "helper/lib.sh", "echo helped")
    project.write("../app/.env", "echo stand-in")
    script(project, modules / "tool/cli", f"#!/bin/sh\n. {modules}/helper/lib.sh\n. {modules}/../.env")
    (modules / ".bin").mkdir()
    (modules / ".bin/tool").symlink_to("../tool/cli")
    assert project.execute([modules / ".bin/tool"]).stdout == "helped\nstand-in\n"
    assert project.pinfold("exec", modules / ".bin/tool").stdout == "helped\n"


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (None, 0, "no such file"),
        (b"#!/bin/sh\n", 0o644, "not executable"),
        (b"echo hello\n", 0o755, "format is unknown"),
        (b"", 0o755, "format is unknown"),
        (b"\x7fELF\2\1" + bytes(100), 0o755, "not that of a 64-bit program"),
        (b"#!/bin/sh\r\necho hello\r\n", 0o755, "CR LF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", 0o755, "byte-order mark"),
        (b"#!/usr/bin/env no-such-program\n", 0o755, "'no-such-program', which the #! line of './command' names"),
        (b"#!./command\n", 0o755, "without an end"),
    ],
)
def test_a_command_that_cannot_start_is_explained(project, content, mode, cause):
    if content is not None:
        (project / "command").write_bytes(content)
        (project / "command").chmod(mode)
    result = project.pinfold("exec", "./command")
    assert (result.returncode, result.stdout) == (125, "")
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_usage_errors(project):
    script(project, "here", "#!/bin/sh")
    script(project, "shim", "#!/bin/sh")
    for arguments, cause in [
        (["exec"], "needs a command"),
        (["exec", "here"], "did you mean './here'"),
        (["exec", "./"], "it is a directory"),
        (["exec", "-l", "ls"], "after its name"),
        (["run", "--python", ".", "-c", ""], "no virtual environment"),
        (["run", "--python", "./shim", "-c", ""], "it is a script"),
        (["run", "--python", "/bin/true", "-c", ""], "no CPython"),
    ]:
        result = project.pinfold(*arguments)
        assert result.returncode == 125 and cause in result.stderr, repr(result)


# Python


@pytest.mark.parametrize(
    "start",
    [
        "#!{}/bin/python\n",
        "#!{}/bin/python -I\n",
        "#!/bin/sh\n'''exec' \"{}/bin/python\" \"$0\" \"$@\"\n' '''\n",
        "#!/bin/sh\n'''exec' \"$(dirname -- \"$(realpath -- \"$0\")\")\"/'python' \"$0\" \"$@\"\n' '''\n",
    ],
    ids=["pip", "isolated", "long path", "relocatable"],
)
def test_a_console_script_of_another_environment_gets_the_python_layer(project, start):
    prefix, _ = environment(project)
    script(project, prefix / "bin/tool", start.format(prefix) + CONSOLE_SCRIPT)
    (project.root / "tool").symlink_to(prefix / "bin/tool")
    project.write(".py-sandboxes", "")
    assert project.pinfold("exec", project.root / "tool", "-x").output == f"{prefix} ['-x'] True\nexpose-ro=./key"


def test_another_version_in_a_writable_project(project, any_provider):
    prefix, packages = environment(project, ".venv", python_of(range(15, 10, -1)))
    project.write(packages / "project.pth", f"{project.folder}/src\n")
    project.write("src/editable.py")
    code = f"""
        import editable, ssl, sys
        print(sys.prefix, sys.version_info.minor != {sys.version_info.minor}, eval("1 + 1"))
        for action in (lambda: __import__("tool"), lambda: open("{packages}/tool.py", "w")):
            try:
                action()
            except Exception as error:
                print(error.denial.action)
    """
    policy = "expose-rw=.\npython-import=@stdlib, editable\neval-preset=agent"
    result = project.run(code, policy, provider=any_provider, options=["--python", ".venv"])
    assert result.output.split() == [str(prefix), "True", "2", "import", "write"]


def test_an_editable_install_elsewhere_gives_only_the_sources_of_allowed_modules(project):
    prefix, packages = environment(project)
    project.write(packages / "library.pth", f"{project.root}/library\n")
    project.write("../library/editable.py", "import os; print(os.access(__file__, os.R_OK))")
    secret = project.write("../library/.env", "stand-in")
    result = project.run(
        f"import editable; open('{secret}')", "python-import=editable, os", options=["--python", prefix]
    )
    assert result.stdout == "True\n" and "expose-ro=" in result.stderr


def test_a_script_that_starts_python_is_learned_and_the_python_is_guarded(project):
    prefix, _ = environment(project)
    project.write("main.py", "import sys, tool\nif sys.argv[1:]:\n    import ctypes\nprint('ran')")
    script(project, "start", '#!/bin/sh\npython main.py "$@"')
    activated = {"PATH": f"{prefix}/bin:/usr/bin:/bin"}
    assert project.pinfold("exec", "--learn", "./start", env=activated).output == "ran"
    assert str(prefix) not in (project / ".py-sandboxes").read_text()
    again = project.pinfold("exec", "./start", env=activated)
    assert (again.output, again.stderr) == ("ran", "")
    assert "python-import=ctypes" in project.pinfold("exec", "./start", "more", env=activated).stderr


def test_the_python_that_a_command_may_start_has_its_packages(project):
    command = ["--python-import=h11", "sh", "-c", f"{sys.executable} -c 'import h11; print(h11.__name__)'"]
    assert project.pinfold("exec", "--python-api=ALLOW:process-exec", *command).stdout == "h11\n"
    assert project.pinfold("exec", *command).stdout == ""


def test_rules_that_nothing_will_enforce_are_named(project):
    assert project.pinfold("exec", "true").stderr == ""
    assert "nothing enforces python-import" in project.pinfold("exec", "--python-import=json", "true").stderr
    assert "nothing enforces its files" in project.pinfold("exec", "--os-sandbox=subprocess", "true").stderr


def test_an_old_python_runs_under_the_kernel_alone_and_that_is_said(project):
    old = python_of(range(10, 6, -1))
    project.write("key", "stand-in")
    project.write(".py-sandboxes", f"python-import=sys\nexec={old}")
    for command in ([old, "-c"], ["sh", "-c", f'{old} -c "$0"']):
        result = project.pinfold("exec", *command, "import json; print('ran'); open('key')")
        assert result.stdout == "ran\n" and "PermissionError" in result.stderr
        assert result.stderr.count("too old for the Python layer, so nothing enforces python-import") == 1
    result = project.pinfold("run", "--python", old, "-c", "print('ran')")
    assert result.returncode == 125 and "3.11 or later" in result.stderr


def test_nothing_of_the_target_runs_outside_and_check_shows_its_needs(project):
    prefix, packages = environment(project)
    project.write(packages / "start.pth", f"import os; os.mkdir('{project.root}/ran')\n")
    tool = script(project, prefix / "bin/tool", f"#!{prefix}/bin/python\n{CONSOLE_SCRIPT}")
    report = json.loads(project.pinfold("check", "--json", "--", tool).output)
    granted = {path for each in report["always_granted"] if each["access"] == "read" for path in each["paths"]}
    assert {str(tool), str(packages)} <= granted
    project.pinfold("exec", tool)
    project.pinfold("run", "--python", prefix, "-c", "")
    assert not (project.root / "ran").exists()
    project.execute([tool])
    assert (project.root / "ran").exists()


# Files that an earlier run could have written


def reads(project, options, path, policy):
    project.write(".py-sandboxes", policy)
    code = f"try: print(len(open({str(path)!r}, 'rb').read()) > 0)\nexcept OSError: print(False)"
    return project.pinfold(*options, "-c", code).output == "True"


def test_links_and_settings_in_a_writable_environment_open_nothing(project):
    prefix, packages = environment(project, ".venv")
    secret = project.write("../private/lib/settings.py", "TOKEN = 'stand-in'")
    project.write(packages / "planted.pth", f"{secret.parent}\n")
    (prefix / "share").symlink_to(secret.parent)
    (prefix / "ssl").mkdir()
    (prefix / "ssl/cert.pem").symlink_to(secret)
    options, imports = ["run", "--python", ".venv"], "py-sandbox=false\npython-import=settings\n"
    assert not reads(project, options, secret, imports + "expose-rw=.")
    assert reads(project, options, secret, imports), "a .pth file that no run can write is believed"

    settings = (prefix / "pyvenv.cfg").read_text()
    (prefix / "pyvenv.cfg").write_text(f"{settings}home = {project.root}/private/bin\n")
    project.write(".py-sandboxes", "expose-rw=.")
    assert str(project.root / "private") not in project.pinfold("check", "--", prefix / "bin/python").output


def test_a_link_on_the_way_to_the_interpreter_is_not_trusted_for_that(project):
    prefix, _ = environment(project, ".venv")
    secret = project.write("../private/key", "stand-in")
    (project / "tool").symlink_to(secret.parent)
    detour = f"{project.folder}/tool/{os.path.relpath(os.path.realpath(sys.executable), secret.parent)}"
    (prefix / "bin/python").unlink()
    (prefix / "bin/python").symlink_to(detour)
    options, policy = ["run", "--python", ".venv"], "py-sandbox=false\nos-sandbox=landlock\nexec=./tool\n"
    assert not reads(project, options, secret, policy + "expose-rw=.")
    assert reads(project, options, secret, policy), "a link that no run can write is followed"


def test_python_means_the_target_and_a_rule_for_its_environment_opens_that(project):
    prefix, packages = environment(project, ".venv")
    code = f"""
        import subprocess
        subprocess.run(["python", "-c", "import sys; print(sys.prefix)"], check=True)
        open("{packages}/new.py", "w")
    """
    policy = "python-import=@stdlib\nexec=python\nexpose-rw=.\nexpose-rw=./.venv"
    assert project.run(code, policy, options=["--python", ".venv"]).output == str(prefix)


def test_a_forged_installation_is_refused(project):
    secret = project.write("../private/os.py", "TOKEN = 'stand-in'")
    name = f"python3.{sys.version_info.minor}"
    for directory in ("bin", "lib"):
        (project / "forged" / directory).mkdir(parents=True)
    shutil.copy(os.path.realpath(sys.executable), project / "forged/bin" / name)
    (project / "forged/lib" / name).symlink_to(secret.parent)
    result = project.pinfold("exec", "--expose-rw=.", f"forged/bin/{name}")
    assert result.returncode == 125 and "leads out of its installation" in result.stderr


def test_a_writable_script_cannot_choose_what_it_may_read(project):
    private = script(project, "../private/deploy", "#!/bin/sh\necho stand-in")
    secret = project.write("../private/secret.py", "print('stand-in')")
    script(project, "names-it", f"#!{private}")
    script(project, "passes-it", f"#!/usr/bin/env -S python {secret}")
    (project / "links-to-it").symlink_to(private)
    project.environment["PATH"] += f":{private.parent}"
    for command in ("./names-it", "./links-to-it"):
        assert project.pinfold("exec", command).output == "stand-in"
        result = project.pinfold("exec", "--expose-rw=.", command)
        assert (result.returncode, result.stdout) == (125, "") and "the policy lets" in result.stderr
    assert project.execute(["./passes-it"]).output == "stand-in"
    assert project.pinfold("exec", "--expose-rw=.", "./passes-it").stdout == ""


def test_a_writable_binary_cannot_choose_what_it_may_read(project):
    library = compile_c(project, "int answer(void) { return 42; }", "../private/libx.so", "-shared", "-fPIC")
    options = [f"-L{library.parent}", "-lx", f"-Wl,-rpath,{library.parent}"]
    compile_c(project, "int answer(void); int main(void) { return answer(); }", "app", *options)
    assert project.pinfold("exec", "./app").returncode == 42
    assert project.pinfold("exec", "--expose-rw=.", "./app").returncode == 127


def test_the_launchers_python_is_protected_and_its_packages_are_not_granted(project):
    packages = Path(pytest.__file__).parents[1]
    probe = 'echo > "$1/planted.pth" || echo protected; read line < "$0" || echo unreadable'
    arguments = ["sh", "-c", probe, pytest.__file__, packages]
    try:
        assert project.pinfold("exec", f"--expose-rw={packages}", *arguments).output == "protected"
    finally:
        (packages / "planted.pth").unlink(missing_ok=True)
    assert project.pinfold("exec", *arguments).output == "protected\nunreadable"
