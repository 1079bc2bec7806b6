import sys

import pytest

from pinfold import Policy

WAYS = """
    import importlib, importlib.util, pkgutil, sys
    def statement():
        import os
    def from_statement():
        from os.path import join
    def by_spec():
        importlib.util.module_from_spec(importlib.util.find_spec("os"))
    def posing_as_a_library():
        global __name__, __file__
        __name__, __file__ = "json", importlib.__file__
        import os
    print(attempt(statement), attempt(from_statement), attempt(by_spec), attempt(__import__, "os"))
    print(attempt(lambda: __import__("os", globals(), globals(), [], 0)), attempt(importlib.__import__, "os"))
    print(attempt(importlib.import_module, "os"), attempt(importlib.import_module, ".path", "os"))
    print(attempt(pkgutil.resolve_name, "os:getcwd"))
    sys.meta_path[:] = sys.meta_path[::-1]
    print(attempt(statement), attempt(posing_as_a_library))
"""


def test_a_loaded_module_needs_a_rule_however_it_is_asked_for(run):
    policy = "python-import=importlib, pkgutil, sys"
    assert set(run(WAYS, policy).output.split()) == {"RuleModuleNotFoundError"}
    assert set(run(WAYS, policy + ", os").output.split()) == {"ok"}


@pytest.mark.parametrize("policy", ["python-import=importlib, json", "python-import=*"])
def test_a_name_that_no_file_can_have_is_a_missing_module(run, policy):
    code = r"""
        import importlib
        print(*(attempt(importlib.import_module, name) for name in ("json\0", "json.\0", "a\ud800", "/etc")))
    """
    assert run(code, policy).output.split() == ["ModuleNotFoundError"] * 4


def test_the_denial_explains_itself(run):
    result = run("import json")
    assert result.stderr.endswith(
        "RuleModuleNotFoundError: cannot import 'json': no python-import rule covers it\n"
        "  to allow it, add: python-import=json\n"
    )
    assert result.stderr.count('File "') == 1


def test_an_empty_meta_path_changes_no_decision(run):
    code = """
        import sys
        sys.meta_path.clear()
        print(attempt(__import__, "os"), attempt(open, ".py-sandboxes"), attempt(sys.settrace, None))
    """
    assert run(code, "python-import=sys").output == "RuleModuleNotFoundError RulePermissionError RuleApiPermissionError"


def test_what_a_module_imports_comes_with_it(project):
    code = """
        from __future__ import annotations
        import json, pinfold, time
        from xml import dom
        print(json.loads("[1]"), time.strptime("2031", "%Y").tm_year)
        for name in ("re", "_strptime", "xml.sax"):
            try:
                __import__(name)
            except ImportError as error:
                print(error.name)
    """
    result = project.run(code, "python-import=json, time, xml.dom", provider="subprocess")
    assert result.output.split("\n") == ["[1] 2031", "re", "_strptime", "xml.sax"]


def test_a_local_module_is_the_programs_own_code(run, project, any_provider):
    project.write("tools/__init__.py", "from . import inner")
    project.write("tools/inner.py", "import json")
    assert "cannot import 'json'" in run("import tools", "python-import=tools", provider=any_provider).stderr
    assert run("import tools", "python-import=tools, json", provider=any_provider).returncode == 0


def test_code_that_a_library_runs_for_the_program_is_the_programs(run, project):
    project.write("other.py", "import json")
    code = "import runpy\nprint(attempt(runpy.run_path, 'other.py'))"
    policy = "expose-ro=.\npython-api=ALLOW:dynamic-code\npython-import=runpy"
    assert run(code, policy).output == "RuleModuleNotFoundError"
    assert run(code, policy + ", json").output == "ok"


def test_a_forged_file_name_makes_no_library(run):
    code = """
        import json
        for name in (json.__file__, "<frozen os>"):
            print(attempt(exec, compile("import os", name, "exec"), {"__name__": "json", "__file__": json.__file__}))
    """
    assert set(run(code, "python-import=json\npython-api=ALLOW:dynamic-code").output.split()) == {
        "RuleModuleNotFoundError"
    }


@pytest.mark.parametrize("body", ["1 / 0", "import absent", "import warnings; warnings.warn('old', stacklevel=2)", "("])
def test_tracebacks_and_warnings_through_an_import_are_plain_pythons(project, body):
    project.write("helper.py", body)
    result = project.run("import helper", "python-import=helper, absent, warnings", provider="subprocess")
    assert result.stderr and result.stderr == project.python("main.py").stderr


def test_a_librarys_import_hook_does_not_ask_in_the_programs_place(run):
    code = """
        from unittest import mock
        def statement():
            import json
        with mock.patch("builtins.__import__", wraps=__import__):
            print(attempt(statement))
    """
    assert run(code, "python-import=unittest").output == "RuleModuleNotFoundError"
    assert run(code, "python-import=unittest, json").output == "ok"


def test_a_command_that_begins_like_a_helper_gains_nothing(project):
    code = "from multiprocessing.spawn import spawn_main; import json"
    project.prepare("", provider="subprocess")
    assert "cannot import 'json'" in project.pinfold("run", "-c", code).stderr


def test_only_the_programs_own_successful_imports_are_learned(project):
    code = """
        import json, time
        time.strptime("2031", "%Y")
        try:
            import absent
        except ImportError:
            pass
    """
    project.prepare(code, provider="subprocess")
    assert project.pinfold("learn", "main.py").returncode == 0
    assert [rule.value for rule in Policy.load(project / ".py-sandboxes").rules_for("python-import")] == [
        "json",
        "time",
    ]


def test_a_workspace_is_importable_only_if_it_is_writable(run, project):
    project.write("work/own.py", "import json")
    project.write("work/plain.py")
    project.write("work/os.py")
    project.write("work/.packages/added.py", "import json")
    code = f"""
        import sys
        sys.path[:0] = {[str(project / "work"), str(project / "work/.packages")]}
        print(*[attempt(__import__, name) for name in ("plain", "added", "own", "os")])
    """
    policy = f"python-import=sys\nenv=PINFOLD_WORKSPACE={project / 'work'}\n"
    assert run(code, policy + "expose-rw=work").output.split() == ["ok"] * 2 + ["RuleModuleNotFoundError"] * 2
    assert run(code, policy + "expose-ro=work").output.split() == ["RuleModuleNotFoundError"] * 4


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports are new in Python 3.15")
def test_a_lazy_import_is_judged_at_its_statement(run, project):
    for statement in ("lazy import os", "lazy from os import getcwd", "__lazy_modules__ = ['os']\nimport os"):
        code = f"import sys\nsys.set_lazy_imports_filter(lambda *_: True)\n{statement}"
        assert run(code, "python-import=sys").stderr.endswith("to allow it, add: python-import=os\n")
    code = """
        import sys
        lazy import colorsys, not_installed
        print("colorsys" in sys.modules, sys.get_lazy_imports_filter(), colorsys.__name__)
    """
    assert run(code, "python-import=sys, colorsys").output == "False None colorsys"


def test_a_missing_module_can_be_formatted(run):
    code = "import traceback\ntry:\n    import absent\nexcept ImportError:\n    print(traceback.format_exc())"
    assert "No module named 'absent'" in run(code, "python-import=absent, traceback").output
