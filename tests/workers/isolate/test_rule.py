"""The rule `isolate=`: an unchanged program under `pinfold run`, and what `check`, `diff` and `learn` make of it."""

import json
import shutil

import pytest

from support.manual import ROOT, follow
from support.processes import assert_nothing_left

pytestmark = pytest.mark.kernel


def test_each_way_to_import_gives_the_stand_in(project, with_parser, provider):
    project.write("library.py", "import parser\ndef words(text): return parser.parse(text)")
    code = """
        import importlib, library, parser.extra
        from parser import Document, Error, parse
        from parser.extra import *
        print(parse("a b"), list(Document("c d")), library.words("e"), NAME, parser.extra.NAME)
        print(importlib.import_module("parser") is parser, parser.imported_in)
        try:
            parse("")
        except Error as error:
            print(error, isinstance(error, ValueError))
        attempt(importlib.import_module, "parser.missing")
    """
    rules = "python-import=importlib, library\nenv=WHERE=program"
    result = with_parser(code, rules, "env=WHERE=package", provider=provider)
    assert result.output.splitlines() == [
        "['a', 'b'] ['c', 'd'] ['e'] extra extra",
        "True package",
        "empty True",
        "ModuleNotFoundError",
    ]
    assert result.stderr == ""
    assert_nothing_left(project)


@pytest.mark.parametrize("python_layer", ["true", pytest.param("false", marks=pytest.mark.slow)])
def test_the_program_and_the_package_each_have_only_their_own_rights(project, with_parser, server, python_layer):
    project.write("ours.txt", "ours")
    project.write("theirs.txt", "theirs")
    code = f"""
        import os, parser, socket
        for read in (lambda path: open(path).read(), parser.read):
            attempt(read, "ours.txt")
            attempt(read, "theirs.txt")
        for variable in (os.environ.get, parser.variable):
            print(variable("OURS"), variable("THEIRS"))
        attempt(lambda: socket.create_connection(("127.0.0.1", {server.port})).close())
        attempt(parser.connect, {server.port})
    """
    layer = f"py-sandbox={python_layer}\n"
    rules = (
        f"python-import=os, socket\nexpose-ro=./ours.txt\nenv=OURS=${{OURS}}\nnet=ALLOW|tcp|127.0.0.1|{server.port}|OUT"
    )
    result = with_parser(
        code, layer + rules, layer + "expose-ro=./theirs.txt\nenv=THEIRS=${THEIRS}", env={"OURS": "1", "THEIRS": "2"}
    )
    lines = ["refused" if line.endswith("Error") else line for line in result.output.splitlines()]
    assert lines == ["ours", "refused", "refused", "theirs", "1 None", "None 2", "None", "refused"]


def test_the_native_code_of_a_package_is_not_loaded_into_the_program(project):
    code = "import yaml; print(yaml.load('[1]', yaml.CSafeLoader), '_yaml' in open('/proc/self/maps').read())"
    assert project.run(code, "isolate=yaml").output == "[1] False"
    assert project.run(code, "python-import=yaml").output == "[1] True"


def test_a_refusal_of_the_package_says_which_file_the_rule_belongs_in(project, with_parser):
    project.write("a.txt")
    result = with_parser("import parser; parser.read('a.txt')", "expose-ro=./a.txt")
    assert "to allow it, add: expose-ro=./a.txt" in result.stderr
    assert f"so its rules go in {project / 'parser.policy'}" in result.stderr


def test_a_callback_is_judged_as_the_programs_own_call(project, with_parser):
    project.write("parser/calling.py", "def call(function): return function('1 + 1', {})")
    code = "from parser.calling import call; attempt(call, eval)"
    assert with_parser(code).output.endswith("Error")
    assert with_parser(code, "python-api=ALLOW:builtins.eval").output == "2"


def test_after_a_crash_or_a_hang_the_next_call_works(with_parser):
    code = """
        from parser import Document, crash, hang, parse
        for fault in (crash, hang):
            document = Document("a")
            attempt(fault)
            attempt(list, document)
            print(parse("b"))
    """
    assert with_parser(code, package_rules="limit-time=1s").output.split() == [
        *("SandBoxCrashError", "SandBoxCrashError", "['b']"),
        *("SandBoxTimeoutError", "SandBoxCrashError", "['b']"),
    ]


@pytest.mark.slow
def test_threads_and_child_processes_can_use_the_package(project, with_parser):
    code = """
        import concurrent.futures as futures, multiprocessing, parser
        def words(text):
            return parser.parse(text)
        if __name__ == "__main__":
            print(list(futures.ThreadPoolExecutor(3).map(words, "abc")))
            for method in ("fork", "spawn"):
                with futures.ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
                    print(list(pool.map(words, "abc")))
    """
    result = with_parser(
        code, "python-import=@stdlib\npython-api=ALLOW:threads, process-control, process-exec, deserialization"
    )
    assert result.output.splitlines() == ["[['a'], ['b'], ['c']]"] * 3
    assert_nothing_left(project)


@pytest.mark.slow
def test_an_environment_without_pinfold_can_isolate(project, with_parser):
    assert project.python("-m", "venv", "--without-pip", "../other").returncode == 0
    code = "import parser, sys; print(parser.imported_in, parser.run('os.sys.prefix') == sys.prefix)"
    rules = "env=WHERE=package\npython-api=ALLOW:dynamic-code"
    assert with_parser(code, "python-import=sys", rules, options=["--python", "../other"]).output == "package True"
    assert project.pinfold("exec", "../other/bin/python", "main.py").output == "package True"


@pytest.mark.slow
def test_the_programs_limits_hold_for_the_package(project, with_parser):
    code, rules = "import parser; attempt(parser.run, 'len(bytearray(300 << 20))')", "python-api=ALLOW:dynamic-code\n"
    assert with_parser(code, "limit-memory=1GB", rules).output == str(300 << 20)
    assert with_parser(code, "limit-memory=1GB", rules + "limit-memory=200MB").output.endswith("Error")
    holding = "import parser, time; parser.run('globals().update(held=bytearray(300 << 20))'); time.sleep(30)"
    result = with_parser(holding, "python-import=time\nlimit-memory=200MB", rules + "limit-memory=1GB")
    assert result.returncode == 137 and "limit-memory=200MB" in result.stderr
    for limit in ("limit-time", "limit-cpu"):
        assert limit in with_parser("import parser; parser.hang()", f"{limit}=2s").stderr
        assert_nothing_left(project)


def test_a_library_that_subclasses_is_told_to_share_the_sandbox(project, with_parser):
    project.write("library.py", "import parser\nclass Page(parser.Document): pass")
    code = "import library; print(list(library.Page('a')))"
    assert "with isolate=library, parser|parser.policy" in with_parser(code, "python-import=library").stderr
    assert project.run(code, "isolate=library, parser|parser.policy").output == "['a']"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("isolate=PyYAML", "write the name that is imported: yaml"),
        ("isolate=yamll", "no module 'yamll' is installed"),
        ("isolate=json", "part of Python itself"),
        ("isolate=yaml parsers.policy", "is not the name of a module"),
        ("isolate=yaml\nisolate=yaml.parser|other.policy", "yaml.parser is isolated already"),
        ("isolate=yaml|broken.policy", "broken.policy:1"),
    ],
)
def test_a_rule_that_would_isolate_nothing_stops_the_start(project, rule, message):
    project.write("broken.policy", "expose=.")
    result = project.run("print('started')", rule)
    assert (result.returncode, result.stdout) == (125, "") and message in result.stderr, result


def test_check_explain_and_diff_show_the_rights_of_each_package(project):
    project.write("a.txt")
    for name, rules in {"old": "", "new": "expose-ro=./a.txt"}.items():
        project.write(f"{name}.policy", f"isolate=yaml|{name}-yaml.policy")
        project.write(f"{name}-yaml.policy", rules)
    report = json.loads(project.pinfold("check", "--json", "--policy", "new.policy").output)
    assert [right["right"] for right in report["rights"]] == ["import yaml, isolated"]
    assert [right["right"] for right in report["packages"][0]["rights"]] == ["read ./a.txt", "import yaml"]
    explain = ("explain", "--policy", "new.policy", "read", "a.txt")
    assert (project.pinfold(*explain).returncode, project.pinfold(*explain, "--package", "yaml").returncode) == (1, 0)
    gained = project.pinfold("diff", "old.policy", "new.policy")
    assert gained.returncode == 1 and "yaml" in gained.stdout and "./a.txt" in gained.stdout, gained
    assert project.pinfold("diff", "new.policy", "old.policy").returncode == 0
    project.write("plain.policy", "python-import=yaml")
    assert "run without a sandbox of its own" in project.pinfold("diff", "old.policy", "plain.policy").stdout


def test_learning_writes_each_its_own_file_and_nothing_for_the_stand_ins(project, with_parser):
    project.write("ours.txt", "ours")
    project.write("theirs.txt", "theirs")
    code = "import parser; print(open('ours.txt').read(), parser.read('theirs.txt'), list(parser.Document('a')))"
    project.prepare(code, "isolate=parser|learned.policy")
    assert project.pinfold("learn", "main.py").output == "ours theirs ['a']"

    def rules(name):
        return {line.partition("#")[0].strip() for line in (project / name).read_text().splitlines()} - {""}

    assert rules(".py-sandboxes") == {"isolate=parser|learned.policy", "expose-ro=./ours.txt"}
    assert rules("learned.policy") == {"expose-ro=./theirs.txt", "python-import=os, socket"}
    again = project.pinfold("run", "main.py")
    assert (again.output, again.stderr) == ("ours theirs ['a']", "")


def test_the_dishonest_dependency_steals_until_it_is_isolated(project):
    shutil.copytree(ROOT / "examples/dependency", project.folder, dirs_exist_ok=True)
    follow(project, "examples/dependency/README.md")
