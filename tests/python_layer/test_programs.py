"""exec= rules, and child interpreters."""

import tempfile

import pytest

EVERY_IMPORT = "python-import=*\n"


def test_an_exec_rule_allows_its_program_by_any_api_and_no_other(run, any_provider):
    code = """
        import os, subprocess
        for name in ("true", "false"):
            print(attempt(subprocess.run, [name]), attempt(subprocess.run, ["./" + name], cwd="/usr/bin"))
            print(attempt(lambda: os.waitpid(os.posix_spawnp(name, [name], {}), 0)))
        print(attempt(os.system, "true"), attempt(os.fork), attempt(os.execv, "/usr/bin/false", ["false"]), flush=True)
        os.execvp("true", ["true"])
    """
    result = run(code, EVERY_IMPORT + "exec=true", provider=any_provider)
    assert result.output.split() == ["ok"] * 3 + ["RuleApiPermissionError"] * 6


@pytest.mark.parametrize(
    ("code", "suggestion"),
    [("subprocess.run(['true'])", "exec=true"), ("os.system('true')", "python-api=ALLOW:os.system")],
)
def test_the_suggested_rule_is_enough(run, any_provider, code, suggestion):
    code = f"import os, subprocess\n{code}"
    assert run(code, EVERY_IMPORT, provider=any_provider).stderr.endswith(f"to allow it, add: {suggestion}\n")
    assert run(code, EVERY_IMPORT + suggestion, provider=any_provider).returncode == 0


def test_a_deny_rule_beats_an_exec_rule(run):
    result = run(
        "import subprocess\nsubprocess.run(['true'])", EVERY_IMPORT + "exec=true\npython-api=DENY:process-exec"
    )
    assert "denied by 'python-api=DENY:process-exec'" in result.stderr


def test_a_missing_program_is_missing_and_a_slow_one_can_be_stopped(run, any_provider):
    code = """
        import subprocess
        try:
            subprocess.run(["no-such-program"])
        except FileNotFoundError:
            print(attempt(subprocess.run, ["sleep", "20"], timeout=0.05))
    """
    assert run(code, EVERY_IMPORT + "exec=sleep", provider=any_provider).output == "TimeoutExpired"


CHILD = "import os, sys\ntry:\n    os.umask(0o22)\nexcept OSError as error:\n    print(type(error).__name__)\n"


def test_a_child_python_is_guarded_again(run, project, any_provider):
    project.write("child.py", CHILD)
    code = """
        import os, subprocess, sys
        python = sys.executable
        for option in ("-u", "-I", "-E", "-S"):
            subprocess.run([python, option, "child.py"], env={})
        subprocess.run(f"{python} child.py", shell=True, env={"PYTHONPATH": "elsewhere"})
        os.waitpid(os.posix_spawn(python, [python, "-I", "child.py"], {}), 0)
        os.environ["PYTHONPATH"] = "elsewhere"
        os.system(f"{python} child.py")
        os.environ.clear()
        os.unsetenv("PINFOLD_SESSION")
        os.system(f"{python} child.py")
        os.execve(python, [python, "child.py"], {})
    """
    result = run(code, EVERY_IMPORT + "expose-ro=child.py\nexec=python, sh", provider=any_provider)
    assert result.output.split() == ["RuleApiPermissionError"] * 9


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_multiprocessing_children_are_guarded_and_need_no_import_rule(run, any_provider, method):
    code = f"""
        import multiprocessing
        def child():
            print(attempt(__import__, "json"), attempt(open, "x", "w"))
        if __name__ == "__main__":
            process = multiprocessing.get_context({method!r}).Process(target=child)
            process.start(), process.join()
    """
    policy = "python-import=multiprocessing\npython-api=ALLOW:multiprocessing.Process.start\nexec=python"
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # The fork server's socket must fit in 108 bytes.
        result = run(code, policy, provider=any_provider, env={"TMPDIR": short})
    assert result.output == "RuleModuleNotFoundError RulePermissionError", result
